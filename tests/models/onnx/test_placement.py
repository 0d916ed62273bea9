import numpy as np

from np_cli.models.onnx.placement import TracedKernel, summarize_placement, time_operators, trace_kernels
from np_cli.models.session import Placement
from tests.tiny_models import write_graph

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def test_the_trace_shows_the_runtimes_own_fusions(tmp_path):
    text = """g (uint8[N,8] x) => (uint8[N,8] y) {
        a = DequantizeLinear(x, scale, zero)  b = DequantizeLinear(w, scale, zero)
        c = MatMul(a, b)  y = QuantizeLinear(c, scale, zero) }"""
    weights = {"w": np.eye(8, dtype=np.uint8), "scale": np.array(0.5, np.float32), "zero": np.array(0, np.uint8)}
    [kernel] = trace_kernels(write_graph(tmp_path / "m.onnx", text, **weights), {"x": np.ones((2, 8), np.uint8)})
    assert (kernel.operator, kernel.provider, kernel.output_types) == ("QLinearMatMul", CPU, ("uint8",))


def test_work_on_the_cpu_is_never_called_gpu():
    def kernel(operator, provider, dtype="float"):
        return TracedKernel("", operator, provider, (dtype,), (dtype,), 1)

    shapes, copy = kernel("Concat", CPU, "int64"), kernel("MemcpyToHost", CUDA)
    on_gpu, fell_back = kernel("Relu", CUDA), kernel("QLinearConv", CPU, "uint8")
    assert summarize_placement([shapes, copy, on_gpu], "cuda:1") == Placement("cuda:1")
    assert summarize_placement([copy, on_gpu, fell_back], "cuda:1") == Placement("cuda:1+cpu", ("QLinearConv",))
    assert summarize_placement([copy, fell_back], "cuda:1") == Placement("cpu", ("QLinearConv",))


def test_operators_are_counted_for_one_run_and_a_branch_is_not_counted_twice(tmp_path):
    text = """g (float[256,256] x, bool c) => (float[256,256] y) {
        a = MatMul(x, x)  b = Neg(a)
        y = If(c) <then_branch = t () => (float[256,256] p) { p = MatMul(b, x) },
                   else_branch = e () => (float[256,256] q) { q = Abs(b) }> }"""
    inputs = {"x": np.ones((256, 256), np.float32), "c": np.array(True)}
    times = time_operators(write_graph(tmp_path / "m.onnx", text), inputs)
    assert {each.operator: each.calls for each in times} == {"MatMul": 2, "Neg": 1}
    assert times[0].milliseconds >= times[1].milliseconds > 0
