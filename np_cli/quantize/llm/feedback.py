"""Error feedback's inner loop: rounding a few rows in turn, each after the errors of those before it."""

from importlib.util import find_spec

import torch

from np_cli.formats.element import Element

RUN = 32  # rows that are rounded between two updates of all the others
_HAS_TRITON = find_spec("triton") is not None  # it comes with torch's GPU builds for Linux


def round_in_turn(
    element: Element, wanted: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, coupling: torch.Tensor
) -> torch.Tensor:
    """Each row's levels, which are nearest to `(wanted[i] + coupling[i, :i] @ errors[:i]) / steps[i]`.

    What a row is rounded to is then subtracted from its `errors`. `wanted` is overwritten.
    """
    if wanted.is_cuda and _HAS_TRITON:
        from np_cli.quantize.llm.feedback_kernel import launch

        return launch(element, wanted, steps, errors, coupling)
    done, round_ = errors.T, element.round_
    for row, feedback, step, error in zip(wanted, coupling.tril(-1), steps, errors, strict=True):
        error.addcmul_(round_(row.addmv_(done, feedback).div_(step)), step, value=-1)
    return wanted
