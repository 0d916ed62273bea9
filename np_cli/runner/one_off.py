"""Timing or evaluating a model with no project."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.config.measures import ProfileDetail, Windowing
from np_cli.config.suitability import check_metric, only_for_language_models
from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CPU, resolve_device
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.models.source import ModelKind, ModelSource, guess_task, model_kind
from np_cli.report.model import MetricReport, ProfileReport
from np_cli.runner.environment import machine_identity
from np_cli.runner.results import metric_reports
from np_cli.runner.routes import GRAPH, Route, choose_route, graph_device
from np_cli.runner.tasks import Builder, Observer
from np_cli.steps.jobs import CheckJob, Data, EvaluateJob, Labels, ModelInput, Pair, PrepareJob, ProfileJob, Timing
from np_cli.workspace.layout import WorkspaceDir
from np_cli.workspace.sources import Named, pointing_at


@dataclass(frozen=True)
class OneOffRequest:
    """A model to measure, against labels or against `source`, whose preprocessing then serves both."""

    model: Named[ModelSource]
    source: Named[ModelSource] | None
    data: Named[DataSource] | None
    metrics: tuple[Metric, ...]
    tasks: tuple[LmTask, ...]
    windows: Windowing
    batch_size: int


@dataclass(frozen=True)
class OneOffEvaluation:
    metrics: list[MetricReport]
    warnings: list[str]
    ruined: list[str]  # how the model misses the default requirement


@contextmanager
def one_off_builder(workspace: WorkspaceDir | None, observer: Observer, *, trust_code: bool) -> Iterator[Builder]:
    """Inside a workspace its store is used, so a model is exported once. Outside, nothing is left behind."""
    if workspace:
        workspace.ensure_state()
        yield Builder(workspace.state, observer, trust_code=trust_code)
        return
    with TemporaryDirectory(prefix="np-") as state:
        try:
            yield Builder(Path(state), observer, trust_code=trust_code)
        except StepError as error:
            if Path(state).name in (error.fix or ""):  # the log that it names is about to go
                error.fix = "Run it again with `--debug` to see more."
            raise


def profile_model(
    builder: Builder, model: Named[ModelSource], data: Named[DataSource] | None, detail: ProfileDetail, device: str
) -> ProfileReport:
    """Times one model. `device` may be `auto`."""
    route, samples = choose_route(model.source), Data(data.source) if data else None
    if (detail.prompt_tokens or detail.new_tokens) and not route.measures_checkpoints:
        raise only_for_language_models("--prompt-tokens" if detail.prompt_tokens else "--new-tokens")
    device = _device(builder, device, route, [model])
    prepared = _prepared(builder, route, model, samples, Labels.UNUSED, device)
    timing = Timing(prepared, **dict(detail))
    task = builder.task("profile", route.profile, ProfileJob((timing,), samples, device, machine_identity()))
    [result] = builder.build(task, force=True).record.summary["entries"]
    return ProfileReport(id="profile[0]", model=model.name, **result)


def evaluate_model(builder: Builder, request: OneOffRequest, device: str) -> OneOffEvaluation:
    model, source, metrics, windows = request.model, request.source, request.metrics, request.windows
    first = source or model
    route = choose_route(first.source)
    samples = Data(request.data.source, batch_size=request.batch_size) if request.data else None
    _check_request(request, route)
    if route.measures_checkpoints and not (source or metrics):
        metrics = (Metric.PERPLEXITY,)
    needs_labels = source is None or any(metric.needs_labels for metric in metrics)
    labels = Labels.NEEDED if needs_labels else Labels.UNUSED if metrics else Labels.WELCOME
    device = _device(builder, device, route, [first, model])
    reference = _prepared(builder, route, first, samples, labels, device)
    target = _prepared(builder, choose_route(model.source), model, None, labels, device) if source else reference
    pair = Pair(reference, target, metrics, not metrics, request.tasks, windows.sequence_length, windows.num_samples)
    job = EvaluateJob((pair,), samples, labels, device, request.batch_size)
    record = builder.build(builder.task("evaluate", route.evaluate, job)).record
    [entry] = record.summary["entries"]
    found = metric_reports(entry, first.name, model.name)
    if source is None:  # the model was compared with itself, which says nothing
        alone = {"source_value": None, "difference_interval": None}
        found = [metric.model_copy(update=alone) for metric in found if not Metric(metric.name).compares_models]
    if not found:
        fix = "Compare it with another model by `--source`, or name `--metrics`."
        raise InputError("No default metric measures this model against labels.", fix, model.name)
    doubts = dict.fromkeys(metric.near_chance for metric in found if metric.near_chance)
    warnings = [*record.warnings, *doubts, *(entry["warnings"] if source else ())]
    return OneOffEvaluation(found, warnings, entry["ruined"])


def _check_request(request: OneOffRequest, route: Route) -> None:
    model, source, metrics, windows = request.model, request.source, request.metrics, request.windows
    if source and (other := choose_route(model.source)).evaluate != route.evaluate:
        family = other.family if route.evaluate == GRAPH.evaluate else route.family
        raise InputError(f"Only one of the two is {family}.", "Compare models of one kind.", "--source")
    for metric in metrics:
        check_metric(metric, guess_task((source or model).source), "--metrics", has_data=True)
        if source is None and metric.compares_models:
            raise InputError(f"{metric} compares two models.", "Name the other with `--source`.", "--metrics")
    if request.data is None and set(metrics) != {Metric.LM_EVAL}:
        raise InputError("There is nothing to evaluate on.", "Name a data set with `--data`.")
    if (windows.sequence_length or windows.num_samples) and not route.measures_checkpoints:
        raise only_for_language_models("--sequence-length" if windows.sequence_length else "--num-samples")


def _device(builder: Builder, asked: str, route: Route, models: Sequence[Named[ModelSource]]) -> str:
    """`auto` is a GPU only if every model's runtime can use it, and has its kernels there."""
    found, notes = set(), list[str]()
    with pointing_at("--gpu-device"):
        for model in models:
            own = choose_route(model.source)
            if route.measures_checkpoints and model_kind(model.source.path) is not ModelKind.ONNX:
                found.add(resolve_device(asked, for_torch=True))
            else:
                device, why = graph_device(asked, own, [model.source])
                found.add(device)
                notes += why
    for note in dict.fromkeys(notes):
        builder.observer.noted(note)
    return found.pop() if len(found) == 1 else CPU


def _prepared(
    builder: Builder, route: Route, model: Named[ModelSource], data: Data | None, labels: Labels, device: str
) -> ModelInput:
    if route.prepare is None:  # it is measured as it is
        return model.source
    if data:
        builder.build(builder.task("check_inputs", route.check, CheckJob(model.source, None, data, labels)))
    task = builder.task("prepare_model", route.prepare, PrepareJob(model.source, device))
    for warning in builder.build(task).record.warnings:
        builder.observer.noted(warning)
    return task.output
