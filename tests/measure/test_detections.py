import numpy as np
import pytest

from np_cli.data.samples import Batch
from np_cli.measure.detections import BoxAgreement
from tests.experiments import np as np_command
from tests.tiny_models import write_graph


def rows(*boxes):
    """Each box is its left edge, its score and its class, and is 10 wide."""
    return np.float32([[left, 0, left + 10, 10, score, label] for left, score, label in boxes])


def by_class(table):
    scores = np.zeros((1, 3, len(table)), np.float32)
    scores[0, table[:, 5].astype(int), range(len(table))] = table[:, 4]
    indices = np.column_stack([np.zeros(len(table)), table[:, 5], range(len(table))]).astype(int)
    return {"boxes": table[None, :, :4], "scores": scores, "indices": indices}


def queries(table):
    table = np.vstack([table, np.zeros((9, 6), np.float32)])
    odds = np.full((len(table), 4), 1e-6)
    odds[range(len(table)), table[:, 5].astype(int)] += table[:, 4]
    odds[:, 3] += 1 - table[:, 4]
    centred = np.hstack([(table[:, :2] + table[:, 2:4]) / 2, table[:, 2:4] - table[:, :2]])
    return {"logits": np.log(odds)[None], "pred_boxes": centred[None]}


LAYOUTS = {
    "Ultralytics": lambda t: {"output0": np.vstack([t, np.zeros((9 - len(t), 6), np.float32)])[None]},
    "YOLOv7": lambda t: {"output": np.hstack([0 * t[:, :1], t[:, [0, 1, 2, 3, 5, 4]]])},
    "torchvision": lambda t: {"boxes": t[:, :4], "labels": t[:, 5].astype(int), "scores": t[:, 4]},
    "TensorFlow": lambda t: {"b": t[None, :, [1, 0, 3, 2]], "detection_classes": t[None, :, 5], "s": t[None, :, 4]},
    "TFLite": lambda t: {"a": t[None, :, :4], "b": t[None, :, 5], "c": t[None, :, 4]},
    "float16": lambda t: {"y": np.hstack([0 * t[:, :1], 32 * t[:, :4], t[:, [5, 4]]]).astype(np.float16)},
    "MMDeploy": lambda t: {"dets": t[None, :, :5], "labels": t[None, :, 5].astype(int)},
    "NonMaxSuppression's own": by_class,
    "DETR": queries,
}
SOURCE = rows((0, 0.9, 0), (20, 0.8, 1), (40, 0.46, 2), (60, 0.3, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (rows((41, 0.44, 2), (21, 0.9, 1), (1, 0.8, 0)), 1),  # reordered, and across the threshold
        (rows((0, 0.9, 0), (20, 0.8, 2), (40, 0.5, 2)), 4 / 6),  # another class
        (rows((0, 0.9, 0), (24, 0.8, 1), (40, 0.5, 2)), 4 / 6),  # an overlap of 6 in 14
        (rows((0, 0.9, 0), (1, 0.9, 0), (20, 0.8, 1), (40, 0.5, 2)), 6 / 7),  # a duplicate
        (rows((0, 0.1, 0)), 0),
    ],
)
def test_boxes_are_matched_by_class_and_place_in_each_exporters_layout(layout, target, expected):
    agreement = BoxAgreement()
    agreement.update(LAYOUTS[layout](SOURCE), LAYOUTS[layout](target), Batch({}, 1))
    assert agreement.result().value == pytest.approx(expected)


def test_a_classifier_of_six_classes_is_no_detector():
    scores, agreement = {"y": np.random.default_rng(0).normal(size=(8, 6))}, BoxAgreement()
    agreement.update(scores, scores, Batch({}, 8))
    assert agreement.result().value is None and "no list of boxes" in agreement.result().note


def test_a_detector_with_suppression_inside_is_judged_by_its_boxes(tmp_path):
    generator = np.random.default_rng(0)
    text = """g (float[1, 64] x) => (float[K, 4] boxes, float[K] scores) {
        raw = MatMul(x, w)  three = Constant<value_float = 3.0>()  rare = Sub(raw, three)  all = Sigmoid(rare)
        one = Constant<value_ints = [1]>()  by_class = Unsqueeze(all, one)
        kept = NonMaxSuppression(anchors, by_class, most, overlap, least)
        two = Constant<value_int = 2>()  places = Gather<axis = 1>(kept, two)
        zero = Constant<value_int = 0>()  flat = Gather(all, zero)  corners = Gather(anchors, zero)
        boxes = Gather(corners, places)  scores = Gather(flat, places) }"""
    anchors = np.float32([[[at, 0, at + 1, 1] for at in range(48)]])
    limits = {"most": np.int64([48]), "overlap": np.float32([0.5]), "least": np.float32([0.3])}
    for name in ("model", "other"):
        weight = generator.normal(size=(64, 48)).astype("f") / 3
        write_graph(tmp_path / f"{name}.onnx", text, w=weight, anchors=anchors, **limits)
    np.savez(tmp_path / "x.npz", x=generator.normal(size=(16, 64)).astype("f"))
    assert np_command(tmp_path, "projects", "create", "p", "--model", "model.onnx", "--evaluation", "x.npz").status == 0
    assert np_command(tmp_path, "experiments", "create", "e", "--steps", "gq").status == 0
    run = np_command(tmp_path / "projects/p/e", "run", "--format", "json")
    [metric] = run.json["evaluate"][0]["metrics"]
    assert run.status == 0 and metric["name"] == "BOX_AGREEMENT" and metric["value"] > 0.98
    assert "could not be checked" not in run.err
    other = np_command(tmp_path, "evaluate", "other.onnx", "--source", "model.onnx", "--data", "x.npz")
    assert other.status == 3 and "confident boxes have a partner" in " ".join(other.err.split())
