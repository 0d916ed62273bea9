import numpy as np
import onnx
import pytest

from np_cli.errors import SettingError
from np_cli.quantize.graph.ffn.settings import FfnPrecision, Residual
from tests.quantize.graph.ffn.harness import Converted, convert, encoder, fidelity, peer_quantized
from tests.quantize.graph.harness import Arrays, mlp, normal, write_model

# Each Add but the last, with the norm and the Add that read it.
STREAM = [
    ("attention_add0", "mlp_norm0", "mlp_add0"),
    ("mlp_add0", "attention_norm1", "attention_add1"),
    ("attention_add1", "mlp_norm1", "mlp_add1"),
    ("mlp_add1", "attention_norm2", "attention_add2"),  # an outlier comes in here
    ("attention_add2", "mlp_norm2", "mlp_add2"),
]


def branches(result):
    """For each Add: how it is carried on, and how it reaches the norm."""
    return [(result.arrives(add), result.arrives(norm)) for _, norm, add in STREAM]


@pytest.fixture(params=["calibrated", pytest.param("repaired", marks=pytest.mark.slow), "repaired gemm"])
def quantize(request, tmp_path):
    """Quantizes an encoder from float with data, or from the peer's output with none."""

    def run(outlier=0.0, **settings):
        source, samples = encoder(tmp_path, outlier=outlier, gemm="gemm" in request.param)
        start, data = (source, samples) if request.param == "calibrated" else (peer_quantized(source, samples), None)
        result = convert(start, data, **settings)
        again = convert(result.path, data, "again.onnx", **settings)
        assert again.path.read_bytes() == result.path.read_bytes()
        return result, fidelity(source, result.path, samples)

    return run


def test_calibration_gives_each_reader_its_own_pair_and_leaves_scores_in_float(tmp_path):
    result = convert(*encoder(tmp_path, masked=True))
    assert {result.arrives(f"{name}{at}") for name in ("qkv", "proj", "up", "down") for at in range(3)} == {"int8"}
    assert branches(result) == [("int8", "int8")] * 5
    assert not result.shared_pairs()
    scores = [("scores1", 0), ("scores1", 1), ("scaled1", 0), ("masked1", 1), ("soft1", 0), ("mixed1", 0)]
    assert {result.arrives(*edge) for edge in scores} == {"fp32"}


@pytest.mark.parametrize("gemm", [False, True])
@pytest.mark.parametrize("residual", [Residual.AUTO, Residual.INT16])
def test_the_result_loads_at_recent_opsets(tmp_path, gemm, residual):
    source, samples = encoder(tmp_path, layers=2, opset=21, gemm=gemm, outlier=20)
    for start, data in ((source, samples), (peer_quantized(source, samples), None), (tmp_path / "peer.onnx", samples)):
        result = convert(start, data, residual=residual)
        assert result.arrives("up1") == "int8" and fidelity(source, result.path, samples) > 17


def test_a_result_that_the_runtime_computes_in_float_is_reported(tmp_path):
    assert "only 0 of 12 INT8 FFNs" in convert(*encoder(tmp_path, gemm=True)).result.warnings[0]
    assert not convert(*mlp(tmp_path)).result.warnings


@pytest.mark.parametrize("residual", [Residual.BF16, Residual.INT16, Residual.FP32, Residual.KEEP])
def test_a_named_precision_carries_the_stream_and_the_norm_stays_int8(quantize, residual):
    result, snr = quantize(residual=residual)
    assert branches(result) == [("int8" if residual is Residual.KEEP else residual, "int8")] * 5
    assert snr > 17


def test_the_filter_names_the_adds(quantize):
    result, _ = quantize(residual=Residual.BF16, residual_filter="attention_add[12]")
    assert [carry for carry, _ in branches(result)] == ["int8", "int8", "bf16", "int8", "bf16"]


def test_auto_leaves_a_narrow_stream_in_int8(quantize):
    assert branches(quantize()[0]) == [("int8", "int8")] * 5


def test_auto_lifts_only_the_carrying_branch_past_a_mild_outlier(quantize, request):
    outlier = 100 if "calibrated" in request.node.name else 45  # with nothing measured, auto is more wary
    assert branches(quantize(outlier=outlier)[0]) == [("int8", "int8")] * 3 + [("bf16", "int8")] * 2


