"""Graphs on which quantizers are known to report success and be wrong, slow or unloadable."""

import re
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from np_cli.data.samples import Batch
from np_cli.errors import StepError
from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.machine.instruction_set import InstructionSet, this_instruction_set
from np_cli.models.onnx.modules import label_modules, members, set_members
from np_cli.quantize.graph.settings import Rule, RuleKind, Techniques
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from tests.quantize.graph.harness import Arrays, mlp, normal, quantize, residual_cnn, snr, write_model

SCHEMES = [Scheme.W8_A8, Scheme.W8_A8_DYNAMIC]
PLAIN = Techniques(smoothing=False, outlier_channels=False, bias_correction=False)


def test_a_detectors_scores_survive_beside_its_boxes(tmp_path):
    text = """g (float[N, 8, 6, 6] x) => (float[N, 6, 6, 6] y) {
        box = Conv(x, wb, bb)  logit = Conv(x, ws)  score = Sigmoid(logit)  y = Concat<axis = 1>(box, score) }"""
    weights = {"wb": normal(4, 8, 1, 1, scale=30), "bb": np.full(4, 320, "f"), "ws": normal(2, 8, 1, 1, scale=0.5)}
    quantized = quantize(write_model(tmp_path, text, **weights), Arrays.of(x=normal(16, 8, 6, 6)))
    expected, actual = (output.reshape(16, 6, -1) for output in quantized.outputs())
    assert snr(expected[:, 4:], actual[:, 4:]) > 30
    assert quantized.operators()["QLinearConv"] == 2
    assert "y" in quantized.reasons()
    assert quantized.result.summary.check.outputs["y"].worst_channel_snr > 30


def test_one_convolution_that_gives_boxes_and_scores_keeps_a_float_output(tmp_path):
    text = "g (float[N, 8, 6, 6] x) => (float[N, 6, 6, 6] y) { inner = Conv(x, w0)  y = Conv(inner, w) }"
    sizes = np.array([100, 100, 100, 100, 0.1, 0.1], "f").reshape(6, 1, 1, 1)
    source = write_model(tmp_path, text, w0=normal(8, 8, 1, 1), w=normal(6, 8, 1, 1) * sizes)
    quantized = quantize(source, Arrays.of(x=normal(16, 8, 6, 6)))
    expected, actual = (output.reshape(16, 6, -1) for output in quantized.outputs())
    assert snr(expected[:, 4:], actual[:, 4:]) > 28
    assert "ranges differ too much" in quantized.reasons()["y"]


def test_a_ruined_channel_is_reported_though_the_whole_reads_well(tmp_path):
    weight = normal(16, 6) * np.array([300, 300, 300, 300, 0.1, 0.1], "f")
    source = write_model(tmp_path, "g (float[N, 16] x) => (float[N, 6] y) { y = MatMul(x, w) }", w=weight)
    per_tensor = WeightSettings(granularity=Granularity.TENSOR)
    result = quantize(source, Arrays.of(x=normal(16, 16)), weight=per_tensor, techniques=PLAIN).result
    assert result.summary.check.outputs["y"].snr > 30
    assert "nothing is left of channel" in result.ruined[0]


def test_a_ruined_model_is_named_as_such(tmp_path):
    result = quantize(*mlp(tmp_path), activation=ActivationSettings(percentile=55.0)).result
    assert "Output 'y' is ruined" in result.ruined[0]


def test_the_one_layer_that_ruins_a_model_is_named_with_a_rule_that_mends_it(tmp_path):
    text = """g (float[N, 32] x) => (float[N, 8] y) {
        harmless = MatMul(x, w0)  h = Relu(harmless)  cancelling = MatMul(h, w1)
        first, second = Split<axis = 1, num_outputs = 2>(cancelling)  y = Sub(first, second) }"""
    large = normal(32, 8, scale=1000)
    source = write_model(tmp_path, text, w0=normal(32, 32), w1=np.hstack([large, large + normal(32, 8, seed=1)]))
    samples = Arrays.of(x=normal(32, 32))
    [ruin] = quantize(source, samples).result.ruined
    assert "of the error comes from cancelling." in ruin
    rule = Rule(RuleKind.BY_MODULE, re.search(r'"(\d+)": null', ruin)[1], None)
    assert quantize(source, samples, rules=(rule,)).snr() > 25


