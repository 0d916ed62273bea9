"""An edit to a file beside one of np's exports counts for more than the card."""

import json
import shutil

import pytest

from np_cli.data.card import read_card
from np_cli.data.descriptions import TextPreprocess
from np_cli.data.side_files import CARD_FILE
from np_cli.models import describe
from np_cli.models.prepare import describe_model
from np_cli.models.source import ModelSource
from tests.tiny_models import VOCABULARY, write_bert, write_graph, write_resnet

TEXT = "g (int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids) => (int64[N,T] y)"


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(describe, "_call", lambda located, save, *arguments: save(*arguments))


@pytest.fixture
def export(tmp_path):
    """Of a model whose user chose a length of 10, where its files state 24."""
    write_bert(tmp_path / "bert")
    describe_model(ModelSource(str(tmp_path / "bert"), preprocess=TextPreprocess(max_length=10)), tmp_path / "export")
    return write_graph(tmp_path / "export" / "model.onnx", TEXT + " { y = Identity(input_ids) }").parent


def card_after(folder, name, **changes):
    path, again = folder / name, folder.with_name("again")
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    shutil.rmtree(again, ignore_errors=True)
    describe_model(ModelSource(str(folder / "model.onnx")), again)
    return read_card(again)


def test_labels(export):
    card = card_after(export, "config.json", id2label={"0": "no", "1": "yes"})
    assert (card.labels, card.text) == (("no", "yes"), read_card(export).text)


@pytest.mark.parametrize(
    ("ids", "scores", "expected"),
    [("12", 2, ("no", "yes")), ("05", 2, ("no", "yes")), ("12", 3, ("LABEL_0", "no", "yes"))],
)
def test_ids_that_count_from_one_or_have_gaps_name_a_graphs_scores(tmp_path, ids, scores, expected):
    text = f"g (float[N,{scores}] x) => (float[N,{scores}] logits) {{ logits = Abs(x) }}"
    folder = write_graph(tmp_path / "graph" / "model.onnx", text).parent
    assert card_after(folder, "config.json", id2label=dict(zip(ids, ("no", "yes"), strict=True))).labels == expected


def test_ids_that_count_from_one_name_a_hugging_face_models_scores(tmp_path):
    write_bert(tmp_path / "bert")
    config = tmp_path / "bert" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"id2label": {"1": "no", "2": "yes"}}))
    describe_model(ModelSource(str(tmp_path / "bert")), tmp_path / "described")
    assert read_card(tmp_path / "described").labels == ("no", "yes")


def test_tokenizer_settings(export):
    text = card_after(export, "tokenizer_config.json", padding_side="left", pad_token="[MASK]").text
    assert (text.pad_left, text.pad_id, text.max_length) == (True, VOCABULARY.index("[MASK]"), 10)
    assert card_after(export, "tokenizer_config.json", model_max_length=16).text.max_length == 16
    text = card_after(export, "sentence_bert_config.json", max_seq_length=12, do_lower_case=True).text
    assert (text.max_length, text.lower_case) == (12, True)


def test_a_card_that_does_not_state_where_its_length_came_from_keeps_it_as_a_limit(export):
    card = json.loads((export / CARD_FILE).read_text())
    del card["text"]["stated_length"]
    assert card_after(export, CARD_FILE, **card).text.max_length == 10
    assert card_after(export, "tokenizer_config.json", model_max_length=6).text.max_length == 6


def test_image_processor_settings(tmp_path):
    write_resnet(tmp_path / "resnet")
    export = tmp_path / "export"
    describe_model(ModelSource(str(tmp_path / "resnet")), export)
    write_graph(
        export / "model.onnx", "g (float[N,3,32,32] pixel_values) => (float[N,3,32,32] y) { y = Abs(pixel_values) }"
    )
    assert card_after(export, "preprocessor_config.json").image == read_card(export).image
    assert card_after(export, "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3]).image.mean == (0.1, 0.2, 0.3)
