"""The optimal brain surgeon (Hassibi and Stork) on whole units, as in ZipLM and OSSCAR."""

import numpy as np

from np_cli.prune.blocks import Block
from np_cli.prune.statistics import Statistics

RIDGE = 0.2  # of a typical input's variance. It holds the fit near the trained weights, since the samples are few.
_SMALL = 128


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """The inverse of its Cholesky factor. NumPy's solvers work in float64, and take several times as long."""
    if len(matrix) <= _SMALL:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half, root = len(matrix) // 2, np.zeros_like(matrix)
    root[:half, :half] = first = inverse_root(matrix[:half, :half])
    across = matrix[half:, :half] @ first.T
    root[half:, half:] = second = inverse_root(matrix[half:, half:] - across @ across.T)
    root[half:, :half] = -second @ (across @ first)
    return root


class Surgeon:
    """Orders one block's units, and refits its reader to those that stay."""

    def __init__(self, block: Block, statistics: Statistics) -> None:
        self._block, self._statistics = block, statistics
        columns = block.inputs_by_unit.ravel()
        weight = block.reader.rows().T[columns] @ statistics.gradient_root()
        root = inverse_root(self._damped(columns))
        problem, order = _Problem(root.T @ root, weight, np.arange(block.count)), list[int]()
        self.errors = {block.count: 0.0}  # for each count of units that can be kept
        while left := len(problem.units):
            going = problem.cheapest(left % block.step or block.step)
            order += problem.units[going].tolist()
            problem, error = problem.without(going)
            self.errors[len(problem.units)] = self.errors[left] + error
        self._order = np.array(order)

    def kept(self, count: int) -> np.ndarray:
        return np.sort(self._order[len(self._order) - count :])

    def refit(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The reader's rows and bias, by least squares, once only that many units are left."""
        weight, mean = self._block.reader.rows().T, self._statistics.mean
        kept = self._inputs(count)
        gone = np.setdiff1d(np.arange(len(weight)), kept)
        lost = self._statistics.covariance(kept, gone) @ weight[gone]
        root = inverse_root(self._damped(kept))
        fitted = weight[kept] + root.T @ (root @ lost)
        bias = self._block.reader.bias_values(weight.shape[1]) + mean @ weight - mean[kept] @ fitted
        return fitted.T, bias.astype(np.float32)

    def change(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """What that does to the reader's result: a weight for all its inputs, and a bias."""
        (rows, bias), weight = self.refit(count), -self._block.reader.rows().T
        weight[self._inputs(count)] += rows.T
        return weight, bias - self._block.reader.bias_values(len(bias))

    def _inputs(self, count: int) -> np.ndarray:
        return np.sort(self._block.inputs_by_unit[self.kept(count)].ravel())

    def _damped(self, inputs: np.ndarray) -> np.ndarray:
        covariance, variances = self._statistics.covariance(inputs, inputs), self._statistics.variances
        typical = np.minimum(variances, np.quantile(variances, 0.99)).mean()  # a few are vastly larger
        covariance[np.diag_indices(len(inputs))] += RIDGE * typical + 1e-3 * variances[inputs] + 1e-12
        return covariance


class _Problem:
    """The units that are left, each with consecutive rows of the inverse Gram matrix and of the weight."""

    def __init__(self, inverse: np.ndarray, weight: np.ndarray, units: np.ndarray) -> None:
        self.units, self._inverse, self._weight = units, inverse, weight
        self._rows = np.arange(len(weight)).reshape(len(units), len(weight) // max(len(units), 1))

    def cheapest(self, count: int) -> np.ndarray:
        """One at a time, since of two units that stand in for each other only one is cheap. To save time, only twice
        as many as are wanted take part."""
        likely = np.argsort(self._errors())[: 2 * count]
        rows = self._rows[likely].ravel()
        few, chosen = _Problem(self._inverse[np.ix_(rows, rows)], self._weight[rows], likely), []
        for _ in range(count):
            best = few._errors().argmin(0, keepdims=True)
            chosen.append(few.units[best[0]])
            few, _ = few.without(best)
        return np.array(chosen)

    def without(self, going: np.ndarray) -> tuple["_Problem", float]:
        """What is left once the others have made up for these, and the error that remains."""
        staying = np.setdiff1d(np.arange(len(self.units)), going, assume_unique=True)
        gone, left = self._rows[going].ravel(), self._rows[staying].ravel()
        whitening = inverse_root(self._inverse[np.ix_(gone, gone)])
        across, lost = whitening @ self._inverse[gone][:, left], whitening @ self._weight[gone]
        inverse, weight = self._inverse[left].take(left, axis=1), self._weight[left]
        inverse -= across.T @ across
        weight -= across.T @ lost
        return _Problem(inverse, weight, self.units[staying]), float(np.vdot(lost, lost))

    def _errors(self) -> np.ndarray:
        """Of removing each unit alone."""
        own = self._inverse[self._rows[:, :, None], self._rows[:, None, :]]
        weight = self._weight.reshape(*self._rows.shape, -1)
        return np.asarray(np.einsum("uij,uij->u", np.linalg.inv(own), weight @ weight.swapaxes(1, 2)))
