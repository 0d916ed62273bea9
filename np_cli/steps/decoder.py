"""The adapters that export a language model as a graph, and optimize that graph."""

from pathlib import Path

from np_cli.models.decoder import LENGTH, WINDOWS
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.optimize.settings import OptimizeSettings
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import Context, ExportJob, Outcome, StepJob
from np_cli.steps.samples import step_windows
from np_cli.summaries.stored import as_stored
from np_cli.targets.lookup import decoder_backend


def export(job: ExportJob, context: Context) -> Outcome:
    backend = decoder_backend(job.target)
    if isinstance(job.model, ModelSource) and model_kind(job.model.path) is ModelKind.ONNX:
        backend.adopt(Path(job.model.path), context.output)
        return Outcome()
    summary, warnings = backend.export(
        model_folder(job.model, context), context.output, context.trust_code, context.progress
    )
    check = summary.check_with_integer_activations or summary.check
    return Outcome(as_stored(summary), warnings, [f"Against the checkpoint: {check}"])


def optimize(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    windows, handlers = step_windows(job, LENGTH, WINDOWS), job.settings.pattern_handlers
    result = decoder_backend(job.target).optimize(
        job.input_model, context.output, handlers, windows, job.device, context.progress
    )
    return Outcome(as_stored(result.summary), result.warnings, [result.summary.highlight()])
