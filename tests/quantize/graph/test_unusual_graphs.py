"""Graphs that differ from the common models in one way, which once met a gap in np or in the runtime."""

import shutil

import numpy as np
import onnx
import pytest

from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.optimize.graph import rewrite_graph
from np_cli.quantize.graph.settings import Override, QuantizeSettings, Rule, RuleKind, Techniques
from np_cli.quantize.settings import ActivationSettings
from tests.quantize.graph.harness import Arrays, analyze_sensitivity, normal, quantize, write_model

CLIPPING = Override(activation=ActivationSettings(calibration_method=CalibrationMethod.HISTOGRAM))


def matrices(*names, dtype=np.float32):
    return {name: normal(32, 32, seed=seed, scale=0.2).astype(dtype) for seed, name in enumerate(names)}


@pytest.mark.parametrize(
    ("attributes", "in_integers"),
    [
        ("dilations = [1, 1]", 1),
        ("dilations = [2, 2]", 0),
        ("ceil_mode = 1", 1),
        ("ceil_mode = 1, count_include_pad = 1", 0),
    ],
)
def test_an_average_pool_runs_in_integers_only_where_that_kernel_is_right(tmp_path, attributes, in_integers):
    text = f"""g (float[N, 4, 6, 6] x) => (float[N, 4, H, W] y) {{ a = Conv(x, w)
        pool = AveragePool<kernel_shape = [3, 3], strides = [2, 2], {attributes}>(a)  y = Conv(pool, w) }}"""
    quantized = quantize(write_model(tmp_path, text, 19, w=normal(4, 4, 1, 1)), Arrays.of(x=normal(16, 4, 6, 6)))
    assert quantized.operators()["QLinearAveragePool"] == in_integers
    assert quantized.snr() > 28


def test_a_factor_along_a_dynamic_axis_multiplies_in_float(tmp_path):
    text = "g (float[N, 4, T] x, float[T] s) => (float[N, 4, T] y) { a = Conv(x, w)  b = Mul(a, s)  y = Conv(b, w) }"
    batches = [Arrays.of(8, x=normal(8, 4, length), s=normal(8)[:length]).items[0] for length in (5, 7)]
    quantized = quantize(write_model(tmp_path, text, w=normal(4, 4, 1)), Arrays(batches))
    assert quantized.operators()["QLinearConv"] == 2
    assert quantized.snr() > 28


def test_layers_that_read_one_tensor_may_have_different_ranges(tmp_path):
    text = "g (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, v)  b = MatMul(x, w)  y = Mul(a, b) }"
    source, rules = write_model(tmp_path, text, **matrices("v", "w")), (Rule(RuleKind.BY_NAME, "b", CLIPPING),)
    quantized = quantize(source, Arrays.of(512, x=normal(4096, 32)), rules=rules)  # with a tail worth clipping
    assert quantized.operators()["QuantizeLinear"] == 2
    assert quantized.snr() > 28


def test_portable_products_of_matrices_run_in_integers(tmp_path):
    text = "g (float[N, 32] x) => (float[N, 32] y) { a = Gemm(x, w, b)  h = Tanh(a)  y = MatMul(h, w) }"
    source = write_model(tmp_path, text, b=normal(32), **matrices("w"))
    quantized = quantize(source, Arrays.of(x=normal(16, 32)), portable=True)
    assert not quantized.result.summary.check.float_kernels
    assert quantized.snr() > 28


def test_joined_float16_layers_can_be_parted(tmp_path):
    text = """g (float16[N, T, 32] x) => (float16[N, T, 32] y) {
        q = MatMul(x, u)  k = MatMul(x, v)  z = MatMul(x, w)  both = Mul(q, k)  y = Mul(both, z) }"""
    source = write_model(tmp_path, text, **matrices("u", "v", "w", dtype=np.float16))
    joined = rewrite_graph(load_graph(source), ["PatternHandlerFuseQKV"]).model
    assert [node.op_type for node in joined.graph].count("MatMul") == 1
    save_graph(joined, source)
    samples = Arrays.of(x=normal(8, 3, 32).astype(np.float16))
    assert quantize(source, samples, rules=(Rule(RuleKind.BY_NAME, "k", None),)).snr() > 35


