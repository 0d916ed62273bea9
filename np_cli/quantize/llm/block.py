"""One transformer block in memory, which is all that an algorithm works on.

An algorithm is a function `quantize(block, parameters)`. It looks at activations, folds scales with `block.scale`, and
quantizes layers with `block.set`. It rounds only through each layer's `format`, so it works with every number format.
The remaining layers are then rounded to nearest. Static scales are calibrated after the folds, if an algorithm asks for
that, and otherwise last.

Two streams of calibration samples pass through. The *float* one is the original model's. The *working* one has come
through the quantized blocks before this one, and runs this one with the layers that have been quantized so far.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from np_cli.formats.format import Format
from np_cli.models.checkpoint.kv_cache import Cached, rounded_cache, tapping
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.activation_cache import CacheBudget, OutputCache
from np_cli.quantize.llm.experts import lending_tokens
from np_cli.quantize.llm.folds import Fold, find_folds
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.linears import Intercepting, LoadedLinear
from np_cli.quantize.llm.neurons import Neurons, find_neurons
from np_cli.quantize.llm.streams import BlockInputs, Finished
from np_cli.quantize.llm.structure import (
    BlockStage,
    Call,
    Trace,
    norms_of,
    residuals_of,
    rows,
    stages_of,
    trace,
    watching_norms,
)

UNREACHED = "Rounded to nearest, as no calibration token reached them"


@dataclass(frozen=True)
class LayerInputs:
    """The inputs of a block's layers for one sample, as [tokens, channels]."""

    inputs: dict[LoadedLinear, torch.Tensor]  # a layer that no token reached is left out
    residuals: dict[LoadedLinear, torch.Tensor]  # for a layer that adds its outputs to the residual stream, that stream


