"""Whether a report still answers what an experiment's files ask."""

import hashlib
from dataclasses import replace
from pathlib import Path

from np_cli.config.run_files import PROJECT_FILE
from np_cli.errors import InputError
from np_cli.report.model import Report
from np_cli.workspace.experiment import Experiment, file_digests, load_trials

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
