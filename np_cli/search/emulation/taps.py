"""The places where values are rounded as the model runs: each matmul's input, and what enters the KV cache.

A matmul's tap is named after its first matrix. Each engine passes its values through `Taps` at those places.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from np_cli.errors import InputError, StepError
from np_cli.formats.floats import FP8_BLOCK, FP8_BLOCKS
from np_cli.search.export.source import SourceCheckpoint
from np_cli.search.layout import Attention, AttentionKind, Layout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.quantizers import emulate_activation, static_scale

Rounding = Callable[[torch.Tensor], torch.Tensor]


def cache_taps(attention: Attention) -> tuple[str, str]:
    return f"{attention.name}.keys", f"{attention.name}.values"


class Taps:
    def __init__(self, source: SourceCheckpoint) -> None:
        self._layout, self._as_stored = source.layout, dict(_stored_roundings(source))
        self._roundings: dict[str, Rounding] = {}
        self._largest: dict[str, torch.Tensor] | None = None
        self.follow(Mix({}))

    def __call__(self, tap: str, values: torch.Tensor) -> torch.Tensor:
        if not values.numel():
            return values
        if self._largest is not None:
            largest = values.abs().amax()
            self._largest[tap] = torch.maximum(largest, self._largest.get(tap, largest))
        return self._roundings[tap](values) if tap in self._roundings else values

    def follow(self, mix: Mix) -> None:
        self._roundings = dict(self._as_stored)
        for group in self._layout.groups:
            for first, *_ in group.fused if (mode := mix.mode_of(group)) is not Mode.NATIVE else ():
                self._roundings[first.name] = _rounding(mode, mix.input_scales.get(first.name))
        for attention in self._layout.cached_attention if mix.kv_cache is Mode.FP8 else ():
            # vLLM reads no scale for latent attention.
            scales = (1.0, 1.0) if attention.kind is AttentionKind.LATENT else mix.kv_scales[attention.name]
            for tap, scale in zip(cache_taps(attention), scales, strict=True):
                self._roundings[tap] = _rounding(Mode.FP8, scale)

    def start_observing(self) -> None:
        self._largest = {}

    def stop_observing(self) -> dict[str, float]:
        largest, self._largest = self._largest or {}, None
        return {tap: value.item() for tap, value in largest.items()}


def with_scales(mix: Mix, layout: Layout, largest: Mapping[str, float]) -> Mix:
    """The mix with the static scales that its modes need, from the largest magnitude at each tap."""

    def scale(tap: str) -> float:
        if not math.isfinite(largest.get(tap, math.nan)):
            problem = f"Calibration found no finite range for {tap}."
            raise StepError(problem, "Leave out fp8, mxfp4_fp8 and the fp8 KV cache, which need one.")
        return static_scale(largest[tap])

    matmuls = [fused for group in layout.groups if mix.mode_of(group).calibrates for fused in group.fused]
    cached = [each for each in layout.attention if each.kind is AttentionKind.GROUPED and mix.kv_cache is Mode.FP8]
    return replace(
        mix,
        input_scales={matrix.name: scale(fused[0].name) for fused in matmuls for matrix in fused},
        kv_scales={each.name: (scale(cache_taps(each)[0]), scale(cache_taps(each)[1])) for each in cached},
    )


def _rounding(mode: Mode, scale: float | None = None) -> Rounding:
    return partial(emulate_activation, mode=mode, scale=scale)


def _stored_roundings(source: SourceCheckpoint) -> Iterator[tuple[str, Rounding]]:
    """What `native` does to the inputs of an FP8 model."""
    for group in source.layout.groups:
        if not (precision := group.stored):
            continue
        for fused in group.fused:
            if not precision.is_static:
                yield fused[0].name, _round_blocks if precision.activations == FP8_BLOCKS else _rounding(Mode.PTPC_FP8)
                continue
            layers = [layer for each in source.fused_layers(group) if each.matrices == fused for layer in each.layers]
            if missing := [layer.name for layer in layers if f"{layer.name}.input_scale" not in source.stored]:
                fix = "Check that the model's files are all there, and that config.json is theirs."
                raise InputError(f"The checkpoint has no {missing[0]}.input_scale.", fix, str(source.folder))
            scale = max(source.stored[f"{layer.name}.input_scale"].read().max().item() for layer in layers)
            yield fused[0].name, _rounding(Mode.FP8, scale)


def _round_blocks(values: torch.Tensor) -> torch.Tensor:
    blocks = torch.nn.functional.pad(values, (0, -values.shape[-1] % FP8_BLOCK)).unflatten(-1, (-1, FP8_BLOCK))
    return emulate_activation(blocks, Mode.PTPC_FP8).flatten(-2)[..., : values.shape[-1]].contiguous()
