"""A .pt2 file as a model: its inputs and outputs, and its conversion to ONNX, checked against PyTorch."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from np_cli.data.card import ModelCard, Port
from np_cli.data.samples import Batch, count_rows
from np_cli.errors import InputError
from np_cli.models.fidelity import MIN_EXPORT_SNR, MIN_HALF_SNR, Fidelity
from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.program.conversion import Conversion
from np_cli.models.program.running import example_inputs, run_program
from np_cli.models.program.to_onnx import DynamicAxes


def program_card(program: ExportedProgram) -> ModelCard:
    """Known without converting, so that data can be checked first."""
    inputs = {name: value for name, value in _traced_inputs(program).items() if isinstance(value, torch.Tensor)}
    axes = _dynamic_axes(program)
    symbols = {str(inputs[name].shape[axis]): label for name in axes for axis, label in axes[name].items()}

    def port(name: str, tensor: torch.Tensor) -> Port:
        if tensor.dtype == torch.bfloat16:
            raise InputError(f"'{name}' is bfloat16, which np cannot feed or read.", "Export the model in float32.")
        shape = tuple(size if isinstance(size, int) else symbols.get(str(size)) for size in tensor.shape)
        return Port(name, str(tensor.dtype).removeprefix("torch."), shape)

    outputs = [port(*pair) for pair in _traced_outputs(program).items() if isinstance(pair[1], torch.Tensor)]
    return ModelCard(tuple(port(*pair) for pair in inputs.items()), tuple(outputs))


def export_program(program: ExportedProgram, convert: Conversion, path: Path) -> float:
    """Writes the program as ONNX, and returns the worst output's SNR against PyTorch on the example inputs."""
    traced = _traced_outputs(program)
    names = [name for name, value in traced.items() if value is not None]
    save_graph(convert(program, names, _dynamic_axes(program)), path)

    session = OnnxSession(path)
    examples = dict(zip(_traced_inputs(program), example_inputs(program), strict=True))
    inputs = {spec.name: torch.as_tensor(examples[spec.name]).detach().cpu().numpy() for spec in session.inputs}
    results = zip(traced, run_program(program), strict=True)
    expected = {name: value.detach().numpy() for name, value in results if isinstance(value, torch.Tensor)}
    fidelity = Fidelity.of(session, [(Batch(inputs, count_rows(inputs)), expected)])
    is_half = any(tensor.dtype == torch.float16 for tensor in program.state_dict.values())
    fix = "Call `model.eval()` before `torch.export.export`, and give it typical example inputs."
    return fidelity.require_match(MIN_HALF_SNR if is_half else MIN_EXPORT_SNR, fix)


def _traced_inputs(program: ExportedProgram) -> dict[str, Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node.name: node.meta["val"] for node, spec in pairs if spec.kind is InputKind.USER_INPUT}


def _traced_outputs(program: ExportedProgram) -> dict[str, Any]:
    """Named by their keys, if the model returns a mapping; else `output`, or `output_0`, `output_1` and so on."""
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    values = [
        getattr(node, "meta", {"val": node})["val"] for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT
    ]
    tree: _pytree.TreeSpec = program.call_spec.out_spec
    keys = tree.context if isinstance(tree.context, list) else []
    if (
        len(keys) != len(values)
        or not all(isinstance(key, str) for key in keys)
        or set(keys) & set(_traced_inputs(program))
    ):
        keys = ["output"] if len(values) == 1 else [f"output_{index}" for index in range(len(values))]
    return dict(zip(keys, values, strict=True))


def _dynamic_axes(program: ExportedProgram) -> DynamicAxes:
    """The file keeps no names for its dynamic axes. The first leading one is `batch`, and the rest `<input>_<axis>`."""
    labels: dict[str, str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name, tensor in _traced_inputs(program).items():
        for axis, size in enumerate(getattr(tensor, "shape", ())):
            if str(size).isidentifier():
                label = "batch" if axis == 0 and "batch" not in labels.values() else f"{name}_{axis}"
                axes.setdefault(name, {})[axis] = labels.setdefault(str(size), label)
    return axes
