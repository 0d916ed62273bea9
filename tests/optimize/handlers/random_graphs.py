"""Random valid graphs, dense in the patterns that handlers match and in their near misses.

A graph grows by one motif at a time. Each is run at once on two inputs of different sizes, and is dropped unless the
runtime accepts it, so motifs may choose their parameters carelessly.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from np_cli.errors import NpError
from tests.optimize.handlers.graphs import session
from tests.optimize.handlers.motifs import MOTIFS

OPSETS = (11, 12, 13, 14, 17, 18, 20, 21, 23, 24)


@dataclass
class Value:
    name: str
    arrays: tuple  # at the two sizes

    @property
    def shape(self):
        """At the first size."""
        return list(self.arrays[0].shape)

    @property
    def rank(self):
        return self.arrays[0].ndim

    def __str__(self):
        return self.name


class Builder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice(OPSETS)
        self.nodes, self.constants, self.inputs, self.values, self.count = [], [], [], [], 0
        self.sizes = [{"n": self.choice([1, 2]), "s": self.choice([2, 4, 6])}, {"n": 3, "s": self.choice([1, 5, 8])}]

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def add_input(self):
        shape = [self.choice([1, 2, 3, 4, 4, 6]) for _ in range(self.choice([1, 2, 2, 3, 3, 4, 4, 4, 4, 5]))]
        if self.random() < 0.6:
            shape[0] = "n"
        if len(shape) > 2 and self.random() < 0.3:
            shape[self.randrange(1, len(shape))] = "s"
        arrays = [self.numbers.standard_normal([sizes.get(a, a) for a in shape], np.float32) for sizes in self.sizes]
        value = Value(self.name(), tuple(arrays))
        self.inputs.append((value, helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape)))
        self.values.append(value)

    def const(self, data, dtype=np.float32):
        tensor = numpy_helper.from_array(np.array(data, dtype), self.name())
        if self.random() < 0.2:
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.constants.append(tensor)
        return tensor.name

    def ints(self, data):
        return self.const(data, np.int64)

    def weight(self, *shape):
        return self.const(self.numbers.standard_normal(shape))

    def positive(self, *shape):
        return self.const(self.numbers.uniform(0.5, 2, shape))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, [str(value) for value in inputs], names, **attributes))
        return names[0] if outputs == 1 else names

    def listing(self, op_type, x, numbers, **attributes):
        """An operator whose list is an attribute in older opsets."""
        if self.opset >= (18 if op_type.startswith("Reduce") and op_type != "ReduceSum" else 13):
            return self.op(op_type, x, self.ints(numbers), **attributes)
        return self.op(op_type, x, **attributes, **{"split" if op_type == "Split" else "axes": numbers})

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def model(self, nodes, inputs, outputs, constants):
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def grow(self):
        floats = [value for value in self.values if value.arrays[0].dtype == np.float32 and value.rank]
        x = floats[-1] if self.random() < 0.75 else self.choice(floats)
        nodes, constants = len(self.nodes), len(self.constants)
        try:
            results = self.choice(MOTIFS)(self, x)
            results = results if isinstance(results, list) else [results]
            inner = [name for node in self.nodes[nodes:] for name in node.output if name not in results]
            leaked = [self.choice(inner)] if inner and self.random() < 0.15 else []
            self.values += self._evaluate(x, self.nodes[nodes:], self.constants[constants:], leaked + results)
        except (NpError, ValueError, IndexError):
            del self.nodes[nodes:], self.constants[constants:]

    def _evaluate(self, x, nodes, constants, names):
        source = helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, None)
        computed = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
        motif = session(self.model(nodes, [source], computed, constants))
        runs = [motif.run({x.name: array}) for array in x.arrays]
        if any(array.size == 0 for outputs in runs for array in outputs.values()):
            raise ValueError("the runtime does not check the shapes of empty tensors")
        if any(overhangs(node, outputs) for node in nodes if node.op_type == "AveragePool" for outputs in runs):
            raise ValueError("ONNX does not define it, and the runtime's answer depends on the opset")
        values = [Value(name, tuple(outputs[name] for outputs in runs)) for name in names]
        for value in values:
            tame = all(a.size <= 4096 and (a.dtype.kind != "f" or np.abs(a).max() < 100) for a in value.arrays)
            if not tame or value.arrays[0].ndim != value.arrays[1].ndim:
                raise ValueError("too large, or of varying rank")
        return values


def overhangs(pool, arrays):
    """Whether a pool's window is wider than its padded input."""
    given = {attribute.name: list(attribute.ints) for attribute in pool.attribute}
    sizes = arrays[pool.input[0]].shape[2:]
    pads = np.reshape(given.get("pads", [0] * 2 * len(sizes)), (2, -1)).sum(axis=0)
    return (sizes + pads < given["kernel_shape"]).any()


def random_graph(seed):
    """A model, and its inputs at two sizes."""
    b = Builder(seed)
    for _ in range(b.choice([1, 1, 2])):
        b.add_input()
    for _ in range(b.randint(3, 14)):
        b.grow()
    while not b.nodes:
        b.grow()
    read = {name for node in b.nodes for name in node.input}
    kept = [value for value in b.values[len(b.inputs) : -1] if b.random() < (0.1 if value.name in read else 0.8)]
    outputs = [
        helper.make_tensor_value_info(
            value.name, helper.np_dtype_to_tensor_dtype(value.arrays[0].dtype), [None] * value.rank
        )
        for value in [*kept, b.values[-1]]
    ]
    model = b.model(b.nodes, [declared for _, declared in b.inputs], outputs, b.constants)
    return model, [{value.name: value.arrays[size] for value, _ in b.inputs} for size in (0, 1)]
