from dataclasses import fields, replace

import numpy as np
import pytest
from onnx.numpy_helper import to_array

from np_cli.formats.ranges import ChannelStatistics
from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.machine.instruction_set import InstructionSet
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import NO_SMOOTHING, predicted_noise
from np_cli.quantize.settings import ActivationSettings
from tests.quantize.graph.harness import Arrays, normal, quantize, write_model

NONE = Techniques(**{each.name: False for each in fields(Techniques)})
STATIC_AND_DYNAMIC = [
    {},
    {"scheme": Scheme.W8_A8_DYNAMIC},
    {"activation": ActivationSettings(calibration_method=CalibrationMethod.HISTOGRAM)},
]


def with_wide_channels(tmp_path, text):
    """Four of 256 input channels are sixty times as wide as the others, and matter no more."""
    gain = np.where(np.arange(256) % 64 == 3, 60, 1).astype("f")
    source = write_model(tmp_path, text, gain=gain, shift=normal(256, scale=0.1), w=normal(256, 32) / gain[:, None])
    return source, Arrays.of(x=normal(16, 10, 256))


@pytest.mark.parametrize("settings", STATIC_AND_DYNAMIC)
@pytest.mark.parametrize("technique", ["smoothing", "outlier_channels"])
def test_balancing_rescues_an_input_with_wide_channels(tmp_path, technique, settings):
    text = "g (float[N, T, 256] x) => (float[N, T, 32] y) { n = LayerNormalization(x, gain, shift)  y = MatMul(n, w) }"
    model = with_wide_channels(tmp_path, text)
    plain = quantize(*model, techniques=NONE, **settings).snr()
    helped = quantize(*model, techniques=replace(NONE, **{technique: True}), **settings)
    assert helped.snr() > max(plain + 15, 32)
    assert technique != "smoothing" or not helped.operators()["Mul"]  # the norm's gain took it


def test_smoothing_leaves_a_norms_other_readers_alone(tmp_path):
    text = """g (float[N, T, 256] x) => (float[N, T, 32] y, float[N, T, 256] residual) {
        n = LayerNormalization(x, gain, shift)  y = MatMul(n, w)  residual = Add(n, x) }"""
    quantized = quantize(*with_wide_channels(tmp_path, text))
    assert quantized.snr(0) > 32
    np.testing.assert_array_equal(*quantized.outputs(1))


@pytest.mark.parametrize(("operator", "shape"), [("MatMul", (24, 6)), ("Conv<group = 2>", (6, 12, 3, 3))])
def test_bias_correction_removes_the_mean_error(tmp_path, operator, shape):
    text = f"g (float[N, 24, 24, 24] x) => (float[N, C, H, W] y) {{ y = {operator}(x, w) }}"
    weight = normal(*shape)
    weight -= weight.mean(axis=0 if operator == "MatMul" else (1, 2, 3), keepdims=True)
    model = write_model(tmp_path, text, w=weight), Arrays.of(x=normal(4, 24, 24, 24) + 5)
    plain = quantize(*model, techniques=NONE).snr()
    assert quantize(*model, techniques=replace(NONE, bias_correction=True)).snr() > plain + 2


@pytest.mark.parametrize("window", [(5,), (3, 3), (1, 3, 3)])
@pytest.mark.parametrize(
    ("channels", "settings", "padded"),
    [
        (3, {}, 4),
        (7, {}, 8),
        (1, {}, 1),
        (3, {"portable": True}, 3),
        (3, {"techniques": replace(Techniques(), padded_channels=False)}, 3),
        (3, {"instruction_set": InstructionSet.ARM}, 3),
    ],
)
def test_a_padded_channel_changes_no_result(tmp_path, window, channels, settings, padded):
    sides = ", ".join("HWD"[: len(window)])
    text = f"g (float[N, {channels}, {sides}] x) => (float[N, 16, {sides.lower()}] y) {{ y = Conv(x, w) }}"
    samples = Arrays.of(x=normal(8, channels, *[6] * len(window)) + 1)
    weight = normal(16, channels, *window)
    weight.reshape(16, channels, -1)[:, 0, 0] = 12  # the first pair sets the scale, however the others are paired
    model = write_model(tmp_path, text, w=weight), samples
    settings = {"instruction_set": InstructionSet.AVX2} | settings
    plain = quantize(*model, **settings | {"techniques": replace(Techniques(), padded_channels=False)}).outputs()[1]
    quantized = quantize(*model, **settings)
    np.testing.assert_array_equal(quantized.outputs()[1], plain)
    assert [each.dims[1] for each in quantized.model.graph.initializer if len(each.dims) > 2] == [padded]
    assert quantized.operators()["QLinearConv"] == 1


