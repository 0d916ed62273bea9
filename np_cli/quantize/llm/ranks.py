"""What the processes that share a quantization tell each other. In a single process, each function does nothing.

Each rank has the same block in memory, and its own share of the samples. Every rank must make the same calls.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import distributed
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def own() -> int:
    return distributed.get_rank() if count() > 1 else 0


def share(items: Sequence[T]) -> Sequence[T]:
    return items[own() :: count()]


def summed_(tensor: torch.Tensor) -> torch.Tensor:
    """Adds the other ranks' values to a contiguous tensor."""
    if count() > 1:
        distributed.all_reduce(tensor)
    return tensor


def gathered(value: T, device: torch.device | str = "cpu") -> list[T]:
    """Each rank's value, in the order of the ranks. Tensors in lists, tuples and dicts are moved to `device`."""
    if count() == 1:
        return [value]
    values: list[T] = [value] * count()
    distributed.all_gather_object(values, tree_map_only(torch.Tensor, torch.Tensor.cpu, value))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
