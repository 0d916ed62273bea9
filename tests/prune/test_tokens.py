import numpy as np
import onnx
import pytest
import torch

from np_cli.errors import SettingError
from np_cli.models.onnx.ranking import ranked_outputs
from np_cli.prune.settings import Method
from tests.prune.graphs import ENDS, HEADS, WIDTH, built, encoder, fitted, sites_of
from tests.quantize.graph.harness import Arrays, normal, quantize, run, snr

TOKENS = 21


def token_merging(source, x, counts, end):
    """The paper's algorithm on one sample, with a list of the original tokens that each token stands for."""
    w = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(source).graph.initializer}
    x, groups, first = torch.tensor(x), [[at] for at in range(TOKENS)], int(end == "class token")
    for at in range(3):
        n = torch.layer_norm(x, [WIDTH])
        q, k, v = ((n @ w[f"w{p}{at}"] + w[f"b{p}{at}"]).view(len(x), HEADS, -1).transpose(0, 1) for p in "qkv")
        sizes = torch.tensor([float(len(each)) for each in groups])
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, sizes.log()[None])
        x = x + mixed.transpose(0, 1).flatten(1) @ w[f"wo{at}"]
        if at < len(counts) and counts[at] < len(x):
            keys = torch.nn.functional.normalize(k.mean(0))
            closeness, partners = (keys[first::2] @ keys[first + 1 :: 2].T).max(1)
            order, sums = closeness.argsort(descending=True).tolist(), x * sizes[:, None]
            for each in order[: len(x) - counts[at]]:
                going, partner = first + 2 * each, first + 1 + 2 * partners[each]
                sums[partner] += sums[going]
                groups[partner] = groups[partner] + groups[going]
            staying = [
                *range(first),
                *range(first + 1, len(x), 2),
                *(first + 2 * e for e in order[len(x) - counts[at] :]),
            ]
            x, groups = torch.stack([sums[each] / len(groups[each]) for each in staying]), [groups[e] for e in staying]
        hidden = torch.nn.functional.gelu(torch.layer_norm(x, [WIDTH]) @ w[f"w1{at}"] + w[f"b1{at}"])
        x = x + hidden @ w[f"w2{at}"] + w[f"b2{at}"]
    whole = x[[next(at for at, each in enumerate(groups) if token in each) for token in range(TOKENS)]]
    return {"class token": whole[0], "mean": whole.mean(0), "tokens": whole}[end] @ w["wy"]


@pytest.mark.parametrize("end", ENDS)
def test_tokens_are_merged_as_the_paper_merges_them_in_each_sample_of_a_batch(tmp_path, end):
    source, x = encoder(tmp_path, end=end, tokens=TOKENS, depth=3), normal(3, TOKENS, WIDTH, seed=1)
    pruner = fitted(source, {"x0": normal(4, TOKENS, WIDTH)}, [Method.TOKENS])
    points = sites_of(pruner, Method.TOKENS)
    assert len(points) == (2 if end == "class token" else 3)
    for counts in ([15, 9, 9], [21, 13, 8]):
        [found] = run(path := built(pruner, dict(zip(points, counts, strict=False)), source), {"x0": x})
        expected = [token_merging(source, each, counts[: len(points)], end) for each in x]
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert not ranked_outputs(path)


@pytest.mark.parametrize("seed", range(3))
def test_merging_goes_with_any_other_plan_and_with_quantizing(tmp_path, seed):
    generator, inputs = np.random.default_rng(seed), {"x0": normal(8, TOKENS, WIDTH)}
    source = encoder(tmp_path, ["joined", "timm", "apart"][seed], "gated", [*ENDS][seed], TOKENS, depth=3)
    pruner = fitted(source, inputs)
    plan = {site: int(generator.choice(list(errors))) for site, errors in pruner.errors.items()}
    quantized = quantize(built(pruner, plan, source), Arrays.of(**inputs))
    assert sites_of(pruner, Method.TOKENS) and quantized.snr() > 12 and quantized.operators()["TopK"]
    assert quantized.operators()["MultiHeadAttention"] + quantized.operators()["QAttention"] == 3


def test_the_estimated_error_finds_the_tokens_that_are_twins(tmp_path):
    source, x = encoder(tmp_path, end="mean", tokens=16), normal(8, 8, WIDTH).repeat(2, axis=1)
    pruner = fitted(source, {"x0": x}, [Method.TOKENS])
    first = sites_of(pruner, Method.TOKENS)[0]
    assert pruner.errors[first][14] < 1e-9
    assert snr(run(source, {"x0": x}), run(built(pruner, {first: 8}, source), {"x0": x})) > 100


def test_tokens_that_a_mask_tells_apart_are_not_merged(tmp_path):
    inputs = {"x0": normal(4, TOKENS, WIDTH), "mask": np.ones((4, TOKENS), bool)}
    with pytest.raises(SettingError, match="find nothing"):
        fitted(encoder(tmp_path, tokens=TOKENS, masked=True), inputs, [Method.TOKENS])
