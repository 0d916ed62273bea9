"""How large the values of a graph's integer inputs may be, from the tables that they index."""

from collections.abc import Iterator

import onnx_ir as ir

# For each operator that looks rows up: the position of its table, by the position of the indices.
_TABLES = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}
_KEEPS_SHAPE = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}


def index_limit(value: ir.Value) -> int | None:
    """The rows of the smallest table that an input indexes, or None if it indexes none of a known size."""
    return min(_table_sizes(value), default=None) if value.dtype and value.dtype.is_integer() else None


def _table_sizes(start: ir.Value) -> Iterator[int]:
    waiting, seen = [(start, 0)], {start}
    while waiting:
        value, offset = waiting.pop()
        for node, position in value.uses():
            if (table := _TABLES.get(node.op_type, {}).get(position)) is not None:
                axis = node.attributes.get_int("axis", node.attributes.get_int("gather_axis", 0))
                if size := _axis_size(node.inputs[table], axis):
                    yield max(size - offset, 1)
            elif node.op_type not in ("Shape", "Size"):
                added = _constant(node.inputs[1 - position]) if node.op_type == "Add" else 0
                waiting += [(output, offset + added) for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _axis_size(table: ir.Value | None, axis: int) -> int | None:
    if table is None:
        return None
    tensor = ir.convenience.get_const_tensor(table)
    shape = table.shape if tensor is None else tensor.shape
    if shape is not None:
        return size if isinstance(size := shape[axis], int) else None
    node = table.producer()
    return _axis_size(node.inputs[0], axis) if node and node.op_type in _KEEPS_SHAPE else None


def _constant(value: ir.Value | None) -> int:
    """The largest element of an integer constant, or else 0."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return int(tensor.numpy().max(initial=0)) if tensor is not None and tensor.dtype.is_integer() else 0
