"""Modules and arrays, saved as the files that a project names. Tasks run in other processes, and are keyed by files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from np_cli.errors import InputError
from np_cli.writing import refuse_existing, staging

Writer = Callable[[Path], None]


def module_writer(module: object, example_inputs: object, dynamic_shapes: object) -> Writer:
    import torch

    from np_cli.models.program.capture import capture_module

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
def written(folder: Path, writers: Mapping[str, Writer], *, force: bool) -> Iterator[None]:
    """Writes the files, by name. If that or the block fails, all is as it was."""
    for name in () if force else writers:
        refuse_existing(folder / name, f"The file {name}", "Move it away, or replace it with `force=True`.")
    with staging(folder) as staged:
        for name, write in writers.items():
            write(staged.new / name)
        staged.put_in_place(replace=writers if force else ())
        yield
