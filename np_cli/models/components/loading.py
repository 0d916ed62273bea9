"""A model folder of several graphs as a pipeline, and a data set as one component meets it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.data.card import Component, ModelCard, read_card
from np_cli.data.samples import Batch, Samples
from np_cli.machine.devices import CPU
from np_cli.models.components.generator import Generator
from np_cli.models.components.pipeline import Pipeline
from np_cli.models.onnx.placement import placement
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.session import Placement, Runnable, Runtime


def open_pipeline(
    folder: Path, device: str = CPU, card: ModelCard | None = None, runtime: Runtime | None = None
) -> Pipeline:
    """By default in ONNX Runtime."""
    card, opened = card or read_card(folder), runtime.open if runtime else OnnxSession
    return pipeline_of(
        card, {each.name: opened(component_file(folder, each, runtime), device) for each in card.components}
    )


def component_file(folder: Path, component: Component, runtime: Runtime | None) -> Path:
    """The runtime's own file if there is one, and else the ONNX graph."""
    graph = folder / component.file
    return own if runtime and (own := graph.with_suffix(runtime.suffix)).exists() else graph


def pipeline_of(card: ModelCard, sessions: Mapping[str, Runnable]) -> Pipeline:
    return (Generator if card.generation else Pipeline)(card, sessions)


def pipeline_placement(folder: Path, pipeline: Pipeline, batch: Batch, device: str) -> Placement:
    """Where the components really do their work."""
    if device == CPU:
        return Placement(CPU)
    places = [
        placement(folder / each.file, pipeline.usual_call(each.name, batch).inputs, device)
        for each in pipeline.card.components
    ]
    devices = {place.device for place in places}
    fell_back = tuple(sorted({operator for place in places for operator in place.cpu_operators}))
    return Placement(devices.pop() if len(devices) == 1 else f"{device}+{CPU}", fell_back)


@dataclass(frozen=True)
class ComponentSamples:
    """What the float pipeline gives one component. It is computed as it is needed, so memory stays flat."""

    pipeline: Pipeline
    component: str
    source: Samples
    with_usual_call: bool = False  # also one step with a filled cache, for checks; statistics would count it twice

    @property
    def is_random(self) -> bool:
        return self.source.is_random

    def __len__(self) -> int:
        return len(self.source)

    def batches(self) -> Iterator[Batch]:
        for index, batch in enumerate(self.source.batches()):
            yield from self.pipeline.seen_by(self.component, batch)
            if self.with_usual_call and index == 0:
                yield self.pipeline.usual_call(self.component, batch)

    def take(self, count: int) -> Samples:
        return replace(self, source=self.source.take(count))

    def deal(self, folds: int) -> list[Samples]:
        return [replace(self, source=fold) for fold in self.source.deal(folds)]
