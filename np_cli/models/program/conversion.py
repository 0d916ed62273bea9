"""What an export asks of the conversion from a captured program to ONNX. PyTorch is not imported."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import onnx_ir as ir

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from np_cli.models.program.to_onnx import DynamicAxes


class Conversion(Protocol):
    def __call__(
        self, program: "ExportedProgram", outputs: Sequence[str], axes: "DynamicAxes", component: str | None = None
    ) -> ir.Model: ...
