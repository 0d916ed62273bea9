"""The latency of a whole pipeline, and each component's part of it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.samples import Batch, Samples, Tensors, count_rows
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.measure.profile import Laps, ProfileResult, Timer, TimingRequest, latency_of, take_turns, typical_inputs
from np_cli.models.components.generator import DECODER, LOGITS
from np_cli.models.components.loading import component_file, open_pipeline, pipeline_of, pipeline_placement
from np_cli.models.components.pipeline import Run
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.session import OperatorTime, Runtime, Session
from np_cli.progress import Progress, silent
from np_cli.summaries.profile import ComponentProfile


def profile_pipelines(
    requests: Sequence[TimingRequest], runtimes: Sequence[Runtime], samples: Samples, *, progress: Progress = silent
) -> list[ProfileResult]:
    """Each request names a model folder. All generate the first one's tokens, so that each does the same work."""
    inputs = typical_inputs(samples)
    batch = Batch(inputs, count_rows(inputs))
    reference = Run({}, {}, open_pipeline(requests[0].model, requests[0].device, runtime=runtimes[0]).run(batch).tokens)
    workers = (
        Worker(_PipelineTimer, *each, batch, samples.is_random, reference)
        for each in zip(requests, runtimes, strict=True)
    )
    return take_turns(workers, sum(request.num_executions for request in requests), progress)


@dataclass
class _Stopwatch:
    session: Session
    laps: list[float] = field(default_factory=list)

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outputs = self.session.run(inputs)
        self.laps.append(time.perf_counter() - start)
        return outputs


class _PipelineTimer(Timer):
    def __init__(self, request: TimingRequest, runtime: Runtime, batch: Batch, is_random: bool, reference: Run) -> None:
        card, self._is_random = read_card(request.model), is_random
        self._runtime = runtime
        self._files = {each.name: component_file(request.model, each, runtime) for each in card.components}
        self._watches = {name: _Stopwatch(runtime.open(file, request.device)) for name, file in self._files.items()}
        self._pipeline, self._batch, self._reference = pipeline_of(card, self._watches), batch, reference
        self._tokens: int | None = None
        super().__init__(request)

    def execute(self) -> Laps:
        for watch in self._watches.values():
            watch.laps.clear()
        run = self._pipeline.run(self._batch, self._reference)
        self._tokens = len(run.outputs[LOGITS]) if run.tokens else None
        return {name: sum(watch.laps) for name, watch in self._watches.items()}

    def finish(self) -> ProfileResult:
        folder, peak = self.request.model, peak_memory()
        components = {}
        for each in self._pipeline.card.components:
            latency, runs = latency_of([laps[each.name] for laps in self.laps]), len(self._watches[each.name].laps)
            components[each.name] = ComponentProfile(latency, graph_bytes(self._files[each.name]), runs)
        where = pipeline_placement(folder, self._pipeline, self._batch, self.request.device)
        return ProfileResult(
            executions=len(self.seconds),
            timed_out=self.timed_out,
            latency_ms=latency_of(self.seconds),
            size_bytes=sum(each.size_bytes for each in components.values()),
            peak_memory_bytes=peak,
            device=where.device,
            cpu_operators=where.cpu_operators,
            threads=next(iter(self._watches.values())).session.threads,
            input_shapes={name: array.shape for name, array in self._batch.inputs.items()},
            random_inputs=self._is_random,
            runtime=self._runtime.name,
            operators=() if self.timed_out else tuple(self._operators()),
            components=components,
            generated_tokens=self._tokens,
        )

    def _operators(self) -> Iterator[OperatorTime]:
        for each in self._pipeline.card.components:
            inputs = self._pipeline.usual_call(each.name, self._batch).inputs
            part = f"{each.name}, one token" if self._tokens and each.name == DECODER else each.name
            times = self._runtime.time_operators(self._files[each.name], inputs, self.request.device)
            yield from (replace(time, part=part) for time in times)
