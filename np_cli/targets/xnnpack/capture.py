"""A PyTorch model as a program folder: the program with a bound on each dynamic axis, its card and its tokenizer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from np_cli.data.card import ModelCard, Port, read_card, write_card
from np_cli.data.random_inputs import random_samples
from np_cli.data.reader import describe
from np_cli.data.samples import Batch, TensorSpec, count_rows
from np_cli.errors import InputError
from np_cli.models.describe import describe_graph, describe_pretrained
from np_cli.models.export import Traceable
from np_cli.models.fidelity import MIN_EXPORT_SNR, Fidelity
from np_cli.models.padding import measure_padding
from np_cli.models.program.archive import load_program
from np_cli.models.program.export import program_card
from np_cli.models.program.flat import Bounds, bounds_of, dynamic_shapes, export_graph, flatten
from np_cli.models.program.interpret import GraphSession
from np_cli.models.program.running import example_inputs
from np_cli.models.program.to_onnx import explaining
from np_cli.models.source import LocatedModel, ModelKind, ModelSource, locate_model
from np_cli.optimize.handlers.program.report import write_program_report
from np_cli.optimize.program import optimize_program
from np_cli.progress import Progress, silent
from np_cli.targets.graphs import PROGRAM_FILE

PIN_OR_USE_ONNX = "Pin the dynamic axes with the model's `shapes`, or use `target: onnxruntime`."
LARGEST_BATCH = 4  # unless the experiment's is larger: a .pte reserves memory for its largest inputs


@dataclass(frozen=True)
class Captured:
    """What a program folder holds."""

    graph: fx.Graph
    card: ModelCard
    examples: Sequence[torch.Tensor]
    bounds: Bounds

    @classmethod
    def read(cls, folder: Path) -> "Captured":
        program = load_program(folder / PROGRAM_FILE, trust_code=True)  # np wrote it
        return cls(flatten(program), read_card(folder), example_inputs(program), bounds_of(program))

    def session(self, graph: fx.Graph | None = None, tapped: Collection[str] = ()) -> GraphSession:
        return GraphSession(graph or self.graph, self.card.inputs, self.card.outputs, tapped)

    def example_batch(self) -> Batch:
        inputs = {port.name: tensor.numpy() for port, tensor in zip(self.card.inputs, self.examples, strict=True)}
        return Batch(inputs, count_rows(inputs))


def capture_model(
    source: ModelSource,
    folder: Path,
    handlers: Collection[str],
    batch_size: int = 1,
    *,
    trust_code: bool = False,
    progress: Progress = silent,
) -> None:
    progress("Loading the model", 0, 0)
    located = locate_model(source, trust_code=trust_code)
    if located.kind is ModelKind.ONNX:
        fix = "Name the PyTorch model that it was exported from, or choose another `target`."
        raise InputError("The repository has only an ONNX file, and XNNPACK lowers from PyTorch.", fix, source.path)
    trace = _trace_pretrained if located.kind is ModelKind.HUGGING_FACE else _trace_again
    program, card = trace(source, located, folder, max(batch_size, LARGEST_BATCH), trust_code, progress)
    program, report = optimize_program(program, handlers)
    with explaining("PyTorch could not capture the model"):
        program = program.run_decompositions({})  # what writes in place is made functional, and nothing else changes
    torch.export.save(program, folder / PROGRAM_FILE)
    write_program_report(report, folder)
    write_card(measure_padding(card, folder, GraphSession(flatten(program), card.inputs, card.outputs)), folder)


def _trace_pretrained(
    source: ModelSource, located: LocatedModel, folder: Path, largest_batch: int, trust_code: bool, progress: Progress
) -> tuple[ExportedProgram, ModelCard]:
    card = describe_pretrained(source, located, folder, trust_code)
    model = Traceable(located.path, card, trust_code)
    bounds = _bounds(model.ports, {"batch": largest_batch, "sequence": (card.text and card.text.max_length) or 0})
    progress("Capturing the model", 0, 0)
    shapes = {port.name: axes for port, axes in zip(model.ports, dynamic_shapes(bounds), strict=True)}
    with explaining("PyTorch could not capture the model"), torch.no_grad():
        program = torch.export.export(model.module, (), model.example, dynamic_shapes=shapes)
    graph = flatten(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    card = replace(card, inputs=model.ports, outputs=_output_ports(graph, model.ports, model.output_names))
    fidelity = Fidelity.of(GraphSession(graph, card.inputs, card.outputs), model.expected_outputs())
    fidelity.require_match(MIN_EXPORT_SNR, PIN_OR_USE_ONNX, "The captured program")
    return program, card


def _trace_again(
    source: ModelSource, located: LocatedModel, folder: Path, largest_batch: int, trust_code: bool, progress: Progress
) -> tuple[ExportedProgram, ModelCard]:
    """A .pt2 file's axes may have no bounds, and `shapes` may pin them."""
    saved = load_program(located.path, trust_code=trust_code)
    card = describe_graph(program_card(saved), source, located, folder, trust_code)
    limits = {
        str(axis): most
        for port, own in zip(card.inputs, bounds_of(saved), strict=True)
        for index, most in own.items()
        if isinstance(axis := (port.shape or ())[index], str) and most
    }
    if card.text and card.text.max_length:
        limits |= {str(port.shape[1]): card.text.max_length for port in card.inputs if port.shape}
    bounds = _bounds(card.inputs, limits | {"batch": min(largest_batch, limits.get("batch", largest_batch))})
    given = [each for each in example_inputs(saved) if isinstance(each, torch.Tensor)]
    examples = [_example(*each) for each in zip(card.inputs, given, bounds, strict=True)]
    progress("Capturing the model", 0, 0)
    return export_graph(flatten(saved), examples, bounds), card


