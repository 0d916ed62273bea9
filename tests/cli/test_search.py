"""`np search` and the step, with the torch engine. Only the killed search has processes of its own."""

import json
import shutil
import signal
from importlib import import_module

import pytest

from np_cli.config.steps import mixed_precision_search as search_settings
from np_cli.models.checkpoint.language_model import TransformersModel
from np_cli.progress import silent
from np_cli.runner import tasks
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.settings import TORCH
from np_cli.steps.jobs import Context
from np_cli.targets.vllm.target import VLLM
from np_cli.workspace.store import Record
from tests.devices import DEVICES
from tests.experiments import np
from tests.processes import contents, is_gone, start, task_processes, wait_for
from tests.tiny_language_models import save_tiny_model, tiny_text

SOURCES_OWN = "--hardware mi300 -tp 8 --gpu-memory-utilization 0.8 --export_best_model --file2file_quantization"
TEXT = "--eval_metric kld --eval_data text.txt --sequence_length 32 --limit 16 --gpu-device cpu --algorithm RTN"
SAVED = "cache/np/resume/*/*-from-*.json"
RUN = """\
version: "1.0"
steps:
  - mixed_precision_search: {hardware: mi300, eval_metric: kld, sequence_length: 32, limit: 4, max_drop: 1}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("search") / "tiny")


@pytest.fixture
def folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(search_settings, "_default_engine", lambda: TORCH)
    monkeypatch.setattr(tasks, "run_in_child", run_here)
    (tmp_path / "tiny").symlink_to(model)
    (tmp_path / "text.txt").write_text(tiny_text(600))
    return tmp_path


def run_here(order, staged, resume, lock, progress):
    """A child would spend longer importing torch than searching."""
    module, _, function = order.adapter.partition(".")
    run = getattr(import_module(f"np_cli.steps.{module}"), function)
    found = run(order.job, Context(staged / "artifacts", silent, False, resume))
    return Record(found.summary, [*found.highlights], [*found.warnings], 0, 0, [*found.unmet])


def search(folder, flags, status=0):
    result = np(folder, "search", "--model_dir", "tiny", *flags.split())
    assert result.status == status, result.err
    return result


@pytest.mark.parametrize("device", DEVICES)
def test_the_mix_can_be_exported_later_with_no_further_evaluation(folder, monkeypatch, device):
    flags = f"--hardware mi300 {TEXT} --max_drop 1 --kv-cache-quant --gpu-device {device} --algorithm GPTQ"
    assert "rounded by GPTQ" in search(folder, flags).out
    assert sorted(contents(folder / "tiny-mixed")) == ["mix.json", "mix.weights", "search.json"]
    monkeypatch.delattr(TorchEmulator, "__init__")
    assert "vllm serve tiny-mixed --kv-cache-dtype fp8" in search(folder, f"{flags} --export_best_model").out
    search(folder, "--from-mix tiny-mixed/mix.json --output-dir again")
    exported = contents(folder / "tiny-mixed")
    assert exported == contents(folder / "again") and "tokenizer.json" in exported
    assert json.loads(exported["config.json"])["quantization_config"]["quant_method"] == "quark"


def test_quarks_spellings_and_a_dry_run(folder, monkeypatch):
    monkeypatch.delattr(TorchEmulator, "__init__")
    flags = "--hardware mi355 --eval_metric ppl --eval_data text.txt --ppl_seq_len 32 --num_calib_samples 2 --dry-run"
    quarks = "--search_configs native fp8 mxfp4 --exclude lm_head *mlp* --eval_threshold 1.05 --no-kv-cache-quant"
    few = search(folder, f"{flags} {quarks} --ppl_max_chunks 4 --format json").json
    assert (few["candidates"], few["evaluations"]) == (2, 2)
    many = search(folder, f"{flags} --format json").json
    assert (many["candidates"], many["evaluations"]) == (35, 20) and many["disk_bytes"] > few["disk_bytes"]
    assert "up to 35, of 35 candidates" in search(folder, f"{flags} --walk adjacent").out
    assert not (folder / "tiny-mixed").exists()


def test_the_chat_templates_variables_and_the_filter_reach_the_task(folder, model, monkeypatch):
    (folder / "tiny").unlink()
    template = "{{ messages[-1].content }}{% if enable_thinking is false %} At once.{% endif %}"
    (shutil.copytree(model, folder / "tiny") / "chat_template.jinja").write_text(template)
    (folder / "sums.jsonl").write_text("\n".join(json.dumps({"question": "1?", "answer": "#### 1"}) for _ in range(2)))
    asked = []

    def answer(self, prompts, progress=None):
        asked.extend(self.tokenizer.decode(each.tokens) for each in prompts)
        return [self.tokenizer.encode("It is 1.")] * len(prompts)

    monkeypatch.setattr(TransformersModel, "complete", answer)
    flags = "--hardware mi300 --eval_data sums.jsonl --num_fewshot 0 --max_configs 1 --format json"
    assert "takes no `thinking`" in search(folder, f"{flags} --chat_template_args thinking=false", 2).err
    flags += ' --default-chat-template-kwargs {"enable_thinking":false} --eval_filter flexible-extract'
    assert search(folder, flags, 3).json["baseline"]["value"] == 1
    assert asked and all(prompt.endswith("At once.") for prompt in asked)


def test_file_to_file_warns_of_what_it_removes_and_writes_the_same_bytes(folder):
    flags = f"--hardware mi355 {TEXT} --max_drop 9 --export_best_model --export-format compressed-tensors"
    result = search(folder, f"{flags} --file2file_quantization --format json")
    assert "Warning: Candidates with fp8 are removed: they need calibration" in result.err
    tried = {mode for each in result.json["candidates"] for mode in each["modes"].values()}
    assert tried == {"native", "ptpc_fp8", "mxfp4"}
    search(folder, f"{flags} --modes ptpc_fp8 mxfp4 --output_dir whole")
    assert contents(folder / "whole", "*.safetensors") == contents(folder / "tiny-mixed", "*.safetensors") != {}


def test_if_nothing_passes_each_is_stopped_early_and_nothing_is_written(folder):
    for _ in ("searched", "cached"):
        result = search(folder, f"--hardware h100 {TEXT} --max_drop 0 --export_best_model --format json", status=3)
        assert "No candidate passes" in result.err and not (folder / "tiny-mixed").exists()
    assert (result.json["best"], result.json["exported"]) == (None, False)
    assert all(each["stopped_early"] and each["samples"] < 16 for each in result.json["evaluations"])


def test_a_baseline_of_zero_is_named_and_no_candidate_is_tried(folder):
    rows = (json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) for n in range(4))
    (folder / "sums.jsonl").write_text("\n".join(rows))
    result = search(folder, "--hardware mi300 --eval_data sums.jsonl --num_fewshot 0 --max_tokens 2 --format json", 3)
    assert "too near zero to judge a drop" in result.err and result.json["evaluations"] == []


@pytest.mark.parametrize(("family", "message"), [("gpt2", "is a Conv1D"), ("t5", "a language model that generates")])
def test_a_model_that_cannot_be_served_is_refused_before_any_evaluation(folder, monkeypatch, family, message):
    monkeypatch.delattr(TorchEmulator, "__init__")
    flags = f"--model_dir {save_tiny_model(folder / family, family)} --hardware mi300 {TEXT} --export_best_model"
    assert message in search(folder, flags, status=2).err


def test_less_text_than_was_asked_for_is_named(folder):
    result = search(folder, f"--hardware mi300 {TEXT} --sequence_length 4096 --max_drop 9 --max_configs 1")
    assert "allow 5 windows of 512 tokens, not 16 of 4096" in result.err  # the sixth calibrates


def test_a_killed_search_goes_on_where_it_was(folder, monkeypatch):
    flags = f"--hardware mi355 {TEXT} --engine torch --max_drop 9 --exhaustive --modes fp8,ptpc_fp8,mxfp4 --format json"
    with start(folder, "search", "--model_dir", "tiny", *flags.split()) as process:
        [child] = wait_for(lambda: task_processes(process.pid))
        wait_for(lambda: len([*folder.glob(SAVED)]) >= 3)
        child.send_signal(signal.SIGKILL)
    assert process.returncode == 1 and is_gone(child)
    saved = sum(len(json.loads(file.read_text())["values"]) for file in folder.glob(SAVED))
    read, logits = [], TransformersModel.logits
    monkeypatch.setattr(TransformersModel, "logits", lambda *given: read.append(given[1].shape[1]) or logits(*given))
    evaluations = search(folder, flags).json["evaluations"]
    assert [each["samples"] for each in evaluations] == [16] * 15
    assert saved > 16 and read.count(31) == 16 * 16 - saved  # calibration reads windows of 32


def test_the_sources_own_command_line(folder, monkeypatch):
    assert "Tensor parallelism needs vLLM, which is absent" in search(folder, SOURCES_OWN, status=2).err
    orders = []

    def stop(order, *rest):
        orders.append(order)
        return Record({"evaluations": []}, [], [], 0, 0, ["It was stopped."])

    monkeypatch.setattr(search_settings, "_default_engine", lambda: VLLM.engine)
    monkeypatch.setattr(tasks, "run_in_child", stop)
    assert "cannot be divided among 8 GPUs" in search(folder, SOURCES_OWN, status=2).err
    (folder / "tiny").unlink()
    save_tiny_model(folder / "tiny", hidden_size=256, intermediate_size=256, num_attention_heads=8)
    assert "Candidates with fp8 are removed" in search(folder, SOURCES_OWN, status=3).err
    asked = orders[0].job.settings
    assert (asked.engine.name, asked.metric.task, asked.max_drop) == ("vllm", "gsm8k", 0.02)
    assert (asked.roofline.tensor_parallel_size, asked.gpu_memory_utilization) == (8, 0.8)


def test_np_export_applies_a_steps_mix_as_the_step_would_have(folder):
    (experiment := folder / "projects" / "tiny" / "mixed").mkdir(parents=True)
    project = 'version: "1.0"\nmodel: ../../tiny\ncalibration: ../../text.txt\ngpu_device: cpu\ntarget: vllm\n'
    (experiment.parent / "project.yaml").write_text(project)
    (experiment / "run.yaml").write_text(RUN)
    for name, flags in (("later", ()), ("at-once", ("--set", "mixed_precision_search[0].export_best_model=true"))):
        result = np(experiment, "run", *flags)
        assert result.status == 0, result.err
        assert ("config.json" in contents(experiment / "01_mixed_precision_search" / "artifacts")) == bool(flags)
        result = np(experiment, "export", "--output", folder / name)
        assert result.status == 0, result.err
        (folder / name / "manifest.json").unlink()
    assert contents(folder / "later") == contents(folder / "at-once")
    assert np(experiment, "run", "--set", "mixed_precision_search[0].max_drop=0").status == 3
    assert "found nothing within its budget" in np(experiment, "export", "--output", folder / "none").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TEXT, "--hardware: No GPU is named"),
        ("--hardware mi300 --eval_metric ppl", "--eval-data: ppl needs a text"),
        ("--hardware mi300 --max_drop 2", "For 2%, write 0.02"),
        ("--hardware mi300 --engine vllm", "vLLM is not installed"),
        ("--hardware mi300 --eval_data absent.jsonl", "There is no such file"),
        ("--hardware mi300 --modes fp8 --file2file_quantization", "No candidate is left"),
        ("--hardware mi355 --modes mxfp6_e2m3 --export_format compressed-tensors", "cannot hold mxfp6_e2m3"),
        (f"--hardware mi300 {TEXT} --num_fewshot 2", "is for lm-eval's tasks"),
        (f"--hardware mi300 {TEXT} --output_dir tiny", "the model's own folder"),
        (f"--hardware mi300 {TEXT} --output_dir text.txt", "cannot write a folder here"),
        ("--hardware mi355 --modes mxfp6_e2m3 int4", "No format holds all these modes"),
        ("--hardware mi300 --max_drp 0.1", "Did you mean `--max_drop`"),
        ("--hardware mi300 --max-num-seqs 8", "the `torch` engine takes none of vLLM's"),
        ("--hardware mi300 --batch 9 --max-num-seqs 8", "allows no such batch"),
        ("--hardware mi300 --early_stop", "np stops early unless"),
        ("--hardware mi300 --measure_speed", "Only vLLM is timed"),
        ("--hardware mi300 --vllm_version 0.9", "from 0.30 on"),
        ("--hardware mi300 --eval_threshold 0.98", "such as 1.02"),
        ("--hardware mi300 --algorithm GPTQ --file2file_quantization", "does not calibrate"),
        ("--hardware mi300 --chat_template_kwargs false", "enable_thinking=false"),
        (f"--hardware mi300 {TEXT} --exclude *", "Every layer is excluded"),
        ("--from_mix text.txt", "The mix cannot be read"),
        ("--from_mix tiny-mixed --refine", "nothing is searched"),
    ],
)
def test_bad_input(folder, flags, message):
    assert message in search(folder, flags, status=2).err
    assert not (folder / "tiny-mixed").exists()


def test_an_export_with_a_subfolder_can_be_repeated_and_replaced_from_a_renamed_mix(folder, model):
    (folder / "tiny").unlink()
    templates = shutil.copytree(model, folder / "tiny") / "additional_chat_templates"
    templates.mkdir()
    (templates / "tools.jinja").write_text("{{ messages }}")
    for _ in range(2):
        search(folder, f"--hardware mi300 {TEXT} --max_drop 1 --max_configs 1 --export_best_model")
    export = folder / "tiny-mixed"
    shutil.copy(export / "mix.json", export / "best.json")
    search(folder, "--from_mix tiny-mixed/best.json --export_format compressed-tensors --force")
    assert (export / "additional_chat_templates/tools.jinja").exists()
    assert json.loads((export / "search.json").read_text())["export_format"] == "compressed-tensors"