class LoadedBlock:
    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        linears: Sequence[LoadedLinear],
        inputs: BlockInputs | None,
        cache_format: Format | None = None,
    ) -> None:
        self.name = name
        self.module = module
        self.linears = tuple(linears)
        self.samples = len(inputs.working) if inputs else 0  # this rank's; each is a batch of calibration windows
        self.notes: dict[str, list[str]] = {}  # the layers that each note is about
        self.cache_format = cache_format
        self.cache_scales: dict[str, Cached] = {}  # by the attention's name in the block
        self._inputs = inputs
        self._norms = norms_of(module)
        self._budget = CacheBudget()
        self._float_runs: dict[int, tuple[LayerInputs, torch.Tensor]] = {}
        traced = self._trace() if inputs else None
        self.stages: list[BlockStage] = stages_of(traced, self.linears) if traced else []
        """The layers in the order in which they run, grouped by input. Float ones are there too."""
        self._residuals = residuals_of(traced) if traced else {}
        self._cache = OutputCache(module, self.stages, self._budget)

    @cached_property
    def folds(self) -> list[Fold]:
        """The places where channel scales can be folded without changing the block's outputs."""
        folds, unreached = find_folds(self.name, self.module, self.stages, self._trace)
        in_float = not any(linear.precision for linear in self.linears)
        missed = [linear for linear in unreached if linear.precision or in_float]
        self.note("Not scaled by channel, as no norm or layer before them can absorb the scales", missed)
        return folds

    @cached_property
    def neurons(self) -> list[Neurons]:
        """The channels that can be put in any order."""
        return find_neurons(self.stages, self._trace)

    def note(self, text: str, linears: Collection[LoadedLinear]) -> None:
        if linears:
            self.notes.setdefault(text, []).extend(linear.name for linear in linears)

    def scale(self, fold: Fold, scales: torch.Tensor) -> torch.Tensor:
        """Divides the readers' inputs by `fold.size` positive scales, and returns the slightly rounded ones it used."""
        assert all(each is None or each.levels is None for each in (fold.layer, *fold.readers)), "fold, then set"
        scales = fold.storable(ranks.gathered(scales, scales.device)[0], fold.readers[0].dtype)
        fold.apply(scales)
        self._forget_runs()
        return scales

    def reorder(self, found: Sequence[Neurons], choose: Callable[[LoadedLinear], torch.Tensor]) -> None:
        """`choose` gives the order of a reader's inputs. The ranks share that work."""
        own = {each.reader.name: choose(each.reader) for each in ranks.share(found)}
        orders = ChainMap(*ranks.gathered(own, self.linears[0].weight.device))
        for neurons in found:
            assert all(each.levels is None for each in (*neurons.sources, neurons.reader)), "reorder, then set"
            neurons.reorder(orders[neurons.reader.name])
        self._forget_runs()

    def set(self, linear: LoadedLinear, levels: torch.Tensor, scales: torch.Tensor) -> None:
        """Quantizes a layer. The levels are those of `linear.format`, and the scales are storable in it."""
        linear.levels = linear.format.element.compact(levels.detach()).contiguous()
        linear.scales = scales.detach().contiguous()
        self._cache.forget([linear])

    def exchange(self, solved: Collection[LoadedLinear]) -> None:
        """Gives every rank the layers that each has quantized alone, and the notes about them."""
        own = {linear.name: (linear.levels, linear.scales) for linear in solved if linear.levels is not None}
        for layers, notes in ranks.gathered((own, self.notes), self.linears[0].weight.device):
            for linear in (each for each in self.linears if each.name in layers and each.levels is None):
                self.set(linear, *layers[linear.name])
            self.notes |= {text: list(dict.fromkeys(self.notes.get(text, []) + names)) for text, names in notes.items()}

    def set_static_scales(self, inputs: Mapping[LoadedLinear, torch.Tensor], cache: Mapping[str, Cached]) -> None:
        for linear, scale in inputs.items():
            linear.input_scale = scale
        self.cache_scales = dict(cache)
        self._cache.forget(self.linears)

    def quantized_rows(
        self, layers: Sequence[LinearLayer]
    ) -> Iterator[tuple[LinearLayer, LoadedLinear, torch.Tensor, torch.Tensor]]:
        """Each quantized layer of the files, the layer in memory that it is a part of, and its levels and scales."""
        linears = {(f"{self.name}.{linear.parameter}", linear.expert): linear for linear in self.linears}
        for layer in layers:
            linear = linears.get((layer.parameter, layer.stored.expert))
            if linear and linear.levels is not None and linear.scales is not None:
                yield layer, linear, linear.levels[layer.stored.rows], linear.scales[layer.stored.rows]

    def observe(self, linears: Collection[LoadedLinear], samples: Sequence[int] | None = None) -> Iterator[LayerInputs]:
        """Yields these layers' inputs in the working stream, by sample. The block stops at the last of them.

        A routed expert that few tokens choose is also shown some that went elsewhere.
        """
        for sample in range(self.samples) if samples is None else samples:
            observed = LayerInputs({}, {})
            with lending_tokens(self.module, linears, self.samples * ranks.count()) as lent, suppress(Finished):
                self._run_working(sample, {}, set(linears), observed)
            for linear, inputs in lent.items():
                observed.inputs[linear] = torch.cat([observed.inputs.get(linear, inputs[:0]), inputs])
            yield observed

    def run(self, sample: int, weights: Mapping[LoadedLinear, torch.Tensor] | None = None) -> torch.Tensor:
        """The working stream's output. `weights` stand in for those layers' own, and gradients reach them."""
        return self._run_working(sample, weights or {}, set(), LayerInputs({}, {}))

    def target(self, sample: int) -> torch.Tensor:
        """The float model's output."""
        return self._run_float(sample)[1]

    def observe_float(self, sample: int) -> LayerInputs:
        """The layers' inputs in the float stream, except routed experts', whose tokens differ between the streams."""
        return self._run_float(sample)[0]

    def _trace(self) -> Trace:
        assert self._inputs is not None
        return trace(self.module, self.linears, self._inputs.probe)

    def _forget_runs(self) -> None:
        self._float_runs.clear()
        self._cache.forget(self.linears)
        self._budget.release("float")

    def _run_working(
        self,
        sample: int,
        weights: Mapping[LoadedLinear, torch.Tensor],
        watched: Collection[LoadedLinear],
        observed: LayerInputs,
    ) -> torch.Tensor:
        assert self._inputs is not None
        norms: dict[str, Call] = {}

        def matmul(linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if linear in watched:
                self._record(observed, linear, inputs, norms)
                if len(observed.inputs) == len(watched):
                    raise Finished
            if linear not in weights and (linear.levels is None or linear.is_foreign):
                return linear.apply(inputs, linear.weight, bias)
            weight = weights[linear] if linear in weights else linear.current_weight()
            return linear.apply(linear.rounded_inputs(inputs), weight, bias)

        with (
            self._cache.replaying(sample, self.linears if weights else watched),
            watching_norms(self._norms, norms),
            tapping(self.module, self._rounded_cache) if self.cache_scales else nullcontext(),
            Intercepting(self.linears, matmul),
        ):
            return self._inputs.working[sample].through(self.module)

    def _rounded_cache(self, attention: str, *cached: torch.Tensor) -> Cached:
        return rounded_cache(self.cache_scales[attention], *cached)

    def _run_float(self, sample: int) -> tuple[LayerInputs, torch.Tensor]:
        assert self._inputs is not None
        if sample in self._float_runs:
            return self._float_runs[sample]
        observed = LayerInputs({}, {})
        norms: dict[str, Call] = {}

        def matmul(linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if linear.expert is None:
                self._record(observed, linear, inputs, norms)
            return linear.apply(inputs, linear.weight, bias)

        with torch.no_grad(), watching_norms(self._norms, norms), Intercepting(self.linears, matmul):
            output = self._inputs.float[sample].through(self.module)
        if self._budget.take("float", [output, *observed.inputs.values(), *observed.residuals.values()]):
            self._float_runs[sample] = observed, output
        return observed, output

    def _record(
        self, observed: LayerInputs, linear: LoadedLinear, inputs: torch.Tensor, norms: Mapping[str, Call]
    ) -> None:
        if inputs.numel():
            observed.inputs[linear] = rows(inputs)
        if (norm := self._residuals.get(linear)) is not None and norm in norms:
            observed.residuals[linear] = norms[norm].inputs
