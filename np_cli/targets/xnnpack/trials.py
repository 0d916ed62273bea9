"""One module at a time: the damage that a precision does, emulated in PyTorch, and its time in the real runtime."""

import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import fx

from np_cli.data.card import Port
from np_cli.data.samples import Batch, Samples
from np_cli.models.fidelity import Fidelity
from np_cli.models.program.flat import constant, export_graph
from np_cli.models.program.interpret import GraphSession, Interpreter, Values
from np_cli.progress import Progress
from np_cli.quantize.graph.kernels import Assignment, Assignments, Kernel
from np_cli.quantize.graph.trials import TIMING_NOISE, Damage, Options, Trial
from np_cli.targets.xnnpack.layers import Layer
from np_cli.targets.xnnpack.lower import DEQUANTIZE, QUANTIZE
from np_cli.targets.xnnpack.quantizer import ProgramQuantizer
from np_cli.targets.xnnpack.serialize import serialize
from np_cli.targets.xnnpack.session import PteSession

_TIMING_ROUNDS = 15


def measure_damage(
    quantizer: ProgramQuantizer, options: Options[Layer], samples: Samples, progress: Progress
) -> dict[Trial[Layer], Damage]:
    """With everything else in float. Only the activations at one place in the graph are held at a time."""
    session, batches = quantizer.source.session(quantizer.graph), list(samples.batches())
    interpreter, expected = session.interpreter, [session.run(batch.inputs) for batch in batches]
    damages: dict[Trial[Layer], Damage] = {}
    for done, (layer, reached, later) in enumerate(_walk(session, options, batches)):
        progress("Measuring each module's damage", done, len(options))
        measured: dict[Hashable, Damage] = {None: Damage()}
        for precision in options[layer]:
            assignments = quantizer.assign({layer.key: precision})
            if (form := _form(assignments[layer.key])) not in measured:
                alone, fidelity = Interpreter(quantizer.build_alone(layer, assignments)), Fidelity()
                for batch, values, reference in zip(batches, reached, expected, strict=True):
                    [result] = alone(interpreter.value(layer.inputs[0], values))
                    found = session.finish(interpreter.advance(values | {layer.output: result}, later))
                    fidelity.update(reference, found, batch)
                measured[form] = Damage.of(fidelity)
            damages[layer, precision] = measured[form]
    return damages


def measure_time(
    quantizer: ProgramQuantizer, options: Options[Layer], batch: Batch, progress: Progress
) -> dict[Trial[Layer], float]:
    """The seconds that each option adds to the layer's first. Layers of one shape are timed once.
    A difference lost in the noise counts as a small cost, never as a gain."""
    session, known = quantizer.source.session(quantizer.graph), dict[Hashable, Mapping[Hashable, float]]()
    seconds: dict[Trial[Layer], float] = {}
    for done, (layer, [values], _) in enumerate(_walk(session, options, [batch])):
        progress("Timing each module", done, len(options))
        operand = session.interpreter.value(layer.inputs[0], values).contiguous()
        assigned = {precision: quantizer.assign({layer.key: precision}) for precision in options[layer]}
        forms = {_form(each[layer.key]): each for each in assigned.values()}
        shape = (layer.head.target, str(layer.head.args[3:]), constant(layer.weight).shape, operand.shape, *forms)
        if shape not in known:
            known[shape] = _best_seconds(
                {form: _alone(quantizer, layer, each, operand) for form, each in forms.items()}
            )
        first, best = next(iter(forms)), known[shape]
        for precision, assignments in assigned.items():
            form, noise = _form(assignments[layer.key]), TIMING_NOISE * best[first]
            extra = best[form] - best[first]
            seconds[layer, precision] = extra if form == first or extra < -5 * noise else max(extra, noise / 2)
    return seconds


def _walk(
    session: GraphSession, layers: Options[Layer], batches: Sequence[Batch]
) -> Iterator[tuple[Layer, list[Values], list[fx.Node]]]:
    """Each layer, with every batch's values just before it, and the nodes that are left to run after it."""
    interpreter, start = session.interpreter, 0
    reached = [session.start(batch.inputs) for batch in batches]
    places = {node: place for place, node in enumerate(interpreter.nodes)}
    for layer in layers:
        place = places[layer.head]
        reached = [interpreter.advance(values, interpreter.nodes[start:place]) for values in reached]
        yield layer, reached, [node for node in interpreter.nodes[place:] if node not in layer.nodes]
        start = place


def _form(assignment: Assignment) -> Hashable:
    """The same for precisions that lower a layer to the same thing, as static and dynamic do an embedding."""
    is_lookup = assignment.precision and assignment.kernel is Kernel.LOOKUP
    return (
        (assignment.precision.weights, assignment.precision.weight_range)
        if assignment.precision and is_lookup
        else assignment.precision
    )


def _alone(
    quantizer: ProgramQuantizer, layer: Layer, assignments: Assignments, operand: torch.Tensor
) -> tuple[PteSession, torch.Tensor]:
    graph = quantizer.build_alone(layer, assignments)
    [first], [last] = graph.find_nodes(op="placeholder")[0].users, graph.output_node().args[0]
    if assignments[layer.key].kernel is Kernel.INTEGER_CONVOLUTION:  # its neighbours hand it integers, and take them
        if first.target is QUANTIZE:
            operand = QUANTIZE(operand, *first.args[1:])
            first.replace_all_uses_with(first.args[0])
            graph.erase_node(first)
        if last.target is DEQUANTIZE:
            last.replace_all_uses_with(last.args[0])
            graph.erase_node(last)
    port = Port("input", str(operand.dtype).removeprefix("torch."), tuple(operand.shape))
    content, _ = serialize(export_graph(graph, [operand], [{}]), [port], [Port("output", "float32", ())])
    return PteSession(content), operand


def _best_seconds(models: Mapping[Hashable, tuple[PteSession, torch.Tensor]]) -> dict[Hashable, float]:
    best = dict.fromkeys(models, math.inf)
    for _ in range(_TIMING_ROUNDS):
        for form, (session, operand) in models.items():
            inputs, start = {"input": operand.numpy()}, time.perf_counter()
            session.run(inputs)
            best[form] = min(best[form], time.perf_counter() - start)
    return best
