"""Modules and arrays, saved as the files that a project names. Tasks run in other processes, and are keyed by files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from np_cli.errors import InputError
from np_cli.workspace.layout import refuse_existing

Writer = Callable[[Path], None]


def module_writer(module: object, example_inputs: object, dynamic_shapes: object) -> Writer:
    """Captures the module as it computes in `eval()` mode, and leaves it in the mode that it had."""
    import torch
    from torch.fx.experimental import _config
    from torch.utils._pytree import tree_map_only

    if not isinstance(module, torch.nn.Module):
        fix = "Give a hub id, a path, a mapping as in project.yaml, or an nn.Module."
        raise InputError(f"A {type(module).__name__} is not a model.", fix, "model")
    if example_inputs is None:
        raise InputError("An nn.Module needs example inputs.", "Add `example_inputs=(tensor, ...)`.", "model")
    # Copies, since a slice would be saved with the whole of its source.
    examples = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), example_inputs)
    if isinstance(examples, Mapping):
        arguments, keywords = (), dict(examples)
    else:
        arguments, keywords = tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}

    shapes = torch.export.ShapesCollection()

    def free_first_axis(tensor: torch.Tensor) -> None:
        shapes[tensor] = {0: torch.export.Dim.AUTO} if tensor.ndim else {}

    tree_map_only(torch.Tensor, free_first_axis, (arguments, keywords))
    modes = {each: each.training for each in module.modules()}
    try:
        with _config.patch(backed_size_oblivious=True):  # or an example of one sample would fix the batch at 1
            chosen = shapes if dynamic_shapes is None else dynamic_shapes
            program = torch.export.export(module.eval(), arguments, keywords, dynamic_shapes=chosen)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        fix = "Check that the module runs on the examples, and that no branch of it depends on a tensor's values."
        raise InputError(f"torch.export cannot capture the module: {cause}", fix, "model") from error
    finally:
        for each, is_training in modes.items():
            each.training = is_training
    return lambda path: torch.export.save(program, path)


def array_writer(data: Any, role: str) -> Writer:
    """One array is saved without a name, which a model of one input takes."""
    import numpy as np

    def as_array(values: Any) -> np.ndarray:
        if hasattr(values, "detach"):  # a tensor, which may be on a GPU or need a gradient
            values = values.detach().cpu()
        fix = "Give an array with samples along its first axis, or a dict of such arrays by input name."
        try:
            array = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InputError(f"This is not one array: {error}", fix, role) from error
        if array.dtype.hasobject or not array.ndim:
            raise InputError(f"A {type(values).__name__} is not an array of samples.", fix, role)
        return array

    named = data if isinstance(data, Mapping) else {"arr_0": data}
    arrays: dict[str, Any] = {name: as_array(values) for name, values in named.items()}
    return lambda path: np.savez(path, **arrays)


@contextmanager
def written(writers: Mapping[Path, Writer], *, force: bool) -> Iterator[None]:
    """Writes the files. If that or the block fails, all is as it was: their folders too."""
    if not force:
        for path in writers:
            refuse_existing(path, f"The file {path.name}", "Move it away, or replace it with `force=True`.")
    new_folders = {folder for path in writers for folder in path.parents if not folder.exists()}
    earlier: dict[Path, Path | None] = {}
    try:
        for path, write in writers.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier[path] = path.replace(path.with_name(f".{path.name}.earlier")) if path.exists() else None
            write(path)
        yield
    except BaseException:
        for path, kept in earlier.items():
            path.unlink(missing_ok=True)
            if kept:
                kept.replace(path)
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        raise
    for kept in filter(None, earlier.values()):
        kept.unlink()
