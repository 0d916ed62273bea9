"""Recognizing a norm by what it computes, however its module writes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from np_cli.targets.onnxruntime.decoder.tracing.operators import layer_norm, rms_norm
from np_cli.targets.onnxruntime.decoder.tracing.traced import ancestry
from np_cli.targets.onnxruntime.decoder.tracing.tracer import Tracer

_LOUD = 2.0**30  # a norm divides it out exactly, epsilon and all
_USUAL_EPSILON = 1e-5  # of a module that keeps none


def recognize_norm(tracer: Tracer, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """Rewrites the record of a module's output, if it is an RMS norm or a layer norm without bias."""
    result, source = tracer.of(output), tracer.of(args[0]) if len(args) == 1 else None
    if result is None or source is None or result.shape != source.shape or result.sources in ([], [source]):
        return
    steps = ancestry(result, lambda each: each.order > source.order)
    if not any(each.order > source.order and each.shape == (*source.shape[:-1], 1) for each in steps):
        return  # it takes no statistic of each token
    with tracer.paused():
        found = _as_norm(module.forward, source.shape, _epsilons(module), tracer.random(*source.shape))
    if found:
        tracer.record(output, found[0], args[0], *found[1:])


def _epsilons(module: torch.nn.Module) -> list[float]:
    return [*(value for value in vars(module).values() if isinstance(value, float)), _USUAL_EPSILON]


def _as_norm(
    forward: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...], epsilons: list[float], noise: torch.Tensor
) -> tuple[Any, ...] | None:
    width = [shape[-1]]
    signs = 1 - 2.0 * (torch.arange(shape[-1]) % 2)  # their mean is 0, and their variance 1
    gain = forward((signs * _LOUD).expand(shape)).flatten(0, -2)[0] * signs
    for epsilon in epsilons:
        probe = (noise + 1) * abs(epsilon) ** 0.5  # so quiet that epsilon counts, and with a mean
        found = forward(probe)
        if torch.allclose(found, functional.rms_norm(probe, width, gain, epsilon), rtol=1e-4, atol=1e-5):
            return rms_norm, gain, epsilon
        if torch.allclose(found, functional.layer_norm(probe, width, gain, None, epsilon), rtol=1e-4, atol=1e-5):
            return layer_norm, width, gain, None, epsilon
    return None
