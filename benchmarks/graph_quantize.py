"""np's `--steps go,gq` with no overrides, beside ONNX Runtime's quantizer: task metric, SNR, size and speed."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks import harness, peers
from benchmarks.harness import Inputs
from benchmarks.headlines import Comparison
from benchmarks.scores import score
from benchmarks.subjects import SUBJECTS, Subject
from np_cli.data.dataset import DataSet
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.models.onnx.placement import trace_kernels
from np_cli.quantize.graph.onnx_check import CONVOLUTION_KERNELS, MATMUL_KERNELS

STEPS = "steps: [graph_optimize, graph_quantize]"
TIMED_RUNS = 60
SCREENING_SAMPLES = 16
RUINED_DB = 5  # a peer setting below it on the screening samples is left out, unless all are

Scores = Mapping[str, Mapping[Metric, MetricResult]]


def build(name: str, data: Path, work: Path) -> tuple[dict[str, Path], DataSet]:
    """The float model, np's and those of the peer that work, by label; and the evaluation samples."""
    subject = SUBJECTS[name]
    model, (calibration, evaluation) = subject.inputs(data, work)
    folder = harness.create_experiment(work, name, model, calibration, STEPS)
    harness.run_experiment(folder)
    exported = harness.export(folder, "input", "INPUT_MODEL")
    original = peers.as_users_have_it(exported, folder.parent / "float.onnx")
    test = harness.samples(evaluation, exported, labelled=subject.metric.needs_labels).take(subject.limit)
    inputs = partial(harness.all_inputs, calibration, exported)
    theirs = {peers.label(setting): peers.made(setting, original, inputs) for setting in subject.peers}
    screening = test.take(SCREENING_SAMPLES)
    usable = {
        label: path
        for label, path in theirs.items()
        if score(path, original, screening, [Metric.SNR])[Metric.SNR].value > RUINED_DB
    }
    return {"float": original, "np": harness.export(folder, "np"), **(usable or theirs)}, test


def outside_integer_kernels(model: Path, inputs: Inputs) -> str:
    """From the fastest of three traces. QAttention counts as integer, though its two matmuls are float."""
    kernels = min((trace_kernels(model, inputs) for _ in range(3)), key=lambda run: sum(k.microseconds for k in run))
    times: Counter[str] = Counter()
    for kernel in kernels:
        times[kernel.operator] += kernel.microseconds
    inside = sum(times[name] for name in (*MATMUL_KERNELS, *CONVOLUTION_KERNELS))
    largest = ", ".join(f"{name} {time / times.total():.0%}" for name, time in times.most_common(5))
    return f"{1 - inside / times.total():.0%} of np's time is outside integer kernels ({largest})."


def compare(name: str, data: Path, work: Path, *, timed: bool) -> None:
    subject, (models, test) = SUBJECTS[name], build(name, data, work)
    metrics = list(dict.fromkeys([subject.metric, Metric.SNR]))
    scores = {label: score(path, models["float"], test, metrics) for label, path in models.items() if label != "float"}
    inputs = harness.timed_inputs(next(test.batches()))
    times = harness.interleaved_milliseconds(models, inputs, TIMED_RUNS if timed else 3)
    print(f"{subject.title}, {len(test)} samples\n")
    harness.print_table(
        ("Quantizer", *metrics, "MB", "ms", "Speed-up", "np's speed over it"),
        (
            (
                label,
                *(f"{each.value:.4g}" for each in scores[label].values()),
                f"{models[label].stat().st_size / 1e6:.0f}",
                f"{times[label]:.1f}",
                f"{times['float'] / times[label]:.2f}",
                f"{times[label] / times['np']:.2f}",
            )
            for label in scores
        ),
    )
    if timed:
        print(outside_integer_kernels(models["np"], inputs), "\n", flush=True)
        harness.record("graph_quantize", headline(subject, models, scores, times))


def headline(
    subject: Subject, models: Mapping[str, Path], scores: Scores, times: Mapping[str, float]
) -> list[Comparison]:
    """Speed is against the peer's fastest setting, and the rest against its most faithful."""
    theirs = [label for label in scores if label.startswith("ORT")]
    fastest = min(theirs, key=times.__getitem__)
    best = max(theirs, key=lambda label: scores[label][Metric.SNR].value)
    title, metric = subject.title, subject.metric
    values, snrs = ([scores[label][each].value for label in ("np", best)] for each in (metric, Metric.SNR))
    sizes = [models[label].stat().st_size / 1e6 for label in ("np", best, "float")]
    better = "higher" if metric.higher_is_better else "lower"
    return [
        Comparison(title, metric, *values, best, better, ratio=False, original=scores["np"][metric].source_value),
        Comparison(title, "SNR, dB", *snrs, best, "higher", ratio=False),
        Comparison(title, "MB", *sizes[:2], best, "lower", original=sizes[2]),
        Comparison(title, "Latency, ms", times["np"], times[fastest], fastest, "lower", original=times["float"]),
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--untimed", action="store_true", help="build and score, as on a busy machine; record nothing")
    arguments = parser.parse_args()
    harness.print_machine()
    for name in arguments.models:
        compare(name, arguments.data, arguments.work, timed=not arguments.untimed)


if __name__ == "__main__":
    main()
