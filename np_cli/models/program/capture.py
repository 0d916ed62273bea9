"""A user's nn.Module as a `torch.export` program."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from np_cli.errors import InputError, first_line

Call = tuple[tuple[Any, ...], dict[str, Any]]  # arguments and keywords


def capture_module(module: torch.nn.Module, examples: object, dynamic_shapes: object = None) -> ExportedProgram:
    """As it computes in `eval()` mode. It is left in the mode that it had."""
    # Copies, since a slice would be saved with the whole of its source.
    arrays = torch.Tensor, np.ndarray
    call = tree_map_only(arrays, lambda array: torch.as_tensor(array).detach().clone(), _as_call(examples))
    modes = {each: each.training for each in module.modules()}
    try:
        module.eval()
        if dynamic_shapes is None:
            call = _as_a_batch(module, call)
            dynamic_shapes = _free_first_axes(call)
        return torch.export.export(module, *call, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        fix = "Check that the module runs on the examples, and that no branch of it depends on a tensor's values."
        raise InputError(f"torch.export cannot capture the module: {first_line(error)}", fix, "model") from error
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _as_call(examples: object) -> Call:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}


def _as_a_batch(module: torch.nn.Module, call: Call) -> Call:
    """One sample twice, if the module then gives two answers. PyTorch takes an axis of size 1 to be fixed."""

    def twice(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor.clone()

    def output_shapes(call: Call) -> list[tuple[int, ...]]:
        arguments, keywords = tree_map_only(torch.Tensor, torch.clone, call)  # the module may write to its inputs
        with torch.no_grad():
            return [tuple(tensor.shape) for tensor in _tensors(module(*arguments, **keywords))]

    if not (inputs := _tensors(call)) or inputs[0].shape[:1] != (1,):
        return call
    alone, doubled = output_shapes(call), tree_map_only(torch.Tensor, twice, call)
    try:
        together = output_shapes(doubled)
    except Exception:  # whatever a module raises for a batch that it does not take
        return call
    pairs = [(one, two) for one, two in zip(alone, together, strict=False) if one != two]
    is_batch = pairs and all(one[:1] == (1,) and two == (2, *one[1:]) for one, two in pairs)
    return doubled if is_batch else call


def _free_first_axes(call: Call) -> ShapesCollection:
    shapes = ShapesCollection()
    for tensor in _tensors(call):
        if tensor.ndim and len(tensor) > 1:
            shapes[tensor] = {0: Dim.AUTO}
    return shapes


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
