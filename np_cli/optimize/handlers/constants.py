"""Computing ahead of time what does not depend on the inputs' values."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import tensors
from np_cli.optimize.rewrite.editor import Editor, reshape_target
from np_cli.optimize.rewrite.evaluation import evaluate
from np_cli.optimize.rewrite.nodes import (
    RANDOM,
    RESHAPES,
    attribute,
    bodies,
    is_quantized,
    known,
    operand,
    operands,
    operator,
    require,
)
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import fixed

_CREATORS = ("ConstantOfShape", "EyeLike", "Expand", "BlackmanWindow", "HammingWindow", "HannWindow")
# Their size is known only once they have run, but is bounded by their inputs'.
_SELF_LIMITING = frozenset({"AveragePool", "Compress", "LpPool", "MaxPool", "NonZero", "Slice", "Unique"})


@rule("FoldArangeToConstant", Phase.FOLD, "Range")
def fold_range(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Evaluates a `Range` whose bounds are known."""
    return _fold(g, node)


@rule("FoldConstantPermute", Phase.FOLD, "Transpose")
def fold_transpose(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Transposes a constant ahead of time, unless a large one would then be stored twice."""
    return _fold(g, node)


@rule("FoldTensorCreationOps", Phase.FOLD, *_CREATORS)
def fold_creation(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Evaluates a `ConstantOfShape`, `EyeLike`, window function or `Expand` of one number whose shape is known."""
    if node.op_type == "Expand":
        g.scalar(operand(node))
    return _fold(g, node)


@rule("FoldConstantBoolMask", Phase.FOLD, "Where")
def fold_mask(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Resolves a `Where` whose mask is constant, always true or always false, such as a needless NaN guard."""
    mask, if_true, if_false = operands(node)
    if all(map(g.is_constant, node.inputs)):
        return _fold(g, node)
    always = g.bounds(mask).is_always(1)
    require(always or g.bounds(mask).is_always(0) or _is_idle_nan_guard(g, mask), "the mask varies")
    chosen, other = (if_true, if_false) if always else (if_false, if_true)
    if g.fits_into(mask, chosen) and g.fits_into(other, chosen):
        return [chosen]
    return [g.op("Expand", chosen, g.fixed_shape(node.outputs[0]))]


def _is_idle_nan_guard(g: Editor, mask: ir.Value) -> bool:
    """Exporters zero the rows of attention that a mask of -inf hides completely. Without such a mask there are none."""
    scores = operand(g.producer(operand(g.producer(mask, "IsNaN")), "Softmax"))
    if add := g.made_by(scores, ["Add"]):
        bias, scores = sorted(operands(add), key=lambda value: not all(map(math.isfinite, g.bounds(value))))
        lowest, highest = g.bounds(bias)
        # In float16, a mask near the lowest number plus an ordinary score overflows to -inf.
        limit = 2**15 if g.dtype(bias) == ir.DataType.FLOAT16 else math.inf
        require(-limit < lowest and highest < limit, "the mask may hide a whole row")
    if scaling := g.made_by(scores, ("Mul", "Div")):
        scores, factor = g.with_constant(scaling)
        require(scores is operand(scaling) or scaling.op_type == "Mul", "it divides by the scores")
        require(0 < abs(g.scalar(factor)) < math.inf, "not a scale")
    return g.made_by(scores, ["MatMul"]) is not None


@rule("FuseConstantPath", Phase.FOLD, enters_quantized=True)
def fold_constant_path(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Evaluates whatever depends only on constants and known shapes, and inlines a decided `If`'s live branch."""
    op_type, output = known(operator(node), "not a standard operator"), node.outputs[0]
    if op_type == "Constant":
        require(not output.is_graph_output(), "an output needs its own node")
        return [g.constant(g.tensor(output), output.name)]
    if (numbers := g.inference.numbers(output)) is not None:
        return [g.constant(numbers, output.name)]
    require(not is_quantized(node), "it belongs to a quantized unit")
    require(not _restores_weight(g, node), "the weight is stored as integers on purpose")
    if op_type == "If":
        return _live_branch(g, node)
    if op_type == "Reshape" and not g.is_constant(operand(node, 1)):
        target = reshape_target(g.facts(operand(node)).shape or (), g.shape(output))
        return [g.copy(node, operand(node), known(target, "the shape is dynamic"), allowzero=None)]
    if op_type == "Expand" and not g.is_constant(operand(node, 1)):
        before, after = g.shape(operand(node)), g.shape(output)
        padded = (1,) * (len(after) - len(before)) + before
        growth = fixed(1 if old == new else new for old, new in zip(padded, after, strict=True))
        return [g.copy(node, operand(node), known(growth, "the shape is dynamic"))]
    return _fold(g, node)


def _restores_weight(g: Editor, node: ir.Node) -> bool:
    """Whether a node is the `Cast` of a quantized weight that computes in float."""
    if node.op_type != "Cast" or not g.is_constant(weight := operand(node)):
        return False
    is_narrow = g.dtype(weight).is_integer() and g.dtype(weight).bitwidth <= 8
    return is_narrow and g.rank(weight) >= 2 and g.dtype(node.outputs[0]).is_floating_point()


def _live_branch(g: Editor, node: ir.Node) -> list[ir.Value]:
    condition = operand(node)
    low, high = g.bounds(condition)
    taken = low if low == high else g.scalar(condition)
    return g.hoist(attribute(node, "then_branch" if taken else "else_branch"))


def _fold(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    # These two read only a type or a shape from their last input.
    sources = operands(node)[:-1] if node.op_type in ("CastLike", "EyeLike") else operands(node)
    for value in sources:
        require(g.is_constant(value) or g.inference.numbers(value) is not None, "an input varies")
    require(node.op_type not in RANDOM and not any(bodies(node)), "it is random, or has a body")
    if node.op_type == "Identity":
        return sources
    if node.op_type == "Range" and any(map(g.rank, sources)):  # the runtime takes vectors of one, unless constant
        return [g.copy(node, *(g.constant_like(g.scalar(value), value) for value in sources))]

    allowance = tensors.SIZE_LIMIT + sum(g.tensor(v).nbytes for v in sources if g.is_constant(v) and g.is_private(v))
    require(all(g.dtype(value) != ir.DataType.STRING for value in node.outputs), "strings are not folded")
    if node.op_type not in _SELF_LIMITING:
        size = sum(math.prod(g.fixed_shape(value)) * g.dtype(value).bitwidth / 8 for value in node.outputs)
        require(size <= allowance, "the model would grow too much")
    if node.op_type in (*RESHAPES, "Transpose") and g.is_constant(weight := operand(node)):
        return [g.constant(_rearranged(g, node, g.tensor(weight)), weight.name)]

    arrays = [g.array(value) if value in sources else _stand_in(g, node, value) for value in node.inputs]
    if node.op_type in ("Div", "Mod") and (divisor := arrays[1]) is not None and divisor.dtype.kind in "iu":
        require(divisor.all(), "it divides by zero")
    results = evaluate(node, arrays, g.opset)
    for value, result in zip(node.outputs, results, strict=True):
        require(isinstance(result, np.ndarray) and result.dtype == g.dtype(value).numpy(), "not an ordinary tensor")
    require(sum(result.nbytes for result in results) <= allowance, "the model would grow too much")
    return [g.constant(result, value.name) for value, result in zip(node.outputs, results, strict=True)]


def _rearranged(g: Editor, node: ir.Node, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if node.op_type == "Transpose":
        return tensors.transposed(tensor, g.permutation(node))
    return tensors.derive(np.asarray, [tensor], g.fixed_shape(node.outputs[0]))


def _stand_in(g: Editor, node: ir.Node, value: ir.Value | None) -> np.ndarray | None:
    if value is None:
        return None
    return np.zeros(g.fixed_shape(value) if node.op_type == "EyeLike" else (), g.dtype(value).numpy())
