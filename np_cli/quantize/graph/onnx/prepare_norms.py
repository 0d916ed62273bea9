"""A written-out layer norm as `LayerNormalization`, whose gain can then take a smoothing at no cost."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, known, operand, operands, require
from np_cli.optimize.rewrite.polynomials import ARITHMETIC, MAX_DEPTH, Polynomial, has_terms, polynomial
from np_cli.optimize.rewrite.sizes import fixed

NORM_OPSET = 17
# Terms, by their powers of x, of its mean and of its deviation.
_SQUARED_DIFFERENCE: dict[tuple[int, ...], float] = {(2, 0): 1, (1, 1): -2, (0, 2): 1}
_SCALED_X, _SCALED_MEAN, _BIAS = (1, 0, -1), (0, 1, -1), (0, 0, 0)


def fuse_layer_norm(g: Editor, sqrt: ir.Node) -> dict[ir.Value, ir.Value]:
    """PyTorch writes `(x - mean) / deviation * gain + bias`, and TensorFlow `x * k + (bias - mean * k)`."""
    variance, epsilon = g.with_constant(g.producer(operand(sqrt), "Add"))
    squares = _averaged(g, variance)
    mean = known(next(_means_before(g, squares, MAX_DEPTH), None), "nothing is centred")
    x = _averaged(g, mean)
    require(g.dtype(x) == ir.DataType.FLOAT and g.fits_into(epsilon, x), "not float32 with a plain epsilon")
    require(has_terms(polynomial(g, squares, (x, mean)), _SQUARED_DIFFERENCE), "not the variance")
    [channels] = known(fixed(g.shape(x)[-1:]), "the channels are dynamic")

    variables = x, mean, sqrt.outputs[0]
    results = (value for value in _values_after(sqrt.outputs[0]) if _is_norm(polynomial(g, value, variables)))
    end = known(next(results, None), "the result is another function")
    while (step := g.read_by(end, ARITHMETIC)) and _is_norm(polynomial(g, step.outputs[0], variables)):
        end = step.outputs[0]
    terms = polynomial(g, end, variables)
    gain, bias = (g.constant_like(np.broadcast_to(terms.get(term, 0), channels), x) for term in (_SCALED_X, _BIAS))
    g.require_opset(NORM_OPSET)
    return {end: g.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=g.scalar(epsilon))}


def _averaged(g: Editor, mean: ir.Value) -> ir.Value:
    """The value that this is the mean of, along its last axis."""
    node = g.producer(mean, "ReduceMean")
    x, axes = operand(node), g.ints(node, "axes", 1) or ()
    require(attribute(node, "keepdims", 1) and [g.axis(axis, x) for axis in axes] == [g.rank(x) - 1], "another axis")
    return x


def _means_before(g: Editor, value: ir.Value, depth: int) -> Iterator[ir.Value]:
    """The mean in `x - mean` or `mean - x`, a few steps of arithmetic before a value."""
    if depth and (node := g.made_by(value, ARITHMETIC)):
        terms = operands(node)
        yield from (each for each in terms if (mean := g.made_by(each, ["ReduceMean"])) and operand(mean) in terms)
        for term in terms:
            yield from _means_before(g, term, depth - 1)


def _values_after(value: ir.Value) -> Iterator[ir.Value]:
    """What a few steps of arithmetic make of a value, the nearest first."""
    reached = [value]
    for _ in range(MAX_DEPTH):
        readers = (node for each in reached for node in each.consumers() if node.graph is value.graph)
        reached = list(dict.fromkeys(node.outputs[0] for node in readers if node.op_type in ARITHMETIC))
        yield from reached


def _is_norm(terms: Polynomial) -> bool:
    return terms.keys() - {_BIAS} == {_SCALED_X, _SCALED_MEAN} and not np.any(terms[_SCALED_X] + terms[_SCALED_MEAN])
