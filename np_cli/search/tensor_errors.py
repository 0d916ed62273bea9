"""An estimate of what each tensor would add to a model's KL divergence in each type, without quantizing the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from np_cli.formats.precision import Precision
from np_cli.progress import Progress
from np_cli.quantize.llm.curvature import Curvature, curvatures, wants_outputs
from np_cli.quantize.llm.settings import Algorithm, GptqParameters, LlmSettings
from np_cli.quantize.llm.solver import factorize
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample

_ROWS = 48  # of each tensor, drawn by how much they matter

Errors = dict[str, dict[Precision | None, float]]


@torch.no_grad()
def estimate_errors(
    source: Source,
    settings: LlmSettings,
    options: Mapping[str, Sequence[Precision | None]],
    samples: Sequence[Sample],
    scratch: Path,
    progress: Progress,
) -> tuple[Errors, dict[str, Curvature], Path | None]:
    """The error of each option of each weight, the curvatures of the tables, and the folder of the layers' outputs'."""
    layers = {layer.parameter: layer for layer in source.plan.layers}
    formats = {each.activations for offered in options.values() for each in offered if each and each.activations}
    errors, tables, outputs = Errors(), {}, scratch / "outputs" if wants_outputs(source, settings) else None
    for name, curvature in curvatures(
        source,
        samples,
        scratch,
        progress,
        of_blocks=any(layers[name].block for name in options),
        input_formats=formats,
        outputs=outputs,
    ):
        is_table = layers[name].block is None
        if is_table:
            tables[name] = curvature
        if name in options:
            weight = source.weights.read(name)
            weight = weight.T if layers[name].is_conv1d else weight.flatten(0, -2)
            feeds_back = settings.algorithm is Algorithm.GPTQ or (is_table and settings.algorithm is not Algorithm.RTN)
            errors[name] = _errors(weight, curvature, options[name], feeds_back)
    return errors, tables, outputs


def _errors(
    weight: torch.Tensor, curvature: Curvature, options: Sequence[Precision | None], feeds_back: bool
) -> dict[Precision | None, float]:
    """With error feedback, an input's rounding error costs only what the later inputs cannot make up for."""
    costs = curvature.inputs.diagonal()
    if feeds_back and (problem := factorize(curvature.inputs.clone(), curvature.tokens, GptqParameters())):
        costs = problem.costs
    evenly = (torch.arange(_ROWS) + 0.5) / _ROWS
    drawn = torch.searchsorted(curvature.outputs.cpu().cumsum(0), evenly).clamp_(max=len(weight) - 1)
    rows, errors = weight[drawn].to(costs), dict.fromkeys(options, 0.0)
    for each in filter(None, options):
        rounded = each.weights.rounded(rows, each.weights.scales(rows, each.weight_range, costs))
        of_inputs = curvature.input_errors.get(each.activations, 0.0) if each.activations else 0.0
        errors[each] = float((rounded.sub_(rows).square_() @ costs).mean()) + of_inputs
    return errors
