"""Tiny models of each family that llama.cpp runs, and their GGUF files."""

from dataclasses import replace
from importlib.util import find_spec

import gguf
import pytest

from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.settings import LlmSettings, RtnParameters
from np_cli.targets.llamacpp.target import CHECKPOINTS, MIXES, TYPES
from tests.tiny_language_models import random_tokens

needs_llama_cpp = pytest.mark.skipif(not find_spec("llama_cpp"), reason="scripts/setup-llamacpp installs llama.cpp")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}  # so that the K types fit
SAMPLES = [{"input_ids": batch} for batch in random_tokens(16, 32).split(4)]


def settings(scheme, parameters=None, **more):
    precision = scheme and (TYPES | MIXES)[scheme]
    return replace(LlmSettings(parameters or RtnParameters(), precision, target=CHECKPOINTS), **more)


def convert(source, scheme=None, parameters=None, name="out"):
    """The file, and the step's result. With no scheme, the file is in float."""
    result = quantize_checkpoint(source, source.parent / name, settings(scheme, parameters), SAMPLES)
    return source.parent / name / "model.gguf", result


def types_in(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
