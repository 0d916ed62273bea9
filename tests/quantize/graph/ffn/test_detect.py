from collections import Counter

import numpy as np
import onnx
import pytest

from np_cli.errors import SettingError
from np_cli.quantize.graph.ffn.listing import list_ffns
from tests.quantize.graph.ffn.harness import encoder, peer_quantized
from tests.quantize.graph.harness import Arrays, normal, write_model
from tests.tiny_models import prepared, write_bert

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "cubic": 0.044715, "slope": 0.7978846,
           "quick": 1.702, "s": 0.05}  # fmt: skip


def listed(folder, body, **weights):
    constants = {"w": normal(8, 6), "b": normal(6), "z": np.int8(0), "flat": np.array([-1, 6])}
    constants |= {name: np.float32(number) for name, number in NUMBERS.items()}
    return list_ffns(
        write_model(folder, f"g (float[4, 8] x) => (float[4, 6] y) {{ {body} }}", 20, **constants | weights)
    )


def block_sizes(listing):
    return Counter((block.type, len(block.ffns)) for block in listing.blocks)


@pytest.mark.parametrize("form", ["float", "gemm", "quantized"])
def test_the_reference_encoder(tmp_path, form):
    path, samples = encoder(tmp_path, layers=12, width=512, hidden=2048, heads=16, tokens=256, gemm=form == "gemm")
    listing = list_ffns(peer_quantized(path, samples.take(1)) if form == "quantized" else path)
    assert (len(listing.ffns), listing.excluded_products, len(listing.residual_adds)) == (48, 24, 24)
    assert block_sizes(listing) == {("mlp", 2): 12, ("attention", 2): 12}
    assert Counter((row.shape, row.activation) for row in listing.ffns) == {
        ((512, 1536), None): 12, ((512, 512), None): 12, ((512, 2048), "Gelu"): 12, ((2048, 512), None): 12,
    }  # fmt: skip
    assert {row.precision for row in listing.ffns} == {"int8" if form == "quantized" else "fp32"}
    for file in tmp_path.iterdir():
        file.unlink()


def test_a_real_export_has_an_ffn_for_each_biased_linear(tmp_path):
    import torch

    model = write_bert(tmp_path / "bert")
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    listing = list_ffns(prepared(tmp_path / "bert") / "model.onnx")
    assert {row.name: row.shape for row in listing.ffns} == {
        name: (each.in_features, each.out_features) for name, each in linears.items()
    }
    assert block_sizes(listing) == {("attention", 4): 1, ("mlp", 2): 1, ("tail", 2): 1}
    assert len(listing.residual_adds) == 2


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("p = MatMul(x, w)  y = Add(p, b)", "fp32"),
        ("p = MatMul(x, w)  y = Add(b, p)", "fp32"),
        ("y = Gemm(x, w, b)", "fp32"),
        ("y = Gemm<transB = 1>(x, t, b)", "fp32"),
        ("p = Gemm(x, w)  y = Add(p, b)", "fp32"),
        ("u = Transpose(t)  p = MatMul(x, u)  y = Add(p, b)", "fp32"),
        ("p = MatMul(t, x)  y = Add(p, b)", "fp32"),
        ("p = MatMul(x, w)  q = QuantizeLinear(p, s, z)  d = DequantizeLinear(q, s, z)  y = Add(d, b)", "fp32"),
        ("p = MatMul(x, w)  n = Cast<to = 16>(p)  f = Cast<to = 1>(n)  y = Add(f, b)", "fp32"),
        ("d = DequantizeLinear(i, s, z)  p = MatMul(x, d)  y = Add(p, b)", "int8"),
        ("u = Transpose(t)  q = QuantizeLinear(u, s, z)  d = DequantizeLinear(q, s, z)  y = Gemm(x, d, b)", "int8"),
        ("n = Cast<to = 16>(w)  f = Cast<to = 1>(n)  m = Cast<to=16>(b) g = Cast<to=1>(m) y = Gemm(x, f, g)", "bf16"),
        (
            "v = com.amd.quark.BFPQuantizeDequantize(w)  c = com.amd.quark.BFPQuantizeDequantize(b)  p = MatMul(x, v)"
            "  r = com.amd.quark.BFPQuantizeDequantize(p)  y = Add(r, c)",
            "bfp",
        ),
    ],
)  # fmt: skip
def test_every_form_of_a_layer(tmp_path, body, precision):
    [row] = listed(tmp_path, body, t=normal(6, 8), i=np.ones((8, 6), np.int8)).ffns
    assert (row.shape, row.precision, row.bias, row.block) == ((8, 6), precision, "b", "tail_0")
    assert row.weight in "wti"


