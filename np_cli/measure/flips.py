"""How many top classes a faster model may change, even where the samples are too few for any to have changed."""

import math
from collections import defaultdict

import numpy as np

from np_cli.data.samples import Batch, Tensors

_FEWEST_NEAR = 3  # margins from which their density near zero is estimated
_MOST_DECISIONS = 1024  # that are kept of a sample, since a segmenter makes one for each pixel


class Flips:
    """A decision flips when the noise on its margin, the lead of its top class, is larger than that margin."""

    def __init__(self) -> None:
        # By output: each decision's margin in the source, and the same class's margin in the target.
        self._margins: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._random = np.random.default_rng(0)

    def update(self, expected: Tensors, actual: Tensors, batch: Batch) -> None:
        for name, output in expected.items():
            is_scores = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim and output.size
            if is_scores and name not in batch.unscored and np.shape(actual.get(name, ())) == output.shape:
                source, target = _decisions(output, batch), _decisions(actual[name], batch)
                if len(source) > _MOST_DECISIONS * batch.size:
                    kept = self._random.choice(len(source), _MOST_DECISIONS * batch.size, replace=False)
                    source, target = source[kept], target[kept]
                if len(source):
                    top = source.argmax(axis=1)[:, None]
                    self._margins[name].append(np.stack([_margins(source, top), _margins(target, top)]))

    def share(self, standard_errors: float = 0) -> float:
        """An estimate of the share of decisions that flip, for the worst output, with so much to spare."""
        return max((_share(np.hstack(margins), standard_errors) for margins in self._margins.values()), default=0.0)


def _decisions(scores: np.ndarray, batch: Batch) -> np.ndarray:
    """The scores as [decisions, classes], without padding. A lone score decides between two classes."""
    if scores.ndim == 3 and batch.token_mask is not None and scores.shape[:2] == batch.token_mask.shape:
        scores = scores[batch.token_mask.astype(bool)]
    scores = np.moveaxis(scores, 1, -1) if scores.ndim > 3 else scores
    rows = np.nan_to_num(scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1).astype(np.float32))
    if rows.shape[1] > 1:
        return rows
    is_probability = rows.min(initial=0) >= 0 and rows.max(initial=0) <= 1
    return np.hstack([np.full_like(rows, 0.5 if is_probability else 0), rows])


def _margins(scores: np.ndarray, top: np.ndarray) -> np.ndarray:
    others = scores.copy()
    np.put_along_axis(others, top, -np.inf, axis=1)
    return np.take_along_axis(scores, top, axis=1)[:, 0].astype(np.float64) - others.max(axis=1)


def _share(margins: np.ndarray, standard_errors: float) -> float:
    """From the margins' noise, as far as the count of flips leaves room for doubt."""
    before, after = margins
    count, flipped = len(before), int((after < 0).sum())
    counted = (flipped + 2 * math.sqrt(flipped) + 3) / count
    # Half of the noise lowers a margin, and it flips as many decisions as have a margin below it.
    near = min(max(count // 8, _FEWEST_NEAR), count)
    order, noise = np.argsort(before), np.abs(before - after)
    density = (near + standard_errors * math.sqrt(near)) / count / max(before[order[near - 1]], 1e-30)
    # A very sure classifier's scores move most where it is least sure.
    estimated = density * float(max(noise.mean(), noise[order[: 2 * near]].mean())) / 2
    return min(counted, max(estimated, flipped / count))
