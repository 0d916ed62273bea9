"""Making INPUT_MODEL: the user's model as a folder with model.onnx, exported if it is a PyTorch model."""

from collections.abc import Callable

from np_cli.models.prepare import Prepared, prepare_model
from np_cli.optimize.conversion import OptimizingConversion
from np_cli.steps.jobs import Context, Outcome, PrepareJob
from np_cli.summaries.stored import as_stored


def run(job: PrepareJob, context: Context, prepare: Callable[..., Prepared] = prepare_model) -> Outcome:
    prepared = prepare(
        job.model,
        context.output,
        OptimizingConversion(job.program_handlers, context.output),
        device=job.device,
        trust_code=context.trust_code,
        progress=context.progress,
    )
    return Outcome(as_stored(prepared.summary()), prepared.warnings)
