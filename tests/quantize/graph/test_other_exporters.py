"""Graphs as other exporters and optimizers write them."""

import numpy as np
import onnx
import pytest

from np_cli.formats.schemes import Scheme
from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.saturation import has_saturating_weights
from np_cli.models.onnx.session import OnnxSession, ort
from np_cli.optimize.graph import optimize_graph
from np_cli.optimize.handlers.catalog import USUAL_HANDLERS
from np_cli.quantize.graph.settings import QuantizeSettings, Rule, RuleKind
from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer
from tests.quantize.graph.harness import Arrays, Quantized, normal, quantize, quantize_graph, run, snr, write_model


def shrinkage(quantized):
    return quantized.path.stat().st_size / quantized.source.stat().st_size


def written(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def prepared_snr(source, inputs):
    """Of the float graph after the quantizer's own rewrites."""
    path = source.with_name("prepared.onnx")
    save_graph(OnnxQuantizer.open(source, QuantizeSettings()).model, path)
    return min(map(snr, run(source, inputs), run(path, inputs))), written(path)


def importing(path, domain):
    model = onnx.load(path)
    model.opset_import.add(domain=domain, version=1)
    onnx.save(model, path)
    return path


def recurrent(folder, operator, outputs="y"):
    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator]
    shape = "T, 2, N, 64" if outputs == "y" else "2, N, 64"
    text = f"""g (float[N, T, 96] x) => (float[{shape}] y) {{ t = Transpose<perm = [1, 0, 2]>(x)
        {outputs} = {operator}<hidden_size = 64, direction = "bidirectional">(t, W, R, B) }}"""
    weights = {"W": normal(2, gates * 64, 96, scale=0.1), "R": normal(2, gates * 64, 64, scale=0.05)}
    path = write_model(folder, text.replace(", y =", "unread, y ="), **weights, B=normal(2, gates * 128, scale=0.1))
    model = onnx.load(path)
    model.graph.node[-1].output[0] = model.graph.node[-1].output[0].replace("unread", "")
    onnx.save(model, path)
    return path, Arrays.of(x=normal(8, 10, 96))


@pytest.mark.parametrize("outputs", ["y", ", y"], ids=["sequence", "last state alone"])
def test_an_lstm_runs_on_the_integer_kernel(tmp_path, outputs):
    quantized = quantize(*recurrent(tmp_path, "LSTM", outputs))
    assert quantized.result.summary.check.integer_kernels == {"DynamicQuantizeLSTM": 1}
    assert quantized.snr() > 30 and shrinkage(quantized) < 0.32
    assert not has_saturating_weights(tmp_path)


@pytest.mark.parametrize(
    ("operator", "settings", "least_snr", "size"),
    [
        ("GRU", {}, 35, 0.32),
        ("RNN", {}, 35, 0.35),
        ("LSTM", {"portable": True}, 35, 0.32),
        ("LSTM", {"scheme": Scheme.W4_A16}, 18, 0.2),
    ],
)
def test_a_recurrent_layer_with_no_integer_kernel_keeps_integer_weights(tmp_path, operator, settings, least_snr, size):
    quantized = quantize(*recurrent(tmp_path, operator), **settings)
    assert quantized.snr() > least_snr and shrinkage(quantized) < size
    assert quantized.operators() == {"Transpose": 1, operator: 1}  # the weights are expanded at load


def test_a_rule_leaves_recurrent_layers_in_float_and_that_is_no_failure(tmp_path):
    quantized = quantize(*recurrent(tmp_path, "LSTM"), rules=(Rule(RuleKind.BY_OPERATOR, "RECURRENT", None),))
    assert quantized.snr() > 200 and not quantized.result.summary.no_gain


@pytest.mark.parametrize(
    ("equation", "operands", "weight"),
    [
        ("bthd,hdo->bto", "x, w", (4, 16, 48)),
        ("bthd,dko->bthok", "x, w", (16, 8, 24)),
        ("ohd,bthd->tbo", "w, x", (48, 4, 16)),
        ("...d,od->...o", "x, w", (192, 16)),
    ],
)
def test_an_einsum_with_a_weight_is_an_integer_matmul(tmp_path, equation, operands, weight):
    x, w = normal(8, 5, 4, 16), normal(*weight)
    axes = ", ".join("?" * np.einsum(equation, *((x, w) if operands[0] == "x" else (w, x))).ndim)
    text = f'g (float[N, T, 4, 16] x) => (float[{axes}] y) {{ y = Einsum<equation = "{equation}">({operands}) }}'
    quantized = quantize(write_model(tmp_path, text, w=w), Arrays.of(x=x))
    assert quantized.result.summary.check.integer_kernels == {"MatMulIntegerToFloat": 1}
    assert quantized.snr() > 33


