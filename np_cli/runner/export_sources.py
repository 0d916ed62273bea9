"""Where the files of a run's checkpoint are: in the store, in the user's own folder, or yet to be made from a mix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.measures import INPUT_MODEL
from np_cli.config.problems import shown
from np_cli.engines.models.source import ModelSource, locate_model
from np_cli.errors import InputError
from np_cli.report.model import Report, TaskReport, TrialReport
from np_cli.runner.keys import Hasher
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.store import Store, files_in


@dataclass(frozen=True)
class LastRun:
    folder: Path
    report: Report  # of a sweep, one trial's
    store: Store
    trust_code: bool

    def steps_behind(self, checkpoint: str) -> list[TaskReport]:
        """Those that made it. A step that passes its input on makes nothing."""
        names = [INPUT_MODEL, *(step.id.upper() for step in self.report.steps)]
        return self.report.steps[: next(at for at, name in enumerate(names) if self.report.is_same(name, checkpoint))]

    def input_of(self, checkpoint: str) -> ModelSource:
        """The Hugging Face folder that the last step behind a checkpoint was given."""
        earlier = self.steps_behind(checkpoint)[:-1]
        name = earlier[-1].id.upper() if earlier else INPUT_MODEL
        return ModelSource(str(self.store.artifacts(key))) if (key := self.stored_key(name)) else self._own_model()

    def files(self, checkpoint: str) -> Mapping[str, Path]:
        if key := self.stored_key(checkpoint):
            return files_in(self.store.artifacts(key))
        located = locate_model(self._own_model(), trust_code=self.trust_code)
        return {name: file for name, file in located.files.items() if file == located.folder / name}

    def stored_key(self, checkpoint: str) -> str | None:
        """None for the user's own checkpoint, which is never copied into the store."""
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
        settings = self.report.settings if isinstance(self.report, TrialReport) else {}
        source = next((trial for trial in trials if trial.settings == settings), trials[0]).project.model.source
        then = environment.inputs["model"]
        source = replace(source, revision=then["commit"]) if then.get("commit") else source
        if Hasher(self.store.digests, trust_code=self.trust_code).contents(source)["sha256"] != then["sha256"]:
            fix = "`np run` brings the result up to date. Pass `--trust-code` here if, and only if, the run had it."
            raise InputError("The model's files are not those that the last run read.", fix, source.path)
        return source
