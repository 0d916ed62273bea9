"""The output check of an ONNX file: it loads, it is finite, it follows its input, and which kernels run it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from np_cli.data.samples import Samples, Tensors
from np_cli.errors import InputError, StepError
from np_cli.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.blocks import BlockSession, fits_in_memory, open_graph, run_batches
from np_cli.models.onnx.placement import TracedKernel, summarize_placement, trace_kernels
from np_cli.models.onnx.ranking import ranked_outputs
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.session import Placement, Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.check import CHECKED_SAMPLES, CURE, output_figures
from np_cli.summaries.graph_quantize import OutputCheck

CONVOLUTION_KERNELS = ("QLinearConv",)
MATMUL_KERNELS = (
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
)
_OTHER_KERNELS = ("QLinear", "DynamicQuantizeLSTM")
_FLOAT_KERNELS = ("Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "MatMul", "FusedMatMul", "Gemm", "FusedGemm")


def check_onnx(
    source: Path,
    result: Path,
    samples: Samples,
    device: str,
    progress: Progress,
    cure: str = CURE,
    block_bytes: int | None = None,
    count: int = CHECKED_SAMPLES,
) -> tuple[OutputCheck, Findings]:
    """Raises StepError if the result cannot be used at all.

    A model runs a block at a time if it does not fit in memory, or if `block_bytes` limits the size of a block.
    """
    is_traced, kernels = block_bytes is None and fits_in_memory(result), list[TracedKernel]()

    def open_result(first: Tensors) -> Runnable:
        kernels.extend(trace_kernels(result, first, device) if is_traced else ())
        return OnnxSession(result, device) if is_traced else BlockSession(result, device, block_bytes=block_bytes)

    check, findings = compare_outputs(source, open_result, samples.take(count), device, progress, cure, block_bytes)
    placement = summarize_placement(kernels, device) if is_traced else Placement(device)
    if placement.device != device:
        operators = ", ".join(placement.cpu_operators)
        findings += Findings(warnings=[f"{device} has no kernel for {operators}: these ran on the CPU."])
    counts = Counter({kernel.name: kernel.operator for kernel in kernels}.values())  # once each, in a loop too
    check = replace(
        check,
        device=placement.device,
        integer_kernels={
            name: count for name, count in counts.items() if name in MATMUL_KERNELS or name.startswith(_OTHER_KERNELS)
        },
        float_kernels={name: count for name, count in counts.items() if name in _FLOAT_KERNELS},
    )
    return check, findings


def compare_outputs(
    source: Path,
    open_result: Callable[[Tensors], Runnable],
    samples: Samples,
    device: str,
    progress: Progress,
    cure: str = CURE,
    block_bytes: int | None = None,
) -> tuple[OutputCheck, Findings]:
    """For a result in any runtime. `open_result` is given the first inputs, on which it may trace the kernels."""
    batches, fidelity = list(samples.batches()), Fidelity()
    progress("Checking the result", 0, len(samples))
    original = open_graph(source, device, block_bytes=block_bytes)
    expected = list(run_batches(original, (batch.inputs for batch in batches)))
    try:
        quantized = open_result(batches[0].inputs)
        found = run_batches(quantized, (batch.inputs for batch in batches))
    except InputError as error:
        raise StepError(f"The result was discarded. {error.problem}", "This is a fault in np.") from error
    for batch, reference, actual in zip(batches, expected, found, strict=True):
        fidelity.update(batch.judged(reference), batch.judged(actual), batch)
    progress("Checking the result", len(samples), len(samples))

    outputs = output_figures(fidelity, samples.is_random, cure)
    findings = find_ruin(
        fidelity, final_outputs(original), final_outputs(quantized), samples, lambda: ranked_outputs(source)
    )
    return OutputCheck(len(samples), samples.is_random, outputs, ungraded=findings.ungraded or None), findings


def kernels_run(check: OutputCheck, operators: Sequence[str]) -> int | None:
    """How many of these integer kernels ran; None for a model that ran a block at a time, and was not traced."""
    integer_kernels = check.integer_kernels or {}
    is_traced = integer_kernels or check.float_kernels
    return sum(integer_kernels.get(name, 0) for name in operators) if is_traced else None
