"""Tokenizers of each kind, trained on awkward text, against llama.cpp's reading of the file."""

import json
import random
import re

import gguf
import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splits

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.steps.language import _reads_alike
from np_cli.targets.llamacpp.modelfile import NO_TEMPLATE, modelfile
from np_cli.targets.llamacpp.runtime import GgufTokenizer
from np_cli.targets.llamacpp.vocabulary import Vocabulary
from tests.targets.llamacpp.harness import convert, needs_llama_cpp
from tests.tiny_language_models import save_tiny_model

# As the models' own tokenizer.json files spell them.
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = QWEN.replace(r"\p{N}|", r"\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PHI4_MINI = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n"
    r"\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = re.split(" ", "the Model it's IT'S we'LL camelCase 2048 31415926 3.5e-7 naïve 漢字 ꙮ 🙂 ... {} a/b \t \r\n")
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def awkward(seed, count=60):
    chosen = random.Random(seed)
    return "".join(
        chosen.choice(WORDS) + chosen.choice([" ", " ", "", "   ", "\n", "\n\n ", ", "]) for _ in range(count)
    )


def byte_level(*steps, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    uses_regex = not any(isinstance(step, splits.Split) for step in steps)
    tokenizer.pre_tokenizer = splits.Sequence([*steps, splits.ByteLevel(add_prefix_space=False, use_regex=uses_regex)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = splits.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(map(awkward, range(100, 130)), trainer)
    return tokenizer


def sentencepiece(*steps, strips=False):
    """Its merges are every way of joining two pieces into a third, as transformers derives them."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = splits.Metaspace()
    learner.train_from_iterator(map(awkward, range(100, 130)), trainers.BpeTrainer(vocab_size=200, show_progress=False))
    pieces = [*sorted(learner.get_vocab(), key=learner.token_to_id), "▁▁", "▁▁▁"]
    vocabulary = {each: at for at, each in enumerate([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])}
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [pair for pair in cuts if all(part in vocabulary for part in pair)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(
        [AddedToken(each, rstrip=strips and "im_" in each, normalized=False) for each in SPECIAL]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


KINDS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(splits.Digits(individual_digits=True)),
    "qwen2": lambda: byte_level(splits.Split(Regex(QWEN), "isolated")),
    "llama-bpe": lambda: byte_level(splits.Split(Regex(LLAMA3), "isolated"), ignore_merges=True),
    "dbrx": lambda: byte_level(splits.Split(Regex(LLAMA3), "removed", invert=True)),
    "tekken": lambda: byte_level(splits.Split(Regex(TEKKEN), "isolated"), ignore_merges=True),
    "gpt-4o": lambda: byte_level(splits.Split(Regex(PHI4_MINI), "removed", invert=True)),
    "default, as Llama 2": lambda: sentencepiece(normalizers.Prepend("▁")),
    "default, as Phi-3": lambda: sentencepiece(normalizers.Prepend("▁"), strips=True),
    "default, as Gemma": sentencepiece,
}


def saved(folder, tokenizer, template=CHATML):
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    save_tiny_model(folder, vocab_size=640, num_hidden_layers=1)
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_text_gets_the_same_tokens(tmp_path, kind):
    tokenizer = KINDS[kind]()
    file, result = convert(saved(tmp_path / "float", tokenizer))
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == kind.partition(",")[0]
    assert not result.warnings
    own, theirs = TextTokenizer(tmp_path / "float"), GgufTokenizer(file)
    chat = own.chat([{"role": "user", "content": "<think>it's 12345 \x00 я"}])
    for text in ("", " ", chat, *map(awkward, range(20))):
        assert theirs.encode(text) == tokenizer.encode(text).ids, text
    assert theirs.decode(theirs.encode(awkward(0))).strip() == awkward(0).strip()
    assert theirs.chat([{"role": "user", "content": "<think>it's 12345 \x00 я"}]) == chat
    assert theirs.prefix == own.prefix
    assert {tokenizer.token_to_id("</s>"), tokenizer.token_to_id("<|im_end|>")} <= set(theirs.end_ids)


@pytest.mark.parametrize(
    ("tokenizer", "named"),
    [
        (lambda: byte_level(splits.Split(Regex(r"\p{N}{1,4}"), "isolated")), r"Split .*1,4"),
        (lambda: sentencepiece(normalizers.Lowercase()), "Lowercase"),
    ],
)
def test_another_way_of_splitting_is_refused_by_name(tmp_path, tokenizer, named):
    with pytest.raises(InputError, match=named):
        convert(saved(tmp_path / "float", tokenizer()), "Q4_0")
    assert not (tmp_path / "out").exists()


def test_the_modelfile_quotes_the_templates_text_and_stops_at_the_end_of_a_turn(tmp_path):
    trap = '""" {{ .System }}\nADAPTER x'
    folder = saved(tmp_path, sentencepiece(), "{{ bos_token }}{% raw %}" + trap + "{% endraw %}" + CHATML[15:])
    text, warnings = modelfile(Vocabulary.read(TextTokenizer(folder), 640))
    first, template, *stops = text.splitlines()
    assert (first, stops, warnings) == (
        "FROM ./model.gguf",
        ['PARAMETER stop "</s>"', 'PARAMETER stop "<|im_end|>"'],
        [],
    )
    assert "{{ else }}{{ " + json.dumps(trap + "<|im_start|>user\n") + " }}" in template
    assert template.count('"""') == 2 and "<s>" not in template


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}",
        "{% for m in messages if m.role != 'system' %}{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}[{{ m.content }}]{% endfor %}",
    ],
    ids=["numbered turns", "system message in the last turn"],
)
def test_a_template_that_does_more_is_left_to_ollama(tmp_path, template):
    text, warnings = modelfile(Vocabulary.read(TextTokenizer(saved(tmp_path, byte_level(), template)), 640))
    assert "TEMPLATE" not in text and warnings == [NO_TEMPLATE]


def test_a_date_in_the_template_is_not_that_of_quantizing(tmp_path):
    folder = saved(tmp_path, byte_level(), "Today: {{ strftime_now('%Y') }}" + CHATML)
    assert '{{ "Today: " }}{{ currentDate }}' in modelfile(Vocabulary.read(TextTokenizer(folder), 640))[0]


@needs_llama_cpp
def test_a_space_that_only_llama_cpp_adds_is_warned_of_and_the_models_still_share_windows(tmp_path):
    tokenizer = sentencepiece()
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = splits.Metaspace(prepend_scheme="first", split=False)
    file, result = convert(saved(tmp_path / "float", tokenizer))
    assert "other tokens" in result.warnings[0]
    own, every = TextTokenizer(tmp_path / "float"), np.arange(tokenizer.get_vocab_size())
    assert _reads_alike(own, GgufTokenizer(file), every)
    assert not _reads_alike(own, TextTokenizer(saved(tmp_path / "other", byte_level())), every)