@pytest.mark.parametrize(
    "node",
    [
        "FusedMatMul<transB = 1, alpha = 0.5>(flat, w)",
        'FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.3>(flat, w, b)',
        'FusedConv<pads = [1, 1, 1, 1], activation = "Clip", activation_params = [0.0, 2.0]>(x, k, b)',
        'FusedConv<pads = [1, 1, 1, 1], activation = "Relu">(x, k, b, x)',
    ],
    ids=lambda node: node[:11] + node[-4:],
)
def test_the_weights_of_the_runtimes_fused_operators_are_quantized(tmp_path, node):
    axes = "N, 16, 4, 4" if "Conv" in node else "N, 16"
    text = f"g (float[N, 16, 4, 4] x) => (float[{axes}] y) {{ flat = Flatten(x)  y = com.microsoft.{node} }}"
    weights = {"w": normal(16, 256), "k": normal(16, 16, 3, 3, scale=0.1), "b": normal(16)}
    source, samples = (
        importing(write_model(tmp_path, text, **weights), "com.microsoft"),
        Arrays.of(x=normal(16, 16, 4, 4)),
    )
    assert prepared_snr(source, samples.items[0].inputs)[0] > 100
    quantized = quantize(source, samples)
    assert sum(quantized.result.summary.check.integer_kernels.values()) == 1 and quantized.snr() > 28


def test_a_bert_that_the_runtimes_optimizer_has_fused_is_quantized(tmp_path):
    text = """g (int32[N, T] ids, int32[N, T] segments, int32[N, T] mask) => (float[N, T, 64] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, segments, words, places, kinds, gain, shift, mask)
        y = com.microsoft.Attention<num_heads = 4>(e, w, b, lengths) }"""
    weights = {
        "words": normal(300, 64), "places": normal(32, 64), "kinds": normal(2, 64), "gain": 1 + normal(64, scale=0.1),
        "shift": normal(64, seed=1), "w": normal(64, 192, scale=0.1), "b": normal(192),
    }  # fmt: skip
    generator = np.random.default_rng(0)
    ids, segments = (generator.integers(0, size, (8, 12), np.int32) for size in (300, 2))
    samples = Arrays.of(ids=ids, segments=segments, mask=(np.arange(12) < np.arange(5, 13)[:, None]).astype(np.int32))
    source = importing(write_model(tmp_path, text, **weights), "com.microsoft")
    assert prepared_snr(source, samples.items[0].inputs)[0] > 100
    quantized = quantize(source, samples)
    assert quantized.result.summary.check.integer_kernels == {"QAttention": 1}
    assert quantized.snr() > 30 and shrinkage(quantized) < 0.35


def half_network(folder):
    text = """g (float16[N, 8, 8, 8] x) => (float16[N, 10] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)  f = Flatten(r)
        wide = Cast<to = 1>(f)  root = Sqrt(wide)  narrow = Cast<to = 10>(root)
        h = Gemm(narrow, w2)  y = MatMul(h, w3) }"""
    weights = {"w1": normal(16, 8, 3, 3, scale=0.1), "b1": normal(16), "w2": normal(1024, 128, scale=0.03)}
    weights = {name: each.astype(np.float16) for name, each in {**weights, "w3": normal(128, 10)}.items()}
    return write_model(folder, text, **weights), Arrays.of(x=normal(16, 8, 8, 8).astype(np.float16))


def test_a_float16_graph_gets_integer_kernels_and_keeps_its_interface(tmp_path):
    quantized = quantize(*half_network(tmp_path))
    assert sum(quantized.result.summary.check.integer_kernels.values()) == 3
    assert list(quantized.model.graph.output) == list(onnx.load(quantized.source).graph.output)
    assert quantized.snr() > 22 and shrinkage(quantized) < 0.55


