"""graph_optimize against onnxslim and onnxscript's optimizer: nodes, time to rewrite, and latency afterwards.

python -m benchmarks.graph_optimize [peers | scaling | targets] [--models vit resnet distilbert smollm2 FILE.onnx ...]
"""

import argparse
import gc
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks.harness import (
    Comparison,
    first_outputs,
    interleaved_milliseconds,
    print_machine,
    print_table,
    record,
    snr,
)
from benchmarks.subjects import SUBJECTS
from np_cli.data.random_inputs import random_samples
from np_cli.models.onnx.files import input_specs, load_graph, save_graph
from np_cli.optimize.graph import count_nodes, rewrite_graph
from np_cli.optimize.handlers.catalog import TARGET_DEPENDENT
from np_cli.optimize.rewrite import PREFIX
from np_cli.targets.lookup import graph_support

HANDLERS = graph_support("onnxruntime").default_handlers
MODELS = {
    "vit": (SUBJECTS["vit"].model, "AutoModelForImageClassification"),
    "resnet": (SUBJECTS["resnet"].model, "AutoModelForImageClassification"),
    "distilbert": (SUBJECTS["distilbert"].model, "AutoModelForSequenceClassification"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
SEQUENCE = 128


def exported(name: str, work: Path) -> Path:
    """PyTorch's own unoptimized export, with the model's default attention and dynamic batch and sequence."""
    path = work / name / "exported.onnx"
    if name not in MODELS or path.exists():
        return path if name in MODELS else Path(name)
    import torch
    import transformers

    hub_id, loader = MODELS[name]
    module = getattr(transformers, loader).from_pretrained(hub_id, dtype=torch.float32).eval()
    module.config.use_cache = False
    if "Image" in loader:
        inputs, axes = {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}
    else:
        inputs = {"input_ids": torch.randint(100, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
        axes = {0: "batch", 1: "sequence"}
    shapes = dict.fromkeys(inputs, axes)
    program = torch.onnx.export(module, (), kwargs=inputs, dynamic_shapes=shapes, optimize=False, verbose=False)
    save_graph(program.model, path)
    return path


def with_np(source: Path, destination: Path) -> None:
    onnx.save(ir.to_proto(rewrite_graph(ir.load(source), HANDLERS).model), destination)


def with_onnxscript(source: Path, destination: Path) -> None:
    import onnxscript.optimizer

    onnx.save(ir.to_proto(onnxscript.optimizer.optimize(ir.load(source))), destination)


def with_onnxslim(source: Path, destination: Path) -> None:
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), destination)


TOOLS = {"np": with_np, "onnxscript": with_onnxscript, "onnxslim": with_onnxslim}


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    gc.collect()
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def example(model: ir.Model) -> dict[str, np.ndarray]:
    return dict(next(random_samples(input_specs(model), 1, dynamic_size=SEQUENCE).batches()).inputs)


def against_the_best(model: str, measure: str, by_tool: Mapping[str, float], original: int | None) -> Comparison:
    best = min(figure for tool, figure in by_tool.items() if tool != "np")
    return Comparison(model, measure, by_tool["np"], best, "the better of the two", "lower", original=original)


def peers(options: argparse.Namespace) -> None:
    """Each tool is timed from file to file, because two of them put off work on the weights until they write."""
    rows = []
    for name in options.models:
        source, folder = exported(name, options.work), options.work / "optimized"
        folder.mkdir(parents=True, exist_ok=True)
        paths = {tool: folder / f"{tool}.onnx" for tool in TOOLS}
        seconds: dict[str, list[float]] = {tool: [] for tool in TOOLS}
        for turn in range(options.repeats + 1):  # the first turn pays for imports
            for tool, optimize in TOOLS.items():
                if turn < 2 or tool != "onnxslim":  # it is many times slower than the others
                    seconds[tool].append(cpu_seconds(optimize, source, paths[tool]))
        model = load_graph(source)
        inputs, nodes = example(model), count_nodes(model)
        del model
        expected = first_outputs(source, [inputs])
        latency = interleaved_milliseconds(paths, inputs, options.rounds)
        rewriting = {tool: statistics.median(times[1:]) for tool, times in seconds.items()}
        left = {tool: count_nodes(load_graph(path)) for tool, path in paths.items()}
        for tool, path in paths.items():
            fidelity = snr(expected, first_outputs(path, [inputs]))
            figures = (
                f"{rewriting[tool]:.2f}",
                f"{latency[tool]:.1f}",
                f"{path.stat().st_size / 1e6:.0f}",
                f"{fidelity:.0f}",
            )
            rows.append((f"{name} ({nodes})", tool, left[tool], *figures))
        if name in MODELS:
            measures = ("Nodes", left, nodes), ("Rewriting, CPU s", rewriting, None), ("Latency, ms", latency, None)
            title = MODELS[name][0].rpartition("/")[2]
            record("graph_optimize", [against_the_best(title, *measure) for measure in measures])
        shutil.rmtree(folder)
    print_table(["Model (nodes)", "Tool", "Nodes", "CPU seconds", "Latency, ms", "MB", "SNR, dB"], rows)


_BLOCK = """
    size@ = Shape<end=2>(x@) heads@ = Concat<axis=0>(size@, split) flat@ = Concat<axis=0>(size@, rest)
    n@ = LayerNormalization(x@, B@)
    wq@ = Transpose(Q@) q1@ = MatMul(n@, wq@) q2@ = Add(q1@, B@) q3@ = Reshape(q2@, heads@)
    wk@ = Transpose(K@) k1@ = MatMul(n@, wk@) k2@ = Add(B@, k1@) k3@ = Reshape(k2@, heads@)
    q@ = Transpose<perm=[0,2,1,3]>(q3@) k4@ = Transpose<perm=[0,2,1,3]>(k3@) k@ = Transpose<perm=[0,1,3,2]>(k4@)
    s1@ = MatMul(q@, k@) s2@ = Add(s1@, zero) p1@ = Softmax(s2@) p@ = Cast<to=1>(p1@) a1@ = MatMul(p@, q@)
    a2@ = Transpose<perm=[0,2,1,3]>(a1@) a3@ = Reshape(a2@, flat@) a4@ = MatMul(a3@, U@) a@ = Mul(a4@, B@)
    g1@ = Div(a@, root) g2@ = Erf(g1@) g3@ = Add(g2@, one) g4@ = Mul(a@, g3@) g@ = Mul(g4@, half)
    d@ = Identity(g@) x# = Add(x@, d@)"""


def parsed(text: str, weights: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    generator = np.random.default_rng(0)
    for name, shape in weights.items():
        array = generator.uniform(0.1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def transformer(blocks: int) -> onnx.ModelProto:
    constants = "int64[2] split = {2,4}, int64[1] rest = {-1}, float zero = {0}, float one = {1}, float half = {0.5}"
    body = "".join(_BLOCK.replace("@", f"_{index}").replace("#", f"_{index + 1}") for index in range(blocks))
    weights = {f"{name}_{i}": (8,) if name == "B" else (8, 8) for i in range(blocks) for name in "QKUB"}
    interface = f"(float[n,s,8] x_0) => (float[n,s,8] x_{blocks})"
    return parsed(f"{interface} <{constants}, float root = {{1.4142135}}> {{{body}}}", weights)


def scaling(options: argparse.Namespace) -> None:
    models = [transformer(blocks) for blocks in (10, 100, 1000)]
    seconds: list[list[float]] = [[] for _ in models]
    for _ in range(options.repeats):
        for model, times in zip(models, seconds, strict=True):
            times.append(cpu_seconds(rewrite_graph, ir.from_proto(model.__deepcopy__()), HANDLERS))
    medians = list(map(statistics.median, seconds))
    growth = ["", *(f"{b / a:.1f}" for a, b in pairwise(medians))]
    rows = zip((len(model.graph.node) for model in models), (f"{s:.3f}" for s in medians), growth, strict=True)
    print_table(["Nodes", "CPU seconds", "Times the row above"], rows)


_IMAGE, _CONV = "(float[1,64,56,56] x) => (y)", "Conv<pads=[1,1,1,1]>"
_FOCUS = " ".join(f"s{i} = Slice(x, o{i}, end, axes, two)" for i in range(4))
# Each pattern stands between the layers that it is found with, since the runtime fuses across them.
TARGET_GRAPHS = {
    "AdjustConstantMathInputRank": f"{_IMAGE} {{a = {_CONV}(x, W) b = Relu(a) c = Mul(b, C) y = Sigmoid(c)}}",
    "DecomposeMaxDimKeepdimFalse": f"""{_IMAGE} <int64[1] c = {{1}}>
        {{a = {_CONV}(x, W) y = ReduceMax<keepdims=0>(a, c)}}""",
    "DecomposePReluToReluMath": f"{_IMAGE} {{a = {_CONV}(x, W) b = PRelu(a, C) y = {_CONV}(b, W)}}",
    "ReplaceBatchNormWithConv": f"""{_IMAGE}
        {{a = {_CONV}(x, W) b = Relu(a) c = BatchNormalization(b, V, V, V, V) y = {_CONV}(c, W)}}""",
    "ReplaceBitwiseRightShiftWithDiv": """(uint32[512,512] x) => (y) <uint32 s = {3}>
        {y = BitShift<direction="RIGHT">(x, s)}""",
    "ReplaceGatherWithConv": f"""(float[1,3,640,640] x) => (y) <int64[2] o0 = {{0,0}}, int64[2] o1 = {{1,0}},
        int64[2] o2 = {{0,1}}, int64[2] o3 = {{1,1}}, int64[2] end = {{640,640}}, int64[2] axes = {{2,3}},
        int64[2] two = {{2,2}}> {{{_FOCUS} c = Concat<axis=1>(s0, s1, s2, s3) y = {_CONV}(c, F)}}""",
    "ReplaceMatmulWithBmm": """(float[1,12,197,64] q, float[1,12,197,64] k) => (y)
        {t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, k)}""",
}


def targets(options: argparse.Namespace) -> None:
    """Whether each handler that helps only some targets helps ONNX Runtime."""
    weights = {"W": (64, 64, 3, 3), "C": (64, 1, 1), "V": (64,), "F": (32, 12, 3, 3)}
    common, rows = [name for name in HANDLERS if name not in TARGET_DEPENDENT], []
    for name, text in TARGET_GRAPHS.items():
        paths = {choice: options.work / f"{choice}.onnx" for choice in ("without", "with")}
        for path, extra in zip(paths.values(), ([], [PREFIX + name]), strict=True):
            model = ir.from_proto(onnx.shape_inference.infer_shapes(parsed(text, weights)))
            rewritten = rewrite_graph(model, common + extra)
            assert set(extra) <= set(rewritten.history)
            save_graph(rewritten.model, path)
        latency = interleaved_milliseconds(paths, example(rewritten.model), 10 * options.rounds)
        rows.append((name, *(f"{ms:.2f}" for ms in latency.values()), f"{latency['without'] / latency['with']:.2f}"))
    print_table(["Handler", "Without, ms", "With, ms", "Speed-up"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (peers, scaling, targets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all three")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks/graph_optimize"))
    parser.add_argument("--repeats", type=int, default=3, help="of each rewrite")
    parser.add_argument("--rounds", type=int, default=45, help="timed runs of each model")
    options = parser.parse_args()
    print_machine()
    for part in [parts[options.part]] if options.part else parts.values():
        part(options)


if __name__ == "__main__":
    main()
