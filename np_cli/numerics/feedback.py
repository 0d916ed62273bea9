"""Rounding with error feedback: each weight's rounding error is made up by the weights not yet rounded.

Neighbouring pixels are nearly equal, so errors that cancel between their weights barely reach the output.
"""

from dataclasses import replace

import numpy as np

from np_cli.numerics.integers import IntegerWeight

DAMPING = 0.01  # of the inputs' mean power; it stops the rounding from fitting the calibration samples' accidents
_BLOCK = 32


class Correlations:
    """The sum of products of every two inputs."""

    def __init__(self) -> None:
        self.count = 0
        self.products: np.ndarray = np.zeros(())

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        with np.errstate(over="ignore", invalid="ignore"):  # `is_usable` reports it
            self.products = self.products + rows.T @ rows

    @property
    def is_usable(self) -> bool:
        seen_enough = self.count > 0 and self.count >= 2 * len(self.products)
        return seen_enough and bool(np.isfinite(self.products).all() and self.products.any())


def round_with_feedback(rows: np.ndarray, nearest: IntegerWeight, products: np.ndarray) -> IntegerWeight:
    """Rounds INT8 `rows` again, on the scales of `nearest`, one input at a time."""
    damped = products + DAMPING * products.diagonal().mean() * np.eye(len(products))
    # Row i says how an error in input i is best spread over the later inputs.
    spread = np.linalg.cholesky(np.linalg.inv(damped)).T
    spread = (spread / spread.diagonal()[:, None]).astype(np.float32)
    levels = np.ascontiguousarray((rows / nearest.scales).T, np.float32)
    for start in range(0, len(levels), _BLOCK):
        end = min(start + _BLOCK, len(levels))
        errors = np.empty_like(levels[start:end])
        for index in range(start, end):
            rounded = np.rint(levels[index]).clip(-127, 127)
            if nearest.format.bounded_pairs and index % 2:
                rounded = rounded.clip(-128 - levels[index - 1], 128 - levels[index - 1])
            errors[index - start], levels[index] = levels[index] - rounded, rounded
            levels[index + 1 : end] -= spread[index, index + 1 : end, None] * errors[index - start]
        levels[end:] -= spread[start:end, end:].T @ errors
    return replace(nearest, values=levels.T.astype(np.int8))
