"""Reading one node, and the exception with which a rule declines to apply."""

from collections.abc import Iterator
from typing import Any, TypeVar

import onnx_ir as ir

T = TypeVar("T")

FLOATS = frozenset({ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE})
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
KEPT_KEY = "np.kept"  # on a node that expands a compact constant, which must stay compact in the file
RANDOM = frozenset({
    "Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})  # fmt: skip
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


class Refused(Exception):
    """A rule does not apply here. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def known(fact: T | None, reason: str) -> T:
    if fact is None:
        raise Refused(reason)
    return fact


def operator(node: ir.Node | None) -> str | None:
    """The name of a standard operator; None for any other."""
    return node.op_type if node is not None and node.domain == "" else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    return known(optional(node, index), "an input is missing")


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.value
        elif found.type == ir.AttributeType.GRAPHS:
            yield from found.value


def attribute_key(node: ir.Node) -> tuple[tuple[str, object], ...]:
    """Equal for two nodes only if their attributes are."""
    return tuple((name, _comparable(found)) for name, found in sorted(node.attributes.items()))


def _comparable(found: ir.Attr) -> object:
    if found.type in (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING):
        return found.value
    return ir.serde.serialize_attribute(found).SerializeToString()


def is_quantized(node: ir.Node) -> bool:
    """Whether a node belongs to a Q/DQ unit, which runtimes recognise by its exact form, or expands a packed weight."""
    if node.op_type in QUANTIZERS or KEPT_KEY in node.metadata_props:
        return True
    return any(source.op_type == "DequantizeLinear" for source in node.predecessors())
