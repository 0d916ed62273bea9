import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from np_cli.data.descriptions import Task
from np_cli.data.side_files import SIDE_FILES, matches
from np_cli.errors import InputError
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.source import ModelKind, ModelSource, guess_task, locate_model, model_kind
from np_cli.models.view import model_view
from tests.tiny_models import write_linear


def test_planning_imports_nothing_heavy():
    light = "data.descriptions data.formats data.card models.source measure.metrics machine.devices"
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
        ("BertForMaskedLM", Task.FILL_MASK),
        ("BertForPreTraining", None),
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


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def listed(path, **description):
    return set(locate_model(ModelSource(str(path), **description)).files)


UNRELATED = ["notes.txt", "api_tokens.json", "db_config.json", "train.py", ".env", "report.json", "optimizer.pt"]
UNRELATED += ["pytorch_model.bin", "model-old.safetensors", "other.onnx", "checkpoint-500/config.json"]


def test_a_models_files_are_those_that_its_own_files_name(tmp_path):
    shard = "model.safetensors-00001-of-00001.safetensors"
    own = {
        "config.json": {"auto_map": {"AutoModel": "net.Net"}, "_name_or_path": "checkpoint-500"},
        "net.py": "from .layers import Block\nfrom . import rotary\nSCALES = os.path.join(folder, 'scales.dat')",
        "layers.py": "",
        "rotary.py": "",
        "scales.dat": "",
        "model.safetensors.index.json": {"weight_map": {"a": shard, "b": "extra/mtp.safetensors"}},
        shard: "",
        "extra/mtp.safetensors": "",
        "tokenizer_config.json": {"vocab_file": "words.list"},
        "words.list": "",
        "modules.json": [{"path": ""}, {"path": "pooling"}],
        "pooling/config.json": {},
        "sentence_bert_config.json": {},
        "additional_chat_templates/tools.jinja": "",
    }
    write_files(tmp_path, own | dict.fromkeys(UNRELATED, "{}"))
    assert listed(tmp_path) == own.keys()
    assert listed(tmp_path, weights=False) >= {"config.json", "modules.json", "net.py", "layers.py"}
    assert shard not in listed(tmp_path, weights=False)
    with model_view(ModelSource(str(tmp_path))) as view:
        assert {file.relative_to(view).as_posix() for file in view.rglob("*") if file.is_file()} == own.keys()


def test_config_json_may_name_the_weights(tmp_path):
    files = {"config.json": {"transformers_weights": "best.safetensors"}, "best.safetensors": ""}
    write_files(tmp_path, files | {"model.safetensors": ""})
    assert listed(tmp_path) == files.keys()


@pytest.mark.parametrize("shard", ["absent.safetensors", "../outside.safetensors"])
def test_a_shard_that_is_not_in_the_folder_is_named(tmp_path, shard):
    index = {"weight_map": {"a": shard}}
    write_files(tmp_path, {"m/config.json": {}, "m/model.safetensors.index.json": index, "outside.safetensors": ""})
    with pytest.raises(InputError, match=f"The index names {shard}"):
        listed(tmp_path / "m")


def test_every_file_that_a_tokenizer_of_transformers_declares_is_listed():
    models = Path(find_spec("transformers").origin).parent / "models"
    sources = (file.read_text(encoding="utf-8") for file in models.glob("*/tokenization_*.py"))
    tables = (table for source in sources for table in re.findall(r"(?m)^VOCAB_FILES_NAMES = (\{[^}]*\})", source))
    declared = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert {"vocab.txt", "source.spm", "bpe.codes"} < declared
    assert [name for name in declared if not matches(name, SIDE_FILES)] == []


def test_an_error_about_a_view_names_the_users_own_file(tmp_path):
    write_files(tmp_path, {"config.json": {}, "model.safetensors": "not weights"})
    with pytest.raises(InputError) as raised, model_view(ModelSource(str(tmp_path))) as view:
        stored_tensors(view)
    assert raised.value.where == str(tmp_path / "model.safetensors")
