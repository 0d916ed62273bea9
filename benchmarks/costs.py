"""What np itself costs: quantizing ViT-base beside `quantize_static`, and how quickly the command answers."""

import statistics
import time
from pathlib import Path

from benchmarks import harness, peers
from benchmarks.graph_quantize import STEPS
from benchmarks.subjects import SUBJECTS

SAMPLE_COUNTS = (16, 128)


def quantizing(folder: Path, calibration: Path) -> None:
    """Both are timed as whole processes. np's time includes checking its result, and reading the images."""
    harness.run_experiment(folder)
    exported = harness.export(folder, "input", "INPUT_MODEL")
    source, rows = peers.as_users_have_it(exported, folder.parent / "float.onnx"), []
    for count in SAMPLE_COUNTS:
        setting = f"graph_quantize[0].parameters.calibration.num_samples={count}"
        step = harness.run_experiment(folder, setting)["steps"][-1]
        if step["status"] == "cached":
            step = harness.run_experiment(folder, setting, force=True)["steps"][-1]
        seen = [batch.inputs for batch in harness.samples(calibration, exported).take(count).batches()]
        peer = peers.quantize("static", source, folder.parent / "static.onnx", seen)
        seconds, memory = step["seconds"], step["peak_memory_bytes"]
        subject, mebibytes = f"Quantizing ViT-base, {count} samples", (memory >> 20, peer.peak_memory_bytes >> 20)
        harness.record(
            "costs",
            [
                harness.Comparison(subject, "Time, s", seconds, peer.seconds, "ORT static", "lower"),
                harness.Comparison(subject, "Peak memory, MiB", *mebibytes, "ORT static", "lower"),
            ],
        )
        rows.append(
            (
                count,
                f"{seconds:.1f}",
                f"{peer.seconds:.1f}",
                f"{seconds / peer.seconds:.2f}",
                *mebibytes,
            )
        )
    harness.print_table(("Samples", "np s", "quantize_static s", "Ratio", "np MiB", "quantize_static MiB"), rows)


def answering(folder: Path) -> None:
    def seconds(command: str) -> float:
        start = time.perf_counter()
        harness.np_command(command, cwd=folder)
        return time.perf_counter() - start

    rows = [
        (f"np {command}", f"{statistics.median(seconds(command) for _ in range(7)):.2f}")
        for command in ("--help", "validate", "run")
    ]
    harness.print_table(("Command, all cached", "Seconds"), rows)


def main() -> None:
    arguments, subject = harness.parser(__doc__).parse_args(), SUBJECTS["vit"]
    calibration = arguments.data / subject.calibration
    folder = harness.create_experiment(arguments.work, "vit", subject.model, calibration, STEPS)
    harness.print_machine()
    quantizing(folder, calibration)
    answering(folder)


if __name__ == "__main__":
    main()
