"""Automatic mixed precision: budgets on ViT-base, with a plot, and GREEDY against random assignments."""

import random
from pathlib import Path

from benchmarks import harness, peers
from benchmarks.graph_quantize import STEPS
from benchmarks.headlines import Comparison
from benchmarks.scores import score
from benchmarks.subjects import DYNAMIC, SUBJECTS
from np_cli.formats.schemes import Scheme
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.files import save_graph
from np_cli.progress import silent
from np_cli.quantize.graph.settings import AutomaticSettings, Candidate, QuantizeSettings
from np_cli.search.graph.automatic import precisions_to_try
from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer

GREEDY = "graph_quantize[0].automatic_mixed_precision"
AUTOMATIC_STEPS = "steps: [graph_optimize, graph_quantize: {automatic_mixed_precision: GREEDY}]"
RATIOS = {Scheme.W4_A8_DYNAMIC: 0.7, Scheme.W8_A8_DYNAMIC: 0.3}
RANDOM_ASSIGNMENTS = 20
TIMED_RUNS = 90


def budgets(data: Path, work: Path, bounds: list[float], limit: int, plot: Path) -> None:
    subject = SUBJECTS["vit"]
    folder = harness.create_experiment(work, "vit", subject.model, data / subject.calibration, STEPS)
    harness.run_experiment(folder)
    exported = harness.export(folder, "input", "INPUT_MODEL")
    models = {
        "float": peers.as_users_have_it(exported, folder.parent / "float.onnx"),
        "np W8-A8": harness.export(folder, "np"),
    }
    harness.create_experiment(work, "vit", subject.model, data / subject.calibration, AUTOMATIC_STEPS)
    searches = {}
    for bound in bounds:
        label = f"np budget {bound:g} dB"
        searches[label] = harness.run_experiment(folder, f"{GREEDY}.budget={{SNR: {bound}}}")["steps"][-1]
        models[label] = harness.export(folder, f"budget-{bound:g}")
    for setting in DYNAMIC:
        models[f"ORT {setting}"] = path = folder.parent / f"{setting}.onnx"
        if not path.exists():
            peers.quantize(setting, models["float"], path)

    test = harness.samples(data / subject.evaluation, exported).take(limit)
    times = harness.interleaved_milliseconds(models, next(test.batches()).inputs, TIMED_RUNS)
    points = {
        label: (score(path, models["float"], test, [Metric.SNR])[Metric.SNR].value, times["float"] / times[label])
        for label, path in models.items()
        if label != "float"
    }
    print(f"ViT-base, {len(test)} test images\n")
    rows = []
    for label, (snr, speed_up) in points.items():
        step = searches.get(label)
        search = (f"{step['seconds']:.0f}", step["summary"]["automatic"]["shares"]) if step else ("", "")
        rows.append((label, f"{snr:.1f}", f"{speed_up:.2f}", *search))
    harness.print_table(("Model", "SNR dB", "Speed-up", "Search s", "Modules"), rows)
    draw(points, plot)
    peer_snr, peer_speed = map(max, zip(*(points[f"ORT {setting}"] for setting in DYNAMIC), strict=True))
    for label in searches:
        title, peer = f"ViT-base, {label.removeprefix('np ')}", "ONNX Runtime's quantizer"
        fidelity = Comparison(title, "SNR, dB", points[label][0], peer_snr, peer, "higher", ratio=False)
        speed = Comparison(title, "Speed-up over float", points[label][1], peer_speed, peer, "higher")
        harness.record("mixed_precision", [fidelity, speed])


def draw(points: dict[str, tuple[float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    ours = sorted(point for label, point in points.items() if label.startswith("np"))
    theirs = [point for label, point in points.items() if not label.startswith("np")]
    axes.plot(*zip(*ours, strict=True), "o-", color="#1f6feb", label="np")
    axes.plot(*zip(*theirs, strict=True), "s", color="#bc4c00", label="ONNX Runtime's quantizer")
    for index, (label, point) in enumerate(sorted(points.items(), key=lambda item: item[1])):
        offset = (0, 9 if index % 2 == 0 else -15)
        axes.annotate(label.partition(" ")[2], point, offset, textcoords="offset points", ha="center", fontsize=9)
    axes.axhline(1, color="gray", linestyle=":", label="float")
    axes.set(
        xlabel="SNR of the logits, dB (more faithful to the right)", ylabel="Speed-up over float", title="ViT-base"
    )
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.12))
    figure.savefig(path, dpi=130)


def against_random(data: Path, work: Path, limit: int) -> None:
    """The random mixes move the same numbers of modules, and are built from the same calibration."""
    subject = SUBJECTS["distilbert"]
    folder = harness.create_experiment(work, "distilbert", subject.model, data / subject.calibration, AUTOMATIC_STEPS)
    listed = ", ".join(f"{{scheme: {scheme}, ratio: {ratio}}}" for scheme, ratio in RATIOS.items())
    shares = harness.run_experiment(folder, f"{GREEDY}.candidates=[{listed}]")["steps"][-1]["summary"]["automatic"][
        "shares"
    ]
    source = harness.export(folder, "optimized", "GRAPH_OPTIMIZE")
    inputs = [batch.inputs for batch in harness.samples(data / subject.evaluation, source).take(limit).batches()]
    expected = harness.first_outputs(source, inputs)
    greedy = harness.snr(expected, harness.first_outputs(harness.export(folder, "greedy"), inputs))

    settings = QuantizeSettings(automatic=AutomaticSettings(candidates=tuple(map(Candidate, RATIOS, RATIOS.values()))))
    narrow, wide = precisions_to_try(settings)
    quantizer, calibration = OnnxQuantizer.open(source, settings), data / subject.calibration
    quantizer = quantizer.calibrated([quantizer.uniform(wide)], harness.samples(calibration, source), silent)
    generator, path, others = random.Random(0), folder.parent / "random.onnx", []
    for _ in range(RANDOM_ASSIGNMENTS):
        mix, owed = dict(quantizer.uniform(narrow)), shares[wide.scheme]
        for layer in generator.sample(quantizer.free_layers, len(mix)):
            if len(layer.module_names) <= owed:
                mix[layer.key], owed = wide, owed - len(layer.module_names)
        save_graph(quantizer.build(mix), path)
        others.append(harness.snr(expected, harness.first_outputs(path, inputs)))
    print(
        f"DistilBERT, {shares}, {len(inputs)} test sentences: GREEDY gives {greedy:.1f} dB, above "
        f"{sum(greedy > other for other in others)} of {len(others)} random mixes "
        f"({min(others):.1f} to {max(others):.1f} dB)."
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--budgets", nargs="*", type=float, default=[28], help="in dB")
    parser.add_argument("--limit", type=int, default=400, help="test samples")
    parser.add_argument("--plot", type=Path, default=Path("docs/speed-against-snr.png"))
    parser.add_argument("--random", action="store_true", help="compare GREEDY with random mixes instead")
    arguments = parser.parse_args()
    harness.print_machine()
    if arguments.random:
        against_random(arguments.data, arguments.work, arguments.limit)
    else:
        budgets(arguments.data, arguments.work, arguments.budgets, arguments.limit, arguments.plot)


if __name__ == "__main__":
    main()
