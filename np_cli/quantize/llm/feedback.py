"""Error feedback's inner loop: rounding a few rows in turn, each after the errors of those before it."""

from collections.abc import Callable
from functools import cache

import torch

from np_cli.formats.element import Element

RUN = 32  # rows that are rounded between two updates of all the others


def round_in_turn(
    element: Element, wanted: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, coupling: torch.Tensor
) -> torch.Tensor:
    """Each row's levels, which are nearest to `(wanted[i] + coupling[i, :i] @ errors[:i]) / steps[i]`.

    What a row is rounded to is then subtracted from its `errors`. `wanted` is overwritten.
    """
    if wanted.is_cuda and (launch := _kernel(element, wanted.device)):
        return launch(element, wanted, steps, errors, coupling)
    return _in_torch(element, wanted, steps, errors, coupling)


def _in_torch(
    element: Element, wanted: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, coupling: torch.Tensor
) -> torch.Tensor:
    done, round_ = errors.T, element.round_
    for row, feedback, step, error in zip(wanted, coupling.tril(-1), steps, errors, strict=True):
        error.addcmul_(round_(row.addmv_(done, feedback).div_(step)), step, value=-1)
    return wanted


@cache
def _kernel(element: Element, device: torch.device) -> Callable[..., torch.Tensor] | None:
    """None where Triton is missing, lacks the C compiler that it needs, or disagrees with torch in a trial."""
    try:
        from np_cli.quantize.llm.feedback_kernel import launch

        trial = torch.randn(4, RUN, RUN, generator=torch.Generator().manual_seed(0)).to(device)
        trial[3] /= RUN
        torch.testing.assert_close(launch(element, *trial.clone()), _in_torch(element, *trial))
    except Exception as error:
        print(f"Rounding without the GPU kernel: {error!r}")  # into the step's log
        return None
    return launch
