"""Running a model's components together. An input takes the tensor of its name, from the data or from an output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from np_cli.data.card import Component, ModelCard
from np_cli.data.samples import Batch, Tensors
from np_cli.models.session import Runnable


@dataclass(frozen=True)
class Run:
    outputs: Tensors  # the pipeline's
    by_component: Mapping[str, Tensors]
    tokens: Sequence[Sequence[int]] = ()  # of each sample, for a model that generates


class Pipeline:
    """Components that each run once, in the card's order."""

    def __init__(self, card: ModelCard, sessions: Mapping[str, Runnable]) -> None:
        self.card, self.sessions = card, sessions

    def run(self, batch: Batch, following: Run | None = None, known: Mapping[str, Tensors] | None = None) -> Run:
        """`known` are components' outputs that need no computing. A model that generates is led along `following`."""
        tensors, by_component = dict(batch.inputs), dict(known or {})
        for component in self.card.components:
            if component.name not in by_component:
                by_component[component.name] = self.sessions[component.name].run(_inputs(component, tensors))
            tensors |= _offered(component, by_component[component.name])
        return Run({port.name: tensors[port.name] for port in self.card.outputs}, by_component)

    def seen_by(self, name: str, batch: Batch) -> Iterator[Batch]:
        """What a component is given for a batch. It is judged by what the pipeline makes of its outputs."""
        tensors, earlier = dict(batch.inputs), dict[str, Tensors]()
        for component in self.card.components:
            if component.name == name:
                judge = partial(self._finish, batch, earlier, name)
                yield replace(batch, inputs=_inputs(component, tensors), judge=judge)
                return
            earlier[component.name] = self.sessions[component.name].run(_inputs(component, tensors))
            tensors |= _offered(component, earlier[component.name])

    def usual_call(self, name: str, batch: Batch) -> Batch:
        """The kind of call in which a component spends its time."""
        return next(self.seen_by(name, batch))

    def with_component(self, name: str, session: Runnable) -> "Pipeline":
        return type(self)(self.card, {**self.sessions, name: session})

    def _finish(self, batch: Batch, earlier: Mapping[str, Tensors], name: str, outputs: Tensors) -> Tensors:
        return self.run(batch, known={**earlier, name: outputs}).outputs


def qualified(component: str, tensor: str) -> str:
    """How the pipeline tells apart tensors of one name."""
    return f"{component}.{tensor}"


def _inputs(component: Component, tensors: Tensors) -> dict[str, np.ndarray]:
    own = {port.name: qualified(component.name, port.name) for port in component.inputs}
    return {name: tensors[own[name] if own[name] in tensors else name] for name in own}


def _offered(component: Component, outputs: Tensors) -> dict[str, np.ndarray]:
    return {**outputs, **{qualified(component.name, name): output for name, output in outputs.items()}}
