"""The program handlers, as the conversion to ONNX that an export is given. PyTorch is imported only when it runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from np_cli.optimize.handlers.program.report import write_program_report

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from np_cli.models.program.to_onnx import DynamicAxes


@dataclass(frozen=True)
class OptimizingConversion:
    """Leaves what the handlers did in the model's folder, for graph_optimize to report."""

    handlers: Collection[str]
    folder: Path

    def __call__(
        self, program: "ExportedProgram", outputs: Sequence[str], axes: "DynamicAxes", component: str | None = None
    ) -> ir.Model:
        from np_cli.optimize.program import optimize_and_convert

        model, report = optimize_and_convert(program, self.handlers, outputs, axes)
        write_program_report(report, self.folder, component)
        return model
