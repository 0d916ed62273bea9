"""A tiny workspace, and `np` called in this process."""

import contextlib
import io
import json
import shutil
from dataclasses import dataclass

import numpy
import onnx
import onnx.parser

from np_cli.cli.main import main

GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
tiny (float[batch, 64] x) => (float[batch, 4] logits) {
    [hidden] a = MatMul(x, first)
    [relu] b = Relu(a)
    [dropout] c = Dropout(b)
    [classifier] logits = MatMul(c, second)
}
"""
RUN = """\
version: "1.0"
steps:
  - graph_optimize:
  - graph_quantize:
      scheme: W8-A8
profile: [INPUT_MODEL, OUTPUT_MODEL]
evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, TOP1_ACCURACY]
"""
PROJECT = """\
version: "1.0"
model: ../../model.onnx
calibration: ../../calibration.npz
evaluation: ../../evaluation.npz
gpu_device: cpu
"""


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def np(folder, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Result(stop.code, out.getvalue(), err.getvalue())


def write_inputs(root):
    """A model and two data sets, whose labels are the float model's own answers."""
    random = numpy.random.default_rng(0)
    first, second = (random.normal(size=shape).astype("float32") for shape in ((64, 64), (64, 4)))
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, second), ("first", "second")))
    root.mkdir(parents=True, exist_ok=True)
    onnx.save(model, root / "model.onnx")
    for name, count in (("calibration", 24), ("evaluation", 40)):
        x = random.normal(size=(count, 64)).astype("float32")
        numpy.savez(root / f"{name}.npz", x=x, label=(numpy.maximum(x @ first, 0) @ second).argmax(axis=1))


def make_experiment(root, run=RUN, detail=None, project=PROJECT):
    write_inputs(root)
    folder = root / "projects" / "tiny" / "int8"
    folder.mkdir(parents=True)
    (folder.parent / "project.yaml").write_text(project)
    (folder / "run.yaml").write_text(run)
    if detail is not None:
        (folder / "run.detail.yaml").write_text(detail)
    return folder


def copy_experiment(folder, root):
    """The experiment in a copy of its whole workspace."""
    shutil.copytree(folder.parents[2], root, symlinks=True)
    return root / folder.relative_to(folder.parents[2])


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def planned(folder, *arguments):
    """The tasks of a dry run, by id."""
    result = np(folder, "run", "--dry-run", "--format", "json", *arguments)
    assert result.status == 0, result.err
    return {task["id"]: task for task in result.json["tasks"]}


def keys(folder, *arguments):
    return {id: task["key"] for id, task in planned(folder, *arguments).items()}
