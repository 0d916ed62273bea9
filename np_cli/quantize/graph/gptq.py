"""GPTQ (Frantar et al., 2022) in NumPy: each weight's rounding error is made up by the weights not yet rounded.

Neighbouring pixels are nearly equal, so errors that cancel between their weights barely reach the output.
"""

from dataclasses import replace

import numpy as np

from np_cli.formats.format import Element
from np_cli.formats.integer_arrays import IntegerWeight
from np_cli.formats.integers import BoundedPairs

DAMPING = 0.01  # of the inputs' mean power; it stops the rounding from fitting the calibration samples' accidents
_BLOCK = 32
_ROWS = 4096  # at a time, so that a vocabulary's worth stays in the processor's cache


class Hessian:
    """The Gram matrix of a layer's inputs, which is the Hessian of its squared output error."""

    def __init__(self) -> None:
        self.count = 0
        self.matrix: np.ndarray = np.zeros(())

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        with np.errstate(over="ignore", invalid="ignore"):  # `is_usable` reports it
            self.matrix = self.matrix + rows.T @ rows

    @property
    def is_usable(self) -> bool:
        seen_enough = self.count > 0 and self.count >= 2 * len(self.matrix)
        return seen_enough and bool(np.isfinite(self.matrix).all() and self.matrix.any())


def gptq_round(
    rows: np.ndarray, nearest: IntegerWeight, hessian: np.ndarray, damping: float = DAMPING
) -> IntegerWeight:
    """Rounds `rows` again, on the scales of `nearest`, one input at a time."""
    format = nearest.format
    # The strongest inputs go first, while the most others are left to make up for them.
    order = np.argsort(-hessian.diagonal()) if format.bits == 4 else np.arange(len(hessian))
    damped = hessian[np.ix_(order, order)] + damping * hessian.diagonal().mean() * np.eye(len(hessian))
    # Row i says how an error in input i is best spread over the later inputs.
    spread = np.linalg.cholesky(np.linalg.inv(damped)).T
    spread = (spread / spread.diagonal()[:, None]).astype(np.float32)
    groups = order // (format.group_size or len(order))
    scales = np.broadcast_to(nearest.scales, (len(rows), nearest.scales.shape[1]))
    values = np.empty(rows.shape, np.int8)
    for first in range(0, len(rows), _ROWS):
        some = slice(first, first + _ROWS)
        weights, steps = rows[some].T[order].astype(np.float32), np.ascontiguousarray(scales[some].T)
        values[some, order] = _levels_in_turn(weights, steps, groups, spread, format.element).T
    return replace(nearest, values=values)


def _levels_in_turn(
    weights: np.ndarray, steps: np.ndarray, groups: np.ndarray, spread: np.ndarray, element: Element
) -> np.ndarray:
    """Rounds a weight of [inputs, outputs] to its levels in place, one input at a time."""
    for start in range(0, len(weights), _BLOCK):
        end = min(start + _BLOCK, len(weights))
        errors = np.empty_like(weights[start:end])
        for index in range(start, end):
            step = steps[groups[index]]
            rounded = np.rint(weights[index] / step).clip(element.lowest, element.highest)
            if isinstance(element, BoundedPairs) and index % (element.run or len(weights)) % 2:
                rounded = rounded.clip(-128 - weights[index - 1], 128 - weights[index - 1])
            errors[index - start], weights[index] = weights[index] - rounded * step, rounded
            weights[index + 1 : end] -= spread[index, index + 1 : end, None] * errors[index - start]
        weights[end:] -= spread[start:end, end:].T @ errors
    return weights
