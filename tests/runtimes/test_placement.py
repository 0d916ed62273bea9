import numpy as np

from np_cli.runtimes.placement import Kernel, Placement, summarize_placement, trace_kernels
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
        return Kernel("", operator, provider, (dtype,), (dtype,), 1)

    shapes, copy = kernel("Concat", CPU, "int64"), kernel("MemcpyToHost", CUDA)
    on_gpu, fell_back = kernel("Relu", CUDA), kernel("QLinearConv", CPU, "uint8")
    assert summarize_placement([shapes, copy, on_gpu], "cuda:1") == Placement("cuda:1")
    assert summarize_placement([copy, on_gpu, fell_back], "cuda:1") == Placement("cuda:1+cpu", ("QLinearConv",))
    assert summarize_placement([copy, fell_back], "cuda:1") == Placement("cpu", ("QLinearConv",))
