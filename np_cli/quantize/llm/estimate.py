"""An estimate of the step's time, memory and disk, from the model's shapes and a short trial of the device.

It counts the operations of each algorithm. No weight is read.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.writing import SHARD_BYTES
from np_cli.quantize.llm.activation_cache import KEPT_BYTES
from np_cli.quantize.llm.coupling import FEWEST_TURNS
from np_cli.quantize.llm.curvature import COUPLED_OUTPUTS
from np_cli.quantize.llm.experts import TOKENS_AN_INPUT
from np_cli.quantize.llm.gradients import GRADIENT_TOKENS
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.neurons import gains_from_order
from np_cli.quantize.llm.output_check import WHOLE_MODEL_BYTES
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.settings import AutoRoundParameters, AwqParameters, GptqParameters, LlmSettings

LIBRARIES_BYTES = 0.8e9
_STARTING_SECONDS = 10
DISK_BYTES_A_SECOND = 300e6  # with the checksums
_BESIDE_MATMULS = 1.5  # attention, norms and copies
_CHECKED_TOKENS = 1024
_REGROUPING = 400  # operations for each weight, to reorder neurons


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory_bytes: float  # on each device
    disk_bytes: float  # at the most, the result included
    result_bytes: float


@dataclass(frozen=True)
class DeviceSpeeds:
    """Seconds for a multiply-add, for one operation on one element, and for each row that is rounded in turn."""

    calibrating: float
    solving: float
    element: float
    row: float


@dataclass
class _Work:
    shared: float  # multiply-adds that the devices share
    solving: float  # those that they do not
    elements: float  # operations on one element
    rows: float = 0  # that are rounded in turn
    working: float = 0  # values in memory, beside the block
    kept: float = 0  # bytes on disk, beside the result


class _Counter:
    def __init__(self, plan: LayerPlan, settings: LlmSettings, windows: int, length: int) -> None:
        self.plan, self.settings, self.windows = plan, settings, windows
        self.config, self.tokens = plan.model.config.get_text_config(), windows * length * settings.needs_calibration
        inside, self.blocks = (
            [each for each in plan.layers if each.block],
            sum(len(each.blocks) for each in plan.stacks),
        )
        self.quantized = [layer for layer, _ in plan.quantized.values()]
        self.experts = len({layer.stored.expert for layer in inside} - {None})
        self.routed = (getattr(self.config, "num_experts_per_tok", None) or 2) / self.experts if self.experts else 1
        self.weights, self.in_blocks = sum(map(_size, self.quantized)), sum(map(_size, inside))
        self.one_pass = _BESIDE_MATMULS * sum(self._seen(layer) * _size(layer) for layer in inside)

    def work(self) -> _Work:
        parameters, weights, one_pass = self.settings.parameters, self.weights, self.one_pass
        searched = (
            layer
            for layer, each in self.plan.quantized.values()
            if each.weight_range.method is CalibrationMethod.HISTOGRAM
        )
        work = _Work(
            one_pass * (2 + self.settings.has_static_activations), 0, 60 * weights + 100 * sum(map(_size, searched))
        )
        work.working = 2 * max(map(_size, self.quantized), default=0)
        if isinstance(parameters, GptqParameters):
            self._add_gptq(work, parameters)
        elif isinstance(parameters, AutoRoundParameters):
            work.shared += 3 * one_pass * parameters.iterations * min(1, parameters.batch_size / self.windows)
            work.elements += 40 * weights * parameters.iterations
            work.working += 3 * self.in_blocks / self.blocks
        elif self.settings.needs_calibration:
            tried = parameters.grid_points + 10 if isinstance(parameters, AwqParameters) else 2
            work.shared += one_pass
            work.solving += 512 * tried * weights
            work.elements += 10 * tried * weights
        return work

    def _add_gptq(self, work: _Work, parameters: GptqParameters) -> None:
        later = {name for names in fused_layers([each.stored.name for each in self.quantized]) for name in names[1:]}
        firsts = [layer for layer in self.quantized if layer.stored.name not in later]  # each has a Hessian
        work.shared += self.one_pass
        work.shared += sum(self._seen(each) * each.shape[1] * (each.shape[1] / 2 + min(each.shape)) for each in firsts)
        work.solving += sum(each.shape[1] ** 3 for each in firsts)
        for layer, precision in self.plan.quantized.values():
            refitted = 0 if precision.weights.rows_share_scales else precision.weights.group_size or layer.shape[1]
            work.solving += _size(layer) * (layer.shape[1] + parameters.sweeps * (layer.shape[1] + 2.5 * refitted))
        if any(gains_from_order(each.weights) for _, each in self.plan.quantized.values()):
            work.elements += _REGROUPING * self.weights * parameters.channel_scaling
        turns = FEWEST_TURNS if self.settings.uses_gradients else 1
        work.rows = sum(each.shape[1] for each in firsts) * (1 + parameters.sweeps) * turns
        work.working = 3 * work.working + 4 * max((each.shape[1] for each in firsts), default=0) ** 2
        if self.settings.uses_gradients:
            weighed, hidden = min(self.tokens, GRADIENT_TOKENS), self.config.hidden_size
            work.shared += weighed * (3 * self.one_pass / self.tokens + 2 * hidden * self.config.vocab_size)
            outputs = (each.shape[0] for each in self.quantized if not each.is_expert)
            work.kept = 4 * self.blocks * weighed * hidden + 2 * sum(
                each * min(each, COUPLED_OUTPUTS) for each in outputs
            )

    def _seen(self, layer: LinearLayer) -> float:
        lent = max(self.tokens * self.routed, TOKENS_AN_INPUT * layer.shape[1])
        return min(self.tokens, lent) if layer.is_expert else self.tokens


def estimate_costs(
    plan: LayerPlan, settings: LlmSettings, windows: int, length: int, devices: Sequence[str], formats: float = 1
) -> Estimate:
    """`formats` is how many each layer is rounded to."""
    count, everything = _Counter(plan, settings, windows, length), sum(each.numel() for each in plan.model.parameters())
    work, speeds = count.work(), device_speeds(devices[0], next((each for _, each in plan.quantized.values()), None))
    result = 2.0 * (everything - count.weights)
    result += sum(each.weights.size_bytes(*layer.shape) for layer, each in plan.quantized.values())
    solving = (formats * work.solving + _CHECKED_TOKENS * everything * count.routed) * speeds.solving
    seconds = (solving + formats * work.rows * speeds.row) / (len(devices) if count.experts else 1)
    seconds += work.shared * speeds.calibrating / len(devices) + formats * work.elements * speeds.element
    seconds += (8 * everything + 6 * result) / DISK_BYTES_A_SECOND + _STARTING_SECONDS
    held = 4 * (count.in_blocks / count.blocks + work.working) + KEPT_BYTES * bool(count.tokens)
    held = max(held, 4 * (everything - count.in_blocks))
    held = max(held, 8 * everything * (4 * everything <= WHOLE_MODEL_BYTES))  # the check loads a small model whole
    # A shard is on disk twice while it is written.
    disk = 2 * result + min(result, SHARD_BYTES) + work.kept + 16 * count.tokens * count.config.hidden_size
    return Estimate(seconds, LIBRARIES_BYTES + held, disk, result)


def _size(layer: LinearLayer) -> int:
    return layer.shape[0] * layer.shape[1]


def device_speeds(device: str, precision: Precision | None) -> DeviceSpeeds:
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    linear = LoadedLinear("", "", None, matrix, None, precision, torch.float32)

    def timed(work: Callable[[], torch.Tensor]) -> float:
        def once() -> float:
            start = time.perf_counter()
            float(work()[0, 0])  # which waits for a GPU
            return time.perf_counter() - start

        return min(once() for _ in range(4))

    calibrating, solving = timed(lambda: linear.apply(matrix, matrix)), timed(lambda: matrix @ matrix)
    row = 20e-6 if device == "cpu" else 15e-6
    return DeviceSpeeds(calibrating / size**3, solving / size**3, timed(lambda: matrix * 2) / size**2, row)
