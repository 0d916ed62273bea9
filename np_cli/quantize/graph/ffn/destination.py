"""Where the result goes. It is written and checked beside its place, and only then takes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from np_cli.errors import InputError, SettingError
from np_cli.models.onnx.external_data import GRAPH_SUFFIXES, external_data_files, readers_of
from np_cli.models.onnx.files import EXTERNAL_DATA_THRESHOLD, PROTOBUF_LIMIT
from np_cli.quantize.graph.ffn.settings import ExternalData
from np_cli.writing import check_folder, refuse_existing, staging


def check_name(destination: Path) -> None:
    if destination.is_dir():
        raise InputError("This is a folder.", f"Name a file, such as {destination / 'model.onnx'}.", str(destination))
    if destination.suffix.lower() not in GRAPH_SUFFIXES:  # so it is never a data set or a .pt2 input
        fix = f"Name it {destination.stem}.onnx."
        raise InputError("The output must be a .onnx or .onnxtxt file.", fix, str(destination))


def check_destination(source: Path, destination: Path) -> None:
    in_place = _located(destination) == _located(source)
    replaced = {_located(destination)} if in_place else {_located(destination), _located(_data_file(destination))}
    if clash := replaced & {file.resolve() for file in external_data_files(source).values()}:
        problem = f"{clash.pop().name} holds the weights of the input model."
        raise InputError(problem, "Choose another name for the output.", str(destination))
    check_name(destination)


def needs_external_data(choice: ExternalData, size: int) -> bool:
    """`size` is the bytes of weights in the input or in the output, whichever has more."""
    if choice is ExternalData.OFF and size >= PROTOBUF_LIMIT:
        problem = f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2 GiB."
        raise SettingError(problem, "Set external data to auto or on.", key=("external_data",))
    return choice is ExternalData.ON or (choice is ExternalData.AUTO and size >= EXTERNAL_DATA_THRESHOLD)


@dataclass(frozen=True)
class Output:
    """The file that the user names. Naming the input model asks for it to be replaced, and so does `force`."""

    path: Path
    model: Path  # the input
    force: bool

    def check(self, external_data: ExternalData) -> None:
        """Before any work."""
        check_name(self.path)
        if self.model.suffix.lower() in GRAPH_SUFFIXES and self.model.is_file():
            check_destination(self.model, self.path)
        check_folder(self.path.parent)
        if not (self.force or self.is_in_place):
            refuse_existing(self.path, "This file")
            if external_data is ExternalData.ON:
                refuse_existing(_data_file(self.path), "The file for the weights")

    @property
    def is_in_place(self) -> bool:
        return _located(self.path) == _located(self.model)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write to. After an error, whatever was there is still there."""
        with staging(self.path.parent) as staged:
            path = staged.new / self._name_with_free_data_file()
            yield path
            path.rename(staged.new / self.path.name)
            may_replace = staged.names() if self.force or self.is_in_place else ()
            staged.put_in_place(replace=may_replace, last=self.path.name)

    def _name_with_free_data_file(self) -> str:
        """A model's data file is named after it. If that is not np's to replace, the name gets a number."""
        path = _located(self.path)
        own = list(external_data_files(path).values()) if path.is_file() and (self.force or self.is_in_place) else []
        asked_for = [*own, _data_file(path)] if self.force else own

        def is_free(data: Path) -> bool:
            if not os.path.lexists(data):
                return True
            return data in asked_for and not data.is_dir() and data not in readers_of(path.parent, but=[path.name])

        numbered = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
        return next(each.name for each in chain([path], numbered) if is_free(_data_file(each)))


def _data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def _located(path: Path) -> Path:
    """A link is replaced itself, not what it points to."""
    return path.parent.resolve() / path.name
