"""Whether a report still answers what an experiment's files ask, of the model and the data as they are now."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.errors import InputError, first_line
from np_cli.measure.harness.files import LmTask
from np_cli.measure.harness.hub_data import UNKNOWN_DATA
from np_cli.models.hub import HubReference, UnreachableHubError, resolve, start_run
from np_cli.models.source import ModelSource, is_hub_id, locate_model
from np_cli.models.weight_files import ADAPTER_CONFIG_FILE
from np_cli.report.model import Report, TrialReport
from np_cli.runner import released_reports
from np_cli.runner.inputs import Input, contents_of, inputs_of
from np_cli.runner.keys import Contents, Hasher
from np_cli.runner.settings_digest import settings_digest
from np_cli.workspace.digests import Digests, TooMuchToRead
from np_cli.workspace.experiment import ExperimentSpec, load_trials
from np_cli.workspace.jobs import CANCELLED, DIED, RUNNING, Job, Jobs
from np_cli.workspace.layout import find_experiment

RUN_AGAIN = "`np run` brings it up to date."
_SETTINGS_CHANGED = "The experiment's settings have changed since this result was made."
_QUICK_BYTES = 500_000_000
_ROLE_NAMES = {"model": "the model", "calibration": "the calibration data", "evaluation": "the evaluation data"}


def caveats(folder: Path, report: Report) -> list[str]:
    """Why a report may not be the result that its reader expects."""
    job = later_job(folder, report)
    return [*([describe_later_job(job)] if job else []), *(f"{text} {RUN_AGAIN}" for text in changes(folder, report))]


def later_job(folder: Path, report: Report | None) -> Job | None:
    """The last job, if it left no report: it still runs, or it was killed, or it met bad input."""
    job = Jobs(find_experiment(folder)[0]).latest(folder)
    if not job or job.result:
        return None
    return job if job.error == DIED or not (report and report.status == job.status) else None


def describe_later_job(job: Job) -> str:
    ending = {RUNNING: "is still running", CANCELLED: "was cancelled"}.get(job.status, job.status)
    return f"Job {job.id} {ending}, so this is the result of an earlier run. See `np status`."


def changes(folder: Path, report: Report, *, thorough: bool = False, of_inputs: bool = True) -> list[str]:
    """What has changed since a run, or one trial of it, in sentences.

    Unless `thorough`, it asks no hub, and passes over an input that would take seconds to hash.
    """
    try:
        trials = load_trials(folder, report.environment.assignments)
    except InputError as error:
        cause = first_line(getattr(error, "errors", (error,))[0])
        return [f"The experiment's files have changed since this result was made, and now hold an error: {cause}"]
    if thorough:
        start_run()
    state = trials[0].workspace.state
    checker = _InputChecker(Digests(state) if thorough else Digests(state, _QUICK_BYTES), thorough)
    found = [_SETTINGS_CHANGED] if report.trials and len(report.trials) != len(trials) else []
    runs: Sequence[Report] = report.trials or [report]
    for run in runs:
        trial = matching_trial(run, trials)
        if trial is None or not _has_same_settings(run, trial):
            found.append(_SETTINGS_CHANGED)
        if trial and of_inputs:
            found += checker.changes(run, trial)
    checker.digests.save()
    return list(dict.fromkeys(found))


def matching_trial(run: Report, trials: Sequence[ExperimentSpec]) -> ExperimentSpec | None:
    """What the files now say for the same point of the sweep."""
    point = run.settings if isinstance(run, TrialReport) else {}
    return next((trial for trial in trials if trial.settings == point), None)


def is_same_input(run: Report, role: str, source: Input, digests: Digests) -> bool:
    return _InputChecker(digests, thorough=True).is_same(run, role, source)


def _has_same_settings(run: Report, trial: ExperimentSpec) -> bool:
    if trial.files == run.environment.files or settings_digest(trial) == run.environment.settings_sha256:
        return True
    return released_reports.is_released(run) and released_reports.has_same_settings(run, trial)


class _InputChecker:
    def __init__(self, digests: Digests, thorough: bool) -> None:
        self.digests = digests
        self.thorough = thorough
        # Some of a model's files are listed only under `--trust-code`. Hashing runs none of them.
        self._hashers = [Hasher(self.digests, trust_code=trusted) for trusted in (False, True)]

    def changes(self, run: Report, trial: ExperimentSpec) -> Iterator[str]:
        for role, source in inputs_of(trial).items():
            if role not in run.environment.inputs or (_may_need_hub(source) and not self.thorough):
                continue
            name = _ROLE_NAMES.get(role, role)
            try:
                if not self.is_same(run, role, source):
                    yield f"The files of {name} have changed: they are not those that the last run read."
            except TooMuchToRead:
                continue
            except InputError as error:
                yield f"np cannot tell whether {name} has changed. {error.problem}"

    def is_same(self, run: Report, role: str, source: Input) -> bool:
        then: Mapping[str, str | None] = run.environment.inputs[role]
        if isinstance(source, ModelSource) and is_hub_id(source.path):
            return self._is_same_on_hub(source, then)
        if any(now.items() <= then.items() for now in self._hashes(source)):
            return True
        if not (released_reports.is_released(run) and isinstance(source, ModelSource | DataSource)):
            return False
        with suppress(InputError):
            return any(then["sha256"] == self.digests.of_files(files) for files in released_reports.file_lists(source))
        return False

    def _is_same_on_hub(self, source: ModelSource, then: Mapping[str, str | None]) -> bool:
        """Compares the commits and a hash of the tokenizer, so that no weights are downloaded."""
        try:
            located = locate_model(replace(source, weights=False))
            now = {"commit": located.commit, "tokenizer_sha256": self.digests.of_files(located.tokenizer_files)}
            for key in then:
                repository, _, revision = key.partition("@")
                if revision:
                    now[key] = resolve(HubReference(repository, revision))
        except UnreachableHubError:  # with no copy and no network, no newer commit is known
            return True
        return all(then[key] == now[key] for key in then.keys() & now.keys())

    def _hashes(self, source: Input) -> Iterator[Contents]:
        """Each hash that a run may have recorded. A run that reads only a model's config hashes no weights."""
        variants = [replace(source, weights=False), source] if isinstance(source, ModelSource) else [source]
        for hasher in self._hashers:
            for variant in variants:
                with suppress(InputError):
                    yield {key: value for key, value in contents_of(variant, hasher).items() if key != UNKNOWN_DATA}


def _may_need_hub(source: Input) -> bool:
    if not isinstance(source, ModelSource):
        return isinstance(source, LmTask) and source.data is None
    tokenizer = source.preprocess.tokenizer if isinstance(source.preprocess, TextPreprocess) else None
    has_adapter = Path(source.path, ADAPTER_CONFIG_FILE).is_file()  # its base model may be on the hub
    return is_hub_id(source.path) or has_adapter or bool(tokenizer and is_hub_id(tokenizer))
