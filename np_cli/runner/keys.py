"""Cache keys. Each field of a job is hashed apart, so that np can say which one changed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.data.formats import data_files
from np_cli.machine.devices import CPU
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.measure.harness.files import LmTask, task_files
from np_cli.measure.harness.hub_data import data_commits
from np_cli.models.source import LocatedModel, ModelSource, locate_model
from np_cli.runner.environment import device_descriptions, library_versions, source_digest
from np_cli.steps.jobs import SEED
from np_cli.workspace.digests import Digests

Ingredients = Mapping[str, str]
Source = ModelSource | DataSource | LmTask
Contents = dict[str, str | None]
Input = tuple[Source, Contents]


def digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:32]


class Hasher:
    """Turns jobs into hashes of contents: no absolute path or date gets into a key."""

    def __init__(self, digests: Digests, *, trust_code: bool) -> None:
        self._digests = digests
        self._trust_code = trust_code
        self._found: dict[str, Input] = {}
        self._models: dict[str, LocatedModel] = {}

    def ingredients(self, job: Any) -> Ingredients:
        own = self._fields(job)
        shared = {"seed": SEED, "np": source_digest(), "libraries": library_versions()}
        return {name: digest(value) for name, value in (own | shared).items()}

    def contents(self, source: Source) -> Contents:
        """The hash of an input's files, and its hub commits. A hub model is downloaded here, unless it is cached."""
        return self._input(source)[1]

    def located(self, source: ModelSource) -> LocatedModel:
        if repr(source) not in self._models:
            self._models[repr(source)] = locate_model(source, trust_code=self._trust_code)
        return self._models[repr(source)]

    def inputs(self, value: Any) -> list[Input]:
        """The user's files that a job reads, held to the hub commits that were hashed, with their hashes."""
        if isinstance(value, Source):
            return [self._input(value)]
        if is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
        return [found for item in items for found in self.inputs(item)]

    def _input(self, source: Source) -> Input:
        if repr(source) not in self._found:
            self._found[repr(source)] = self._hash(source)
            self._digests.save()
        return self._found[repr(source)]

    def _hash(self, source: Source) -> Input:
        if isinstance(source, DataSource):
            return source, {"sha256": self._digests.of_files(data_files(source))}
        if isinstance(source, LmTask):
            files, commits = task_files(source), source.commits or data_commits(source)
            return replace(source, commits=commits), {"sha256": self._digests.of_files(files), **commits}
        model = self.located(source)
        contents = {"sha256": self._digests.of_files(model.files), "commit": model.commit}
        if model.commit:  # with these, a later command can tell whether it has changed, and download no weights
            contents["tokenizer_sha256"] = self._digests.of_files(model.tokenizer_files)
            contents |= {str(reference): commit for reference, commit in model.commits.items()}
        return replace(source, commits=model.commits), contents

    def _fields(self, value: Any) -> dict[str, object]:
        plain = {field.name: self._plain(getattr(value, field.name)) for field in fields(value)}
        if device := plain.get("device"):
            gpu = None if device == CPU else device_descriptions()[str(device)]
            plain["device"] = (device, gpu, this_instruction_set())
        if plain.get("devices"):
            plain["devices"] = [(name, device_descriptions()[name]) for name in value.devices if name != CPU]
        return plain

    def _plain(self, value: Any) -> object:
        if isinstance(value, ModelSource):
            preprocess = value.preprocess
            if isinstance(preprocess, TextPreprocess):
                preprocess = replace(preprocess, tokenizer=None)  # its files are among the model's
            runs_own_code = self._trust_code and any(name.endswith(".py") for name in self.located(value).files)
            described = (value.task, value.shapes, preprocess, list(value.components), value.weights, runs_own_code)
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
