"""Random networks under random settings, judged on inputs of a size that calibration did not see.

For a long campaign: `python -m tests.quantize.graph.test_random_networks FIRST_SEED COUNT`.
"""

import random
import sys
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from np_cli.data.samples import Batch
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES
from np_cli.formats.schemes import Scheme
from np_cli.measure.metrics import Metric, Requirement
from np_cli.quantize.graph.precision import check_settings
from np_cli.quantize.graph.settings import AutomaticSettings, QuantizeSettings, Techniques
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from tests.quantize.graph.harness import Arrays, normal, quantize, run, snr, write_model


class Network(random.Random):
    """A chain of layers on [N, channels, *space], or on [*positions, channels]."""

    def __init__(self, seed):
        super().__init__(seed)
        self.opset, self.channels_first = self.choice([11, 13, 17, 19, 21]), self.random() < 0.6
        self.rank = self.choice([3, 4, 4, 5] if self.channels_first else [1, 2, 3, 4])
        self.channels = self.first_channels = self.choice([3, 8, 33])
        self.lines, self.weights, self.last, self.inner = [], {}, "x", []
        weighted = self.convolution if self.channels_first else self.linear
        others = [self.activation, self.gate, self.join, self.pool if self.channels_first else self.norm]
        for _ in range(self.randint(1, 5)):
            weighted()
            self.choice(others)()
            self.inner.append(self.last)
        if self.channels_first and self.random() < 0.5:  # last, since it changes the length
            self.pool(stride=2)
            weighted()

    def add(self, operator, *operands, **attributes):
        names = [self.constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in operands]
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        self.last = f"v{len(self.lines)}"
        self.lines.append(f"{self.last} = {operator}{f'<{listed}>' if listed else ''}({', '.join(names)})")
        return self.last

    def constant(self, values):
        self.weights[name := f"w{len(self.weights)}"] = values
        return name

    def weight(self, *shape, inputs=1):
        return normal(*shape, seed=self.randrange(1000), scale=inputs**-0.5)

    def linear(self, outputs=None):
        inputs, self.channels = self.channels, outputs or self.choice([5, 16, 40, 200])
        if self.rank == 2 and self.random() < 0.5:
            weight, bias = self.weight(self.channels, inputs, inputs=inputs), self.weight(1, self.channels)
            return self.add("Gemm", self.last, weight, bias, transB=1, alpha=self.choice([1.0, 0.7]), beta=0.5)
        product = self.add("MatMul", self.last, self.weight(inputs, self.channels, inputs=inputs))
        return self.add("Add", product, self.weight(self.channels)) if self.random() < 0.7 else product

    def convolution(self, outputs=None):
        inputs, space, size = self.channels, self.rank - 2, self.choice([1, 2, 3])
        self.channels = outputs or self.choice([inputs, 2 * min(inputs, 16), 6])
        groups = self.choice([each for each in (1, 2, inputs) if inputs % each == self.channels % each == 0])
        weight = self.weight(self.channels, inputs // groups, *[size] * space, inputs=size**space * inputs // groups)
        layout = self.choice([{"auto_pad": '"SAME_UPPER"'}, {"pads": [size - 1] * 2 * space, "dilations": [2] * space}])
        bias = [self.weight(self.channels)] * self.randint(0, 1)
        return self.add("Conv", self.last, weight, *bias, group=groups, **layout)

    def activation(self):
        operator = self.choice(["Relu", "LeakyRelu", "Sigmoid", "Tanh", "Clip"])
        self.add(operator, self.last, *([np.float32(-1), np.float32(2)] if operator == "Clip" else []))

    def gate(self):
        x = self.last
        self.add(
            "Mul", x, self.choice(["along", self.add("Sigmoid", x)]) if self.channels_first else self.add("Tanh", x)
        )

    def join(self):
        x, other = self.last, (self.convolution if self.channels_first else self.linear)(self.channels)
        if self.random() < 0.5:
            self.add("Add", x, other)
        else:
            self.add("Concat", x, other, axis=1 if self.channels_first else -1)
            self.channels *= 2

    def pool(self, stride=1):
        space, x = self.rank - 2, self.last
        operator = self.choice(["MaxPool", "AveragePool", "GlobalAveragePool"])
        if operator == "GlobalAveragePool":
            self.add("Mul", x, self.add("Sigmoid", self.add(operator, x)))
            return
        layout = {"kernel_shape": [3] * space, "pads": [1] * 2 * space, "ceil_mode": self.randint(0, 1)}
        layout["strides"] = [stride] * space
        if operator == "AveragePool":
            layout["count_include_pad"] = self.randint(0, 1)
        if self.opset >= 19 and (dilation := self.randint(0, 2)):
            layout |= {"dilations": [dilation] * space, "pads": [dilation] * 2 * space}
        self.add(operator, x, **layout)

    def norm(self):
        if self.opset >= 17:
            self.add("LayerNormalization", self.last, self.weight(self.channels), self.weight(self.channels))

    def shape(self, batch, length):
        if self.channels_first:
            return [batch, self.first_channels, *[length] * (self.rank - 2)]
        return [*[batch, length, 2][: self.rank - 1], self.first_channels]

    def write(self, folder):
        kept = dict.fromkeys([self.last, *(name for name in self.inner if self.random() < 0.2)])
        outputs = ", ".join(f"float[{', '.join('?' * self.rank)}] {name}" for name in kept)
        given = f"float[{', '.join(map(str, self.shape('N', 'T')))}] x, float[T] along"
        return write_model(
            folder, f"g ({given}) => ({outputs}) {{ {'  '.join(self.lines)} }}", self.opset, **self.weights
        )

    def inputs(self, length):
        return {"x": self.weight(*self.shape(1, length)), "along": np.linspace(0.5, 1, length, dtype=np.float32)}

    def settings(self):
        budget = (Requirement(Metric.SNR, self.choice([20, 40, 90])),)
        while True:
            settings = {
                "scheme": self.choice([*Scheme, *[Scheme.W8_A8] * 5]),
                "weight": WeightSettings(granularity=self.choice([None, *WEIGHT_GRANULARITIES])),
                "activation": ActivationSettings(self.choice([None, *ACTIVATION_GRANULARITIES])),
                "techniques": Techniques(*(self.random() < 0.8 for _ in fields(Techniques))),
                "portable": self.random() < 0.3,
                "automatic": self.choice([*[None] * 8, AutomaticSettings(), AutomaticSettings(budget=budget)]),
            }
            if not check_settings(QuantizeSettings(**settings)):
                return settings


def check(seed, folder):
    network = Network(seed)
    source, settings = network.write(folder), network.settings()
    feeds = [network.inputs(5 + index % 2) for index in range(24)]
    quantized = quantize(source, Arrays([Batch(feed, 1) for feed in feeds]), **settings)
    if settings["portable"]:
        assert {node.domain for node in quantized.model.graph.node} == {""}
    assert not [warning for warning in quantized.result.warnings if "expect it to be slow" in warning]
    unseen = network.inputs(4)
    for expected, actual in zip(run(source, unseen), run(quantized.path, unseen), strict=True):
        assert actual.shape == expected.shape
        assert snr(expected, actual) > (4 if settings["scheme"].bits == 4 else 15)


@pytest.mark.parametrize("seed", range(24))
def test_the_quantized_network_follows_the_float_one(tmp_path, seed):
    check(seed, tmp_path)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            with TemporaryDirectory() as folder:
                check(seed, Path(folder))
        except Exception as error:
            print(f"seed {seed}: {' '.join(repr(error).split())[:300]}", flush=True)
