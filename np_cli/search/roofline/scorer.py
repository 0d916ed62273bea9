"""The Roofline model (Williams et al., 2009): an operator takes the longer of its arithmetic and its memory traffic."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from np_cli.formats.precision import Precision
from np_cli.search.layout import Group, ModelLayout, Split, WeightMatrix
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.operators import (
    FLOAT_BYTES,
    ForwardPass,
    Work,
    attend,
    cache_bytes,
    experts_read,
    matmul,
    matrix_bytes,
    shard,
)
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.roofline import Prediction

COMPUTE_EFFICIENCY = 0.55  # sustained GEMM rates are 50 to 70% of the peak
_LINK_EFFICIENCY = 0.7
_SMALL_MESSAGE_BYTES = 8 << 20  # beyond this, vLLM hands an all-reduce to NCCL's pipelined rings
_PREFILL_TOKENS = 8192  # vLLM's budget for one step, into which it packs short prompts
_ROUTING_KERNELS = 4  # choosing the experts, sorting tokens by expert (two), and summing their results


@dataclass(frozen=True)
class Estimate(Prediction):
    mix: Mix

    def figures(self, row: type) -> dict[str, Any]:
        """The fields that a summary's class of rows declares."""
        return {each.name: getattr(self, each.name) for each in fields(row)}


class _Cost(NamedTuple):
    """The cost of one part of the model. A mix's cost is the sum over its parts."""

    decode_seconds: float
    prefill_seconds: float
    ceiling_seconds: float
    decode_flops: float
    decode_bytes: float
    weight_bytes: float = 0
    weight_bytes_per_gpu: float = 0
    cache_bytes_per_sequence: float = 0


def _total(costs: Iterable[_Cost]) -> _Cost:
    return _Cost(*map(math.fsum, zip(*costs, strict=True)))


