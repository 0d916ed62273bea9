"""Exports are loaded by the libraries that their models came from. scripts/setup installs those apart from np."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.experiments import np as np_command
from tests.tiny_models import write_bert

LIBRARIES = Path(sys.prefix, "downstream")
TEXTS = ["the film is good", "anna lives in paris and the fox is quick", "very bad"]
SCRIPT = """
import json, sys
from optimum.intel import OVModelForFeatureExtraction
from optimum.onnxruntime import ORTModelForFeatureExtraction
from sentence_transformers import SentenceTransformer, models

source, texts = sys.argv[1], json.loads(sys.argv[2])
modules = [models.Transformer(source), models.Pooling(16), models.Dense(16, 6), models.Normalize()]
original = SentenceTransformer(modules=modules, device="cpu")
original.save(source + "-sentences", create_model_card=False)
print(flush=True)
export = input()
tokens = original.tokenizer(texts[:1], return_tensors="pt")
found = [original.encode(texts), SentenceTransformer(export, backend="onnx", device="cpu").encode(texts)]
in_openvino = OVModelForFeatureExtraction.from_pretrained(export + "-openvino", file_name="model.xml")
for model in (original[0].auto_model, ORTModelForFeatureExtraction.from_pretrained(export), in_openvino):
    found.append(model(**tokens).last_hidden_state.detach().numpy())
print(json.dumps([each.tolist() for each in found]))
"""


@pytest.mark.skipif(not LIBRARIES.is_dir(), reason="scripts/setup installs sentence-transformers and Optimum")
def test_a_quantized_sentence_model_drops_into_sentence_transformers_and_optimum(tmp_path):
    write_bert(tmp_path / "mini", "Model")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "mini", json.dumps(TEXTS)]
    environment = os.environ | {"PYTHONPATH": str(LIBRARIES), "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    environment["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as other:
        other.stdout.readline()
        assert np_command(tmp_path, "projects", "create", "p", "--model", "mini-sentences").status == 0
        (folder := tmp_path / "projects/p/e").mkdir()
        (folder / "run.yaml").write_text("steps: [graph_quantize: {scheme: W8-A8_dynamic}]")
        for target, output in (("onnxruntime", "out"), ("openvino", "out-openvino")):
            for arguments in (["run", "--set", f"target={target}"], ["export", "--output", tmp_path / output]):
                assert (result := np_command(folder, *arguments)).status == 0, result.err
        printed = other.communicate(f"{tmp_path / 'out'}\n")[0]
    expected, found, expected_tokens, *tokens = map(np.array, json.loads(printed.splitlines()[-1]))
    assert found.shape == (3, 6) and 0 < np.abs(found - expected).max() < 0.1
    assert all(np.linalg.norm(each - expected_tokens) < 0.2 * np.linalg.norm(expected_tokens) for each in tokens)
