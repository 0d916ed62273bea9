"""A folder of links to a model's listed files. A loader that is given it can read only files that were hashed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from np_cli.errors import NpError
from np_cli.models.source import ModelSource, locate_model


class UserPaths:
    """Replaces the paths of temporary folders with the user's own paths, in results and error messages."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def add(self, stand_in: Path, name: str | Path) -> None:
        self._names[str(stand_in)] = str(name)

    def restore(self, value: Any) -> Any:
        """In a text, or in each text of nested lists and dictionaries."""
        if isinstance(value, dict):
            return {key: self.restore(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.restore(item) for item in value]
        for stand_in in sorted(self._names, key=len, reverse=True) if isinstance(value, str) else ():
            value = value.replace(stand_in, self._names[stand_in])
        return value

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except NpError as error:
            error.args = tuple(self.restore([error.problem, error.fix, error.where]))
            error.problem, error.fix, error.where = error.args
            raise


def link_files(files: Mapping[str, Path], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file.absolute())
    return folder


@contextmanager
def model_view(source: ModelSource, *, trust_code: bool = False, scratch: Path | None = None) -> Iterator[Path]:
    """A Hugging Face model as a temporary folder of safetensors under `scratch`, for work outside a task."""
    located, names = locate_model(source, trust_code=trust_code), UserPaths()
    with TemporaryDirectory(prefix=".np-", dir=scratch) as temporary, names.in_errors():
        folder = link_files(located.folder_files, Path(temporary, "model"))
        names.add(folder, source.path)
        if located.needs_conversion:
            from np_cli.models.checkpoint.merging import convert_weights  # it imports PyTorch

            linked, folder = folder, Path(temporary, "merged")
            names.add(folder, source.path)
            convert_weights(linked, folder, trust_code=trust_code)
        yield folder
