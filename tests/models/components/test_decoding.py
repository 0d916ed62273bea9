"""np's greedy decoding against transformers' own, on the PyTorch models themselves."""

import json

import pytest
import torch

from np_cli.errors import InputError
from np_cli.measure.components.texts import word_edits
from np_cli.models.components.decoding import read_generation
from np_cli.models.components.torch_model import decoder_tokens
from tests.models.components.harness import save_checkpoint

WHISPER = {
    "lang_to_id": {"<|en|>": 250, "<|de|>": 251, "<|fr|>": 252},
    "task_to_id": {"transcribe": 253, "translate": 254},
    "no_timestamps_token_id": 259,
    "is_multilingual": True,
    "return_timestamps": False,
}
RULES = [
    ("bart", {}),
    ("bart", {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2}),
    ("bart", {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(3, 200))}),
    ("bart", {"repetition_penalty": 3.0, "max_new_tokens": 6}),
    ("bart", {"eos_token_id": list(range(2, 250)), "min_length": 5}),
    ("bart", {"forced_bos_token_id": 7, "begin_suppress_tokens": list(range(3, 255)), "min_new_tokens": 3}),
    ("bart", {"bad_words_ids": [[1, token] for token in range(3, 250)] + [[token] for token in range(100, 200)]}),
    ("whisper", WHISPER | {"forced_decoder_ids": [[1, None], [2, 253]], "begin_suppress_tokens": list(range(250))}),
    ("whisper", WHISPER | {"suppress_tokens": list(range(100))}),
    ("whisper", WHISPER | {"language": "german"}),
    ("whisper", WHISPER | {"task": "translate"}),
    ("whisper", {"no_timestamps_token_id": 259, "forced_decoder_ids": [[1, 259]], "return_timestamps": False}),
]


@pytest.mark.parametrize(("family", "rules"), RULES)
def test_tokens_are_those_of_transformers_greedy_search(tmp_path, family, rules):
    model, generation = save_checkpoint(tmp_path, family, **rules), read_generation(tmp_path)
    for _ in range(2):
        inputs, options = {"input_ids": torch.randint(3, 200, (1, 6))}, {}
        if family == "whisper":
            inputs = {"input_features": torch.randn(1, 8, 100)}
            options = {"force_unique_generate_call": True, "max_new_tokens": 12 - len(generation.prompt)}
        expected = model.generate(**inputs, **options, do_sample=False, num_beams=1)
        assert decoder_tokens(model, inputs, generation).tolist() == expected[:, :-1].tolist()


@pytest.mark.parametrize(
    ("stated", "message"), [({}, "starts from"), (WHISPER | {"bos_token_id": 1, "language": "xx"}, "language 'xx'")]
)
def test_settings_that_give_no_prompt_are_refused(tmp_path, stated, message):
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    with pytest.raises(InputError, match=message):
        read_generation(tmp_path)


@pytest.mark.parametrize(("first", "second", "edits"), [("kitten", "sitting", 3), ("", "ab", 2), ("flaw", "lawn", 2)])
def test_word_edits_are_levenshteins(first, second, edits):
    assert word_edits(first, second) == word_edits(second, first) == edits
