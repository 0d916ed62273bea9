"""Redundancy that is planted in a model must be found, and removing it must change nothing."""

import numpy as np
import onnx
import pytest

from np_cli.errors import SettingError
from np_cli.prune.settings import Method
from tests.prune.graphs import (
    ENDS,
    FFNS,
    PROJECTIONS,
    WIDTH,
    bottleneck,
    built,
    encoder,
    fitted,
    multiply_adds,
    sites_of,
)
from tests.quantize.graph.harness import normal, run, snr, write_model


def texts(count, length, seed=0):
    lengths = np.random.default_rng(seed).integers(2, length + 1, count)
    return {"x0": normal(count, length, WIDTH, seed=seed), "mask": np.arange(length) < lengths[:, None]}


@pytest.mark.parametrize(("projections", "ffn"), list(zip(PROJECTIONS, FFNS, strict=True)))
def test_heads_and_neurons_that_nothing_reads_go_first_however_they_are_spelt(tmp_path, projections, ffn):
    def silence(weights):
        for at in range(2):
            weights[f"wo{at}"][8 * at + 8 : 8 * at + 16] = weights[f"w2{at}"][at::2] = 0

    source = encoder(tmp_path, projections, ffn, masked=True, edit=silence)
    pruner = fitted(source, texts(16, 7), [Method.HEADS, Method.NEURONS])
    plan = dict.fromkeys(sites_of(pruner, Method.HEADS), 3) | dict.fromkeys(sites_of(pruner, Method.NEURONS), 32)
    path, other = built(pruner, plan, source), texts(3, 11, seed=1)
    assert len(plan) == 4 and snr(run(source, other), run(path, other)) > 100
    share = multiply_adds(path, texts(1, 7)) / multiply_adds(source, texts(1, 7))
    assert pruner.kept_share(plan) == pytest.approx(share) and share < 0.7


@pytest.mark.parametrize("depthwise", [False, True])
def test_channels_that_nothing_reads_go_first(tmp_path, depthwise):
    def silence(weights):
        weights["w3"][:, ::2] = 0

    source = bottleneck(tmp_path, depthwise, silence)
    pruner = fitted(source, {"x0": normal(16, 16, 6, 6)}, [Method.CHANNELS])
    path, other = (
        built(pruner, {sites_of(pruner, Method.CHANNELS)[0 if depthwise else 1]: 16}, source),
        {"x0": normal(2, 16, 9, 7)},
    )
    assert snr(run(source, other), run(path, other)) > 100
    assert multiply_adds(path, other) < 0.9 * multiply_adds(source, other)


def test_a_neuron_with_a_twin_is_made_up_for_by_the_refit(tmp_path):
    def twins(weights):
        weights["w10"][:, 32:], weights["b10"][32:] = weights["w10"][:, :32], weights["b10"][:32]

    source, other = encoder(tmp_path, end="tokens", depth=1, edit=twins), {"x0": normal(4, 9, WIDTH, seed=1)}
    pruner = fitted(source, {"x0": normal(64, 9, WIDTH)}, [Method.NEURONS])
    path = built(pruner, dict.fromkeys(pruner.whole, 32), source)
    [kept] = (each for each in onnx.load(path).graph.initializer if list(each.dims) == [32] and "kept" in each.name)
    assert len(set(onnx.numpy_helper.to_array(kept).tolist())) >= 31  # one of nearly each pair
    assert snr(run(source, other), run(path, other)) > 22


@pytest.mark.parametrize("name", ["w2", "w4"])
def test_a_convolution_of_low_rank_is_factored_exactly(tmp_path, name):
    def flatten(weights):
        weights[name] = np.einsum("or,rihw->oihw", normal(32, 8) / 3, weights[name][:8])

    source, other = bottleneck(tmp_path, edit=flatten), {"x0": normal(2, 16, 9, 7)}
    pruner = fitted(source, {"x0": normal(16, 16, 8, 8)}, [Method.LOW_RANK])
    [site] = (each for each in pruner.whole if each.layer.weight.source.name == name)
    assert snr(run(source, other), run(built(pruner, {site: 8}, source), other)) > 80


