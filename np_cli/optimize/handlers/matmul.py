"""Einsums and batched matmuls, written as plain `MatMul`s."""

import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import END, product


@rule("ReplaceEinsumWithMatmul", Phase.NORMALIZE, "Einsum")
def replace_einsum(g: Editor, node: ir.Node) -> ir.Value:
    """Turns an `Einsum` that contracts two operands into transposes and a `MatMul`."""
    require(len(node.inputs) == 2, "not two operands")
    a, b = operands(node)
    require(g.dtype(a) in FLOATS, "not floats")
    left, right, result = einsum_labels(attribute(node, "equation"), g.rank(a), g.rank(b))
    require(all(len(set(term)) == len(term) for term in (left, right, result)), "it takes a diagonal")
    require(set(left) ^ set(right) <= set(result), "it sums within one operand")
    summed = [label for label in left if label not in result]
    require(summed, "nothing is contracted")
    for label in summed:
        require(g.shape(a)[left.index(label)] == g.shape(b)[right.index(label)], "a contracted axis may broadcast")

    # An operand's last free axis is the matrix's rows or columns. Its others broadcast, like batch axes.
    rows, columns = ([label for label in x if label not in y] for x, y in ((left, right), (right, left)))
    shared = [label for label in left if label in right and label in result]
    batch = [*rows[:-1], *shared, *columns[:-1]]
    a = _as_matrices(g, a, left, batch, rows[-1:], summed, summed_last=True)
    b = _as_matrices(g, b, right, batch, columns[-1:], summed, summed_last=False)
    unit_axes = [len(batch) + offset for offset, free in enumerate((rows, columns)) if not free]
    order = batch + rows[-1:] + columns[-1:]
    return g.transpose(g.squeeze(g.op("MatMul", a, b), unit_axes), [order.index(label) for label in result])


def einsum_labels(equation: str, *ranks: int) -> tuple[str, str, str]:
    """The three terms, with digits for the axes that `...` stands for."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    require(min(hidden) >= 0 and max(hidden) <= 10, "the equation does not fit the operands")
    digits = "0123456789"[: max(hidden)]
    left, right = (term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, hidden, strict=True))
    if not arrow:
        result = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    return left, right, result.replace("...", digits)


def _as_matrices(
    g: Editor, x: ir.Value, labels: str, batch: list[str], free: list[str], summed: list[str], summed_last: bool
) -> ir.Value:
    own = [label for label in batch if label in labels]
    core = free + summed if summed_last else summed + free
    x = g.transpose(x, [labels.index(label) for label in own + core])
    if len(summed) > 1:
        shape, start = g.shape(x), len(own) + (len(free) if summed_last else 0)
        x = g.reshape(x, (*shape[:start], product(shape[start : start + len(summed)]), *shape[start + len(summed) :]))
    spanned = batch[batch.index(own[0]) :] if own else []
    missing = [axis for axis, label in enumerate(spanned) if label not in own]
    return g.unsqueeze(x, missing if free else [*missing, len(spanned) + (0 if summed_last else 1)])


@rule("ReplaceMatmulWithBmm", Phase.NORMALIZE, "MatMul")
def replace_matmul_with_bmm(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a matmul of two activations into a rank 3 batched one."""
    a, b = operands(node)
    require(not any(_is_stored(g, value) for value in (a, b)), "it is a linear layer")
    require(g.rank(a) == g.rank(b) and g.rank(a) not in (1, 3), "the ranks do not suit")
    require(g.shape(a)[:-2] == g.shape(b)[:-2], "a batch axis may broadcast")
    if g.rank(a) == 2:
        return g.squeeze(g.copy(node, g.unsqueeze(a, [0]), g.unsqueeze(b, [0])), [0])

    require(0 not in g.shape(a) + g.shape(b), "an operand is empty")
    exact = {"allowzero": 1} if g.opset >= 14 else {}

    def sizes(x: ir.Value, start: int, end: int) -> ir.Value:
        return g.op("Slice", g.op("Shape", x), [start], [end])

    def reshape(x: ir.Value, *pieces: ir.Value) -> ir.Value:
        return g.op("Reshape", x, g.op("Concat", *pieces, axis=0), **exact)

    count = g.op("ReduceProd", sizes(a, 0, -2))
    batched = g.copy(node, reshape(a, count, sizes(a, -2, END)), reshape(b, count, sizes(b, -2, END)))
    return reshape(batched, sizes(a, 0, -1), sizes(b, -1, END))


def _is_stored(g: Editor, value: ir.Value) -> bool:
    """Whether a value is a weight, perhaps transposed."""
    transpose = g.made_by(value, ["Transpose"])
    return g.is_constant(transpose.inputs[0] if transpose else value)
