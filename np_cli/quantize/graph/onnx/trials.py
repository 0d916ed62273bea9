"""Each layer's error and time, from sessions of one segment of the graph."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.formats.precision import Precision
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.operators import Operator
from np_cli.models.session import Session
from np_cli.progress import Progress
from np_cli.quantize.graph.onnx.segments import Segments
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.trials import MEASURING_ERRORS, TIMING, LayerOption, Options, OutputError, extra_seconds

_TIMING_ROUNDS = 9

Build = Callable[[Mix, ir.Model], ir.Model]
"""Lowers some segments."""


def measure_errors(
    quantizer: Quantizer[OnnxLayer],
    segments: Segments,
    build: Build,
    open_graph: Callable[[ir.Model], Session],
    options: Options[OnnxLayer],
    samples: Samples,
    progress: Progress,
) -> dict[LayerOption[OnnxLayer], OutputError]:
    """Only the activations at one cut of the graph are held at a time."""
    progress(MEASURING_ERRORS, 0, len(options))
    floats = [open_graph(segments.model(index, index)) for index in range(len(segments))]

    def outputs(tensors: Tensors, first: int) -> Tensors:
        for index in range(first, len(segments)):
            tensors = segments.advance(tensors, floats[index], index)
        return tensors

    batches = list(samples.batches())
    cached: list[Tensors] = [batch.inputs for batch in batches]
    expected = [batch.judged(outputs(batch.inputs, 0)) for batch in batches]
    all_float: dict[str, Precision | None] = dict.fromkeys(quantizer.decisions)
    errors: dict[LayerOption[OnnxLayer], OutputError] = {}
    done = 0
    for index in range(len(segments)):
        part = segments.model(index, index)
        for layer in [layer for layer in options if segments.index_of(layer) == index]:
            for alike in quantizer.lowered_alike(layer, options[layer]):
                fidelity = Fidelity()
                if alike[0] is not None:
                    session = open_graph(build(all_float | {layer.key: alike[0]}, part))
                    for batch, tensors, reference in zip(batches, cached, expected, strict=True):
                        found = outputs(segments.advance(tensors, session, index), index + 1)
                        fidelity.update(reference, batch.judged(found), batch)
                errors |= {(layer, precision): OutputError.of(fidelity) for precision in alike}
            progress(MEASURING_ERRORS, done := done + 1, len(options))
        cached = [segments.advance(tensors, floats[index], index) for tensors in cached]
    return errors


def measure_seconds(
    quantizer: Quantizer[OnnxLayer],
    segments: Segments,
    build: Build,
    open_graph: Callable[[ir.Model], Session],
    options: Options[OnnxLayer],
    batch: Batch,
    progress: Progress,
) -> dict[LayerOption[OnnxLayer], float]:
    """Among neighbours that keep their first options. So it counts the conversions that a change brings, and the
    fusions that it breaks."""
    progress(TIMING, 0, len(options))
    usual = {layer.key: precisions[0] for layer, precisions in options.items()}
    at_cut: list[Tensors] = [batch.inputs]
    seconds: dict[LayerOption[OnnxLayer], float] = {}
    done = 0
    for index in range(len(segments)):
        layers = [layer for layer in options if segments.index_of(layer) == index]
        # A convolution hands integers to its neighbours, so they must be there to be timed.
        margin = int(any(layer.operator is Operator.CONV for layer in layers))
        first, last = max(index - margin, 0), min(index + margin, len(segments) - 1)
        part = segments.model(first, last)
        base = open_graph(build(usual, part))
        inputs = {spec.name: at_cut[first][spec.name] for spec in base.inputs}
        for layer in layers:
            same, *others = quantizer.lowered_alike(layer, options[layer])
            seconds |= {(layer, precision): 0.0 for precision in same}
            for alike in others:
                changed = open_graph(build(usual | {layer.key: alike[0]}, part))
                _, extra = extra_seconds([partial(each.run, inputs) for each in (base, changed)], _TIMING_ROUNDS)
                seconds |= {(layer, precision): extra for precision in alike}
            progress(TIMING, done := done + 1, len(options))
        at_cut.append(segments.advance(at_cut[index], open_graph(segments.model(index, index)), index))
        if index:
            at_cut[index - 1] = {}
    return seconds