def test_what_a_float16_graph_leaves_in_float_stays_16_bits_in_the_file(tmp_path):
    quantized = quantize(*half_network(tmp_path), rules=(Rule(RuleKind.BY_NAME, "h", None),))
    assert quantized.snr() > 22 and shrinkage(quantized) < 1.02


def test_a_weight_only_scheme_leaves_a_float16_graph_in_float16(tmp_path):
    quantized = quantize(*half_network(tmp_path), scheme=Scheme.W8_A16)
    assert next(node for node in quantized.model.graph.node if node.op_type == "Conv").input[0] == "x"


def merged_decoder(folder):
    def branch(name, activation):
        return f"""{name} () => (float[N, T, 500] {name}_logits) {{
            e = Gather(table, ids)  q = MatMul(e, wq)  k = MatMul(e, wk)  m = Mul(q, k)  a = {activation}(m)
            head = Transpose<perm = [1, 0]>(table)  {name}_logits = MatMul(a, head) }}"""

    text = f"""g (int64[N, T] ids, bool[1] cached) => (float[N, T, 500] logits) {{
        logits = If(cached) <then_branch = {branch("warm", "Tanh")}, else_branch = {branch("cold", "Relu")}> }}"""
    weights = {"table": normal(500, 128), "wq": normal(128, 128, scale=0.1), "wk": normal(128, 128, seed=1, scale=0.1)}
    ids = np.random.default_rng(0).integers(0, 500, (4, 6))
    return write_model(folder, text, **weights), Arrays.of(1, ids=ids, cached=np.array([True, False] * 2))


@pytest.mark.parametrize("scheme", [Scheme.W8_A8, Scheme.W8_A16])
def test_weights_that_branches_share_and_a_tied_head_are_stored_once(tmp_path, scheme):
    source, samples = merged_decoder(tmp_path)
    optimized = tmp_path / "optimized.onnx"
    assert not optimize_graph(source, optimized, USUAL_HANDLERS, samples).summary.rejected_handlers
    assert optimized.stat().st_size < 1.02 * source.stat().st_size
    quantized = quantize(optimized, samples, scheme=scheme)
    assert quantized.snr() > 25 and quantized.path.stat().st_size < 0.29 * source.stat().st_size


def test_a_map_output_passes_through_and_its_scores_are_checked(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 3] scores) { a = MatMul(x, w)  p = Softmax(a)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a", "c"]>(p) }"""
    source = importing(write_model(tmp_path, text, opset=12, ir_version=7, w=normal(64, 3, scale=0.1)), "ai.onnx.ml")
    model, helper = onnx.load(source), onnx.helper
    scores = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(scores))
    onnx.save(model, source)
    samples, optimized = Arrays.of(x=normal(8, 64)), tmp_path / "optimized.onnx"
    optimize_graph(source, optimized, USUAL_HANDLERS, samples)
    quantized = quantize(optimized, samples)
    assert list(quantized.model.graph.output) == list(model.graph.output)
    [before], [after] = (run(path, samples.items[0].inputs) for path in (source, quantized.path))
    assert after == [pytest.approx(row, abs=0.02) for row in before] and after != before
    assert 30 < quantized.result.summary.check.outputs["scores"].snr < 100
    assert OnnxSession(source).run(samples.items[0].inputs)["scores"].shape == (4, 3)


def test_weights_that_are_also_inputs_are_quantized_and_other_defaults_stay(tmp_path):
    text = """g (float[N, 64] x, float[64, 32] w, float[32] b, float[1] temperature) => (float[N, 32] y) {
        m = MatMul(x, w)  a = Add(m, b)  y = Div(a, temperature) }"""
    source = write_model(tmp_path, text, w=normal(64, 32), b=normal(32), temperature=np.float32([2]))
    samples, optimized, path = Arrays.of(x=normal(8, 64)), tmp_path / "optimized.onnx", tmp_path / "quantized.onnx"
    optimize_graph(source, optimized, USUAL_HANDLERS, samples)
    assert [value.name for value in onnx.load(optimized).graph.input] == ["x", "w", "b", "temperature"]
    quantized = Quantized(source, path, quantize_graph(optimized, path, QuantizeSettings(), samples), samples)
    assert quantized.result.summary.removed_inputs == ["w", "b"] and 30 < quantized.snr() < 60
    overridable = ort.InferenceSession(path).get_overridable_initializers()
    assert [each.name for each in overridable] == ["temperature"]


