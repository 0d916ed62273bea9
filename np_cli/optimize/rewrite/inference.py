"""Type, shape and constant inference, kept up to date while a graph changes.

Everything is worked out from the graph's inputs. The shapes that a file records for inner values are often stale
(someone made the batch axis dynamic afterwards), so they are believed only for operators that ONNX does not define.
"""

import math
from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from np_cli.models.onnx.tensors import read, stored_tensor
from np_cli.optimize.rewrite import symbolic
from np_cli.optimize.rewrite.nodes import Refused, attribute_key, bodies, operator
from np_cli.optimize.rewrite.sizes import UNNAMED, Size, SymbolicSize, Symbols, fixed
from np_cli.optimize.rewrite.symbolic import COUNTING_TYPES, MAX_CONTENTS, Partial, ValueFacts

_Guess = tuple[ir.DataType | None, Partial | None]
_SHAPED_BY_FLOATS = frozenset({"OneHot", "Range", "Resize", "Upsample"})
_PLACEHOLDERS = frozenset({"", "?", "-1", "None", "none", "unk", "unknown", "dynamic"})


class Inference:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 1)
        self.facts: dict[ir.Value, ValueFacts] = {}
        self.tensors: dict[ir.Value, ir.TensorProtocol] = {}
        self.small: dict[ir.Value, np.ndarray] = {}
        self.symbols = Symbols()
        self._answers: dict[Hashable, list[_Guess]] = {}
        self._learn_graph(model.graph, is_body=False)

    def _learn_graph(self, graph: ir.Graph, is_body: bool) -> None:
        for value in graph.inputs:
            dtype, shape = _declared(value)
            # What a loop carries may change size from one turn to the next.
            self._settle(value, dtype, (None,) * len(shape) if is_body and shape else shape)
        for value in graph.initializers.values():
            if not value.is_graph_input():
                self.learn_constant(value)
        for node in graph:
            for body in bodies(node):
                self._learn_graph(body, is_body=True)
            self.infer(node)

    def learn_constant(self, value: ir.Value) -> None:
        tensor = stored_tensor(value)
        if tensor is None:
            self._settle(value, *_declared(value))
            return
        shape, contents = tuple(tensor.shape.numpy()), None
        self.tensors[value] = tensor
        if math.prod(shape) <= MAX_CONTENTS:
            self.small[value] = read(tensor)
            if tensor.dtype in COUNTING_TYPES:
                contents = tuple(map(int, self.small[value].ravel().tolist()))
        self.facts[value] = ValueFacts(tensor.dtype, shape, contents)

    def infer(self, node: ir.Node) -> None:
        """Works out a node's outputs from its inputs. What was known of them before still holds."""
        op_type = operator(node)
        if op_type == "Constant":
            self.learn_constant(node.outputs[0])
            return
        inputs = [None if value is None else self.facts.get(value, ValueFacts()) for value in node.inputs]
        if op_type is None:
            guesses = [_declared(value) for value in node.outputs]
        elif any(bodies(node)):
            guesses = [self._from_bodies(node, index) for index in range(len(node.outputs))]
        else:
            guesses = self._ask_onnx(node, inputs)
        shape = self._follow(symbolic.SHAPES, node, inputs)
        for value, (dtype, guess) in zip(node.outputs, guesses, strict=True):
            self._settle(value, dtype or _declared_dtype(value), guess if shape is None else shape)

        facts = self.facts[node.outputs[0]] if node.outputs else ValueFacts()
        if facts.dtype in COUNTING_TYPES and (contents := self._follow(symbolic.CONTENTS, node, inputs)) is not None:
            limit, sizes = COUNTING_TYPES[facts.dtype], fixed(facts.shape)
            fits = all(-limit <= size < limit for size in contents if isinstance(size, int))
            if fits and sizes is not None and math.prod(sizes) == len(contents) <= MAX_CONTENTS:
                self.facts[node.outputs[0]] = facts._replace(contents=contents)

    def numbers(self, value: ir.Value) -> np.ndarray | None:
        """A small value that is the same for every input, whether it is stored or computed from shapes."""
        if value in self.small:
            return self.small[value]
        dtype, shape, contents = self.facts.get(value, ValueFacts())
        elements = fixed(contents)
        if elements is None or dtype is None:
            return None
        return np.array(elements, dtype.numpy()).reshape(fixed(shape) or ())

    def record(self, model: ir.Model) -> None:
        """Writes what is known into the model. Its inputs and outputs stay as they were declared."""
        for node in model.graph.all_nodes():
            for value in node.outputs:
                dtype, shape, _ = self.facts[value]
                if value.is_graph_output() or dtype is None:
                    continue
                value.type = ir.TensorType(dtype)
                if shape is not None:
                    value.shape = ir.Shape(map(_written, shape))

    def _follow(self, rules: dict[str, symbolic.Rule], node: ir.Node, inputs: symbolic.Inputs) -> Partial | None:
        if node.domain == "" and node.op_type in rules:
            # The other errors come from a node that could never run, as in a branch meant for another rank.
            with suppress(Refused, IndexError, ValueError, ZeroDivisionError):
                return rules[node.op_type](node, inputs, self.symbols)
        return None

    def _settle(self, value: ir.Value, dtype: ir.DataType | None, shape: Partial | None) -> None:
        before = self.facts.get(value, ValueFacts())
        settled = before.shape
        if shape is not None:
            earlier = settled if settled is not None and len(settled) == len(shape) else None
            settled = tuple(
                size if size is not None else earlier[axis] if earlier else self.symbols.named(value, axis)
                for axis, size in enumerate(shape)
            )
        self.facts[value] = ValueFacts(dtype or before.dtype, settled, before.contents)

    def _from_bodies(self, node: ir.Node, index: int) -> _Guess:
        if node.op_type not in ("If", "Loop", "Scan"):
            return None, None
        position = index + (node.op_type == "Loop")  # a loop's body returns its condition first
        results = [self.facts.get(body.outputs[position], ValueFacts()) for body in bodies(node)]
        dtype, a, b = results[0].dtype, results[0].shape, results[-1].shape
        if node.op_type != "If" or a is None or b is None or len(a) != len(b):
            return dtype, None
        return dtype, tuple(x if x == y else None for x, y in zip(a, b, strict=True))

    def _ask_onnx(self, node: ir.Node, inputs: symbolic.Inputs) -> list[_Guess]:
        """ONNX's inference for one node. Networks repeat themselves, so most answers are remembered."""
        data = [None if value is None else self.numbers(value) for value in node.inputs]
        if node.op_type not in _SHAPED_BY_FLOATS:
            data = [array if array is not None and array.dtype.kind == "i" else None for array in data]
        question = (
            node.op_type,
            attribute_key(node),
            len(node.outputs),
            tuple(facts and facts[:2] for facts in inputs),
            tuple(None if array is None else array.tobytes() for array in data),
        )
        if question not in self._answers:
            self._answers[question] = _infer_node(node, inputs, data, self.opset)
        return self._answers[question]