def test_a_module_that_became_two_layers_is_named_once(tmp_path):
    text = """g (float[N, 32] x) => (float[N, 8] y) {
        h = Relu(x)  one = MatMul(x, w0)  other = MatMul(h, w1)
        a, b = Split<axis = 1, num_outputs = 2>(one)  c, d = Split<axis = 1, num_outputs = 2>(other)
        left = Sub(a, b)  right = Sub(c, d)  y = Add(left, right) }"""
    large = normal(32, 8, scale=1000)
    cancelling = np.hstack([large, large + normal(32, 8, seed=1)])
    model = ir.load(source := write_model(tmp_path, text, w0=cancelling, w1=cancelling * 1.4))
    label_modules(model)
    one, other = (node for node in model.graph if node.op_type == "MatMul")
    set_members(other, members(one))
    ir.save(model, source)
    [ruin] = quantize(source, Arrays.of(x=normal(32, 32))).result.ruined
    assert "100% of the error comes from one." in ruin and ruin.count("null") == 1


def test_an_output_that_is_no_longer_finite_fails_the_step(tmp_path):
    weight = np.array([[1, 1e-4], [1, 1e-4]], "f")
    text = "g (float[N, 2] x) => (float[N, 2] y) { product = MatMul(x, w)  y = Reciprocal(product) }"
    per_tensor = WeightSettings(granularity=Granularity.TENSOR)
    with pytest.raises(StepError, match="not finite"):
        quantize(
            write_model(tmp_path, text, w=weight), Arrays.of(x=normal(8, 2) + 9), weight=per_tensor, techniques=PLAIN
        )


