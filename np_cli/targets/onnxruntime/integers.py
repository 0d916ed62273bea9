"""Integer weights in a graph, exactly as they were given: nothing here rounds."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.errors import InputError
from np_cli.formats.integer_arrays import IntegerWeight, in_groups, pack_unsigned
from np_cli.formats.schemes import ActivationMode
from np_cli.models.layers import Member
from np_cli.models.onnx.layers import OnnxLayer, find_layers
from np_cli.models.onnx.modules import JoinedPart, members, parts, set_parts
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.models.operators import Operator
from np_cli.optimize.rewrite.nodes import KEPT_KEY
from np_cli.quantize.graph.quantizer import KeptModule

SCHEME_KEY = "np.scheme"  # on the node that does a quantized layer's work
_BLOCK_SIZES = (256, 128, 64, 32, 16)  # those that the runtime has kernels for
_ZERO = np.uint8(128)


@dataclass(frozen=True)
class IntegerLinear:
    weight: IntegerWeight
    activations: ActivationMode
    input_scale: np.float32 | None = None  # of static activations, whose levels run from -128 to 127


@dataclass(frozen=True)
class CheckpointLayer:
    kind: Hashable  # equal for layers that can share one kernel
    read: Callable[[], IntegerLinear]


class Blocks:
    """A weight's constants as [rows, blocks, ...], from which both matmuls and embeddings can be written."""

    def __init__(self, splice: Splice, layer: IntegerLinear) -> None:
        weight, self._layer = layer.weight, layer
        self._rows, self._columns = weight.values.shape
        group, size = weight.format.group_size, block_size(weight)
        # The 8-bit kernel for float inputs expands the whole weight on every call: 30 times slower than float.
        self.packed = size is not None and (weight.format.bits == 4 or layer.activations is ActivationMode.DYNAMIC)
        self._size = size if size and self.packed else group or self._columns
        blocks = in_groups(weight.values, self._size)
        scales = weight.scales.repeat(group // self._size, axis=1) if group else weight.scales
        scales = np.broadcast_to(scales[:, : blocks.shape[1]], blocks.shape[:2])
        self._padded = blocks.shape[1] * self._size
        self._values = splice.constant(pack_unsigned(blocks, weight.format.bits) if self.packed else blocks, "weight")
        self._scales = _widened(splice, splice.constant(_narrowest(scales), "weight_scale"))

    def matmul(self, splice: Splice, source: ir.Value, bias: np.ndarray | None) -> ir.Value:
        if not self.packed:  # the runtime expands it once, at load
            weight = splice.op("Mul", _widened(splice, self._values), self._scale_columns(splice))
            weight = self._trimmed(splice, splice.op("Reshape", weight, integers([self._rows, -1])))
            matmul = self._marked(splice.op("MatMul", source, splice.op("Transpose", weight, perm=[1, 0])))
            return matmul if bias is None else splice.op("Add", matmul, splice.constant(bias, "bias"))
        return self._marked(
            splice.runtime_op(
                "MatMulNBits",
                source,
                self._values,
                self._scales,
                *(() if bias is None else (None, None, splice.constant(bias, "bias"))),
                K=self._columns,
                N=self._rows,
                bits=self._layer.weight.format.bits,
                block_size=self._size,
                # 4 rounds each token's blocks to INT8 at run time; 1 computes in float32.
                accuracy_level=4 if self._layer.activations is ActivationMode.DYNAMIC else 1,
            )
        )

    def lookup(self, splice: Splice, tokens: ir.Value | None) -> ir.Value:
        """The rows for [batch, sequence] tokens."""
        scales, bits = self._scale_columns(splice), self._layer.weight.format.bits
        if self.packed:
            layout = {"bits": bits, "block_size": self._size, "gather_axis": 0, "quantize_axis": 2}
            rows = self._marked(splice.runtime_op("GatherBlockQuantized", self._values, tokens, scales, **layout))
        else:
            levels = self._marked(splice.op("Gather", self._values, tokens))
            rows = splice.op(
                "Mul", splice.op("Cast", levels, to=ir.DataType.FLOAT), splice.op("Gather", scales, tokens)
            )
        return self._trimmed(splice, splice.op("Reshape", rows, integers([0, 0, self._padded])))

    def _scale_columns(self, splice: Splice) -> ir.Value:
        return kept(splice.op("Unsqueeze", self._scales, integers([2])))

    def _trimmed(self, splice: Splice, rows: ir.Value) -> ir.Value:
        if self._padded == self._columns:
            return rows
        return splice.op("Slice", rows, integers([0]), integers([self._columns]), integers([-1]))

    def _marked(self, value: ir.Value) -> ir.Value:
        return _with_scheme(value, self._layer)


def store_integers(model: ir.Model, layers: Mapping[str, CheckpointLayer]) -> list[str]:
    """Replaces the float weight of each linear module that `layers` names, and lists those that the graph has.

    The graph must be labelled, and its weights as exported. Layers may have been joined side by side.
    """
    splicer, stored = Splicer(model), []
    for layer in find_layers(model):
        names = layer.module_names
        if layer.operator is Operator.LINEAR and layer.weight and any(name in layers for name in names):
            if len({layers[name].kind if name in layers else None for name in names}) > 1:
                raise InputError(f"{' and '.join(names)} are joined in the graph, but are quantized differently.")
            _replace(splicer.before(layer.head, layer.name), layer, _stacked([layers[name].read() for name in names]))
            stored += names
    RemoveUnusedNodesPass()(model)
    return stored


def quantized_modules(model: ir.Model) -> dict[Member, KeptModule]:
    """The modules whose integers were copied from a quantized checkpoint."""
    found: dict[Member, KeptModule] = {}
    for node in model.graph:
        if SCHEME_KEY in node.metadata_props:
            scheme, rows, columns = json.loads(node.metadata_props[SCHEME_KEY])
            looks_up = node.op_type.startswith("Gather")
            for width, owners in parts(node) or [JoinedPart(rows, members(node))]:
                operator, shape = (
                    (Operator.EMBEDDING, (rows, columns)) if looks_up else (Operator.LINEAR, (columns, width))
                )
                found |= dict.fromkeys(owners, KeptModule(operator, shape, scheme))
    return found


def _replace(splice: Splice, layer: OnnxLayer, quantized: IntegerLinear) -> None:
    assert layer.weight is not None
    weight, source = quantized.weight, layer.inputs[0]
    if sorted(weight.values.shape) != sorted(layer.weight.shape):
        raise InputError(f"The integers of {layer.name} are {list(weight.values.shape)}, and its weight is not.")
    bias = None if layer.bias is None else layer.bias_values(len(weight.values))
    if quantized.input_scale is None:
        result = Blocks(splice, quantized).matmul(splice, source, bias)
    else:
        scale = splice.constant(quantized.input_scale, "input_scale")
        zero = splice.constant(_ZERO, "input_zero_point")
        levels = splice.op("QuantizeLinear", source, scale, zero)
        if weight.format.group_size is None and weight.format.bits == 8:
            result = _static_matmul(splice, (levels, scale, zero), quantized, bias)
        else:  # no integer kernel has both fixed ranges and groups
            result = Blocks(splice, quantized).matmul(splice, splice.op("DequantizeLinear", levels, scale, zero), bias)
    replace_matmul(splice, layer, result)


def replace_matmul(splice: Splice, layer: OnnxLayer, result: ir.Value) -> None:
    """The node that does the work takes over the record of which layers were joined."""
    worker = result.producer()
    while worker is not None and SCHEME_KEY not in worker.metadata_props:  # past the bias
        worker = worker.predecessors()[0]
    if worker is not None and layer.parts:
        set_parts(worker, layer.parts)
    splice.replace(layer.nodes, result)


def _static_matmul(
    splice: Splice, source: tuple[ir.Value, ir.Value, ir.Value], layer: IntegerLinear, bias: np.ndarray | None
) -> ir.Value:
    """The weights are offset to unsigned bytes: signed ones overflow the kernels of x86 without VNNI."""
    (levels, scale, zero), weight = source, layer.weight
    values = splice.constant(pack_unsigned(weight.values, 8).T, "weight")
    scales = splice.constant(np.broadcast_to(weight.scales[:, 0], len(weight.values)), "weight_scale")
    zeros = splice.constant(np.full(len(weight.values), _ZERO), "weight_zero_point")
    biases = () if bias is None else (splice.constant(bias, "bias"),)
    return _with_scheme(
        splice.runtime_op("MatMulIntegerToFloat", levels, values, scale, scales, zero, zeros, *biases), layer
    )


def _stacked(layers: Sequence[IntegerLinear]) -> IntegerLinear:
    weights = [layer.weight for layer in layers]
    scales = [np.broadcast_to(each.scales, (len(each.values), each.scales.shape[1])) for each in weights]
    joined = replace(weights[0], values=np.vstack([each.values for each in weights]), scales=np.vstack(scales))
    return replace(layers[0], weight=joined)


def block_size(weight: IntegerWeight) -> int | None:
    """The kernels know only blocks, so a scale for a larger group, a row or the tensor is repeated in each."""
    group, columns = weight.format.group_size, weight.values.shape[1]
    if group:
        return next((size for size in _BLOCK_SIZES if group % size == 0), None)
    return next((size for size in (128, 64) if columns % size == 0), 32)


def _narrowest(scales: np.ndarray) -> np.ndarray:
    """In 16 bits where that loses nothing. At 4 bits in groups of 32, it takes a tenth off the file."""
    with np.errstate(over="ignore"):
        narrow = (scales.astype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16))
        return next((each for each in narrow if np.array_equal(each.astype(np.float32), scales)), scales)


def _widened(splice: Splice, constant: ir.Value) -> ir.Value:
    return constant if constant.dtype is ir.DataType.FLOAT else kept(splice.op("Cast", constant, to=ir.DataType.FLOAT))


def kept(value: ir.Value) -> ir.Value:
    """The runtime folds it at load. Folded any sooner, it would make the file larger."""
    return _noted(value, KEPT_KEY, "")


def _with_scheme(value: ir.Value, layer: IntegerLinear) -> ir.Value:
    scheme = f"W{layer.weight.format.bits}-{layer.activations}"
    return _noted(value, SCHEME_KEY, json.dumps([scheme, *layer.weight.values.shape]))


def _noted(value: ir.Value, key: str, text: str) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props[key] = text
    return value
