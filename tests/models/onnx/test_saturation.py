import numpy as np
import pytest

from np_cli.models.onnx.saturation import has_saturating_weights
from tests.tiny_models import write_graph

QDQ = "q = QuantizeLinear(x, s)  a = DequantizeLinear(q, s)  b = DequantizeLinear(w, s)"
TALL = np.array([[65, 0], [64, 0]])  # its first column sums to 129, and 255 * 129 does not fit in 16 bits


@pytest.mark.parametrize(
    ("body", "weight", "expected"),
    [
        ("q = QuantizeLinear(x, s)  i = MatMulInteger(q, w)  y = Cast<to = 1>(i)", TALL, True),
        (f"{QDQ}  y = MatMul(a, b)", TALL, True),
        (f"{QDQ}  y = MatMul(a, b)", TALL.clip(max=64), False),
        (f"{QDQ}  y = MatMul(a, b)", TALL.T, False),
        (f"{QDQ}  y = Gemm<transB = 1>(a, b)", TALL.T, True),
        ("b = DequantizeLinear(w, s)  y = MatMul(x, b)", TALL, False),  # a float kernel runs it
        (f"{QDQ}  y = Conv(a, b)", TALL.T.reshape(2, 2, 1, 1), True),
        (f"{QDQ}  y = Conv<group = 2>(a, b)", TALL.T.reshape(2, 1, 1, 2), False),
    ],
)
def test_only_neighbours_that_an_integer_kernel_sums_can_overflow(tmp_path, body, weight, expected):
    shape = ", ".join("2" * weight.ndim)
    text = f"g (float[{shape}] x) => (float[{', '.join('ABCD'[: weight.ndim])}] y) {{ {body} }}"
    write_graph(tmp_path / "model.onnx", text, w=np.ascontiguousarray(weight, np.int8), s=np.array(1, np.float32))
    assert has_saturating_weights(tmp_path) == expected
