"""A step's check of its own .pte: ExecuTorch loads it, and it follows the program that it came from."""

from collections.abc import Sequence

from np_cli.data.samples import Batch, Samples
from np_cli.errors import InputError, StepError
from np_cli.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.models.export import MIN_EXPORT_SNR
from np_cli.models.fidelity import Fidelity
from np_cli.models.program.export import MIN_HALF_SNR
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.check import CHECKED_SAMPLES, OutputChecks, output_checks
from np_cli.targets.xnnpack.capture import Captured, require_match
from np_cli.targets.xnnpack.session import PteSession

_MOST_SHORTFALL_DB = 12.0  # rounding in another order moves an SNR by a few
_GOOD_DB = 50.0  # above it, the float kernels' own approximations count


def open_result(content: bytes) -> PteSession:
    try:
        return PteSession(content)
    except InputError as error:
        fix = "The task's log names the operator. `target: onnxruntime` may run it."
        raise StepError(f"The .pte was discarded. {error.problem}", fix) from error


def prove_float(source: Captured, result: PteSession, batches: Sequence[Batch]) -> float:
    """The worst output's SNR."""
    original, fidelity = source.session(), Fidelity()
    for batch in batches:
        fidelity.update(original.run(batch.inputs), result.run(batch.inputs), batch)
    is_half = any(port.dtype == "float16" for port in source.card.outputs)
    return require_match(fidelity, "The .pte", "the PyTorch model", MIN_HALF_SNR if is_half else MIN_EXPORT_SNR)


def prove(
    source: Captured, emulated: Runnable, result: PteSession, samples: Samples, progress: Progress
) -> tuple[OutputChecks, Findings]:
    """Raises StepError if the result cannot be used at all, or if it is far worse than the `emulated` graph that it
    was lowered from."""
    checked, original, done = samples.take(CHECKED_SAMPLES), source.session(), 0
    fidelity, intended = Fidelity(), Fidelity()
    for batch in checked.batches():
        progress("Checking the result", done, len(checked))
        expected = original.run(batch.inputs)
        fidelity.update(expected, result.run(batch.inputs), batch)
        intended.update(expected, emulated.run(batch.inputs), batch)
        done += batch.size
    outputs = output_checks(fidelity, samples.is_random)
    for name, planned in intended.results().items():
        if name in outputs and outputs[name].snr < min(planned.snr, _GOOD_DB) - _MOST_SHORTFALL_DB:
            problem = (
                f"The .pte was discarded: XNNPACK computes output '{name}' at {outputs[name].snr:.1f} dB, "
                f"where the same integers give {planned.snr:.1f} dB in PyTorch."
            )
            raise StepError(problem, "This is a fault in the lowering. Another scheme may avoid it.")
    findings = find_ruin(fidelity, final_outputs(original), final_outputs(result), checked)
    return OutputChecks(len(checked), samples.is_random, outputs), findings
