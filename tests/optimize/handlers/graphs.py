"""Small graphs in ONNX's text syntax, and the runtime as the oracle for what they compute."""

import copy
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from np_cli.models.onnx.session import OnnxSession
from np_cli.optimize.graph import rewrite_graph
from np_cli.optimize.handlers.catalog import GRAPH_HANDLERS
from np_cli.optimize.rewrite import PREFIX
from np_cli.targets.lookup import graph_support

ALL = [name.removeprefix(PREFIX) for name in GRAPH_HANDLERS]
DEFAULTS = [name.removeprefix(PREFIX) for name in graph_support("onnxruntime").default_handlers]


def parse(text, opset=20, functions=""):
    """A model from `(inputs) => (outputs) <constants> {nodes}`.

    An input whose name starts with a capital becomes a random weight, and a positive one if that capital is V.
    """
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text} {functions}")
    generator = np.random.default_rng(0)
    for value in [value for value in model.graph.input if value.name[0].isupper()]:
        array = random_array(value, generator, {})
        array = np.abs(array) + array.dtype.type(0.5) if value.name[0] == "V" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        model.graph.input.remove(value)
    typed = onnx.shape_inference.infer_shapes(model)
    for output, inferred in zip(model.graph.output, typed.graph.output, strict=True):
        output.CopyFrom(inferred)
    return model


def random_array(value, generator, sizes, offset=0):
    tensor = value.type.tensor_type
    shape = [
        sizes.setdefault(axis.dim_param, 2 + len(sizes) + offset) if axis.dim_param else axis.dim_value
        for axis in tensor.shape.dim
    ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    return np.asarray(generator.integers(0, 2 if dtype.kind == "b" else 100, shape), dtype)


def random_inputs(model, offset=0):
    generator, sizes = np.random.default_rng(offset + 2), {}
    return {value.name: random_array(value, generator, sizes, offset) for value in model.graph.input}


def session(model):
    """With the runtime's own rewrites off, which could hide a fault or add one."""
    return OnnxSession(model.SerializeToString(), optimize=False, threads=1)


def run(model, inputs):
    return session(model).run(inputs)


def rewrite(model, *handlers):
    """The rewritten model and how often each handler fired. The step's self-check is not involved."""
    rewritten = rewrite_graph(ir.from_proto(copy.deepcopy(model)), [PREFIX + name for name in handlers])
    return ir.to_proto(rewritten.model), Counter(name.removeprefix(PREFIX) for name in rewritten.history)


def operators(model):
    return " ".join(node.op_type for node in ir.from_proto(model).graph.all_nodes())


def assert_same_outputs(found, expected, tolerance=1e-4):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        if array.dtype.kind != "f":
            np.testing.assert_array_equal(found[name], array)
            continue
        error = 1e-2 if array.dtype == np.float16 else tolerance
        scale = np.abs(array[np.isfinite(array)]).max(initial=1)
        np.testing.assert_allclose(found[name], array, rtol=error, atol=error * scale)


def assert_equivalent(after, before, offsets=(-1, 2)):
    """The same interface, and the same outputs at two sizes of each dynamic axis, of which one is 1 for the first."""
    assert list(after.graph.input) == list(before.graph.input)
    assert list(after.graph.output) == list(before.graph.output)
    for offset in offsets:
        inputs = random_inputs(before, offset)
        assert_same_outputs(run(after, inputs), run(before, inputs))
