"""np validate"""

from np_cli.api.experiment import Experiment
from np_cli.cli.options import HERE, Assignments, Folder, FormatOption, OutputFormat
from np_cli.cli.output import show, show_json, warn
from np_cli.config.problems import InvalidFiles
from np_cli.errors import InputError
from np_cli.report.text import counted

_LEFT_TO_RUN = (
    "that the runtime can use the device",
    "that the model loads, and has the inputs that `shapes` names",
    "that every sample can be read, suits the model and is finite",
    "that each metric has labels if it needs them, and suits a model from the hub",
    "that each mixed_precision rule matches a module",
)


def command(folder: Folder = HERE, assignments: Assignments = None, format: FormatOption = OutputFormat.TABLE) -> None:
    try:
        experiment = Experiment(folder)
        found = experiment.validate(assignments or ())
    except InputError as failure:
        if format is OutputFormat.JSON:
            errors = failure.errors if isinstance(failure, InvalidFiles) else [failure]
            listed = [{"where": error.where, "problem": error.problem, "fix": error.fix} for error in errors]
            show_json({"valid": False, "errors": listed, "warnings": [], "left_to_run": _LEFT_TO_RUN})
        raise
    warn(*found.warnings)
    if format is OutputFormat.JSON:
        show_json({"valid": True, "errors": [], "warnings": found.warnings, "left_to_run": _LEFT_TO_RUN})
        return
    steps = ", ".join(found.steps) or "no steps"
    steps += f", in a sweep of {counted(found.trials, 'trial')}" if found.trials else ""
    show(f"{experiment.name} is valid: {steps}.\nNo model was opened. `np run` checks the rest first:")
    for check in _LEFT_TO_RUN:
        show(f"  - {check}")
