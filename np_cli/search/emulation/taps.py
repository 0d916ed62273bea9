"""The places where values are rounded as the model runs: each matmul's input, and what enters the KV cache.

A matmul's tap is named after its first matrix. Each engine passes its values through `Taps` at those places.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from np_cli.errors import StepError
from np_cli.formats.precision import Precision
from np_cli.search.layout import AttentionKind, AttentionLayer, ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.quantizers import emulate_activation, static_scale
from np_cli.search.source import SourceCheckpoint


def cache_taps(attention: AttentionLayer) -> tuple[str, str]:
    return f"{attention.name}.keys", f"{attention.name}.values"


def query_tap(attention: AttentionLayer) -> str:
    return f"{attention.name}.queries"


class Taps:
    def __init__(self, source: SourceCheckpoint) -> None:
        self._layout, self._stored_scales = source.layout, _stored_input_scales(source)
        self._roundings: dict[str, tuple[Precision | None, float | None]] = {}  # each tap's precision and scale
        self._largest: dict[str, torch.Tensor] | None = None
        self.follow(Mix({}))

    def __call__(self, tap: str, values: torch.Tensor) -> torch.Tensor:
        if not values.numel():
            return values
        if self._largest is not None:
            largest = values.abs().amax()
            self._largest[tap] = torch.maximum(largest, self._largest.get(tap, largest))
        return emulate_activation(values, *self._roundings[tap]) if tap in self._roundings else values

    def follow(self, mix: Mix) -> None:
        self._roundings = {}
        for group in self._layout.groups:
            mode = mix.mode_of(group)
            input_scales = self._stored_scales if mode is Mode.NATIVE else mix.input_scales
            for first, *_ in group.fused:
                self._roundings[first.name] = group.precision(mode), input_scales.get(first.name)
        for attention in self._layout.cached_attention if mix.kv_cache is Mode.FP8 else ():
            # vLLM reads no scale for latent attention.
            scales = (1.0, 1.0) if attention.kind is AttentionKind.LATENT else mix.kv_scales[attention.name]
            for tap, scale in zip(cache_taps(attention), scales, strict=True):
                self._roundings[tap] = PRECISIONS[Mode.FP8], scale
            if mix.rounds_queries and attention.kind is AttentionKind.GROUPED:
                self._roundings[query_tap(attention)] = PRECISIONS[Mode.FP8], 1.0  # vLLM's, where the files have none

    def start_observing(self) -> None:
        self._largest = {}

    def stop_observing(self) -> dict[str, float]:
        largest, self._largest = self._largest or {}, None
        return {tap: value.item() for tap, value in largest.items()}


def with_scales(mix: Mix, layout: ModelLayout, largest: Mapping[str, float]) -> Mix:
    """The mix with the static scales that its modes need, from the largest magnitude at each tap."""

    def scale(tap: str, mode: Mode = Mode.FP8) -> float:
        if not math.isfinite(largest.get(tap, math.nan)):
            problem = f"Calibration found no finite range for {tap}."
            raise StepError(problem, "Leave out fp8, mxfp4_fp8, nvfp4 and the fp8 KV cache, which need one.")
        return static_scale(largest[tap], PRECISIONS[mode].activations)

    matmuls = [(fused, mix.mode_of(group)) for group in layout.groups for fused in group.fused]
    cached = [each for each in layout.attention if each.kind is AttentionKind.GROUPED and mix.kv_cache is Mode.FP8]
    return replace(
        mix,
        input_scales={
            each.name: scale(fused[0].name, mode) for fused, mode in matmuls if mode.calibrates for each in fused
        },
        kv_scales={each.name: (scale(cache_taps(each)[0]), scale(cache_taps(each)[1])) for each in cached},
    )


def _stored_input_scales(source: SourceCheckpoint) -> dict[str, float]:
    """The static scale of each tap in an FP8 model: the largest among the layers that read that input."""
    static = (group for group in source.layout.groups if group.stored and group.stored.is_static)
    scales: dict[str, float] = {}
    for fused in (fused for group in static for fused in group.fused):
        layers = (layer for matrix in fused for layer in source.encoded_layers(matrix))
        scales[fused[0].name] = max((source.input_scale(layer).max().item() for layer in layers), default=1.0)
    return scales