@pytest.mark.parametrize("fill", [-1e4, -3.4e38, -np.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_attention_mask_stays_in_float(tmp_path, scheme, fill):
    text = """g (float[N, 8, 32] x, float[N, 1, 8] mask) => (float[N, 8, 32] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  keys = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, keys)  masked = Add(scores, mask)  weights = Softmax(masked)
        context = MatMul(weights, v)  y = MatMul(context, wo) }"""
    weights = {name: normal(32, 32, seed=seed, scale=0.1) for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
    mask = np.zeros((16, 1, 8), "f")
    mask[..., 5:] = fill
    quantized = quantize(
        write_model(tmp_path, text, **weights), Arrays.of(x=normal(16, 8, 32), mask=mask), scheme=scheme
    )
    assert quantized.snr() > 30
    assert quantized.reasons()["scores"] == "both operands are activations"


def test_a_layer_that_reads_a_masks_fill_is_not_given_a_range(tmp_path):
    source = write_model(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f"))
    x = normal(8, 4)
    x[:, 3] = -3.4e38
    quantized = quantize(source, Arrays.of(x=x))
    assert "no integer range" in quantized.reasons()["y"]
    np.testing.assert_allclose(*quantized.outputs(), rtol=1e-5)


def test_padding_tokens_do_not_widen_a_range(tmp_path):
    source, samples = mlp(tmp_path)
    real = np.broadcast_to(np.arange(12) < 7, (4, 12))
    padded = [
        Batch({"x": np.where(real[..., None], b.inputs["x"], np.float32(1e3))}, 4, None, real) for b in samples.items
    ]
    trimmed = [Batch({"x": batch.inputs["x"][:, :7]}, 4) for batch in samples.items]
    assert quantize(source, Arrays(padded)).path.read_bytes() == quantize(source, Arrays(trimmed)).path.read_bytes()


def test_old_files_list_every_weight_as_an_input(tmp_path):
    text = "g (float[N, 8] x, float[8, 4] w) => (float[N, 4] y) { y = MatMul(x, w) }"
    quantized = quantize(write_model(tmp_path, text, opset=8, ir_version=3, w=normal(8, 4)), Arrays.of(x=normal(8, 8)))
    assert quantized.operators()["MatMulIntegerToFloat"] == 1
    assert quantized.snr() > 30


@pytest.mark.parametrize("scheme", SCHEMES)
def test_shared_constants_are_copied_on_write(tmp_path, scheme):
    text = """g (int64[N, 5] ids) => (float[N, 5, 40] y, float[N, 5, 32] other, float[40, 32] copy) {
        tokens = Gather(table, ids)  first = LayerNormalization(tokens, gain, shift)
        tied = Transpose(table)  y = MatMul(first, tied)
        other = LayerNormalization(tokens, gain, shift)  copy = Neg(table) }"""
    gain = np.where(np.arange(32) < 2, 40, 1).astype("f")
    source = write_model(tmp_path, text, table=normal(40, 32), gain=gain, shift=normal(32))
    quantized = quantize(source, Arrays.of(ids=np.random.default_rng(0).integers(0, 40, (16, 5))), scheme=scheme)
    assert quantized.result.summary.smoothed_inputs == 1
    assert quantized.snr(0) > 30 and quantized.snr(1) > 35
    np.testing.assert_array_equal(*quantized.outputs(2))


def test_a_weight_that_layers_share_is_saved_once(tmp_path):
    text = "g (float[N, 96] x) => (float[N, 96] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    x = normal(32, 96) * np.geomspace(1, 9, 96, dtype="f")
    quantized = quantize(write_model(tmp_path, text, w=normal(96, 96)), Arrays.of(x=x))
    assert sum(tensor.dims == [96, 96] for tensor in quantized.model.graph.initializer) == 1
    assert quantized.snr() > 25


@pytest.mark.parametrize("granularity", [Granularity.TENSOR, Granularity.CHANNEL])
def test_dead_channels_and_tiny_weights_with_a_large_bias(tmp_path, granularity):
    text = """g (float[N, 4, 5, 5] x) => (float[N, 4, 5, 5] y, float[N, 4, 5, 3] z) {
        y = Conv(x, w, b)  z = MatMul(y, m) }"""
    weight = normal(4, 4, 1, 1) * np.array([0, 1e-9, 1e-30, 1e-7], "f").reshape(4, 1, 1, 1)
    source = write_model(
        tmp_path, text, w=weight, b=np.array([0, 5, -3, 4], "f"), m=normal(5, 3) * np.array([0, 1, 1], "f")
    )
    quantized = quantize(source, Arrays.of(x=normal(8, 4, 5, 5)), weight=WeightSettings(granularity=granularity))
    assert quantized.operators()["QLinearConv"] == 1
    assert quantized.snr(0) > 40 and quantized.snr(1) > 30


@pytest.mark.parametrize("choice", [{}, {"portable": True}, {"scheme": Scheme.W8_A8_DYNAMIC}], ids=str)
@pytest.mark.parametrize("kind", ["MatMul", "Conv", "grouped", "depthwise"])
def test_the_default_file_is_the_same_from_any_machine_and_never_saturates(tmp_path, monkeypatch, kind, choice):
    """The largest inputs meet the largest weights, all of one sign."""
    operator, shape = {
        "MatMul": ("MatMul", (7, 5)),
        "Conv": ("Conv", (5, 6, 3, 3)),
        "grouped": ("Conv<group = 2>", (4, 3, 3, 3)),
        "depthwise": ("Conv<group = 6>", (6, 1, 3, 3)),
    }[kind]
    text = f"g (float[N, 6, 7, 7] x) => (float[N, C, H, W] y) {{ y = {operator}(x, w) }}"
    source = write_model(tmp_path, text, w=1 + normal(*shape, scale=0.02))
    samples = Arrays.of(x=1 + normal(8, 6, 7, 7, scale=0.02))
    bounded = quantize(source, samples, instruction_set=InstructionSet.AVX2, techniques=PLAIN, **choice).model
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("platform.machine", lambda: "aarch64")
        default = quantize(source, samples, techniques=PLAIN, **choice)
    assert default.model == bounded
    assert default.snr() > 40
    full = quantize(source, samples, instruction_set=InstructionSet.VNNI, techniques=PLAIN)
    if this_instruction_set().saturates and kind != "depthwise":
        assert full.snr() < 15
        assert any("overflow" in text for text in full.result.warnings)


def test_opset_11_is_raised_and_the_step_says_so(tmp_path):
    quantized = quantize(*residual_cnn(tmp_path, opset=11, ir_version=6))
    assert quantized.operators()["QLinearConv"] == 4
    assert quantized.snr() > 35
    assert quantized.result.warnings == ["The opset was raised from 11 to 13, for these weights or norms."]


@pytest.mark.parametrize("scheme", Scheme)
@pytest.mark.parametrize("bias", [(), (1,), (6,), (1, 6), (4, 1), (4, 6), None])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 1)])
def test_every_form_of_gemm(tmp_path, scheme, bias, trans_a, trans_b):
    operands = "a, w" if bias is None else "a, w, b"
    text = f"""g (float[4, 32] x) => (float[4, 6] y) {{ a = {"Transpose" if trans_a else "Identity"}(x)
        y = Gemm<transA = {trans_a}, transB = {trans_b}, alpha = -0.5, beta = 2.0>({operands}) }}"""
    weights = {"w": normal(6, 32) if trans_b else normal(32, 6)} | ({} if bias is None else {"b": normal(*bias) + 2})
    quantized = quantize(write_model(tmp_path, text, **weights), Arrays.of(x=normal(16, 32)), scheme=scheme)
    assert (30 if scheme.bits == 8 else 17) < quantized.snr() < 70
    assert not quantized.result.warnings


@pytest.mark.parametrize("scheme", SCHEMES)
def test_products_inside_if_and_loop_are_quantized(tmp_path, scheme):
    text = """g (float[N, 16] x) => (float[N, 16] y) {
        total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = t () => (float[N, 16] a) { a = MatMul(x, w1) },
            else_branch = e () => (float[N, 16] b) { b = MatMul(x, w2) }>
        y = Loop(two, yes, chosen) <body = l (int64 i, bool go, float[N, 16] h) => (bool on, float[N, 16] next) {
            on = Identity(go)  next = MatMul(h, w3) }> }"""
    weights = {f"w{index}": normal(16, 16, seed=index) for index in (1, 2, 3)}
    source = write_model(tmp_path, text, zero=np.float32(0), two=np.int64(2), yes=np.bool_(True), **weights)
    quantized = quantize(source, Arrays.of(x=normal(32, 16)), scheme=scheme)
    assert quantized.result.summary.modules == {"dynamic integer product": 3}
    assert quantized.result.summary.check.integer_kernels == {"DynamicQuantizeMatMul": 2}  # one branch, and the loop
    assert 25 < quantized.snr() < 60


def test_a_float16_model_stores_integers(tmp_path):
    text = "g (float16[N, 32] x) => (float16[N, 8] y) { y = MatMul(x, w) }"
    source = write_model(tmp_path, text, w=normal(32, 8, scale=1e-3).astype("f2"))
    quantized = quantize(source, Arrays.of(x=normal(8, 32).astype("f2")))
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in quantized.model.graph.initializer}
    assert quantized.snr() > 35


