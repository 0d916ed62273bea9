"""np analyze"""

from typing import Annotated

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
from np_cli.cli.output import show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.quantize.graph.settings import AutomaticSettings, ErrorMetric
from np_cli.report.tables import Table
from np_cli.runner.inspection import analyze_sensitivity
from np_cli.runner.one_off import one_off_builder
from np_cli.workspace.experiment import load_experiment

app = typer.Typer()


@app.command()
def sensitivity(
    folder: Folder = HERE,
    step: StepOption = None,
    metric: Annotated[ErrorMetric, typer.Option(case_sensitive=False, help="What to rank by.")] = ErrorMetric.SNR,
    samples: Annotated[int, typer.Option(min=1, help="Calibration samples to try.")] = AutomaticSettings.num_samples,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Rank the modules by their sensitivity: the error from quantizing each alone."""
    experiment = load_experiment(folder, with_device(assignments, gpu_device))
    with ProgressDisplay() as display, one_off_builder(experiment.workspace, display, trust_code=trust_code) as builder:
        found = analyze_sensitivity(builder, experiment, step, metric, samples)
    if format is OutputFormat.JSON:
        show_json(found)
        return
    cells = ("{id}", "{name}", "{operator}", "{precision}", "{snr:.1f} dB", "{mse:.3g}", "{kld:.3g}", "{share:.1%}")
    header = ("Id", "Name", "Operator", "Precision", "SNR", "MSE", "KLD", "Share of error")
    first = ("Component",) * ("component" in found["modules"][0])
    rows = [[*(row["component"] for _ in first), *(cell.format_map(row) for cell in cells)] for row in found["modules"]]
    show_table(Table("", (*first, *header), rows))
    show(f"\nMeasured on {found['samples']} {'random inputs' if found['random_inputs'] else 'calibration samples'}.")
    show(found["verdict"])