def test_what_is_not_an_ffn_is_counted(tmp_path):
    body = """plain = MatMul(x, w)  wide = Add(plain, table)  bare = Gemm(x, w)  turned = Transpose(bare)
        square = MatMul(wide, turned)  y = MatMul(square, stack)"""
    listing = listed(tmp_path, body, table=normal(4, 6), stack=normal(2, 4, 6))
    assert (listing.ffns, listing.blocks, listing.without_bias) == ([], [], ["plain", "bare"])
    assert (listing.excluded_products, listing.other_products) == (1, 1)


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        ("y = Relu(h)", "Relu"),
        ("y = Sigmoid(h)", "Sigmoid"),
        ("a = Sigmoid(h)  y = Mul(a, h)", "Silu"),
        ("a = Neg(h)  c = Exp(a)  d = Add(one, c)  y = Div(h, d)", "Silu"),
        ("a = Mul(h, quick)  c = Sigmoid(a)  y = Mul(h, c)", "QuickGelu"),
        ("a = Div(h, root)  c = Erf(a)  d = Add(c, one)  e = Mul(h, d)  y = Mul(e, half)", "Gelu"),
        ("r = Sqrt(two)  a = Div(h, r)  c = Erf(a)  d = Add(one, c)  e = Mul(half, h)  y = Mul(e, d)", "Gelu"),
        (
            "a = Pow(h, three)  c = Mul(cubic, a)  d = Add(h, c)  e = Mul(d, slope)  f = Tanh(e)  g = Add(f, one)"
            "  k = Mul(h, half)  y = Mul(k, g)",
            "Gelu",
        ),
        ("a = Div(h, three)  c = Erf(a)  d = Add(c, one)  e = Mul(h, d)  y = Mul(e, half)", None),
        ("a = Relu(h)  y = Add(a, h)", None),
        ("y = Mul(h, two)", None),
    ],
)
def test_activations_and_their_formulas(tmp_path, body, activation):
    listing = listed(tmp_path, f"h = Gemm(x, w, b)  {body}")
    assert (listing.ffns[0].activation, listing.residual_adds) == (activation, [])


@pytest.mark.parametrize(("hops", "activation"), [(5, "Gelu"), (8, "Gelu"), (9, None)])
def test_the_activation_is_at_most_eight_nodes_away(tmp_path, hops, activation):
    steps = ["QuantizeLinear(h{}, s, z)", "DequantizeLinear(h{}, s, z)", "Reshape(h{}, flat)"] * 3
    chain = "  ".join(f"h{at + 1} = {step.format(at)}" for at, step in enumerate(steps[:hops]))
    assert listed(tmp_path, f"h0 = Gemm(x, w, b)  {chain}  y = Gelu(h{hops})").ffns[0].activation == activation


@pytest.mark.parametrize(
    ("middle", "activation"),
    [
        ("a = Relu(h)", "Relu"),
        ("e = Div(h, root)  f = Erf(e)  g = Add(f, one)  k = Mul(h, g)  a = Mul(k, half)", "Gelu"),
    ],
)
@pytest.mark.parametrize("dedicated", [False, True])
def test_activations_survive_the_peers_quantizer(tmp_path, middle, activation, dedicated):
    listed(tmp_path, f"p = MatMul(x, w)  h = Add(p, b)  {middle}  y = Gemm(a, v, b)", v=normal(6, 6))
    options = {"extra_options": {"DedicatedQDQPair": dedicated}}
    listing = list_ffns(peer_quantized(tmp_path / "float.onnx", Arrays.of(x=normal(8, 8)), **options))
    assert [row.activation for row in listing.ffns] == [activation, None]
    assert block_sizes(listing) == {("mlp", 2): 1}


@pytest.mark.parametrize("biased", [True, False])
def test_a_gated_mlp_is_one_block(tmp_path, biased):
    bias = ", b" * biased
    body = f"""gate = Gemm(x, w{bias})  up = Gemm(x, w{bias})  a = Sigmoid(gate)  silu = Mul(gate, a)
        gated = Mul(silu, up)  down = Gemm(gated, v{", c" * biased})  y = Add(x, down)"""
    listing = listed(tmp_path, body, v=normal(6, 8), c=normal(8))
    assert [(block.type, block.ffns) for block in listing.blocks] == [("mlp", ["gate", "up", "down"])] * biased
    assert listing.without_bias == ["gate", "up", "down"] * (not biased)
    assert listing.residual_adds == ["y"]


@pytest.mark.parametrize("form", [{}, {"masked": True}, {"post_norm": True}, {"gemm": True, "outlier": 100}])
def test_only_the_streams_adds_are_residual(tmp_path, form):
    expected = [f"{name}_add{at}" for at in range(3) for name in ("attention", "mlp")]
    assert list_ffns(encoder(tmp_path, **form)[0]).residual_adds == expected


def test_attention_and_mlp_side_by_side(tmp_path):
    body = "first = Gemm(x, v)  second = Gemm(x, v)  inner = Add(x, first)  y = Add(second, inner)"
    assert listed(tmp_path, body, v=normal(8, 8)).residual_adds == ["inner", "y"]


def test_a_filter_matches_a_nodes_or_a_modules_name(tmp_path):
    model = onnx.load(path := encoder(tmp_path)[0])
    next(node for node in model.graph.node if node.name == "up1").name = "/layers.1/mlp/fc1/MatMul"
    onnx.save(model, path)
    for pattern in ("fc1/MatMul", r"mlp\.fc1$"):
        listing = list_ffns(path, pattern)
        assert [(block.name, block.ffns) for block in listing.blocks] == [("mlp_1", ["layers.1.mlp.fc1"])]
    with pytest.raises(SettingError, match="nearest names are down"):
        list_ffns(path, "dwon1")
