import csv
import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from np_cli.data import tokens
from np_cli.data.descriptions import Columns, DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import spread_windows, token_windows
from np_cli.errors import InputError

WORDS = ["the", "naïve", "模型", "quantizes", "1234", "weights,", "🙂", "quickly.\n", "\n\n", "  and"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=4000))
ROWS = ["the weights", "naïve,\nquickly", "and 1234"]


def trained(folder, kind="bytes", **settings):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":  # as GPT-2's
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    else:  # as Llama 2's: a marker and a start token before the text, which is never split into words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT[:3000]], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", **settings}))
    return TextTokenizer(folder)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    template = "{% for m in messages %}{% generation %}{{ bos_token }}{{ m.content }}{% endgeneration %}{% endfor %}"
    return trained(tmp_path_factory.mktemp("tokenizer"), chat_template=template)


def text_of(path, tokenizer, share="whole", **columns):
    [window] = token_windows(DataSource(path, Columns(**columns)), tokenizer, 10**6, 1, share)
    return tokenizer.decode(window.tolist(), special_tokens=True)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_windows_are_those_of_the_whole_text_tokenized_at_once(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokens, "_PIECE_CHARACTERS", 3001)
    tokenizer = trained(tmp_path, kind)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    windows = token_windows(DataSource(tmp_path / "text.txt"), tokenizer, 50, -1)
    whole, start = tokenizer.encode(TEXT, special_tokens=False), int(kind == "pieces")
    assert windows.shape == (len(whole) // (50 - start), 50)
    assert windows[:, start:].ravel().tolist() == whole[: windows[:, start:].size]
    assert (windows[:, :start] == 0).all()
    assert np.array_equal(token_windows(DataSource(tmp_path / "text.txt"), tokenizer, 50, 7), windows[:7])


@pytest.mark.parametrize("name", ["huge.txt", "huge.jsonl"])
def test_only_the_start_of_a_huge_file_is_read(tmp_path, tokenizer, name):
    (tmp_path / name).write_bytes((json.dumps({"text": TEXT[:1500]}) + "\n").encode() * 200 + b"\xff not text")
    assert token_windows(DataSource(tmp_path / name), tokenizer, 64, 4).shape == (4, 64)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(tmp_path, tokenizer):
    (tmp_path / "text.TXT").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert text_of(tmp_path / "text.TXT", tokenizer) == TEXT


def test_a_tables_rows_are_joined_and_empty_ones_passed_over(tmp_path, tokenizer):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(index, text.replace("\n", "\r\n")) for index, text in enumerate([*ROWS, ""])]
        csv.writer(file, delimiter=";").writerows([("My corpus",), ("id", "Content"), *rows])
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in [None, *ROWS]))
    assert text_of(tmp_path / "rows.csv", tokenizer) == text_of(tmp_path / "rows.jsonl", tokenizer) == "\n\n".join(ROWS)


def test_two_columns_and_conversations_become_text(tmp_path, tokenizer):
    row = {"q": "the", "a": "and", "messages": [{"role": "user", "content": "the weights"}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert text_of(tmp_path / "rows.jsonl", tokenizer) == "<s>the weights"
    assert text_of(tmp_path / "rows.jsonl", tokenizer, text="q", text_pair="a") == "the\nand"


def test_a_split_text_shares_nothing(tmp_path, tokenizer):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    parts = [text_of(tmp_path / "text.txt", tokenizer, share) for share in ("calibration", "evaluation")]
    assert parts == [TEXT[: len(TEXT) // 4], TEXT[len(TEXT) // 4 :]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("empty.txt", b"", "holds no text"),
        ("latin.txt", "naïve".encode("latin-1"), "not UTF-8"),
        ("rows.jsonl", b'{"q": "a", "a": "b"}', "which column holds the text"),
        ("rows.jsonl", b'{"text": {"a": 1}}', "rows.jsonl:1: The row holds neither"),
        ("rows.jsonl", b'{"text": "a"}\n{"txt": "b"}', "rows.jsonl:2: The row has no 'text'"),
        ("image.png", b"", "reads text, and this holds images"),
    ],
)
def test_bad_text_is_refused(tmp_path, tokenizer, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError) as refusal:
        text_of(tmp_path / name, tokenizer)
    assert words in str(refusal.value)


def test_a_chat_template_cannot_reach_python(tmp_path):
    with pytest.raises(InputError, match="unsafe"):
        trained(tmp_path, chat_template="{{ messages.__class__.__name__ }}").chat([])


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "the\n\nweights"}, {"from": "gpt", "value": "and 1234"}]},
        {"instruction": "the", "input": "weights", "output": "and 1234"},
        {"Instruction": "the\n\nweights", "context": "", "response": "and 1234", "category": "open_qa"},
    ],
    ids=["ShareGPT", "Alpaca", "Dolly"],
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_other_forms_of_a_conversation_go_through_the_chat_template(tmp_path, row, name):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (tmp_path / name).write_text(json.dumps([row], indent=1) if name == "rows.json" else json.dumps(row))
    assert (
        text_of(tmp_path / name, trained(tmp_path, chat_template=template)) == "<user>the\n\nweights<assistant>and 1234"
    )


@pytest.mark.parametrize("left", [0, 1, 3, 50, 200])
def test_spread_windows_cover_the_text_and_the_spare_ones_are_others(tokenizer, tmp_path, left):
    (source := DataSource(tmp_path / "text.txt")).path.write_text(TEXT, encoding="utf-8")
    places = {window.tobytes(): place for place, window in enumerate(token_windows(source, tokenizer, 32, -1))}
    count = len(places) - left
    chosen, spare = (
        [places[each.tobytes()] for each in part] for part in spread_windows(source, tokenizer, 32, count, 4)
    )
    assert len(set(chosen)) == count
    assert len(set(spare) - set(chosen)) == len(spare) == min(left, 4)
    assert np.ptp(np.diff([*chosen, len(places)])) <= 1


def test_spread_windows_read_only_the_start_of_a_long_text(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("np_cli.data.windows._SPREAD_TOKENS", 8 * 32)
    (source := DataSource(tmp_path / "text.txt")).path.write_text(TEXT, encoding="utf-8")
    first = token_windows(source, tokenizer, 32, 8)
    chosen, spare = spread_windows(source, tokenizer, 32, 2, 2)
    assert len(spread_windows(source, tokenizer, 32, 1, 4)[1]) == 4
    assert np.array_equal(chosen, first[[0, 4]])
    assert np.array_equal(spare, first[[2, 6]])
