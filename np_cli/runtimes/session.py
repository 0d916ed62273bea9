"""What measuring needs of a loaded model, whichever runtime holds it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from np_cli.data.samples import TensorSpec

PTE_FILE = "model.pte"
FAILED_RUN_FIX = (
    "Pin with the model's `shapes` any axis that cannot really vary. "
    "If it takes only certain values, give it samples that have them."
)


class Runnable(Protocol):
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...


class Session(Runnable, Protocol):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    threads: int


def is_pte(path: Path) -> bool:
    return path.suffix.lower() == ".pte"


def load_session(path: Path, device: str) -> Session:
    """Only the file's own runtime is imported: ExecuTorch's brings PyTorch with it."""
    if is_pte(path):
        from np_cli.runtimes.executorch_session import PteSession

        return PteSession(path)
    from np_cli.runtimes.onnx_session import OnnxSession

    return OnnxSession(path, device)
