"""Writing a trace as ONNX nodes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
import torch

from np_cli.models.decoder import MASK, TOKENS
from np_cli.models.onnx.modules import SCOPES_KEY
from np_cli.models.onnx.splice import MICROSOFT, integers
from np_cli.targets.onnxruntime.decoder.session import LOGITS_TO_KEEP
from np_cli.targets.onnxruntime.decoder.tracing.traced import Matrix, Traced, ancestry, unexportable

OPSET = 23  # for RMSNormalization
END = np.iinfo(np.int64).max

Made = TypeVar("Made")


class Writer:
    """`batch` and `length` are the primes that stand for the two axes that vary."""

    def __init__(self, batch: int, length: int) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, MICROSOFT: 1}, name="decoder")
        self.batch, self.length = batch, length
        self.scope = ""
        self.axis_names = {batch: "batch", length: "sequence"}
        self.tokens = ir.val(TOKENS, ir.DataType.INT64, ["batch", "sequence"])
        self.mask = ir.val(MASK, ir.DataType.INT64, ["batch", "total_sequence"])
        self._written: dict[Traced, Any] = {}
        self._made: dict[Hashable, Any] = {}
        self._uses: Counter[str] = Counter()
        self.logits_to_keep = self.constant(integers([0]), LOGITS_TO_KEEP)

    def write(self, result: Traced) -> ir.Value:
        """Only what the result needs, so a model may compute anything at all on the side."""
        for traced in sorted(ancestry(result), key=lambda each: each.order):
            self.scope = traced.scope
            self._written[traced] = value = traced.write(self, traced, *traced.args)
            if isinstance(value, ir.Value) and value.shape is None:
                value.type = ir.TensorType(onnx_type(traced.dtype))
                value.shape = ir.Shape([self.axis_names.get(n) if self.varies(n) else n for n in traced.shape])
        return self._written[result]

    def value(self, operand: Any, dtype: torch.dtype | None = None) -> Any:
        """Any argument of a torch operator, as an operand of that type."""
        if isinstance(operand, Traced):
            value = self._written[operand]
            return value if dtype in (None, operand.dtype) else self.op("Cast", value, to=onnx_type(dtype))
        if isinstance(operand, Matrix):
            return self.once(operand.name, lambda: self._lazy(operand))
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if isinstance(operand, torch.Tensor | float | int):
            tensor = torch.as_tensor(operand, dtype=dtype)
            if any(map(self.varies, tensor.shape)):
                raise unexportable(self.scope, "builds a tensor from the number of tokens, which a cache would change")
            return self.constant(tensor.numpy())
        return operand

    def node(
        self, op_type: str, operands: Sequence[Any], outputs: int = 1, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        inputs, name = [self.value(operand) for operand in operands], self._fresh(f"{self.scope}/{op_type}")
        results = [ir.Value(name=f"{name}_output_{index}") for index in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
        node.metadata_props[SCOPES_KEY] = str([self.scope, op_type])
        self.graph.append(node)
        return results

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, operands, **attributes)[0]

    def constant(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        return self._initializer(ir.tensor(np.asarray(array, order="C")), name or self._fresh(f"{self.scope}.constant"))

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def has_made(self, key: Hashable) -> bool:
        return key in self._made

    def varies(self, size: int) -> bool:
        return size > 0 and (size % self.batch == 0 or size % self.length == 0)

    def fixed_axis(self, traced: Traced, axis: int) -> int:
        """For an operator that works along an axis."""
        if traced.reads_tokens and self.varies(traced.shape[axis]):
            raise unexportable(self.scope, "mixes tokens outside attention, so its state is not a KV cache")
        return axis

    def sizes(self, shape: Sequence[int]) -> ir.Value:
        """A traced shape, for any batch and sequence."""
        return self.once(("sizes", *shape), lambda: self.op("Concat", *map(self.size, shape), axis=0))

    def size(self, size: int) -> ir.Value:
        def make() -> ir.Value:
            for axis, prime in enumerate((self.batch, self.length)):
                if size == prime:
                    return self.op("Shape", self.tokens, start=axis, end=axis + 1)
                if size % prime == 0:
                    return self.op("Mul", self.size(prime), self.size(size // prime))
            return self.constant(integers([size]))

        return self.once(("size", size), make)

    def _lazy(self, matrix: Matrix) -> ir.Value:
        def tensor() -> ir.TensorProtocol:
            return ir.tensor(np.ascontiguousarray(matrix.read()))

        return self._initializer(ir.LazyTensor(tensor, ir.DataType.FLOAT, ir.Shape(matrix.shape)), matrix.name)

    def _initializer(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        tensor.name = name
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _fresh(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return ir.tensor(torch.zeros(0, dtype=dtype)).dtype
