import pytest
import torch

from np_cli.formats.floats import E2M1, E4M3
from np_cli.formats.ggml import IQ4_NL, Q2_K
from np_cli.formats.integers import INT4, INT8
from np_cli.quantize.llm import feedback
from np_cli.quantize.llm.feedback import round_in_turn
from tests.devices import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [32, 5])
@pytest.mark.parametrize("element", [INT4, INT8, E2M1, E4M3, IQ4_NL.element, Q2_K.element], ids=str)
def test_each_row_is_rounded_after_the_errors_before_it(device, element, rows):
    generator = torch.Generator().manual_seed(0)
    weights, steps = torch.randn(2, rows, 70, generator=generator)
    weights, coupling = weights * steps * element.highest / 2, torch.randn(rows, rows, generator=generator).T / 8
    errors = weights.clone().to(device)
    levels = round_in_turn(element, errors.clone(), steps.to(device), errors, coupling.to(device)).cpu()
    assert errors.cpu().allclose(weights - levels * steps, atol=1e-3)
    expected = element.round_((weights + coupling.tril(-1) @ errors.cpu()) / steps)
    assert levels.equal(expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_has_the_kernel():
    assert feedback._kernel(INT4, torch.device("cuda:0"))
