"""The adapter that turns a model's ONNX graphs into the files of a runtime that has its own."""

from collections.abc import Iterator
from pathlib import Path

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.data.samples import Batch, Samples
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CPU
from np_cli.models.components.loading import open_pipeline
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.quality import RUINED_BELOW_DB
from np_cli.steps.jobs import Context, ConvertJob, Outcome
from np_cli.steps.samples import open_data, random_data
from np_cli.targets.lookup import graph_support, graph_target

_FIX = "Choose another `target`."


def run(job: ConvertJob, context: Context) -> Outcome:
    """Each file is read back, and must give what ONNX Runtime makes of its graph."""
    graphs, title = graph_support(job.target), graph_target(job.target).title
    assert graphs.converter is not None
    samples, warnings = open_data(job.data, job.model) if job.data else random_data(job.model), []
    for source, batch in _calls(job.model, samples):
        context.progress(f"Converting {source.name} for {title}", 0, 0)
        destination, fidelity = (context.output / source.name).with_suffix(graphs.runtime.suffix), Fidelity()
        try:
            graphs.converter.convert(source, destination)
            found = graphs.runtime.open(destination, CPU).run(batch.inputs)
        except (InputError, StepError) as error:
            raise InputError(error.problem, _FIX) from error
        fidelity.update(OnnxSession(source, optimize=False).run(batch.inputs), found, batch)
        ranked = graphs.runtime.ranked_outputs(destination)
        for name, output in fidelity.results().items():
            if output.reference_finite and not output.finite:
                raise StepError(f"In {title}, the output '{name}' is not finite.", _FIX)
            if name not in ranked and not output.problem and output.snr < RUINED_BELOW_DB:
                warnings.append(f"{title} and ONNX Runtime disagree on '{name}': its SNR is {output.snr:.1f} dB.")
    copy_companions(job.model, context.output)
    return Outcome(warnings=warnings)


def _calls(folder: Path, samples: Samples) -> Iterator[tuple[Path, Batch]]:
    """Each graph, with a call that it gets."""
    batch, components = next(samples.batches()), read_card(folder).components
    if not components:
        yield folder / MODEL_FILE, batch
        return
    pipeline = open_pipeline(folder)
    yield from ((folder / each.file, pipeline.usual_call(each.name, batch)) for each in components)
