"""np validate"""

from np_cli.cli.options import HERE, Assignments, Folder, Format, FormatOption
from np_cli.cli.output import say, show, show_json
from np_cli.config.problems import InvalidFiles
from np_cli.errors import InputError
from np_cli.workspace.experiment import Experiment, load_trials
from np_cli.workspace.sources import located

_LEFT_TO_RUN = (
    "that ONNX Runtime can use the device",
    "that the model loads, and has the inputs that `shapes` names",
    "that every sample can be read, suits the model and is finite",
    "that each metric suits the model, and has labels if it needs them",
    "that each mixed_precision rule matches a module",
)


def command(folder: Folder = HERE, assignments: Assignments = None, format: FormatOption = Format.TABLE) -> None:
    try:
        trials = load_trials(folder, assignments or ())
    except InputError as failure:
        if format is Format.JSON:
            errors = failure.errors if isinstance(failure, InvalidFiles) else [failure]
            listed = [{"where": error.where, "problem": error.problem, "fix": error.fix} for error in errors]
            show_json({"valid": False, "errors": listed, "warnings": [], "left_to_run": _LEFT_TO_RUN})
        raise
    experiment = trials[0]
    one_a_device = {trial.device: trial for trial in trials}.values()
    warnings = [warning for trial in one_a_device for warning in _absent_gpu(trial)]
    for warning in warnings:
        say(f"Warning: {warning}")
    if format is Format.JSON:
        show_json({"valid": True, "errors": [], "warnings": warnings, "left_to_run": _LEFT_TO_RUN})
        return
    steps = ", ".join(step.id for step in experiment.recipe.steps) or "no steps"
    steps += f", in a sweep of {len(trials)} trial{'s' * (len(trials) > 1)}" if experiment.settings else ""
    show(f"{experiment.name} is valid: {steps}.\nNo model was opened. `np run` checks the rest first:")
    for check in _LEFT_TO_RUN:
        show(f"  - {check}")


def _absent_gpu(experiment: Experiment) -> list[str]:
    """No error, since files are often checked on one machine and run on another."""
    if experiment.device in ("auto", "cpu"):
        return []
    from np_cli.runtimes.devices import resolve_devices  # slow to import, for a command that must answer at once

    try:
        resolve_devices(experiment.device)
    except InputError as error:
        return [str(located(error, experiment.device_where, "`np run` would stop here. "))]
    return []
