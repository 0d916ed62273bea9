"""An estimate of the step's time, memory and disk, from the model's shapes and a short trial of the device.

It counts the operations of each algorithm. No weight is read.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from np_cli.formats.schemes import CalibrationMethod
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.writing import SHARD_BYTES
from np_cli.quantize.llm.activation_cache import KEPT_BYTES
from np_cli.quantize.llm.curvature import COUPLED_OUTPUTS
from np_cli.quantize.llm.experts import TOKENS_AN_INPUT
from np_cli.quantize.llm.gradients import GRADIENT_TOKENS
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.output_check import WHOLE_MODEL_BYTES
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.settings import AutoRoundParameters, AwqParameters, GptqParameters, LlmSettings

_LIBRARIES_BYTES = 0.8e9
_STARTING_SECONDS = 10
_DISK_BYTES_A_SECOND = 300e6  # with the checksums
_BESIDE_MATMULS = 1.5  # attention, norms and copies
_CHECKED_TOKENS = 1024


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory_bytes: float  # on each device
    disk_bytes: float  # at the most, the result included
    result_bytes: float


@dataclass(frozen=True)
class _Speeds:
    """Seconds for a multiply-add, for one operation on one element, and for each row that is rounded in turn."""

    calibrating: float
    solving: float
    element: float
    row: float


def estimate_costs(
    plan: LayerPlan, settings: LlmSettings, windows: int, length: int, devices: Sequence[str]
) -> Estimate:
    config, parameters = plan.model.config.get_text_config(), settings.parameters
    tokens, inside = windows * length * settings.needs_calibration, [layer for layer in plan.layers if layer.block]
    quantized, blocks = [layer for layer, _ in plan.quantized.values()], sum(len(each.blocks) for each in plan.stacks)
    experts = len({layer.stored.expert for layer in inside} - {None})
    routed = (getattr(config, "num_experts_per_tok", None) or 2) / max(experts, 1)

    def seen(layer: LinearLayer) -> float:
        return min(tokens, max(tokens * routed, TOKENS_AN_INPUT * layer.shape[1])) if layer.is_expert else tokens

    speeds, everything = _speeds(plan, devices[0]), sum(each.numel() for each in plan.model.parameters())
    weights, in_blocks = sum(map(_size, quantized)), sum(map(_size, inside))
    one_pass = _BESIDE_MATMULS * sum(seen(layer) * _size(layer) for layer in inside)
    searches = sum(
        _size(layer)
        for layer, each in plan.quantized.values()
        if each.weight_range.method is CalibrationMethod.HISTOGRAM
    )
    shared = one_pass * (2 + settings.has_static_activations)  # multiply-adds that the devices share
    solving, elements, rows, kept = 0.0, 60.0 * weights + 100 * searches, 0.0, 0.0
    working = 2.0 * max(map(_size, quantized), default=0)
    if isinstance(parameters, GptqParameters):
        later = {name for names in fused_layers([each.stored.name for each in quantized]) for name in names[1:]}
        firsts = [layer for layer in quantized if layer.stored.name not in later]  # each has a Hessian
        shared += one_pass + sum(seen(each) * each.shape[1] * (each.shape[1] / 2 + min(each.shape)) for each in firsts)
        solving = sum(each.shape[1] ** 3 for each in firsts) + sum(
            _size(each) * each.shape[1] for each in quantized
        ) * (1 + 1.5 * parameters.sweeps)
        rows = sum(each.shape[1] for each in firsts) * (1 + parameters.sweeps)
        working += 4 * max((each.shape[1] for each in firsts), default=0) ** 2 + 2 * working
        if parameters.gradients:
            weighed = min(tokens, GRADIENT_TOKENS)
            shared += weighed * (3 * one_pass / tokens + 2 * config.hidden_size * config.vocab_size)
            rows, kept = 3 * rows, 4 * blocks * weighed * config.hidden_size
            kept += 2 * sum(
                each.shape[0] * min(each.shape[0], COUPLED_OUTPUTS) for each in quantized if not each.is_expert
            )
    elif isinstance(parameters, AutoRoundParameters):
        shared += 3 * one_pass * parameters.iterations * min(1, parameters.batch_size / windows)
        elements, working = elements + 40 * weights * parameters.iterations, working + 3 * in_blocks / blocks
    elif settings.needs_calibration:
        tried = parameters.grid_points + 10 if isinstance(parameters, AwqParameters) else 2
        shared, solving, elements = shared + one_pass, 512 * tried * weights, elements + 10 * tried * weights

    result = 2 * (everything - weights) + sum(
        each.weights.size_bytes(*layer.shape) for layer, each in plan.quantized.values()
    )
    solving += _CHECKED_TOKENS * everything * (routed if experts else 1)
    solvers = len(devices) if experts else 1
    seconds = shared * speeds.calibrating / len(devices) + (solving * speeds.solving + rows * speeds.row) / solvers
    seconds += elements * speeds.element + (8 * everything + 6 * result) / _DISK_BYTES_A_SECOND + _STARTING_SECONDS
    held = max(4 * (in_blocks / blocks + working) + KEPT_BYTES * bool(tokens), 4 * (everything - in_blocks))
    held = max(held, 8 * everything * (4 * everything <= WHOLE_MODEL_BYTES))  # the check loads a small model whole
    # A shard is on disk twice while it is written.
    disk = 2 * result + min(result, SHARD_BYTES) + kept + 16 * tokens * config.hidden_size
    return Estimate(seconds, _LIBRARIES_BYTES + held, disk, result)


def _size(layer: LinearLayer) -> int:
    return layer.shape[0] * layer.shape[1]


def _speeds(plan: LayerPlan, device: str) -> _Speeds:
    size = 1024 if device == "cpu" else 8192
    matrix, precision = (
        torch.randn(size, size, device=device),
        next((each for _, each in plan.quantized.values()), None),
    )
    linear = LoadedLinear("", "", None, matrix, None, precision, torch.float32)

    def timed(work: Callable[[], torch.Tensor]) -> float:
        def once() -> float:
            start = time.perf_counter()
            float(work()[0, 0])  # which waits for a GPU
            return time.perf_counter() - start

        return min(once() for _ in range(4))

    calibrating, solving = timed(lambda: linear.apply(matrix, matrix)), timed(lambda: matrix @ matrix)
    row = 20e-6 if device == "cpu" else 15e-6
    return _Speeds(calibrating / size**3, solving / size**3, timed(lambda: matrix * 2) / size**2, row)
