import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

from np_cli.errors import InputError, SettingError
from np_cli.machine.instruction_set import InstructionSet
from np_cli.models.onnx.session import OnnxSession
from np_cli.quantize.graph.ffn import parameters
from np_cli.quantize.graph.ffn.listing import list_ffns
from np_cli.quantize.graph.ffn.pipeline import quantize_ffns
from np_cli.quantize.graph.ffn.settings import FfnPrecision, FfnSettings, LayerRule
from np_cli.quantize.graph.settings import RuleKind
from tests.quantize.graph.ffn.harness import Converted, convert, encoder, fidelity, peer_quantized
from tests.quantize.graph.harness import Arrays, mlp, normal, run, write_model


def precisions(path):
    return {row.name: row.precision for row in list_ffns(path).ffns}


@pytest.mark.parametrize("gemm", [False, True])
def test_int8_is_symmetric_and_per_tensor(tmp_path, gemm, monkeypatch):
    monkeypatch.setattr(parameters, "_PIECE", 300)  # so that each weight is read in several pieces
    source, samples = encoder(tmp_path, gemm=gemm)
    result, floats = convert(source), Converted(source).constants
    for name, place in (("up1_w", ("up1", 1)), ("up1_b", ("up1", 2) if gemm else ("up1_out", 0))):
        values, scale, zero_point = result.stored(*place)
        assert (values.dtype, scale.shape, zero_point.dtype, zero_point) == (np.int8, (), np.int8, 0)
        assert scale == pytest.approx(np.abs(floats[name]).max() / 127)
        np.testing.assert_array_equal(values, np.rint(floats[name] / scale))
    assert "QuantizeLinear" not in {node.op_type for node in result.graph.node}
    assert fidelity(source, result.path, samples) > 30


def test_bf16_rounds_as_the_format_does_and_loses_nothing(tmp_path):
    weight, bias, x = normal(8, 6), normal(6), normal(4, 8)
    text = "g (float[4, 8] x) => (float[4, 6] y) { u = Transpose(t)  y = Gemm(x, u, b) }"
    result = convert(write_model(tmp_path, text, t=weight.T, b=bias), precision=FfnPrecision.BF16)
    assert [result.arrives("y", index) for index in range(3)] == ["fp32", "bf16", "bf16"]
    narrow = [each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in (weight, bias)]
    np.testing.assert_allclose(run(result.path, {"x": x})[0], x @ narrow[0] + narrow[1], atol=1e-5)
    back = convert(result.path, name="back.onnx", precision=FfnPrecision.FP32)
    np.testing.assert_allclose(run(back.path, {"x": x})[0], x @ weight + bias, atol=1e-5)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(FfnPrecision, repeat=2)))
def test_any_precision_converts_to_any_other_and_repeats_change_nothing(tmp_path, first, second, calibrated):
    source, samples = encoder(tmp_path, layers=2)
    data = samples if calibrated else None
    one = convert(source, data, "one.onnx", precision=first)
    two = convert(one.path, data, "two.onnx", precision=second)
    assert set(precisions(two.path).values()) == {second}
    assert fidelity(source, two.path, samples) > 22
    again = convert(two.path, data, "again.onnx", precision=second)
    assert again.path.read_bytes() == two.path.read_bytes()
    if second is FfnPrecision.FP32:
        assert not {"Cast", "DequantizeLinear"} & {node.op_type for node in two.graph.node}


def test_back_to_float_needs_no_data(tmp_path):
    source, samples = encoder(tmp_path, outlier=1000)
    back = convert(convert(source, samples).path, name="back.onnx", precision=FfnPrecision.FP32)
    assert [node.op_type for node in back.graph.node] == [node.op_type for node in Converted(source).graph.node]


@pytest.mark.parametrize("precision", FfnPrecision)
@pytest.mark.parametrize("gemm", [False, True])
def test_another_tools_weights_by_channel_are_read_right(tmp_path, precision, gemm):
    from onnxruntime.quantization import QuantType

    source, samples = encoder(tmp_path, layers=1, gemm=gemm)
    peer = peer_quantized(
        source, samples, per_channel=True, weight_type=QuantType.QUInt8, activation_type=QuantType.QUInt8
    )
    result = convert(peer, precision=precision)
    assert set(precisions(result.path).values()) == {precision}
    assert fidelity(source, result.path, samples) > 24


