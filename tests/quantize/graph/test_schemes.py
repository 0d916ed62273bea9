"""Every combination of settings either runs on an integer kernel, faithfully, or is refused with one that does."""

import itertools
import re

import numpy as np
import onnx
import pytest

from np_cli.errors import InputError
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES, Granularity
from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.quantize.graph.precision import check_settings
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from tests.quantize.graph.harness import Arrays, mlp, normal, quantize, residual_cnn, write_model

KERNELS = {
    ("W8-A8", "TENSOR", "TENSOR"): "MatMulIntegerToFloat",
    ("W8-A8", "CHANNEL", "TENSOR"): "MatMulIntegerToFloat",
    ("W8-A8_dynamic", "TENSOR", "TENSOR"): "DynamicQuantizeMatMul",
    ("W8-A8_dynamic", "CHANNEL", "TENSOR"): "DynamicQuantizeMatMul",
    ("W8-A8_dynamic", "TENSOR", "TOKEN"): "MatMulIntegerToFloat",
    ("W8-A8_dynamic", "CHANNEL", "TOKEN"): "MatMulIntegerToFloat",
    ("W8-A8_dynamic", "GROUP", "TOKEN"): "MatMulNBits",
    ("W4-A8_dynamic", "TENSOR", "TOKEN"): "MatMulNBits",
    ("W4-A8_dynamic", "CHANNEL", "TOKEN"): "MatMulNBits",
    ("W4-A8_dynamic", "GROUP", "TOKEN"): "MatMulNBits",
}
A8_SCHEMES = (Scheme.W8_A8, Scheme.W8_A8_DYNAMIC, Scheme.W4_A8_DYNAMIC)


def least_snr(scheme):
    return 30 if scheme.bits == 8 else 13


def settings_for(scheme, weight, activation):
    return {
        "scheme": Scheme(scheme),
        "weight": WeightSettings(granularity=Granularity(weight)),
        "activation": ActivationSettings(Granularity(activation)),
    }


@pytest.mark.parametrize("combination", KERNELS)
def test_a_combination_runs_on_its_kernel(tmp_path, combination):
    quantized = quantize(*mlp(tmp_path, width=70), **settings_for(*combination))
    operators = quantized.operators()
    assert operators[KERNELS[combination]] == 2
    assert not operators["MatMul"] + operators["Gemm"]
    assert quantized.result.summary.check.integer_kernels == {KERNELS[combination]: 2}
    assert least_snr(Scheme(combination[0])) < quantized.snr() < 60
    assert not quantized.result.warnings
    for node in quantized.model.graph.node:
        if node.op_type == "MatMulNBits":
            assert onnx.helper.get_node_attr_value(node, "accuracy_level") == 4


@pytest.mark.parametrize(
    "combination",
    sorted(set(itertools.product(A8_SCHEMES, WEIGHT_GRANULARITIES, ACTIVATION_GRANULARITIES)) - set(KERNELS)),
)
def test_following_a_refusal_leads_to_a_kernel(combination):
    scheme, granularity = combination[0], {"weight": combination[1], "activation": combination[2]}
    refusals = 0
    while errors := check_settings(QuantizeSettings(**settings_for(scheme, *granularity.values()))):
        granularity[errors[0].key[0]] = re.search(r"nearest that runs is `granularity: (\w+)`", errors[0].fix)[1]
        refusals += 1
        assert refusals <= 2
    assert refusals
    assert (scheme, *granularity.values()) in KERNELS


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"weight": WeightSettings(granularity=Granularity.CHANNEL, group_size=32)}, ("weight", "group_size")),
        ({"scheme": Scheme.W4_A16, "weight": WeightSettings(group_size=48)}, ("weight", "group_size")),
        ({"activation": ActivationSettings(None, CalibrationMethod.MINMAX, 99.0)}, ("activation", "percentile")),
        ({"activation": ActivationSettings(percentile=0.999)}, ("activation", "percentile")),
        (
            {"scheme": Scheme.W8_A8_DYNAMIC, "activation": ActivationSettings(percentile=99.0)},
            ("activation", "percentile"),
        ),
        ({"scheme": Scheme.W8_A16, "activation": ActivationSettings(Granularity.TOKEN)}, ("activation",)),
        ({"scheme": Scheme.W4_A8_DYNAMIC, "portable": True}, ("portable",)),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, key):
    assert [error.key for error in check_settings(QuantizeSettings(**settings))] == [key]


