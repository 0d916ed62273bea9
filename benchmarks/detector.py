"""DETR after `--steps go,gq` with no overrides, beside ONNX Runtime's quantizer: do boxes and scores both survive?

Each finished piece stays in the work folder, so a second run only repeats the timing.
"""

import json
from pathlib import Path

import numpy as np

from benchmarks import harness, peers
from benchmarks.harness import Inputs
from np_cli.models.onnx.session import OnnxSession

MODEL = {
    "path": "facebook/detr-resnet-50",
    # Its own processor's scaling, at under a quarter of its pixels.
    "preprocess": {"size": [384, 512], "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
CALIBRATION_IMAGES, EVALUATION_IMAGES = 16, 32
RUN = "steps: [graph_optimize, graph_quantize]"
PEERS = ("static, tuned",)
CONFIDENT, PRESENT, SAME_PLACE = 0.7, 0.5, 0.5  # two scores, and an intersection over union

Outputs = dict[str, np.ndarray]  # with images along the first axis


def outputs_of(model: Path, images: list[Inputs]) -> Outputs:
    kept = model.with_suffix(".npz")
    if not kept.exists():
        session = OnnxSession(model)
        runs = [session.run(image) for image in images]
        np.savez(kept, **{name: np.concatenate([run[name] for run in runs]) for name in runs[0]})
    return dict(np.load(kept))


def class_scores(logits: np.ndarray) -> np.ndarray:
    """Without the last class, which means no object."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return (odds / odds.sum(axis=-1, keepdims=True))[..., :-1]


def overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Intersection over union, of boxes given as centre and size."""
    low = np.maximum(box[:2] - box[2:] / 2, boxes[:, :2] - boxes[:, 2:] / 2)
    high = np.minimum(box[:2] + box[2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2)
    shared = np.maximum(high - low, 0).prod(axis=1)
    return shared / (box[2:].prod() + boxes[:, 2:].prod(axis=1) - shared)


def matches(source: Outputs, target: Outputs) -> tuple[int, list[tuple[float, float]]]:
    """How many confident detections the source has; and for each that the target has too, overlap and score error."""
    first, second = class_scores(source["logits"]), class_scores(target["logits"])
    confident, found = np.argwhere(first > CONFIDENT), []
    for image, query, label in confident:
        near = overlaps(source["pred_boxes"][image, query], target["pred_boxes"][image])
        near *= second[image, :, label] > PRESENT
        if near[best := near.argmax()] > SAME_PLACE:
            found.append((near[best], abs(second[image, best, label] - first[image, query, label])))
    return len(confident), found


def fidelity(expected: Outputs, actual: Outputs) -> list[str]:
    (wanted, kept), (made, known) = matches(expected, actual), matches(actual, expected)
    overlap, error = np.mean(kept, axis=0) if kept else (np.nan, np.nan)
    snrs = (f"{harness.snr([expected[name]], [actual[name]]):.1f}" for name in ("logits", "pred_boxes"))
    return [*snrs, f"{len(kept)} of {wanted}", str(made - len(known)), f"{overlap:.3f}", f"{error:.3f}"]


def build(data: Path, work: Path) -> dict[str, Path]:
    calibration = data / "imagenet" / "calibration"
    folder = harness.create_experiment(work, "detr", MODEL["path"], calibration, RUN)
    project, exports = folder.parent / "project.yaml", folder.parent / "exports"
    project.write_text(json.dumps(json.loads(project.read_text()) | {"model": MODEL}))
    if not (exports / "np").exists():
        harness.run_experiment(folder, f"graph_quantize[0].parameters.calibration.num_samples={CALIBRATION_IMAGES}")
        harness.export(folder, "exported", "INPUT_MODEL")
        harness.export(folder, "np")
    exported = exports / "exported" / "model.onnx"
    models = {"float": peers.as_users_have_it(exported, exports / "float.onnx"), "np": exports / "np" / "model.onnx"}
    for setting in PEERS:
        models[f"ORT {setting}"] = path = exports / f"{setting}.onnx"
        if not path.exists():
            seen = harness.samples(calibration, exported).take(CALIBRATION_IMAGES).batches()
            peers.quantize(setting, models["float"], path, [batch.inputs for batch in seen])
    return models


def read_images(data: Path, model: Path) -> list[Inputs]:
    test = harness.samples(data / "imagenet" / "test", model).take(EVALUATION_IMAGES)
    return [batch.inputs for batch in test.batches()]


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    harness.print_machine()
    models = build(arguments.data, arguments.work)
    images = read_images(arguments.data, models["np"])
    outputs = {label: outputs_of(path, images) for label, path in models.items()}
    times = harness.interleaved_milliseconds(models, images[0], rounds=12)
    print(f"{MODEL['path']}: {len(images)} images\n")
    harness.print_table(
        ("Quantizer", "Logits dB", "Boxes dB", "Kept", "New", "Box IoU", "Score error", "MB", "ms", "Speed-up"),
        (
            (
                label,
                *(fidelity(outputs["float"], outputs[label]) if label != "float" else [""] * 6),
                f"{path.stat().st_size / 1e6:.0f}",
                f"{times[label]:.0f}",
                f"{times['float'] / times[label]:.2f}",
            )
            for label, path in models.items()
        ),
    )
    subject, peer = f"{MODEL['path']}, W8-A8", f"ORT {PEERS[0]}"
    boxes = (harness.snr([outputs["float"]["pred_boxes"]], [outputs[each]["pred_boxes"]]) for each in ("np", peer))
    (objects, ours), (_, theirs) = (matches(outputs["float"], outputs[each]) for each in ("np", peer))
    rows = [
        harness.Comparison(subject, "Objects kept", len(ours), len(theirs), peer, "higher", original=objects),
        harness.Comparison(subject, "Boxes' SNR, dB", *boxes, peer, "higher", ratio=False),
        harness.Comparison(subject, "Latency, ms", times["np"], times[peer], peer, "lower", original=times["float"]),
    ]
    harness.record("detector", rows)


if __name__ == "__main__":
    main()
