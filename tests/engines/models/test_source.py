import json
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest

from np_cli.data.descriptions import Task
from np_cli.engines.graph.files import load_graph, save_graph
from np_cli.engines.models.source import ModelKind, ModelSource, guess_task, locate_model, model_kind
from np_cli.errors import InputError
from tests.tiny_models import write_linear


def test_planning_imports_nothing_heavy():
    light = "data.descriptions data.formats data.card engines.models.source engines.measure.metrics runtimes.devices"
    imports = "; ".join(f"import np_cli.{module}" for module in light.split())
    heavy = "{'numpy', 'onnx', 'torch', 'transformers', 'huggingface_hub', 'pyarrow', 'PIL'}"
    script = f"import sys; {imports}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("DeiTForImageClassificationWithTeacher", Task.IMAGE_CLASSIFICATION),
        ("BertForSequenceClassification", Task.TEXT_CLASSIFICATION),
        ("BertForTokenClassification", Task.TOKEN_CLASSIFICATION),
        ("BertModel", Task.EMBEDDINGS),
        ("GPT2LMHeadModel", "text-generation"),
        ("BertForMaskedLM", None),
    ],
)
def test_the_task_comes_from_the_architecture(tmp_path, architecture, task):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert guess_task(ModelSource(str(tmp_path))) == task


def test_kinds(tmp_path):
    for name in ("a.ONNX", "a.pth", "a.bin"):
        (tmp_path / name).touch()
    assert model_kind("google/vit-base-patch16-224") is ModelKind.HUGGING_FACE
    assert model_kind(str(tmp_path / "a.ONNX")) is ModelKind.ONNX
    refusals = {tmp_path / "a.pth": r"torch\.export\.save", tmp_path / "a.bin": "kind", "no/such.onnx": "no such"}
    for path, message in (refusals | {tmp_path: "config.json"}).items():
        with pytest.raises(InputError, match=message):
            model_kind(str(path))


@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt", "long" * 40 + ".onnx"])
def test_a_models_files_include_its_external_data(tmp_path, name):
    model = load_graph(write_linear(tmp_path / "first.onnx", np.eye(32)))
    save_graph(model, tmp_path / name, external_data=True)
    files = locate_model(ModelSource(str(tmp_path / name))).files
    assert set(files.values()) == {tmp_path / name, tmp_path / f"{name}.data"}


def test_an_uncached_model_offline_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="Cannot fetch 'some/model'"):
        locate_model(ModelSource("some/model"))
    assert guess_task(ModelSource("some/model")) is None