def test_weights_in_blocks_are_read_as_the_runtime_reads_them(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 6] y) {
        w = DequantizeLinear<axis = 1, block_size = 4>(i, s)  u = Transpose(w)  y = Gemm(x, u, b) }"""
    integers = np.random.default_rng(0).integers(-9, 9, (6, 8), np.int8)
    source = write_model(tmp_path, text, 21, i=integers, s=np.abs(normal(6, 2)), b=normal(6))
    assert fidelity(source, convert(source, precision=FfnPrecision.FP32).path, Arrays.of(x=normal(4, 8))) > 100


@pytest.mark.parametrize(
    ("options", "scales"), [("", ()), ("<axis = 1>", (3,)), ("<axis = 0, block_size = 2>", (2, 3))]
)
def test_integers_that_are_transposed_before_they_are_dequantized(tmp_path, options, scales):
    text = f"""g (float[2, 4] x) => (float[2, 3] y) {{
        t = Transpose(q)  w = DequantizeLinear{options}(t, s)  y = Gemm(x, w, b) }}"""
    scale = np.float32(np.arange(1, np.prod(scales) + 1).reshape(scales))
    source = write_model(tmp_path, text, 21, q=np.int8(normal(3, 4) * 30), s=scale, b=normal(3))
    assert list(precisions(source).values()) == ["int8"]
    result, inputs = convert(source, precision=FfnPrecision.FP32), {"x": normal(2, 4)}
    assert [node.op_type for node in result.graph.node] == ["Gemm"]
    expected = OnnxSession(source, optimize=False).run(inputs)["y"]  # optimized, it would round x as well
    np.testing.assert_allclose(run(result.path, inputs)[0], expected, rtol=1e-5)


def test_a_weight_that_the_model_truncates_is_left(tmp_path):
    text = "g (float[2, 4] x) => (float[2, 3] y) { i = Cast<to = 6>(w)  t = Cast<to = 1>(i)  y = Gemm(x, t, b) }"
    source, inputs = write_model(tmp_path, text, w=normal(4, 3) * 3, b=normal(3)), {"x": normal(2, 4)}
    np.testing.assert_array_equal(run(convert(source).path, inputs)[0], run(source, inputs)[0])


def test_a_shared_weight_stays_shared_and_its_other_reader_exact(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 8] y, float[4, 8] plain) {
        h = Gemm(x, w, b)  y = Gemm<alpha = 0.5, beta = 2.0>(h, w, b)  plain = MatMul(x, w) }"""
    source, inputs = write_model(tmp_path, text, w=normal(8, 8), b=normal(1, 8)), {"x": normal(4, 8)}
    result = convert(source)
    assert sorted(each.dtype.name for each in result.constants.values() if each.size == 64) == ["float32", "int8"]
    np.testing.assert_array_equal(run(result.path, inputs)[1], run(source, inputs)[1])
    assert fidelity(source, result.path, Arrays.of(**inputs)) > 30


@pytest.mark.parametrize("repaired", [False, True])
def test_integer_kernels_without_vnni_cannot_overflow(tmp_path, repaired):
    weight = np.abs(normal(64, 16, scale=0.1)) + 1  # every pair of neighbours is near the largest
    text = "g (float[N, 64] x) => (float[N, 16] y) { p = MatMul(x, w)  y = Add(p, b) }"
    source, samples = write_model(tmp_path, text, w=weight, b=normal(16)), Arrays.of(x=normal(16, 64) + 4)
    start, data = (peer_quantized(source, samples), None) if repaired else (source, samples)
    result = convert(start, data, instruction_set=InstructionSet.AVX2)
    values = result.stored("p")[0].astype(int)
    assert np.abs(values[0::2] + values[1::2]).max() <= 128
    assert fidelity(source, result.path, samples) > 35
    assert convert(start, data, "vnni.onnx", instruction_set=InstructionSet.VNNI).stored("p")[0].max() == 127


def test_the_filter_and_the_rules_choose_each_layers_precision(tmp_path):
    source, samples = encoder(tmp_path, layers=2)
    ids = {row.name: str(row.module_id) for row in list_ffns(source).ffns}
    rules = (
        LayerRule(RuleKind.BY_MODULE, ids["down1"], FfnPrecision.FP32),
        LayerRule(RuleKind.BY_NAME, "down|proj0", FfnPrecision.BF16),
    )
    result = convert(source, samples, layer_filter="up|down", rules=rules)
    expected = dict.fromkeys(ids, "fp32") | {"up0": "int8", "up1": "int8", "down0": "bf16", "proj0": "bf16"}
    assert precisions(result.path) == expected == {name: result.arrives(name) for name in ids}
    with pytest.raises(SettingError, match="matches no FFN"):
        convert(source, rules=(LayerRule(RuleKind.BY_NAME, "gelu", FfnPrecision.BF16),))


