"""A target and a number format from outside the package, through `np run`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.numpy import load_file

from np_cli.formats.floats import FP8_CHANNEL
from np_cli.formats.mx import MXFP4
from np_cli.formats.precision import Precision
from np_cli.measure.loading import StoredModel
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.settings import PARAMETERS, Algorithm, LlmSettings, RtnParameters
from tests.experiments import make_experiment, np
from tests.tiny_language_models import random_tokens, save_tiny_model, tiny_text, tiny_tokenizer
from tests.toy import target
from tests.toy.format import LEVELS, TOY3

PROJECT = (
    "model: ../../llama\ntarget: toy\ncalibration: ../../seen.txt\nevaluation: ../../unseen.txt\ngpu_device: cpu\n"
)
RUN = """\
steps:
  - advanced_quantize: {algorithm: GPTQ, scheme: toy3}
evaluate:
  - {target_model: OUTPUT_MODEL, metrics: [KLD], sequence_length: 64, num_samples: 8}
"""
DETAIL = "detail:\n  advanced_quantize[0]:\n    parameters: {calibration: {num_samples: 16, sequence_length: 64}}\n"


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "llama", num_hidden_layers=1)
    for seed, name in enumerate(("seen.txt", "unseen.txt")):
        (tmp_path / name).write_text(tiny_text(400, seed))
    return make_experiment(tmp_path, RUN, DETAIL, PROJECT)


def np_with_toy(folder, *arguments):
    """`np` in a process of its own, where the toy package is installed."""
    info = folder.parents[2] / "site" / "toy-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[np_cli.targets]\ntoy = tests.toy.target:TOY\nbroken = tests.toy.target:PRECISION\n"
    )
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (info.parent, here.parents[1])))}
    command = [sys.executable, "-m", "np_cli", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_gptq_rounds_to_the_toy_format_better_than_rtn(folder, tmp_path):
    result = np_with_toy(folder, "run", "--format", "json")
    assert result.returncode == 0, result.stderr
    assert np_with_toy(folder, "export", "--output", tmp_path / "out").returncode == 0
    nearest = LlmSettings(RtnParameters(), target.PRECISION, target=target.CHECKPOINTS)
    quantize_checkpoint(tmp_path / "llama", tmp_path / "rtn", nearest)
    tokens = numpy.array([tiny_tokenizer().encode(tiny_text(400, seed=1))[:64]])
    exact, gptq, rtn = (
        target.open_toy(StoredModel(tmp_path / name)).logits(tokens) for name in ("llama", "out", "rtn")
    )
    assert numpy.linalg.norm(gptq - exact) < 0.8 * numpy.linalg.norm(rtn - exact)
    assert json.loads(result.stdout)["evaluate"][0]["metrics"][0]["value"] > 0  # which the toy's own opener measured

    written, source = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "llama"))
    assert sum(name.endswith("weight_packed") for name in written) == 7
    name = "model.layers.0.self_attn.o_proj.weight"
    bits = numpy.unpackbits(written[f"{name}_packed"], axis=1, bitorder="little").reshape(64, 64, 3)
    assert written[f"{name}_scale"].dtype == numpy.float16
    on_grid = numpy.float32(LEVELS)[bits @ [1, 2, 4]] * written[f"{name}_scale"].repeat(16, axis=1)
    assert numpy.array_equal(
        target.ToyWriter.read_layers(tmp_path / "out")[name.removesuffix(".weight")].read(), on_grid
    )
    assert numpy.corrcoef(on_grid.ravel(), source[name].ravel())[0, 1] > 0.8


def test_a_target_offers_only_its_own_schemes_and_only_where_it_is_installed(folder):
    assert "There is no target `toy`" in np(folder, "validate").err
    (folder / "run.yaml").write_text(RUN.replace("toy3", "W4-A16"))
    refused = np_with_toy(folder, "validate").stderr
    assert "has no scheme W4-A16" in refused and "Choose one of TOY3" in refused
    assert "The target tests.toy.target:PRECISION is left out" in refused


def test_the_file_of_a_target_and_its_writer_imports_no_torch():
    script = "import sys, tests.toy.target; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("format", [TOY3, FP8_CHANNEL, MXFP4], ids=["toy", "fp8", "mxfp4"])
@torch.no_grad()
def test_every_algorithm_takes_any_format(tmp_path, monkeypatch, format):
    """The step's output check has read each layer back, so its levels and scales were all storable."""
    precision = Precision(format, name="OTHER")
    monkeypatch.setattr(target, "PRECISION", precision)
    source, klds = save_tiny_model(tmp_path / "float", num_hidden_layers=1), {}
    samples = [{"input_ids": batch} for batch in random_tokens(16, 32).split(4)]
    for algorithm, kind in PARAMETERS.items():
        parameters = replace(kind(), iterations=20) if algorithm is Algorithm.AUTOROUND else kind()
        settings = LlmSettings(parameters, precision, target=target.CHECKPOINTS)
        klds[algorithm] = quantize_checkpoint(source, tmp_path / algorithm, settings, samples).summary.proof.kld
    nearest = klds.pop(Algorithm.RTN)
    assert klds.pop(Algorithm.SMOOTHQUANT) < 1.2 * nearest
    assert max(klds.values()) < nearest, (klds, nearest)
