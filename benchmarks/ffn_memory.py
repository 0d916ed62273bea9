"""Quantizing a generated 2.3 GB model: the private memory that it takes, and whether the result runs. Linux only."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks import harness

BLOCKS, WIDTH, HIDDEN = 17, 2048, 8192
MEMORY_LIMIT = 1e9


def weight(name: str, *shape: int) -> ir.Value:
    def values() -> ir.Tensor:
        normal = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
        return ir.tensor(normal * np.float32(shape[0] ** -0.5))

    tensor = ir.LazyTensor(values, ir.DataType.FLOAT, ir.Shape(shape), name=name)
    return ir.val(name, ir.DataType.FLOAT, shape, const_value=tensor)


def generate(path: Path) -> None:
    """Pre-norm MLP blocks, written one tensor at a time."""
    stream = source = ir.val("x", ir.DataType.FLOAT, ["batch", 16, WIDTH])
    gain = ir.val("gain", const_value=ir.tensor(np.ones(WIDTH, np.float32)))
    graph = ir.Graph([source], [], nodes=[], initializers=[gain], opset_imports={"": 20}, name="large")

    def op(op_type: str, name: str, *inputs: ir.Value) -> ir.Value:
        graph.append(node := ir.node(op_type, inputs, name=name, outputs=[ir.Value(name=f"{name}.output")]))
        return node.outputs[0]

    def linear(name: str, value: ir.Value, inputs: int, outputs: int) -> ir.Value:
        graph.register_initializer(matrix := weight(f"{name}.weight", inputs, outputs))
        graph.register_initializer(bias := weight(f"{name}.bias", outputs))
        return op("Add", f"{name}.add", op("MatMul", name, value, matrix), bias)

    for block in range(BLOCKS):
        up = linear(f"{block}.up", op("LayerNormalization", f"{block}.norm", stream, gain), WIDTH, HIDDEN)
        down = linear(f"{block}.down", op("Gelu", f"{block}.gelu", up), HIDDEN, WIDTH)
        stream = op("Add", f"{block}.residual", stream, down)
    stream.type, stream.shape = source.type, source.shape
    graph.outputs.append(stream)
    ir.save(ir.Model(graph, ir_version=10), path, external_data=f"{path.name}.data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="a folder with 3 GB free")
    parser.add_argument("--keep", action="store_true", help="leave the models there")
    options = parser.parse_args()
    (folder := options.work.resolve() / "ffn-large").mkdir(parents=True, exist_ok=True)
    source, result = folder / "float.onnx", folder / "int8.onnx"
    generate(source)
    seconds, peak = harness.private_cost("-m", "np_cli", "ffn", "quantize", "--model", source, "--output", result)

    inputs = [{"x": np.random.default_rng(0).standard_normal((1, 16, WIDTH), np.float32)}]
    snr = harness.snr(harness.first_outputs(source, inputs), harness.first_outputs(result, inputs))
    sizes = [f"{Path(f'{model}.data').stat().st_size / 1e9:.2f}" for model in (source, result)]
    harness.print_machine()
    header = ("Input GB", "Output GB", "Private memory GB", "Seconds", "SNR dB in ONNX Runtime")
    harness.print_table(header, [(*sizes, f"{peak / 1e9:.2f}", f"{seconds:.0f}", f"{snr:.1f}")])
    if not options.keep:
        shutil.rmtree(folder)
    sys.exit("That is over 1 GB of private memory." if peak >= MEMORY_LIMIT else None)


if __name__ == "__main__":
    main()
