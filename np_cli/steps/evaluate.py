"""The adapter of evaluate. All entries are one task, so that each model runs once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from np_cli.data.card import read_card
from np_cli.data.descriptions import Task
from np_cli.data.samples import Samples
from np_cli.machine.devices import CPU
from np_cli.measure.causes import outlier_sample, unlike_sets
from np_cli.measure.detections import read_detections
from np_cli.measure.evaluate import ModelPair, PairResult, evaluate
from np_cli.measure.metrics import Metric, default_metrics
from np_cli.measure.ruin import Findings
from np_cli.models.session import ModelFile
from np_cli.steps.checkpoints import stored_file, stored_folder
from np_cli.steps.jobs import SEED, Context, EvaluateJob, ModelInput, Outcome
from np_cli.steps.samples import open_data, open_with_labels, random_data

_FIND_THE_LAYER = (
    "Calibrate on samples like these. `np analyze sensitivity` shows whether one layer causes the error, "
    "and `mixed_precision` leaves it in float."
)


def run(job: EvaluateJob, context: Context) -> Outcome:
    labels = read_card(stored_folder(job.entries[0].source)).labels
    return compare(job, context, stored_file, partial(evaluate, label_names=labels))


def compare(
    job: EvaluateJob, context: Context, locate: Callable[[ModelInput], Any], evaluate: Callable[..., list[PairResult]]
) -> Outcome:
    """Gives `evaluate` each pair as `locate` finds its models, and gives each ruined result its likely cause."""
    model = stored_folder(job.entries[0].source)
    card = read_card(model)
    samples: Samples
    samples, labelled, warnings = (
        open_with_labels(job.data, model, job.labels) if job.data else (random_data(model), False, [])
    )
    defaults = default_metrics(card.task, labelled)
    if card.task in (None, Task.OBJECT_DETECTION) and not (labelled or card.components):
        defaults = _with_boxes(defaults, stored_file(job.entries[0].source), card.task, samples)
    pairs = [ModelPair(locate(each.source), locate(each.target), each.metrics_with(defaults)) for each in job.entries]
    results = evaluate(pairs, samples, device=job.device, seed=SEED, progress=context.progress)

    @cache
    def likely_cause() -> str:
        if job.calibration is None:
            return _FIND_THE_LAYER
        calibration = open_data(job.calibration, model)
        return unlike_sets(calibration, samples) or outlier_sample(calibration) or _FIND_THE_LAYER

    explained = (replace(each, ruined=Findings(each.ruined).explained(likely_cause).ruined) for each in results)
    return Outcome({"entries": list(map(asdict, explained))}, warnings)


def _with_boxes(
    defaults: Sequence[Metric], model: ModelFile, task: Task | None, samples: Samples
) -> tuple[Metric, ...]:
    """A detector's boxes are matched. If it sorts or suppresses them itself, no other metric can compare them."""
    is_ranked = bool(model.runtime.ranked_outputs(model.path))
    if is_ranked or task:
        batch = next(samples.batches())
        if read_detections(model.runtime.open(model.path, CPU).run(batch.inputs), batch) is not None:
            return (*(() if is_ranked else defaults), Metric.BOX_AGREEMENT)
    return tuple(defaults)
