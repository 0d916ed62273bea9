"""Whether a report still answers what an experiment's files ask."""

import hashlib
from pathlib import Path

from np_cli.config.run_files import PROJECT_FILE
from np_cli.errors import InputError
from np_cli.report.model import Report
from np_cli.workspace.experiment import Experiment, file_digests, load_experiment

OUT_OF_DATE = "The experiment's files have changed since this result was made; `np run` brings it up to date."


def settings_digest(experiment: Experiment) -> str:
    """The same for files that differ only in comments, in layout, or in defaults that one of them spells out."""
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
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def is_out_of_date(folder: Path, report: Report) -> bool:
    now, then = file_digests(folder), report.environment
    if now == then.files:
        return False
    if now[PROJECT_FILE] != then.files.get(PROJECT_FILE):
        return True
    try:
        return settings_digest(load_experiment(folder, then.assignments)) != then.settings_sha256
    except InputError:
        return True
