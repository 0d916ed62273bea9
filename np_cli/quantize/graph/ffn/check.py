"""The output check, where ONNX Runtime can run the model that the result came from."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from np_cli.data.random_inputs import random_samples
from np_cli.data.samples import Samples
from np_cli.errors import NpError
from np_cli.measure.causes import outlier_sample
from np_cli.measure.ruin import Findings
from np_cli.models.onnx.blocks import open_graph
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.onnx.files import EXTERNAL_DATA_THRESHOLD, input_specs, load_graph, save_graph
from np_cli.progress import Progress
from np_cli.quantize.graph.onnx_check import MATMUL_KERNELS, check_onnx, kernels_run
from np_cli.summaries.graph_quantize import OutputCheck

_BLOCK_BYTES = 2**28  # so that checking a huge model takes little more memory than converting it
_CURE = "Leave `residual` at auto, calibrate on real data, or give the most sensitive layers bf16."


def check_result(
    reference: ir.Model | Path,
    result: Path,
    model: ir.Model,
    integer_layers: int,
    samples: Samples | None,
    device: str,
    progress: Progress,
) -> tuple[OutputCheck | None, Findings]:
    """`model` is what `result` holds."""
    with TemporaryDirectory(prefix="np-") as folder:
        if isinstance(reference, ir.Model) or _is_text(reference):
            before = reference if isinstance(reference, ir.Model) else load_graph(reference)
            save_graph(before, reference := Path(folder, "reference.onnx"))
        if _is_text(result):
            save_graph(model, result := Path(folder, "result.onnx"))
        is_huge = graph_bytes(reference) >= EXTERNAL_DATA_THRESHOLD
        block_bytes = _BLOCK_BYTES if is_huge else None
        try:
            samples = samples or random_samples(input_specs(model))
            open_graph(reference, device, block_bytes=block_bytes).run(next(samples.batches()).inputs)
        except NpError as error:  # such as an operator that only Vitis AI has
            unchecked = f"The result was not checked, because the input model does not run here. {error.problem}"
            return None, Findings(warnings=[unchecked])
        check, findings = check_onnx(reference, result, samples, device, progress, _CURE, block_bytes)
    findings = findings.explained(lambda: outlier_sample(samples) or _CURE)
    if (ran := kernels_run(check, MATMUL_KERNELS)) is not None and ran < integer_layers:
        slow = f"ONNX Runtime runs only {ran} of {integer_layers} INT8 FFNs on integer kernels, so expect no speed-up"
        findings += Findings(warnings=[f"{slow} there. graph_quantize is the step that writes for its kernels."])
    return check, findings


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == ".onnxtxt"
