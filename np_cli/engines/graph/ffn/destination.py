"""Where the result goes. It is written and checked beside its place, and only then takes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.engines.graph.ffn.settings import ExternalData
from np_cli.engines.graph.files import EXTERNAL_DATA_THRESHOLD, PROTOBUF_LIMIT
from np_cli.engines.models.external_data import external_data_files
from np_cli.errors import InputError, SettingError


def check_destination(source: Path, destination: Path) -> None:
    if destination.is_dir():
        raise InputError("This is a folder.", f"Name a file, such as {destination / 'model.onnx'}.", str(destination))
    in_place = _located(destination) == _located(source)
    replaced = {_located(destination)} if in_place else {_located(destination), _located(_data_file(destination))}
    if clash := replaced & {file.resolve() for file in external_data_files(source).values()}:
        problem = f"{clash.pop().name} holds the weights of the input model."
        raise InputError(problem, "Choose another name for the output.", str(destination))
    if destination.suffix.lower() not in (".onnx", ".onnxtxt"):  # so it is never a data set or a .pt2 input
        fix = f"Name it {destination.stem}.onnx."
        raise InputError("The output must be a .onnx or .onnxtxt file.", fix, str(destination))


def needs_external_data(choice: ExternalData, size: int) -> bool:
    """`size` is the bytes of weights in the input or in the output, whichever has more."""
    if choice is ExternalData.OFF and size >= PROTOBUF_LIMIT:
        problem = f"The model's weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2 GiB."
        raise SettingError(problem, "Set external data to auto or on.", key=("external_data",))
    return choice is ExternalData.ON or (choice is ExternalData.AUTO and size >= EXTERNAL_DATA_THRESHOLD)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to write to. After an error, whatever was at the destination is still there."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=destination.parent, prefix=".np-") as folder:
        path = Path(folder, destination.name)
        yield path
        if _data_file(path).exists():
            _data_file(path).replace(_data_file(destination))
        path.replace(destination)


def _data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def _located(path: Path) -> Path:
    """A link is replaced itself, not what it points to."""
    return path.parent.resolve() / path.name
