"""Calibrating a block's static scales, for its layers' inputs and for its KV cache."""

from collections import defaultdict
from contextlib import nullcontext

import torch

from np_cli.formats.floats import E4M3
from np_cli.formats.format import Format
from np_cli.models.checkpoint.kv_cache import Cached, tapping
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.linears import LoadedLinear

_HEADROOM = 2  # over the largest value seen, for other text; it costs FP8 only the low end of its range


def calibrate_scales(block: LoadedBlock) -> None:
    """Does nothing the second time. A stage shares one input scale, since a runtime may fuse it."""
    static = [each for each in block.linears if each.precision and each.precision.is_static]
    if block.cache_scales or any(each.input_scale is not None for each in static) or not (static or block.cache_format):
        return
    amax, cached = _largest(block, static)
    for stage in block.stages:
        members = [linear.name for group in stage for linear in group if linear.name in amax]
        amax |= dict.fromkeys(members, max(map(amax.__getitem__, members), default=0.0))

    def scale(format: Format, largest: float) -> torch.Tensor:
        return format.scale_for(
            block.linears[0].weight.new_tensor([largest * (_HEADROOM if format.element == E4M3 else 1)])
        )

    cache = block.cache_format and block.cache_format.for_dtype(block.linears[0].dtype)
    block.set_static_scales(
        {linear: scale(linear.input_format, amax[linear.name] or max(amax.values())) for linear in static},
        {name: tuple(scale(cache, each) for each in pair) for name, pair in cached.items()} if cache else {},
    )


def _largest(block: LoadedBlock, static: list[LoadedLinear]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """The largest magnitude of each layer's inputs, and of each attention's keys and values."""
    amax, cached = (
        dict.fromkeys((linear.name for linear in static), 0.0),
        defaultdict[str, list[float]](lambda: [0.0, 0.0]),
    )

    def watch(attention: str, *pair: torch.Tensor) -> Cached:
        cached[attention] = [max(old, float(new.abs().max())) for old, new in zip(cached[attention], pair, strict=True)]
        return pair

    with tapping(block.module, watch) if block.cache_format else nullcontext():
        for observed in block.observe(block.linears if block.cache_format else static):
            for linear in observed.inputs.keys() & static:
                amax[linear.name] = max(amax[linear.name], float(observed.inputs[linear].abs().max()))
    for inputs, pairs in ranks.gathered((amax, dict(cached))):
        amax = {name: max(own, inputs[name]) for name, own in amax.items()}
        cached |= {name: list(map(max, cached[name], pair)) for name, pair in pairs.items()}
    return amax, cached
