"""How many top classes a faster model may change, even where the samples are too few for any to have changed."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from np_cli.data.samples import Batch, Tensors
from np_cli.models.fidelity import class_rows, counted_parts

_FEWEST_NEAR = 3  # margins from which their density near zero is estimated
_MOST_DECISIONS = 1024  # that are kept of a sample, since a segmenter makes one for each pixel


class Flips:
    """A decision flips when the noise on its margin, the lead of its top class, is larger than that margin."""

    def __init__(self) -> None:
        # By output: each decision's margin in the source, and the same class's margin in the target.
        self._margins: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._lone_scores: defaultdict[str, list[np.ndarray]] = defaultdict(list)  # whose threshold is not yet known
        self._random = np.random.default_rng(0)

    def update(self, expected: Tensors, actual: Tensors, batch: Batch) -> None:
        for name, output in expected.items():
            is_scores = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim
            if is_scores and name not in batch.unscored and np.shape(actual.get(name, ())) == output.shape:
                pairs = zip(counted_parts(name, output, batch), counted_parts(name, actual[name], batch), strict=True)
                for source, target in (pair for pair in pairs if pair[0].size):
                    self._add(name, class_rows(source), class_rows(target), _MOST_DECISIONS * batch.size)

    def share(self, standard_errors: float = 0) -> float:
        """An estimate of the share of decisions that flip, for the worst output, with so much to spare."""
        outputs = [*map(np.hstack, self._margins.values()), *map(_lone_margins, self._lone_scores.values())]
        return max((_share(margins, standard_errors) for margins in outputs), default=0.0)

    def _add(self, name: str, source: np.ndarray, target: np.ndarray, most: int) -> None:
        kept = self._random.choice(len(source), most, replace=False) if len(source) > most else slice(None)
        source, target = (np.nan_to_num(each[kept].astype(np.float32)) for each in (source, target))
        if source.shape[1] == 1:
            self._lone_scores[name].append(np.stack([source[:, 0], target[:, 0]]))
        else:
            top = source.argmax(axis=1)[:, None]
            self._margins[name].append(np.stack([_margins(source, top), _margins(target, top)]))


def _lone_margins(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A lone score decides between two classes. It is a probability if the source's never leaves 0 to 1."""
    scores = np.hstack(parts).astype(np.float64)
    scores -= 0.5 if scores[0].min() >= 0 and scores[0].max() <= 1 else 0
    return scores * np.where(scores[0] > 0, 1, -1)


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
    return min(1.0, counted, max(estimated, flipped / count))
