"""The Roofline model (Williams et al., 2009): an operator takes the longer of its arithmetic and its memory traffic."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple

from np_cli.formats.precision import Precision
from np_cli.search.kernels import Support
from np_cli.search.layout import Group, ModelLayout, Split, WeightMatrix
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.operators import (
    FLOAT_BYTES,
    ForwardPass,
    Work,
    attend,
    cache_bytes,
    emulation,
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
PREFILL_TOKENS = 8192  # vLLM's budget for one step, into which it packs short prompts
_ROUTING_KERNELS = 4  # choosing the experts, sorting tokens by expert (two), and summing their results
_VALUE_BYTES = {Mode.NATIVE: FLOAT_BYTES, Mode.FP8: 1}  # in the KV cache


@dataclass(frozen=True)
class Estimate(Prediction):
    mix: Mix

    def figures(self, row: type) -> dict[str, Any]:
        """The fields that a summary's class of rows declares."""
        return {each.name: getattr(self, each.name) for each in fields(row)}


class _Step(NamedTuple):
    """What some part of the model asks of one GPU in one forward pass. A mix's is the sum over its parts."""

    seconds: float
    ceiling_seconds: float
    flops: float
    bytes: float


class Roofline:
    def __init__(self, layout: ModelLayout, settings: RooflineSettings) -> None:
        layout.check_tensor_parallel_size(settings.tensor_parallel_size)
        self._layout, self._settings, self._gpus = layout, settings, settings.tensor_parallel_size
        self._kv_heads = {each.layer: each.kv_heads for each in layout.attention}
        # Most layers are alike, so each kind of group is costed once.
        firsts: dict[object, Group] = {}
        self._like = {group.name: firsts.setdefault(self._kind(group), group).name for group in layout.groups}
        self._groups, self._counts = {group.name: group for group in layout.groups}, Counter(self._like.values())
        self._group_step, self._rest_step = cache(self._time_group), cache(self._time_rest)
        self._sizes, self._cache_bytes = cache(self._group_bytes), cache(self._sequence_bytes)
        self._support = cache(self._group_support)
        # What no mode changes: embeddings, norms, routers and the output head.
        kept = layout.parameters + layout.tower_parameters - sum(group.parameters for group in layout.groups)
        self._small = max(0, kept - layout.unread_parameters - sum(matrix.parameters for matrix in layout.native))
        shared = layout.unread_parameters / self._gpus + sum(math.prod(self._shard(each)) for each in layout.native)
        self._kept_bytes, self._kept_bytes_per_gpu = kept * FLOAT_BYTES, (self._small + shared) * FLOAT_BYTES
        self._native_batch = self.estimate(Mix({})).batch or settings.batch

    def rank(self, mixes: Iterable[Mix]) -> list[Estimate]:
        """Fastest first, of those that can serve at all. Where decoding ties, the smaller model leads."""
        estimates = map(self.estimate, mixes)
        return sorted(estimates, key=lambda each: (not each.batch, -each.decode_tokens_per_second, each.weight_bytes))

    def estimate(self, mix: Mix) -> Estimate:
        """At the largest batch that fits, up to the one asked for. If no request fits, it is as if all did."""
        settings, parts, sequence_bytes = self._settings, self._parts(mix), self._cache_bytes(mix.kv_cache)
        size, on_a_gpu = (sum(count * self._sizes(*part)[at] for part, count in parts.items()) for at in (0, 1))
        size, on_a_gpu = size + self._kept_bytes, on_a_gpu + self._kept_bytes_per_gpu
        free_bytes = settings.hardware.memory_gb * 1e9 * settings.gpu_memory_utilization - on_a_gpu
        # Even with no cache, a sequence holds its hidden state.
        largest_batch = max(0, int(free_bytes // (sequence_bytes or self._layout.hidden_size * FLOAT_BYTES)))
        batch = min(largest_batch, settings.batch) or settings.batch

        def total(step: ForwardPass) -> _Step:
            costs = [[count * each for each in self._group_step(*part, step)] for part, count in parts.items()]
            return _Step(*map(math.fsum, zip(self._rest_step(mix.kv_cache, step), *costs, strict=True)))

        prompts = max(1, min(batch, PREFILL_TOKENS // settings.isl))
        decode, prefill_rate = total(self._decoding(batch)), prompts * settings.isl / total(self._reading(prompts))[0]
        waiting_seconds = (batch - 1) * settings.isl / settings.osl / prefill_rate
        return Estimate(
            mix=mix,
            decode_tokens_per_second=batch / decode.seconds,
            prefill_tokens_per_second=prefill_rate,
            predicted_ms_per_token=1000 * (decode.seconds + waiting_seconds),
            time_to_first_token_ms=1000 * total(self._reading(1)).seconds,
            decode_ms_per_step=1000 * decode.seconds,
            ceiling_ms_per_step=1000 * decode.ceiling_seconds,
            decode_flops=round(decode.flops),
            decode_bytes=round(decode.bytes),
            weight_bytes=round(size),
            weight_bytes_per_gpu=round(on_a_gpu),
            cache_bytes=round(batch * sequence_bytes) * self._gpus,
            cache_bytes_per_gpu=round(batch * sequence_bytes),
            batch=min(largest_batch, batch),
            largest_batch=largest_batch,
            fits=largest_batch >= settings.batch,
            emulated=sorted({part[1] for part in parts if self._support(*part) is Support.EMULATED}) or None,
        )

    def group_seconds(self, group: Group, mode: Mode) -> float:
        """The group's part of a decode step, at the native model's batch."""
        return self._group_step(self._like[group.name], mode, self._decoding(self._native_batch)).seconds

    def _kind(self, group: Group) -> object:
        shapes = tuple(replace(matrix, name="") for matrix in group.matrices)
        return group.partition, group.stored, self._kv_heads.get(group.layer), shapes

    def _parts(self, mix: Mix) -> Counter[tuple[str, Mode]]:
        """How many groups of each kind have each mode."""
        parts = Counter({(name, mix.partition_mode(self._groups[name])): count for name, count in self._counts.items()})
        for name, mode in mix.overrides.items():
            parts[self._like[name], mix.partition_mode(self._groups[name])] -= 1
            parts[self._like[name], mode] += 1
        return +parts

    def _decoding(self, batch: int) -> ForwardPass:
        return ForwardPass(batch, batch, self._settings.isl + self._settings.osl / 2)

    def _reading(self, prompts: int) -> ForwardPass:
        return ForwardPass(prompts, prompts * self._settings.isl, 0, is_prefill=True)

    def _group_support(self, name: str, mode: Mode) -> Support:
        return self._settings.server.rule(self._groups[name].precision(mode), self._groups[name].kind).support

    def _group_bytes(self, name: str, mode: Mode) -> tuple[float, float]:
        """In all, and on one GPU."""
        group, size, on_a_gpu = self._groups[name], 0.0, 0.0
        format = precision.weights if (precision := group.precision(mode)) else None
        for matrix in group.matrices:
            size += (matrix.experts or 1) * matrix_bytes(matrix.outputs, matrix.inputs, format)
            on_a_gpu += (matrix.experts or 1) * matrix_bytes(*self._shard(matrix, group.layer), format)
        return size, on_a_gpu

    def _time_group(self, name: str, mode: Mode, step: ForwardPass) -> _Step:
        group = self._groups[name]
        return self._time(self._group_operators(group, group.precision(mode), self._support(name, mode), step), step)

    def _group_operators(
        self, group: Group, precision: Precision | None, support: Support, step: ForwardPass
    ) -> Iterator[Work]:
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
            if precision and support is Support.EMULATED:
                yield emulation(outputs, inputs, rows, precision.weights, matrices[0].experts or 1)
                yield matmul(outputs, inputs, rows, None, copies)
            elif precision and support is Support.WEIGHTS_ONLY:
                yield matmul(outputs, inputs, rows, Precision(precision.weights), copies)
            else:
                yield matmul(outputs, inputs, rows, precision, copies)
            if matrices[0].split is not Split.INPUTS:
                continue
            if group.partition in (Partition.MLP, Partition.SHARED_EXPERT):
                yield Work(bytes=3 * rows * inputs * FLOAT_BYTES)  # the gated activation
            if group.partition is not Partition.SHARED_EXPERT:  # which joins the routed experts' result first
                stream = step.tokens * self._layout.hidden_size * FLOAT_BYTES
                yield Work(bytes=4 * stream, all_reduce_bytes=stream)  # the residual and the next norm

    def _sequence_bytes(self, kv_cache: Mode) -> float:
        length = self._settings.isl + self._settings.osl
        return sum(cache_bytes(each, self._gpus, length, _VALUE_BYTES[kv_cache]) for each in self._layout.attention)

    def _time_rest(self, kv_cache: Mode, step: ForwardPass) -> _Step:
        layout, work = self._layout, [Work(bytes=self._small * FLOAT_BYTES)]
        work += [attend(each, self._gpus, step, _VALUE_BYTES[kv_cache]) for each in layout.attention]
        for matrix in layout.native:
            work.append(matmul(*self._shard(matrix), step.sequences if matrix == layout.head else step.tokens, None))
        return self._time(work, step)

    def _shard(self, matrix: WeightMatrix, layer: int = -1) -> tuple[float, float]:
        return shard(matrix, self._gpus, self._kv_heads.get(layer, self._gpus))

    def _time(self, operators: Iterable[Work], step: ForwardPass) -> _Step:
        work, counts_arithmetic = list(operators), step.is_prefill or self._layout.unknown is None
        return _Step(
            sum(self._seconds(each, counts_arithmetic) for each in work),
            sum(self._busy_seconds(each, 1, 1, counts_arithmetic) for each in work),
            sum(each.flops for each in work),
            sum(each.bytes for each in work),
        )

    def _seconds(self, operator: Work, counts_arithmetic: bool) -> float:
        constants = self._settings.hardware.constants
        busy = self._busy_seconds(operator, COMPUTE_EFFICIENCY, constants.memory_efficiency, counts_arithmetic)
        launches = operator.kernels * constants.launch_microseconds * 1e-6
        return busy + launches + self._all_reduce_seconds(operator.all_reduce_bytes)

    def _busy_seconds(self, operator: Work, compute: float, memory: float, counts_arithmetic: bool) -> float:
        """The operator's time, at these shares of the peak compute and memory rates."""
        gpu = self._settings.hardware
        arithmetic = operator.flops / (gpu.tflops(operator.precision) * 1e12 * compute) if counts_arithmetic else 0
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
