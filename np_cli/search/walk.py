"""The order in which a search tries the candidates, of which number 0 is the fastest."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from np_cli.search.drop_model import DropModel
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.verdicts import MixVerdict

_FAILS_THAT_BRACKET = 2
_LEAST_GAIN = 0.002  # that is worth an evaluation, as a share of the fastest candidate's gain
_LAST_CHANCES = 0.2  # if none has passed, this share of the evaluations goes to the likeliest passes
_HOPELESS = 0.005
_EIGHT_BITS = (Mode.PTPC_FP8, Mode.FP8_BLOCK, Mode.FP8)
_FINER = {  # the modes that lose no more than each
    Mode.FP8: _EIGHT_BITS,
    Mode.MXFP6_E2M3: _EIGHT_BITS[:2],
    Mode.INT4: _EIGHT_BITS,
    Mode.NVFP4: (*_EIGHT_BITS, Mode.MXFP6_E2M3),
    Mode.MXFP4_FP8: (*_EIGHT_BITS, Mode.MXFP6_E2M3),
    Mode.MXFP4: (*_EIGHT_BITS, Mode.MXFP6_E2M3, Mode.INT4, Mode.NVFP4, Mode.MXFP4_FP8),
}

Order = Callable[[Mapping[int, bool], Mapping[int, MixVerdict]], int | None]
"""The next candidate, given which have passed so far and their verdicts, or None when none is left."""


def walk(
    order: Order,
    evaluate: Callable[[int], MixVerdict],
    settle: Callable[[int], MixVerdict] | None,
    most: int | None = None,
) -> int | None:
    """The fastest certain pass. One that `settle` leaves uncertain fails, and the walk goes on.

    Without `settle`, the fastest pass will do.
    """
    verdicts: dict[int, MixVerdict] = {}
    passed: dict[int, bool] = {}
    while True:
        if len(passed) != most and (index := order(passed, verdicts)) is not None:
            verdicts[index] = evaluate(index)
            passed[index] = verdicts[index].passed
        elif (best := best_candidate(passed)) is None or not settle or verdicts[best].is_certain_pass:
            return best
        else:
            verdicts[best] = settle(best)
            passed[best] = verdicts[best].is_certain_pass


def best_candidate(passed: Mapping[int, bool]) -> int | None:
    return min((index for index, has_passed in passed.items() if has_passed), default=None)


def find_anchor(candidates: Sequence[Estimate], roofline: Roofline, modes: Sequence[Mode]) -> int:
    """The candidate to try first: the usual mix on a GPU with these modes, or else the one nearest to it in speed."""
    mode = next(each for each in (Mode.MXFP4, Mode.PTPC_FP8, Mode.INT8, Mode.NATIVE) if each in modes)
    mlps = {Partition.MLP, Partition.DENSE_MLP, Partition.ROUTED_MOE}
    usual = {partition: mode if partition in mlps else Mode.NATIVE for partition in candidates[0].mix.modes}
    speed = roofline.estimate(Mix(usual, candidates[0].mix.overrides)).decode_tokens_per_second
    distances = [(abs(each.decode_tokens_per_second - speed), each.mix.modes != usual) for each in candidates]
    return distances.index(min(distances))


def next_adjacent(passed: Mapping[int, bool], count: int, anchor: int, *, exhaustive: bool = False) -> int | None:
    """Until one passes, this goes from the anchor to ever slower candidates.

    After that only a faster one could win, so it goes the other way, until the two just faster have both failed.
    """
    best = best_candidate(passed)
    ahead = range(anchor, count) if best is None else range(best - 1, max(best - 1 - _FAILS_THAT_BRACKET, -1), -1)
    return next((index for index in (*ahead, *range(count * exhaustive)) if index not in passed), None)


class AdaptiveOrder:
    """After the anchor, the candidate with the largest expected gain: its chance to pass, times the speed it adds.

    A certain failure rules out every mix that is at least as coarse in each partition. `most_samples` is how many a
    winner can be given to make its verdict certain, and `most` is the limit of evaluations.
    """

    def __init__(
        self,
        candidates: Sequence[Estimate],
        native: Estimate,
        anchor: int,
        max_drop: float,
        most_samples: int,
        most: int,
    ) -> None:
        self._mixes = [each.mix for each in candidates]
        self._anchor, self._max_drop, self._most_samples = anchor, max_drop, most_samples
        self._most = most
        self._model = DropModel(self._mixes, max_drop)
        speeds = np.minimum.accumulate([each.decode_tokens_per_second for each in candidates])
        slowest = native.decode_tokens_per_second if speeds[0] > native.decode_tokens_per_second else 0
        self._gains = (speeds - slowest) / (speeds[0] - slowest)
        self._coarser: dict[int, np.ndarray] = {}

    def __call__(self, passed: Mapping[int, bool], verdicts: Mapping[int, MixVerdict]) -> int | None:
        if not passed:
            return self._anchor
        best = best_candidate(passed)
        is_open = np.arange(len(self._mixes)) < (len(self._mixes) if best is None else best)
        is_open[list(passed)] = False
        for index, verdict in verdicts.items():
            if verdict.is_certain and not verdict.passed:
                is_open &= ~self._coarser_than(index)
        if len(passed) >= self._most or not is_open.any():
            return None
        chances = self._model.chances(verdicts, self._max_drop, self._most_samples) * is_open
        if best is not None:
            expected = chances * (self._gains - self._gains[best])
            return int(expected.argmax()) if expected.max() > _LEAST_GAIN else None
        is_late = len(passed) >= self._most * (1 - _LAST_CHANCES)
        expected = chances if is_late else chances * self._gains.clip(min=_LEAST_GAIN)
        return int(expected.argmax()) if chances.max() > _HOPELESS else None

    def _coarser_than(self, index: int) -> np.ndarray:
        if index not in self._coarser:
            failed = [(part, mode) for part, mode in self._mixes[index].modes.items() if mode is not Mode.NATIVE]
            self._coarser[index] = np.array(
                [
                    all(mode is mix.modes[part] or mode in _FINER.get(mix.modes[part], ()) for part, mode in failed)
                    for mix in self._mixes
                ]
            )
        return self._coarser[index]