class Roofline:
    def __init__(self, layout: ModelLayout, settings: RooflineSettings) -> None:
        layout.check_tensor_parallel_size(settings.tensor_parallel_size)
        self._layout, self._settings, self._gpus = layout, settings, settings.tensor_parallel_size
        self._kv_heads = {each.layer: each.kv_heads for each in layout.attention}
        prompts = max(1, min(settings.batch, _PREFILL_TOKENS // settings.isl))
        self._decode = ForwardPass(settings.batch, settings.batch, settings.isl + settings.osl / 2)
        self._prefill = ForwardPass(prompts, prompts * settings.isl, 0, is_prefill=True)
        self._fixed = self._fixed_cost()
        self._attention = {Mode.NATIVE: self._attention_cost(FLOAT_BYTES), Mode.FP8: self._attention_cost(1)}
        self._groups: dict[tuple[str, Mode], _Cost] = {}

    def rank(self, mixes: Iterable[Mix]) -> list[Estimate]:
        """Fastest first. Where decoding ties, the smaller model leads."""
        return sorted(map(self.estimate, mixes), key=lambda each: (-each.decode_tokens_per_second, each.weight_bytes))

    def estimate(self, mix: Mix) -> Estimate:
        groups = (self._group_cost(group, mix.mode_of(group)) for group in self._layout.groups)
        cost, settings = _total((self._fixed, self._attention[mix.kv_cache], *groups)), self._settings
        prefill_rate = self._prefill.tokens / cost.prefill_seconds
        waiting_seconds = (settings.batch - 1) * settings.isl / settings.osl / prefill_rate
        free_bytes = settings.hardware.memory_gb * 1e9 * settings.gpu_memory_utilization - cost.weight_bytes_per_gpu
        # Even with no cache, a sequence holds its hidden state.
        sequence_bytes = cost.cache_bytes_per_sequence or self._layout.hidden_size * FLOAT_BYTES
        largest_batch = max(0, int(free_bytes // sequence_bytes))
        return Estimate(
            mix=mix,
            decode_tokens_per_second=settings.batch / cost.decode_seconds,
            prefill_tokens_per_second=prefill_rate,
            predicted_ms_per_token=1000 * (cost.decode_seconds + waiting_seconds),
            decode_ms_per_step=1000 * cost.decode_seconds,
            ceiling_ms_per_step=1000 * cost.ceiling_seconds,
            decode_flops=round(cost.decode_flops),
            decode_bytes=round(cost.decode_bytes),
            weight_bytes=round(cost.weight_bytes),
            weight_bytes_per_gpu=round(cost.weight_bytes_per_gpu),
            cache_bytes_per_gpu=round(settings.batch * cost.cache_bytes_per_sequence),
            largest_batch=largest_batch,
            fits=largest_batch >= settings.batch,
        )

    def group_seconds(self, group: Group, mode: Mode) -> float:
        """The group's part of a decode step. Changing its mode changes the step by exactly the difference."""
        return self._group_cost(group, mode).decode_seconds

    def _group_cost(self, group: Group, mode: Mode) -> _Cost:
        if (group.name, mode) not in self._groups:
            precision, size, size_per_gpu = group.precision(mode), 0.0, 0.0
            format = precision.weights if precision else None
            for matrix in group.matrices:
                size += (matrix.experts or 1) * matrix_bytes(matrix.outputs, matrix.inputs, format)
                size_per_gpu += (matrix.experts or 1) * matrix_bytes(*self._shard(matrix, group.layer), format)
            work = (self._group_operators(group, precision, step) for step in (self._decode, self._prefill))
            cost = self._time(*work)._replace(weight_bytes=size, weight_bytes_per_gpu=size_per_gpu)
            self._groups[group.name, mode] = cost
        return self._groups[group.name, mode]

    def _group_operators(self, group: Group, precision: Precision | None, step: ForwardPass) -> Iterator[Work]:
        """A group's operators. Quantizing an input adds none: vLLM fuses that into the preceding norm or activation."""
        rows, copies = step.tokens, 1.0
        if group.is_routed:
            experts = group.matrices[0].experts
            chosen = self._layout.experts_per_token or experts
            rows, copies = step.tokens * chosen, experts_read(experts, chosen, step.tokens)
            yield Work(bytes=rows * self._layout.hidden_size * FLOAT_BYTES, kernels=_ROUTING_KERNELS)
        for matrices in group.fused:
            shards = [self._shard(matrix, group.layer) for matrix in matrices]
            outputs, inputs = sum(outputs for outputs, _ in shards), shards[0][1]
            yield matmul(outputs, inputs, rows, precision, copies)
            if matrices[0].split is not Split.INPUTS:
                continue
            if group.partition in (Partition.MLP, Partition.SHARED_EXPERT):
                yield Work(bytes=3 * rows * inputs * FLOAT_BYTES)  # the gated activation
            if group.partition is not Partition.SHARED_EXPERT:  # which joins the routed experts' result first
                stream = step.tokens * self._layout.hidden_size * FLOAT_BYTES
                yield Work(bytes=4 * stream, all_reduce_bytes=stream)  # the residual and the next norm

    def _attention_cost(self, value_bytes: float) -> _Cost:
        layers, length = self._layout.attention, self._settings.isl + self._settings.osl
        work = (
            [attend(each, self._gpus, step, value_bytes) for each in layers] for step in (self._decode, self._prefill)
        )
        cache = sum(cache_bytes(each, self._gpus, length, value_bytes) for each in layers)
        return self._time(*work)._replace(cache_bytes_per_sequence=cache)

    def _fixed_cost(self) -> _Cost:
        """What no mode changes: embeddings, norms, routers and the output head."""
        layout = self._layout
        kept = layout.parameters + layout.tower_parameters - sum(group.parameters for group in layout.groups)
        small = max(0, kept - layout.unread_parameters - sum(matrix.parameters for matrix in layout.native))
        shards = [self._shard(matrix) for matrix in layout.native]

        def operators(step: ForwardPass) -> Iterator[Work]:
            yield Work(bytes=small * FLOAT_BYTES)
            for matrix, sizes in zip(layout.native, shards, strict=True):
                yield matmul(*sizes, step.sequences if matrix == layout.head else step.tokens, None)

        on_a_gpu = small + layout.unread_parameters / self._gpus + sum(map(math.prod, shards))
        cost = self._time(operators(self._decode), operators(self._prefill))
        return cost._replace(weight_bytes=kept * FLOAT_BYTES, weight_bytes_per_gpu=on_a_gpu * FLOAT_BYTES)

    def _shard(self, matrix: WeightMatrix, layer: int = -1) -> tuple[float, float]:
        return shard(matrix, self._gpus, self._kv_heads.get(layer, self._gpus))

    def _time(self, decode: Iterable[Work], prefill: Iterable[Work]) -> _Cost:
        decode = list(decode)
        ceiling = sum(self._busy_seconds(operator, 1, 1, self._layout.unknown is None) for operator in decode)
        decoding = sum(self._seconds(operator, self._layout.unknown is None) for operator in decode)
        work = sum(operator.flops for operator in decode), sum(operator.bytes for operator in decode)
        return _Cost(decoding, sum(self._seconds(operator, True) for operator in prefill), ceiling, *work)

    def _seconds(self, operator: Work, counts_arithmetic: bool) -> float:
        constants = self._settings.hardware.constants
        busy = self._busy_seconds(operator, COMPUTE_EFFICIENCY, constants.memory_efficiency, counts_arithmetic)
        launches = operator.kernels * constants.launch_microseconds * 1e-6
        return busy + launches + self._all_reduce_seconds(operator.all_reduce_bytes)

    def _busy_seconds(self, operator: Work, compute: float, memory: float, counts_arithmetic: bool) -> float:
        """The operator's time, at these shares of the peak compute and memory rates."""
        gpu = self._settings.hardware
        arithmetic = operator.flops / (gpu.tflops(operator.compute_bits) * 1e12 * compute) if counts_arithmetic else 0
        return max(arithmetic, operator.bytes / (gpu.memory_tb_per_second * 1e12 * memory))

    def _all_reduce_seconds(self, size: float) -> float:
        gpu, gpus = self._settings.hardware, self._gpus
        if gpus == 1 or not size:
            return 0
        # In a mesh, only the links to the peers in use carry anything.
        link_rate = min(gpu.links, gpus - 1) * gpu.link_gb_per_second * 1e9 * _LINK_EFFICIENCY
        small_rate = min(link_rate, gpu.constants.all_reduce_gb_per_second * 1e9)
        small = min(size, _SMALL_MESSAGE_BYTES)
        transfer = 2 * (gpus - 1) / gpus * (small / small_rate + (size - small) / link_rate)
        return gpu.constants.all_reduce_microseconds * 1e-6 * math.log2(gpus) + transfer
