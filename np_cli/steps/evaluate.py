"""The adapter of evaluate. All entries are one task, so that each model runs once."""

from dataclasses import asdict

from np_cli.data.card import read_card
from np_cli.data.samples import Samples
from np_cli.engines.measure.evaluate import Comparison, evaluate
from np_cli.engines.measure.metrics import default_metrics
from np_cli.steps.checkpoints import stored_file, stored_folder
from np_cli.steps.jobs import SEED, Context, EvaluateJob, Outcome
from np_cli.steps.samples import open_with_labels, random_data


def run(job: EvaluateJob, context: Context) -> Outcome:
    model = stored_folder(job.entries[0].source)
    card = read_card(model)
    samples: Samples
    samples, labelled, warnings = (
        open_with_labels(job.data, model, job.labels) if job.data else (random_data(model), False, [])
    )
    defaults = default_metrics(card.task, labelled)
    comparisons = [
        Comparison(stored_file(entry.source), stored_file(entry.target), entry.metrics_with(defaults))
        for entry in job.entries
    ]
    results = evaluate(
        comparisons, samples, device=job.device, label_names=card.labels, seed=SEED, progress=context.progress
    )
    return Outcome({"entries": [asdict(result) for result in results]}, warnings)
