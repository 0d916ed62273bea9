"""Each layer's error, emulated in PyTorch, and its time in the real runtime."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import fx

from np_cli.data.card import Port
from np_cli.data.samples import Batch, Samples
from np_cli.formats.precision import Precision
from np_cli.models.fidelity import Fidelity
from np_cli.models.program.flat import export_graph
from np_cli.models.program.interpret import GraphSession, Interpreter, Values
from np_cli.progress import Progress
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.trials import MEASURING_ERRORS, TIMING, LayerOption, Options, OutputError, extra_seconds
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.xnnpack.layers import ProgramLayer
from np_cli.targets.xnnpack.lower import DEQUANTIZE, QUANTIZE
from np_cli.targets.xnnpack.serialize import serialize
from np_cli.targets.xnnpack.session import PteSession

_TIMING_ROUNDS = 15

BuildAlone = Callable[[ProgramLayer, Precision | None], fx.Graph]


def measure_errors(
    quantizer: Quantizer[ProgramLayer],
    session: GraphSession,
    build: BuildAlone,
    options: Options[ProgramLayer],
    samples: Samples,
    progress: Progress,
) -> dict[LayerOption[ProgramLayer], OutputError]:
    """Only the activations at one place in the graph are held at a time."""
    interpreter, batches = session.interpreter, list(samples.batches())
    expected = [session.run(batch.inputs) for batch in batches]
    errors: dict[LayerOption[ProgramLayer], OutputError] = {}
    for done, (layer, reached, later) in enumerate(_in_order(session, options, batches)):
        progress(MEASURING_ERRORS, done, len(options))
        for alike in quantizer.lowered_alike(layer, options[layer]):
            fidelity = Fidelity()
            if None not in alike:
                alone = Interpreter(build(layer, alike[0]))
                for batch, values, reference in zip(batches, reached, expected, strict=True):
                    [result] = alone(interpreter.value(layer.inputs[0], values))
                    found = session.finish(interpreter.advance(values | {layer.output: result}, later))
                    fidelity.update(reference, found, batch)
            errors |= {(layer, precision): OutputError.of(fidelity) for precision in alike}
    return errors


def measure_seconds(
    quantizer: Quantizer[ProgramLayer],
    session: GraphSession,
    build: BuildAlone,
    options: Options[ProgramLayer],
    batch: Batch,
    progress: Progress,
) -> dict[LayerOption[ProgramLayer], float]:
    """Layers of one shape are timed once."""
    known: dict[Hashable, list[float]] = {}
    seconds: dict[LayerOption[ProgramLayer], float] = {}
    for done, (layer, [values], _) in enumerate(_in_order(session, options, [batch])):
        progress(TIMING, done, len(options))
        operand = session.interpreter.value(layer.inputs[0], values).contiguous()
        groups = quantizer.lowered_alike(layer, options[layer])
        kernels = {alike[0]: quantizer.assign({layer.key: alike[0]})[layer.key].kernel for alike in groups}
        shape = (layer.head.target, str(layer.head.args[3:]), layer.weight_shape, operand.shape, *kernels.items())
        if shape not in known:
            runs = [_timed_run(build(layer, precision), kernel, operand) for precision, kernel in kernels.items()]
            known[shape] = extra_seconds(runs, _TIMING_ROUNDS)
        for alike, extra in zip(groups, known[shape], strict=True):
            seconds |= {(layer, precision): extra for precision in alike}
    return seconds


def _in_order(
    session: GraphSession, layers: Options[ProgramLayer], batches: Sequence[Batch]
) -> Iterator[tuple[ProgramLayer, list[Values], list[fx.Node]]]:
    """Each layer, with every batch's values just before it, and the nodes that are left to run after it."""
    interpreter, start = session.interpreter, 0
    reached = [session.start(batch.inputs) for batch in batches]
    places = {node: place for place, node in enumerate(interpreter.nodes)}
    for layer in layers:
        place = places[layer.head]
        reached = [interpreter.advance(values, interpreter.nodes[start:place]) for values in reached]
        yield layer, reached, [node for node in interpreter.nodes[place:] if node not in layer.nodes]
        start = place


def _timed_run(graph: fx.Graph, kernel: Kernel, operand: torch.Tensor) -> Callable[[], object]:
    [first], [last] = graph.find_nodes(op="placeholder")[0].users, graph.output_node().args[0]
    if kernel is Kernel.STATIC_CONVOLUTION:  # its neighbours hand it integers, and take them
        if first.target is QUANTIZE:
            operand = QUANTIZE(operand, *first.args[1:])
            first.replace_all_uses_with(first.args[0])
            graph.erase_node(first)
        if last.target is DEQUANTIZE:
            last.replace_all_uses_with(last.args[0])
            graph.erase_node(last)
    port = Port("input", str(operand.dtype).removeprefix("torch."), tuple(operand.shape))
    serialized = serialize(export_graph(graph, [operand], [{}]), [port], [Port("output", "float32", ())])
    return partial(PteSession(serialized.content).run, {"input": operand.numpy()})
