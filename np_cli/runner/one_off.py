"""Timing or evaluating a model with no project."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.config.measures import ProfileDetail
from np_cli.data.descriptions import DataSource
from np_cli.engines.measure.metrics import Metric
from np_cli.engines.models.source import ModelSource
from np_cli.errors import InputError, StepError
from np_cli.report.model import MetricReport, ProfileReport
from np_cli.runner.environment import machine_identity
from np_cli.runner.results import metric_reports
from np_cli.runner.tasks import Builder, Observer
from np_cli.steps.jobs import CheckJob, Data, EvaluateJob, Labels, Pair, PrepareJob, ProfileJob, Timing
from np_cli.workspace.layout import Workspace
from np_cli.workspace.sources import Named


@contextmanager
def one_off_builder(workspace: Workspace | None, observer: Observer, *, trust_code: bool) -> Iterator[Builder]:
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
    samples = Data(data.source) if data else None
    timing = Timing(_prepared(builder, model, samples, Labels.UNUSED, device), detail.num_executions, detail.timeout)
    task = builder.task("profile", "profile.run", ProfileJob((timing,), samples, device, machine_identity()))
    [result] = builder.build(task, force=True).record.summary["entries"]
    return ProfileReport(id="profile[0]", model=model.name, **result)


def evaluate_model(
    builder: Builder,
    model: Named[ModelSource],
    source: Named[ModelSource] | None,
    data: Data,
    metrics: Sequence[Metric],
    device: str,
) -> tuple[list[MetricReport], list[str]]:
    """The metrics and any warnings. The source's preprocessing serves both models."""
    if source is None and (comparing := [metric for metric in metrics if not metric.needs_labels]):
        raise InputError(f"{comparing[0]} compares two models.", "Name the other with `--source`.", "--metrics")
    needs_labels = source is None or any(metric.needs_labels for metric in metrics)
    labels = Labels.NEEDED if needs_labels else Labels.UNUSED if metrics else Labels.WELCOME
    reference = _prepared(builder, source or model, data, labels, device)
    target = _prepared(builder, model, None, labels, device) if source else reference
    job = EvaluateJob((Pair(reference, target, tuple(metrics), not metrics),), data, labels, device)
    record = builder.build(builder.task("evaluate", "evaluate.run", job)).record
    found = metric_reports(record.summary["entries"][0], (source or model).name, model.name)
    if source is None:  # the model was compared with itself, which says nothing
        alone = {"source_value": None, "difference_interval": None}
        found = [metric.model_copy(update=alone) for metric in found if Metric(metric.name).needs_labels]
    if not found:
        fix = "Compare it with another model by `--source`, or name `--metrics`."
        raise InputError("No default metric measures this model against labels.", fix, model.name)
    return found, record.warnings


def _prepared(builder: Builder, model: Named[ModelSource], data: Data | None, labels: Labels, device: str) -> Path:
    if data:
        builder.build(builder.task("check_inputs", "check_inputs.run", CheckJob(model.source, None, data, labels)))
    task = builder.task("prepare_model", "prepare_model.run", PrepareJob(model.source, device))
    for warning in builder.build(task).record.warnings:
        builder.observer.noted(warning)
    return task.output
