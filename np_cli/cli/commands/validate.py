"""np validate"""

from np_cli.cli.options import HERE, Assignments, Folder, Format, FormatOption
from np_cli.cli.output import show, show_json
from np_cli.config.problems import InvalidFiles
from np_cli.errors import InputError
from np_cli.workspace.experiment import load_experiment

_LEFT_TO_RUN = (
    "that the device is present",
    "that the model loads, and has the inputs that `shapes` names",
    "that every sample can be read, suits the model and is finite",
    "that there are labels for the metrics that need them",
    "that each mixed_precision rule matches a module",
)


def command(folder: Folder = HERE, assignments: Assignments = None, format: FormatOption = Format.TABLE) -> None:
    try:
        experiment = load_experiment(folder, assignments or ())
    except InputError as failure:
        if format is Format.JSON:
            errors = failure.errors if isinstance(failure, InvalidFiles) else [failure]
            listed = [{"where": error.where, "problem": error.problem, "fix": error.fix} for error in errors]
            show_json({"valid": False, "errors": listed, "left_to_run": _LEFT_TO_RUN})
        raise
    if format is Format.JSON:
        show_json({"valid": True, "errors": [], "left_to_run": _LEFT_TO_RUN})
        return
    steps = ", ".join(step.id for step in experiment.recipe.steps) or "no steps"
    show(f"{experiment.name} is valid: {steps}.\nNo model was opened. `np run` checks the rest first:")
    for check in _LEFT_TO_RUN:
        show(f"  - {check}")