@pytest.mark.parametrize("build", [mlp, residual_cnn])
def test_each_calibration_method_gives_its_own_faithful_model(tmp_path, build):
    source, samples = build(tmp_path)
    files = set()
    for method in CalibrationMethod:
        quantized = quantize(source, samples, activation=ActivationSettings(calibration_method=method))
        assert quantized.snr() > 28
        files.add(quantized.path.read_bytes())
    assert len(files) == len(CalibrationMethod)


def test_a_convolutional_network_stays_in_integers(tmp_path):
    quantized = quantize(*residual_cnn(tmp_path))
    operators = quantized.operators()
    assert (operators["QLinearConv"], operators["QLinearAdd"]) == (4, 1)
    assert (operators["QuantizeLinear"], operators["DequantizeLinear"]) == (2, 1)  # the image, and around the head
    assert not operators["Relu"] + operators["Clip"] + operators["Conv"]
    assert quantized.snr() > 35


@pytest.mark.parametrize("scheme", [Scheme.W8_A8_DYNAMIC, Scheme.W4_A8_DYNAMIC, Scheme.W8_A16, Scheme.W4_A16])
def test_convolutions_without_fixed_ranges_store_integers_and_say_so(tmp_path, scheme):
    quantized = quantize(*residual_cnn(tmp_path), scheme=scheme)
    kinds = {tensor.data_type for tensor in quantized.model.graph.initializer if tensor.dims == [32, 16, 1, 1]}
    assert kinds == {onnx.TensorProto.INT8 if scheme.bits == 8 else onnx.TensorProto.INT4}
    assert not quantized.operators()["Cast"]  # expanded once, at load
    assert quantized.snr() > least_snr(scheme)
    assert any("still compute in float" in text for text in quantized.result.warnings) == ("A8" in scheme)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("granularity", WEIGHT_GRANULARITIES)
@pytest.mark.parametrize("scheme", [Scheme.W8_A16, Scheme.W4_A16])
def test_weights_alone_on_every_kind_of_layer(tmp_path, scheme, granularity, portable):
    text = """g (int64[N, 6] ids) => (float[N, 3, 7] y) {
        tokens = Gather(table, ids)  mixed = MatMul(tokens, w)
        up = ConvTranspose<group = 2>(mixed, wt)  y = Conv<strides = [6]>(up, wc) }"""
    weights = {"table": normal(50, 70), "w": normal(70, 40), "wt": normal(6, 10, 13), "wc": normal(3, 20, 13)}
    samples = Arrays.of(ids=np.random.default_rng(0).integers(-50, 50, (8, 6)))
    weight = WeightSettings(granularity=granularity)
    quantized = quantize(
        write_model(tmp_path, text, **weights), samples, scheme=scheme, weight=weight, portable=portable
    )
    assert least_snr(scheme) < quantized.snr() < 50
    floats = [tensor for tensor in quantized.model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert max(np.prod(tensor.dims) for tensor in floats) <= 150
    assert not portable or {node.domain for node in quantized.model.graph.node} == {""}


@pytest.mark.parametrize("combination", [each for each, kernel in KERNELS.items() if kernel != "MatMulNBits"])
def test_portable_is_standard_onnx_and_still_runs_in_integers(tmp_path, combination):
    quantized = quantize(*mlp(tmp_path), **settings_for(*combination), portable=True)
    assert [entry.domain for entry in quantized.model.opset_import] == [""]
    assert sum(quantized.result.summary.check.integer_kernels.values()) == 2
    assert quantized.snr() > 30


def test_random_inputs_never_shape_the_model(tmp_path):
    source, samples = mlp(tmp_path)
    other = Arrays.of(x=normal(8, 3, 64, scale=50))
    samples.is_random = other.is_random = True
    with pytest.raises(InputError, match="W8-A8_dynamic"):
        quantize(source, samples)
    first = quantize(source, samples, scheme=Scheme.W8_A8_DYNAMIC).path.read_bytes()
    second = quantize(source, other, scheme=Scheme.W8_A8_DYNAMIC)
    assert second.path.read_bytes() == first
    assert second.result.summary.check.random_inputs
