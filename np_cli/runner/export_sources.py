"""Where the files of a run's model are: in the store, in the user's own folder, or yet to be made from a mix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.measures import INPUT_MODEL
from np_cli.config.problems import shown
from np_cli.errors import InputError
from np_cli.models.source import ModelSource, is_hub_id
from np_cli.models.view import model_view
from np_cli.report.model import Report, TaskReport
from np_cli.runner.freshness import is_same_input, matching_trial
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.store import Store, files_in


@dataclass(frozen=True)
class LastRun:
    folder: Path
    report: Report  # of a sweep, one trial's
    store: Store
    trust_code: bool

    def steps_behind(self, checkpoint: str) -> list[TaskReport]:
        """The steps that made the model of this name. A step that passes its input on makes nothing."""
        names = [INPUT_MODEL, *(step.id.upper() for step in self.report.steps)]
        return self.report.steps[: next(at for at, name in enumerate(names) if self.report.is_same(name, checkpoint))]

    def input_of(self, checkpoint: str) -> ModelSource:
        """The Hugging Face folder that the last step behind a model was given."""
        earlier = self.steps_behind(checkpoint)[:-1]
        name = earlier[-1].id.upper() if earlier else INPUT_MODEL
        return ModelSource(str(self.store.artifacts(key))) if (key := self.stored_key(name)) else self._own_model()

    def is_empty(self, checkpoint: str) -> bool:
        """Whether the model is the result of a search that found no mix."""
        steps = self.steps_behind(checkpoint)
        return bool(steps and steps[-1].unmet) and not files_in(self.store.artifacts(self.stored_key(checkpoint) or ""))

    @contextmanager
    def files(self, checkpoint: str, scratch: Path) -> Iterator[Mapping[str, Path]]:
        if key := self.stored_key(checkpoint):
            yield files_in(self.store.artifacts(key))
            return
        with model_view(self._own_model(), trust_code=self.trust_code, scratch=scratch) as folder:
            yield files_in(folder)

    def verify(self, checkpoint: str, hashes: Mapping[str, str]) -> None:
        """Raises InputError if the store's files are corrupt. `hashes` are of every byte, so no change escapes."""
        if (key := self.stored_key(checkpoint)) and self.store.recorded_hashes(key) != hashes:
            self.store.discard(key)
            raise self.lost(checkpoint)

    def stored_key(self, checkpoint: str) -> str | None:
        """The model's key in the store. None for the user's own folder, which is never copied into the store."""
        key = self.report.checkpoints[checkpoint].key
        if key not in (task.key for task in (*self.report.steps, *self.report.tasks)):
            return None
        if not key.isalnum() or self.store.find(key) is None:
            raise self.lost(checkpoint)
        return key

    def model_folders(self) -> list[Path]:
        """Where the user's own models lie, as far as the experiment's files can still be read."""
        try:
            trials = load_trials(self.folder, self.report.environment.assignments)
        except InputError:
            return []
        sources = (trial.project.model.source for trial in trials)
        paths = (Path(path) for source in sources for path in (source.path, *source.components.values()))
        return [path if path.is_dir() else path.parent for path in paths if path.exists()]

    def lost(self, checkpoint: str) -> InputError:
        problem = f"{checkpoint} is no longer in the store, or is damaged."
        return InputError(problem, "`np run` makes it again.", shown(self.folder))

    def _own_model(self) -> ModelSource:
        environment = self.report.environment
        if not self.report.checkpoints[INPUT_MODEL].size_bytes:
            raise InputError("This experiment makes no model.", "Add a step that does.", shown(self.folder))
        trials = load_trials(self.folder, environment.assignments)
        source = (matching_trial(self.report, trials) or trials[0]).project.model.source
        if (commit := environment.inputs["model"].get("commit")) and is_hub_id(source.path):
            return replace(source, revision=commit)
        if not is_same_input(self.report, "model", source, self.store.digests):
            problem = "The model's files are not those that the last run read, and np keeps no copy of them."
            raise InputError(problem, "`np run` brings the result up to date.", source.path)
        return source
