"""The adapter of evaluate. All entries are one task, so that each model runs once."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from np_cli.data.card import read_card
from np_cli.data.samples import Samples
from np_cli.measure.causes import outlier_sample, unlike_sets
from np_cli.measure.evaluate import ModelPair, PairResult, evaluate
from np_cli.measure.metrics import default_metrics
from np_cli.measure.ruin import Findings
from np_cli.steps.checkpoints import stored_file, stored_folder
from np_cli.steps.jobs import SEED, Context, EvaluateJob, Outcome
from np_cli.steps.samples import open_data, open_with_labels, random_data

_FIND_THE_LAYER = (
    "Calibrate on samples like these. `np analyze sensitivity` shows whether one layer causes the error, "
    "and `mixed_precision` leaves it in float."
)


def run(job: EvaluateJob, context: Context) -> Outcome:
    model = stored_folder(job.entries[0].source)
    card = read_card(model)
    samples: Samples
    samples, labelled, warnings = (
        open_with_labels(job.data, model, job.labels) if job.data else (random_data(model), False, [])
    )
    defaults = default_metrics(card.task, labelled)
    comparisons = [
        ModelPair(stored_file(entry.source), stored_file(entry.target), entry.metrics_with(defaults))
        for entry in job.entries
    ]
    results = evaluate(
        comparisons, samples, device=job.device, label_names=card.labels, seed=SEED, progress=context.progress
    )
    return Outcome({"entries": evaluation_entries(results, job, samples)}, warnings)


def evaluation_entries(results: Sequence[PairResult], job: EvaluateJob, samples: Samples) -> list[dict[str, Any]]:
    """The results as the task's summary holds them, each ruined one with its likely cause."""

    @cache
    def likely_cause() -> str:
        if job.calibration is None:
            return _FIND_THE_LAYER
        calibration = open_data(job.calibration, stored_folder(job.entries[0].source))
        return unlike_sets(calibration, samples) or outlier_sample(calibration) or _FIND_THE_LAYER

    return [asdict(replace(each, ruined=Findings(each.ruined).explained(likely_cause).ruined)) for each in results]