def test_the_runtime_does_not_quantize_a_convolution_that_was_left_in_float(tmp_path):
    rules = (Rule(RuleKind.BY_NAME, "depthwise", None),)
    assert quantize(*residual_cnn(tmp_path), rules=rules).operators()["QLinearConv"] == 3


@pytest.mark.parametrize("scheme", [Scheme.W8_A8, Scheme.W8_A16])
def test_quantizing_twice_changes_no_weight(tmp_path, scheme):
    once = quantize(*residual_cnn(tmp_path), scheme=scheme)
    twice = quantize(once.path.rename(tmp_path / "once.onnx"), once.samples, scheme=scheme)
    assert twice.reasons()["stem"] == "its weight is already quantized"
    np.testing.assert_array_equal(*twice.outputs())


def test_percentile_calibration_needs_no_more_memory_for_more_samples(tmp_path):
    source, _ = mlp(tmp_path)
    batch, peaks = Batch({"x": normal(4, 256, 64)}, 4), []
    for count in (4, 4, 64):  # the first run also pays for imports
        tracemalloc.start()
        quantize(source, Arrays([batch] * count), activation=ActivationSettings(None, CalibrationMethod.PERCENTILE))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_weights_in_a_file_of_their_own(tmp_path):
    source, samples = mlp(tmp_path)
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin", size_threshold=0)
    stored = (tmp_path / "weights.bin").read_bytes()
    assert quantize(source, samples).snr() > 30
    assert (tmp_path / "weights.bin").read_bytes() == stored


def test_a_table_of_masks_stays_in_float(tmp_path):
    text = "g (int64[N] ids) => (float[N, 4] y) { mask = Gather(table, ids)  y = Softmax(mask) }"
    table = np.where(np.tri(4), normal(4, 4), -np.inf).astype("f")
    quantized = quantize(write_model(tmp_path, text, table=table), Arrays.of(ids=np.arange(8) % 4))
    assert "infinity" in quantized.reasons()["mask"]
    np.testing.assert_array_equal(*quantized.outputs())
