"""Small graphs in ONNX's text syntax, quantized by np and judged by ONNX Runtime directly."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from np_cli.data.samples import Batch
from np_cli.models.onnx.session import ort
from np_cli.quantize.graph import driver, sensitivity
from np_cli.quantize.graph.settings import ErrorMetric, QuantizeSettings
from np_cli.search.graph.automatic import MixSearch
from np_cli.steps import graph_quantize
from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def snr(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-300))


@dataclass
class Arrays:
    """Samples held in memory, a batch each."""

    items: list[Batch]
    is_random: bool = False

    @classmethod
    def of(cls, batch_size=4, **inputs):
        count = len(next(iter(inputs.values())))
        pieces = [{k: v[i : i + batch_size] for k, v in inputs.items()} for i in range(0, count, batch_size)]
        return cls([Batch(piece, len(next(iter(piece.values())))) for piece in pieces])

    def __len__(self):
        return sum(batch.size for batch in self.items)

    def batches(self):
        return iter(self.items)

    def deal(self, hands):
        return [Arrays(self.items[hand::hands], self.is_random) for hand in range(hands)]

    def take(self, count):
        return Arrays(self.items[: max(1, count // self.items[0].size)], self.is_random)


def write_model(folder, text, opset=18, ir_version=10, **weights):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    path = folder / "float.onnx"
    onnx.save(model, path)
    return path


def run(path, inputs):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, dict(inputs))


@dataclass
class Quantized:
    source: Path
    path: Path
    result: driver.QuantizeResult
    samples: Arrays

    @property
    def model(self):
        return onnx.load(self.path)

    def outputs(self, index=0):
        """The float model's and the quantized one's, on all the samples."""
        return [
            np.concatenate([run(path, batch.inputs)[index].reshape(-1) for batch in self.samples.items])
            for path in (self.source, self.path)
        ]

    def as_written(self):
        """The quantized model's output with no fused kernel: Q/DQ pairs around float arithmetic."""
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        return np.concatenate([session.run(None, dict(batch.inputs))[0].reshape(-1) for batch in self.samples.items])

    def snr(self, index=0):
        return snr(*self.outputs(index))

    def operators(self):
        """Those of the graph that the runtime makes of the file."""
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(self.path.with_name("as_run.onnx"))
        ort.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)

    def reasons(self):
        return {name: group.reason for group in self.result.summary.left_in_float for name in group.modules}


def quantize_graph(source, destination, settings, samples):
    return driver.quantize(OnnxQuantizer.open(source, settings), destination, samples, MixSearch())


def list_modules(source, settings, searched=None):
    return graph_quantize.list_modules(OnnxQuantizer.open(source, settings), searched)


def analyze_sensitivity(source, settings, samples, metric=ErrorMetric.SNR, num_samples=8):
    return sensitivity.analyze_sensitivity(OnnxQuantizer.open(source, settings), samples, metric, num_samples)


def quantize(source, samples, **settings):
    path = source.with_name("quantized.onnx")
    result = quantize_graph(source, path, QuantizeSettings(**settings), samples)
    onnx.checker.check_model(path, full_check=True)
    before, after = onnx.load(source), onnx.load(path)
    if before.ir_version >= 4:
        assert list(after.graph.input) == list(before.graph.input)
    assert [value.name for value in after.graph.output] == [value.name for value in before.graph.output]
    return Quantized(source, path, result, samples)


def mlp(folder, width=64, hidden=96, **options):
    text = f"""mlp (float[N, T, {width}] x) => (float[N, T, 10] y) {{
        up = MatMul(x, w1)  biased = Add(up, b1)  active = Relu(biased)
        down = MatMul(active, w2)  y = Add(b2, down) }}"""
    weights = {"w1": normal(width, hidden), "b1": normal(hidden), "w2": normal(hidden, 10), "b2": normal(10)}
    return write_model(folder, text, **options, **weights), Arrays.of(x=normal(16, 12, width))


def residual_cnn(folder, **options):
    text = """cnn (float[N, 3, 16, 16] x) => (float[N, 5] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  a = Relu(stem)
        pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        depthwise = Conv<pads = [1, 1, 1, 1], group = 16>(pool, w2)  b = Clip(depthwise, zero, six)
        pointwise = Conv(b, w3, b3)  join = Add(pointwise, pool)  c = Relu(join)
        last = Conv(c, w4)  mean = GlobalAveragePool(last)  flat = Flatten(mean)
        y = Gemm<transB = 1>(flat, w5, b5) }"""
    weights = {
        "w1": normal(16, 3, 3, 3, scale=0.2), "b1": normal(16), "w2": normal(16, 1, 3, 3, scale=0.4),
        "w3": normal(16, 16, 1, 1, scale=0.2), "b3": normal(16, seed=1), "w4": normal(32, 16, 1, 1),
        "w5": normal(5, 32), "b5": normal(5), "zero": np.float32(0), "six": np.float32(6),
    }  # fmt: skip
    return write_model(folder, text, **options, **weights), Arrays.of(x=normal(16, 3, 16, 16))
