"""The step's check of its own output: it loads, it is finite, it follows its input, and it runs on integer kernels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.samples import Samples
from np_cli.engines.measure.fidelity import Fidelity
from np_cli.engines.measure.quality import RUINED_BELOW_DB, describe_snr
from np_cli.engines.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.errors import InputError, StepError
from np_cli.progress import Progress
from np_cli.runtimes.onnx_session import OnnxSession
from np_cli.runtimes.placement import summarize_placement, trace_kernels

CHECKED_SAMPLES = 8
DAMAGED_BELOW_DB = RUINED_BELOW_DB
CURE = "Try a gentler scheme or calibration method, or leave the last layers in float under `mixed_precision`."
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
class OutputChecks:
    samples: int
    random_inputs: bool
    outputs: dict[str, OutputCheck]


@dataclass(frozen=True)
class Proof(OutputChecks):
    device: str  # where the quantized model really ran
    integer_kernels: dict[str, int]  # as the runtime ran them, after its own optimizations
    float_kernels: dict[str, int]


def prove(
    source: Path, result: Path, samples: Samples, device: str, progress: Progress, cure: str = CURE
) -> tuple[Proof, Findings]:
    """Raises StepError if the result cannot be used at all."""
    checked, fidelity, done = samples.take(CHECKED_SAMPLES), Fidelity(), 0
    progress("Checking the result", done, len(checked))
    try:
        kernels = trace_kernels(result, next(checked.batches()).inputs, device)
    except InputError as error:
        raise StepError(f"The quantized model was discarded. {error.problem}", "This is a fault in np.") from error
    before, after = final_outputs(OnnxSession(source, device)), final_outputs(OnnxSession(result, device))
    for batch in checked.batches():
        fidelity.update(before(batch), after(batch), batch)
        progress("Checking the result", done := done + batch.size, len(checked))

    outputs = output_checks(fidelity, samples.is_random, cure)
    findings = find_ruin(fidelity, before, after, checked, [source])
    placement = summarize_placement(kernels, device)
    if placement.device != device:
        operators = ", ".join(placement.cpu_operators)
        findings += Findings(warnings=[f"{device} has no kernel for {operators}: these ran on the CPU."])
    counts = Counter({kernel.name: kernel.operator for kernel in kernels}.values())  # once each, in a loop too
    proof = Proof(
        len(checked),
        samples.is_random,
        outputs,
        placement.device,
        {name: count for name, count in counts.items() if name in PRODUCT_KERNELS or name.startswith("QLinear")},
        {name: count for name, count in counts.items() if name in _FLOAT_KERNELS},
    )
    return proof, findings


def output_checks(fidelity: Fidelity, random_inputs: bool, cure: str = CURE) -> dict[str, OutputCheck]:
    """Of the outputs that can be compared. Raises StepError for one that is no longer finite."""
    outputs = fidelity.results()
    for name, output in outputs.items():
        if not output.finite and output.reference_finite:
            inputs = " on random inputs" if random_inputs else ""
            raise StepError(f"The quantized model was discarded: its output '{name}' is not finite{inputs}.", cure)
    compared = {name: each for name, each in outputs.items() if not each.problem}
    return {name: OutputCheck(o.snr, o.worst_channel_snr, o.agreement) for name, o in compared.items()}


def describe_check(check: OutputChecks) -> list[str]:
    """A highlight for the worst output, if any could be compared."""
    if not check.outputs:
        return []
    name, worst = min(check.outputs.items(), key=lambda item: item[1].snr)
    figure = f"SNR of {name}: {worst.snr:.1f} dB on {check.samples}"
    return [f"{figure} random inputs" if check.random_inputs else f"{figure} samples ({describe_snr(worst.snr)})"]
