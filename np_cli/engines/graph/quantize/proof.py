"""The step's check of its own output: it loads, it is finite, it follows its input, and it runs on integer kernels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.samples import Samples
from np_cli.engines.measure.fidelity import Fidelity, OutputFidelity
from np_cli.errors import InputError, StepError
from np_cli.progress import Progress
from np_cli.runtimes.onnx_session import OnnxSession
from np_cli.runtimes.placement import summarize_placement, trace_kernels

CHECKED_SAMPLES = 8
DAMAGED_BELOW_DB = 10.0  # the error is then a third of the signal
RUINED_CHANNEL_DB = 1.0  # nothing of the channel is left
_CURE = "Try a gentler scheme or calibration method, or leave the last layers in float under `mixed_precision`."
CONVOLUTION_KERNELS = ("QLinearConv",)
PRODUCT_KERNELS = (
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
)
_FLOAT_KERNELS = ("Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "MatMul", "FusedMatMul", "Gemm", "FusedGemm")


@dataclass(frozen=True)
class OutputCheck:
    snr: float
    worst_channel_snr: float
    agreement: float


@dataclass(frozen=True)
class Proof:
    samples: int
    random_inputs: bool
    device: str  # where the quantized model really ran
    outputs: dict[str, OutputCheck]
    integer_kernels: dict[str, int]  # as the runtime ran them, after its own optimizations
    float_kernels: dict[str, int]


def prove(
    source: Path, result: Path, samples: Samples, device: str, progress: Progress, cure: str = _CURE
) -> tuple[Proof, list[str]]:
    """The proof, and warnings. Raises StepError if the result cannot be used at all."""
    checked, fidelity, done = samples.take(CHECKED_SAMPLES), Fidelity(), 0
    progress("Checking the result", done, len(checked))
    try:
        kernels = trace_kernels(result, next(checked.batches()).inputs, device)
    except InputError as error:
        raise StepError(f"The quantized model was discarded. {error.problem}", "This is a fault in np.") from error
    before, after = OnnxSession(source, device), OnnxSession(result, device)
    for batch in checked.batches():
        fidelity.update(batch.judged(before.run(batch.inputs)), batch.judged(after.run(batch.inputs)), batch)
        progress("Checking the result", done := done + batch.size, len(checked))

    outputs, warnings = judge_outputs(fidelity, samples.is_random, cure)
    placement = summarize_placement(kernels, device)
    if placement.device != device:
        warnings.append(f"{device} has no kernel for {', '.join(placement.cpu_operators)}: these ran on the CPU.")
    counts = Counter({kernel.name: kernel.operator for kernel in kernels}.values())  # once each, in a loop too
    proof = Proof(
        len(checked),
        samples.is_random,
        placement.device,
        outputs,
        {name: count for name, count in counts.items() if name in PRODUCT_KERNELS or name.startswith("QLinear")},
        {name: count for name, count in counts.items() if name in _FLOAT_KERNELS},
    )
    return proof, warnings


def judge_outputs(
    fidelity: Fidelity, random_inputs: bool, cure: str = _CURE
) -> tuple[dict[str, OutputCheck], list[str]]:
    """With a warning for each that is badly damaged."""
    outputs = fidelity.results()
    warnings = [text for name, output in outputs.items() if (text := _damage(name, output, random_inputs, cure))]
    compared = {name: each for name, each in outputs.items() if not each.problem}
    return {name: OutputCheck(o.snr, o.worst_channel_snr, o.agreement) for name, o in compared.items()}, warnings


def _damage(name: str, output: OutputFidelity, random_inputs: bool, cure: str) -> str | None:
    inputs = " on random inputs" if random_inputs else ""
    if not output.finite and output.reference_finite:
        raise StepError(f"The quantized model was discarded: its output '{name}' is not finite{inputs}.", cure)
    if output.problem:  # such as a detector's list of boxes, whose length follows the scores
        return f"Output '{name}' could not be checked{inputs}: {output.problem}."
    if output.snr < DAMAGED_BELOW_DB:
        return f"Quantizing has badly damaged output '{name}': its SNR is {output.snr:.1f} dB{inputs}. {cure}"
    if output.worst_channel is not None and output.worst_channel_snr < RUINED_CHANNEL_DB:
        axis, index = output.worst_channel
        return (
            f"Quantizing has badly damaged channel {index} on axis {axis} of output '{name}': its SNR is "
            f"{output.worst_channel_snr:.1f} dB{inputs}, though the whole reads {output.snr:.1f} dB. {cure}"
        )
    return None
