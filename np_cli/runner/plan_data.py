"""Which of a project's samples the steps see, and which the results are measured on."""

from dataclasses import replace

from np_cli.config.recipe import Recipe
from np_cli.data.descriptions import DataSource
from np_cli.steps.jobs import Data, Part
from np_cli.workspace.experiment import ProjectSpec
from np_cli.workspace.sources import Named


def divide_data(project: ProjectSpec, recipe: Recipe) -> tuple[Data | None, Data | None, list[str]]:
    """The samples that steps may see, the samples that results are measured on, and what to tell the user."""

    def use(named: Named[DataSource], part: Part = Part.WHOLE) -> Data:
        return Data(named.source, part, recipe.batch_size)

    calibration, evaluation = project.calibration, project.evaluation
    if calibration and evaluation:
        same = calibration.source.path == evaluation.source.path and recipe.steps and recipe.evaluations
        note = "Calibration and evaluation are the same samples, so the scores may flatter the result."
        return use(calibration), use(evaluation), [note] if same else []
    only = calibration or evaluation
    if only is None:
        return None, None, ["The project has no data, so every check and measurement runs on random inputs."]
    calibrates = any(
        step.resolved.needs_calibration or (calibration and step.resolved.welcomes_calibration) for step in recipe.steps
    )
    if calibrates and recipe.evaluations:
        note = f"{only.name} is the only data set, so it is split, with a fixed seed, into calibration and evaluation."
        return use(only, Part.CALIBRATION), use(only, Part.EVALUATION), [note]
    if calibrates:
        return use(only), None, [] if calibration else [f"There is no calibration set, so {only.name} serves as one."]
    if calibration:
        note = f"There is no evaluation set, so results are measured on {only.name}, which the steps see too."
        return use(only), use(only), [note] if recipe.evaluations else []
    note = "There is no calibration set and no step needs one, so the steps check themselves on random inputs."
    return None, use(only), [note] if recipe.steps else []


def one_at_a_time(data: Data | None) -> Data | None:
    return data and replace(data, batch_size=1)
