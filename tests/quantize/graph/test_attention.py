"""Fused attention and unread tokens, on the forms that exporters write. Both must keep the float result."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest

from np_cli.formats.schemes import Scheme
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.optimize.graph import rewrite_graph
from np_cli.quantize.graph.settings import QuantizeSettings, Rule, RuleKind, Techniques
from np_cli.targets.lookup import graph_support
from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer
from tests.quantize.graph.harness import Arrays, list_modules, normal, quantize, run, snr, write_model

MASKS = {
    "none": "masked = Identity(scaled)",
    "by key": """real = Cast<to = 1>(m4)  hidden = Sub(one, real)  bias = Mul(hidden, lowest)
        masked = Add(scaled, bias)""",
    "from booleans": """seen = Cast<to = 9>(m4)  real = Cast<to = 1>(seen)  hidden = Sub(one, real)
        bias = Mul(hidden, lowest)  masked = Add(scaled, bias)""",
    "where": "seen = Cast<to = 9>(m4)  bias = Where(seen, zero, lowest)  masked = Add(bias, scaled)",
    "masked_fill": """real = Cast<to = 1>(m4)  hidden = Sub(one, real)  filled = Cast<to = 9>(hidden)
        bias = Where(filled, lowest, hidden)  masked = Add(scaled, bias)""",
    "guarded": "seen = Cast<to = 9>(m4)  bias = Where(seen, zero, never)  masked = Add(scaled, bias)",
    "filled scores": """size = Shape(scaled)  seen = Cast<to = 9>(m4)  unseen = Not(seen)  all = Expand(unseen, size)
        masked = Where(all, lowest, scaled)""",
    "for each head": """seen = Cast<to = 9>(m4)  bias = Where(seen, zero, lowest)  copies = Expand(bias, by_head)
        masked = Add(scaled, copies)""",
    "with positions": """real = Cast<to = 1>(m4)  near = Mul(real, slopes)  biased = Add(near, scaled)
        seen = Cast<to = 9>(m4)  bias = Where(seen, zero, lowest)  masked = Add(biased, bias)""",
    "soft": "real = Cast<to = 1>(m4)  bias = Mul(real, one_half)  masked = Add(scaled, bias)",
}
HEADS = """
    q = MatMul(n, wq)  k0 = MatMul(n, wk)  k = Add(k0, bk)  v = MatMul(n, wv)
    q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
    qt = Transpose<perm = [0, 2, 1, 3]>(q4)  kt = Transpose<perm = [0, 2, 3, 1]>(k4)
    vt = Transpose<perm = [0, 2, 1, 3]>(v4)"""
PACKED_HEADS = """
    joined = MatMul(n, w3)  five = Reshape(joined, packed)  first = Transpose<perm = [2, 0, 3, 1, 4]>(five)
    q5, k5, v5 = Split<num_outputs = 3>(first)  qt = Squeeze(q5, axis0)  k4 = Squeeze(k5, axis0)
    vt = Squeeze(v5, axis0)  kt = Transpose<perm = [0, 1, 3, 2]>(k4)"""


def block(folder, mask="none", heads=HEADS, ending="y = Identity(out)", shape="N, T, 32"):
    guard = "nan = IsNaN(p0)  p = Where(nan, zero, p0)" if mask == "guarded" else "p = Identity(p0)"
    text = f"""g (float[N, T, 32] x, int64[N, T] mask) => (float[{shape}] y) {{
        m4 = Unsqueeze(mask, middle)  n = LayerNormalization(x, gain) {heads}
        scores = MatMul(qt, kt)  scaled = Div(scores, root)  {MASKS[mask]}  p0 = Softmax(masked)  {guard}
        mixed = MatMul(p, vt)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)  context = Reshape(back, flat)
        o = MatMul(context, wo)  h = Add(o, x)  n2 = LayerNormalization(h, gain)
        up = MatMul(n2, wu)  active = Tanh(up)  out = Add(active, h)  {ending} }}"""
    names = ("wq", "wk", "wv", "wo", "wu")
    constants = {name: normal(32, 32, seed=seed, scale=0.2) for seed, name in enumerate(names)}
    constants |= {"w3": normal(32, 96, scale=0.2), "bk": normal(32), "gain": np.ones(32, "f")}
    constants |= {"slopes": normal(4, 1, 1), "by_head": np.array([1, 4, 1, 1])}
    scalars = {"root": 8**0.5, "one": 1, "one_half": 0.5, "zero": 0, "low": -1e4, "lowest": -3.4e38, "never": -np.inf}
    lists = {"heads": [0, 0, 4, 8], "packed": [0, 0, 3, 4, 8], "flat": [0, 0, 32], "middle": [1, 2], "axis0": [0]}
    constants |= {name: np.float32(value) for name, value in scalars.items()}
    constants |= {name: np.array(value) for name, value in (lists | {"token0": 0, "last": -1}).items()}
    return write_model(folder, text, **constants)


def inputs(batch, tokens):
    lengths = np.arange(batch)[::-1] * 2 % (tokens + 1)  # the last sample sees no key at all
    return {"x": normal(batch, tokens, 32), "mask": (np.arange(tokens) < lengths[:, None]).astype(np.int64)}


def prepared(source, shapes=((4, 7), (1, 1), (3, 3)), **settings):
    """The prepared model's operators, once its results are shown to be the source's."""
    model, path = OnnxQuantizer.open(source, QuantizeSettings(**settings)).model, source.with_name("prepared.onnx")
    save_graph(model, path)
    for shape in shapes:
        assert snr(run(source, inputs(*shape))[0], run(path, inputs(*shape))[0]) > 100
    return model, Counter(node.op_type for node in model.graph)


def optimized(source):
    save_graph(rewrite_graph(load_graph(source), graph_support("onnxruntime").default_handlers).model, source)
    return source


@pytest.mark.parametrize("heads", [HEADS, PACKED_HEADS], ids=["separate", "packed"])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_fused_exactly(tmp_path, mask, heads):
    _, operators = prepared(block(tmp_path, mask, heads))
    assert (operators["MultiHeadAttention"], operators["Softmax"], operators["Transpose"]) == (1, 0, 0)


@pytest.mark.parametrize("scheme", [Scheme.W8_A8, Scheme.W8_A8_DYNAMIC])
@pytest.mark.parametrize("mask", MASKS)
def test_joined_q_k_and_v_run_inside_the_integer_attention_kernel(tmp_path, mask, scheme):
    quantized = quantize(optimized(block(tmp_path, mask)), Arrays.of(**inputs(16, 9)), scheme=scheme)
    operators = quantized.operators()
    assert operators["MultiHeadAttention" if mask in ("by key", "soft", "with positions") else "QAttention"] == 1
    assert not operators["SkipLayerNormalization"]
    assert quantized.snr() > 30
    assert not quantized.result.warnings


ODD_FORMS = {
    "segments": "real = Cast<to = 1>(m4)  hidden = Sub(one, real)  bias = Mul(hidden, low)  masked = Add(scaled, bias)",
    "additive": "bias = Cast<to = 1>(m4)  masked = Add(scaled, bias)",
    "truncated": """real = Cast<to = 1>(m4)  part = Mul(real, one_half)  whole = Cast<to = 7>(part)
        filled = Cast<to = 9>(whole)  bias = Where(filled, low, part)  masked = Add(scaled, bias)""",
    "cast to flags": """seen = Cast<to = 9>(m4)  fill = Where(seen, zero, low)  flags = Cast<to = 9>(fill)
        bias = Cast<to = 1>(flags)  masked = Add(scaled, bias)""",
    "by query and key": """seen = Cast<to = 9>(m4)  column = Transpose<perm = [0, 1, 3, 2]>(m4)
        same = Equal(m4, column)  both = And(same, seen)  bias = Where(both, zero, low)  masked = Add(scaled, bias)""",
}
ODD_MASKS = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1, 1, 2, 2, 0], [0, 0, 0, 0, 0], [0, 0, 0, -10_000, -10_000]])


@pytest.mark.parametrize("form", [*ODD_FORMS, "where", "guarded", "masked_fill", "filled scores", "from booleans"])
def test_any_mask_means_what_it_did_in_the_source(tmp_path, monkeypatch, form):
    """Calibration sees only zeros and ones, with padding last."""
    monkeypatch.setitem(MASKS, form, (MASKS | ODD_FORMS)[form])
    source, given = block(tmp_path, form), {"x": normal(5, 5, 32), "mask": ODD_MASKS}
    (expected,) = run(source, given)
    prepared(source, shapes=())
    quantized = quantize(optimized(source), Arrays.of(**inputs(16, 9)), scheme=Scheme.W8_A8_DYNAMIC)
    for path, least in ((tmp_path / "prepared.onnx", 60), (quantized.path, 28)):
        assert min(map(snr, expected, run(path, given)[0])) > least


def test_an_override_reaches_one_of_the_joined_layers(tmp_path):
    source, rules = optimized(block(tmp_path, "where")), (Rule(RuleKind.BY_NAME, "k0", None),)
    rows = {row.name: row.precision for row in list_modules(source, QuantizeSettings(rules=rules))}
    assert (rows["q"], rows["k0"], rows["v"]) == ("W8-A8", "float", "W8-A8")
    quantized = quantize(source, Arrays.of(**inputs(16, 9)), rules=rules)
    assert quantized.operators()["MatMulIntegerToFloat"] == 4
    assert quantized.snr() > 30


@pytest.mark.parametrize("settings", [{"portable": True}, {"techniques": Techniques(fused_attention=False)}])
def test_fusion_can_be_switched_off(tmp_path, settings):
    model, operators = prepared(block(tmp_path), **settings)
    assert operators["Softmax"] == 1
    assert list(model.opset_imports) == [""]


def test_scores_filled_with_an_ordinary_number_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(MASKS, "mild", "seen = Cast<to = 9>(m4)  masked = Where(seen, scaled, one_half)")
    assert prepared(block(tmp_path, "mild"))[1]["Softmax"] == 1


def test_attention_whose_weights_are_read_is_left_alone(tmp_path):
    source = block(tmp_path, ending="peak = ReduceMax<keepdims = 0>(p)  y = Mul(out, peak)")
    assert prepared(source)[1]["Softmax"] == 1


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("after_handlers", [False, True])
@pytest.mark.parametrize("token", ["token0", "last"])
def test_only_keys_and_values_are_computed_for_unread_tokens(tmp_path, token, after_handlers, portable):
    source = block(tmp_path, "where", ending=f"y = Gather<axis = 1>(out, {token})", shape="N, 32")
    model, _ = prepared(optimized(source) if after_handlers else source, portable=portable)
    linears = [node for node in model.graph if node.op_type == "MatMul" and node.inputs[1].is_initializer()]
    assert sum(node.inputs[1].shape[1] for node in linears if node.inputs[0].shape[1] == "T") == 64
    rules = (Rule(RuleKind.BY_NAME, "q$", None),)
    rows = {row.name: row.precision for row in list_modules(source, QuantizeSettings(rules=rules))}
    assert (rows["q"], rows["k0"]) == ("float", "W8-A8")


def test_tokens_that_a_mean_reads_are_all_computed(tmp_path):
    ending = "first = Gather<axis = 1>(out, token0)  mean = ReduceMean<keepdims = 0>(out)  y = Add(first, mean)"
    model, _ = prepared(block(tmp_path, ending=ending, shape="N, 32"))
    assert all(node.inputs[0].shape[1] == "T" for node in model.graph if node.op_type == "MatMul")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_bert_from_torchs_older_exporter(tmp_path, attention):
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    bert = BertForSequenceClassification(BertConfig(vocab_size=50, attn_implementation=attention, **sizes)).eval()
    given = {"input_ids": np.random.default_rng(0).integers(0, 50, (8, 9)), "attention_mask": np.ones((8, 9), np.int64)}
    given["attention_mask"][::2, 6:] = 0
    source, axes = tmp_path / "bert.onnx", {name: {0: "batch", 1: "sequence"} for name in given}
    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.from_numpy, given.values()))
        torch.onnx.export(bert, example, source, input_names=list(given), dynamic_axes=axes, dynamo=False)
    quantized = quantize(optimized(source), Arrays.of(**given))
    operators = quantized.operators()
    assert (operators["QAttention"], operators["MultiHeadAttention"]) == (1, 1)  # the last block has one query
    assert quantized.snr() > 25


def test_the_mask_of_a_model_with_a_tokenizer_is_known_to_be_boolean(tmp_path, monkeypatch):
    monkeypatch.setitem(MASKS, "segments", ODD_FORMS["segments"])
    model = onnx.load(source := block(tmp_path, "segments"))
    for names in (node.input for node in model.graph.node):
        names[:] = ["attention_mask" if name == "mask" else name for name in names]
    next(each for each in model.graph.input if each.name == "mask").name = "attention_mask"
    onnx.save(model, source)
    x, mask = inputs(16, 9).values()
    samples, source = Arrays.of(x=x, attention_mask=mask), optimized(source)
    assert not quantize(source, samples).operators()["QAttention"]
    source.with_name("tokenizer.json").touch()
    quantized = quantize(source, samples)
    assert quantized.operators()["QAttention"] == 1 and quantized.snr() > 30
