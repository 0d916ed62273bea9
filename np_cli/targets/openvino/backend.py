"""OpenVINO's backend. Each method imports what it needs, so that reading the table of targets stays quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.models.session import OperatorTime, Session
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.targets.graphs import Backend, Converter

if TYPE_CHECKING:
    from np_cli.data.samples import Tensors
    from np_cli.quantize.graph.quantizer import Quantizer


class OpenVino(Backend):
    name = "openvino"
    suffix = ".xml"

    def open(self, path: Path, device: str) -> Session:
        from np_cli.targets.openvino.session import IrSession, read_model

        return IrSession(read_model(path), str(path))

    def time_operators(self, path: Path, inputs: "Tensors", device: str) -> tuple[OperatorTime, ...]:
        from np_cli.targets.openvino.kernels import time_operators

        return time_operators(path, inputs)

    def ranked_outputs(self, *paths: Path) -> set[str]:
        from np_cli.targets.openvino.session import ranked_outputs

        return {name for path in paths for name in ranked_outputs(path)}

    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]":
        from np_cli.targets.openvino.quantizer import OpenVinoQuantizer

        return OpenVinoQuantizer.open(source, settings, device)


class IrConverter(Converter):
    def convert(self, graph: Path, destination: Path) -> None:
        from np_cli.targets.openvino.session import read_model, save_model

        save_model(read_model(graph), destination)