def test_auto_lifts_both_branches_where_int8_would_destroy_them(quantize):
    assert quantize(outlier=3000, residual=Residual.BF16)[1] < 3
    result, snr = quantize(outlier=3000)
    assert branches(result) == [("int8", "int8")] * 3 + [("bf16", "bf16")] * 2
    assert result.result.summary.residual_adds[3].largest == pytest.approx(3000, rel=0.02)
    assert snr > 17
    assert not result.result.ruined


def test_a_repair_with_data_measures_again_and_repeats_exactly(tmp_path):
    source, samples = encoder(tmp_path, outlier=3000)
    result = convert(peer_quantized(source, samples), samples)
    assert branches(result) == [("int8", "int8")] * 3 + [("bf16", "bf16")] * 2
    assert fidelity(source, result.path, samples) > 17
    assert convert(result.path, samples, "again.onnx").path.read_bytes() == result.path.read_bytes()


def test_a_collapse_is_reported(quantize, request):
    result = quantize(outlier=3000, residual=Residual.KEEP)[0].result
    if "calibrated" in request.node.name:
        assert "is ruined:" in result.ruined[0]
    else:
        assert "is ruined on random inputs" in result.warnings[0]


def test_the_norms_branch_keeps_the_recorded_scale_and_the_rest_is_untouched(tmp_path):
    peer = Converted(peer_quantized(*encoder(tmp_path)))
    assert peer.shared_pairs()
    result = convert(peer.path, residual=Residual.BF16)

    def grid(model, name):
        return [model.constants[each].item() for each in model.maker(model.node(name).input[0]).input[1:]]

    for name in ("mlp_norm0", "attention_norm2", "up1", "gelu1", "soft1"):
        assert grid(result, name) == grid(peer, name)


def test_auto_frees_a_mask_that_another_tool_quantized(tmp_path):
    source, samples = encoder(tmp_path, masked=True)
    peer = peer_quantized(source, samples)
    assert fidelity(source, peer, samples) < 12
    assert fidelity(source, convert(peer).path, samples) > 20


def test_after_a_post_norm_block_the_norms_output_carries_the_stream(tmp_path):
    result = convert(*encoder(tmp_path, post_norm=True), residual=Residual.BF16)
    assert [result.arrives(name) for name in ("attention_norm1", "up1", "mlp_add1")] == ["int8", "int8", "bf16"]


def test_without_data_a_float_stream_can_be_bf16_but_not_int16(tmp_path):
    source, _ = encoder(tmp_path)
    assert branches(convert(source)) == [("fp32", "fp32")] * 5
    assert branches(convert(source, residual=Residual.BF16)) == [("bf16", "fp32")] * 5
    with pytest.raises(SettingError, match="INT16 needs the range"):
        convert(source, residual=Residual.INT16)


@pytest.mark.parametrize("clamp", ["Relu({})", "Clip({}, zero, six)"])
def test_lifting_a_pair_keeps_the_clamp_that_was_folded_into_it(tmp_path, clamp):
    text = f"""g (float[N, 16] x) => (float[N, 16] y) {{ up = Gemm(x, w, b)  a = {clamp.format("up")}
        down = Gemm(a, v, b)  sum = Add(x, down)  y = {clamp.format("sum")} }}"""
    weights = {"w": normal(16, 16), "v": normal(16, 16, seed=1, scale=0.2), "b": normal(16)}
    source = write_model(tmp_path, text, **weights, zero=np.float32(0), six=np.float32(6))
    peer = peer_quantized(source, samples := Arrays.of(x=normal(32, 16)))
    assert clamp[:4] not in {node.op_type for node in onnx.load(peer).graph.node}
    assert clamp[:4] not in {node.op_type for node in convert(peer, residual=Residual.KEEP).graph.node}
    for data, precision in ((samples, FfnPrecision.INT8), (None, FfnPrecision.FP32)):
        assert fidelity(source, convert(peer, data, precision=precision).path, samples) > 25


def test_a_stream_that_is_the_output_is_lifted_too(tmp_path):
    text = "g (float[N, 16] x) => (float[N, 16] y) { update = Gemm(x, w, b)  y = Add(x, update) }"
    source = write_model(tmp_path, text, w=normal(16, 16), b=normal(16))
    peer = peer_quantized(source, Arrays.of(x=normal(32, 16)))
    for residual, last in ((Residual.BF16, "Cast"), (Residual.FP32, "Add"), (Residual.KEEP, "DequantizeLinear")):
        assert convert(peer, residual=residual).maker("y").op_type == last
