"""What is kept of a layer's activations and gradients: sums, whose size does not depend on the number of samples.

The error of a change D in a layer's weight is taken to be tr(D' H D G), as in K-FAC. H is the covariance of its inputs,
and G the Gram matrix of the gradients at its outputs. So an error that the rest of the model ignores costs nothing.
"""

from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np

ISOTROPIC = 0.3  # added to G, as a share of it, for the directions that the samples did not show
_BUFFERED_ROWS = 1024


class Gram:
    """A sum of outer products. It lies in a file, so that memory need not hold those of all layers."""

    def __init__(self, width: int) -> None:
        with TemporaryFile() as file:
            self._sum = np.memmap(file, np.float32, shape=(width, width))
        self._waiting: list[np.ndarray] = []

    def update(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _BUFFERED_ROWS:
            self.total()

    def total(self) -> np.ndarray:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            self._sum += rows.T @ rows
        return np.asarray(self._sum)


class Statistics:
    """Of one tensor, in which each position counts by the size of its gradient."""

    def __init__(self, width: int, outputs: int) -> None:
        self._values, self._gradients = Gram(width), Gram(outputs)
        self._origin = np.zeros(width, np.float32)  # values are taken about the first ones' mean, to keep precision
        self._sum, self._mass = np.zeros(width), 0.0
        self.rows = 0

    def update(self, values: np.ndarray, gradients: np.ndarray) -> None:
        """A row of each for every position. Padding, and tokens that nothing reads, have no gradient."""
        weights = np.linalg.norm(gradients, axis=1)
        if not (counts := weights > 0).any():
            return
        values, weights = values[counts], weights[counts]
        self.rows += len(values)
        if not self._mass:
            self._origin = values.mean(axis=0)
        values -= self._origin
        self._sum, self._mass = self._sum + weights @ values, self._mass + float(weights.sum())
        self._values.update(values * np.sqrt(weights)[:, None])
        self._gradients.update(gradients[counts])

    @property
    def is_usable(self) -> bool:
        return self._mass > 0 and bool(np.isfinite(self.variances).all() and np.isfinite(self._gradients.total()).all())

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self._mass

    @property
    def variances(self) -> np.ndarray:
        return np.asarray(self._values.total().diagonal() / self._mass - (self._sum / self._mass) ** 2).clip(min=0)

    def covariance(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        offset = (self._sum / self._mass).astype(np.float32)
        part = self._values.total()[rows].take(columns, axis=1) / np.float32(self._mass)
        return np.asarray(part - np.outer(offset[rows], offset[columns]))

    def gradient_root(self) -> np.ndarray:
        """L, where G = L L'."""
        gram = self._gradients.total().astype(np.float64)
        gram[np.diag_indices(len(gram))] += ISOTROPIC * np.trace(gram) / len(gram) + 1e-30
        return np.linalg.cholesky(gram).astype(np.float32)


@dataclass
class TrialChange:
    """A change to a layer, and the sum of the errors that it causes to first order: one for each sample."""

    estimate: float  # for one sample
    weight: np.ndarray  # [values, gradients]
    bias: np.ndarray
    error: float = 0.0

    def update(self, values: np.ndarray, gradients: np.ndarray) -> None:
        self.error += float(np.vdot(values @ self.weight + self.bias, gradients)) ** 2
