import json
import os
import re

import pytest
import torch

from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.models.source import ModelSource
from np_cli.progress import silent
from np_cli.report.model import ProfileReport, read_report
from np_cli.report.tables import EMULATED, metric_table, slowdown
from np_cli.runner.results import metric_reports
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import Mode, Partition
from np_cli.steps import language
from np_cli.steps.jobs import Context, Data, EvaluateJob, GenerateJob, Labels, Mixed, Pair
from np_cli.targets.onnxruntime.decoder.export import export_decoder
from tests.experiments import keys, make_experiment, np
from tests.tiny_language_models import save_tiny_model, tiny_model, tiny_text, tiny_tokenizer

PROJECT = 'version: "1.0"\nmodel: ../../checkpoint\nevaluation: ../../text.txt\ngpu_device: cpu\n'
STEPS = 'version: "1.0"\nsteps:\n  - advanced_quantize: {algorithm: RTN, scheme: W4-A8_dynamic}\n'
TASK = "LM_EVAL: {task: lambada_openai, data: ../../../questions.jsonl}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("language")
    (root / "graph").mkdir()
    export_decoder(save_tiny_model(root / "checkpoint"), root / "graph")
    (root / "text.txt").write_text(tiny_text(400))
    (root / "questions.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in tiny_text(60).splitlines()))
    (root / "projects" / "tiny").mkdir(parents=True)
    (root / "projects" / "tiny" / "project.yaml").write_text(PROJECT)
    return root


@pytest.fixture
def context(tmp_path):
    return Context(tmp_path, silent, False, tmp_path)


@pytest.fixture
def experiment(root, request):
    def write(text):
        folder = root / "projects" / "tiny" / re.sub(r"\W", "", request.node.name)[-40:]
        folder.mkdir(exist_ok=True)
        (folder / "run.yaml").write_text(STEPS + text)
        return folder

    return write


def test_a_graph_measures_as_its_checkpoint_does(root, context):
    questions = LmTask("lambada_openai", str(root / "questions.jsonl"), metric="perplexity")
    tasks = (questions, LmTask(questions.task, questions.data, limit=2))
    pair = Pair(ModelSource(str(root / "checkpoint")), root / "graph", (Metric.LM_EVAL,), True, tasks, 48, 100)
    job = EvaluateJob((pair,), Data(DataSource(root / "text.txt")), Labels.UNUSED, "cpu", batch_size=3)
    outcome = language.evaluate(job, context)
    perplexity, divergence, first, second = found = metric_reports(outcome.summary["entries"][0], "a", "b")
    assert (perplexity.samples, perplexity.sequence_length) == (len(tiny_text(400)) // 48, 48)
    assert "shorter than asked" in outcome.warnings[0]
    assert perplexity.value == pytest.approx(perplexity.source_value, rel=1e-4)
    assert 0 <= divergence.value < 1e-8
    assert first.value == pytest.approx(first.source_value, rel=1e-3)
    assert (first.samples, first.higher_is_better, second.samples, second.higher_is_better) == (5, False, 2, True)
    labels = ["PERPLEXITY", "KLD", "LM_EVAL lambada_openai (perplexity)", "LM_EVAL lambada_openai (acc)"]
    assert [row[2] for row in metric_table(found).rows] == labels


def test_a_mix_is_measured_with_its_rounding(root, context, tmp_path):
    write_mix(Mix({Partition.MLP: Mode.MXFP4}), tmp_path)
    source = ModelSource(str(root / "checkpoint"))
    pair = Pair(source, Mixed(source, tmp_path), (Metric.KLD,), False, (), 16, 2)
    [entry] = language.evaluate(EvaluateJob((pair,), None, Labels.UNUSED, "cpu"), context).summary["entries"]
    assert 1e-4 < entry["metrics"][0]["value"] < 1


def test_without_text_the_default_is_kld_on_random_tokens(root, context):
    job = EvaluateJob((Pair(root / "graph", root / "graph", (), True, (), 8, 2),), None, Labels.UNUSED, "cpu")
    [metric] = metric_reports(language.evaluate(job, context).summary["entries"][0], "a", "b")
    assert (metric.name, metric.value, metric.random_inputs) == ("KLD", 0, True)


def test_windows_longer_than_the_model_reads_are_refused(root, context):
    job = EvaluateJob((Pair(root / "graph", root / "graph", (), True, (), 513),), None, Labels.UNUSED, "cpu")
    with pytest.raises(InputError, match="reads at most 512"):
        language.evaluate(job, context)


@pytest.mark.parametrize("chat", [True, False])
def test_both_forms_answer_as_transformers_does(root, context, chat):
    tokenizer, prompt = tiny_tokenizer(), "a small model"
    message = [{"role": "user", "content": prompt}]
    tokens = (
        tokenizer.apply_chat_template(message, add_generation_prompt=True) if chat else tokenizer(prompt)
    ).input_ids
    expected = tiny_model().generate(torch.tensor([tokens]), max_new_tokens=9, do_sample=False)[0, len(tokens) :]
    job = GenerateJob((ModelSource(str(root / "checkpoint")), root / "graph"), prompt, 9, chat, "cpu")
    for answer in language.generate(job, context).summary["answers"]:
        assert (answer["text"], answer["is_chat"]) == (tokenizer.decode(expected, skip_special_tokens=True), chat)


def test_a_graph_is_timed_and_evaluated_without_torch(root, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise RuntimeError('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))
    flags = ["--data", root / "text.txt", "--format", "json"]
    timed = np(tmp_path, "profile", root / "graph", "--num-executions", 2, "--new-tokens", 5, *flags).json
    assert (timed["input_shapes"], timed["generated_tokens"]) == ({"input_ids": [1, 128]}, 5)
    assert timed["size_bytes"] == sum(file.stat().st_size for file in root.glob("graph/model.onnx*"))
    assert 0 < timed["time_to_first_token_ms"]["mean"] < timed["latency_ms"]["mean"]
    assert timed["decode_tokens_per_second"] > 0
    assert {each["operator"]: each["calls"] for each in timed["operators"]}["GroupQueryAttention"] == 2
    assert slowdown(ProfileReport(**timed), ProfileReport(**timed | {"emulated": True})) == EMULATED
    [metric] = np(tmp_path, "evaluate", root / "graph", "--sequence-length", 32, *flags).json["metrics"]
    assert (metric["name"], metric["samples"], metric["source_value"]) == ("PERPLEXITY", 16, None)


def test_an_answer_is_never_read_as_markup(experiment, monkeypatch):
    answers = [{"model": name, "text": f"[bold]{name}[/x]\x1b[2J", "tokens": 3, "seconds": 1} for name in "AB"]
    monkeypatch.setattr("np_cli.cli.commands.inspection.generate_answers", lambda *arguments, chat: answers)
    shown = np(experiment(""), "generate", "--prompt", "hello").out
    assert re.search(r"\[bold\]A\[/x\]\\x1b\[2J +\[bold\]B\[/x\]", shown)


def test_a_tasks_local_questions_are_in_the_key(root, experiment):
    folder, questions = experiment(f"evaluate:\n  - metrics:\n      - {TASK}\n"), root / "questions.jsonl"
    before = keys(folder)
    questions.write_text(questions.read_text() + "\n")
    after = keys(folder)
    assert {id for id in before if before[id] != after[id]} == {"check_inputs", "evaluate"}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("metrics: [LM_EVAL]", "needs a `task`"),
        ("metrics: [{LM_EVAL: {task: gsm8k, data: absent}}]", "no such file"),
        ("metrics: [{KLD: {limit: 3}}]", "only LM_EVAL"),
        ("metrics: [{PERPLEXITY: {sequence_length: 3}}]", "beside `metrics`"),
        ("metrics: [F1]", "cannot measure a model for text-generation"),
        ("require: {LM_EVAL: 0.3}", "no task is named"),
        ("require: {KLD: {max_drop: 0.1}}", "no value of its own"),
    ],
)
def test_a_bad_entry_is_refused_at_its_line(experiment, entry, words):
    result = np(experiment(f"evaluate:\n  - {entry}\n"), "run", "--dry-run")
    assert (result.status, "run.yaml:5" in result.err, words in result.err) == (2, True, True), result.err


@pytest.mark.parametrize("entry", ["metrics: [PERPLEXITY]", "sequence_length: 8"])
def test_other_models_refuse_what_is_for_language_models(tmp_path, entry):
    folder = make_experiment(tmp_path, f'version: "1.0"\nsteps: [graph_optimize]\nevaluate:\n  - {entry}\n')
    result = np(folder, "run", "--dry-run")
    assert (result.status, "run.yaml:4" in result.err) == (2, True), result.err
    assert "does not generate text" in np(make_experiment(tmp_path / "b"), "generate", "--prompt", "a").err


@pytest.mark.slow
def test_a_quantized_checkpoint_is_measured_judged_and_prompted(experiment):
    required = "require: {PERPLEXITY: {max_drop: 0.5}, KLD: 1e-9, LM_EVAL: {max_drop: 1}}"
    entry = f"  - metrics: [PERPLEXITY, KLD, {{{TASK}}}]\n    {required}\n"
    folder = experiment(f"profile: [INPUT_MODEL, OUTPUT_MODEL]\nevaluate:\n{entry}")
    result = np(folder, "run")
    assert result.status == 3, result.err
    report = read_report(folder)
    assert [verdict.met for verdict in report.evaluate[0].requirements] == [True, False, True]
    assert [(each.runtime, each.emulated) for each in report.profile] == [
        ("transformers", False),
        ("transformers", True),
    ]
    assert [each.size_bytes for each in report.profile] == [
        report.checkpoints[each.model].size_bytes for each in report.profile
    ]
    assert "tokens/s" in result.out
    answers = np(folder, "generate", "--prompt", "a", "--max-tokens", 4, "--format", "json").json["answers"]
    assert [(each["model"], each["tokens"]) for each in answers] == [("INPUT_MODEL", 4), ("OUTPUT_MODEL", 4)]
