import json

import pytest

from np_cli.config.steps.roofline import RooflineChoices, resolve_roofline
from tests.experiments import np

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
LIKE_AN_H200 = """\
bf16_tflops: 989
fp8_tflops: 1978
memory_tb_per_second: 4.8
memory_gb: 141
link_gb_per_second: 450
int8_tops: 1978
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "gpu.yaml").write_text(LIKE_AN_H200)
    return tmp_path


def scored(folder, flags):
    result = np(folder, "roofline", "--model_dir", "model", "--format", "json", *flags.split())
    assert result.status == 0, result.err
    return result.json


def test_candidates_come_fastest_first(folder):
    result = scored(folder, "--hardware mi355")
    rates = [candidate["decode_tokens_per_second"] for candidate in result["candidates"]]
    assert len(rates) == 36 and rates == sorted(rates, reverse=True)
    assert result["candidates"][0]["modes"] == {"self_attn": "mxfp4", "mlp": "mxfp4"}
    assert max(each["weight_bytes"] for each in result["candidates"]) == 2 * result["parameters"]
    table = np(folder, "roofline", "--model-dir", "model/config.json", "--hardware", "MI355X", "--top", "3").out
    assert "4 of 36 candidates" in table and "Estimates" in table and "borrows from mi300" in table


def test_every_spelling_of_the_flags(folder):
    first = scored(folder, "--hardware mi355 -tp 2 --kv-cache-quant --modes fp8 mxfp4")
    assert len(first["candidates"]) == 18 and first["tensor_parallel_size"] == 2
    assert scored(folder, "--hardware mi355 --tensor_parallel_size 2 --modes MXFP4,fp8 --kv_cache_quant") == first
    assert (
        scored(folder, "--modes native --modes fp8 mxfp4 --kv-cache-quant --tensor-parallel-size=2 --hardware mi355")
        == first
    )


def test_a_patterns_backslashes_survive_in_a_file():
    assert RooflineChoices(exclude=r"re:model\.1\. 'a b'").exclude == (r"re:model\.1\.", "a b")


def test_a_file_with_a_known_gpus_figures_gives_its_estimates(folder):
    own = scored(folder, "--hardware gpu.yaml -tp 2")
    assert own["candidates"] == scored(folder, "--hardware h200 -tp 2")["candidates"]
    assert "borrows from h200" in own["basis"]


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--hardware mi335", "", "--hardware: `mi335` is neither"),
        ("--hardware mi300 --modes mxfp4", "", "--modes: mi300 has no `mxfp4`"),
        ("--hardware mi300 --modes ptpc", "", "Did you mean `ptpc_fp8`"),
        ("--hardware mi300 --batch 0", "", "--batch"),
        ("--hardware mi300 -tp 3", "", "--tensor-parallel-size: The attention heads"),
        ("--hardware mi300 fp8", "", "`fp8` belongs to no flag"),
        ("--hardware gpu.yaml", LIKE_AN_H200.replace("4.8", "4800"), "gpu.yaml:3: `memory_tb_per_second` cannot be"),
        ("--hardware gpu.yaml", LIKE_AN_H200.replace("memory_gb", "memory"), "Did you mean `memory_gb`"),
        ("--hardware gpu.yaml", LIKE_AN_H200 + "modes: [mxfp4]", "gpu.yaml:7: `mxfp4` needs `fp4_tflops`"),
        ("--hardware gpu.yaml -tp 2", LIKE_AN_H200.partition("link")[0], "Add `link_gb_per_second`"),
    ],
)
def test_bad_input(folder, flags, file, message):
    (folder / "gpu.yaml").write_text(file)
    result = np(folder, "roofline", "--model_dir", "model", *flags.split())
    assert result.status == 2 and message in result.err and not result.out


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "bert", "architectures": ["BertForSequenceClassification"]}', "generates text"),
        ('{"model_type": "llama", "num_hidden_layers": 10000000}', "over the limit"),
        ('{"model_type": "llama", "num_hidden_layers": 0}', "no attention or MLP layers"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "quantization_config": {"bits": 4}}', "quantization_config"),
        ('{"model_type": "llama",', "not valid JSON"),
        ("[]", "not a JSON object"),
    ],
)
def test_a_bad_config(folder, config, message):
    (folder / "model" / "config.json").write_text(config)
    result = np(folder, "roofline", "--model_dir", "model", "--hardware", "h100")
    assert result.status == 2 and message in result.err


def test_the_step_needs_only_config_json_and_takes_keys_from_either_file(folder):
    (experiment := folder / "projects" / "big" / "plan").mkdir(parents=True)
    (experiment.parent / "project.yaml").write_text('version: "1.0"\nmodel: ../../model\ntarget: vllm\n')
    (experiment / "run.yaml").write_text('version: "1.0"\nsteps:\n  - roofline: {hardware: ../../../gpu.yaml}\n')
    assert np(experiment, "experiments", "detail").status == 0
    detail = experiment / "run.detail.yaml"
    detail.write_text(detail.read_text().replace("batch: default", "batch: 4"))
    result = np(folder, "run", experiment, "--format", "json")
    assert result.status == 0, result.err
    assert result.json["steps"][0]["summary"]["candidates"] == scored(folder, "--hardware h200 --batch 4")["candidates"]


def test_a_key_with_two_values_or_no_gpu_is_an_error():
    errors = resolve_roofline(RooflineChoices(isl=1), RooflineChoices(isl=2)).errors
    assert [error.problem for error in errors] == ["`isl` has one value in each file.", "No GPU is named."]


def test_devices_lists_the_hardware_table(folder):
    hardware = {gpu["name"]: gpu for gpu in np(folder, "devices", "ls", "--format", "json").json["hardware"]}
    assert list(hardware) == ["mi300", "mi325", "mi355", "h100", "h200", "b200", "a100", "l40s", "l4"]
    assert hardware["b200"]["modes"] == ["native", "fp8", "ptpc_fp8", "mxfp4", "fp8_block", "int8", "int4", "nvfp4"]
    assert "288 GB at 8 TB/s" in np(folder, "devices", "ls").out