@pytest.mark.parametrize("settings", [{}, {"scheme": Scheme.W4_A16, "portable": True}])
def test_layers_inside_functions_are_quantized_and_the_interface_stays_as_declared(tmp_path, settings):
    text = """g (float[N, 32] x) => (float[rows, 32] y) { y = local.dense(x, w) }
        <domain: "local", opset_import: ["" : 18]> dense (a, b) => (c) { p = MatMul(a, b)  c = Tanh(p) }"""
    model = onnx.load(source := write_model(tmp_path, text, **matrices("w")))
    model.opset_import.add(domain="local", version=1)
    model.graph.input[0].metadata_props.add(key="unit", value="metres")
    onnx.save(model, source)
    quantized = quantize(source, Arrays.of(x=normal(16, 32)), **settings)
    assert quantized.model.graph.output == model.graph.output
    assert 15 < quantized.snr() < 60


def test_branches_may_use_the_same_names(tmp_path):
    text = """g (float[N, 32] x) => (float[N, 32] y) { sum = ReduceSum<keepdims = 0>(x)  p = Greater(sum, zero)
        y = If(p)<then_branch = a () => (float[N, 32] r) { r = MatMul(x, w) },
                  else_branch = b () => (float[N, 32] r) { r = Add(x, x) }> }"""
    quantized = quantize(write_model(tmp_path, text, zero=np.float32(0), **matrices("w")), Arrays.of(x=normal(32, 32)))
    assert quantized.result.summary.modules["dynamic integer product"] == 1
    assert quantized.snr() > 35


def test_a_residual_is_kept_out_of_a_written_out_norm(tmp_path):
    text = """g (float[N, T, 32] x) => (float[N, T, 32] y) { a = MatMul(x, w)  h = Add(a, x)
        mean = ReduceMean<axes = [-1]>(h)  d = Sub(h, mean)  square = Pow(d, two)
        variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, tiny)  root = Sqrt(safe)  unit = Div(d, root)
        scaled = Mul(unit, gain)  n = Add(scaled, shift)  y = Tanh(n) }"""
    constants = {"two": np.float32(2), "tiny": np.float32(1e-5), "gain": normal(32), "shift": normal(32, seed=1)}
    source = write_model(tmp_path, text, 14, **constants, **matrices("w"))
    operators = quantize(source, Arrays.of(x=normal(8, 3, 32))).operators()
    assert (operators["LayerNormalization"], operators["SkipLayerNormalization"]) == (1, 0)


def test_an_override_that_changes_nothing_is_reported(tmp_path):
    text = "g (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, w)  y = Add(a, x) }"
    source, rules = write_model(tmp_path, text, **matrices("w")), (Rule(RuleKind.BY_OPERATOR, "ADD", CLIPPING),)
    (warning,) = quantize(source, Arrays.of(x=normal(16, 32)), rules=rules).result.warnings
    assert "`by_operator ADD` has no effect" in warning


def test_a_second_step_leaves_scales_and_outlier_channels_alone(tmp_path):
    text = "g (int64[N, T] ids) => (float[N, T, 32] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }"
    table = normal(50, 256)
    table[:, :4] *= 60
    samples = Arrays.of(ids=np.arange(400).reshape(16, 25) % 50)
    once = quantize(
        write_model(tmp_path, text, table=table, w=normal(256, 32)), samples, techniques=Techniques(smoothing=False)
    )
    assert once.result.summary.outlier_channels
    twice = quantize(shutil.copy(once.path, once.source), samples)
    assert twice.result.warnings[0].startswith("Nothing was quantized")
    assert np.array_equal(*twice.outputs())


def test_trials_carry_a_constant_that_is_shaped_at_run_time(tmp_path):
    text = """g (float[N, 32] x, int64[2] size) => (float[N, 32] y) { offset = Reshape(flat, size)
        a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = MatMul(c, w)  y = Add(d, offset) }"""
    source = write_model(tmp_path, text, flat=normal(32), **matrices("w"))
    samples = Arrays.of(16, x=normal(16, 32), size=np.array([1, 32]))
    assert len(analyze_sensitivity(source, QuantizeSettings(), samples).modules) == 4
