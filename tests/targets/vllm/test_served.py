"""Quantized checkpoints in real vLLM, with transformers as the other reader."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from np_cli.formats.schemes import Scheme
from np_cli.measure.loading import load_checkpoint
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import LlmSettings, RtnParameters
from np_cli.targets.vllm.target import CHECKPOINTS
from tests.tiny_language_models import random_tokens, save_tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

SERVE = """
import sys, numpy as np, torch
from pathlib import Path
from np_cli.targets.vllm.language_model import start_vllm
from np_cli.search.settings import EngineOptions

folder, device = Path(sys.argv[1]), "cuda:0" if torch.cuda.is_available() else "cpu"
with start_vllm(folder, EngineOptions((device,), 64), arguments={"dtype": "bfloat16"}) as model:
    np.save(folder / "logits.npy", model.logits(np.load(folder / "tokens.npy")))
"""
NO_CPU_KERNEL = pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM has no CPU kernel for this scheme")
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # vLLM's attention has no kernel for smaller heads


@pytest.mark.parametrize(
    ("family", "config", "scheme"),
    [
        ("llama", WIDE, "W4-A16"),
        ("qwen2", WIDE, "W8-A8_dynamic"),
        ("phi3", WIDE, "W8-A8"),
        ("qwen3", WIDE | {"head_dim": 64}, "W4-A8_dynamic"),
        pytest.param("llama", WIDE, "W8-A16", marks=NO_CPU_KERNEL),
        ("gpt2", {"n_embd": 256}, "W4-A16"),
    ],
)
def test_vllm_computes_what_np_measured(tmp_path, family, config, scheme):
    source = save_tiny_model(tmp_path / "float", family, dtype=torch.bfloat16, **config)
    settings = LlmSettings(
        RtnParameters(), precision_of(Choices(Scheme(scheme)), signed_scales=False), target=CHECKPOINTS
    )
    folder, tokens = tmp_path / "quantized", random_tokens(2, 48, seed=1)
    quantize_checkpoint(source, folder, settings, [{"input_ids": random_tokens(4, 64)}])
    with torch.no_grad():
        original, measured = (
            load_checkpoint(each, "cpu")(input_ids=tokens).logits.numpy() for each in (source, folder)
        )
    np.save(folder / "tokens.npy", tokens.numpy())
    subprocess.run([sys.executable, "-c", SERVE, folder], check=True)

    served = np.load(folder / "logits.npy")
    distance, damage = (np.linalg.norm(each - measured) for each in (served, original))
    assert np.linalg.norm(served - original) > 0.5 * damage
    # Activations that bfloat16 moves across a rounding boundary make noise as large as the scheme's own.
    assert distance < damage * (0.5 if scheme.endswith("A16") else 1.5)
