"""Cache keys. Each field of a job is hashed apart, so that np can say which one changed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.data.formats import data_files
from np_cli.engines.measure.harness.files import LmTask, task_files
from np_cli.engines.models.source import ModelSource, locate_model
from np_cli.runner.environment import device_descriptions, library_versions, source_digest
from np_cli.runtimes.devices import CPU
from np_cli.runtimes.instruction_set import this_instruction_set
from np_cli.steps.jobs import SEED
from np_cli.workspace.digests import Digests

Ingredients = Mapping[str, str]
Source = ModelSource | DataSource | LmTask
Contents = dict[str, str | None]


def digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:32]


class Hasher:
    """Turns jobs into hashes of contents: no absolute path or date gets into a key."""

    def __init__(self, digests: Digests, *, trust_code: bool) -> None:
        self._digests = digests
        self._trust_code = trust_code
        self._contents: dict[str, Contents] = {}

    def ingredients(self, job: Any) -> Ingredients:
        own = self._fields(job)
        shared = {"seed": SEED, "np": source_digest(), "libraries": library_versions()}
        return {name: digest(value) for name, value in (own | shared).items()}

    def contents(self, source: Source) -> Contents:
        """A hub model is downloaded here, unless it is in the hub's cache."""
        if repr(source) not in self._contents:
            if isinstance(source, DataSource):
                found: Contents = {"sha256": self._digests.of_files(data_files(source))}
            elif isinstance(source, LmTask):
                found = {"sha256": self._digests.of_files(task_files(source))}
            else:
                model = locate_model(source, trust_code=self._trust_code)
                found = {"sha256": self._digests.of_files(model.files), "commit": model.commit}
            self._contents[repr(source)] = found
            self._digests.save()
        return self._contents[repr(source)]

    def inputs(self, value: Any) -> list[tuple[Source, Contents]]:
        """The user's files that a job reads, with their hashes."""
        if isinstance(value, Source):
            return [(value, self.contents(value))]
        if is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
        return [found for item in items for found in self.inputs(item)]

    def _fields(self, value: Any) -> dict[str, object]:
        plain = {field.name: self._plain(getattr(value, field.name)) for field in fields(value)}
        if device := plain.get("device"):
            plain["device"] = (
                device,
                None if device == CPU else device_descriptions()[str(device)],
                this_instruction_set(),
            )
        if plain.get("devices"):
            plain["devices"] = [(name, device_descriptions()[name]) for name in value.devices if name != CPU]
        return plain

    def _plain(self, value: Any) -> object:
        if isinstance(value, ModelSource):
            preprocess = value.preprocess
            if isinstance(preprocess, TextPreprocess):
                preprocess = replace(preprocess, tokenizer=None)  # its files are among the model's
            described = (value.task, value.shapes, preprocess, list(value.components), value.weights)
            return [self.contents(value), self._plain(described)]
        if isinstance(value, DataSource):
            return [self.contents(value), self._plain((value.columns, value.label_map))]
        if isinstance(value, LmTask):
            return [self.contents(value), self._fields(replace(value, task=value.name, data=None))]
        if isinstance(value, Path):
            # In an earlier task's artifacts, which stand for its key.
            artifacts = next(folder for folder in (value, *value.parents) if folder.name == "artifacts")
            return value.relative_to(artifacts.parents[1]).as_posix()
        if is_dataclass(value):
            return self._fields(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item) for key, item in value.items()}
        return [self._plain(item) for item in value] if isinstance(value, tuple | list) else value
