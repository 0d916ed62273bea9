"""`np optimize` with its defaults, beside the fastest peer that meets the same requirement on unseen samples.

On three models it also compares np's default for OpenVINO with NNCF. The peers need `pip install nncf`.
"""

import json
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import harness, headlines, peers
from benchmarks.headlines import Comparison
from benchmarks.scores import score
from benchmarks.subjects import SUBJECTS, Subject
from np_cli.data.dataset import DataSet
from np_cli.measure.metrics import Metric, MetricResult, Requirement, judge
from np_cli.measure.profile import typical_inputs
from np_cli.report.model import Report
from np_cli.report.trials import short_settings
from np_cli.targets.lookup import graph_file
from np_cli.workspace.experiment import load_experiment

ON_OPENVINO = ("distilbert", "vit", "resnet")
FLOAT, SPEED = "float", "Latency, ms"
# ALBERT's float model fills almost no masks rightly, and Whisper's bare encoder has no task to take a metric from.
FLAGS = {"albert": ("--require", "AGREEMENT=0.99"), "whisper": ("--require", "COSINE=0.99")}


@dataclass(frozen=True)
class Bench:
    subject: Subject
    original: Path
    test: DataSet
    peers: Mapping[str, Path]
    required: list[Requirement]

    def results(self, model: Path) -> dict[Metric, MetricResult]:
        return score(
            model, self.original, self.test, list(dict.fromkeys([*(each.metric for each in self.required), Metric.SNR]))
        )

    def meets(self, model: Path) -> bool:
        found = self.results(model)
        return all(judge(each, found[each.metric].value, found[each.metric].source_value).met for each in self.required)


def optimized(name: str, model: object, calibration: Path, work: Path) -> tuple[Report, float]:
    """The report, and the seconds of the whole command. Both are kept, as is the export."""
    if not (kept := work / f"{name}.json").exists():
        start, flags = time.perf_counter(), ("--name", name, "--output", work / name, *FLAGS.get(name, ()))
        text = harness.np_command(
            "optimize", model, "--data", calibration, *flags, "--format", "json", cwd=work, allowed=(0, 3)
        )
        kept.write_text(json.dumps({"report": json.loads(text), "seconds": time.perf_counter() - start}))
    found = json.loads(kept.read_text())
    return Report.model_validate(found["report"]), found["seconds"]


def exported(folder: Path, name: str, *flags: object) -> Path:
    if not (output := folder.parent / "exports" / name).exists():
        harness.np_command("export", "--output", output, "--anyway", *flags, cwd=folder)
    return graph_file(output)


def compare(name: str, data: Path, work: Path) -> Iterator[tuple[str, list[Comparison]]]:
    subject, own = SUBJECTS[name], work.resolve() / "optimize" / name
    (own / ".np").mkdir(parents=True, exist_ok=True)  # a workspace of its own, so that nothing is cached
    model, (calibration, evaluation) = subject.inputs(data, work)
    report, seconds = optimized(name, model, calibration.resolve(), own)
    folder, winner = own / "projects" / name / "optimize", report.winning_trial()
    source = exported(folder, "input", "--trial", 0, "--checkpoint", "INPUT_MODEL")
    models = {"np": graph_file(own / name) if winner else source}
    if name in ON_OPENVINO:
        plain = harness.create_experiment(
            own, "plain", model, calibration, "steps: [graph_optimize, graph_quantize]", "openvino"
        )
        if not (plain.parent / "exports").exists():
            harness.run_experiment(plain)
        models["np on OpenVINO"] = exported(plain, "np")
    shutil.rmtree(own / ".np" / "store", ignore_errors=True)  # gigabytes

    original, inputs = (
        peers.as_users_have_it(source, own / "float.onnx"),
        partial(harness.all_inputs, calibration, source),
    )
    theirs = {peers.label(each): peers.made(each, original, inputs) for each in (*subject.peers, subject.nncf)}
    required = [each.limit.on(each.metric) for each in load_experiment(folder).recipe.evaluations[0].requirements]
    is_labelled = any(each.metric.needs_labels for each in required)
    test = harness.samples(evaluation, source, labelled=is_labelled).take(subject.limit)
    bench = Bench(subject, original, test, theirs, required)
    times = harness.interleaved_milliseconds({FLOAT: original, **models, **theirs}, typical_inputs(test), 45)
    print(subject.title, {label: round(each, 1) for label, each in times.items()}, flush=True)
    yield (
        "optimize",
        _against_the_fastest(bench, models["np"], times, short_settings(winner) if winner else "nothing", seconds),
    )
    if name in ON_OPENVINO:
        yield "openvino", _against_nncf(bench, models["np on OpenVINO"], times)


def _against_the_fastest(
    bench: Bench, model: Path, times: Mapping[str, float], chosen: str, seconds: float
) -> list[Comparison]:
    """The float model is the peer if no quantized one meets the requirement, or is faster."""
    faster = sorted((label for label in bench.peers if times[label] < times[FLOAT]), key=times.__getitem__)
    peer = next((label for label in faster if bench.meets(bench.peers[label])), FLOAT)
    metric = bench.required[0].metric
    ours, theirs = (bench.results(each)[metric] for each in (model, bench.peers.get(peer, bench.original)))
    better, title = "higher" if metric.higher_is_better else "lower", bench.subject.title
    note = f"{chosen}; {seconds / 60:.1f} min{'' if bench.meets(model) else '; **missed**'}"
    return [
        Comparison(title, metric, ours.value, theirs.value, peer, better, False, original=ours.source_value),
        Comparison(title, SPEED, times["np"], times[peer], peer, "lower", original=times[FLOAT], note=note),
    ]


def _against_nncf(bench: Bench, model: Path, times: Mapping[str, float]) -> list[Comparison]:
    title, peer, metric = bench.subject.title, bench.subject.nncf, bench.required[0].metric
    ours, theirs = bench.results(model), bench.results(bench.peers[peer])
    return [
        Comparison(
            title,
            metric,
            ours[metric].value,
            theirs[metric].value,
            peer,
            "higher",
            False,
            original=ours[metric].source_value,
        ),
        Comparison(title, "SNR, dB", ours[Metric.SNR].value, theirs[Metric.SNR].value, peer, "higher", False),
        Comparison(title, SPEED, times["np on OpenVINO"], times[peer], peer, "lower", original=times[FLOAT]),
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    arguments, machine = parser.parse_args(), harness.machine_with_openvino()
    for name in arguments.models:
        for table, rows in compare(name, arguments.data, arguments.work):
            harness.record(table, [replace(row, machine=machine) for row in rows])
            print(*rows, sep="\n", flush=True)
    rows = [row for row in headlines.read(headlines.results_folder() / "optimize.json") if row.machine == machine]
    print(f"Geometric mean: {statistics.geometric_mean(row.peer / row.np for row in rows if row.measure == SPEED):.2f}")


if __name__ == "__main__":
    main()
