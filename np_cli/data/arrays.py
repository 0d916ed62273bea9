"""Samples that are ready for the model, in .npy and .npz files. They are read one at a time, never whole."""

import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from np_cli.data.card import ModelCard, Port
from np_cli.data.class_names import ModelClasses, model_classes
from np_cli.data.descriptions import DataSource
from np_cli.data.formats import LABEL_ARRAY
from np_cli.data.label_vectors import VectorLabeller, are_vectors
from np_cli.data.labels import Labeller
from np_cli.data.reader import Sample, describe, fits, fixed_size
from np_cli.data.texts import text_roles
from np_cli.errors import InputError


@dataclass(frozen=True)
class _Array:
    path: Path
    member: str | None  # inside a .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    fortran_order: bool
    is_shared: bool = False  # its one row serves every sample

    def rows(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        indices = [0] * len(indices) if self.is_shared else indices
        with _opened(self.path, self.member) as file:
            if self.fortran_order:  # a sample is scattered over the whole file
                whole = np.lib.format.read_array(file).reshape(self.shape)
                yield from (np.asarray(whole[index]) for index in indices)
                return
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for index in indices:
                file.seek(self.offset + index * size)
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


@dataclass(frozen=True)
class _Shard:
    """Arrays that hold the same samples, by input name."""

    where: Path
    inputs: Mapping[str, _Array]
    labels: _Array | None
    count: int
    whole_runs: bool  # each sample has the batch axis too

    def place(self, index: int) -> str:
        return f"{self.where}, sample {index}"

    def label_rows(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        for labels in self.labels.rows(indices) if self.labels else ():
            is_one_row = not self.whole_runs and labels.size == max(labels.shape, default=1)
            yield labels.squeeze() if is_one_row or labels.size == 1 else labels


class ArrayReader:
    def __init__(self, source: DataSource, files: list[Path], card: ModelCard, folder: Path, labelled: bool) -> None:
        self._ports = card.inputs
        self._shards = [_shard(where, arrays, card.inputs, labelled) for where, arrays in _groups(files, card.inputs)]
        self._mask = next((name for name, role in (text_roles(card.inputs) or {}).items() if role == "mask"), None)
        self._labeller = self._open_labels(source, model_classes(card, folder)) if labelled else None
        self.warnings = self._labeller.warnings if self._labeller else []

    def __len__(self) -> int:
        return sum(shard.count for shard in self._shards)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        wanted, start = np.asarray(indices, np.int64), 0
        for shard in self._shards:
            first, last = np.searchsorted(wanted, [start, start + shard.count])
            yield from self._read_shard(shard, (wanted[first:last] - start).tolist())
            start += shard.count

    def _read_shard(self, shard: _Shard, indices: list[int]) -> Iterator[Sample]:
        columns = {name: array.rows(indices) for name, array in shard.inputs.items()}
        labels = shard.label_rows(indices)
        for index in indices:
            where = shard.place(index)
            inputs = {port.name: _cast(next(columns[port.name]), port, where) for port in self._ports}
            label, mapping = self._labeller.read(next(labels), where) if self._labeller else (None, {})
            mask = inputs[self._mask] != 0 if self._mask else None
            # An additive mask, or one of another meaning, says nothing about which tokens are real.
            usable = self._mask and np.isin(inputs[self._mask], (0, 1)).all() and inputs[self._mask].any()
            yield Sample(where, inputs, label, mask if usable else None, shard.whole_runs, mapping)

    def _open_labels(self, source: DataSource, model: ModelClasses) -> Labeller | VectorLabeller:
        shard = next((shard for shard in self._shards if shard.count), None)
        if shard and shard.labels and shard.labels.dtype.kind in "biuf":
            shape = shard.labels.shape[2 if shard.whole_runs else 1 :]
            if are_vectors([size for size in shape if size != 1], model):
                return VectorLabeller(model, source.label_map, self._all_labels())
        values = (value for _, labels in self._all_labels() for value in labels.ravel().tolist())
        labeller = Labeller(model, source.label_map, values)
        labeller.require_labels(str(source.path))
        return labeller

    def _all_labels(self) -> Iterator[tuple[str, np.ndarray]]:
        for shard in self._shards:
            for index, labels in enumerate(shard.label_rows(range(shard.count))):
                yield shard.place(index), labels


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with _readable(path), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if member else None
        yield stack.enter_context(archive.open(member) if archive and member else path.open("rb"))


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        problem = f"The file is truncated, or holds no NumPy arrays: {error}"
        raise InputError(problem, "Write it again with numpy.save or numpy.savez.", str(path)) from error


def _array(path: Path, member: str | None = None) -> _Array:
    with _opened(path, member) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        return _Array(path, member, shape, dtype, file.tell(), fortran)


def _groups(files: list[Path], ports: Sequence[Port]) -> Iterator[tuple[Path, dict[str, _Array]]]:
    """A .npz is a group, and so are the .npy files of one folder that are named after inputs."""
    names = {LABEL_ARRAY, *(port.name for port in ports)}
    by_folder: dict[Path, dict[str, _Array]] = defaultdict(dict)
    named_folders = {file.parent for file in files if file.stem in names - {LABEL_ARRAY}}
    for file in files:
        if file.suffix.lower() == ".npz":
            with _readable(file), zipfile.ZipFile(file) as archive:
                members = [member for member in archive.namelist() if member.endswith(".npy")]
            yield file, {member.removesuffix(".npy"): _array(file, member) for member in members}
        elif file.parent in named_folders or len(ports) > 1 or file.stem == LABEL_ARRAY:
            by_folder[file.parent][file.stem] = _array(file)
        else:
            yield file, {ports[0].name: _array(file)}
    yield from by_folder.items()


def _shard(where: Path, arrays: dict[str, _Array], ports: Sequence[Port], labelled: bool) -> _Shard:
    if len(ports) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(path, array)
        arrays = {ports[0].name: arrays["arr_0"]}
    wanted = [port.name for port in ports] + [LABEL_ARRAY] * labelled
    if missing := [name for name in wanted if name not in arrays]:
        problem = f"There is no array named '{missing[0]}'. The arrays are: {', '.join(arrays) or 'none'}."
        raise InputError(problem, f"Save one array under each of these names: {', '.join(wanted)}.", str(where))
    arrays = {name: arrays[name] for name in wanted}
    for name, array in arrays.items():
        if array.dtype.kind not in ("biufUS" if name == LABEL_ARRAY else "biuf"):
            problem = f"'{name}' holds {array.dtype} values, not numbers. np never unpickles."
            fix = "Save numeric arrays, with samples of different shapes in separate files."
            raise InputError(problem, fix, str(where))

    if shard := _with_unbatched_inputs(where, arrays, ports):
        return shard

    def misfits(array_from: int, model_from: int) -> list[Port]:
        """The inputs whose arrays do not fit, once so many leading axes are dropped from each side."""
        return [port for port in ports if not _fits_from(arrays[port.name].shape, array_from, port.shape, model_from)]

    whole_runs = False
    if wrong := misfits(1, 1):
        # Also unambiguous: a stack of whole runs, or one sample or run without the samples' axis.
        reading = next((each for each in ((1, 0), (0, 1), (0, 0)) if not misfits(*each)), None)
        if reading is None:
            port = wrong[0]
            problem = (
                f"'{port.name}' has the shape {list(arrays[port.name].shape)}, and the model takes {describe(port)}."
            )
            fix = "Put samples first, then the model's other axes. Move an axis with numpy.transpose, never reshape."
            raise InputError(problem, fix, str(where))
        whole_runs = reading[1] == 0
        if reading[0] == 0:
            arrays = {name: replace(array, shape=(1, *array.shape)) for name, array in arrays.items()}
    counts = {name: array.shape[0] if array.shape else 1 for name, array in arrays.items()}
    if len(set(counts.values())) != 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        fix = "Save the same samples, in the same order, along the first axis of every array."
        raise InputError(f"The arrays differ in their samples: {listed}.", fix, str(where))
    inputs = {port.name: arrays[port.name] for port in ports}
    return _Shard(where, inputs, arrays[LABEL_ARRAY] if labelled else None, counts[wanted[0]], whole_runs)


def _with_unbatched_inputs(where: Path, arrays: Mapping[str, _Array], ports: Sequence[Port]) -> _Shard | None:
    """For a model that has inputs with no batch axis beside the others, such as a synthesizer's `scales`. Such an
    array holds one value for each sample, or one for all. None if the model or the arrays are of another kind."""
    batched = [port for port in ports if port.shape and not isinstance(port.shape[0], int)]
    others = [port for port in ports if port.shape is not None and port not in batched]
    if not batched or all(fixed_size(port, 0) == 1 for port in others) or len(batched) + len(others) < len(ports):
        return None
    if not all(_fits_from(arrays[port.name].shape, 1, port.shape, 1) for port in batched):
        return None
    count, runs = arrays[batched[0].name].shape[0], {}
    for name, array in arrays.items():
        axes = next((port.shape for port in others if port.name == name), None)
        if axes is not None and (array.shape == axes or (count == 1 and fits(array.shape, axes))):
            runs[name] = replace(array, shape=(1, *array.shape), is_shared=True)
        elif array.shape[:1] != (count,):
            return None
        elif axes is not None and fits(array.shape[1:], axes):
            runs[name] = array
        elif axes is None or fits((1, *array.shape[1:]), axes):
            runs[name] = replace(array, shape=(count, 1, *array.shape[1:]))
        else:
            return None
    return _Shard(where, {port.name: runs[port.name] for port in ports}, runs.get(LABEL_ARRAY), count, whole_runs=True)


def _fits_from(shape: Sequence[int], start: int, axes: Sequence[int | str | None] | None, axes_start: int) -> bool:
    return axes is None or (len(shape) >= start and len(axes) >= axes_start and fits(shape[start:], axes[axes_start:]))


def _cast(values: np.ndarray, port: Port, where: str) -> np.ndarray:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        masks_with_infinity = "mask" in port.name.lower() and not np.isnan(values).any()
        if not masks_with_infinity:
            raise InputError(f"'{port.name}' holds NaN or infinity.", "Correct or remove the sample.", where)
    with np.errstate(all="ignore"):
        cast = values.astype(port.dtype)
    kept = np.isfinite(cast) == np.isfinite(values) if cast.dtype.kind == "f" else cast == values
    if not kept.all():
        problem = f"'{port.name}' holds {values.dtype} values that the model's {port.dtype} cannot."
        fix = f"Preprocess it as for the model's training, to values that fit {port.dtype}. A cast would change them."
        raise InputError(problem, fix, where)
    return cast