def _infer_node(node: ir.Node, inputs: symbolic.Inputs, data: list[np.ndarray | None], opset: int) -> list[_Guess]:
    unknown: list[_Guess] = [(None, None)] * len(node.outputs)
    if any(facts is not None and facts.dtype is None for facts in inputs):
        return unknown
    names = ["" if facts is None else f"in{index}" for index, facts in enumerate(inputs)]
    proto = onnx.helper.make_node(node.op_type, names, [f"out{index}" for index in range(len(node.outputs))])
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    types, symbols = {}, dict[str, Size]()
    for name, facts in zip(names, inputs, strict=True):
        if facts is not None and facts.dtype is not None:
            symbols.update((str(size), size) for size in facts.shape or () if isinstance(size, SymbolicSize))
            sizes = None if facts.shape is None else [s if isinstance(s, int) else str(s) for s in facts.shape]
            types[name] = onnx.helper.make_tensor_type_proto(facts.dtype, sizes)
    tensors = {name: onnx.numpy_helper.from_array(a) for name, a in zip(names, data, strict=True) if a is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        opsets = [onnx.helper.make_opsetid("", opset)]
        answer = onnx.shape_inference.infer_node_outputs(schema, proto, types, tensors, opset_imports=opsets)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return unknown
    return [_read_type(answer.get(name, onnx.TypeProto()).tensor_type, symbols) for name in proto.output]


def _read_type(tensor: onnx.TypeProto.Tensor, symbols: dict[str, Size]) -> _Guess:
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return dtype, None
    least = 1 if symbols else 0  # some of ONNX's rules, Attention's among them, read a dynamic size as 0
    return dtype, tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= least else symbols.get(axis.dim_param)
        for axis in tensor.shape.dim
    )


def _declared_dtype(value: ir.Value) -> ir.DataType | None:
    return (value.type.dtype or None) if isinstance(value.type, ir.TensorType) else None


def _declared(value: ir.Value) -> _Guess:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return _declared_dtype(value), None
    return _declared_dtype(value), tuple(map(_declared_size, value.shape))


def _declared_size(size: int | ir.SymbolicDim) -> Size | None:
    if isinstance(size, int):
        return size if size >= 0 else None
    name = size.value
    return None if name is None or name in _PLACEHOLDERS or name.startswith(UNNAMED) else SymbolicSize(1, (name,))


def _written(size: Size) -> int | str | None:
    if isinstance(size, int):
        return size
    return None if any(symbol.startswith(UNNAMED) for symbol in size.symbols) else str(size)
