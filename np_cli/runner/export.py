"""Copying a model out of the store, with a manifest, if it is a result that can be trusted."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.measures import INPUT_MODEL
from np_cli.config.problems import shown, suggest
from np_cli.data.side_files import CONFIG_FILE
from np_cli.errors import InputError, RequirementError
from np_cli.models.hub import local_copy_notes
from np_cli.models.source import ModelSource, is_hub_id
from np_cli.models.view import model_view
from np_cli.progress import Progress
from np_cli.report.model import Report, Status, TaskReport, TrialReport, read_report
from np_cli.report.trials import find_trial
from np_cli.runner import released_reports
from np_cli.runner.destination import Destination
from np_cli.runner.freshness import changes, describe_later_job, is_same_input, later_job, matching_trial
from np_cli.runner.manifest import describe_result, needs_vnni
from np_cli.runner.search import apply_mix, check_for_export
from np_cli.runner.space import explaining_lack_of_space
from np_cli.search.mix import MIX_FILE
from np_cli.targets.lookup import model_suffixes
from np_cli.workspace.digests import folder_hashes
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.layout import find_experiment
from np_cli.workspace.store import Store
from np_cli.writing import files_in, staging

_UNFINISHED = {Status.FAILED: "failed", Status.CANCELLED: "was cancelled"}


@dataclass(frozen=True)
class Export:
    output: Path
    checkpoint: str  # the stage, under the name of the flag that chooses it
    files: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class LastRun:
    """Finds the files of a run's models: in the store, or in the user's own folder."""

    folder: Path
    whole: Report
    report: Report  # the same, or in a sweep one trial's
    store: Store
    trust_code: bool

    @property
    def is_winner(self) -> bool:
        """Then it stands for the whole sweep."""
        winner = self.whole.winner
        return winner is not None and isinstance(self.report, TrialReport) and self.report.trial == winner.trial

    def steps_behind(self, stage: str) -> list[TaskReport]:
        """The steps that made the model of this name. A step that passes its input on makes nothing."""
        names = [INPUT_MODEL, *(step.id.upper() for step in self.report.steps)]
        return self.report.steps[: next(at for at, name in enumerate(names) if self.report.is_same(name, stage))]

    def input_of(self, stage: str) -> ModelSource:
        """The Hugging Face folder that the last step behind a model was given."""
        earlier = self.steps_behind(stage)[:-1]
        name = earlier[-1].id.upper() if earlier else INPUT_MODEL
        return ModelSource(str(self.store.artifacts(key))) if (key := self.stored_key(name)) else self._own_model()

    def is_empty(self, stage: str) -> bool:
        """Whether the model is the result of a search that found no mix."""
        steps = self.steps_behind(stage)
        return bool(steps and steps[-1].unmet) and not files_in(self.store.artifacts(self.stored_key(stage) or ""))

    @contextmanager
    def files(self, stage: str, scratch: Path) -> Iterator[Mapping[str, Path]]:
        if key := self.stored_key(stage):
            yield files_in(self.store.artifacts(key))
            return
        with model_view(self._own_model(), trust_code=self.trust_code, scratch=scratch) as folder:
            yield files_in(folder)

    def verify(self, stage: str, hashes: Mapping[str, str]) -> None:
        """Raises InputError if the store's files are corrupt. `hashes` are of every byte, so no change escapes."""
        if (key := self.stored_key(stage)) and self.store.recorded_hashes(key) != hashes:
            self.store.discard(key)
            raise self.lost(stage)

    def stored_key(self, stage: str) -> str | None:
        """The model's key in the store. None for the user's own folder, which is never copied into the store."""
        key = self.report.checkpoints[stage].key
        if key not in (task.key for task in (*self.report.steps, *self.report.tasks)):
            return None
        if not key.isalnum() or self.store.find(key) is None:
            raise self.lost(stage)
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

    def lost(self, stage: str) -> InputError:
        problem = f"{stage} is no longer in the store, or is damaged."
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


def read_last_run(given: Path, trial: int | None, trust_code: bool) -> LastRun:
    workspace, folder = find_experiment(given)
    whole = read_report(folder)
    report = find_trial(whole, trial) if whole.trials or trial is not None else whole
    return LastRun(folder, whole, report, Store(workspace.state), trust_code)