def _bounds(ports: Sequence[Port], limits: Mapping[str, int]) -> Bounds:
    for port in ports:
        if any(not isinstance(axis, int) and not limits.get(str(axis)) for axis in port.shape or ()):
            problem = f"A .pte plans its memory ahead, and nothing limits the size of {describe(port)}."
            fix = "Pin it with the model's `shapes`; or give text a `preprocess: {max_length: ...}`."
            raise InputError(problem, fix)
    return [{at: limits[axis] for at, axis in enumerate(port.shape or ()) if isinstance(axis, str)} for port in ports]


def _example(port: Port, given: torch.Tensor, bounds: Mapping[int, int]) -> torch.Tensor:
    """The file's own, if it is within the pinned and the largest sizes."""
    shape = tuple(
        min(size, bounds[at]) if at in bounds else axis
        for at, (size, axis) in enumerate(zip(given.shape, port.shape or (), strict=True))
    )
    if all(isinstance(size, int) and size <= own for size, own in zip(shape, given.shape, strict=True)):
        return given.detach()[tuple(slice(size) for size in shape)].clone(memory_format=torch.contiguous_format)
    limit = None if given.is_floating_point() else int(given.max()) + 1
    made = random_samples([TensorSpec(port.name, np.dtype(port.dtype), shape, limit)], 1)
    return torch.from_numpy(next(made.batches()).inputs[port.name])


def _output_ports(graph: fx.Graph, inputs: Sequence[Port], names: Sequence[str]) -> tuple[Port, ...]:
    axes = {
        str(size): axis
        for port, node in zip(inputs, graph.find_nodes(op="placeholder"), strict=True)
        for size, axis in zip(node.meta["val"].shape, port.shape or (), strict=True)
    }
    values = [node.meta["val"] for node in graph.output_node().args[0]]
    return tuple(
        Port(
            name,
            str(value.dtype).removeprefix("torch."),
            tuple(size if isinstance(size, int) else axes.get(str(size)) for size in value.shape),
        )
        for name, value in zip(names, values, strict=True)
    )
