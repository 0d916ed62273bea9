"""Each error's own advice is followed, word for word where it gives a setting, and must lead to usable samples."""

import json
import re
import shutil
import types

import numpy as np
import pytest
import torch
import yaml

from np_cli.config.suitability import check_metric
from np_cli.data.card import read_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, Task
from np_cli.errors import InputError
from np_cli.measure.metrics import Metric
from np_cli.models.checkpoint.pickles import read_pickled
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.prepare import describe_model
from np_cli.models.pretrained import load_module
from np_cli.workspace.experiment import load_project
from np_cli.workspace.layout import WorkspaceDir
from tests.tiny_models import write_bert, write_graph, write_image, write_linear, write_resnet, write_tokenizer

TEXT_GRAPH = "g (int64[N, T] input_ids) => (float[N, T, 2] y) { y = Gather(table, input_ids) }"
IMAGE_GRAPH = "g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) { y = Relu(x) }"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    write_bert(root / "classifier"), write_bert(root / "masked", "ForMaskedLM"), write_resnet(root / "resnet")
    write_bert(root / "headless", "Model"), write_tokenizer(root / "tokenizer")
    config = json.loads((root / "headless/config.json").read_text())
    (root / "headless/config.json").write_text(json.dumps(config | {"architectures": ["BertForQuestionAnswering"]}))
    write_graph(root / "text/text.onnx", TEXT_GRAPH, table=np.ones((40, 2), "f"))
    write_graph(root / "image/image.onnx", IMAGE_GRAPH)
    write_linear(root / "linear/linear.onnx", np.eye(4), batch=1)
    for name in ("cat/0", "dog/1"):
        write_image(root / f"pets/test/{name}.png")
    tables = {
        "reviews.csv": "text,label\nthe film is good,positive\nvery bad,negative\n",
        "stars.csv": "review,verdict\nthe film is good,positive\nthe film is very bad,positive\n",
        "two.csv": "text,other,label\nthe film is good,anna lives in paris,positive\n",
        "ids.csv": "text,mood\nthe film is good,positive\n",
    }
    for name, text in tables.items():
        (root / name).write_text(text)
    return root


def attempt(files, project, folder):
    """What a run does before its heavy work."""
    shutil.rmtree(folder, ignore_errors=True)
    (home := files / "projects" / "p").mkdir(parents=True, exist_ok=True)
    placed = {key: entry | {"path": str(files / entry["path"])} for key, entry in project.items()}
    (home / "project.yaml").write_text(yaml.safe_dump(placed))
    loaded = load_project(home, WorkspaceDir(files))
    describe_model(source := loaded.model.source, folder)
    if not source.path.endswith(".onnx"):
        load_module(files / source.path, read_card(folder).task)
    if loaded.evaluation:
        open_samples(loaded.evaluation.source, folder, labelled=bool(read_card(folder).labels)).check()


def setting(role):
    """Applies the advice's YAML block, or else its first `key: value`."""

    def follow(project, fix):
        block = fix.partition("\n")[2] or re.search(r"`(\w+: [^`]+)`", fix)[1]
        project[role] |= yaml.safe_load(block.replace("<hub id or folder>", "../../tokenizer"))

    return follow


def removal(role):
    return lambda project, fix: project[role].pop(re.search(r"Remove `(\w+)`", fix)[1])


def path(role):
    return lambda project, fix: project[role].update(path=re.search(r"(?:itself:|such as) (/\S+?)\.?$", fix)[1])


def did_you_mean(project, fix):
    project["evaluation"]["columns"]["text"] = re.search(r"Did you mean `(\w+)`", fix)[1]


CASES = {
    "a head with no weights": ({"path": "headless"}, None, setting("model")),
    "another task than it was saved for": ({"path": "masked", "task": "text-classification"}, None, setting("model")),
    "a task that it has no class for": ({"path": "resnet", "task": "object-detection"}, None, removal("model")),
    "a folder with only a graph": ({"path": "linear"}, None, path("model")),
    "a graph with no tokenizer": ({"path": "text/text.onnx"}, {"path": "reviews.csv"}, setting("model")),
    "a graph with no preprocessing": ({"path": "image/image.onnx"}, {"path": "pets/test"}, setting("model")),
    "columns of unknown names": ({"path": "classifier"}, {"path": "stars.csv"}, setting("evaluation")),
    "two columns of text": ({"path": "classifier"}, {"path": "two.csv"}, setting("evaluation")),
    "an unknown column of labels": ({"path": "classifier"}, {"path": "ids.csv"}, setting("evaluation")),
    "a misspelt column": ({"path": "classifier"}, {"path": "reviews.csv", "columns": {"text": "txet"}}, did_you_mean),
    "classes one folder down": ({"path": "resnet"}, {"path": "pets"}, path("evaluation")),
}


@pytest.mark.parametrize("case", CASES)
def test_the_advice_for_a_model_or_its_data_works(files, tmp_path, case):
    model, data, follow = CASES[case]
    project = json.loads(json.dumps({"model": model} | ({"evaluation": data} if data else {})))
    with pytest.raises(InputError) as raised:
        attempt(files, project, tmp_path / "model")
    [error] = getattr(raised.value, "errors", [raised.value])
    follow(project, error.fix)
    attempt(files, project, tmp_path / "model")


def test_an_architecture_that_transformers_lacks_is_not_blamed_on_the_files_or_the_task(files, tmp_path):
    shutil.copytree(files / "classifier", tmp_path / "new")
    config = json.loads((tmp_path / "new/config.json").read_text()) | {"model_type": "not-yet-invented"}
    (tmp_path / "new/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError) as raised:
        attempt(files, {"model": {"path": tmp_path / "new"}}, tmp_path / "model")
    assert raised.value.fix.startswith("Upgrade transformers")


def test_trust_is_asked_for_only_where_it_helps(tmp_path):
    torch.save({"w": torch.ones(2), "notes": types.SimpleNamespace()}, tmp_path / "more.bin")
    with pytest.raises(InputError, match="--trust-code"):
        read_pickled(tmp_path / "more.bin", trust_code=False)
    assert list(read_pickled(tmp_path / "more.bin", trust_code=True)) == ["w"]
    (tmp_path / "cut.bin").write_bytes((tmp_path / "more.bin").read_bytes()[:99])
    with pytest.raises(InputError) as raised:
        read_pickled(tmp_path / "cut.bin", trust_code=False)
    assert "trust" not in raised.value.fix


def test_the_batch_size_and_the_metrics_that_are_proposed_are_accepted(files, tmp_path):
    attempt(files, {"model": {"path": "linear/linear.onnx"}}, tmp_path / "model")
    np.savez(tmp_path / "x.npz", x=np.ones((3, 4), "f"))
    with pytest.raises(InputError) as raised:
        open_samples(DataSource(tmp_path / "x.npz"), tmp_path / "model", batch_size=4)
    size = int(re.search(r"`batch_size: (\d+)`", raised.value.fix)[1])
    for batch in open_samples(DataSource(tmp_path / "x.npz"), tmp_path / "model", batch_size=size).batches():
        OnnxSession(files / "linear/linear.onnx").run(batch.inputs)
    with pytest.raises(InputError) as raised:
        check_metric(Metric.WER, Task.EMBEDDINGS, "", has_data=True)
    for name in re.findall(r"[A-Z_]{3,}(?:@\d+)?", raised.value.fix):
        check_metric(Metric(name), Task.EMBEDDINGS, "", has_data=True)
