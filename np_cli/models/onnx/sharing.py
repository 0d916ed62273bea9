"""Storing a weight once, although several branches or layers have a copy of it."""

import hashlib
from collections import Counter

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import tensors
from np_cli.models.onnx.splice import Splicer

_SMALLEST_WEIGHT = 1024  # bytes; smaller constants, such as axes, stay where shape inference finds them


def has_bodies(model: ir.Model) -> bool:
    return any(True for _ in model.graph.subgraphs())


def store_once(model: ir.Model) -> None:
    """Equal weights become one, in the main graph. A matrix's transpose is computed from it when the model loads."""
    weights = {}
    for graph in model.graphs():
        for value in list(graph.initializers.values()):
            if (tensor := tensors.stored_tensor(value)) is None or value.is_graph_output():
                continue
            if not value.uses():
                del graph.initializers[str(value.name)]
            elif tensor.nbytes >= _SMALLEST_WEIGHT:
                weights[value] = tensor
    sizes = Counter((tensor.dtype, tensor.size) for tensor in weights.values())
    splicer, first = Splicer(model), dict[object, ir.Value]()
    for value, tensor in weights.items():
        if sizes[tensor.dtype, tensor.size] == 1:
            continue
        array = tensors.read(tensor)
        key = _contents(array)
        if key in first:
            twin = _in_main_graph(splicer, first[key])
        elif array.ndim == 2 and (original := first.get(_contents(array.T))):
            splice = splicer.before(model.graph[0], value.name).apart()
            twin = first[key] = splice.op("Transpose", _in_main_graph(splicer, original), perm=[1, 0])
        else:
            first[key] = value
            continue
        assert value.graph is not None
        value.replace_all_uses_with(twin)
        del value.graph.initializers[str(value.name)]


def _contents(array: np.ndarray) -> object:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _in_main_graph(splicer: Splicer, value: ir.Value) -> ir.Value:
    if value.graph is not None and value.graph is not splicer.model.graph:
        del value.graph.initializers[str(value.name)]
        value.name = splicer.fresh_name(str(value.name))
        splicer.model.graph.register_initializer(value)
    return value
