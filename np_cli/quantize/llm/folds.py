"""Where the channel scales of AWQ and SmoothQuant can be folded, so that the block computes what it did before.

A candidate comes from the trace. It counts only if scaling by random powers of two leaves the block's outputs alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.structure import BlockStage, Trace


@dataclass(frozen=True, eq=False)
class Fold:
    """A source's `size` outputs are divided by scales, and the readers' input columns are multiplied by them."""

    source: str  # a norm's or a layer's name
    readers: tuple[LoadedLinear, ...]  # float ones too, such as a router
    channels: torch.Tensor  # for each of the readers' inputs, the source's output; grouped-query heads repeat them
    gain: torch.Tensor  # a view of the norm's weight, or of the layer's rows
    bias: torch.Tensor | None
    offset: float = 0.0  # 1 for a norm that multiplies by 1 + weight
    layer: LoadedLinear | None = None  # the source, unless that is a norm
    rows: slice | None = None  # of that layer

    @property
    def size(self) -> int:
        return len(self.gain)

    def pooled(self, statistic: torch.Tensor, how: str = "mean") -> torch.Tensor:
        """Reduces a statistic of the readers' input channels to one value for each scale, by "mean" or "amax"."""
        return statistic.new_zeros(self.size).scatter_reduce(0, self.channels, statistic, how, include_self=False)

    def storable(self, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The nearest scales that leave a norm's weight exact in `dtype`, so that saving it changes nothing."""
        if self.layer is not None:
            return scales
        before = self.gain + self.offset
        nearest = before / ((before / scales - self.offset).to(dtype).float() + self.offset)
        return torch.where(nearest.isfinite() & (nearest > 0), nearest, 1)

    def apply(self, scales: torch.Tensor) -> None:
        if self.layer is None:
            self.gain.add_(self.offset).div_(scales).sub_(self.offset)
        else:
            self.gain.div_(scales[:, None])
            if self.layer.output_curvature:
                self.layer.output_curvature.divide_outputs(scales, self.rows)
        if self.bias is not None:
            self.bias.div_(scales)
        for reader in self.readers:
            reader.weight.mul_(scales[self.channels])


def find_folds(
    name: str, module: torch.nn.Module, stages: Sequence[BlockStage], retrace: Callable[[], Trace]
) -> tuple[list[Fold], list[LoadedLinear]]:
    """The folds in the order in which they run, and the layers that none reaches."""
    traced = retrace()
    folds: list[Fold] = []
    unreached: list[LoadedLinear] = []
    for index, stage in enumerate(stages):
        if any(stage[0][0] in fold.readers for fold in folds):
            continue
        candidates = [*_into_norms(name, module, stage, stages, traced), *_into_layers(module, stage, stages[:index])]
        if found := next((each for each in candidates if _keeps_outputs(each, traced, retrace)), None):
            folds += found
        else:
            unreached += [linear for group in stage for linear in group]
    return folds, unreached


def _into_norms(
    name: str, module: torch.nn.Module, stage: BlockStage, stages: Sequence[BlockStage], traced: Trace
) -> Iterator[list[Fold]]:
    def reads(stage: BlockStage, outputs: torch.Tensor) -> bool:
        token = next(traced.linears[group[0]].inputs[0] for group in stage if group[0] in traced.linears)
        return token.shape == outputs.shape[1:] and bool((outputs == token).all(dim=1).any())

    for path, call in traced.norms.items():
        norm = module.get_submodule(path)
        if norm.weight.shape == call.outputs.shape[1:] and reads(stage, call.outputs):
            reading = [each for each in stages if reads(each, call.outputs)]
            readers = tuple(linear for each in reading for group in each for linear in group)
            channels = torch.arange(len(norm.weight), device=norm.weight.device)
            for offset in (0.0, 1.0):
                yield [Fold(f"{name}.{path}", readers, channels, norm.weight, norm._parameters.get("bias"), offset)]


def _into_layers(module: torch.nn.Module, stage: BlockStage, earlier: Sequence[BlockStage]) -> Iterator[list[Fold]]:
    """Candidate folds into an earlier layer's rows, or into one part of a fused layer. Experts are tried together."""
    reader = stage[0][0]
    width = reader.weight.shape[1]
    for before in reversed(earlier):
        for position, source in reversed(list(enumerate(before[0]))):
            if len(before) != len(stage) or source.parent != reader.parent or source.is_foreign:
                continue
            count = len(source.weight)
            values = (count - width) // 2  # of a fused query, key and value
            for start, stop in dict.fromkeys([(0, count), (count - width, count), (count - values, count), (0, width)]):
                if not 0 <= start < stop <= count or width % (stop - start):
                    continue
                for channels in _channel_maps(module.get_submodule(reader.parent), stop - start, width):
                    yield [
                        _into_rows(sources[position], slice(start, stop), readers, channels.to(reader.weight.device))
                        for sources, readers in zip(before, stage, strict=True)
                    ]


def _into_rows(source: LoadedLinear, span: slice, readers: tuple[LoadedLinear, ...], channels: torch.Tensor) -> Fold:
    bias = None if source.bias is None else source.bias[span]
    return Fold(source.name, readers, channels, source.weight[span], bias, layer=source, rows=span)


def _channel_maps(parent: torch.nn.Module, size: int, width: int) -> Iterator[torch.Tensor]:
    """Candidates for `Fold.channels`. Grouped-query heads repeat, and any integer attribute may be their size."""
    numbers = {value for value in vars(parent).values() if type(value) is int and value > 0 and size % value == 0}
    for head in sorted(numbers, reverse=True) if size < width else [size]:
        yield torch.arange(size).view(-1, head).repeat_interleave(width // size, dim=0).flatten()


def _keeps_outputs(folds: list[Fold], traced: Trace, retrace: Callable[[], Trace]) -> bool:
    generator = torch.Generator().manual_seed(0)
    scales = (2.0 ** torch.randint(-2, 3, (folds[0].size,), generator=generator)).to(folds[0].gain.device)
    tensors = [each for fold in folds for each in (fold.gain, fold.bias) if each is not None]
    vectors = [(each, each.clone()) for each in tensors if each.ndim == 1]
    for fold in folds:
        fold.apply(scales)
    changed = retrace()
    for fold in folds:
        fold.apply(1 / scales)  # powers of two restore a matrix to the bit, with no copy kept
    for vector, original in vectors:
        vector.copy_(original)
    return changed.agrees_with(traced, (reader for fold in folds for reader in fold.readers))
