"""Modules and arrays, saved as the files that a project names. Tasks run in other processes, and are keyed by files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from np_cli.errors import InputError
from np_cli.workspace.layout import refuse_existing

Writer = Callable[[Path], None]


def module_writer(module: object, example_inputs: object, dynamic_shapes: object) -> Writer:
    import torch

    from np_cli.engines.models.capture import capture_module

    if not isinstance(module, torch.nn.Module):
        fix = "Give a hub id, a path, a mapping as in project.yaml, or an nn.Module."
        raise InputError(f"A {type(module).__name__} is not a model.", fix, "model")
    if example_inputs is None:
        raise InputError("An nn.Module needs example inputs.", "Add `example_inputs=(tensor, ...)`.", "model")
    program = capture_module(module, example_inputs, dynamic_shapes)
    return lambda path: torch.export.save(program, path)


def array_writer(data: Any, role: str) -> Writer:
    """One array is saved without a name, which a model of one input takes."""
    import numpy as np

    def as_array(values: Any) -> np.ndarray:
        if hasattr(values, "detach"):  # a tensor, which may be on a GPU or need a gradient
            values = values.detach().cpu()
        fix = "Give an array with samples along its first axis, or a dict of them by input name, and `label`."
        try:
            array = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InputError("This is not one array: its parts differ in shape or type.", fix, role) from error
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
