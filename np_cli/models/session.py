"""What measuring needs of a runtime, and of a model that it has loaded. Nothing heavy is imported."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from np_cli.machine.devices import CPU

if TYPE_CHECKING:
    import numpy as np

    from np_cli.data.samples import Tensors, TensorSpec

FAILED_RUN_FIX = (
    "Pin with the model's `shapes` any axis that cannot really vary. "
    "If it takes only certain values, give it samples that have them."
)


class Runnable(Protocol):
    def run(self, inputs: "Tensors") -> "dict[str, np.ndarray]": ...


class Session(Runnable, Protocol):
    inputs: "tuple[TensorSpec, ...]"
    outputs: "tuple[TensorSpec, ...]"
    threads: int


@dataclass(frozen=True)
class Placement:
    device: str  # cpu, cuda:N, or cuda:N+cpu when some of the work fell back
    cpu_operators: tuple[str, ...] = ()  # those that fell back


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    milliseconds: float  # of all its calls in one run
    calls: int
    part: str = ""  # what ran, if not the whole model


class Runtime(ABC):
    """Runs a target's files, and lists their kernels. It imports its library only when it opens one."""

    name: str  # as a profile records it
    suffix: str  # of its files
    needs_torch = False

    @abstractmethod
    def open(self, path: Path, device: str) -> Session: ...

    def placement(self, path: Path, inputs: "Tensors", device: str) -> Placement:
        """Where a model that is asked to run on `device` does its work."""
        return Placement(CPU)

    def time_operators(self, path: Path, inputs: "Tensors", device: str) -> tuple[OperatorTime, ...]:
        """Nothing, for a runtime that does not show them."""
        return ()

    def ranked_outputs(self, *paths: Path) -> set[str]:
        """The outputs whose rows are sorted by a score, and so may change places. Several files run in turn."""
        return set()


@dataclass(frozen=True)
class ModelFile:
    path: Path
    runtime: Runtime
