"""Making a .pte, and checking it: ExecuTorch loads it, and it follows the program that it came from."""

from pathlib import Path

from torch import fx

from np_cli.data.random_inputs import card_inputs, random_samples
from np_cli.data.samples import Samples
from np_cli.errors import InputError, StepError
from np_cli.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.models.fidelity import MIN_EXPORT_SNR, MIN_HALF_SNR, Fidelity
from np_cli.models.program.flat import export_graph
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.check import CHECKED_SAMPLES, output_figures
from np_cli.summaries.graph_quantize import LoweringSummary, OutputCheck
from np_cli.targets.xnnpack.capture import PIN_OR_USE_ONNX, Captured
from np_cli.targets.xnnpack.serialize import Serialized, serialize
from np_cli.targets.xnnpack.session import PteSession

_MOST_SHORTFALL_DB = 12.0  # rounding in another order moves an SNR by a few
_GOOD_DB = 50.0  # above it, the float kernels' own approximations count


def open_result(content: bytes) -> PteSession:
    try:
        return PteSession(content)
    except InputError as error:
        fix = "The task's log names the operator. `target: onnxruntime` may run it."
        raise StepError(f"The .pte was discarded. {error.problem}", fix) from error


def lower_float(folder: Path, destination: Path, progress: Progress) -> LoweringSummary:
    """From a program folder to a checked .pte."""
    progress("Lowering to XNNPACK", 0, 0)
    source = Captured.read(folder)
    serialized = to_pte(source, source.graph)
    progress("Checking the export", 0, 0)
    original, result = source.session(), open_result(serialized.content)
    other_sizes = random_samples(card_inputs(folder), 1).batches() if source.card.text else ()
    fidelity = Fidelity.of(
        result, ((each, original.run(each.inputs)) for each in (source.example_batch(), *other_sizes))
    )
    is_half = any(port.dtype == "float16" for port in source.card.outputs)
    snr = fidelity.require_match(MIN_HALF_SNR if is_half else MIN_EXPORT_SNR, PIN_OR_USE_ONNX, "The .pte")
    destination.write_bytes(serialized.content)
    return LoweringSummary(snr, result.largest_shapes, serialized.delegation, serialized.not_delegated)


def to_pte(source: Captured, graph: fx.Graph) -> Serialized:
    return serialize(export_graph(graph, source.examples, source.bounds), source.card.inputs, source.card.outputs)


def check_quantized(
    source: Captured, emulated: Runnable, result: PteSession, samples: Samples, progress: Progress
) -> tuple[OutputCheck, Findings]:
    """Raises StepError if the result cannot be used at all, or if it is far worse than the `emulated` graph that it
    was lowered from."""
    checked, original = samples.take(CHECKED_SAMPLES), source.session()
    progress("Checking the result", 0, 0)
    expected = [(batch, original.run(batch.inputs)) for batch in checked.batches()]
    fidelity, intended = Fidelity.of(result, expected), Fidelity.of(emulated, expected)
    outputs = output_figures(fidelity, samples.is_random)
    for name, planned in intended.results().items():
        if name in outputs and (snr := fidelity.results()[name].snr) < min(planned.snr, _GOOD_DB) - _MOST_SHORTFALL_DB:
            problem = (
                f"The .pte was discarded: XNNPACK computes output '{name}' at {snr:.1f} dB, "
                f"where the same integers give {planned.snr:.1f} dB in PyTorch."
            )
            raise StepError(problem, "This is a fault in the lowering. Another scheme may avoid it.")
    findings = find_ruin(fidelity, final_outputs(original), final_outputs(result), checked, result.ranked_outputs)
    return OutputCheck(len(checked), samples.is_random, outputs, ungraded=findings.ungraded or None), findings
