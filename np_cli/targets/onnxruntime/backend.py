"""ONNX Runtime's backend. Each method imports what it needs, so that reading the table of targets stays quick."""

from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.models.session import OperatorTime, Placement, Runtime, Session

if TYPE_CHECKING:
    from np_cli.data.samples import Tensors


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def open(self, path: Path, device: str) -> Session:
        from np_cli.models.onnx.session import OnnxSession

        return OnnxSession(path, device)

    def placement(self, path: Path, inputs: "Tensors", device: str) -> Placement:
        from np_cli.models.onnx.placement import placement

        return placement(path, inputs, device)

    def time_operators(self, path: Path, inputs: "Tensors", device: str) -> tuple[OperatorTime, ...]:
        from np_cli.models.onnx.placement import time_operators

        return time_operators(path, inputs, device)
