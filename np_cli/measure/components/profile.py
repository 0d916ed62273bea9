"""The latency of a whole pipeline, and each component's part of it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.samples import Batch, Samples, Tensors, count_rows
from np_cli.machine.memory import peak_memory
from np_cli.machine.worker import Worker
from np_cli.measure.profile import Laps, ProfileResult, Timer, TimingRequest, latency_of, take_turns, typical_inputs
from np_cli.models.components.generator import DECODER, LOGITS
from np_cli.models.components.loading import open_pipeline, pipeline_of, pipeline_placement
from np_cli.models.components.pipeline import Run
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.onnx.placement import time_operators
from np_cli.models.onnx.session import OnnxSession, ort
from np_cli.models.session import OperatorTime
from np_cli.progress import Progress, silent
from np_cli.summaries.profile import ComponentProfile


def profile_pipelines(
    requests: Sequence[TimingRequest], samples: Samples, *, progress: Progress = silent
) -> list[ProfileResult]:
    """Each request names a model folder. All generate the first one's tokens, so that each does the same work."""
    inputs = typical_inputs(samples)
    batch = Batch(inputs, count_rows(inputs))
    reference = Run({}, {}, open_pipeline(requests[0].model, requests[0].device).run(batch).tokens)
    workers = (Worker(_PipelineTimer, request, batch, samples.is_random, reference) for request in requests)
    return take_turns(workers, sum(request.num_executions for request in requests), progress)


@dataclass
class _Stopwatch:
    session: OnnxSession
    laps: list[float] = field(default_factory=list)

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outputs = self.session.run(inputs)
        self.laps.append(time.perf_counter() - start)
        return outputs


class _PipelineTimer(Timer):
    def __init__(self, request: TimingRequest, batch: Batch, is_random: bool, reference: Run) -> None:
        card, self._is_random = read_card(request.model), is_random
        self._watches = {
            each.name: _Stopwatch(OnnxSession(request.model / each.file, request.device)) for each in card.components
        }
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
            components[each.name] = ComponentProfile(latency, graph_bytes(folder / each.file), runs)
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
            runtime=ort.__name__,
            operators=() if self.timed_out else tuple(self._operators()),
            components=components,
            generated_tokens=self._tokens,
        )

    def _operators(self) -> Iterator[OperatorTime]:
        for each in self._pipeline.card.components:
            inputs = self._pipeline.usual_call(each.name, self._batch).inputs
            part = f"{each.name}, one token" if self._tokens and each.name == DECODER else each.name
            yield from time_operators(self.request.model / each.file, inputs, self.request.device, part)
