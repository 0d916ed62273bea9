"""Constant tensors. Large results are computed when the file is written, one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

SIZE_LIMIT = 2**20  # bytes by which one rewrite may grow a model
_EAGER_ELEMENTS = 4096
_MAX_DEPTH = 16
_TILE = 64


class _Derived(ir.LazyTensor):
    depth = 0


def read(tensor: ir.TensorProtocol) -> np.ndarray:
    """A tensor on disk is unmapped again, so that a large model is never all in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = tensor.numpy().copy()
    tensor.release()
    return array


def derive(
    compute: Callable[..., np.ndarray], sources: Sequence[ir.TensorProtocol], shape: Sequence[int]
) -> ir.TensorProtocol:
    """`compute(*sources)`, in the first source's type."""
    dtype = sources[0].dtype

    def evaluate() -> ir.TensorProtocol:
        array = np.asarray(compute(*map(read, sources)), dtype=dtype.numpy()).reshape(shape)
        return ir.Tensor(array, dtype=dtype)

    depth = 1 + max(source.depth if isinstance(source, _Derived) else 0 for source in sources)
    if math.prod(shape) <= _EAGER_ELEMENTS or depth > _MAX_DEPTH:
        return evaluate()
    lazy = _Derived(evaluate, dtype, ir.Shape(shape))
    lazy.depth = depth
    return lazy


def transposed(tensor: ir.TensorProtocol, order: Sequence[int]) -> ir.TensorProtocol:
    sizes = tensor.shape.numpy()
    shape = [sizes[axis] for axis in order]
    return derive(_flip if list(order) == [1, 0] else lambda array: array.transpose(order), [tensor], shape)


def _flip(matrix: np.ndarray) -> np.ndarray:
    """A band of rows at a time, which stays in the cache: several times faster than numpy's own copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _TILE):
        result[:, start : start + _TILE] = matrix[start : start + _TILE].T
    return result


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The numbers of an initializer or a `Constant`. An initializer that is also an input is only a default."""
    node = value.producer()
    if node is None:
        tensor = value.const_value if value.is_initializer() and not value.is_graph_input() else None
    elif node.op_type == "Constant" and node.domain == "" and "sparse_value" not in node.attributes:
        tensor = ir.convenience.get_const_tensor(value)
    else:
        return None
    return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor
