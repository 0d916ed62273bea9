"""What holds whichever handlers run."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.optimize.graph import rewrite_graph
from np_cli.optimize.handlers.catalog import GRAPH_HANDLERS
from np_cli.optimize.rewrite.driver import Driver, RuleError
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from tests.optimize.handlers.graphs import (
    ALL,
    DEFAULTS,
    assert_equivalent,
    assert_same_outputs,
    operators,
    parse,
    rewrite,
    run,
    session,
)

REDUNDANT = "a = Relu({0}) b = Relu(a) {1} = Cast<to=1>(b)"


def optimized(text, **options):
    before = parse(text, **options)
    after, _ = rewrite(before, *DEFAULTS)
    assert_equivalent(after, before)
    return after


def test_if_bodies_are_rewritten():
    after = optimized(f"""(float[n,4] x, bool c) => (y) {{y = If(c) <
        then_branch = p () => (float[n,4] t) {{{REDUNDANT.format("x", "t")}}},
        else_branch = q () => (float[n,4] t) {{{REDUNDANT.format("x", "t")}}}>}}""")
    assert operators(after) == "If Relu Relu"


def test_a_loop_body_folds_outer_weights_and_trusts_no_carried_size():
    after = optimized("""(float[1,4] x, float[4,4] W) => (float[m,4] y) <int64 turns = {3}, int64[2] row = {1,-1}>
        {y = Loop(turns, , x) <body = p (int64 i, bool c, float[1,4] s) => (bool d, float[m,4] t)
        {d = Identity(c) w = Transpose(W) a = MatMul(x, w) f = Reshape(s, row) r = ReduceSum(f) b = Add(a, r)
         t = Concat<axis=0>(s, b)}>}""")
    assert operators(after) == "Loop Identity Gemm Reshape ReduceSum Add Concat"


def test_what_follows_a_loop_knows_its_type():
    after = optimized("""(float[4] x) => (float[4] y) <int64 turns = {2}> {l = Loop(turns, , x) <body =
        p (int64 i, bool c, float[4] s) => (bool d, float[4] t) {d = Identity(c) t = Neg(s)}> y = Cast<to=1>(l)}""")
    assert operators(after) == "Loop Identity Neg"


def test_scan_bodies_are_rewritten():
    after = optimized(f"""(float[4] s, float[n,4] x) => (y) {{y = Scan(s, x) <num_scan_inputs = 1,
        body = p (float[4] h, float[4] e) => (float[4] t) {{u = Add(h, e) {REDUNDANT.format("u", "t")}}}>}}""")
    assert operators(after) == "Scan Add Relu"


def test_local_functions_are_rewritten_for_each_call():
    function = """<domain: "local", opset_import: ["": 19]> scaled <by> (v) => (r)
        {k = Constant<value_float: float = @by>() m = Mul(v, k) r = Relu(m)}"""
    text = "(float[n,4] x) => (float[n,4] y) {a = local.scaled<by=2.0>(x) y = local.scaled<by=1.0>(a)}"
    assert operators(optimized(text, functions=function)) == "Mul Relu"


def test_outputs_keep_their_names_when_nothing_is_left_to_compute_them():
    after = optimized("""(float[n,4] x, float[4] C) => (same, y, twin, folded)
        {same = Cast<to=1>(x) y = Relu(x) twin = Relu(x) folded = Neg(C)}""")
    assert sorted(operators(after).split()) == ["Constant", "Identity", "Identity", "Relu"]


def test_an_initializer_that_is_an_input_can_still_be_replaced():
    before = parse("(float x, float k, float unread) => (y) <float k = {1}, float unread = {0}> {y = Mul(x, k)}")
    after, fired = rewrite(before, *ALL)
    assert not fired
    assert_equivalent(after, before)


def test_weights_that_an_old_format_had_to_list_as_inputs_are_constants():
    before = parse("(float x, float k) => (y) <float k = {1}> {r = Relu(x) y = Mul(r, k)}", opset=8)
    before.ir_version = 3
    after, _ = rewrite(before, *ALL)
    assert operators(after) == "Relu"
    assert session(after).inputs == session(before).inputs


def test_stale_recorded_shapes_are_not_believed():
    before = parse("(float[n,4] x) => (y) <int64[2] s = {1,-1}> {a = Relu(x) y = Reshape(a, s)}")
    before.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 4]))
    assert operators(rewrite(before, *ALL)[0]) == "Relu Reshape"


def test_axes_that_share_a_placeholder_name_are_not_taken_as_equal():
    before = parse("(float[a,b] x, float[a,b] z) => (y) {s = Shape(z) r = Reshape(x, s) y = Relu(r)}")
    assert operators(rewrite(before, *ALL)[0]) == "Relu"
    for axis in (axis for value in before.graph.input for axis in value.type.tensor_type.shape.dim):
        axis.dim_param = "?"
    assert operators(rewrite(before, *ALL)[0]) == "Shape Reshape Relu"


def test_an_empty_batch_still_runs():
    before = parse("""(float[n,s,8] x) => (y) <int64[2] t = {2,4}>
        {h = Shape<end=2>(x) u = Concat<axis=0>(h, t) y = Reshape<allowzero=1>(x, u)}""")
    after, _ = rewrite(before, *ALL)
    assert operators(after) == "Reshape"
    for shape in ([0, 3, 8], [3, 0, 8]):
        inputs = {"x": np.zeros(shape, np.float32)}
        assert_same_outputs(run(after, inputs), run(before, inputs))


def test_shapes_and_types_are_recorded():
    after = optimized("(float[n,s,4] x) => (y) {a = Flatten<axis=2>(x) b = Cast<to=11>(a) y = Neg(b)}")
    values = [node.outputs[0] for node in ir.from_proto(after).graph]
    assert (values[1].dtype, values[1].shape) == (ir.DataType.DOUBLE, ["n*s", 4])


def test_contrib_operators_pass_through():
    text = f"""(float[n,4] x, float[4] C) => (float[n,4] y) {{k = com.microsoft.QuickGelu(C)
        g = com.microsoft.BiasGelu(x, k) h = com.microsoft.BiasGelu(x, k) s = Add(g, h)
        {REDUNDANT.format("s", "y")}}}"""
    assert operators(optimized(text)) == "QuickGelu BiasGelu BiasGelu Add Relu Cast"


def test_quantized_structure_survives():
    text = """(float[n,4] x, float[3,4] W) => (y, z) <float s = {0.05}, int8 o = {0}, int64 i = {0}> {
        q = QuantizeLinear(x, s, o) a = DequantizeLinear(q, s, o) b = DequantizeLinear(q, s, o)
        wq = QuantizeLinear(W, s, o) w = DequantizeLinear(wq, s, o) t = Transpose(w) p = MatMul(a, t)
        pq = QuantizeLinear(p, s, o) y = DequantizeLinear(pq, s, o) z = Gather(b, i)}"""
    assert operators(rewrite(parse(text), *ALL)[0]) == operators(parse(text))


@pytest.mark.parametrize("opset", [9, 11, 12, 13, 17, 18, 19, 21, 23, 24, 25])
def test_opsets(opset):
    before = parse(
        """(float[n,4,5,5] x, float[4,4,3,3] W, float[4] V, float[4,3] Q, float[4,3] K) => (q, k) {c = Conv(x, W)
        b = BatchNormalization(c, V, V, V, V) g = GlobalAveragePool(b) f = Flatten(g)
        q = MatMul(f, Q) k = MatMul(f, K)}""",
        opset,
    )
    after, _ = rewrite(before, *DEFAULTS)
    assert operators(after) == "Conv GlobalAveragePool Flatten Gemm Split"
    assert after.opset_import[0].version == max(opset, 11)
    assert_equivalent(after, before)


def test_a_fold_that_would_overflow_float16_is_refused():
    text = "(float16[n,1] x) => (y) <float16[1,1] w = {{27648}}, float16 k = {{{}}}> {{p = MatMul(x, w) y = Mul(p, k)}}"
    half, sixteen_thousand = 14336, 29696  # the text syntax writes float16 as bits; the weight is 4096
    assert rewrite(parse(text.format(half)), "FuseMathToLinear")[1]
    assert not rewrite(parse(text.format(sixteen_thousand)), "FuseMathToLinear")[1]


def test_a_long_chain_of_folds_needs_no_deep_recursion():
    steps = " ".join(f"v{i + 1} = Mul(v{i}, k)" for i in range(1500))
    text = f"(float[n,80] x, float[80,80] W) => (v1500) <float k = {{1.0001}}> {{v0 = MatMul(x, W) {steps}}}"
    assert operators(optimized(text)) == "Gemm"


def test_weights_stay_on_disk_until_they_are_written_one_at_a_time(tmp_path):
    layers, weight_bytes = range(24), 4 * 512 * 512
    weights = ", ".join(f"float[512,512] W{i}" for i in layers)
    nodes = " ".join(f"t{i} = Transpose(W{i}) p{i} = MatMul(v{i}, t{i}) v{i + 1} = Tanh(p{i})" for i in layers)
    save_graph(
        ir.from_proto(parse(f"(float[n,512] v0, {weights}) => (v24) {{{nodes}}}")),
        tmp_path / "a.onnx",
        external_data=True,
    )
    tracemalloc.start()
    rewritten = rewrite_graph(load_graph(tmp_path / "a.onnx"), GRAPH_HANDLERS)
    save_graph(rewritten.model, tmp_path / "b.onnx", external_data=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rewritten.history.count("PatternHandlerFoldConstantPermute") == 24
    assert peak < 6 * weight_bytes


def test_rules_that_undo_each_other_are_detected():
    def swap(g, node):
        return g.copy(node, *reversed(node.inputs))

    driver = Driver(
        ir.from_proto(parse("(float a, float b) => (y) {y = Add(a, b)}")),
        [RewriteRule("Swap", Phase.FOLD, ("Add",), swap, False)],
    )
    with pytest.raises(RuleError, match="Swap: it went round in a loop"):
        driver.simplify()
