"""How many top classes a mix may change, even where the samples are too few for any to have changed."""

import math
from collections import defaultdict

import numpy as np

from np_cli.data.samples import Batch, Tensors

_FEWEST_NEAR = 3  # margins from which their density near zero is estimated


class Flips:
    """A decision flips when the noise on its margin, the lead of its top class, is larger than that margin."""

    def __init__(self) -> None:
        # By output: each decision's margin in the source, and the same class's margin in the mix.
        self._margins: defaultdict[str, list[np.ndarray]] = defaultdict(list)

    def update(self, expected: Tensors, actual: Tensors, batch: Batch) -> None:
        for name, output in expected.items():
            is_scores = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim and output.size
            if is_scores and name not in batch.unscored and np.shape(actual.get(name, ())) == output.shape:
                source, mix = _decisions(output, batch), _decisions(actual[name], batch)
                top = source.argmax(axis=1)[:, None]
                self._margins[name].append(np.stack([_margins(source, top), _margins(mix, top)]))

    def upper_bound(self) -> float:
        """The share of decisions that flip, for the worst output, with about two standard errors to spare."""
        return max((_bound(*np.hstack(margins)) for margins in self._margins.values()), default=0.0)


def _decisions(scores: np.ndarray, batch: Batch) -> np.ndarray:
    """The scores as [decisions, classes], without padding. A lone score decides between two classes."""
    if scores.ndim == 3 and batch.token_mask is not None and scores.shape[:2] == batch.token_mask.shape:
        scores = scores[batch.token_mask.astype(bool)]
    scores = np.moveaxis(scores, 1, -1) if scores.ndim > 3 else scores
    rows = np.nan_to_num(scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1).astype(np.float32))
    if rows.shape[1] > 1:
        return rows
    is_probability = rows.min() >= 0 and rows.max() <= 1
    return np.hstack([np.full_like(rows, 0.5 if is_probability else 0), rows])


def _margins(scores: np.ndarray, top: np.ndarray) -> np.ndarray:
    others = scores.copy()
    np.put_along_axis(others, top, -np.inf, axis=1)
    return np.take_along_axis(scores, top, axis=1)[:, 0].astype(np.float64) - others.max(axis=1)


def _bound(before: np.ndarray, after: np.ndarray) -> float:
    """The tighter of two bounds on the share of flips: one from their count, and one from the margins' noise."""
    count, flipped = len(before), int((after < 0).sum())
    counted = (flipped + 2 * math.sqrt(flipped) + 3) / count
    # Half of the noise lowers a margin, and it flips as many decisions as have a margin below it.
    near = min(max(count // 8, _FEWEST_NEAR), count)
    density = (near + 2 * math.sqrt(near)) / count / max(np.sort(before)[near - 1], 1e-30)
    estimated = density * float(np.abs(before - after).mean()) / 2
    return min(counted, max(estimated, flipped / count))
