"""ViT-base in float, with each residual setting, and after repairing ONNX Runtime's own quantizer's output."""

import sys
from pathlib import Path

from benchmarks import harness, peers
from benchmarks.scores import score
from benchmarks.subjects import SUBJECTS
from np_cli.measure.metrics import Metric

SUBJECT = SUBJECTS["vit"]
CALIBRATION_SAMPLES = 32
RUINED = 3  # the exit status; some of these settings are here to show that they ruin the model
METRICS = (Metric.TOP1_ACCURACY, Metric.AGREEMENT, Metric.SNR)
RESIDUALS = ("auto", "bf16", "int16", "fp32", "keep")
ROWS = ("float", *RESIDUALS, "peer", "peer+auto")
HEADLINE_ROWS = ("float", "auto", "peer")
MOST_POINTS_LOST = {"auto": 2, "peer+auto": 5}


def exported(work: Path, calibration: Path) -> Path:
    steps = "steps: [ffn_quantize: {list_only: true}]"
    folder = harness.create_experiment(work, "ffn-vit", SUBJECT.model, calibration, steps)
    if not (model := folder.parent / "exports" / "float" / "model.onnx").exists():
        harness.run_experiment(folder)
        harness.export(folder, "float", "INPUT_MODEL")
    return model


def build(row: str, source: Path, calibration: Path, folder: Path) -> Path:
    output = folder / f"{row}.onnx"
    if row == "float":
        return source
    if row == "peer":
        batches = harness.samples(calibration, source).take(CALIBRATION_SAMPLES).batches()
        prepared = peers.as_users_have_it(source, folder / "prepared.onnx")
        peers.quantize("static", prepared, output, [dict(batch.inputs) for batch in batches])
        return output
    if row == "peer+auto":
        broken = folder / "peer.onnx"
        flags = ["--model", broken if broken.exists() else build("peer", source, calibration, folder)]
    else:
        flags = ["--model", source, "--residual", row, "--calibration", calibration]
        flags += ["--num-samples", CALIBRATION_SAMPLES]
    harness.np_command("ffn", "quantize", *flags, "--output", output, "--force", cwd=folder, allowed=(0, RUINED))
    return output


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=HEADLINE_ROWS)
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    calibration, folder = (options.data / SUBJECT.calibration).resolve(), options.work.resolve() / "ffn"
    folder.mkdir(parents=True, exist_ok=True)
    source = exported(options.work, calibration)
    test = harness.samples(options.data / SUBJECT.evaluation, source, labelled=True).take(options.images)
    rows, misses, accuracies = [], [], {}
    for row in options.rows:
        top1, agreement, snr = score(build(row, source, calibration, folder), source, test, METRICS).values()
        figures = (100 * top1.value, 100 * top1.source_value, 100 * agreement.value, snr.value)
        rows.append((row, len(test), *(f"{figure:.2f}" for figure in figures)))
        accuracies[row] = 100 * top1.value
        if 100 * (top1.source_value - top1.value) > MOST_POINTS_LOST.get(row, 100):
            misses.append(f"{row} is more than {MOST_POINTS_LOST[row]} points below float.")
    if {"auto", "peer"} <= accuracies.keys():
        subject, scores = f"ViT-base as Q/DQ, {len(test)} images", (accuracies["auto"], accuracies["peer"])
        comparison = harness.Comparison(
            subject, "Top-1, %", *scores, "ORT static", "higher", ratio=False, original=accuracies.get("float")
        )
        harness.record("ffn_accuracy", [comparison])
    harness.print_machine()
    harness.print_table(("Model", "Images", "Top-1", "Float's", "Agreement", "SNR dB"), rows)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
