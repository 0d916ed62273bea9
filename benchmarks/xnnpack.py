"""np's .pte files against ExecuTorch's own XNNPACKQuantizer: accuracy, fidelity, size and latency.

Both tools get the same model, shapes and calibration samples, and the same partitioner and runtime.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.subjects import SUBJECTS
from np_cli.data.card import read_card
from np_cli.models.source import ModelSource, locate_model
from np_cli.workspace.digests import file_digest

FLOAT = "float"
PEERS = {  # the arguments of get_symmetric_quantization_config
    "XNNPACKQuantizer, defaults": {},
    "XNNPACKQuantizer, per channel": {"is_per_channel": True},
    "XNNPACKQuantizer, dynamic": {"is_per_channel": True, "is_dynamic": True},
}


@dataclass(frozen=True)
class Case:
    title: str
    shapes: Mapping[str, tuple[int, ...]]
    rivals: Mapping[str, tuple[str, ...]]  # by np's scheme


CASES = {
    "resnet": Case("ResNet-50", {"pixel_values": (1, 3, 224, 224)}, {"W8-A8": (*PEERS,)[:2]}),
    "distilbert": Case(
        "DistilBERT",
        {"input_ids": (1, 64)},
        {
            "W8-A8": ("XNNPACKQuantizer, defaults",),
            "W8-A8_dynamic": ("XNNPACKQuantizer, dynamic",),
            "W4-A8_dynamic": (),
        },
    ),
}


def np_file(work: Path, name: str, scheme: str) -> Path:
    return work / "projects" / f"xnnpack-{name}" / "exports" / scheme / "model.pte"


def peer_file(work: Path, name: str, peer: str) -> Path:
    return work / "xnnpack-peers" / metadata.version("executorch") / name / f"{peer.partition(', ')[2]}.pte"


def build_with_np(work: Path, data: Path, name: str) -> None:
    subject, case = SUBJECTS[name], CASES[name]
    steps = "steps: [graph_optimize, graph_quantize]"
    folder = harness.create_experiment(work, f"xnnpack-{name}", subject.model, data / subject.calibration, steps)
    project = json.loads((folder.parent / "project.yaml").read_text())
    project |= {"model": {"path": subject.model, "shapes": case.shapes}, "target": "xnnpack"}
    (folder.parent / "project.yaml").write_text(json.dumps(project))
    for scheme in case.rivals:
        report = harness.run_experiment(folder, f"graph_quantize[0].scheme={scheme}")
        harness.export(folder, scheme)
        harness.export(folder, FLOAT, "INPUT_MODEL")
        print(
            f"{case.title}, {scheme}, {report['steps'][1]['seconds']:.0f} s:",
            *report["steps"][1]["highlights"],
            flush=True,
        )


def shield_integer_sums(graph) -> None:
    """The peer makes a float of every number that `add.Tensor` takes, and the mask's indices then crash it."""
    import torch

    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        if isinstance(node.args[1], int) and not node.meta["val"].is_floating_point():
            node.target = torch.ops.aten.add.Scalar
    graph.recompile()


def build_with_peer(work: Path, data: Path, name: str) -> None:
    """As ExecuTorch's XNNPACK tutorial does it."""
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as theirs
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from np_cli.models.pretrained import load_module

    subject, case = SUBJECTS[name], CASES[name]
    exported = np_file(work, name, FLOAT)
    card = read_card(exported.parent)
    for peer in dict.fromkeys(peer for rivals in case.rivals.values() for peer in rivals):
        if (file := peer_file(work, name, peer)).exists():
            continue
        module = load_module(locate_model(ModelSource(subject.model)).path, card.task)[0]
        batches = [
            tuple(torch.from_numpy(batch.inputs[port.name]) for port in card.inputs)
            for batch in harness.samples(data / subject.calibration, exported).batches()
        ]
        config = theirs.get_symmetric_quantization_config(**PEERS[peer])
        with torch.no_grad():
            graph = torch.export.export(module, batches[0]).module()
            shield_integer_sums(graph)
            graph = prepare_pt2e(graph, theirs.XNNPACKQuantizer().set_global(config))
            for batch in batches[:1] if PEERS[peer].get("is_dynamic") else batches:
                graph(*batch)
            program = torch.export.export(convert_pt2e(graph), batches[0])
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(edge.to_executorch().buffer)


