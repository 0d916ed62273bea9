"""How much the model's KL divergence grows with an error in each weight, from one pass of its gradients.

A layer's curvature is taken to be the product of one for its outputs and one for its inputs, as in K-FAC.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from np_cli.formats.format import Format
from np_cli.progress import Progress
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.coupling import OutputCurvature
from np_cli.quantize.llm.gradients import GradientPass
from np_cli.quantize.llm.layers import table_names
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.structure import rows

COUPLED_OUTPUTS = 1024  # the most in one block of an output curvature; a few thousand tokens cannot tell of more
_OUTPUT_DAMPING = 0.8  # of each output's own curvature; with less, the outputs fit those tokens' accidents
_LEAST_GAIN = 0.075  # of a layer's error; chance alone seems to gain about 0.05


@dataclass
class Curvature:
    """Errors E in a weight, [outputs, inputs], add about `sum(outputs * diag(E @ inputs @ E.T))` to the KLD."""

    outputs: torch.Tensor  # it sums to 1; of all routed experts in turn, which share `inputs`
    inputs: torch.Tensor
    tokens: float  # how many tokens of equal weight `inputs` is worth
    input_errors: Mapping[Format, float]  # what rounding the layer's inputs to each format adds to the KLD


@dataclass
class _Sums:
    """A weight's sums over the tokens, each of which counts by the squared size of its gradient."""

    input_formats: Collection[Format]
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)  # by expert
    inputs: torch.Tensor | float = 0.0
    sizes: list[torch.Tensor] = field(default_factory=list)
    input_errors: dict[Format, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, inputs: torch.Tensor, squares: torch.Tensor, expert: int = 0) -> None:
        """`squares` are of the gradients of the outputs."""
        self.add_rows(inputs * squares.sum(dim=1, keepdim=True).sqrt(), squares.sum(dim=0), expert)

    def add_rows(self, weighted: torch.Tensor, outputs: torch.Tensor, expert: int = 0) -> None:
        self.outputs[expert] = self.outputs.get(expert, 0) + outputs
        self.inputs = (weighted.T @ weighted).add_(self.inputs)
        self.sizes.append(weighted.square().sum(dim=1))

    def add_input_errors(self, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        for format in self.input_formats:
            if inputs.shape[1] % format.row_multiple == 0:
                self.input_errors[format] += float(
                    (format.rounded_inputs(inputs) - inputs).mul_(gradients).square().sum()
                )

    def curvature(self, weight: torch.Tensor, tokens: int) -> Curvature:
        nothing = torch.zeros_like(next(iter(self.outputs.values())))
        outputs = torch.cat(
            [self.outputs.get(expert, nothing) for expert in range(len(weight) if weight.ndim == 3 else 1)]
        )
        sizes = torch.cat(self.sizes).double()
        worth = float((sizes.sum().square() / sizes.square().sum()).nan_to_num(1))
        errors = {format: error / (2 * tokens) for format, error in self.input_errors.items()}
        assert isinstance(self.inputs, torch.Tensor)
        return Curvature((outputs / outputs.sum()).nan_to_num(0), self.inputs.div_(2 * tokens), worth, errors)


def wants_outputs(source: Source, settings: LlmSettings) -> bool:
    """Whether the algorithm uses output curvatures. An encoder's samples have no labels to draw."""
    return settings.uses_gradients and not source.model.config.is_encoder_decoder


def curvatures(
    source: Source,
    samples: Sequence[Sample],
    scratch: Path,
    progress: Progress,
    *,
    of_tables: bool = True,
    of_blocks: bool = False,
    input_formats: Collection[Format] = (),
    outputs: Path | None = None,
) -> Iterator[tuple[str, Curvature]]:
    """Yields the weights' names and curvatures that are asked for: the blocks' from the last, and then the tables'.

    The folder `outputs` gets a file for each block, with each layer's `output_curvature`.
    """
    model, backward = source.model, GradientPass(source, samples, scratch, progress)
    names, embedding, head = table_names(model), _Sums(input_formats), _Sums(input_formats)
    tables = [layer for layer in source.plan.layers if layer.name in names]
    sums, coupled = defaultdict[str, _Sums](partial(_Sums, input_formats)), dict[str, torch.Tensor]()

    def watch_head(inputs: torch.Tensor, gradients: torch.Tensor, odds: torch.Tensor) -> None:
        """The head's sums are exact, over all labels by their probability."""
        found = head if tables[1:] else embedding
        found.add(inputs, odds.mul_(1 - odds))
        found.add_input_errors(inputs, gradients)

    def watch(linear: LoadedLinear, inputs: torch.Tensor, results: torch.Tensor) -> None:
        if of_blocks:
            found, tokens = sums[linear.parameter], rows(inputs.detach())
            results.register_hook(lambda gradient: found.add(tokens, rows(gradient).square(), linear.expert or 0))
            inputs.register_hook(lambda gradient: found.add_input_errors(tokens, rows(gradient)))
        if outputs and linear.precision and linear.expert is None:
            results.register_hook(partial(_add_outputs, coupled, linear))

    backward.through_head(watch_head if of_tables else None)
    for block in backward.through_blocks(watch):
        while sums:
            path, found = sums.popitem()
            yield f"{block}.{path}", found.curvature(model.get_parameter(f"{block}.{path}"), backward.tokens)
        if outputs:
            damped = ((path, _damped(ranks.summed_(coupled.pop(path)))) for path in sorted(coupled))
            kept = {path: each for path, each in damped if OutputCurvature.of_neighbours(each).gain > _LEAST_GAIN}
            if ranks.own() == 0:
                outputs.mkdir(parents=True, exist_ok=True)
                save_file(kept, outputs / block)
    if of_tables:
        for window, gradients in zip(backward.windows, backward.to_embedding(), strict=True):
            # A row's error is its token's error, so the gradients take the place of a linear layer's inputs.
            counts = torch.bincount(window["input_ids"].flatten().cpu(), minlength=tables[0].shape[0])
            embedding.add_rows(gradients, counts.to(gradients))
        for layer, found in zip(tables, (embedding, head), strict=False):
            yield layer.parameter, found.curvature(model.get_parameter(layer.parameter), backward.tokens)


def _add_outputs(sums: dict[str, torch.Tensor], linear: LoadedLinear, gradients: torch.Tensor) -> None:
    """A token counts by its gradient's size and not by the square, or a few tokens would decide."""
    gradients, count = rows(gradients).nan_to_num(0, 0, 0), len(linear.weight)
    size = next(size for size in range(min(count, COUPLED_OUTPUTS), 0, -1) if count % size == 0)
    tempered = gradients / gradients.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-15)
    blocks = tempered.unflatten(1, (-1, size)).transpose(0, 1)
    sums[linear.parameter] = (blocks.mT @ blocks).add_(sums.get(linear.parameter, 0))


def _damped(curvature: torch.Tensor) -> torch.Tensor:
    diagonal = curvature.diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + _OUTPUT_DAMPING).add_(1e-3 * diagonal.mean() + 1e-30)
    return curvature.div_(diagonal.mean())