_CENTRED = "m = ReduceMean<axes = [-1]>(x)  d = Sub(x, m)"
_DEVIATION = "v = ReduceMean<axes = [2]>(square)  e = Add(v, epsilon)  s = Sqrt(e)"
NORMS = {
    "PyTorch": f"{_CENTRED}  square = Pow(d, two)  {_DEVIATION}  q = Div(d, s)  g = Mul(q, gain)  n = Add(g, shift)",
    "no gain": f"{_CENTRED}  square = Mul(d, d)  {_DEVIATION}  r = Reciprocal(s)  n = Mul(r, d)",
    "TensorFlow": f"""{_CENTRED}  square = Mul(d, d)  {_DEVIATION}  r = Reciprocal(s)  k = Mul(r, gain)
        a = Mul(x, k)  b = Mul(m, k)  c = Sub(shift, b)  n = Add(a, c)""",
}
NEAR_NORMS = {
    "uncentred": f"{_CENTRED}  square = Pow(d, two)  {_DEVIATION}  n = Div(x, s)",
    "another axis": NORMS["PyTorch"].replace("[2]", "[1]"),
    "another power": NORMS["PyTorch"].replace("Pow(d, two)", "Pow(d, four)"),
}


@pytest.mark.parametrize("spelling", [*NORMS, *NEAR_NORMS])
def test_a_layer_norm_is_recognized_however_it_is_spelt(tmp_path, spelling):
    text = f"g (float[N, T, 32] x) => (float[N, T, 8] y) {{ {(NORMS | NEAR_NORMS)[spelling]}  y = MatMul(n, w) }}"
    numbers = {"two": np.float32(2), "four": np.float32(4), "epsilon": np.float32(0.01)}
    source = write_model(
        tmp_path, text, opset=13, gain=normal(32), shift=normal(32, seed=1), w=normal(32, 8), **numbers
    )
    fidelity, operators = prepared_snr(source, {"x": normal(2, 5, 32) + 1})
    assert fidelity > 100
    assert (operators == ["LayerNormalization", "MatMul"]) == (spelling in NORMS)
    assert ("LayerNormalization" in operators) == (spelling in NORMS)


def test_gelu_in_an_old_opset_is_found_before_its_half_is_folded_into_the_next_layer(tmp_path):
    text = """g (float[N, T, 8] x) => (float[N, T, 8] y) { a = Div(x, root)  e = Erf(a)  p = Add(e, one)
        m = Mul(x, p)  h = Mul(m, half)  y = MatMul(h, w) }"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    source = write_model(tmp_path, text, opset=11, ir_version=6, w=normal(8, 8), **numbers)
    optimize_graph(source, tmp_path / "optimized.onnx", USUAL_HANDLERS)
    assert written(tmp_path / "optimized.onnx") == ["Gelu", "MatMul"]


def test_a_result_that_is_hardly_smaller_is_a_failure(tmp_path):
    text = "g (float[N, 200, 200] x) => (float[N, 200, 4] y) { a = Mul(x, table)  y = MatMul(a, w) }"
    source = write_model(tmp_path, text, table=normal(200, 200), w=normal(200, 4))
    reason = quantize(source, Arrays.of(x=normal(4, 200, 200))).result.summary.no_gain
    assert "of its input's size" in reason


@pytest.mark.parametrize(("mixing", "convolutions"), [("s = MatMul(h, t)  y = MatMul(s, h)", 0), ("y = Relu(h)", 2)])
def test_a_waveforms_convolutions_stay_in_float_only_before_attention(tmp_path, mixing, convolutions):
    text = f"""g (float[N, 1, 200] x) => (float[N, 18, 16] y) {{ a = Conv<strides = [5]>(x, w1)  r = Relu(a)
        t = Conv<strides = [2]>(r, w2)  frames = Transpose<perm = [0, 2, 1]>(t)  h = MatMul(frames, w3)  {mixing} }}"""
    source = write_model(tmp_path, text, w1=normal(16, 1, 10), w2=normal(16, 16, 4), w3=normal(16, 16))
    assert quantize(source, Arrays.of(x=normal(8, 1, 200))).operators()["QLinearConv"] == convolutions
