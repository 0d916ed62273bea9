"""Plans of pruning as the target will run them: built, quantized as the next step will, and timed."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from np_cli.data.samples import Batch, Samples
from np_cli.models.onnx.blocks import temporary_file
from np_cli.models.session import Runnable
from np_cli.prune.pruner import Pruner
from np_cli.prune.sites import Plan

Deploy = Callable[[Path, Samples | None], Runnable]
"""Opens a float graph as it will be deployed, calibrated on the samples. With none, it stays in float."""

_CALIBRATING = 16  # samples, for a trial
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 9, 200, 1.0


class Trials:
    def __init__(self, pruner: Pruner, build: Callable[[Plan], ir.Model], deploy: Deploy, samples: Samples) -> None:
        self._build, self._deploy, self._samples = build, deploy, samples.take(_CALIBRATING)
        self._timed = _median_batch(self._samples)
        self._whole = pruner.whole
        self.unpruned = self.deployed(pruner.whole, self._samples)

    def open(self, plan: Plan) -> Runnable:
        return self.unpruned if plan == self._whole else self.deployed(plan, self._samples)

    def in_float(self, plan: Plan) -> Runnable:
        return self.deployed(plan, None)

    def deployed(self, plan: Plan, samples: Samples | None) -> Runnable:
        with temporary_file(self._build(plan)) as path:
            return self._deploy(path, samples)

    def time_share(self, model: Runnable) -> float:
        """Of the unpruned model's time, from the best of interleaved runs."""
        if model is self.unpruned:
            return 1.0
        best, deadline = [math.inf, math.inf], time.perf_counter() + _TIMING_SECONDS
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for index, each in enumerate((self.unpruned, model)):
                start = time.perf_counter()
                each.run(self._timed.inputs)
                best[index] = min(best[index], time.perf_counter() - start)
        return best[1] / best[0]


def _median_batch(samples: Samples) -> Batch:
    batches = sorted(samples.batches(), key=lambda batch: sum(array.size for array in batch.inputs.values()))
    return batches[len(batches) // 2]
