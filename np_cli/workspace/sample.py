"""The sample project of `np workspace init`: a small classifier and its data, made on the spot with no download."""

import numpy as np
import onnx
import onnx.parser

from np_cli.config.problems import shown
from np_cli.config.resources import TEMPLATES
from np_cli.errors import InputError
from np_cli.workspace.create import create_experiment, create_project
from np_cli.workspace.layout import WorkspaceDir
from np_cli.writing import staging

_FEATURES, _WIDE, _NARROW, _CLASSES = 128, 1024, 512, 10
_SAMPLES = {"training": 4000, "calibration": 128, "evaluation": 500}


def create_sample(workspace: WorkspaceDir) -> None:
    folder = workspace.root / "projects" / "sample"
    if folder.exists():
        fix = "The workspace is ready as it is. To have the sample again, move this folder away."
        raise InputError("The sample project exists already.", fix, shown(folder))
    random = np.random.default_rng(0)
    centres = random.normal(size=(_CLASSES, _FEATURES))
    data = {role: _clusters(centres, count, random) for role, count in _SAMPLES.items()}
    files = {"model": "model.onnx", "calibration": "calibration.npz", "evaluation": "evaluation.npz"}
    with staging(folder) as staged:
        onnx.save(_classifier(*data.pop("training"), random), staged.new / files["model"])
        for role, (features, labels) in data.items():
            np.savez(staged.new / files[role], features=features, label=labels)
        staged.put_in_place()
        create_project(workspace, folder, {key: str(folder / name) for key, name in files.items()})
    create_experiment(workspace, folder, "int8", "go,gq")


def _clusters(centres: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(_CLASSES, size=count)
    return (centres[labels] + random.normal(scale=2, size=(count, _FEATURES))).astype(np.float32), labels


def _classifier(features: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> onnx.ModelProto:
    """Two layers of random features, and a last layer fitted by ridge regression."""
    first = random.normal(scale=_FEATURES**-0.5, size=(_FEATURES, _WIDE))
    second = random.normal(scale=_WIDE**-0.5, size=(_WIDE, _NARROW))
    scale = np.array(1 / features.std())
    hidden = np.maximum(np.maximum(features * scale @ first, 0) @ second, 0)
    centred, wanted = hidden - hidden.mean(axis=0), 10 * np.eye(_CLASSES)[labels] - 1
    last = np.linalg.solve(centred.T @ centred + 100 * np.eye(_NARROW), centred.T @ wanted)
    weights = {"scale": scale, "first": first, "second": second, "last": last, "bias": -hidden.mean(axis=0) @ last}
    model = onnx.parser.parse_model((TEMPLATES / "sample.onnxtxt").read_text(encoding="utf-8"))
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), name))
    return model
