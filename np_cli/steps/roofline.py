"""The adapter of roofline."""

from np_cli.models.checkpoint.writing import write_json
from np_cli.search.roofline.analysis import analyze
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import CheckpointJob, Context, Outcome
from np_cli.summaries.stored import as_stored


def run(job: CheckpointJob[RooflineSettings], context: Context) -> Outcome:
    analysis = analyze(model_folder(job.model, context), job.settings, context.trust_code)
    summary = as_stored(analysis.summary())
    write_json(context.output / "roofline.json", summary)
    return Outcome(summary, analysis.warnings, analysis.highlights())
