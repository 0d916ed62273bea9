"""A key covers every file that its task reads. The kernel says which those are, so native libraries are seen too."""

import ctypes
import json
import os
import random
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers

from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.runner import tasks
from tests.experiments import keys, np
from tests.models.checkpoint.test_merging import fine_tune
from tests.report.conftest import run_here
from tests.tiny_language_models import save_tiny_model, tiny_text
from tests.tiny_models import prepared, write_bert, write_image, write_resnet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inotify is Linux's")
IN_OPEN, IN_ISDIR = 0x20, 0x40000000
EVENT = struct.Struct("iIII")
UNRELATED = ("notes.txt", "secrets.json", "train.py", "optimizer.pt", "other.onnx")
EVALUATE = "steps: []\nevaluate: [{target_model: INPUT_MODEL}]"
RTN = "steps: [{advanced_quantize: {algorithm: RTN}}]\nevaluate: [{sequence_length: 16, num_samples: 2}]"


@contextmanager
def watching(root):
    """Gives a set that, at the end, holds each file under `root` that any process opened."""
    libc, opened = ctypes.CDLL(None, use_errno=True), set()
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        folders = [root, *filter(os.path.isdir, root.rglob("*"))]
        watches = {libc.inotify_add_watch(events.fileno(), bytes(folder), IN_OPEN): folder for folder in folders}
        yield opened
        while block := events.read(1 << 16):
            while block:
                watch, mask, _, length = EVENT.unpack_from(block)
                name, block = block[EVENT.size : EVENT.size + length], block[EVENT.size + length :]
                if not mask & IN_ISDIR:
                    opened.add(watches[watch] / os.fsdecode(name.rstrip(b"\0")))


def write_experiment(root, project, run):
    folder = root / "projects" / "p" / "e"
    folder.mkdir(parents=True)
    (folder.parent / "project.yaml").write_text(f"{project}\ngpu_device: cpu\n".replace("INPUTS", "../../inputs"))
    (folder / "run.yaml").write_text(run)
    return folder


def write_table(inputs):
    (inputs / "data.csv").write_text("text,label\n" + "good film,positive\nbad dog,negative\n" * 2)


def sentence_encoder(inputs):
    model = inputs / "model"
    write_bert(model, head="Model")
    modules = [{"path": "", "type": "models.Transformer"}, {"path": "pooling", "type": "models.Pooling"}]
    (model / "modules.json").write_text(json.dumps(modules))
    (model / "pooling").mkdir()
    (model / "pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    (model / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    write_table(inputs)
    must_see = {"model.safetensors", "tokenizer.json", "sentence_bert_config.json", "modules.json", "data.csv"}
    return "model: INPUTS/model\nevaluation: INPUTS/data.csv", EVALUATE, must_see


def sharded_language_model(inputs):
    model = inputs / "model"
    save_tiny_model(model, shard_size="200KB")
    index = model / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"model.safetensors-'))
    shards = [
        shard.rename(model / shard.name.replace("model-", "model.safetensors-")) for shard in model.glob("model-*")
    ]
    assert len(shards) > 1
    (inputs / "text.txt").write_text(tiny_text(200))
    must_see = {*(shard.name for shard in shards), index.name, "tokenizer.json", "text.txt"}
    return "model: INPUTS/model\ntarget: vllm\nevaluation: INPUTS/text.txt", RTN, must_see


def adapted_language_model(inputs):
    project, run, must_see = sharded_language_model(inputs)
    fine_tune(transformers.AutoModelForCausalLM.from_pretrained(inputs / "model"), inputs / "adapter")
    return project.replace("INPUTS/model", "INPUTS/adapter"), run, must_see | {"adapter_model.safetensors"}


def graph_and_images(inputs):
    write_resnet(inputs / "model", labels=("cat", "dog"))
    exported = prepared(inputs / "model")
    save_graph(load_graph(exported / "model.onnx"), inputs / "model" / "net.onnx", external_data=True)
    for number in range(2):
        write_image(inputs / "images" / f"n0{number}" / "image.png", seed=number)
    (inputs / "images" / "classes.txt").write_text("n00 cat\nn01 dog\n")
    must_see = {"net.onnx", "net.onnx.data", "config.json", "preprocessor_config.json", "classes.txt", "image.png"}
    return "model: INPUTS/model/net.onnx\nevaluation: INPUTS/images", EVALUATE, must_see


@contextmanager
def changed(file, generator):
    """White space at its end leaves a file of any kind good enough to plan with."""
    original = file.read_bytes()
    file.write_bytes(original + bytes(generator.choices(b" \n", k=generator.randint(1, 8))))
    yield
    file.write_bytes(original)


@pytest.mark.parametrize("write", [sentence_encoder, sharded_language_model, adapted_language_model, graph_and_images])
def test_a_change_to_any_file_that_a_task_opens_changes_its_key(tmp_path, monkeypatch, write):
    inputs, generator, opened = tmp_path / "inputs", random.Random(0), {}
    inputs.mkdir()
    project, run, must_see = write(inputs)
    for name in UNRELATED:
        (inputs / "model" / name).write_text("{}")
    folder = write_experiment(tmp_path, project, run)

    def run_watched(order, *arguments):
        with watching(inputs) as opened[order.id]:
            return run_here(order, *arguments)

    monkeypatch.setattr(tasks, "run_in_child", run_watched)
    result = np(folder, "run")
    assert result.status in (0, 3), result.err  # the model is random, so it may be judged ruined
    before, everything = keys(folder), set().union(*opened.values())
    assert must_see <= {file.name for file in everything}
    for file in sorted(everything):
        with changed(file, generator):
            after = keys(folder)
        merged = opened.get("merge_adapter", set())  # every task reads these through the merge's result
        stale = [id for id in before if file in opened[id] | merged and after[id] == before[id]]
        assert not stale, file
    for name in UNRELATED:
        (inputs / "model" / name).write_text("[]")
    assert keys(folder) == before


def test_a_task_cannot_see_a_file_that_is_in_no_key_and_its_errors_name_the_users_folder(tmp_path, monkeypatch):
    model, seen = tmp_path / "inputs" / "model", set()
    write_bert(model)
    own = {file.name for file in model.iterdir()}
    (model / "notes.txt").touch()
    (model / "tokenizer.json").write_text("{}")

    def run_listing(order, *arguments):
        seen.update(file.name for file in Path(order.job.model.path).iterdir())
        return run_here(order, *arguments)

    monkeypatch.setattr(tasks, "run_in_child", run_listing)
    result = np(write_experiment(tmp_path, "model: INPUTS/model", EVALUATE), "run")
    assert seen == own
    assert "inputs/model: Cannot load the tokenizer" in result.err
    assert ".np/" not in result.err


def test_trusting_a_models_code_changes_the_key(tmp_path):
    model = tmp_path / "inputs" / "model"
    write_bert(model)
    folder = write_experiment(tmp_path, "model: INPUTS/model", EVALUATE)
    assert keys(folder) == keys(folder, "--trust-code")
    config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModel": "net.Net"}}
    (model / "config.json").write_text(json.dumps(config))
    (model / "net.py").touch()
    assert keys(folder) != keys(folder, "--trust-code")
