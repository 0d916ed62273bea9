"""Predicts the drops of mixes that have not been evaluated, from those that have.

Each partition's mode adds a drop of its own. The logarithms of these have a Gaussian prior, in which a partition that
is sensitive to one mode is so to others, and a mode that hurts one partition hurts the rest. The posterior is Laplace's
approximation.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.verdicts import MixVerdict

# Of one partition. Only the ratios matter much: they are about those of the formats' squared errors.
_USUAL_DROPS = {
    Mode.PTPC_FP8: 0.001,
    Mode.FP8_BLOCK: 0.001,
    Mode.FP8: 0.0012,
    Mode.INT8: 0.0012,
    Mode.MXFP6_E2M3: 0.0012,
    Mode.INT4: 0.005,
    Mode.NVFP4: 0.013,
    Mode.MXFP4_FP8: 0.01,
    Mode.MXFP4: 0.022,
}
_SPREAD_OF_MODELS, _SPREAD_OF_PARTITIONS, _SPREAD_OF_MODES, _SPREAD_OF_PAIRS = 1.5, 1.0, 0.5, 0.3
_NOT_ADDITIVE = 0.15  # of a drop
_STANDARD_ERRORS = 1.96  # in half of a verdict's interval
_STEPS, _DRAWS = 40, 256
_RUINED = 1e3  # times the budget; it stands for any larger drop


class DropModel:
    def __init__(self, mixes: Sequence[Mix], max_drop: float) -> None:
        pairs = sorted({pair for mix in mixes for pair in mix.modes.items() if pair[1] is not Mode.NATIVE})
        self._holds = np.array([[mix.modes[part] is mode for part, mode in pairs] for mix in mixes], float)
        self._mean = np.log([_USUAL_DROPS[mode] for _, mode in pairs])
        parts, modes = (np.array(each)[:, None] == np.array(each) for each in zip(*pairs, strict=True))
        covariance = _SPREAD_OF_MODELS**2 + _SPREAD_OF_PARTITIONS**2 * parts + _SPREAD_OF_MODES**2 * modes
        self._precision = np.linalg.inv(covariance + _SPREAD_OF_PAIRS**2 * np.eye(len(pairs)))
        self._unit = max(max_drop, 1e-6) / 2

    def chances(self, verdicts: Mapping[int, MixVerdict], max_drop: float, samples: int) -> np.ndarray:
        """Each mix's chance to be a certain pass on so many samples."""
        drops = np.array([min(each.drop, _RUINED * self._unit) for each in verdicts.values()])
        widths = [(each.drop_interval[1] - each.drop) / _STANDARD_ERRORS for each in verdicts.values()]
        errors = np.array([width if math.isfinite(width) else self._unit for width in widths])
        logs, precision = self._posterior(self._holds[list(verdicts)], drops, errors)
        random = np.random.default_rng(0)
        draws = random.multivariate_normal(logs, np.linalg.inv(precision), _DRAWS)
        # The verdict nearest to the budget says how wide an interval there will be.
        nearest = int(np.abs(drops - max_drop).argmin())
        error = errors[nearest] * math.sqrt(list(verdicts.values())[nearest].samples / samples)
        error = min(error, max_drop)
        draws += random.normal(0, _NOT_ADDITIVE, (_DRAWS, 1))
        upper = np.exp(draws) @ self._holds.T + error * random.normal(_STANDARD_ERRORS, 1, (_DRAWS, 1))
        return (upper <= max_drop).mean(axis=0)

    def _posterior(self, holds: np.ndarray, drops: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By Gauss-Newton. Drops are compared by their arcsinh, which is a logarithm far above the budget."""
        weights = 1 / (errors**2 / (self._unit**2 + drops**2) + _NOT_ADDITIVE**2)
        logs = self._mean
        for _ in range(_STEPS):
            predicted = holds @ np.exp(logs)
            slopes = holds * np.exp(logs) / np.hypot(self._unit, predicted)[:, None]
            misses = np.arcsinh(drops / self._unit) - np.arcsinh(predicted / self._unit)
            precision = self._precision + slopes.T * weights @ slopes
            step = np.linalg.solve(precision, slopes.T @ (weights * misses) - self._precision @ (logs - self._mean))
            logs = logs + step / max(2, np.abs(step).max())
        return logs, precision