def test_zeros_stay_finite_and_nan_is_refused(tmp_path):
    text = "g (float[4, 8] x) => (float[4, 6] y) { y = Gemm(x, w, b) }"
    zeros, samples = {"w": np.zeros((8, 6), np.float32), "b": np.zeros(6, np.float32)}, Arrays.of(x=normal(4, 8) * 0)
    assert not run(convert(write_model(tmp_path, text, **zeros), samples).path, {"x": normal(4, 8)})[0].any()
    zeros["w"][3, 3] = np.nan
    with pytest.raises(InputError, match="'w' holds NaN"):
        convert(write_model(tmp_path, text, **zeros))


def test_float16_layers_and_those_in_a_branch_get_integer_weights_only(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        narrow = Cast<to = 10>(x)  first = Gemm(narrow, hw, hb)  wide = Cast<to = 1>(first)
        y = If(yes) <then_branch = a () => (float[4, 8] inner) { inner = Gemm(wide, w, b) },
                     else_branch = c () => (float[4, 8] same) { same = Identity(wide) }> }"""
    weights = {"w": normal(8, 8), "b": normal(8), "yes": np.array(True)}
    source = write_model(tmp_path, text, **weights, hw=np.float16(normal(8, 8, seed=1)), hb=np.float16(normal(8)))
    result = convert(source, samples := Arrays.of(x=normal(8, 8)))
    assert list(precisions(result.path).values()) == ["int8", "int8"]
    assert "The inputs of 2 FFNs" in result.result.warnings[0]
    assert fidelity(source, result.path, samples) > 30
    assert convert(result.path, name="again.onnx").result.summary.converted == 0


@pytest.mark.parametrize("precision", FfnPrecision)
@pytest.mark.parametrize(("element", "name"), [("float16", "fp16"), ("double", "fp64")])
def test_a_layer_of_another_float_type_is_reported_as_it_is_and_converted_once(tmp_path, precision, element, name):
    text = f"g ({element}[4, 8] x) => ({element}[4, 8] y) {{ y = Gemm(x, w, b) }}"
    source = write_model(tmp_path, text, w=normal(8, 8).astype(element), b=normal(8).astype(element))
    result = convert(source, precision=precision)
    assert list(precisions(result.path).values()) == [name if precision is FfnPrecision.FP32 else precision]
    assert result.result.summary.inputs == {name: 1}
    assert convert(result.path, name="again.onnx", precision=precision).result.summary.converted == 0


def test_a_weight_that_a_caller_may_replace_is_left(tmp_path):
    text = "g (float[4, 8] x, float[8, 6] w) => (float[4, 6] y) { y = Gemm(x, w, b) }"
    result = convert(write_model(tmp_path, text, w=normal(8, 6), b=normal(6)))
    assert precisions(result.path) == {"y": "fp32"}
    assert "also graph inputs" in result.result.warnings[0]


def test_an_old_opset_is_raised_and_said(tmp_path):
    source, samples = mlp(tmp_path, opset=9, ir_version=4)
    result = convert(source, samples)
    assert "raised from 9 to 13" in result.result.warnings[0]
    assert fidelity(source, result.path, samples) > 30


def test_block_floating_point_converts_though_the_runtime_cannot_run_it(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 6] y) { v = com.amd.quark.BFPQuantizeDequantize(w)  p = MatMul(x, v)
        r = com.amd.quark.BFPQuantizeDequantize(p)  y = Add(r, b) }"""
    weight, bias, x = normal(8, 6), normal(6), normal(4, 8)
    model = onnx.load(source := write_model(tmp_path, text, w=weight, b=bias))
    model.opset_import.append(onnx.helper.make_opsetid("com.amd.quark", 1))
    onnx.save(model, source)
    result = quantize_ffns(source, path := tmp_path / "out.onnx", FfnSettings(FfnPrecision.FP32))
    assert result.summary.check is None and "was not checked" in result.warnings[0]
    np.testing.assert_allclose(run(path, {"x": x})[0], x @ weight + bias, atol=1e-5)
