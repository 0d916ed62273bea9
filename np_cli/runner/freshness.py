"""Whether a report still answers what an experiment's files ask."""

import hashlib
from dataclasses import replace
from pathlib import Path

from np_cli.config.run_files import PROJECT_FILE
from np_cli.errors import InputError
from np_cli.report.model import Report
from np_cli.workspace.experiment import Experiment, file_digests, load_trials
from np_cli.workspace.jobs import CANCELLED, RUNNING, Job, Jobs
from np_cli.workspace.layout import find_experiment

OUT_OF_DATE = "The experiment's files have changed since this result was made; `np run` brings it up to date."


def settings_digest(*trials: Experiment) -> str:
    """The same for files that differ only in comments, in layout, or in defaults that one of them spells out."""
    return hashlib.sha256("".join(repr(_settings(trial)) for trial in trials).encode()).hexdigest()


def _settings(experiment: Experiment) -> tuple[object, ...]:
    recipe = experiment.recipe
    steps = [(step.id, step.resolved.settings, step.resolved.num_samples) for step in recipe.steps]
    evaluations = [
        (
            entry.source,
            entry.target,
            [(each.metric, each.source, each.target) for each in entry.metrics or ()],
            [each.limit.on(each.metric) for each in entry.requirements],
        )
        for entry in recipe.evaluations
    ]
    settings = (steps, recipe.profiles, evaluations, recipe.batch_size, experiment.device)
    # These count only where they are set, so that an experiment without them has the digest that its report holds.
    optional = [
        list(experiment.settings.values()),
        [(entry.id, entry.prompt_tokens) for entry in recipe.profiles if entry.prompt_tokens],
        [(entry.id, "new", entry.new_tokens) for entry in recipe.profiles if entry.new_tokens],
        [(entry.id, entry.sequence_length) for entry in recipe.evaluations if entry.sequence_length],
        [(entry.id, "samples", entry.num_samples) for entry in recipe.evaluations if entry.num_samples],
        [
            replace(each.task, task=each.task.name, data=each.task.data and Path(each.task.data).name)
            for entry in recipe.evaluations
            for each in entry.metrics or ()
            if each.task
        ],
    ]
    return (*settings, *filter(None, optional))


def caveats(folder: Path, report: Report) -> list[str]:
    """Why a report may not be the result that its reader expects."""
    job = later_job(folder, report)
    ending = job and {RUNNING: "is still running", CANCELLED: "was cancelled"}.get(job.status, job.status)
    earlier = [f"Job {job.id} {ending}, so this is the result of an earlier run. See `np status`."] if job else []
    return earlier + [OUT_OF_DATE] * is_out_of_date(folder, report)


def later_job(folder: Path, report: Report | None) -> Job | None:
    """The last job, if it left no report: it still runs, or it was killed, or it met bad input."""
    job = Jobs(find_experiment(folder)[0]).latest(folder)
    return job if job and not job.result and not (report and report.status == job.status) else None


def is_out_of_date(folder: Path, report: Report) -> bool:
    now, then = file_digests(folder), report.environment
    if now == then.files:
        return False
    if now[PROJECT_FILE] != then.files.get(PROJECT_FILE):
        return True
    try:
        return settings_digest(*load_trials(folder, then.assignments)) != then.settings_sha256
    except InputError:
        return True
