"""Evaluating mixes. Every piece is saved as it ends, so a search that is run again goes on where it stopped."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from np_cli.measure.scores import Scores
from np_cli.models.checkpoint.seals import is_intact, sealing
from np_cli.models.language import Continuation, LanguageModel
from np_cli.progress import Progress
from np_cli.search.emulation.taps import with_scales
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.samples import SearchData
from np_cli.search.verdicts import DropBudget, MixVerdict, is_hopeless, judge, looks

NATIVE = Mix({})


class Emulator(Protocol):
    """One loaded model that can compute as any mix would."""

    @property
    def model(self) -> LanguageModel: ...

    def apply(self, mix: Mix) -> None:
        """Makes the model compute as the mix would. Weights are read again, so no earlier mix leaves a trace."""

    def start_observing(self) -> None: ...

    def stop_observing(self) -> Mapping[str, float]:
        """The largest magnitude at each tap since the start."""


class SavedResults:
    """JSON values in a folder. One that is damaged counts as missing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, name: str) -> Any:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_bytes()) if is_intact(path) else None

    def put(self, name: str, value: object) -> None:
        with sealing(self._folder / f"{name}.json") as path:
            path.write_text(json.dumps(value), encoding="utf-8")

    def cached(self, name: str, make: Callable[[], object]) -> Any:
        if self.get(name) is None:
            self.put(name, make())
        return self.get(name)


class Evaluator:
    """Scores mixes against the baseline. It calls `start` only once it needs a result that is not saved."""

    def __init__(
        self,
        layout: ModelLayout,
        samples: SearchData,
        start: Callable[[], Emulator],
        saved: SavedResults,
        progress: Progress,
    ) -> None:
        self.samples = samples
        self._layout, self._emulator, self._saved, self._progress = layout, cache(start), saved, progress
        self._applied = self._key(NATIVE)

    def baseline(self, indices: Sequence[int]) -> Scores:
        found = [self._scores(None, indices, count, "Baseline") for count in looks(len(indices), self.samples.fewest)]
        return found[-1]

    def verdict(self, mix: Mix, indices: Sequence[int], budget: DropBudget, title: str) -> MixVerdict:
        baseline = self.baseline(indices)
        for count in looks(len(indices), self.samples.fewest):
            verdict = judge(baseline, self._scores(mix, indices, count, title), budget)
            if is_hopeless(verdict, budget):
                break
        return verdict

    def settled(self, mix: Mix, indices: Sequence[int], budget: DropBudget, title: str) -> MixVerdict:
        """The verdict on these samples, doubled from the reserve until it is certain or the reserve is spent."""
        available, count = (*indices, *self.samples.reserve), len(indices)
        while True:
            baseline = self._scores(None, available[:count], count, "Baseline")
            verdict = judge(baseline, self._scores(mix, available[:count], count, title), budget)
            if verdict.is_certain or count == len(available):
                return verdict
            count = min(2 * count, len(available))

    def calibrated(self, mix: Mix) -> Mix:
        return with_scales(mix, self._layout, self._largest) if mix.calibrates else mix

    @cached_property
    def _largest(self) -> Mapping[str, float]:
        def observe() -> Mapping[str, float]:
            windows: np.ndarray | None = self.samples.calibration
            assert windows is not None
            model = self._model_as(NATIVE, "Calibrating")
            self._emulator().start_observing()
            reading = [Continuation([*window, window[-1]], 1) for window in windows.tolist()]
            model.likelihoods(reading, lambda _, done, total: self._progress("Calibrating", done, total))
            return self._emulator().stop_observing()

        return self._saved.cached("calibration", observe)

    def _scores(self, mix: Mix | None, indices: Sequence[int], count: int, title: str) -> Scores:
        """The scores on the first `count` of the samples: a mix's, or for None the baseline's."""
        name = f"{self._key(mix) if mix else 'baseline'}-from-{indices[0]}"
        known = None
        if stored := self._saved.get(name):
            known = Scores(**stored | {key: tuple(stored[key]) for key in ("values", "weights")})
        if known and not mix and not all(map(self.samples.has_reference, indices[: len(known)])):
            known = None
        done = len(known or ())
        if known and done >= count:
            return known[:count]

        def progress(activity: str, finished: int, total: int) -> None:
            self._progress(title, done + (count - done) * finished // max(total, 1), len(indices))

        score = self.samples.score if mix else self.samples.score_baseline
        more = score(self._model_as(mix or NATIVE, title), indices[done:count], progress)
        scores = known + more if known else more
        self._saved.put(name, asdict(scores))
        return scores

    def _model_as(self, mix: Mix, title: str) -> LanguageModel:
        emulator = self._emulator()
        if self._key(mix) != self._applied:
            scaled = self.calibrated(mix)
            self._progress(title, 0, 0)
            emulator.apply(scaled)
            self._applied = self._key(mix)
        return emulator.model

    def _key(self, mix: Mix) -> str:
        modes = [mix.kv_cache, *map(mix.mode_of, self._layout.groups)]
        return hashlib.sha256(" ".join(modes).encode()).hexdigest()[:16]
