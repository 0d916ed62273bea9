"""Latency, size and memory. Models take turns, so that a machine that slows down slows them all alike."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.random_inputs import random_samples, read_index_limits, with_index_limits
from np_cli.data.samples import Samples
from np_cli.machine.devices import CPU
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.measure.sizes import model_size
from np_cli.models.session import OperatorTime, Runtime
from np_cli.progress import Progress, silent

_TURNS = 10
_CANDIDATE_SAMPLES = 31
_SHORT_RUN_SECONDS = 0.02
_WAKING_SECONDS = 0.005


@dataclass(frozen=True)
class ProfileRequest:
    model: Path
    num_executions: int = 30
    timeout: float = 60.0  # seconds of this model's own runs, warm-up included
    warmup: int = 3
    device: str = CPU


@dataclass(frozen=True)
class Latency:
    median: float
    mean: float
    p90: float


@dataclass(frozen=True)
class Profile:
    executions: int
    timed_out: bool
    latency_ms: Latency
    size_bytes: int
    peak_memory_bytes: int  # resident, of a process that only loads and runs this model; never GPU memory
    device: str  # where it really ran
    cpu_operators: tuple[str, ...]  # those that fell back from a GPU
    threads: int
    input_shapes: dict[str, tuple[int, ...]]
    random_inputs: bool
    operators: tuple[OperatorTime, ...] = field(default=(), kw_only=True)  # traced apart from the timed runs
    runtime: str = field(kw_only=True)


class Timer:
    """Times calls of `run`, a share at each turn. It lives in a Worker, with its model."""

    def __init__(self, request: ProfileRequest, run: Callable[[], object]) -> None:
        self.request = request
        self.seconds: list[float] = []  # of the runs that count
        self._call = run
        self._spent = self._last = 0.0
        self._turn = 0
        for _ in range(request.warmup):
            if self._spent < request.timeout / 2:
                self._run()

    def take_turn(self) -> int:
        """Runs the next share of the executions, and says how many are settled. One is timed whatever the timeout."""
        self._turn += 1
        due = math.ceil(self.request.num_executions * self._turn / _TURNS)
        if len(self.seconds) < due and self.request.warmup and self._last < _SHORT_RUN_SECONDS:
            self._wake_up()
        allowed = self.request.timeout * self._turn / _TURNS  # so that a model that times out still spans every turn
        while len(self.seconds) < due and (self._spent < allowed or not self.seconds):
            self.seconds.append(self._run())
            self.counted()
        return due

    def counted(self) -> None:
        """Called after each run that counts, for a timer that also keeps the times of its parts."""

    @property
    def timed_out(self) -> bool:
        return len(self.seconds) < self.request.num_executions

    def _wake_up(self) -> None:
        """After the others' turns the caches are cold, which would be much of a short run's time."""
        until = self._spent + min(_WAKING_SECONDS, self.request.timeout / (2 * _TURNS))
        while self._spent < until:
            self._run()

    def _run(self) -> float:
        start = time.perf_counter()
        self._call()
        self._last = time.perf_counter() - start
        self._spent += self._last
        return self._last


def profile(
    requests: Sequence[ProfileRequest],
    runtime: Runtime,
    samples: Samples | None = None,
    *,
    seed: int = 0,
    progress: Progress = silent,
) -> list[Profile]:
    """Times each model on one sample of median size, or without samples on random inputs."""
    inputs = None if samples is None else typical_inputs(samples)
    is_random = samples is None or samples.is_random

    def start(request: ProfileRequest) -> Worker[Timer]:
        limits = {} if inputs else read_index_limits(request.model)
        return Worker(_GraphTimer, request, runtime, inputs, is_random, limits, seed, torch=runtime.needs_torch)

    return take_turns(map(start, requests), sum(request.num_executions for request in requests), progress)


def take_turns(starting: Iterable[Worker[Any]], executions: int, progress: Progress) -> list[Any]:
    """Each worker holds a Timer. Returns their profiles, once they have taken turns for so many executions in all."""
    progress("Profiling", 0, executions)
    with ExitStack() as stack:
        done = {stack.enter_context(worker): 0 for worker in starting}
        for _ in range(_TURNS):
            for worker in done:
                done[worker] = worker.call(Timer.take_turn)
                progress("Profiling", sum(done.values()), executions)
        return [worker.call(methodcaller("finish")) for worker in done]


def latency_of(seconds: Sequence[float]) -> Latency:
    milliseconds = np.array(seconds) * 1000
    return Latency(float(np.median(milliseconds)), float(milliseconds.mean()), float(np.percentile(milliseconds, 90)))


def typical_inputs(samples: Samples) -> Mapping[str, np.ndarray]:
    candidates = samples.take(_CANDIDATE_SAMPLES)
    sizes = [sum(array.size for array in batch.inputs.values()) for batch in candidates.batches()]
    median = sizes.index(sorted(sizes)[len(sizes) // 2])
    return next(islice(candidates.batches(), median, None)).inputs


class _GraphTimer(Timer):
    def __init__(
        self,
        request: ProfileRequest,
        runtime: Runtime,
        inputs: Mapping[str, np.ndarray] | None,
        is_random: bool,
        index_limits: Mapping[str, int],
        seed: int,
    ) -> None:
        self._runtime, self._session = runtime, runtime.open(request.model, request.device)
        if not inputs:
            specs = with_index_limits(self._session.inputs, index_limits, request.model.parent)
            inputs = next(random_samples(specs, 1, seed=seed).batches()).inputs
        self._inputs, self._is_random = inputs, is_random
        super().__init__(request, lambda: self._session.run(self._inputs))

    def finish(self) -> Profile:
        peak, threads = peak_memory(), self._session.threads
        del self._session
        run = self.request.model, self._inputs, self.request.device
        where = self._runtime.placement(*run)
        return Profile(
            executions=len(self.seconds),
            timed_out=self.timed_out,
            latency_ms=latency_of(self.seconds),
            size_bytes=model_size(self.request.model),
            peak_memory_bytes=peak,
            device=where.device,
            cpu_operators=where.cpu_operators,
            threads=threads,
            input_shapes={name: array.shape for name, array in self._inputs.items()},
            random_inputs=self._is_random,
            operators=() if self.timed_out else self._runtime.time_operators(*run),
            runtime=self._runtime.name,
        )
