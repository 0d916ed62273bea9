"""Against a hub of the test's own, on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy
import pytest

from np_cli.data.descriptions import Task, TextPreprocess
from np_cli.errors import InputError
from np_cli.measure.harness.files import LmTask
from np_cli.models import hub as np_hub
from np_cli.models.source import ModelSource, guess_task, locate_model
from np_cli.runner.freshness import is_same_input
from np_cli.runner.inputs import step_inputs
from np_cli.runner.tasks import Builder, Logged
from np_cli.steps.jobs import PrepareJob
from np_cli.workspace.experiment import load_experiment
from tests.experiments import PROJECT, make_experiment, np
from tests.tiny_models import write_linear

SHARD = "model.safetensors-00001-of-00001.safetensors"
MODEL = {
    "config.json": json.dumps({"architectures": ["LlamaForCausalLM"]}),
    "model.safetensors.index.json": json.dumps({"weight_map": {"w": SHARD}}),
    SHARD: "first",
    "tokenizer.json": "{}",
}
SOURCE = ModelSource("some/model")


class Hub(ThreadingHTTPServer):
    """Every repository has the same commits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.main, self.refused = {}, None, None
        self.status = 403

    def push(self, files):
        self.main = hashlib.sha1(json.dumps(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        if hub.refused is not None and hub.refused in self.path:
            return self.send_error(hub.status)
        if parts[0] != "api":
            body = hub.commits[parts[3]]["/".join(parts[4:])]
        elif "tree" in parts:
            files = hub.commits[parts[-1]].items()
            body = json.dumps(
                [{"type": "file", "path": name, "size": len(text), "oid": tag(text)} for name, text in files]
            )
        else:
            body = json.dumps({"id": "some/model", "sha": hub.main})
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag(body))
        self.send_header("X-Repo-Commit", parts[3])
        self.end_headers()
        return self.wfile.write(body.encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def tag(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        np_hub.start_run()
        server.push(MODEL | {"pytorch_model.bin": "", "onnx/model.onnx": "", "README.md": ""})
        yield server
        server.shutdown()
    huggingface_hub.close_session()
    np_hub.start_run()


def weights_of_a_new_run(source=SOURCE):
    np_hub.start_run()
    return locate_model(source).files[SHARD].read_text()


def test_the_listed_files_are_downloaded_and_no_others(hub):
    located = locate_model(SOURCE)
    assert located.files.keys() == {file.name for file in located.folder.iterdir()} == MODEL.keys()


def test_a_branch_is_followed_from_run_to_run_and_a_commit_stays(hub):
    first = hub.main
    assert weights_of_a_new_run() == "first"
    hub.push(MODEL | {SHARD: "second"})
    assert locate_model(SOURCE).commit == first
    assert weights_of_a_new_run() == "second"
    assert weights_of_a_new_run(ModelSource("some/model", revision=first)) == "first"


def test_a_task_keeps_its_runs_commits_in_another_process(hub, tmp_path):
    graph = write_linear(tmp_path / "model.onnx", numpy.eye(2))
    job = PrepareJob(ModelSource(str(graph), preprocess=TextPreprocess(tokenizer="some/tokenizer")), "cpu")
    builder = Builder(tmp_path, Logged())
    task = builder.task("prepare", "adapter", job)
    [(pinned, _)] = builder.order(task, tmp_path, force=False).inputs
    hub.push(MODEL | {"tokenizer.json": "[]"})
    assert Builder(tmp_path, Logged()).task("prepare", "adapter", job).key != task.key
    assert locate_model(pinned).tokenizer_files["tokenizer.json"].read_text() == "{}"


@pytest.mark.parametrize("trouble", ["offline", "gone"])
def test_the_local_copy_serves_without_the_hub(hub, monkeypatch, trouble):
    weights_of_a_new_run()
    first = hub.main
    assert np_hub.local_copy_notes() == []
    hub.push(MODEL | {SHARD: "second"})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", trouble == "offline")
    if trouble == "gone":
        hub.shutdown()
        hub.server_close()
    assert weights_of_a_new_run() == "first"
    assert guess_task(SOURCE) is Task.TEXT_GENERATION
    [note] = np_hub.local_copy_notes()
    assert f"'some/model' is the local copy, at commit {first[:7]}" in note


@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_hub_that_answers_with_an_error_is_a_failed_download(hub, status):
    weights_of_a_new_run()
    hub.refused, hub.status = "", status
    with pytest.raises(InputError, match=f"Cannot fetch 'some/model'.*{status}"):
        weights_of_a_new_run()


@pytest.mark.parametrize("change", ["nothing", "tokenizer", "base model"])
def test_a_report_knows_when_a_hub_models_other_files_change(hub, tmp_path, change):
    adapter = {"adapter_config.json": '{"base_model_name_or_path": "some/base"}', "adapter_model.safetensors": "a"}
    base = hub.main
    source = ModelSource(
        "some/adapter", revision=hub.push(adapter), preprocess=TextPreprocess(tokenizer=str(tmp_path / "t.json"))
    )
    hub.main = base
    (tmp_path / "t.json").write_text("{}")
    builder = Builder(tmp_path, Logged())
    report = Mock(**{"environment.inputs": {"model": builder.hasher.contents(source)}})
    if change == "tokenizer":
        (tmp_path / "t.json").write_text("[1]")
    elif change == "base model":
        hub.push(MODEL | {SHARD: "second"})
    np_hub.start_run()
    assert is_same_input(report, "model", source, builder.store.digests) == (change == "nothing")


def test_a_copy_that_another_library_made_serves_offline(hub, monkeypatch):
    for name in MODEL:
        huggingface_hub.hf_hub_download("some/model", name, revision=hub.main)
    np_hub.remember(np_hub.HubReference("some/model"), hub.main)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert weights_of_a_new_run() == "first"


def test_a_failed_download_is_reported_and_keeps_the_older_copy(hub, monkeypatch):
    weights_of_a_new_run()
    hub.push(MODEL | {SHARD: "second"})
    hub.refused = SHARD
    with pytest.raises(InputError, match="Cannot fetch 'some/model'"):
        weights_of_a_new_run()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert weights_of_a_new_run() == "first"


@pytest.mark.parametrize(
    "command", ["run", "generate --prompt hello", "profile some/model", "evaluate some/model --lm-eval gsm8k"]
)
def test_each_command_says_that_an_uncached_model_cannot_be_fetched(hub, tmp_path, monkeypatch, command):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder = make_experiment(tmp_path / "work", project=PROJECT.replace("../../model.onnx", "some/model"))
    result = np(folder, *command.split())
    assert (result.status, "Cannot fetch 'some/model'" in result.err) == (2, True)


@pytest.mark.parametrize(("name", "data"), [("gsm8k", "openai/gsm8k"), ("mmlu_stem", "cais/mmlu")])
def test_a_tasks_hub_data_is_keyed_by_its_commit(hub, tmp_path, name, data):
    def contents():
        return Builder(tmp_path, Logged()).hasher.contents(LmTask(name))

    first = contents()
    assert first[f"{data}@main"] == hub.main
    assert contents() == first
    hub.push({})
    assert contents() != first


def test_lm_eval_reads_the_commit_that_is_in_the_key(monkeypatch):
    import datasets

    from np_cli.measure.harness.loading import load_tasks

    def load_dataset(path, revision=None, **options):
        rows = datasets.Dataset.from_dict({"question": [revision], "answer": ["#### 1"]})
        return datasets.DatasetDict(train=rows, test=rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    [task] = load_tasks(LmTask("gsm8k", commits={"openai/gsm8k@main": "abc"}), trust_code=False)
    assert task.dataset["test"]["question"] == ["abc"]


def test_data_at_a_url_is_never_taken_as_unchanged(tmp_path):
    path = tmp_path / "task.yaml"
    path.write_text("task: own\ndataset_path: json\ndataset_kwargs: {data_files: 'https://example.invalid/q.jsonl'}")
    first, second = (Builder(tmp_path, Logged()).hasher.contents(LmTask(str(path))) for _ in range(2))
    assert first != second
    report, digests = Mock(**{"environment.inputs": {"task": first}}), Builder(tmp_path, Logged()).store.digests
    assert is_same_input(report, "task", LmTask(str(path)), digests)  # or its result could never be exported


def test_a_report_knows_when_a_stock_tasks_hub_data_changes(hub, tmp_path):
    folder = make_experiment(tmp_path, "steps: [mixed_precision_search: {hardware: mi300, eval_metric: gsm8k}]\n")
    (folder.parent / "project.yaml").write_text('version: "1.0"\nmodel: some/model\ntarget: vllm\n')
    [(role, task)] = step_inputs(load_experiment(folder)).items()
    builder = Builder(tmp_path, Logged())
    report = Mock(**{"environment.inputs": {role: builder.hasher.contents(task)}, "environment.hash_version": 2})
    assert is_same_input(report, role, task, builder.store.digests)
    hub.push({})
    np_hub.start_run()
    assert not is_same_input(report, role, task, builder.store.digests)


def test_a_repository_in_optimums_layout_gives_its_graph_and_downloads_no_other(hub):
    graphs = dict.fromkeys(("onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_quantized.onnx"), "graph")
    hub.push({"config.json": json.dumps({"architectures": ["BertModel"]}), "tokenizer.json": "{}", **graphs})
    located = locate_model(SOURCE)
    assert located.kind == "onnx" and located.files.keys() == {"config.json", "tokenizer.json", "model"}
    assert sorted(file.name for file in located.path.parent.iterdir()) == ["model.onnx", "model.onnx_data"]
