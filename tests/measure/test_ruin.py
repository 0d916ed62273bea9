import numpy as np
import pytest

from np_cli.measure.causes import outlier_sample, unlike_sets
from np_cli.measure.evaluate import evaluate
from np_cli.measure.metrics import Metric
from np_cli.models.quality import describe_kld, describe_snr
from tests.quantize.graph.harness import Arrays, normal, write_model
from tests.tiny_models import onnx_pair

SAMPLES = Arrays.of(1, x=normal(32, 16))
WEIGHT = normal(16, 64)
NUDGED = WEIGHT + normal(16, 64, seed=1, scale=0.05)  # 26 dB
OTHER = normal(16, 64, seed=2)


def ruin(*arguments, **options):
    return " ".join(evaluated(*arguments, **options).ruined)


def evaluated(folder, outputs, body, weight, source_weight=WEIGHT, samples=SAMPLES):
    """Of one graph with two weights. `body` goes on from the scores `s`."""
    text = f"g (float[N, 16] x) => ({outputs}) {{ s = MatMul(x, w)  {body} }}"
    paths = []
    for name, each in (("source", source_weight), ("target", weight)):
        (folder / name).mkdir(exist_ok=True)
        paths.append(write_model(folder / name, text, w=each))
    return evaluate([onnx_pair(*paths, (Metric.SNR,))], samples)[0]


def constant(name, value):
    return f"{name} = Constant<value = int64[1] {{{value}}}>()"


ABOVE = "limit = Constant<value = float {4.0}>()  kept = Greater(s, limit)"
KINDS = {
    "scores": ("float[N, 64] y", "y = Identity(s)"),
    "probabilities": ("float[N, 64] y", "y = Softmax(s)"),
    "features that are seldom on": ("float[N, 64] y", f"{ABOVE}  less = Sub(s, limit)  y = Relu(less)"),
    "a class id": ("int64[N, 1] y", "y = ArgMax<axis = 1>(s)"),
    "scores with a little noise": ("float[N, 64] y", "noise = RandomNormalLike<scale = 0.01>(s)  y = Add(s, noise)"),
    "the best id": ("int64[N, 1] y", f"{constant('k', 1)}  best, y = TopK(s, k)"),
    "the best three ids": ("int64[N, 3] y", f"{constant('k', 3)}  best, y = TopK(s, k)"),
    "the best five ids": ("int64[N, 5] y", f"{constant('k', 5)}  best, y = TopK(s, k)"),
    "the ids above a threshold": ("int64[2, K] y", f"{ABOVE}  y = NonZero(kept)"),
    "the positive scores": (
        "float[K] y",
        f"{ABOVE.replace('4.0', '0.0')}  {constant('all', -1)}  flat = Reshape(kept, all)  y = Compress(s, flat)",
    ),
    "scores that the input selects": (
        "float[N, K] y",
        f"{constant('all', -1)}  flat = Reshape(x, all)  zero = Constant<value = float {{0.0}}>()  "
        "kept = Greater(flat, zero)  y = Compress<axis = 1>(s, kept)",
    ),
    "the boxes that suppression keeps": (
        "int64[K, 3] y",
        f"boxes = Constant<value = float[1, 64, 4] {{{', '.join(f'{i}, 0, {i + 1}, 1' for i in range(64))}}}>()  "
        f"{constant('one', 1)}  {constant('k', 6)}  u = Unsqueeze(s, one)  y = NonMaxSuppression(boxes, u, k)",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_model_is_ruined_and_a_rounded_one_is_not(tmp_path, kind):
    assert "Output 'y' is ruined" in ruin(tmp_path, *KINDS[kind], OTHER)
    assert ruin(tmp_path, *KINDS[kind], NUDGED) == ""


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[N, 64] y", "noise = RandomNormalLike<scale = 8.0>(s)  y = Add(s, noise)"),
        ("int32[N, 4] y", "flat = Sigmoid(s)  y = Multinomial<sample_size = 4>(flat)"),
        ("int64[2, K] y", f"{ABOVE}  y = NonZero(kept)"),
        ("float[K] y", f"{ABOVE}  {constant('all', -1)}  flat = Reshape(kept, all)  y = Compress(s, flat)"),
    ],
)
def test_an_output_that_is_random_or_varies_in_length_raises_no_alarm(tmp_path, outputs, body):
    assert ruin(tmp_path, outputs, body, NUDGED) == ""


