import pytest
import torch

from np_cli.targets.vllm.lazy_weights import LazyWeight

VALUES = torch.arange(4 * 12 * 16.0).view(4, 12, 16)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("cut", "read"),
    [
        (lambda each: each[1].narrow(0, 6, 6), 96),
        (lambda each: each[1].narrow(1, 4, 4).T, 48),
        (lambda each: each.chunk(2, 1)[1].unbind()[2].unsqueeze(0), 96),
        (lambda each: each[:, :, 8:12].permute(0, 2, 1).contiguous(), 192),
        (lambda each: each[0, 1::2].to(torch.bfloat16), 176),
        (lambda each: each[0].view(3, 4, 16)[:, 1].reshape(-1), 144),
        (lambda each: each.flatten()[10:30], 768),  # no box holds it
        (lambda each: torch.cat([each[0, :2], each[1, :2]]).data, 64),
    ],
)
def test_a_view_reads_only_its_own_box(cut, read, mode):
    counts = []

    def reader(*spans):
        counts.append(VALUES[spans].numel())
        return VALUES[spans].clone()

    expected = cut(VALUES)
    with mode():
        found = torch.empty_like(expected).copy_(cut(LazyWeight.of(VALUES.shape, reader)))
    assert torch.equal(found, expected) and sum(counts) == read


def test_a_copy_to_the_meta_device_reads_nothing():
    assert torch.empty(2, 16, device="meta").copy_(LazyWeight.of((12, 16), None)[:2]).is_meta
