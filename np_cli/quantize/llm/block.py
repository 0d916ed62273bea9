"""One block in memory: all that an algorithm sees.

An algorithm is a function `quantize(block, parameters)`. It looks at activations, folds scales with `Block.scale`, and
gives layers their integers with `Block.set`. The walk then rounds the remaining layers to nearest, and fixes the ranges
of static activations.

Two streams of calibration samples pass through. The *float* one is the original model's. The *working* one has come
through the quantized blocks before this one, and runs this one with the integers that have been set so far.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from np_cli.quantize.llm.folds import Fold, find_folds
from np_cli.quantize.llm.linears import Intercepting, Linear
from np_cli.quantize.llm.recall import Allowance, Recall
from np_cli.quantize.llm.streams import BlockInputs, Finished
from np_cli.quantize.llm.structure import (
    Call,
    Stage,
    Trace,
    norms_of,
    residuals_of,
    rows,
    stages_of,
    trace,
    watching_norms,
)


@dataclass(frozen=True)
class Seen:
    """One sample on its way through the block, as [tokens, channels]."""

    inputs: dict[Linear, torch.Tensor]  # an expert that none of its tokens reached is left out
    residuals: dict[Linear, torch.Tensor]  # for a layer that adds its outputs to the residual stream, that stream


@dataclass(frozen=True)
class Note:
    """Something that the step's summary should say about some layers."""

    text: str
    layers: tuple[str, ...]


class Block:
    def __init__(self, name: str, module: torch.nn.Module, linears: Sequence[Linear], inputs: BlockInputs | None):
        self.name = name
        self.module = module
        self.linears = tuple(linears)
        self.samples = len(inputs.working) if inputs else 0  # each is a batch of calibration windows
        self.notes: list[Note] = []
        self._inputs = inputs
        self._norms = norms_of(module)
        self._allowance = Allowance()
        self._float_runs: dict[int, tuple[Seen, torch.Tensor]] = {}
        traced = self._retrace() if inputs else None
        self.stages: list[Stage] = stages_of(traced, self.linears) if traced else []
        """The layers in the order in which they run, grouped by input. Float ones are there too."""
        self._residuals = residuals_of(traced) if traced else {}
        self._recall = Recall(module, self.stages, self._allowance)

    @cached_property
    def folds(self) -> list[Fold]:
        """Each has been checked to keep the block's outputs. Layers that none reaches are noted."""
        folds, unreached = find_folds(self.name, self.module, self.stages, self._retrace)
        in_float = not any(linear.precision for linear in self.linears)
        missed = [linear for linear in unreached if linear.precision or in_float]
        self.note("No channel scale can be folded into what feeds them", missed)
        return folds

    def note(self, text: str, linears: Collection[Linear]) -> None:
        if linears:
            self.notes.append(Note(text, tuple(linear.name for linear in linears)))

    def scale(self, fold: Fold, scales: torch.Tensor) -> torch.Tensor:
        """Divides the readers' inputs by `fold.size` positive scales, and returns the slightly rounded ones it used."""
        assert all(each is None or each.integers is None for each in (fold.layer, *fold.readers)), "fold, then set"
        scales = fold.storable(scales, fold.readers[0].dtype)
        fold.apply(scales)
        self._float_runs.clear()
        self._recall.forget(self.linears)
        self._allowance.release("float")
        return scales

    def set(self, linear: Linear, integers: torch.Tensor, scales: torch.Tensor) -> None:
        """`integers` are levels of `linear.grid`, and `scales` have been through its `storable`."""
        linear.integers, linear.scales = integers.detach().to(torch.int8).contiguous(), scales.detach().contiguous()
        self._recall.forget([linear])

    def set_input_scale(self, linear: Linear, scale: torch.Tensor) -> None:
        linear.input_scale = scale
        self._recall.forget([linear])

    def observe(self, linears: Collection[Linear], samples: Sequence[int] | None = None) -> Iterator[Seen]:
        """What some layers are given in the working stream, by sample. The block runs no further than it must."""
        for sample in range(self.samples) if samples is None else samples:
            seen = Seen({}, {})
            with suppress(Finished):
                self._run_working(sample, {}, set(linears), seen)
            yield seen

    def run(self, sample: int, weights: Mapping[Linear, torch.Tensor] | None = None) -> torch.Tensor:
        """The working stream's output. `weights` stand in for those layers' own, and gradients reach them."""
        return self._run_working(sample, weights or {}, set(), Seen({}, {}))

    def target(self, sample: int) -> torch.Tensor:
        """The float model's output."""
        return self._run_float(sample)[1]

    def observe_float(self, sample: int) -> Seen:
        """What the float model's layers are given, but for routed experts, whose tokens differ between the streams."""
        return self._run_float(sample)[0]

    def _run_working(
        self, sample: int, weights: Mapping[Linear, torch.Tensor], watched: Collection[Linear], seen: Seen
    ) -> torch.Tensor:
        assert self._inputs is not None
        norms: dict[str, Call] = {}

        def product(linear: Linear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if linear in watched:
                self._record(seen, linear, inputs, norms)
                if len(seen.inputs) == len(watched):
                    raise Finished
            if linear not in weights and (linear.integers is None or linear.is_foreign):
                return linear.apply(inputs, linear.weight, bias)
            weight = weights[linear] if linear in weights else linear.current_weight()
            return linear.apply(linear.rounded_inputs(inputs), weight, bias)

        with (
            self._recall.of(sample, self.linears if weights else watched),
            watching_norms(self._norms, norms),
            Intercepting(self.linears, product),
        ):
            return self._inputs.working[sample].through(self.module)

    def _run_float(self, sample: int) -> tuple[Seen, torch.Tensor]:
        assert self._inputs is not None
        if sample in self._float_runs:
            return self._float_runs[sample]
        seen = Seen({}, {})
        norms: dict[str, Call] = {}

        def product(linear: Linear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if linear.expert is None:
                self._record(seen, linear, inputs, norms)
            return linear.apply(inputs, linear.weight, bias)

        with torch.no_grad(), watching_norms(self._norms, norms), Intercepting(self.linears, product):
            output = self._inputs.float[sample].through(self.module)
        if self._allowance.take("float", [output, *seen.inputs.values(), *seen.residuals.values()]):
            self._float_runs[sample] = seen, output
        return seen, output

    def _record(self, seen: Seen, linear: Linear, inputs: torch.Tensor, norms: Mapping[str, Call]) -> None:
        if inputs.numel():
            seen.inputs[linear] = rows(inputs)
        if (norm := self._residuals.get(linear)) is not None and norm in norms:
            seen.residuals[linear] = norms[norm].inputs

    def _retrace(self) -> Trace:
        assert self._inputs is not None
        probe = self._inputs.probe
        with torch.no_grad():
            return trace(self.module, self.linears, lambda hidden: probe.through(self.module, hidden), probe.hidden())
