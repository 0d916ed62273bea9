"""What a trace is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from np_cli.errors import InputError

Write = Callable[..., Any]
"""Takes the Writer, the Traced and its arguments, and gives the ONNX value (a list of them, for several results)."""


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor that depends on the model's inputs, and how it was made."""

    write: Write
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    scope: str  # the module that made it
    order: int
    reads_tokens: bool
    reads_positions: bool  # since the last linear layer

    @property
    def sources(self) -> list["Traced"]:
        return [each for each in tree_leaves(self.args) if isinstance(each, Traced)]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight that is read only when the graph is saved."""

    name: str
    shape: tuple[int, int]
    read: Callable[[], np.ndarray]


def ancestry(last: Traced, enters: Callable[[Traced], bool] = lambda _: True) -> Iterator[Traced]:
    """A tensor and what it is made from, in no order. The sources of one that `enters` refuses are not followed."""
    seen, waiting = {last}, [last]
    while waiting:
        yield (traced := waiting.pop())
        new = set(traced.sources if enters(traced) else ()) - seen
        seen |= new
        waiting += new


def unexportable(scope: str, reason: str) -> InputError:
    fix = "Serve it as a checkpoint (`advanced_quantize` alone), or give np an ONNX file from another exporter."
    return InputError(f"np cannot export this language model: {scope or 'it'} {reason}.", fix)
