"""Storing a layer's weight and bias at a precision. Nothing larger than one result is ever in memory."""

from collections.abc import Callable, Mapping, Set

import numpy as np
import onnx_ir as ir

from np_cli.errors import InputError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integer_arrays import quantize_weight
from np_cli.formats.integers import INT8, BoundedPairs
from np_cli.models.onnx.splice import Splice, Splicer
from np_cli.progress import Progress
from np_cli.quantize.graph.ffn.layers import Linear, Operand
from np_cli.quantize.graph.ffn.pairs import BFLOAT16, rounded
from np_cli.quantize.graph.ffn.parameters import Parameter
from np_cli.quantize.graph.ffn.settings import FfnPrecision

_LARGEST_PAIR = 128  # see BoundedPairs


def convert_weights(
    splicer: Splicer, precisions: Mapping[Linear, FfnPrecision], saturating: Set[Linear], progress: Progress
) -> int:
    """Returns how many layers changed. `saturating` are those that a kernel with 16-bit sums will run."""
    writer, converted = _Writer(splicer), 0
    for done, (layer, precision) in enumerate(precisions.items()):
        progress("Converting weights", done, len(precisions))
        converted += writer.convert(layer, precision, bounded_pairs=layer in saturating)
    return converted


class _Writer:
    """Writes new constants, so other readers of the old ones are untouched. Layers that shared one still do."""

    def __init__(self, splicer: Splicer) -> None:
        self._splicer = splicer
        self._integers: dict[object, tuple[ir.Value, ...]] = {}
        self._floats: dict[object, ir.Value] = {}

    def convert(self, layer: Linear, precision: FfnPrecision, *, bounded_pairs: bool) -> bool:
        """Returns whether anything changed."""
        changed = False
        for role, operand in (("weight", layer.weight), ("bias", layer.bias)):
            bounded = bounded_pairs and operand is layer.weight
            if operand is None or _is_stored_as(operand, precision, bounded):
                continue
            splice, dtype = self._splicer.before(operand.edge.node, f"{layer.name}.{role}"), operand.parameter.dtype
            if precision is FfnPrecision.INT8:
                value = splice.op("DequantizeLinear", *self._as_integers(splice, operand, bounded))
            else:
                value = self._as_floats(splice, operand.parameter)
                value = rounded(splice, value, BFLOAT16) if precision is FfnPrecision.BF16 else value
            if dtype is not ir.DataType.FLOAT:
                value = splice.op("Cast", value, to=dtype)
            operand.edge.node.replace_input_with(operand.edge.idx, value)
            changed = True
        return changed

    def _as_integers(self, splice: Splice, operand: Operand, bounded: bool) -> tuple[ir.Value, ...]:
        old, axis = operand.parameter, operand.output_axis
        if (key := (_identity(old), bounded and (axis,))) in self._integers:
            return self._integers[key]
        format = Format(BoundedPairs() if bounded else INT8, Granularity.TENSOR)
        with np.errstate(invalid="ignore"):
            scales = [quantize_weight(_rows(piece, axis), format).scales.item() for _, piece in old.pieces(axis)]
        if not np.isfinite(scale := np.float32(np.max(scales))):
            problem = f"'{old.source.name}' holds NaN or infinity, which INT8 cannot."
            raise InputError(problem, "Export the model again, or leave that layer out with the layer filter.")

        def integers() -> np.ndarray:
            values = np.empty(old.shape, np.int8)
            for place, piece in old.pieces(axis):
                rows = quantize_weight(_rows(piece, axis), format, smallest_scales=np.array([scale])).values
                values[place] = (rows.T if axis else rows).reshape(piece.shape)
            return values

        stored = _deferred(splice, integers, old, ir.DataType.INT8, "quantized")
        self._integers[key] = stored, splice.constant(scale, "scale"), splice.constant(np.int8(0), "zero_point")
        return self._integers[key]

    def _as_floats(self, splice: Splice, old: Parameter) -> ir.Value:
        if old.tensor.dtype is ir.DataType.FLOAT:  # the numbers from before any rounding are still there
            in_order = old.axes == tuple(sorted(old.axes))
            return old.source if in_order else splice.op("Transpose", old.source, perm=list(old.axes))
        if (key := _identity(old)) not in self._floats:
            self._floats[key] = _deferred(splice, old.read, old, ir.DataType.FLOAT, "float")
        return self._floats[key]


def growth(layer: Linear, precision: FfnPrecision) -> int:
    """At most how many bytes the conversion adds to the file."""
    old = layer.weight.parameter.tensor
    return 0 if precision is FfnPrecision.INT8 else max(0, 4 * old.size - old.nbytes)


def _is_stored_as(operand: Operand, precision: FfnPrecision, bounded: bool) -> bool:
    old = operand.parameter
    if precision is not FfnPrecision.INT8:
        return old.precision == precision or (precision is FfnPrecision.FP32 and not old.is_narrowed)
    steps, dequantization = [step for step in old.path if step != "Cast"], old.dequantization
    if dequantization is None or steps != ["DequantizeLinear"] or old.tensor.dtype is not ir.DataType.INT8:
        return False
    scale = dequantization.scale.numpy()
    if scale.size != 1 or (dequantization.zero_point is not None and dequantization.zero_point.numpy().any()):
        return False
    pieces = (_rows(piece, operand.output_axis) for _, piece in old.pieces(operand.output_axis))
    pairs = (np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(initial=0) for rows in pieces)
    return not bounded or all(largest < (_LARGEST_PAIR + 0.5) * abs(scale.item()) for largest in pairs)


def _rows(piece: np.ndarray, output_axis: int) -> np.ndarray:
    return np.atleast_2d(piece.T if output_axis else piece)


def _identity(old: Parameter) -> object:
    scaling = old.dequantization
    return old.source, old.axes, scaling and (id(scaling.scale), id(scaling.zero_point))


def _deferred(
    splice: Splice, make: Callable[[], np.ndarray], old: Parameter, dtype: ir.DataType, role: str
) -> ir.Value:
    """A constant that is computed only while it is being written."""
    value = splice.constant(np.zeros((), dtype.numpy()), role)
    value.shape = ir.Shape(old.shape)
    value.const_value = ir.LazyTensor(lambda: ir.tensor(make()), dtype, value.shape.copy(), name=value.name)
    return value