@pytest.mark.parametrize("window", [(1, 1), (3, 3), (5,)])
@pytest.mark.parametrize(("channels", "groups"), [*((count, 1) for count in range(1, 9)), (3, 2), (4, 2)])
def test_no_convolution_overflows_without_vnni(tmp_path, window, channels, groups):
    sides = ", ".join("HW"[: len(window)])
    ports = f"(float[N, {channels * groups}, {sides}] x) => (float[N, 16, {sides.lower()}] y)"
    weight = np.abs(normal(16, channels, *window))
    source = write_model(tmp_path, f"g {ports} {{ y = Conv<group = {groups}>(x, w) }}", w=weight)
    bright = (normal(32, channels * groups, *[12] * len(window)) > -0.5).astype("f")
    quantized = quantize(source, Arrays.of(x=bright), instruction_set=InstructionSet.AVX2)
    constants = map(to_array, quantized.model.graph.initializer)
    [stored] = [each for each in constants if each.ndim > 2 and each.dtype == np.int8]
    rows = np.moveaxis(stored, 1, -1).reshape(16, -1).astype(int)
    assert np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(initial=0) <= 128  # what a processor with VNNI cannot show
    exact = quantized.as_written()
    np.testing.assert_allclose(quantized.outputs()[1], exact, atol=1.01 * exact.max() / 255)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_smoothing_between_convolutions(tmp_path, groups):
    text = f"""g (float[N, 4, 12, 12] x) => (float[N, 8, 6, 6] y) {{
        a = Conv(x, w1, b1)  r = Relu(a)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        y = Conv<group = {groups}>(p, w2) }}"""
    gain = np.array([40, 1, 1, 1, 1, 1, 1, 1], "f")
    undo = gain.reshape(groups, -1).repeat(8 // groups, axis=0)[..., None, None]
    weights = {
        "w1": normal(8, 4, 1, 1) * gain[:, None, None, None],
        "b1": gain,
        "w2": normal(8, 8 // groups, 1, 1) / undo,
    }
    model = write_model(tmp_path, text, **weights), Arrays.of(x=normal(16, 4, 12, 12))
    assert (
        quantize(*model, techniques=replace(NONE, smoothing=True)).snr() > quantize(*model, techniques=NONE).snr() + 8
    )


@pytest.mark.parametrize(("operator", "shape"), [("MatMul", (32, 6)), ("Conv", (6, 3, 5, 5))])
def test_error_feedback_helps_on_smooth_images(tmp_path, operator, shape):
    text = f"g (float[N, 3, 32, 32] x) => (float[N, C, H, W] y) {{ y = {operator}(x, w) }}"
    weight = normal(*shape)
    weight -= weight.mean(axis=0 if operator == "MatMul" else (2, 3), keepdims=True)  # it looks for edges
    images = normal(16, 3, 1, 1) * 2 + normal(16, 3, 32, 32, scale=0.5)
    images = np.rint(images.clip(-4, 3.97) * 32) / 32  # exactly on the input's grid, so only the weights err
    model = write_model(tmp_path, text, w=weight), Arrays.of(x=images)
    plain = quantize(*model, techniques=NONE).snr()
    assert quantize(*model, techniques=replace(NONE, error_feedback=True)).snr() > plain + 3


def test_a_patch_convolution_becomes_a_product(tmp_path):
    text = """g (float[N, 3, 8, 12] x) => (float[N, 16, 8] y) {
        patches = Conv<strides = [4, 3]>(x, w, b)  y = Reshape(patches, shape) }"""
    source = write_model(tmp_path, text, w=normal(16, 3, 4, 3), b=normal(16), shape=np.array([0, 16, 8]))
    samples = Arrays.of(x=normal(8, 3, 8, 12))
    assert quantize(source, samples, techniques=NONE).operators()["QLinearConv"] == 1
    quantized = quantize(source, samples)
    assert quantized.operators()["MatMulIntegerToFloat"] == 1
    assert quantized.snr() > 35


@pytest.mark.parametrize("seed", range(4))
def test_the_predicted_noise_is_the_runtimes(tmp_path, seed):
    x = normal(256, 128, seed=seed) * np.exp(normal(128, seed=seed))
    weight = normal(128, 64, seed=seed)
    source = write_model(tmp_path, "g (float[N, 128] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=weight)
    expected, actual = quantize(
        source, Arrays.of(64, x=x), techniques=NONE, instruction_set=InstructionSet.AVX2
    ).outputs()
    statistics = ChannelStatistics()
    statistics.update(x)
    assert predicted_noise(statistics, statistics.variance, weight.T, NO_SMOOTHING) == pytest.approx(
        np.square(expected - actual).sum() / 256, rel=0.2
    )


def test_layers_that_share_a_weight_share_one_smoothing_and_one_copy_of_it(tmp_path):
    text = (
        "g (float[N, 64] a, float[N, 64] b) => (float[N, 64] y) { p = MatMul(a, w)  q = MatMul(b, w)  y = Add(p, q) }"
    )
    sizes = np.where(np.arange(64) % 8, 1, 60).astype("f")
    source = write_model(tmp_path, text, w=normal(64, 64) / sizes[:, None])
    quantized = quantize(source, Arrays.of(a=normal(64, 64) * sizes, b=normal(64, 64, seed=1) * sizes))
    assert [list(each.dims) for each in quantized.model.graph.initializer].count([64, 64]) == 1
    assert quantized.result.summary.smoothed_inputs == 2 and quantized.snr() > 25


def test_a_token_with_massive_activations_does_not_hide_the_error_of_the_others(tmp_path):
    text = "g (float[N, T, 384] x) => (float[N, T, 64] y) { h = MatMul(x, w)  y = LayerNormalization(h, gain) }"
    x = normal(16, 12, 384)
    x[:, 0, :4] = 2000
    quantized = quantize(write_model(tmp_path, text, w=normal(384, 64), gain=np.ones(64, "f")), Arrays.of(x=x))
    assert quantized.result.summary.outlier_channels and quantized.snr() > 28


@pytest.mark.parametrize(("inputs", "precision"), [(48, "float"), (192, "W8-A8")])
def test_a_narrow_first_layer_before_a_norm_stays_in_float(tmp_path, inputs, precision):
    text = f"""g (float[N, T, {inputs}] x) => (float[N, T, 64] y) {{
        stem = MatMul(x, w)  n = LayerNormalization(stem, gain)  y = MatMul(n, v) }}"""
    source = write_model(tmp_path, text, w=normal(inputs, 64), gain=np.ones(64, "f"), v=normal(64, 64))
    layers = quantize(source, Arrays.of(x=normal(8, 5, inputs))).result.summary.layers
    assert [each.precision for each in layers if each.shape] == [precision, "W8-A8"]
