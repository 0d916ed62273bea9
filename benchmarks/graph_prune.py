"""np's `--steps go,gp,gq` beside the fastest setting of ONNX Runtime's quantizer, which does not prune."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import derived, graph_quantize, harness
from benchmarks.headlines import Comparison
from benchmarks.scores import score
from benchmarks.subjects import SUBJECTS
from np_cli.measure.metrics import Metric

STEPS = "steps: [graph_optimize, graph_prune: {keep: %s}, graph_quantize]"


@dataclass(frozen=True)
class Case:
    keep: float
    likeness: Metric  # to the float model
    other_text: Callable[[Path, Path], Path] | None = None  # unlike the calibration set


CASES = {
    "distilbert": Case(0.52, Metric.AGREEMENT, derived.problems),
    "vit": Case(0.6, Metric.AGREEMENT),
    "resnet": Case(0.8, Metric.AGREEMENT),
    "xenova": Case(0.8, Metric.OVERLAP_10, derived.problems),
    "reranker": Case(0.6, Metric.AGREEMENT, derived.other_pairs),
    "ner": Case(0.6, Metric.F1, derived.problems),
    "whisper": Case(0.5, Metric.COSINE),
}


def compare(name: str, keep: float, data: Path, work: Path, *, timed: bool) -> None:
    subject, case, (models, test) = SUBJECTS[name], CASES[name], graph_quantize.build(name, data, work)
    folder = work.resolve() / "projects" / name / "pruned"
    folder.mkdir(exist_ok=True)
    (folder / "run.yaml").write_text(STEPS % keep)
    step = harness.run_experiment(folder)["steps"][1]
    models["np, pruned"] = harness.export(folder, "pruned")
    times = harness.interleaved_milliseconds(
        models, harness.timed_inputs(next(test.batches())), graph_quantize.TIMED_RUNS if timed else 3
    )
    peer = min((label for label in models if label.startswith("ORT")), key=times.__getitem__)

    title = f"{subject.title}, keep {keep}, pruned in {step['seconds']:.0f} s"
    rows = [Comparison(title, "Latency, ms", times["np, pruned"], times[peer], peer, "lower", original=times["float"])]
    sets = {"": test.path, " on other text": case.other_text and case.other_text(data, work.resolve() / name)}
    for suffix, path in sets.items():
        if path is None:
            continue
        metrics, samples = [case.likeness], test if not suffix else harness.samples(path, models["np"])
        if case.likeness is Metric.F1:  # most words are no entity, so agreement would flatter
            samples = harness.samples(
                derived.entities(path, models["float"], models["np"].parent), models["np"], labelled=True
            )
        elif not suffix:
            metrics = list(dict.fromkeys([subject.metric, case.likeness]))
        ours, theirs = (score(models[label], models["float"], samples, metrics) for label in ("np, pruned", peer))
        for metric in metrics:
            values, original = (ours[metric].value, theirs[metric].value), ours[metric].source_value
            rows.append(Comparison(title, metric + suffix, *values, peer, "higher", ratio=False, original=original))

    print(f"{title}: {step['highlights'][0]}. Unpruned, np takes {times['np']:.1f} ms.\n")
    harness.print_table(
        ("Measure", "Float", "np", peer, "np's advantage"),
        (
            (row.measure, f"{row.original or 0:.4g}", f"{row.np:.4g}", f"{row.peer:.4g}", row.advantage())
            for row in rows
        ),
    )
    if timed:
        harness.record("graph_prune", rows)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=float, help="in place of each model's own")
    parser.add_argument("--untimed", action="store_true", help="build and score, as on a busy machine; record nothing")
    options = parser.parse_args()
    harness.print_machine()
    for name in options.models:
        compare(name, options.keep or CASES[name].keep, options.data, options.work, timed=not options.untimed)


if __name__ == "__main__":
    main()
