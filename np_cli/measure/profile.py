"""Latency, size and memory. Models take turns, so that a machine that slows down slows them all alike."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.samples import Samples, Tensors
from np_cli.machine.devices import CPU
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.session import OperatorTime, Runtime
from np_cli.progress import Progress, silent
from np_cli.summaries.profile import ComponentProfile, Latency

_TURNS = 10
_CANDIDATE_SAMPLES = 31
_SHORT_RUN_SECONDS = 0.02
_WAKING_SECONDS = 0.005

Laps = Mapping[str, float]
"""The seconds that each part of one execution took."""


@dataclass(frozen=True)
class TimingRequest:
    model: Path
    num_executions: int = 30
    timeout: float = 60.0  # seconds of this model's own runs, warm-up included
    warmup: int = 3
    device: str = CPU


@dataclass(frozen=True, kw_only=True)
class ProfileResult:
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
    operators: tuple[OperatorTime, ...]  # traced apart from the timed runs
    runtime: str
    components: dict[str, ComponentProfile] = field(default_factory=dict)
    generated_tokens: int | None = None
    time_to_first_token_ms: Latency | None = None
    decode_tokens_per_second: float | None = None  # the median of the executions, after the first token
    emulated: bool = False
    turn_seconds: tuple[float | None, ...] = ()  # each turn's best run, if it had one


class Timer(ABC):
    """Times a model's executions, a share at each turn. It lives in a Worker, with its model."""

    def __init__(self, request: TimingRequest) -> None:
        self.request = request
        self.seconds: list[float] = []  # of the runs that count
        self.laps: list[Laps] = []  # of the same runs
        self._spent = self._last = 0.0
        self._turn_seconds: list[float | None] = []
        for _ in range(request.warmup):
            if self._spent < request.timeout / 2:
                self._run()

    @abstractmethod
    def execute(self) -> Laps: ...

    @abstractmethod
    def finish(self) -> ProfileResult: ...

    def take_turn(self) -> int:
        """Runs the next share of the executions, and returns how many were due. One is timed whatever the timeout."""
        turn, before = len(self._turn_seconds) + 1, len(self.seconds)
        due = math.ceil(self.request.num_executions * turn / _TURNS)
        if len(self.seconds) < due and self.request.warmup and self._last < _SHORT_RUN_SECONDS:
            self._wake_up()
        allowed = self.request.timeout * turn / _TURNS  # so that a model that times out still spans every turn
        while len(self.seconds) < due and (self._spent < allowed or not self.seconds):
            self.laps.append(self._run())
            self.seconds.append(self._last)
        self._turn_seconds.append(min(self.seconds[before:], default=None))
        return due

    def result(self) -> ProfileResult:
        return replace(self.finish(), turn_seconds=tuple(self._turn_seconds))

    @property
    def timed_out(self) -> bool:
        return len(self.seconds) < self.request.num_executions

    def _wake_up(self) -> None:
        """After the others' turns the caches are cold, which would be much of a short run's time."""
        until = self._spent + min(_WAKING_SECONDS, self.request.timeout / (2 * _TURNS))
        while self._spent < until:
            self._run()

    def _run(self) -> Laps:
        start = time.perf_counter()
        laps = self.execute()
        self._last = time.perf_counter() - start
        self._spent += self._last
        return laps


def profile(
    requests: Sequence[TimingRequest], runtimes: Sequence[Runtime], samples: Samples, *, progress: Progress = silent
) -> list[ProfileResult]:
    """Times each model in its own runtime, on one sample of median size."""
    inputs = typical_inputs(samples)
    workers = (
        Worker(_GraphTimer, request, runtime, inputs, samples.is_random, torch=runtime.needs_torch)
        for request, runtime in zip(requests, runtimes, strict=True)
    )
    return take_turns(workers, sum(request.num_executions for request in requests), progress)


def take_turns(starting: Iterable[Worker[Any]], executions: int, progress: Progress) -> list[ProfileResult]:
    """Lets each worker's Timer run in turn, for `executions` in all, and returns their profiles."""
    progress("Profiling", 0, executions)
    with ExitStack() as stack:
        done = {stack.enter_context(worker): 0 for worker in starting}
        for _ in range(_TURNS):
            for worker in done:
                done[worker] = worker.call(Timer.take_turn)
                progress("Profiling", sum(done.values()), executions)
        return [worker.call(Timer.result) for worker in done]


def latency_of(seconds: Sequence[float]) -> Latency:
    milliseconds = np.array(seconds) * 1000
    return Latency(float(np.median(milliseconds)), float(milliseconds.mean()), float(np.percentile(milliseconds, 90)))


def typical_inputs(samples: Samples) -> Tensors:
    candidates = samples.take(_CANDIDATE_SAMPLES)
    sizes = [sum(array.size for array in batch.inputs.values()) for batch in candidates.batches()]
    median = sizes.index(sorted(sizes)[len(sizes) // 2])
    return next(islice(candidates.batches(), median, None)).inputs


class _GraphTimer(Timer):
    def __init__(self, request: TimingRequest, runtime: Runtime, inputs: Tensors, is_random: bool) -> None:
        self._runtime, self._session = runtime, runtime.open(request.model, request.device)
        self._inputs, self._is_random = inputs, is_random
        super().__init__(request)

    def execute(self) -> Laps:
        self._session.run(self._inputs)
        return {}

    def finish(self) -> ProfileResult:
        peak, threads = peak_memory(), self._session.threads
        del self._session
        run = self.request.model, self._inputs, self.request.device
        where = self._runtime.placement(*run)
        return ProfileResult(
            executions=len(self.seconds),
            timed_out=self.timed_out,
            latency_ms=latency_of(self.seconds),
            size_bytes=graph_bytes(self.request.model),
            peak_memory_bytes=peak,
            device=where.device,
            cpu_operators=where.cpu_operators,
            threads=threads,
            input_shapes={name: array.shape for name, array in self._inputs.items()},
            random_inputs=self._is_random,
            operators=() if self.timed_out else self._runtime.time_operators(*run),
            runtime=self._runtime.name,
        )
