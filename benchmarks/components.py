"""T5-small and Whisper-tiny after `--steps go,gq` with no overrides, beside ONNX Runtime's dynamic quantizer.

Each finished piece stays in the work folder, so a second run only repeats the timing.
"""

import json
from pathlib import Path

from benchmarks import derived, harness, peers
from np_cli.data.card import copy_companions, read_card
from np_cli.data.dataset import DataSet, open_samples
from np_cli.data.descriptions import DataSource
from np_cli.measure.components.evaluate import evaluate_pipelines
from np_cli.measure.components.profile import profile_pipelines
from np_cli.measure.evaluate import ModelPair
from np_cli.measure.metrics import Metric
from np_cli.measure.profile import TimingRequest
from np_cli.steps.checkpoints import stored_components

MODELS = {"t5": "google-t5/t5-small", "whisper": derived.WHISPER}
SAMPLES = {"t5": (48, 48), "whisper": (32, 32)}  # for calibration and for evaluation
SCHEMES = {"t5": ("W8-A8",), "whisper": ("W8-A8", "W8-A8_dynamic")}
RUN = "steps: [graph_optimize, {graph_quantize: {scheme: %s}}]"
METRICS = (Metric.AGREEMENT, Metric.KLD, Metric.TEXT_AGREEMENT, Metric.WORD_AGREEMENT)
PEER = "dynamic, tuned"


def write_samples(name: str, data: Path, folder: Path) -> tuple[Path, Path]:
    """ARC's questions, to be translated into German or spoken by espeak-ng."""
    fitting, (seen, unseen) = derived.arc_questions(data), SAMPLES[name]
    paths = [folder / (role + ".txt" * (name == "t5")) for role in ("calibration", "evaluation")]
    for path, texts in zip(paths, (fitting[:seen], fitting[-unseen:]), strict=True):
        if name == "t5":
            path.write_text("".join(f"translate English to German: {text}\n" for text in texts))
        elif not path.exists():
            derived.speak(texts, path)
    return paths[0], paths[1]


def build(name: str, calibration: Path, work: Path) -> dict[str, Path]:
    models = {}
    for scheme in SCHEMES[name]:
        folder = harness.create_experiment(work, name, MODELS[name], calibration, RUN % scheme)
        exports = folder.parent / "exports"
        if not (exports / scheme).exists():
            harness.run_experiment(folder)
        for label, checkpoint in (("exported", "INPUT_MODEL"), ("float", "GRAPH_OPTIMIZE"), (scheme, "OUTPUT_MODEL")):
            if not (exports / label).exists():
                harness.export(folder, label, checkpoint)
        models[f"np, {scheme}"] = exports / scheme
    peer = exports / "peer"
    peer.mkdir(exist_ok=True)
    copy_companions(exports / "exported", peer)
    for component in read_card(peer).components:
        if not (peer / component.file).exists():
            prepared = peers.as_users_have_it(exports / "exported" / component.file, exports / component.file)
            peers.quantize(PEER, prepared, peer / component.file)
            prepared.unlink()
    return {"float": exports / "float", **models, f"ORT {PEER}": peer}


def score(name: str, data: Path, work: Path) -> tuple[dict[str, Path], DataSet, dict[str, list[float]]]:
    """The models, the evaluation samples, and each quantized model's METRICS."""
    folder = work.resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    calibration, evaluation = write_samples(name, data, folder)
    models = build(name, calibration, work)
    samples, kept = open_samples(DataSource(evaluation), models["float"]), folder / "scores.json"
    scores = json.loads(kept.read_text()) if kept.exists() else {}
    if targets := [label for label in list(models)[1:] if label not in scores]:
        comparisons = [
            ModelPair(stored_components(models["float"]), stored_components(models[label]), METRICS)
            for label in targets
        ]
        results = zip(targets, evaluate_pipelines(comparisons, samples, by_component=False), strict=True)
        scores |= {label: [each.value for each in found.metrics] for label, found in results}
        kept.write_text(json.dumps(scores))
    return models, samples, scores


def compare(name: str, data: Path, work: Path, executions: int) -> None:
    models, samples, scores = score(name, data, work)
    requests = [TimingRequest(path, executions, warmup=1) for path in models.values()]
    timings = profile_pipelines(requests, [stored_components(each.model).runtime for each in requests], samples)

    print(f"{MODELS[name]}: {len(samples)} samples, timed on one of {timings[0].generated_tokens} tokens\n")
    formats = ("{:.1%}", "{:.4f}", "{:.0%}", "{:.1%}")
    harness.print_table(
        ("Quantizer", "Tokens", "KLD", "Texts", "Words", "MB", "Encoder ms", "Decoder ms", "Whole ms", "Speed-up"),
        (
            (
                label,
                *(map(str.format, formats, scores[label]) if label in scores else [""] * len(formats)),
                f"{timing.size_bytes / 1e6:.0f}",
                *(f"{each.latency_ms.median:.1f}" for each in (*timing.components.values(), timing)),
                f"{timings[0].latency_ms.median / timing.latency_ms.median:.2f}",
            )
            for label, timing in zip(models, timings, strict=True)
        ),
    )
    (_, ours, *_, peer), subject = models, f"{MODELS[name]}, {SCHEMES[name][0]}"
    tokens, times = (100 * scores[ours][0], 100 * scores[peer][0]), (timings[i].latency_ms.median for i in (1, -1))
    rows = [
        harness.Comparison(subject, "Token agreement, %", *tokens, peer, "higher", ratio=False),
        harness.Comparison(subject, "KL, nats a token", scores[ours][1], scores[peer][1], peer, "lower"),
        harness.Comparison(subject, "Generating, ms", *times, peer, "lower", original=timings[0].latency_ms.median),
    ]
    harness.record("components", rows)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--executions", type=int, default=12, help="timed generations for each model")
    arguments = parser.parse_args()
    harness.print_machine()
    for name in arguments.models:
        compare(name, arguments.data, arguments.work, arguments.executions)


if __name__ == "__main__":
    main()
