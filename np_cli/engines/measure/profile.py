"""Latency, size and memory. Models take turns, so that a machine that slows down slows them all alike."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from np_cli.data.random_inputs import random_samples
from np_cli.data.samples import Samples
from np_cli.engines.models.source import external_data_files
from np_cli.progress import Progress, silent
from np_cli.runtimes.devices import CPU
from np_cli.runtimes.memory import peak_memory
from np_cli.runtimes.onnx_session import OnnxSession
from np_cli.runtimes.placement import placement
from np_cli.runtimes.worker import Worker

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


def profile(
    requests: Sequence[ProfileRequest], samples: Samples | None = None, *, seed: int = 0, progress: Progress = silent
) -> list[Profile]:
    """Times each model on one sample of median size, or without samples on random inputs."""
    inputs = None if samples is None else _typical_inputs(samples)
    total = sum(request.num_executions for request in requests)
    with ExitStack() as stack:
        progress("Profiling", 0, total)
        workers = [stack.enter_context(Worker(_Timer, request, inputs, seed)) for request in requests]
        done = [0] * len(workers)
        for _ in range(_TURNS):
            for index, worker in enumerate(workers):
                done[index] = worker.call(_Timer.take_turn)
                progress("Profiling", sum(done), total)
        is_random = samples is None or samples.is_random
        return [replace(worker.call(_Timer.finish), random_inputs=is_random) for worker in workers]


def model_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *external_data_files(path).values()))


def _typical_inputs(samples: Samples) -> Mapping[str, np.ndarray]:
    candidates = samples.take(_CANDIDATE_SAMPLES)
    sizes = [sum(array.size for array in batch.inputs.values()) for batch in candidates.batches()]
    median = sizes.index(sorted(sizes)[len(sizes) // 2])
    return next(islice(candidates.batches(), median, None)).inputs


class _Timer:
    """One model in its own process."""

    def __init__(self, request: ProfileRequest, inputs: Mapping[str, np.ndarray] | None, seed: int) -> None:
        self._request = request
        self._session = OnnxSession(request.model, request.device)
        self._inputs = inputs or next(random_samples(self._session.inputs, 1, seed=seed).batches()).inputs
        self._seconds: list[float] = []
        self._spent = self._last = 0.0
        self._turn = 0
        for _ in range(request.warmup):
            if self._spent < request.timeout / 2:
                self._run()

    def take_turn(self) -> int:
        """Runs the next share of the executions, and says how many are settled. One is timed whatever the timeout."""
        self._turn += 1
        due = math.ceil(self._request.num_executions * self._turn / _TURNS)
        if len(self._seconds) < due and self._request.warmup and self._last < _SHORT_RUN_SECONDS:
            self._wake_up()
        allowed = self._request.timeout * self._turn / _TURNS  # so that a model that times out still spans every turn
        while len(self._seconds) < due and (self._spent < allowed or not self._seconds):
            self._seconds.append(self._run())
        return due

    def finish(self) -> Profile:
        request, milliseconds = self._request, np.array(self._seconds) * 1000
        peak, threads = peak_memory(), self._session.threads
        del self._session
        where = placement(request.model, self._inputs, request.device)
        return Profile(
            executions=len(milliseconds),
            timed_out=len(milliseconds) < request.num_executions,
            latency_ms=Latency(
                float(np.median(milliseconds)), float(milliseconds.mean()), float(np.percentile(milliseconds, 90))
            ),
            size_bytes=model_size(request.model),
            peak_memory_bytes=peak,
            device=where.device,
            cpu_operators=where.cpu_operators,
            threads=threads,
            input_shapes={name: array.shape for name, array in self._inputs.items()},
            random_inputs=False,
        )

    def _wake_up(self) -> None:
        """After the others' turns the caches are cold, which would be much of a short run's time."""
        until = self._spent + min(_WAKING_SECONDS, self._request.timeout / (2 * _TURNS))
        while self._spent < until:
            self._run()

    def _run(self) -> float:
        start = time.perf_counter()
        self._session.run(self._inputs)
        self._last = time.perf_counter() - start
        self._spent += self._last
        return self._last
