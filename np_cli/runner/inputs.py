"""Every model, data set and other file that an experiment names, by its role. A report records their hashes."""

from pathlib import Path

from np_cli.config.problems import Problems
from np_cli.measure.harness.files import LmTask
from np_cli.runner.keys import Contents, Hasher, Source
from np_cli.search.settings import SearchSettings
from np_cli.workspace.digests import file_digest
from np_cli.workspace.experiment import ExperimentSpec

Input = Source | Path


def inputs_of(experiment: ExperimentSpec) -> dict[str, Input]:
    return {role: named.source for role, named in experiment.project.inputs().items()} | step_inputs(experiment)


def step_inputs(experiment: ExperimentSpec) -> dict[str, Input]:
    """The inputs that run.yaml and run.detail.yaml name."""
    found: dict[str, Input] = {}
    tasks: dict[str, object] = {}
    for step in experiment.recipe.steps:
        found |= {f"{step.id}.{key}": source for key, source in experiment.datasets_of(step, Problems()).items()}
        for section in (step.choices, step.detail):
            if (hardware := Path(getattr(section, "hardware", None) or "")).is_absolute():
                found[f"{step.id}.hardware"] = hardware
        if isinstance(step.resolved.settings, SearchSettings):
            tasks[f"{step.id}.eval_metric"] = step.resolved.settings.metric
    for entry in experiment.recipe.evaluations:
        tasks |= {f"{entry.id}.metrics[{at}]": each.task for at, each in enumerate(entry.metrics or ())}
    return found | {role: task for role, task in tasks.items() if isinstance(task, LmTask)}


def contents_of(source: Input, hasher: Hasher) -> Contents:
    return {"sha256": file_digest(source)} if isinstance(source, Path) else hasher.contents(source)
