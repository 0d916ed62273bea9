"""Rounding the embedding and the output head, a few rows at a time.

Every calibrated algorithm rounds them by GPTQ's error feedback, since they lie in no block and no scale folds into
them. Their Hessian is the curvature of the model's KL divergence, which for a shared weight covers both of its uses.
"""

import torch

from np_cli.quantize.llm import solver
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.curvature import Curvature
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import GptqParameters, Parameters

_WEIGHTS_AT_ONCE = 1 << 22


def round_table(block: LoadedBlock, linear: LoadedLinear, curvature: Curvature | None, parameters: Parameters) -> None:
    """Without a curvature, it rounds to nearest."""
    format, precision = linear.format, linear.weight_precision
    own = parameters if isinstance(parameters, GptqParameters) else GptqParameters()
    problem = curvature and solver.factorize(curvature.inputs.clone(), curvature.tokens, own, None, [precision])
    if curvature and not problem:
        block.note(solver.SINGULAR, [linear])
    all_levels, all_scales = [], []
    for piece in linear.weight.split(
        max(1, _WEIGHTS_AT_ONCE * (1 if linear.weight.is_cpu else 16) // linear.weight.shape[1])
    ):
        if problem:
            weights = piece.float().T.contiguous()
            scales = solver.first_scales(weights, precision, problem)
            levels, scales = solver.solve(weights, scales, problem, precision, own.sweeps)
            levels = levels.T
        else:
            scales = format.scales(piece.float(), precision.weight_range)
            levels = format.levels(piece.float(), scales)
        all_levels.append(format.element.compact(levels))
        all_scales.append(scales)
    block.set(linear, torch.cat(all_levels), torch.cat(all_scales))
