"""np ffn"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from np_cli.cli.flags import declared_flags
from np_cli.cli.options import DeviceOption, FormatOption, OutputFormat, TrustCode
from np_cli.cli.output import say, show, show_json, warn
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import as_text, show_table
from np_cli.config.problems import Problems
from np_cli.config.steps.ffn_quantize import FfnChoices, FfnDetail, resolve_ffn
from np_cli.config.steps.graph_quantize import GraphCalibration
from np_cli.errors import InputError, RequirementError
from np_cli.models.onnx.external_data import external_data_files
from np_cli.report.tables import Table
from np_cli.summaries.stored import as_stored
from np_cli.workspace.arguments import (
    at_its_flag,
    dataset_argument,
    device_argument,
    flag_values,
    model_argument,
    naming_flags,
)

if TYPE_CHECKING:
    from np_cli.quantize.graph.ffn.pipeline import FfnResult

app = typer.Typer()

_KEYS = ("precision", "layer_filter", "residual", "residual_filter", "external_data", "instruction_set")

Model = Annotated[
    str, typer.Option("--model", "--input", help="A .onnx or .onnxtxt file, or any other model that np can export.")
]


@app.command("list")
def list_layers(
    model: Model,
    layer_filter: Annotated[str | None, typer.Option(metavar="REGEX", help="Only layers with this in a name.")] = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """List the linear layers that have a bias, with their activations, precisions and blocks."""
    from np_cli.quantize.graph.ffn.listing import describe_listing, list_ffns
    from np_cli.runner.ffn import graph_file

    pattern = flag_values(FfnChoices, layer_filter=layer_filter).layer_filter
    source = model_argument(model).source
    with naming_flags(), ProgressDisplay() as display, graph_file(source, display, trust_code) as graph:
        listing = list_ffns(graph, pattern)
    if format is OutputFormat.JSON:
        show_json(as_stored(listing))
        return
    if listing.ffns:
        rows = [
            (row.module_id, row.name, "{} x {}".format(*row.shape), row.activation, row.precision, row.block)
            for row in listing.ffns
        ]
        columns = ("Id", "Name", "In x out", "Activation", "Precision", "Block")
        show_table(Table("", columns, [list(map(as_text, row)) for row in rows]))
        show()
    show("\n".join(describe_listing(listing)))


@app.command()
@declared_flags(FfnDetail, _KEYS)
def quantize(
    model: Model,
    output: Annotated[Path | None, typer.Option(help="The file to write. It may be the input.")] = None,
    *,
    list_only: Annotated[bool, typer.Option("--list-only", help="The same as `np ffn list`.")] = False,
    calibration: Annotated[str | None, typer.Option(help="A data set. With it, activations are quantized.")] = None,
    num_samples: Annotated[int | None, typer.Option(help="Calibration samples to use; by default all.")] = None,
    gpu_device: DeviceOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output, and its data file.")] = False,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
    **flags: Any,
) -> None:
    """Convert the FFNs to a precision, and keep the residual stream out of INT8 where that would destroy it."""
    resolved = resolve_ffn(FfnChoices(), flag_values(FfnDetail, **flags))
    Problems(map(at_its_flag, resolved.errors)).raise_any()
    if list_only:
        list_layers(model, flags["layer_filter"], trust_code, format)
        if output is not None:
            warn(f"With --list-only, {output} is not written.")
        return
    if output is None:
        raise InputError("No output is named.", "Add `--output FILE.onnx`, or `--list-only`.", "--output")
    if num_samples is not None and calibration is None:
        raise InputError("There is no data to take samples of.", "Add `--calibration`.", "--num-samples")
    from np_cli.quantize.graph.ffn.destination import Output
    from np_cli.runner.ffn import calibration_samples, graph_file, quantize_file

    count = flag_values(GraphCalibration, num_samples=num_samples).num_samples
    source, device = model_argument(model).source, device_argument(gpu_device)
    data = None if calibration is None else dataset_argument(calibration).source
    target = Output(output := output.expanduser(), Path(source.path), force)
    target.check(resolved.settings.external_data)
    with naming_flags(), ProgressDisplay() as display, graph_file(source, display, trust_code) as graph:
        progress = partial(display.progressed, "ffn_quantize")
        with calibration_samples(source, data, count, progress, trust_code) as samples:
            result = quantize_file(graph, target, resolved.settings, samples, device, progress)
    warn(*result.warnings)
    if format is OutputFormat.JSON:
        show_json({"output": output, **as_stored(result.summary), "warnings": result.warnings, "ruined": result.ruined})
    else:
        _show_result(result, output)
    for text in result.ruined:
        say(f"Error: {text}")
    if result.ruined:
        raise typer.Exit(RequirementError.exit_status)


def _show_result(result: "FfnResult", output: Path) -> None:
    if rows := [row for row in result.summary.residual_adds if row.largest is not None]:
        cells = [(row.name, f"{row.largest:.4g}", row.carry or "", row.norm or "") for row in rows]
        show_table(Table("", ("Residual Add", "Largest value", "Carried on as", "Into the norm as"), cells))
        show()
    show("\n".join(result.highlights()))
    data = external_data_files(output).values() if result.summary.external_data else ()
    show(f"Wrote {' and '.join([str(output), *(file.name for file in data)])}.")
