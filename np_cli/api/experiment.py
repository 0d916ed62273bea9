"""An experiment's folder, and all that can be done with it.

What runs or exports is imported where it is needed, since `np validate` and `np status` must answer at once.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.errors import InputError
from np_cli.progress import Progress, silent
from np_cli.workspace.experiment import ExperimentSpec, load_trials
from np_cli.workspace.jobs import Job, Jobs
from np_cli.workspace.layout import experiment_name, find_experiment
from np_cli.workspace.sources import located

if TYPE_CHECKING:
    from np_cli.report.model import Report
    from np_cli.runner.export import Export
    from np_cli.runner.tasks import Observer

Overrides = Mapping[str, object] | Sequence[str]
"""Settings for one call, by the paths that `--set` takes; or `KEY=VALUE` texts, as they would be typed."""


@dataclass(frozen=True)
class Validation:
    """What an experiment's files ask for, once they are known to be valid."""

    steps: list[str]  # their ids; of a sweep, the first trial's
    trials: int  # 0 without a sweep
    warnings: list[str]


class Experiment:
    """A folder with a run.yaml. Each method reads the files anew, so they may be edited between calls."""

    def __init__(self, folder: str | os.PathLike[str] = ".") -> None:
        workspace, self.folder = find_experiment(Path(folder).expanduser())
        self._jobs = Jobs(workspace)

    def __repr__(self) -> str:
        return f"Experiment({str(self.folder)!r})"

    @property
    def name(self) -> str:
        """`project/experiment`"""
        return experiment_name(self.folder)

    def validate(self, overrides: Overrides = ()) -> Validation:
        """Raises an InputError that lists every error in the files. No model is opened."""
        trials = load_trials(self.folder, _assignments(overrides))
        one_a_device = {trial.device: trial for trial in trials}.values()
        steps = [step for trial in trials for step in trial.recipe.steps]
        of_steps = [str(step.locate(warning)) for step in steps for warning in step.resolved.warnings]
        return Validation(
            [step.id for step in trials[0].recipe.steps],
            len(trials) if trials[0].settings else 0,
            [*(warning for trial in one_a_device for warning in _absent_gpu(trial)), *dict.fromkeys(of_steps)],
        )

    def run(
        self,
        overrides: Overrides = (),
        *,
        force: bool = False,
        trust_code: bool = False,
        executor: str = "local",
        ray_address: str | None = None,
        observer: Observer | None = None,
    ) -> Report:
        """Runs what is not cached, as a job. A requirement that is not met raises nothing: see the report's status.

        Without an `observer`, progress goes to the logger `np_cli`.
        """
        from np_cli.runner.executors import RunOptions
        from np_cli.runner.jobs import run_job
        from np_cli.runner.tasks import Logged

        options = RunOptions(_assignments(overrides), force, trust_code, executor.lower(), ray_address)
        return run_job(self.folder, options, observer or Logged())

    def start(
        self,
        overrides: Overrides = (),
        *,
        force: bool = False,
        trust_code: bool = False,
        executor: str = "local",
        ray_address: str | None = None,
    ) -> Job:
        """Starts the same run in the background, where it outlives this process."""
        from np_cli.runner.executors import RunOptions
        from np_cli.runner.jobs import start_detached

        options = RunOptions(_assignments(overrides), force, trust_code, executor.lower(), ray_address)
        return start_detached(self.folder, options)

    def last_job(self) -> Job | None:
        return self._jobs.latest(self.folder)

    def cancel(self) -> Job | None:
        """Stops the running job, if there is one, and returns it once it has ended."""
        from np_cli.workspace.cancel import cancel_job

        running = self._jobs.running(self.folder)
        return running and cancel_job(self._jobs, running.id)

    def report(self, trial: int | None = None) -> Report:
        """The last run's report, or one trial's part of it."""
        from np_cli.report.model import read_report
        from np_cli.report.trials import find_trial

        report = read_report(self.folder)
        return report if trial is None else find_trial(report, trial)

    def export(
        self,
        output: str | os.PathLike[str],
        *,
        checkpoint: str = "OUTPUT_MODEL",
        trial: int | None = None,
        force: bool = False,
        anyway: bool = False,
        trust_code: bool = False,
        progress: Progress = silent,
    ) -> Export:
        """Copies the last run's result, or a step's, into a folder. Only `force` replaces a file that differs.

        A result that is unfinished, out of date or misses a requirement is refused, unless `anyway`.
        """
        from np_cli.runner.destination import Destination
        from np_cli.runner.export import export_result, read_last_run

        destination = Destination(Path(output).expanduser(), force, "--output")
        return export_result(read_last_run(self.folder, trial, trust_code), checkpoint, destination, anyway, progress)


def as_yaml(value: object, where: str) -> str:
    """A Python value as YAML text, so that it is checked as a value in a file would be."""

    def plain(item: object) -> object:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):  # numpy's and PyTorch's numbers and arrays
            return item.tolist()
        raise InputError(f"A {type(item).__name__} cannot be a setting.", "Give text, numbers, lists or dicts.", where)

    return json.dumps(value, default=plain, ensure_ascii=False)


def _assignments(overrides: Overrides) -> tuple[str, ...]:
    if isinstance(overrides, Mapping):
        return tuple(f"{key}={as_yaml(value, key)}" for key, value in overrides.items())
    return (overrides,) if isinstance(overrides, str) else tuple(overrides)


def _absent_gpu(trial: ExperimentSpec) -> list[str]:
    """A warning if the GPU is absent. It is no error, since the run may take place on another machine."""
    if trial.device in ("auto", "cpu"):
        return []
    from np_cli.machine.devices import resolve_devices

    try:
        resolve_devices(trial.device)
    except InputError as error:
        return [str(located(error, trial.device_where, "`np run` would stop here. "))]
    return []
