"""Whole searches on real vLLM, through `np search`. With `-s`, they show their figures."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from np_cli.data.descriptions import DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import Mode, Partition
from tests.experiments import np
from tests.tiny_language_models import save_tiny_model, tiny_text

DATA = Path(__file__).parents[3] / "shared" / "data"
TEXT = DATA / "wikitext2" / "test.txt"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the shared data is absent")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def search(folder, model, flags, status=0):
    result = np(folder, "search", "--model_dir", model, "--format", "json", *flags.split())
    found = json.loads(result.out or "{}")
    print(flags, found.get("baseline"), *found.get("evaluations", ()), result.err, sep="\n")
    assert result.status == status, result.err
    return found


def served_perplexity(export, format, text, length, count):
    windows = export.with_suffix(".json")
    windows.write_text(json.dumps(token_windows(DataSource(text), TextTokenizer(export), length, count).tolist()))
    script = Path(__file__).with_name("fresh_engine.py")
    done = subprocess.run([sys.executable, "-P", script, export, windows], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    print("In a fresh engine:", found)
    assert found["quantization"] == format
    return found["perplexity"]


def check_walk(found, anchor):
    evaluations = found["evaluations"]
    assert found["engine"] == "vllm" and evaluations[0]["modes"] == {"self_attn": "native", "mlp": anchor}
    passed = [each for each in evaluations if each["passed"]]
    assert found["best"]["modes"] == max(passed, key=lambda each: each["decode_tokens_per_second"])["modes"]
    assert found["best"]["drop"] <= found["max_drop"]


@needs_data
def test_perplexity_with_every_mode(folder):
    flags = f"--hardware mi355 --eval_metric ppl --eval_data {TEXT} --sequence_length 256 --limit 16"
    found = search(folder, SMOL, f"{flags} --calibration_windows 8 --max_drop 0.05 --algorithm RTN")
    check_walk(found, "mxfp4")
    assert found["evaluations"][0]["stopped_early"] and not found["evaluations"][0]["passed"]


@needs_data
def test_an_export_in_a_fresh_engine_has_the_perplexity_that_the_search_measured(folder):
    """File to file leaves ptpc_fp8, the one mode for which vLLM has a CPU kernel."""
    flags = "--hardware mi300 -tp 1 --gpu-memory-utilization 0.8 --export_best_model --file2file_quantization"
    flags += f" --eval_metric ppl --eval_data {TEXT} --sequence_length 256 --limit 16 --max_drop 0.05"
    found = search(folder, SMOL, flags)
    check_walk(found, "ptpc_fp8")
    quark = folder / "SmolLM2-135M-Instruct-mixed"
    search(folder, SMOL, f"--from_mix {quark} --export_format compressed-tensors --output_dir compressed")
    for export, format in ((quark, "quark"), (folder / "compressed", "compressed-tensors")):
        assert served_perplexity(export, format, TEXT, 256, 16) == pytest.approx(found["best"]["value"], rel=0.01)


@needs_data
def test_lambada(folder):
    task = f"--eval_metric lambada_openai --eval_data {DATA / 'lambada' / 'test.jsonl'} --limit 100"
    calibration = f"--calibration {TEXT.with_name('calibration.txt')} --sequence_length 256 --algorithm RTN"
    found = search(folder, SMOL, f"--hardware mi300 {task} {calibration} --max_drop 0.05")
    check_walk(found, "ptpc_fp8")
    assert found["metric"] == "acc" and 0.2 < found["baseline"]["value"] < 0.6


@needs_data
def test_gsm8k_is_too_hard_for_so_small_a_model(folder):
    flags = f"--hardware mi300 --eval_data {DATA / 'gsm8k'} --limit 8 --num_fewshot 2 --max_tokens 96 --algorithm RTN"
    found = search(folder, SMOL, flags, status=3)
    assert "too near zero" in found["unmet"][0] and found["baseline"]["samples"] == 8


def test_two_ranks_search_as_one_does(folder):
    if torch.cuda.device_count() == 1:
        pytest.skip("too few GPUs")
    model = save_tiny_model(folder / "llama", hidden_size=128, dtype=torch.bfloat16)
    (text := folder / "text.txt").write_text(tiny_text(600))
    flags = f"--hardware mi355 --modes fp8 mxfp4 --eval_metric kld --eval_data {text} --sequence_length 64 --limit 8"
    found, expected = (
        {each["label"]: each["value"] for each in search(folder, model, f"{flags} {more}")["evaluations"]}
        for more in ("--exhaustive --max_drop 9 -tp 2", "--exhaustive --max_drop 9 --engine torch")
    )
    assert found == pytest.approx(expected, rel=0.25)


def test_a_mixture_of_experts(folder):
    """The torch engine is the oracle. vLLM has no CPU kernel for FP8 experts, so they stay native in the export."""
    model = save_tiny_model(folder / "moe", "qwen2_moe", hidden_size=128, dtype=torch.bfloat16)
    (text := folder / "text.txt").write_text(tiny_text(600))
    flags = f"--hardware mi355 --modes fp8 mxfp4 --eval_metric kld --eval_data {text} --sequence_length 64 --limit 8"
    found, expected = (
        search(folder, model, f"{flags} --max_drop 9 --max_configs 6 --engine {engine}")["evaluations"]
        for engine in ("vllm", "torch")
    )
    assert [each["value"] for each in found] == pytest.approx([each["value"] for each in expected], rel=0.25)
    flags = f"--hardware mi300 --modes ptpc_fp8 --eval_metric ppl --eval_data {text} --sequence_length 64 --limit 8"
    mix = Mix({Partition.SELF_ATTN: Mode.PTPC_FP8, Partition.MLP: Mode.NATIVE, Partition.SHARED_EXPERT: Mode.PTPC_FP8})
    evaluations = search(folder, model, f"{flags} --exhaustive --max_drop 1")["evaluations"]
    [measured] = (each["value"] for each in evaluations if each["modes"] == mix.modes)
    write_mix(mix, folder)
    search(folder, model, "--from_mix mix.json --output_dir export")
    assert served_perplexity(folder / "export", "quark", text, 64, 8) == pytest.approx(measured, rel=0.01)


def test_the_winner_and_the_baseline_are_timed_in_fresh_engines_with_the_users_flags(folder):
    """INT8 is the one mode for which every CPU has a kernel."""
    model = save_tiny_model(folder / "llama", hidden_size=128, dtype=torch.bfloat16)
    (text := folder / "text.txt").write_text(tiny_text(3000))
    flags = f"--hardware a100 --modes int8 --eval_metric ppl --eval_data {text} --sequence_length 64 --limit 8"
    flags += " --max_drop 1 --isl 64 --osl 16 --batch 4 --export_best_model"
    assert "refuses these flags" in np(folder, "search", "--model_dir", model, *flags.split(), "--no-such-flag").err
    found = search(folder, model, f"{flags} --measure_speed --enforce-eager --block-size 64")
    assert found["serve"] == "vllm serve llama-mixed --enforce-eager --block-size 64" and found["algorithm"] == "GPTQ"
    for speed in (found["measured"][name] for name in ("baseline", "best")):
        assert speed["batch"] == speed["estimate"]["batch"] == 4
        assert 0 < speed["decode_tokens_per_second"] < speed["estimate"]["decode_tokens_per_second"]
    served = served_perplexity(folder / "llama-mixed", "compressed-tensors", text, 64, 8)
    assert served == pytest.approx(found["best"]["value"], rel=0.01)
