"""Generated encoders, and a plain reading of a result's wiring that shares no code with np."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from np_cli.quantize.graph.ffn.pipeline import quantize_ffns
from np_cli.quantize.graph.ffn.settings import FfnSettings
from np_cli.quantize.graph.ffn.summary import FfnResult
from tests.quantize.graph.harness import Arrays, normal, run, snr, write_model

OUTLIER_LAYER = 1


def encoder(folder, layers=3, width=32, hidden=64, heads=4, tokens=12, *, gemm=False, post_norm=False, outlier=0.0,
            masked=False, opset=20):  # fmt: skip
    """Fused q, k, v. With `outlier`, one MLP writes that much into one channel of the first token, as a ViT's does."""
    lines, weights = [], {"gain": np.ones(width, np.float32), "shift": np.zeros(width, np.float32)}
    shapes = {"heads": [1, tokens, heads, -1], "rows": [tokens, -1], "batch": [1, tokens, -1]}
    weights |= {name: np.array(sizes) for name, sizes in shapes.items()}
    weights["temperature"] = np.float32((width / heads) ** -0.5)

    def linear(name, value, inputs, outputs):
        weights[f"{name}_w"] = normal(inputs, outputs, seed=len(lines), scale=inputs**-0.5)
        weights[f"{name}_b"] = normal(outputs, seed=len(lines), scale=0.1)
        if gemm:
            weights[f"{name}_w"] = weights[f"{name}_w"].T
            lines.append(f"{name}_rows = Reshape({value}, rows)")
            lines.append(f"{name} = Gemm<transB = 1>({name}_rows, {name}_w, {name}_b)")
            lines.append(f"{name}_out = Reshape({name}, batch)")
        else:
            lines.append(f"{name} = MatMul({value}, {name}_w)  {name}_out = Add({name}_b, {name})")
        return f"{name}_out"

    def attention(at, value):
        lines.append(
            f"q{at}, k{at}, v{at} = Split<axis = -1, num_outputs = 3>({linear(f'qkv{at}', value, width, 3 * width)})"
        )
        for part, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            lines.append(
                f"{part}h{at} = Reshape({part}{at}, heads)  {part}t{at} = Transpose<perm = {order}>({part}h{at})"
            )
        lines.append(f"scores{at} = MatMul(qt{at}, kt{at})  scaled{at} = Mul(scores{at}, temperature)")
        lines.append(f"masked{at} = {f'Add(scaled{at}, mask)' if masked else f'Identity(scaled{at})'}")
        lines.append(f"soft{at} = Softmax(masked{at})  mixed{at} = MatMul(soft{at}, vt{at})")
        lines.append(f"back{at} = Transpose<perm = [0, 2, 1, 3]>(mixed{at})  context{at} = Reshape(back{at}, batch)")
        return linear(f"proj{at}", f"context{at}", width, width)

    def mlp(at, value):
        lines.append(f"gelu{at} = Gelu({linear(f'up{at}', value, width, hidden)})")
        update = linear(f"down{at}", f"gelu{at}", hidden, width)
        if not outlier or at != OUTLIER_LAYER:
            return update
        weights["spike"] = np.zeros((tokens, width), np.float32)
        weights["spike"][0, 0] = outlier
        lines.append(f"spiked = Add({update}, spike)")
        return "spiked"

    def norm(name, value):
        lines.append(f"{name} = LayerNormalization({value}, gain, shift)")
        return name

    stream = "x"
    for at in range(layers):
        for name, block in (("attention", attention), ("mlp", mlp)):
            update = block(at, stream if post_norm else norm(f"{name}_norm{at}", stream))
            lines.append(f"{name}_add{at} = Add({stream}, {update})")
            stream = norm(f"{name}_norm{at}", f"{name}_add{at}") if post_norm else f"{name}_add{at}"
    norm("y", stream)
    shape, mask = f"float[1, {tokens}, {width}]", f", float[1, {tokens}] mask" * masked
    path = write_model(folder, f"encoder ({shape} x{mask}) => ({shape} y) {{ {'  '.join(lines)} }}", opset, **weights)
    inputs = {"x": normal(8, tokens, width)}
    if masked:
        inputs["mask"] = np.tile(np.float32(-1e4) * (np.arange(tokens) >= tokens - 2), (8, 1))
    return path, Arrays.of(1, **inputs)


def peer_quantized(source, samples, **options):
    """By ONNX Runtime's own quantize_static."""
    from onnxruntime import quantization

    waiting = (dict(batch.inputs) for batch in samples.batches())

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(waiting, None)

    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(source, path := source.with_name("peer.onnx"), Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def fidelity(reference, model, samples):
    return snr(*([run(path, batch.inputs)[0] for batch in samples.batches()] for path in (reference, model)))


@dataclass
class Converted:
    path: Path
    result: FfnResult | None = None

    @cached_property
    def graph(self):
        return onnx.load(self.path).graph

    @cached_property
    def constants(self):
        return {each.name: onnx.numpy_helper.to_array(each) for each in self.graph.initializer}

    def node(self, name):
        [node] = [node for node in self.graph.node if node.name == name]
        return node

    def maker(self, value):
        return next((node for node in self.graph.node if value in node.output), None)

    def stored(self, name, index=1):
        """The integers, scale and zero point that one input of a node is dequantized from."""
        dequantize = self.maker(self.node(name).input[index])
        assert dequantize.op_type == "DequantizeLinear"
        return [self.constants[each] for each in dequantize.input]

    def arrives(self, name, index=0):
        """The type that one input of a node is rounded to."""
        last = self.maker(self.node(name).input[index])
        if last is not None and last.op_type == "DequantizeLinear":
            return self.constants[last.input[2]].dtype.name
        if last is not None and last.op_type == "Cast":
            assert [node.attribute[0].i for node in (self.maker(last.input[0]), last)] == [16, 1]
            return "bf16"
        return "fp32"

    def shared_pairs(self):
        readers = defaultdict(list)
        for node in self.graph.node:
            for value in node.input:
                readers[value].append(node)
        rounding = [node for node in self.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear", "Cast")]
        return [node.name for node in rounding if len(readers[node.output[0]]) > 1]


def convert(source, samples=None, name="converted.onnx", **settings):
    """Also checks what must hold of every result: valid, the same interface, and nothing dead or stale."""
    path = source.with_name(name)
    converted = Converted(path, quantize_ffns(source, path, FfnSettings(**settings), samples))
    onnx.checker.check_model(path, full_check=True)
    before, graph = onnx.load(source, load_external_data=False).graph, converted.graph
    assert (list(graph.input), list(graph.output)) == (list(before.input), list(before.output))
    bodies = [graph, *(each.g for node in graph.node for each in node.attribute if each.HasField("g"))]
    read = {value for body in bodies for node in body.node for value in node.input} | {
        each.name for each in graph.output
    }
    assert set(converted.constants) <= read
    assert all(read.intersection(node.output) for node in graph.node)
    assert {each.name for each in graph.value_info} <= read | {each for node in graph.node for each in node.output}
    return converted
