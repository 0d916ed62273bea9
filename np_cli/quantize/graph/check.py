"""The step's check of its own output: it loads, it is finite, it follows its input, and it runs on integer kernels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.samples import Samples
from np_cli.errors import InputError, StepError
from np_cli.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.blocks import BlockSession, fits_in_memory, open_graph, run_batches
from np_cli.models.onnx.placement import summarize_placement, trace_kernels
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.quality import describe_snr
from np_cli.models.session import Placement
from np_cli.progress import Progress

CHECKED_SAMPLES = 8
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

    @property
    def lists_kernels(self) -> bool:
        """A model that ran a block at a time was not traced."""
        return bool(self.integer_kernels or self.float_kernels)


def prove(
    source: Path,
    result: Path,
    samples: Samples,
    device: str,
    progress: Progress,
    cure: str = CURE,
    block_bytes: int | None = None,
) -> tuple[Proof, Findings]:
    """Raises StepError if the result cannot be used at all.

    A model runs a block at a time if it does not fit in memory, or if `block_bytes` limits the size of a block.
    """
    checked, fidelity = samples.take(CHECKED_SAMPLES), Fidelity()
    batches = list(checked.batches())
    progress("Checking the result", 0, len(checked))
    original = open_graph(source, device, block_bytes=block_bytes)
    expected = list(run_batches(original, (batch.inputs for batch in batches)))
    try:
        is_traced = block_bytes is None and fits_in_memory(result)
        kernels = trace_kernels(result, batches[0].inputs, device) if is_traced else []
        quantized = OnnxSession(result, device) if is_traced else BlockSession(result, device, block_bytes=block_bytes)
        found = run_batches(quantized, (batch.inputs for batch in batches))
    except InputError as error:
        raise StepError(f"The quantized model was discarded. {error.problem}", "This is a fault in np.") from error
    for batch, reference, actual in zip(batches, expected, found, strict=True):
        fidelity.update(batch.judged(reference), batch.judged(actual), batch)
    progress("Checking the result", len(checked), len(checked))

    outputs = output_checks(fidelity, samples.is_random, cure)
    findings = find_ruin(fidelity, final_outputs(original), final_outputs(quantized), checked, [source])
    placement = summarize_placement(kernels, device) if is_traced else Placement(device)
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