def files_of(work: Path, name: str) -> dict[str, Path]:
    files = {FLOAT: np_file(work, name, FLOAT)}
    for scheme, rivals in CASES[name].rivals.items():
        files[f"np {scheme}"] = np_file(work, name, scheme)
        files |= {peer: peer_file(work, name, peer) for peer in rivals}
    return files


def runner(file: Path):
    """The peer's files have no names for their inputs, so all are fed by position."""
    from np_cli.targets.xnnpack.session import PteSession

    session = PteSession(file)
    names = [spec.name for spec in session.inputs]
    return lambda inputs: session.run(dict(zip(names, inputs.values(), strict=True)))[session.outputs[0].name]


def logits_of(file: Path, batches: list, work: Path) -> np.ndarray:
    saved = work / "xnnpack-logits" / f"{file_digest(file)}-{len(batches)}.npy"
    if not saved.exists():
        run = runner(file)
        saved.parent.mkdir(exist_ok=True)
        np.save(saved, np.concatenate([run(batch.inputs) for batch in batches]))
    return np.load(saved)


def quality(work: Path, data: Path, name: str) -> dict[str, dict[str, float]]:
    files = files_of(work, name)
    batches = list(harness.samples(data / SUBJECTS[name].evaluation, files[FLOAT], labelled=True).batches())
    labels = np.concatenate([batch.labels for batch in batches])
    logits = {tool: logits_of(file, batches, work) for tool, file in files.items()}
    return {
        tool: {
            "accuracy": 100 * float((own.argmax(axis=1) == labels).mean()),
            "agreement": 100 * float((own.argmax(axis=1) == logits[FLOAT].argmax(axis=1)).mean()),
            "snr": harness.snr([logits[FLOAT]], [own]),
        }
        for tool, own in logits.items()
    }


def latencies(work: Path, data: Path, name: str, rounds: int = 25) -> dict[str, float]:
    """Medians. The models take turns, each warmed by an untimed run, so that drift falls on all alike."""
    files = files_of(work, name)
    inputs = next(harness.samples(data / SUBJECTS[name].evaluation, files[FLOAT]).batches()).inputs
    runs = {tool: runner(file) for tool, file in files.items()}
    seconds: dict[str, list[float]] = {tool: [] for tool in runs}
    for _ in range(rounds):
        for tool, run in runs.items():
            run(inputs)
            for _ in range(3):
                start = time.perf_counter()
                run(inputs)
                seconds[tool].append(time.perf_counter() - start)
    return {tool: 1000 * float(np.median(own)) for tool, own in seconds.items()}


def show(work: Path, data: Path, name: str) -> None:
    case, files = CASES[name], files_of(work, name)
    found, times = quality(work, data, name), latencies(work, data, name)
    harness.print_table(
        (case.title, "Accuracy, %", "Agreement, %", "SNR, dB", "MB", "ms"),
        [
            (
                tool,
                *(f"{value:.2f}" for value in own.values()),
                f"{files[tool].stat().st_size / 1e6:.1f}",
                f"{times[tool]:.2f}",
            )
            for tool, own in found.items()
        ],
    )
    machine = f"{harness.machine().rpartition(', ')[0]}, ExecuTorch {metadata.version('executorch')}"
    rows = []
    for scheme, rivals in case.rivals.items():
        subject, own = f"{case.title}, {scheme}", f"np {scheme}"
        for peer in rivals[-1:]:  # the strongest
            row = partial(harness.Comparison, subject, peer_name=peer, machine=machine)
            snr, top1 = ((found[own][key], found[peer][key]) for key in ("snr", "accuracy"))
            rows += (
                row("Latency, ms", times[own], times[peer], better="lower", original=times[FLOAT]),
                row("SNR, dB", *snr, better="higher", ratio=False),
                row("Top-1, %", *top1, better="higher", ratio=False, original=found[FLOAT]["accuracy"]),
            )
    harness.record("xnnpack", rows)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--stages", nargs="+", choices=("build", "evaluate", "time"), default=("build", "time"))
    arguments = parser.parse_args()
    work, data = arguments.work.resolve(), arguments.data.resolve()
    for name in arguments.models:
        if "build" in arguments.stages:
            build_with_np(work, data, name)
            build_with_peer(work, data, name)
        if "evaluate" in arguments.stages:
            print(name, quality(work, data, name), flush=True)
        if "time" in arguments.stages:
            show(work, data, name)


if __name__ == "__main__":
    main()
