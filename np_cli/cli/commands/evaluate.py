"""np evaluate"""

from pathlib import Path
from typing import Annotated

import typer

from np_cli.cli.options import DeviceOption, Format, FormatOption, ModelArgument, Shapes, TaskOption, TrustCode
from np_cli.cli.output import say, show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.config.measures import EvaluateDetail
from np_cli.config.run_files import GlobalDetail
from np_cli.report.tables import Table, metric_table, show_metric
from np_cli.runner.one_off import evaluate_model, one_off_builder
from np_cli.steps.jobs import Data
from np_cli.workspace.arguments import dataset_argument, device_argument, flag_values, model_argument
from np_cli.workspace.layout import find_workspace


def command(
    model: ModelArgument,
    data: Annotated[str, typer.Option(help="A path, a registered name or a YAML file.")],
    source: Annotated[str | None, typer.Option(help="A model to compare with. Its preprocessing serves both.")] = None,
    metrics: Annotated[str | None, typer.Option(help="Such as SNR,F1. By default those that suit the task.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Samples run together; by default 1.")] = None,
    shape: Shapes = None,
    task: TaskOption = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = Format.TABLE,
) -> None:
    workspace = find_workspace(Path.cwd())
    listed = flag_values(EvaluateDetail, metrics=metrics and metrics.replace(",", " ").split()).metrics
    names = list(dict.fromkeys(name for item in listed or () for name in item))
    batch_size = flag_values(GlobalDetail, batch_size=batch_size).batch_size
    target = model_argument(model, workspace, task, shape or ())
    reference = model_argument(source, workspace, task, shape or ()) if source else None
    samples, device = Data(dataset_argument(data, workspace).source, batch_size=batch_size), device_argument(gpu_device)
    with ProgressDisplay() as display, one_off_builder(workspace, display, trust_code=trust_code) as builder:
        results, warnings = evaluate_model(builder, target, reference, samples, names, device)
    for warning in warnings:
        say(f"Warning: {warning}")
    if format is Format.JSON:
        show_json({"metrics": [metric.model_dump(mode="json") for metric in results], "warnings": warnings})
        return
    alone = [(metric.name, show_metric(metric, metric.value), metric.note or "") for metric in results]
    show_table(metric_table(results) if source else Table("Evaluation", ("Metric", model, ""), alone))
    show(f"\nMeasured on {results[0].samples} samples.")
