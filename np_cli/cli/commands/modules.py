"""np modules"""

import typer

from np_cli.cli.options import (
    HERE,
    Assignments,
    DeviceOption,
    Folder,
    FormatOption,
    OutputFormat,
    StepOption,
    TrustCode,
    with_device,
)
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_rows
from np_cli.runner.inspection import list_modules
from np_cli.runner.one_off import one_off_builder
from np_cli.workspace.experiment import load_experiment

app = typer.Typer()


@app.command()
def ls(
    folder: Folder = HERE,
    step: StepOption = None,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """List each module's id, name, operator, shape and precision, as graph_quantize meets them."""
    experiment = load_experiment(folder, with_device(assignments, gpu_device))
    with ProgressDisplay() as display, one_off_builder(experiment.workspace, display, trust_code=trust_code) as builder:
        rows = list_modules(builder, experiment, step)
    show_rows(rows, format, "The model has no module that can be quantized.")