def test_an_output_that_cannot_be_judged_gets_a_warning_and_its_snr_no_grade(tmp_path):
    noisy = evaluated(tmp_path, "float[N, 64] y", "n = RandomNormalLike<scale = 8.0>(s)  y = Add(s, n)", OTHER)
    assert noisy.warnings == [
        "Output 'y' could not be checked: it is random, and two runs of the source differ as much."
    ]
    assert "it is random" in noisy.metrics[0].note
    assert "such as ids" in evaluated(tmp_path, *KINDS["a class id"], NUDGED).metrics[0].note
    assert evaluated(tmp_path, *KINDS["scores"], OTHER).metrics[0].note is None


def test_a_list_of_detections_that_has_become_empty_is_ruined(tmp_path):
    assert "a quarter of the source's rows" in ruin(
        tmp_path, "int64[2, K] y", f"{ABOVE}  y = NonZero(kept)", WEIGHT / 9
    )


def test_rows_that_are_ranked_by_close_scores_may_change_places(tmp_path):
    boxes = f"boxes = Constant<value = float[1, 64] {{{', '.join(map(str, normal(64)))}}}>()"
    body = f"{boxes}  {constant('k', 64)}  best, ids = TopK(s, k)  y = GatherElements<axis = 1>(boxes, ids)"
    outputs = "float[N, 64] best, int64[N, 64] ids, float[N, 64] y"
    assert ruin(tmp_path, outputs, body, NUDGED) == ""
    assert "Output 'best' is ruined" in ruin(tmp_path, outputs, body, WEIGHT * 3)


def test_small_channels_that_are_lost_beside_large_ones_are_ruined(tmp_path):
    boxes_and_scores = WEIGHT * np.where(np.arange(64) < 4, 300, 0.01).astype("f")
    boxes_alone = boxes_and_scores * (np.arange(64) < 4)
    assert "nothing is left of channel" in ruin(tmp_path, *KINDS["scores"], boxes_alone, boxes_and_scores)


@pytest.mark.parametrize("count", [1, 2, 32])
def test_the_weakest_of_many_like_channels_may_be_swamped(tmp_path, count):
    uneven = WEIGHT * np.linspace(0.02, 1, 64, dtype="f")
    noisy, samples = uneven + normal(16, 64, seed=1, scale=0.03), Arrays.of(1, x=normal(count, 16))
    assert ruin(tmp_path, *KINDS["scores"], noisy, uneven, samples) == ""


def test_nan_is_ruin_and_random_inputs_prove_none(tmp_path):
    assert "NaN" in ruin(tmp_path, *KINDS["scores"], WEIGHT * np.nan)
    guessed = evaluated(tmp_path, *KINDS["scores"], OTHER, samples=Arrays(SAMPLES.items, is_random=True))
    assert (list(guessed.ruined), "is ruined on random inputs" in guessed.warnings[0]) == ([], True)


def test_sets_of_other_scales_or_offsets_are_named_and_like_sets_are_not():
    pixels = np.random.default_rng(0).random((64, 48), np.float32)
    usual, more = Arrays.of(x=pixels[:32]), Arrays.of(x=pixels[32:])
    assert "calibration values of 'x' are 255 times" in unlike_sets(Arrays.of(x=pixels[:32] * 255), usual)
    assert "evaluation values of 'x' are 255 times" in unlike_sets(usual, Arrays.of(x=pixels[:32] * 255))
    assert "lie outside" in unlike_sets(usual, Arrays.of(x=pixels[32:] - 0.7))
    assert (unlike_sets(usual, more), outlier_sample(usual)) == (None, None)
    pixels[5] *= 1000
    assert "reaches 9" in outlier_sample(Arrays.of(x=pixels))


def test_figures_are_graded_at_the_thresholds_of_ruin():
    assert [describe_snr(each).partition(":")[0] for each in (35, 25, 10, 9.9)] == [
        "very good",
        "good",
        "poor",
        "ruined",
    ]
    assert [describe_kld(each).partition(":")[0] for each in (0.06, 0.5, 0.51)] == ["good", "poor", "ruined"]
