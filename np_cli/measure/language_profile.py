"""Timing language models. One execution reads a prompt, then generates a fixed number of tokens."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.machine.devices import cpu_threads
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.measure.loading import StoredModel
from np_cli.measure.profile import Latency, Profile, ProfileRequest, Timer, latency_of, take_turns
from np_cli.progress import Progress, silent


@dataclass(frozen=True)
class Workload:
    model: StoredModel
    prompt: Sequence[int]
    is_random: bool
    new_tokens: int
    num_executions: int
    timeout: float


@dataclass(frozen=True)
class LanguageProfile(Profile):
    generated_tokens: int
    time_to_first_token_ms: Latency
    decode_tokens_per_second: float  # the median of the executions, after the first token
    emulated: bool


def profile_language(workloads: Sequence[Workload], progress: Progress = silent) -> list[LanguageProfile]:
    workers = (Worker(_DecodeTimer, each, torch=not each.model.is_graph) for each in workloads)
    return take_turns(workers, sum(each.num_executions for each in workloads), progress)


class _DecodeTimer(Timer):
    def __init__(self, workload: Workload) -> None:
        self._workload, self._model = workload, workload.model.open()
        self._latest = (0.0, 0.0)
        self._parts: list[tuple[float, float]] = []  # seconds to the first token, and from it to the last
        request = ProfileRequest(workload.model.folder, workload.num_executions, workload.timeout, warmup=1)
        super().__init__(request, self._generate)

    def _generate(self) -> None:
        start = time.perf_counter()
        times = [time.perf_counter() for _ in self._model.greedy(self._workload.prompt, self._workload.new_tokens)]
        self._latest = times[0] - start, times[-1] - times[0]

    def counted(self) -> None:
        self._parts.append(self._latest)

    def finish(self) -> LanguageProfile:
        workload, stored, model, peak = self._workload, self._workload.model, self._model, peak_memory()
        return LanguageProfile(
            executions=len(self.seconds),
            timed_out=self.timed_out,
            latency_ms=latency_of(self.seconds),
            size_bytes=stored.size_bytes,
            peak_memory_bytes=peak,
            device=model.device,
            cpu_operators=model.cpu_operators,
            operators=() if self.timed_out else model.time_step(),
            threads=cpu_threads(),
            input_shapes={"input_ids": (1, len(workload.prompt))},
            random_inputs=workload.is_random,
            generated_tokens=workload.new_tokens,
            time_to_first_token_ms=latency_of([first for first, _ in self._parts]),
            decode_tokens_per_second=statistics.median((workload.new_tokens - 1) / rest for _, rest in self._parts),
            runtime=stored.runtime,
            emulated=stored.is_emulated,
        )
