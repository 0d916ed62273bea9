"""What np writes for OpenVINO, judged by OpenVINO itself and by ONNX Runtime's reading of the same Q/DQ pairs."""

import numpy as np
import onnx_ir as ir
import pytest

from np_cli.errors import SettingError
from np_cli.formats.schemes import Scheme
from np_cli.machine.instruction_set import InstructionSet, this_instruction_set
from np_cli.quantize.graph import driver
from np_cli.quantize.graph.settings import FloatType, QuantizeSettings, Techniques
from np_cli.search.graph.automatic import MixSearch
from np_cli.targets.openvino import quantizer as own
from np_cli.targets.openvino.backend import IrConverter
from np_cli.targets.openvino.session import compile_settings, has_bf16, ov, ranked_outputs, read_model
from np_cli.targets.openvino.target import KERNELS
from tests.quantize.graph.harness import Arrays, Quantized, mlp, normal, residual_cnn, snr, write_model


def quantize(source, samples, **settings):
    settings = {"float_type": FloatType.FP32, "instruction_set": InstructionSet.AVX2} | settings
    opened = own.OpenVinoQuantizer.open(source, QuantizeSettings(kernels=KERNELS, **settings))
    result = driver.quantize(opened, path := source.with_name("quantized.onnx"), samples, MixSearch())
    IrConverter().convert(path, path.with_suffix(".xml"))
    return Quantized(source, path, result, samples)


