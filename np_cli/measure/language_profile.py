"""Timing language models. One execution reads a prompt, then generates a fixed number of tokens."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.machine.devices import cpu_threads
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.measure.loading import StoredModel
from np_cli.measure.profile import Laps, ProfileResult, Timer, TimingRequest, latency_of, take_turns
from np_cli.progress import Progress, silent


@dataclass(frozen=True)
class Workload:
    model: StoredModel
    prompt: Sequence[int]
    is_random: bool
    new_tokens: int
    num_executions: int
    timeout: float


def profile_language(workloads: Sequence[Workload], progress: Progress = silent) -> list[ProfileResult]:
    workers = (Worker(_DecodeTimer, each, torch=not each.model.graph) for each in workloads)
    return take_turns(workers, sum(each.num_executions for each in workloads), progress)


class _DecodeTimer(Timer):
    def __init__(self, workload: Workload) -> None:
        self._workload, self._model = workload, workload.model.open()
        request = TimingRequest(workload.model.folder, workload.num_executions, workload.timeout, warmup=1)
        super().__init__(request)

    def execute(self) -> Laps:
        start = time.perf_counter()
        times = [time.perf_counter() for _ in self._model.greedy(self._workload.prompt, self._workload.new_tokens)]
        return {"prefill": times[0] - start, "decode": times[-1] - times[0]}

    def finish(self) -> ProfileResult:
        workload, stored, model, peak = self._workload, self._workload.model, self._model, peak_memory()
        return ProfileResult(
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
            time_to_first_token_ms=latency_of([each["prefill"] for each in self.laps]),
            decode_tokens_per_second=statistics.median(
                (workload.new_tokens - 1) / each["decode"] for each in self.laps
            ),
            runtime=stored.runtime,
            emulated=stored.is_emulated,
        )
