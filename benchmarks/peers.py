"""ONNX Runtime's quantizer in its usual settings, and NNCF for OpenVINO, each run in a process of its own."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.harness import Cost, Inputs, child_cost

SETTINGS = {
    "dynamic": {},
    "dynamic, tuned": {"per_channel": True, "reduce_range": True},
    "static": {},
    "static, tuned": {"per_channel": True, "unsigned": True},
    "static, tuned, 7-bit": {"per_channel": True, "unsigned": True, "reduce_range": True},
}
NNCF, NNCF_TRANSFORMER = "NNCF", "NNCF, transformer"  # the second is what its manual asks for a transformer


def as_users_have_it(exported: Path, destination: Path) -> Path:
    """np exports with torch's optimizer off. The peer gets it on, as by default, then its own pre-processing."""
    if not destination.exists():
        child_cost("-m", "benchmarks.peers", "prepare", exported, destination)
    return destination


def quantize(setting: str, source: Path, destination: Path, calibration: Sequence[Inputs] = ()) -> Cost:
    samples = destination.with_suffix(".samples")
    samples.write_bytes(pickle.dumps(list(calibration)))
    cost = child_cost("-m", "benchmarks.peers", setting, source, destination)
    samples.unlink()
    return cost


def made(setting: str, source: Path, calibration: Callable[[], Sequence[Inputs]]) -> Path:
    """The peer's model beside its source, which is quantized only once."""
    path = source.with_name(f"{setting}{'.xml' if setting.startswith(NNCF) else '.onnx'}")
    if not path.exists():
        quantize(setting, source, path, () if setting.startswith("dynamic") else calibration())
    return path


def label(setting: str) -> str:
    return setting if setting.startswith(NNCF) else f"ORT {setting}"


def _nncf(setting: str, source: Path, destination: Path) -> None:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import nncf
    import openvino as ov

    model = ov.Core().read_model(source)
    samples = nncf.Dataset(pickle.loads(destination.with_suffix(".samples").read_bytes()))
    kind = nncf.ModelType.TRANSFORMER if setting == NNCF_TRANSFORMER else None
    ov.save_model(nncf.quantize(model, samples, model_type=kind), destination, compress_to_fp16=False)


def _prepare(source: Path, destination: Path) -> None:
    import onnx_ir as ir
    import onnxscript.optimizer
    from onnxruntime.quantization import quant_pre_process

    optimized = destination.with_suffix(".optimized.onnx")
    ir.save(onnxscript.optimizer.optimize(ir.load(source)), optimized)
    quant_pre_process(optimized, destination, skip_symbolic_shape=True)
    optimized.unlink()


def _quantize(setting: str, source: Path, destination: Path) -> None:
    from onnxruntime import quantization

    options = dict(SETTINGS[setting])
    if setting.startswith("dynamic"):
        quantization.quantize_dynamic(source, destination, **options)
        return
    waiting = iter(pickle.loads(destination.with_suffix(".samples").read_bytes()))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return next(waiting, None)

    activations = quantization.QuantType.QUInt8 if options.pop("unsigned", False) else quantization.QuantType.QInt8
    quantization.quantize_static(source, destination, Reader(), activation_type=activations, **options)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    task, *paths = sys.argv[1:]
    if task == "prepare":
        _prepare(*map(Path, paths))
    else:
        (_nncf if task.startswith(NNCF) else _quantize)(task, *map(Path, paths))