def compiled(made):
    return ov.Core().compile_model(made.path.with_suffix(".xml"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def in_openvino(made):
    model = compiled(made)
    return np.concatenate([model(dict(batch.inputs))[0].reshape(-1) for batch in made.samples.items])


def integer_kernels(made):
    """By the names of oneDNN's kernels, such as jit_avx2_1x1_I8."""
    session = ov.Core().compile_model(made.path.with_suffix(".xml"), "CPU", {"PERF_COUNT": True})
    (request := session.create_infer_request()).infer(dict(made.samples.items[0].inputs))
    ran = (each.node_type for each in request.profiling_info if each.exec_type.lower().endswith("8"))
    return [kind for name in ran for kind in ("Convolution", "FullyConnected") if kind in name]


@pytest.mark.parametrize("as_convolutions", [True, False])
@pytest.mark.parametrize("leading", [(), (5,), (3, 2), (2, 2, 2)])
def test_smoothed_linear_layers_of_any_rank_give_what_their_pairs_say(tmp_path, leading, as_convolutions):
    axes = ", ".join(["N", *map(str, leading)])
    text = f"""g (float[{axes}, 96] x) => (float[{axes}, 32] y) {{
        active = Relu(x)  product = MatMul(active, w)  y = Add(product, b) }}"""
    sizes = np.exp(normal(96, scale=1.5))
    source = write_model(tmp_path, text, w=normal(96, 32) / sizes[:, None], b=normal(32))
    techniques = Techniques(linear_convolutions=as_convolutions, outlier_channels=False)
    made = quantize(source, Arrays.of(x=normal(64, *leading, 96) * sizes), techniques=techniques)
    assert made.result.summary.smoothed_inputs == 1 and not made.result.warnings
    assert snr(made.as_written(), in_openvino(made)) > 45
    assert integer_kernels(made) == ["Convolution" if as_convolutions and len(leading) < 3 else "FullyConnected"]


@pytest.mark.parametrize(
    ("scheme", "kernels", "least_snr"),
    [(Scheme.W8_A8, 2, 30), (Scheme.W8_A8_DYNAMIC, 2, 30), (Scheme.W8_A16, 0, 38), (Scheme.W4_A16, 0, 15)],
)
def test_each_scheme_runs_on_the_kernels_that_the_check_lists(tmp_path, scheme, kernels, least_snr):
    made = quantize(*mlp(tmp_path, width=256), scheme=scheme)
    assert len(integer_kernels(made)) == sum(made.result.summary.check.integer_kernels.values()) == kernels
    assert snr(made.outputs()[0], in_openvino(made)) > least_snr
    if not kernels:  # nothing rounds the activations
        assert snr(made.as_written(), in_openvino(made)) > 90
    assert made.path.with_suffix(".bin").stat().st_size < made.source.stat().st_size * (scheme.bits + 2) / 32


@pytest.mark.parametrize("width", [64, 72])
@pytest.mark.parametrize("scheme", [Scheme.W4_A16, Scheme.W8_A16, Scheme.W8_A8])
def test_tables_convolutions_and_recurrent_layers_of_any_width_run_as_written(tmp_path, scheme, width):
    text = """g (int64[N, 6] ids) => (float[N, 10] y) {
        rows = Gather(table, ids)  channels = Transpose<perm = [0, 2, 1]>(rows)  mixed = Conv(channels, window)
        steps = Transpose<perm = [2, 0, 1]>(mixed)  every, last = LSTM<hidden_size = 16>(steps, w, r)
        flat = Squeeze(last, zero)  y = Gemm<transB = 1>(flat, head) }"""
    shapes = {
        "table": (50, width),
        "window": (width, width, 3),
        "w": (1, 64, width),
        "r": (1, 64, 16),
        "head": (10, 16),
    }
    source = write_model(tmp_path, text, zero=np.array([0]), **{k: normal(*v, scale=0.2) for k, v in shapes.items()})
    made = quantize(source, Arrays.of(ids=np.random.default_rng(0).integers(50, size=(16, 6))), scheme=scheme)
    assert snr(made.as_written(), in_openvino(made)) > (30 if scheme is Scheme.W8_A8 else 90)


def test_a_residual_network_is_in_integers_and_as_faithful_as_it_is_written(tmp_path):
    made = quantize(*residual_cnn(tmp_path))
    expected = made.outputs()[0]
    assert len(integer_kernels(made)) == 5 and not made.result.warnings
    assert snr(expected, in_openvino(made)) > snr(expected, made.as_written()) - 3 > 25


@pytest.mark.parametrize("first", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("between", ["Relu", "Identity"])
@pytest.mark.parametrize("window", [(3,), (3, 3)])
def test_convolutions_keep_their_biases_in_a_graph_that_computes_a_shape(tmp_path, first, between, window):
    """As a vision transformer does, to repeat its class token for each image."""
    image = [12] * len(window)
    text = f"""g (float[N, 16, {", ".join(map(str, image))}] x) => (float[N, 32, T] y) {{
        wide = {first}(x, w, b)  active = {between}(wide)  mixed = Conv(active, v, c)  tokens = Reshape(mixed, flat)
        batch = Shape<end = 1>(x)  sizes = Concat<axis = 0>(batch, ones)  first = Expand(token, sizes)
        y = Concat<axis = 2>(first, tokens) }}"""
    shapes = {"w": (16, 16, *window), "b": (16,), "v": (32, 16, *window), "c": (32,), "token": (1, 32, 1)}
    weights = {name: normal(*shape, scale=0.1 if name in "wv" else 1) for name, shape in shapes.items()}
    source = write_model(tmp_path, text, flat=np.array([0, 32, -1]), ones=np.array([1, 1]), **weights)
    made = quantize(source, Arrays.of(x=normal(8, 16, *image)))
    assert snr(made.as_written(), in_openvino(made)) > 45
    assert snr(made.outputs()[0], in_openvino(made)) > 30
    assert len(integer_kernels(made)) == 1 + (first == "Conv")


@pytest.mark.parametrize("stored", [(16, 16, 3, 3), (16, 16, 9), (16, 144)])
@pytest.mark.parametrize(("scheme", "least_snr"), [(Scheme.W8_A8, 30), (Scheme.W4_A16, 18)])
def test_a_bias_stays_along_the_channels_when_the_graph_reshapes_the_weight(tmp_path, stored, scheme, least_snr):
    """The result is as high and wide as it has channels, so a bias along the wrong axis would still run."""
    text = """g (float[N, 16, 18, 18] x) => (float[N, 32, 14, 14] y) {
        flat = DequantizeLinear(w, scale)  window = Reshape(flat, square)  wide = Conv(x, window, b)
        y = Conv(wide, v, c) }"""
    weights = {"w": normal(*stored, scale=20).astype(np.int8), "v": normal(32, 16, 3, 3, scale=0.1)}
    constants = {"scale": np.array(0.005, "f"), "square": np.array([16, 16, 3, 3])}
    source = write_model(tmp_path, text, b=normal(16), c=normal(32), **weights, **constants)
    made = quantize(source, Arrays.of(x=normal(8, 16, 18, 18)), scheme=scheme)
    assert snr(made.outputs()[0], in_openvino(made)) > least_snr
    assert [len(node.inputs) for node in ir.load(made.path).graph if node.op_type == "Conv"] == [2, 2]


def test_a_convolution_of_three_channels_cannot_overflow(tmp_path):
    """Neighbours in a row of the weight are not the pairs that the kernel sums, unless it is counted by window."""
    text = "g (float[N, 3, 8, 8] x) => (float[N, 16, 7, 7] y) { y = Conv(x, w) }"
    window = np.array([[[1, 1], [1, 1]], [[-1, 1], [-1, 1]], [[-1, -1], [-1, -1]]], np.float32)
    source = write_model(tmp_path, text, w=np.tile(window, (16, 1, 1, 1)))
    made = quantize(source, Arrays.of(x=np.random.default_rng(0).uniform(0, 1, (16, 3, 8, 8)).astype(np.float32)))
    assert snr(made.as_written(), in_openvino(made)) > 45


@pytest.mark.skipif(not this_instruction_set().saturates, reason="only kernels without VNNI overflow")
def test_the_check_notices_when_openvino_does_not_compute_what_is_written(tmp_path):
    source = write_model(
        tmp_path, "g (float[N, 64] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=np.ones((64, 16), "f")
    )
    samples = Arrays.of(x=np.random.default_rng(0).uniform(0, 1, (16, 64)).astype(np.float32))
    made = quantize(source, samples, instruction_set=InstructionSet.VNNI)
    assert any("though its integers give" in text for text in made.result.warnings)


@pytest.mark.parametrize(
    ("measured", "chosen"),
    [
        ((0.85, 28.0, 27.7), "BF16"),
        ((0.92, 44.5, 39.7), "BF16"),
        ((0.8, 28.0, 25.0), "FP32"),
        ((0.99, 28.0, 28.0), "FP32"),
    ],
)
def test_bf16_must_save_time_and_lose_little(measured, chosen):
    assert own.choose_float_type(*measured)[0] == chosen


def test_the_float_type_that_was_chosen_is_in_the_summary_and_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(own, "has_bf16", lambda: True)
    monkeypatch.setattr(own, "best_seconds", lambda runs, rounds: [2.0, 1.0])
    monkeypatch.setattr(own, "_MOST_LOSS_DB", 20)
    made = quantize(*mlp(tmp_path), float_type=None)
    choice = made.result.summary.float_type
    assert choice.name == "BF16" and "50% of FP32's time" in choice.reason
    assert compile_settings(read_model(made.path.with_suffix(".xml"))) == {"INFERENCE_PRECISION_HINT": "bf16"}


def test_bf16_is_honoured_or_refused(tmp_path):
    if has_bf16():
        made = quantize(*mlp(tmp_path), scheme=Scheme.W8_A16, float_type=FloatType.BF16)
        assert any("bf16" in name for name in made.result.summary.check.float_kernels)
        return
    with pytest.raises(SettingError, match="has no BF16"):
        quantize(*mlp(tmp_path), float_type=FloatType.BF16)


def test_a_file_keeps_its_ports_names_and_which_outputs_are_ranked(tmp_path):
    text = """g (float[N, 8] x) => (float[N, 8] same, float[N, 3] best, int64[N, 3] places, float[N, 8] again) {
        copy = Identity(x)  same = Relu(copy)  again = Identity(same)  best, places = TopK(same, k) }"""
    IrConverter().convert(write_model(tmp_path, text, k=np.array([3])), path := tmp_path / "model.xml")
    model = ov.Core().read_model(path)
    assert [port.any_name for port in (*model.inputs, *model.outputs)] == ["x", "same", "best", "places", "again"]
    assert ranked_outputs(path) == {"best", "places"}
