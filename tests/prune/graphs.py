"""Small transformers and convolutional networks in ONNX's text syntax, and a pruner fitted to one."""

import numpy as np
import onnx

from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.progress import silent
from np_cli.prune.graph import FloatGraph
from np_cli.prune.objective import Objective
from np_cli.prune.pruner import fit_pruner
from np_cli.prune.settings import Method
from np_cli.prune.sites import find_sites
from np_cli.quantize.graph.qdq import modernize
from tests.quantize.graph.harness import Arrays, normal, write_model

WIDTH, HEADS, HIDDEN = 32, 4, 64


def ints(*values):
    return np.array(values, np.int64)


# Each way gives q#, k# and v# as [batch, heads, tokens, width].
_HEADS = "  ".join(f"{p}r# = Reshape({p}l#, heads)  {p}# = Transpose<perm = [0, 2, 1, 3]>({p}r#)" for p in "qkv")
_APART = "  ".join(f"{p}m# = MatMul(n#, w{p}#)  {p}l# = Add({p}m#, b{p}#)" for p in "qkv")
PROJECTIONS = {
    "apart": f"{_APART}  {_HEADS}",
    "joined": f"j# = MatMul(n#, wj#)  ql#, kl#, vl# = Split<axis = -1, num_outputs = 3>(j#)  {_HEADS}",
    "timm": """j# = MatMul(n#, wj#)  r# = Reshape(j#, three)  t# = Transpose<perm = [2, 0, 3, 1, 4]>(r#)
        q# = Gather(t#, zero)  k# = Gather(t#, one)  v# = Gather(t#, two)""",
}
FFNS = {
    "gelu": "u# = MatMul(m#, w1#)  ub# = Add(u#, b1#)  h# = Gelu(ub#)",
    "written out": "u# = MatMul(m#, w1#)  g# = Sigmoid(u#)  h# = Mul(u#, g#)",
    "gated": """u# = MatMul(m#, wg#)  parts# = SplitToSequence<axis = -1>(u#, hidden)  a# = SequenceAt(parts#, zero)
        b# = SequenceAt(parts#, one)  g# = Relu(a#)  h# = Mul(g#, b#)""",
}
ENDS = {
    "class token": ("N, 6", "first = Gather<axis = 1>(x@, zero)  y = Gemm(first, wy)"),
    "mean": ("N, 6", "mean = ReduceMean<keepdims = 0>(x@, second)  y = MatMul(mean, wy)"),
    "tokens": ("N, ?, 6", "y = MatMul(x@, wy)"),
}


def encoder(folder, projections="apart", ffn="gelu", end="class token", tokens="T", depth=2, masked=False, edit=None):
    """With `masked`, a second input hides tokens, and all layers share a bias for each head."""
    layer = f"""n# = LayerNormalization(x#, gain)  {PROJECTIONS[projections]}
        kt# = Transpose<perm = [0, 1, 3, 2]>(k#)  s# = MatMul(q#, kt#)  sc# = Mul(s#, scale)
        {"sm# = Add(sc#, bias)  p# = Softmax(sm#)" if masked else "p# = Softmax(sc#)"}
        c# = MatMul(p#, v#)  ct# = Transpose<perm = [0, 2, 1, 3]>(c#)  cr# = Reshape(ct#, flat)
        [out#] o# = MatMul(cr#, wo#)  z# = Add(x#, o#)  m# = LayerNormalization(z#, gain)  {FFNS[ffn]}
        [down#] d# = MatMul(h#, w2#)  db# = Add(d#, b2#)  x@ = Add(z#, db#)"""
    body = "  ".join(layer.replace("#", str(at)).replace("@", str(at + 1)) for at in range(depth))
    mask = "m4 = Unsqueeze(mask, middle)  hiding = Where(m4, nought, low)  bias = Add(hiding, by_head)" * masked
    inputs = f"float[N, {tokens}, {WIDTH}] x0" + f", bool[N, {tokens}] mask" * masked
    shape, ending = (part.replace("?", str(tokens)).replace("@", str(depth)) for part in ENDS[end])
    size = tokens if isinstance(tokens, int) else 0
    weights = {"heads": ints(0, size, HEADS, 8), "three": ints(0, size, 3, HEADS, 8), "flat": ints(0, size, WIDTH)}
    weights |= {name: np.int64(at) for at, name in enumerate(("zero", "one", "two"))}
    weights |= {"hidden": np.int64(HIDDEN), "second": ints(1), "middle": ints(1, 2), "by_head": normal(HEADS, 1, 1)}
    weights |= {"nought": np.float32(0), "low": np.float32(-1e9), "scale": np.float32(8**-0.5)}
    weights |= {"gain": np.ones(WIDTH, "f"), "wy": normal(WIDTH, 6)}
    shapes = {f"w{p}": (WIDTH, WIDTH) for p in "qkvo"} | {f"b{p}": (WIDTH,) for p in "qkv2"} | {"b1": (HIDDEN,)}
    shapes |= {"wj": (WIDTH, 3 * WIDTH), "w1": (WIDTH, HIDDEN), "wg": (WIDTH, 2 * HIDDEN), "w2": (HIDDEN, WIDTH)}
    for at in range(depth):
        for seed, (name, shape_of) in enumerate(shapes.items()):
            weights[f"{name}{at}"] = normal(*shape_of, seed=100 * at + seed, scale=shape_of[0] ** -0.5)
    if edit:
        edit(weights)
    text = f"g ({inputs}) => (float[{shape}] y) {{ {mask}  {body}  {ending} }}"
    return write_model(folder, text, opset=20, **{name: each for name, each in weights.items() if name in text})


