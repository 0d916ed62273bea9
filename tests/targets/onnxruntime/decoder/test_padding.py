"""Padded batches, given straight to ONNX Runtime. The oracle is transformers on each row without its padding."""

import numpy as np
import pytest

from np_cli.formats.schemes import Scheme
from np_cli.models.onnx.session import ort
from np_cli.optimize.handlers.catalog import HANDLER_NAMES
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.targets.onnxruntime.decoder import export
from np_cli.targets.onnxruntime.decoder.folder import adopt
from np_cli.targets.onnxruntime.decoder.optimize import optimize_decoder
from np_cli.targets.onnxruntime.decoder.session import DecoderSession
from tests.targets.onnxruntime.decoder.harness import (
    exported,
    module_ids,
    quantize_decoder,
    relative_error,
    transformers_logits,
)
from tests.tiny_language_models import random_tokens, save_tiny_model

PROMPT = 9
ROWS = {
    "left": "000011111" "111",
    "none": "111111111" "111",
    "right": "111000000" "111",
    "holes, and a step that it sits out": "010110011" "101",
    "no prompt": "000000000" "111",
}  # fmt: skip
MASK = np.array([[int(each) for each in row] for row in ROWS.values()])
TOKENS = random_tokens(*MASK.shape).numpy()
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + at for at in range(8)]}


def logits(graph, tokens, mask, cuts):
    """Fed in pieces, each with the cache that the one before gave."""
    session = ort.InferenceSession(graph / "model.onnx", providers=["CPUExecutionProvider"])
    pasts = {each.name: each.shape for each in session.get_inputs() if each.name.startswith("past")}
    cache = {name: np.zeros((len(tokens), shape[1], 0, shape[3]), "f") for name, shape in pasts.items()}
    found = []
    for start, end in zip([0, *cuts], [*cuts, tokens.shape[1]], strict=True):
        piece, *presents = session.run(
            None, {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]} | cache
        )
        found.append(piece)
        cache = dict(zip(pasts, presents, strict=True))
    return np.concatenate(found, axis=1)


def assert_right(checkpoint, graph, tokens=TOKENS, mask=MASK, cuts=range(PROMPT, PROMPT + 3), tolerance=1e-4):
    found = logits(graph, tokens, mask, cuts)
    assert np.isfinite(found).all()
    for row, real, given in zip(tokens, mask.astype(bool), found, strict=True):
        assert relative_error(given[real], transformers_logits(checkpoint, row[None, real])[0]) < tolerance


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    checkpoint = save_tiny_model(tmp_path_factory.mktemp("padding") / "llama")
    return checkpoint, exported(checkpoint)[0]


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    optimize_decoder(llama[1], root / "optimized", HANDLER_NAMES)
    quantize_decoder(root / "optimized", root / "quantized", QuantizeSettings(Scheme.W8_A16))
    return root / "quantized"


def test_each_row_is_right_in_prefill_and_in_decoding(llama, finished):
    assert_right(*llama)
    assert_right(llama[0], finished, tolerance=0.05)


@pytest.mark.parametrize(("family", "config"), [("gpt2", {}), ("phi3", {"sliding_window": 4})])
def test_learned_positions_and_windows_count_only_real_tokens(tmp_path, family, config):
    checkpoint = save_tiny_model(tmp_path / family, family, **config)
    assert_right(checkpoint, exported(checkpoint)[0])


def test_padding_does_not_make_a_short_text_long(tmp_path):
    checkpoint = save_tiny_model(
        tmp_path / "phi", "phi3", original_max_position_embeddings=10, rope_parameters=LONG_ROPE
    )
    assert_right(checkpoint, exported(checkpoint)[0], TOKENS[:1], MASK[:1])


def test_a_graph_that_keeps_all_its_logits_is_right_too(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM.get_output_embeddings", lambda model: None)
    export.export_decoder(llama[0], tmp_path)
    assert not DecoderSession(tmp_path)._can_keep
    assert_right(llama[0], tmp_path)


def test_a_padded_piece_may_follow_the_cache(llama):
    assert_right(*llama, TOKENS[3:4], MASK[3:4], cuts=[2, 8])


def test_the_last_logits_are_those_of_each_rows_last_real_token(llama):
    session, mask = DecoderSession(llama[1]), MASK[:4, :PROMPT]
    inputs = session.first_inputs(TOKENS[:4, :PROMPT]) | {"attention_mask": mask, "logits_to_keep": np.array([1])}
    for row, real, found in zip(TOKENS[:4, :PROMPT], mask.astype(bool), session.run(inputs)["logits"], strict=True):
        assert relative_error(found[0], transformers_logits(llama[0], row[None, real])[0, -1]) < 1e-4


@pytest.mark.parametrize(
    ("mask", "message"), [([1, 1, 2, 2], "zeros and ones"), ([-1, 1, 1, 1], "zeros and ones"), ([1, 1, 1, 0], "newest")]
)
def test_the_runtime_refuses_a_mask_that_would_be_misread(finished, mask, message):
    with pytest.raises(Exception, match=message):
        logits(finished, TOKENS[:1, :4], np.array([mask]), [3])


def test_a_graph_that_takes_padding_last_is_mended_when_it_is_taken_in(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "accept_any_padding", lambda model: None)
    export.export_decoder(llama[0], tmp_path)
    for source, name in ((tmp_path, "once"), (tmp_path / "once", "twice")):
        adopt(source / "model.onnx", tmp_path / name)
    assert_right(llama[0], tmp_path / "once")
    assert (tmp_path / "twice/model.onnx").read_bytes() == (tmp_path / "once/model.onnx").read_bytes()
    assert module_ids(llama[1]) == module_ids(tmp_path)
