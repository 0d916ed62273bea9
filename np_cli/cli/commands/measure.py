"""np profile and np evaluate, which measure a model without a project."""

from typing import Annotated, Any

import typer

from np_cli.cli.flags import declared_flags
from np_cli.cli.options import DeviceOption, FormatOption, ModelArgument, OutputFormat, Shapes, TaskOption, TrustCode
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.config.document import Document
from np_cli.config.measures import EvaluateDetail, MetricSettings, ProfileDetail, Windowing
from np_cli.config.recipe import resolve_task
from np_cli.config.run_files import GlobalDetail
from np_cli.errors import InputError, RequirementError
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.report.tables import EMULATED, Table, metric_table, profile_table, show_metric, show_samples
from np_cli.runner.one_off import OneOffRequest, evaluate_model, one_off_builder, profile_model
from np_cli.workspace.arguments import asked_device, dataset_argument, flag_values, model_argument
from np_cli.workspace.layout import find_workspace


@declared_flags(ProfileDetail)
def profile(
    model: ModelArgument,
    data: Annotated[str | None, typer.Option(help="Time a real sample of this, not a random input.")] = None,
    *,
    shape: Shapes = None,
    task: TaskOption = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
    **flags: Any,
) -> None:
    detail = flag_values(ProfileDetail, **flags)
    named = model_argument(model, task, shape)
    device = asked_device(gpu_device)
    samples = dataset_argument(data) if data else None
    with ProgressDisplay() as display, one_off_builder(find_workspace(), display, trust_code=trust_code) as builder:
        result = profile_model(builder, named, samples, detail, device)
    if format is OutputFormat.JSON:
        show_json(result.model_dump(mode="json"))
        return
    show_table(profile_table([result]))
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in result.input_shapes.items())
    generating = f", generating {result.generated_tokens} tokens" if result.generated_tokens else ""
    show(f"\nTimed on {'random inputs' if result.random_inputs else 'a sample'}: {shapes}{generating}")
    if result.emulated:
        show(f"Note: {EMULATED}")


@declared_flags(Windowing)
def evaluate(
    model: ModelArgument,
    data: Annotated[str | None, typer.Option(help="A path, a registered name or a YAML file.")] = None,
    source: Annotated[str | None, typer.Option(help="A model to compare with. Its preprocessing serves both.")] = None,
    metrics: Annotated[str | None, typer.Option(help="Such as SNR,F1. By default those that suit the task.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Samples run together; by default 1.")] = None,
    *,
    lm_eval: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK[=DATA]", help="An lm-eval task or task file, and its local questions. Repeatable."),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Only each task's first questions.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(help="Examples before a question; by default the task's.")] = None,
    shape: Shapes = None,
    task: TaskOption = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
    **windows: Any,
) -> None:
    listed = metrics and metrics.replace(",", " ").split()
    detail = flag_values(EvaluateDetail, metrics=listed, **windows)
    names = [name for item in detail.metrics or () for name in item]
    tasks = tuple(dict.fromkeys(_lm_task(text, limit, num_fewshot) for text in lm_eval or ()))
    if tasks:
        if data and not names:
            names = [Metric.PERPLEXITY, Metric.KLD] if source else [Metric.PERPLEXITY]
        names.append(Metric.LM_EVAL)
    elif Metric.LM_EVAL in names or limit is not None or num_fewshot is not None:
        raise InputError("No lm-eval task is named.", "Name one, as in `--lm-eval gsm8k`.")
    target = model_argument(model, task, shape)
    reference = model_argument(source, task, shape) if source else None
    samples = dataset_argument(data) if data else None
    batch_size = flag_values(GlobalDetail, batch_size=batch_size).batch_size
    request = OneOffRequest(target, reference, samples, tuple(dict.fromkeys(names)), tasks, detail, batch_size)
    with ProgressDisplay() as display, one_off_builder(find_workspace(), display, trust_code=trust_code) as builder:
        evaluation = evaluate_model(builder, request, asked_device(gpu_device))
    results = evaluation.metrics
    warn(*evaluation.warnings)
    if format is OutputFormat.JSON:
        stored = [metric.model_dump(mode="json") for metric in results]
        show_json({"metrics": stored, "warnings": evaluation.warnings, "ruined": evaluation.ruined})
    else:
        alone = [(metric.label, show_metric(metric, metric.value), metric.note or "") for metric in results]
        show_table(metric_table(results) if source else Table("Evaluation", ("Metric", model, ""), alone))
        show(f"\nMeasured on {show_samples(results)}.")
    if evaluation.ruined:
        raise RequirementError(" ".join(evaluation.ruined), where=model)


def _lm_task(text: str, limit: int | None, num_fewshot: int | None) -> LmTask:
    name, _, data = text.partition("=")
    settings = flag_values(MetricSettings, task=name, data=data or None, limit=limit, num_fewshot=num_fewshot)
    task = resolve_task(Metric.LM_EVAL, settings, Document("--lm-eval").at())
    assert task is not None
    return task
