"""np's `--steps go,gq` with no overrides, beside ONNX Runtime's quantizer: accuracy, fidelity and speed."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import harness, peers, speech
from benchmarks.harness import SUBJECTS, Inputs
from benchmarks.headlines import Comparison
from np_cli.data.samples import Batch
from np_cli.models.onnx.placement import trace_kernels
from np_cli.models.onnx.session import ort
from np_cli.quantize.graph.onnx_check import CONVOLUTION_KERNELS, MATMUL_KERNELS

STEPS = "steps: [graph_optimize, graph_quantize]"
TOKENS = 128
TIMED_RUNS = 150  # on a shared machine, a ratio of medians of 45 moves by a tenth
SCREENING_SAMPLES = 32
RUINED_DB = 8  # a peer setting below it on the screening samples is not run on the rest
DYNAMIC = ("dynamic", "dynamic, tuned")
PEERS = {
    "distilbert": (*DYNAMIC, "static", "static, tuned, 7-bit"),
    "vit": (*DYNAMIC, "static", "static, tuned, 7-bit"),
    "resnet": ("static", "static, tuned", "static, tuned, 7-bit"),
    "ner": DYNAMIC,
    "minilm": DYNAMIC,
    "whisper": DYNAMIC,
}
TITLES = {
    "distilbert": "DistilBERT SST-2",
    "vit": "ViT-base",
    "resnet": "ResNet-50",
    "ner": "BERT-base NER",
    "minilm": "MiniLM-L12",
    "whisper": "Whisper-tiny's encoder",
}
LABELLED = ("distilbert", "vit", "resnet")


@dataclass(frozen=True)
class Score:
    samples: int
    accuracy: float | None
    agreement: float
    snr: float


def outputs_of(model: Path, batches: list[Batch]) -> list[np.ndarray]:
    """Kept beside the model under a hash of it and the inputs, so that a rerun spends its time on timing."""
    digest = hashlib.sha256(model.read_bytes() + ort.__version__.encode())
    for batch in batches:
        digest.update(b"".join(array.tobytes() for array in batch.inputs.values()))
    kept = model.with_name(f"{digest.hexdigest()[:16]}.npz")
    if not kept.exists():
        np.savez(kept, *harness.first_outputs(model, (batch.inputs for batch in batches)))
    return list(np.load(kept).values())


def score(model: Path, batches: list[Batch], expected: list[np.ndarray]) -> Score:
    outputs = outputs_of(model, batches[:SCREENING_SAMPLES])
    if harness.snr(expected[: len(outputs)], outputs) > RUINED_DB:
        outputs += outputs_of(model, batches[len(outputs) :])
    return score_of(outputs, batches[: len(outputs)], expected[: len(outputs)])


def score_of(outputs: list[np.ndarray], batches: list[Batch], expected: list[np.ndarray]) -> Score:
    classes, accuracy = harness.top_classes(outputs), None
    if batches[0].labels is not None:
        accuracy = 100 * float(np.mean(classes == np.concatenate([batch.labels for batch in batches])))
    agreement = 100 * float(np.mean(classes == harness.top_classes(expected)))
    return Score(len(outputs), accuracy, agreement, harness.snr(expected, outputs))


def timed_inputs(batch: Batch) -> Inputs:
    """One image or sound as it is; a sentence repeated to fill the sequence."""
    if batch.token_mask is None:
        return batch.inputs
    return {name: np.resize(array, (1, TOKENS)) for name, array in batch.inputs.items()}


def outside_integer_kernels(model: Path, inputs: Inputs) -> str:
    """From the fastest of three traces. QAttention counts as integer, though its two matmuls are float."""
    kernels = min((trace_kernels(model, inputs) for _ in range(3)), key=lambda run: sum(k.microseconds for k in run))
    times: Counter[str] = Counter()
    for kernel in kernels:
        times[kernel.operator] += kernel.microseconds
    inside = sum(times[name] for name in (*MATMUL_KERNELS, *CONVOLUTION_KERNELS))
    largest = ", ".join(f"{name} {time / times.total():.0%}" for name, time in times.most_common(5))
    return f"{1 - inside / times.total():.0%} of np's time is outside integer kernels ({largest})."


def compare(name: str, data: Path, work: Path, limit: int) -> None:
    if name == "whisper":
        model, calibration, evaluation = speech.whisper_encoder(data / SUBJECTS["distilbert"].evaluation, work / name)
    else:
        subject = SUBJECTS[name]
        model, calibration, evaluation = subject.model, data / subject.calibration, data / subject.evaluation
    folder = harness.create_experiment(work, name, model, calibration, STEPS)
    harness.run_experiment(folder)
    exported = harness.export(folder, "input", "INPUT_MODEL")
    models = {
        "float": peers.as_users_have_it(exported, folder.parent / "float.onnx"),
        "np": harness.export(folder, "np"),
    }
    seen = [batch.inputs for batch in harness.samples(calibration, exported).batches()]
    for setting in PEERS[name]:
        models[f"ORT {setting}"] = path = folder.parent / f"{setting}.onnx"
        if not path.exists():
            peers.quantize(setting, models["float"], path, seen)

    batches = list(harness.samples(evaluation, exported, labelled=name in LABELLED).take(limit).batches())
    expected = outputs_of(models["float"], batches)
    scores = {"float": score_of(expected, batches, expected)}
    scores |= {label: score(path, batches, expected) for label, path in models.items() if label != "float"}
    times = harness.interleaved_milliseconds(models, timed_inputs(batches[0]), rounds=TIMED_RUNS)
    print(f"{name}, calibrated on {len(seen)} samples\n")
    harness.print_table(
        ("Quantizer", "Samples", "Top-1", "Agreement", "SNR dB", "MB", "ms", "Speed-up", "np's speed over it"),
        (
            (
                label,
                each.samples,
                "" if each.accuracy is None else f"{each.accuracy:.2f}",
                f"{each.agreement:.1f}" if name not in ("minilm", "whisper") else "",
                f"{each.snr:.1f}" if label != "float" else "",
                f"{models[label].stat().st_size / 1e6:.0f}",
                f"{times[label]:.1f}",
                f"{times['float'] / times[label]:.2f}",
                f"{times[label] / times['np']:.2f}",
            )
            for label, each in scores.items()
        ),
    )
    print(outside_integer_kernels(models["np"], timed_inputs(batches[0])), "\n", flush=True)
    harness.record("graph_quantize", headline(TITLES[name], scores, times))


def headline(title: str, scores: dict[str, Score], times: dict[str, float]) -> list[Comparison]:
    """Speed is against the peer's fastest setting that does not ruin the model, the rest against its most faithful."""
    usable = [label for label, each in scores.items() if label.startswith("ORT") and each.snr > RUINED_DB]
    usable = usable or [label for label in scores if label.startswith("ORT")]
    fastest = min(usable, key=times.__getitem__)
    most_faithful = max(usable, key=lambda label: scores[label].snr)
    ours, theirs = scores["np"], scores[most_faithful]
    rows = [
        Comparison(title, "Latency, ms", times["np"], times[fastest], fastest, "lower", original=times["float"]),
        Comparison(title, "SNR, dB", ours.snr, theirs.snr, most_faithful, "higher", ratio=False),
    ]
    if ours.accuracy is not None:
        top1 = Comparison(title, "Top-1, %", ours.accuracy, theirs.accuracy, most_faithful, "higher", ratio=False)
        agreement = replace(top1, measure="Agreement, %", np=ours.agreement, peer=theirs.agreement)
        rows += agreement, replace(top1, original=scores["float"].accuracy)
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--limit", type=int, default=1000, help="evaluation samples for each model")
    arguments = parser.parse_args()
    harness.print_machine()
    for name in arguments.models:
        compare(name, arguments.data, arguments.work, arguments.limit)


if __name__ == "__main__":
    main()
