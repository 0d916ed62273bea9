import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from np_cli.errors import InputError
from np_cli.formats.schemes import Scheme
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.targets.onnxruntime.decoder.session import DecoderSession, OnnxDecoder
from tests.devices import GRAPH_DEVICES
from tests.targets.onnxruntime.decoder.harness import TOKENS, exported, quantize_decoder
from tests.tiny_language_models import save_tiny_model, tiny_model

PROMPT = TOKENS[0, :11].tolist()


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return exported(save_tiny_model(tmp_path_factory.mktemp("decoder") / "qwen", "qwen3"))[0]


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_greedy_decoding_is_that_of_transformers(graph, device):
    expected = tiny_model("qwen3").generate(
        torch.tensor([PROMPT]), max_new_tokens=20, eos_token_id=None, do_sample=False
    )
    assert list(OnnxDecoder(graph, device).greedy(PROMPT, 20)) == expected[0, len(PROMPT) :].tolist()


def test_only_the_wanted_logits_are_computed(graph):
    session = DecoderSession(graph)
    inputs = session.first_inputs(TOKENS)
    every, last = (session.run(inputs | keep)["logits"] for keep in ({}, {"logits_to_keep": np.array([2])}))
    assert every.shape[1] == TOKENS.shape[1]
    np.testing.assert_allclose(last, every[:, -2:], atol=1e-5)
    np.testing.assert_allclose(session.logits(TOKENS, 2), last, atol=1e-5)


def test_a_text_longer_than_the_model_reads_is_refused(graph):
    with pytest.raises(InputError, match="at most 512 tokens"):
        next(OnnxDecoder(graph).greedy(PROMPT, 600))


def test_running_and_quantizing_a_graph_import_no_torch():
    code = "import sys, np_cli.targets.onnxruntime.decoder.quantizer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_onnxruntime_genai_loads_the_folder_and_gives_the_same_answer(tmp_path, family):
    genai = pytest.importorskip("onnxruntime_genai")
    source, _ = exported(save_tiny_model(tmp_path / family, family))
    quantize_decoder(source, tmp_path / "int4", QuantizeSettings(Scheme.W4_A8_DYNAMIC))
    model, ours = genai.Model(str(tmp_path / "int4")), OnnxDecoder(tmp_path / "int4")
    tokenizer, messages = genai.Tokenizer(model), [{"role": "user", "content": "Hello"}]
    text = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    assert text == ours.tokenizer.chat(messages)

    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(PROMPT) + 12)
    generator = genai.Generator(model, settings)
    generator.append_tokens(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0)[len(PROMPT) :].tolist() == list(ours.greedy(PROMPT, 12))

    padding = json.loads((tmp_path / "int4" / "genai_config.json").read_text())["model"]["pad_token_id"]
    rows = [PROMPT, PROMPT[4:] + [padding] * 4]  # it masks only the padding at a row's end
    settings.set_search_options(batch_size=2, max_length=len(PROMPT) + 5)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array(rows, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    answers = [generator.get_sequence(row)[len(PROMPT) :].tolist() for row in range(2)]
    assert answers == [list(ours.greedy(prompt, 5)) for prompt in (PROMPT, PROMPT[4:])]