def bottleneck(folder, depthwise=False, edit=None):
    pads = 'auto_pad = "SAME_LOWER"' if depthwise else "pads = [0, 1, 1, 0]"
    text = f"""g (float[N, 16, H, W] x0) => (float[N, 6] y) {{
        a = Conv(x0, w1, b1)  ar = Relu(a)
        b = Conv<pads = [1, 1, 1, 1], group = {32 if depthwise else 1}>(ar, w2)  br = Relu(b)
        c = Conv(br, w3, b3)  sum = Add(c, x0)  out = Relu(sum)
        s = Conv<strides = [2, 2], {pads}>(out, w4)  sr = Relu(s)
        pooled = GlobalAveragePool(sr)  flat = Flatten(pooled)  y = Gemm<transB = 1, alpha = 0.5>(flat, wy, by) }}"""
    weights = {
        "w1": normal(32, 16, 1, 1) / 4,
        "w2": normal(32, 1 if depthwise else 32, 3, 3) / (3 if depthwise else 16),
    }
    weights |= {"w3": normal(16, 32, 1, 1) / 6, "w4": normal(32, 16, 3, 3) / 12, "wy": normal(6, 32)}
    weights |= {"b1": normal(32), "b3": normal(16), "by": normal(1, 6)}
    if edit:
        edit(weights)
    return write_model(folder, text, opset=20, **weights)


def fitted(source, inputs, methods=tuple(Method)):
    graph, (fitting, unseen) = FloatGraph(modernize(load_graph(source))), Arrays.of(1, **inputs).deal(2)
    return fit_pruner(graph, find_sites(graph, methods), Objective(False), fitting, unseen, "cpu", silent)


def built(pruner, plan, source):
    """The file, checked as standard ONNX with the source's interface."""
    save_graph(pruner.build({**pruner.whole, **plan}), path := source.with_name("pruned.onnx"))
    onnx.checker.check_model(path, full_check=True)
    before, after = onnx.load(source).graph, onnx.load(path).graph
    assert (list(before.input), list(before.output)) == (list(after.input), list(after.output))
    assert not any(node.domain for node in after.node)
    return path


def sites_of(pruner, method):
    return [site for site in pruner.whole if site.method is method]


def multiply_adds(path, inputs):
    """Counted from the shapes that the runtime really computes."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm", "Conv")]
    names = {name for node in nodes for name in (*node.input[:2], node.output[0])}
    shapes = {each.name: tuple(each.dims) for each in model.graph.initializer} | {k: v.shape for k, v in inputs.items()}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names - {*shapes, "y"})
    shapes |= {name: each.shape for name, each in OnnxSession(model.SerializeToString()).run(inputs).items()}
    sums = (np.prod(shapes[n.input[1]][1:]) if n.op_type == "Conv" else shapes[n.input[0]][-1] for n in nodes)
    return sum(np.prod(shapes[node.output[0]]) * count for node, count in zip(nodes, sums, strict=True))
