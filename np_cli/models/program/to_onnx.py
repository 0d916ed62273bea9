"""From PyTorch to ONNX in two stages, capture and conversion, so that the program can be rewritten between them."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx_ir as ir
import torch

from np_cli.errors import StepError, first_line
from np_cli.models.onnx.modules import SCOPES_KEY
from np_cli.models.onnx.tensors import all_values

OPSET = 20
_KEPT_METADATA = {SCOPES_KEY, "pkg.torch.onnx.class_hierarchy"}

DynamicAxes = Mapping[str, Mapping[int, str]]
"""For each input, the names of the axes that stay dynamic."""


def capture(
    module: torch.nn.Module, inputs: Mapping[str, torch.Tensor], dynamic_axes: DynamicAxes | None = None
) -> torch.export.ExportedProgram:
    """Traces `module(**inputs)`. A dynamic axis needs an example size of 2 or more."""
    dynamic = {name: dict.fromkeys((dynamic_axes or {}).get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs}
    with explaining("PyTorch could not capture the model"), torch.no_grad():
        program = torch.export.export(module, (), dict(inputs), dynamic_shapes=dynamic)
    for submodule in program.graph_module.modules():
        for node in submodule.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def convert(
    program: torch.export.ExportedProgram,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
) -> ir.Model:
    """The program as ONNX, unoptimized: the exporter's optimizer would rename weights and mislabel modules."""
    with explaining("PyTorch could not convert the model to ONNX"):
        model = torch.onnx.export(
            program, output_names=output_names, opset_version=OPSET, dynamo=True, optimize=False, verbose=False
        ).model
    _name_axes(model, dynamic_axes or {})
    _drop_debug_metadata(model)
    return model


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    """Silences the exporter's advice to its own developers, and turns its failures into one of np's."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        fix = "Pin the dynamic axes with the model's `shapes`, or export it yourself and give np the .onnx file."
        raise StepError(f"{problem}: {cause}", fix) from error
    finally:
        logger.setLevel(level)


def _name_axes(model: ir.Model, dynamic_axes: DynamicAxes) -> None:
    """Replaces the tracer's symbols, such as s31, in every shape and in expressions such as 12*s31."""
    names = {
        str(value.shape[axis]): name
        for value in model.graph.inputs
        for axis, name in dynamic_axes.get(value.name or "", {}).items()
        if value.shape is not None and not isinstance(value.shape[axis], int)
    }

    def renamed(axis: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(axis, int):
            return axis
        return axis.value and re.sub(r"\w+", lambda symbol: names.get(symbol[0], symbol[0]), axis.value)

    for value in all_values(model):
        if value.shape is not None and value.shape.is_dynamic():
            value.shape = ir.Shape([renamed(axis) for axis in value.shape])


def _drop_debug_metadata(model: ir.Model) -> None:
    for graph in model.graphs():
        graph.metadata_props.clear()
    for value in all_values(model):
        value.metadata_props.clear()
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for key in node.metadata_props.keys() - _KEPT_METADATA:
                del node.metadata_props[key]