@pytest.mark.parametrize("name", ["w10", "w20"])
def test_a_linear_layer_of_low_rank_is_factored_exactly_on_either_side(tmp_path, name):
    def flatten(weights):
        weights[name] = weights[name][:, :8] @ normal(8, weights[name].shape[1]) / 3

    source, other = encoder(tmp_path, end="tokens", depth=1, edit=flatten), {"x0": normal(2, 5, WIDTH, seed=1)}
    pruner = fitted(source, {"x0": normal(32, 9, WIDTH)}, [Method.LOW_RANK])
    [site] = (each for each in pruner.whole if each.layer.weight.source.name == name)
    exact = snr(run(source, other), run(built(pruner, {site: 8}, source), other))
    assert site.on_inputs == (name == "w10") and exact > (25 if site.on_inputs else 80)


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_runs_and_a_sample_does_not_depend_on_its_batch_or_its_padding(tmp_path, seed):
    generator = np.random.default_rng(seed)
    source = encoder(tmp_path, [*PROJECTIONS][seed % 3], [*FFNS][seed // 2], masked=True)
    pruner, inputs = fitted(source, texts(12, 7)), texts(4, 9, seed=1)
    for _ in range(3):
        plan = {site: int(generator.choice(list(errors))) for site, errors in pruner.errors.items()}
        [together] = run(path := built(pruner, plan, source), inputs)
        for row, length in enumerate(inputs["mask"].sum(axis=1)):
            [alone] = run(path, {name: each[row : row + 1, :length] for name, each in inputs.items()})
            np.testing.assert_allclose(alone[0], together[row], atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_any_plan_of_a_convolutional_network_has_the_multiply_adds_that_it_claims(tmp_path, seed):
    generator, source = np.random.default_rng(seed), bottleneck(tmp_path, depthwise=seed % 2)
    pruner, inputs = fitted(source, {"x0": normal(8, 16, 6, 6)}), {"x0": normal(1, 16, 6, 6)}
    for _ in range(3):
        plan = {site: int(generator.choice(list(errors))) for site, errors in pruner.errors.items()}
        share = multiply_adds(built(pruner, plan, source), inputs) / multiply_adds(source, inputs)
        assert pruner.kept_share(plan) == pytest.approx(share)


@pytest.mark.parametrize("end", ENDS)
def test_a_block_with_nothing_left_goes_whole(tmp_path, end):
    source = encoder(tmp_path, end=end)
    pruner = fitted(source, {"x0": normal(8, 5, WIDTH)}, [Method.HEADS, Method.NEURONS])
    plan = {sites_of(pruner, Method.HEADS)[0]: 0, sites_of(pruner, Method.NEURONS)[0]: 0}
    path = built(pruner, plan, source)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert [operators.count(each) for each in ("Softmax", "Gelu", "LayerNormalization")] == [1, 1, 2]
    assert np.isfinite(run(path, {"x0": normal(2, 3, WIDTH)})).all()


def test_a_model_with_nothing_to_prune_says_why(tmp_path):
    inputs = {"x": normal(8, 4)}
    with pytest.raises(SettingError, match="no linear layer or convolution"):
        fitted(write_model(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"), inputs)
    with pytest.raises(SettingError, match="no layer feeds only another"):
        fitted(
            write_model(tmp_path, "g (float[N, 4] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=normal(4, 1)), inputs
        )
    with pytest.raises(SettingError, match="Switch on `neurons` or `heads` or `low_rank`"):
        fitted(encoder(tmp_path), {"x0": normal(8, 5, WIDTH)}, [Method.TOKENS])


def test_gemms_of_any_shape_lose_neurons_and_rank(tmp_path):
    text = """g (float[N, 24] x) => (float[N, 40] y) {
        h = Gemm<transB = 1>(x, w, b)  r = Relu(h)  y = Gemm<alpha = 2.0, beta = 0.5>(r, v, c) }"""
    v = normal(64, 4) @ normal(4, 40) * (np.arange(64) % 2)[:, None].astype("f")
    source, other = write_model(tmp_path, text, w=normal(64, 24), b=normal(64), v=v, c=normal(40)), {"x": normal(5, 24)}
    pruner = fitted(source, {"x": normal(32, 24)})
    plan = {sites_of(pruner, Method.NEURONS)[0]: 32, sites_of(pruner, Method.LOW_RANK)[-1]: 4}
    path = built(pruner, plan, source)
    assert snr(run(source, other), run(path, other)) > 80
    assert multiply_adds(path, other) < 0.26 * multiply_adds(source, other)


def test_of_two_branches_into_one_add_one_stays(tmp_path):
    both = "  ".join(f"h{n} = MatMul(x, w{n})  r{n} = Relu(h{n})  o{n} = MatMul(r{n}, v{n})" for n in range(2))
    text = f"g (float[N, 16] x) => (float[N, 16] y) {{ {both}  y = Add(o0, o1) }}"
    weights = {f"{name}{at}": normal(16, 16, seed=at) for name in "wv" for at in range(2)}
    pruner = fitted(source := write_model(tmp_path, text, **weights), {"x": normal(8, 16)}, [Method.NEURONS])
    plan = {site: min(errors) for site, errors in pruner.errors.items()}
    assert sorted(plan.values()) == [0, 4] and run(built(pruner, plan, source), {"x": normal(3, 16)})[0].shape == (
        3,
        16,
    )


def test_a_rank_above_the_number_of_samples_is_not_taken_to_be_free(tmp_path):
    source = write_model(tmp_path, "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    pruner, other = fitted(source, {"x": normal(16, 64)}), {"x": normal(200, 64, seed=1)}
    [(site, errors)] = pruner.errors.items()
    real = 10 ** (-snr(run(source, other), run(built(pruner, {site: 16}, source), other)) / 10)
    assert real / 3 < errors[16] < 3 * real