def export_result(last: LastRun, stage: str, destination: Destination, anyway: bool, progress: Progress) -> Export:
    """Exports a model that the last run made. One that cannot be trusted is refused, unless `anyway`."""
    report, name, output = last.report, stage.upper(), destination.folder
    _refuse_absent(last, stage)
    check_output(destination, last.model_folders())
    steps, winner = last.steps_behind(name), last.whole.winner if last.is_winner else None
    unmet = [*report.unmet(), *released_reports.ruin(report, name, steps)]
    doubts = [*(f"Not met: {text}" for text in unmet), *_doubts(last), *_unasked_full_range(last, name)]
    doubts += released_reports.language_model_faults(report, steps)
    if doubts and not anyway:
        misses_requirement = bool(unmet) and report.status not in _UNFINISHED
        raise _refusal(last.folder, doubts, misses_requirement or report.status is Status.REQUIREMENT_NOT_MET)
    with explaining_lack_of_space(), staging(output) as staged:
        hashes, warnings = _copy_out(last, name, destination, staged.new, progress)
        description = describe_result(report, name, steps, doubts, staged.new)
        if winner:
            description["winner"] = winner.model_dump(include={"confirmed", "notes"})
        files = destination.take_export(staged, description, hashes, ())
    warnings += [*local_copy_notes(), *(winner.notes if winner else ())]
    warnings += [f"{step.id}: {text}" for step in steps for text in step.warnings if text not in warnings]
    if assignments := report.environment.assignments:
        warnings.append(f"The last run overrode the YAML files with `--set`: {', '.join(assignments)}.")
    return Export(output, name, files, [*doubts, *warnings])


def check_output(destination: Destination, model_folders: Iterable[Path]) -> None:
    output = destination.folder
    is_named_as_file = output.suffix.lower() in (*model_suffixes(), ".safetensors")
    if output.is_file() or (is_named_as_file and not output.exists()):
        fix = "Name a folder: it will hold the model, its manifest and what is needed to use it."
        raise InputError("An export is a folder, not a file.", fix, str(output))
    destination.check(model_folders)


def _refuse_absent(last: LastRun, stage: str) -> None:
    report, name = last.report, stage.upper()
    if name not in report.checkpoints:
        problem = f"{_subject(report)} made no model named `{stage}`."
        if isinstance(report, TrialReport) and report.status is Status.SKIPPED:
            raise InputError(f"{problem} {report.lost}", "To run every trial, remove `winner` from run.yaml.")
        if report.status not in _UNFINISHED:
            raise InputError(problem, suggest(name, report.checkpoints), "--checkpoint")
        raise InputError(problem + _cause(report), "It did not finish. `np report` says why, and `np run` resumes it.")
    if last.is_empty(name):
        problem = "The search found nothing within its budget, so there is no model."
        raise RequirementError(problem, "Widen it.", shown(last.folder))


def _doubts(last: LastRun) -> list[str]:
    """Why the result may not answer what the user last asked."""
    report, doubts = last.report, []
    if report.status in _UNFINISHED:
        doubts.append(f"{_subject(report)} {_UNFINISHED[report.status]}, so it is not proven.{_cause(report)}")
    elif report.status is Status.SKIPPED:
        doubts.append(f"{_subject(report)} could not win, so it was not evaluated.")
    elif report.status is Status.REQUIREMENT_NOT_MET and not report.unmet():
        why = report.lost if isinstance(report, TrialReport) else None
        doubts.append(f"{_subject(report)} missed a requirement. {why or ''}".rstrip())
    if job := later_job(last.folder, last.whole):
        doubts.append(describe_later_job(job))
    return doubts + changes(last.folder, last.whole if last.is_winner else report, thorough=True)


def _unasked_full_range(last: LastRun, stage: str) -> list[str]:
    is_unasked = released_reports.took_machines_instruction_set(last.report, last.steps_behind(stage))
    if not (is_unasked and (key := last.stored_key(stage)) and needs_vnni(last.store.artifacts(key))):
        return []
    return [
        "np 0.1 gave this model full-range INT8 weights, which an x86 without VNNI computes wrongly. "
        "A new run makes weights that are right on every processor, unless you set `instruction_set`."
    ]


def _refusal(folder: Path, doubts: Sequence[str], misses_requirement: bool) -> InputError | RequirementError:
    problem = "\n  ".join(("Nothing is exported.", *doubts))
    anyway = "`--anyway` exports the result as it is, and says so in the manifest."
    if misses_requirement:
        fix = f"Change the settings or the requirement, and run it again. {anyway}"
        return RequirementError(problem, fix, shown(folder))
    return InputError(problem, f"Let `np run` finish, which reuses what is still valid. {anyway}", shown(folder))


def _subject(report: Report) -> str:
    return f"Trial {report.trial}" if isinstance(report, TrialReport) else "The last run"


def _cause(report: Report) -> str:
    return f" It ended with: {report.error.splitlines()[0]}" if report.error else ""


def _copy_out(
    last: LastRun, stage: str, destination: Destination, folder: Path, progress: Progress
) -> tuple[Mapping[str, str], list[str]]:
    """Fills the folder. Returns its files' hashes, and any warnings."""
    with last.files(stage, scratch=folder.parent) as sources:
        if MIX_FILE in sources and CONFIG_FILE not in sources:
            last.verify(stage, folder_hashes(sources[MIX_FILE].parent))
            model = last.input_of(stage)
            check_for_export(destination, model, sources[MIX_FILE], last.trust_code)
            applied = apply_mix(model, sources[MIX_FILE].parent, folder, None, progress, last.trust_code)
            return folder_hashes(folder), list(applied.warnings)
        destination.check_files(sources)
        for count, (name, file) in enumerate(sources.items()):
            progress("Copying", count, len(sources))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    last.verify(stage, hashes := folder_hashes(folder))
    return hashes, []
