"""What a task is shown of the user's models: the files that are in its key, and no others."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import TextPreprocess
from np_cli.measure.harness.files import LmTask
from np_cli.models.source import ModelKind, ModelSource
from np_cli.models.view import UserPaths, link_files
from np_cli.runner.keys import Hasher, Input


class TaskInputs:
    """Points a job at folders of links under `root`. `merged` has the folder of each model with an adapter."""

    def __init__(self, inputs: Sequence[Input], hasher: Hasher, merged: Mapping[str, Path], root: Path) -> None:
        self._pinned = {repr(source): source for source, _ in inputs}
        self._hasher = hasher
        self._merged = merged
        self._root = root
        self._models: dict[str, ModelSource] = {}
        self.names = UserPaths()

    def placed_in(self, value: Any) -> Any:
        """A job, or a part of one, with each source in it replaced."""
        if isinstance(value, ModelSource):
            if repr(value) not in self._models:
                pinned = self._pinned[repr(value)]
                assert isinstance(pinned, ModelSource)
                self._models[repr(value)] = self._view(pinned, self._root / str(len(self._models)))
            return self._models[repr(value)]
        if isinstance(value, LmTask):
            return self._pinned[repr(value)]
        if is_dataclass(value) and not isinstance(value, type):
            own = (each.name for each in fields(value) if each.init)
            return replace(value, **{name: self.placed_in(getattr(value, name)) for name in own})
        if type(value) is dict:
            return {key: self.placed_in(item) for key, item in value.items()}
        return type(value)(map(self.placed_in, value)) if type(value) in (tuple, list) else value

    def _view(self, source: ModelSource, folder: Path) -> ModelSource:
        located, preprocess = self._hasher.located(source), source.preprocess
        if isinstance(preprocess, TextPreprocess) and located.tokenizer and located.tokenizer.is_dir():
            tokenizer = link_files(located.tokenizer_files, folder / "tokenizer")
            self.names.add(tokenizer, str(preprocess.tokenizer))
            source = replace(source, preprocess=replace(preprocess, tokenizer=str(tokenizer)))
        view = self._merged.get(source.path) or link_files(located.folder_files, folder / "model")
        if located.kind is ModelKind.HUGGING_FACE:
            self.names.add(view, source.path)
            return replace(source, path=str(view), revision=None)
        # A graph is read where it lies, since ONNX takes no link for external data. It names each file that it reads.
        self.names.add(view, located.folder)
        return replace(source, side_folder=str(view))
