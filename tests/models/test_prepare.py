import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

from np_cli.data.card import MODEL_FILE, read_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, Task, TextPreprocess
from np_cli.data.side_files import CARD_FILE
from np_cli.errors import InputError, StepError
from np_cli.models.onnx.modules import SCOPES_KEY
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.prepare import describe_model
from np_cli.models.pretrained import load_module
from np_cli.models.program import to_onnx as export
from np_cli.models.source import ModelSource
from np_cli.optimize import program as optimize_program
from tests.tiny_models import prepare_folder, prepared, write_bert, write_graph, write_image, write_linear, write_resnet

TEXTS = ["The film is good .", "bad", "not very good , and not very bad !", "a quick brown fox " * 20, "Anna lives"]


def outputs(folder, data, batch_size):
    session = OnnxSession(folder / MODEL_FILE)
    batches = open_samples(DataSource(data), folder, batch_size=batch_size).batches()
    return [next(iter(session.run(batch.inputs).values()))[: batch.size] for batch in batches]


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return tmp_path / "texts.txt"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    source = tmp_path_factory.mktemp("models") / "bert"
    return write_bert(source), source, prepared(source)


def tokenized(source, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer(text, truncation=True, max_length=24, return_tensors="pt")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_text_classifier_equals_pytorch_at_any_batch_size(bert, texts, batch_size):
    model, source, folder = bert
    expected = np.concatenate([model(**tokenized(source, text)).logits.detach() for text in TEXTS])
    found = outputs(folder, texts, batch_size)
    assert len(found[0]) == batch_size
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)


def test_export_keeps_module_names_and_no_machine_paths(bert):
    _, source, folder = bert
    graph = onnx.load(folder / MODEL_FILE).graph
    scopes = [entry.value for node in graph.node for entry in node.metadata_props if entry.key == SCOPES_KEY]
    assert any("'classifier'" in scope for scope in scopes)
    assert any("'bert.encoder.layer.0.attention.self.query'" in scope for scope in scopes)
    assert {port.shape for port in read_card(folder).inputs} == {("batch", "sequence")}
    for file in folder.iterdir():
        assert b"site-packages" not in file.read_bytes()
        assert str(source).encode() not in file.read_bytes()


def test_an_exported_folder_is_a_model_again(bert, texts):
    folder = bert[2]
    again = folder.parent / "again"
    prepare_folder(ModelSource(str(folder / MODEL_FILE)), again)
    assert read_card(again) == read_card(folder)
    np.testing.assert_array_equal(outputs(again, texts, 5), outputs(folder, texts, 5))


def test_pinning_one_input_pins_them_all(bert, texts, tmp_path):
    prepare_folder(ModelSource(str(bert[1]), shapes={"input_ids": (2, 24)}), tmp_path / "pinned")
    assert {port.shape for port in read_card(tmp_path / "pinned").inputs} == {(2, 24)}
    found, expected = outputs(tmp_path / "pinned", texts, None), outputs(bert[2], texts, 1)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-4)


def test_token_classifier_equals_pytorch(tmp_path, texts):
    model = write_bert(tmp_path / "ner", "ForTokenClassification", ("O", "B-PER", "I-PER"))
    folder = prepared(tmp_path / "ner")
    assert read_card(folder).text.token_outputs == ("logits",)
    for text, found in zip(TEXTS, outputs(folder, texts, 1), strict=True):
        np.testing.assert_allclose(found, model(**tokenized(tmp_path / "ner", text)).logits.detach(), atol=1e-4)


def write_sentence_model(folder, pooling, last="Normalize"):
    model = write_bert(folder, "Model")
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), (f"2_{last}", last)]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return model


def test_sentence_embeddings_are_pooled_and_normalized(tmp_path, texts):
    model = write_sentence_model(tmp_path / "mini", {"pooling_mode_mean_tokens": True})
    means = np.concatenate([model(**tokenized(tmp_path / "mini", text))[0].mean(1).detach() for text in TEXTS])
    folder = prepared(tmp_path / "mini")
    with pytest.raises(InputError, match="no classes"):
        open_samples(DataSource(texts), folder, labelled=True)
    [found] = outputs(folder, texts, 5)
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    ("pooling", "by_hand"),
    [
        ({"pooling_mode_cls_token": True}, lambda tokens: tokens[0]),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
        ({"pooling_mode": "weightedmean"}, lambda tokens: np.average(tokens, 0, weights=[1, 2, 3])),
        ({"pooling_mode": ["cls", "mean_sqrt_len_tokens"]}, lambda tokens: np.r_[tokens[0], tokens.sum(0) / 3**0.5]),
    ],
)
def test_each_pooling_ignores_padding(tmp_path, pooling, by_hand):
    model = write_sentence_model(tmp_path, pooling)
    expected = by_hand(model(torch.tensor([[2, 9, 3]]))[0][0].detach().numpy())
    (found,) = load_module(tmp_path, Task.EMBEDDINGS)[0](torch.tensor([[2, 9, 3, 0]]), torch.tensor([[1, 1, 1, 0]]))
    np.testing.assert_allclose(found[0].detach(), expected / np.linalg.norm(expected), atol=1e-5)


def test_an_unknown_sentence_module_is_refused(tmp_path):
    write_sentence_model(tmp_path / "mini", {"pooling_mode": "mean"}, last="LSTM")
    with pytest.raises(InputError, match="LSTM"):
        prepared(tmp_path / "mini")


def test_image_classifier_equals_pytorch(tmp_path):
    model = write_resnet(tmp_path / "resnet")
    files = [write_image(tmp_path / f"images/{seed}.png", (50 + seed, 70), seed=seed) for seed in range(3)]
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "resnet", backend="pil")
    pixels = processor([transformers.image_utils.load_image(str(file)) for file in files], return_tensors="pt")
    [found] = outputs(prepared(tmp_path / "resnet"), tmp_path / "images", 3)
    np.testing.assert_allclose(found, model(**pixels).logits.detach(), atol=1e-4)


def test_a_wrong_export_is_caught(tmp_path, monkeypatch):
    def damaged(*arguments):
        model = export.convert(*arguments)
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"
        return model

    write_resnet(tmp_path / "resnet")
    monkeypatch.setattr(optimize_program, "convert", damaged)
    with pytest.raises(StepError, match="does not match the PyTorch model"):
        prepared(tmp_path / "resnet")


def test_a_captured_program_survives_a_pt2_file(tmp_path):
    module, axes = torch.nn.Sequential(torch.nn.Linear(4, 3)), {"input": {0: "batch"}}
    torch.export.save(export.capture(module, {"input": torch.ones(2, 4)}, axes), tmp_path / "model.pt2")
    model = export.convert(torch.export.load(tmp_path / "model.pt2"), ["y"], axes)
    assert [str(axis) for axis in model.graph.outputs[0].shape] == ["batch", "3"]


def test_an_untrained_head_is_refused(tmp_path):
    write_bert(tmp_path / "base", "Model")
    with pytest.raises(InputError, match="no trained weights for classifier"):
        prepared(tmp_path / "base", task=Task.TEXT_CLASSIFICATION)


def test_a_missing_tokenizer_is_refused(tmp_path):
    write_bert(tmp_path / "bert")
    for file in (tmp_path / "bert").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        prepared(tmp_path / "bert")


def test_truncated_weights_are_refused(tmp_path):
    write_bert(tmp_path / "bert")
    weights = tmp_path / "bert/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="Cannot load the model"):
        prepared(tmp_path / "bert")


def test_a_models_own_code_does_not_run_without_trust(tmp_path):
    source, marker = tmp_path / "custom", tmp_path / "ran"
    write_bert(source)
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    (source / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    with pytest.raises(InputError, match="--trust-code"):
        prepared(source)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"shapes": {"input_id": (1, 8)}}, "Did you mean `input_ids`"),
        ({"shapes": {"input_ids": (1, 8, 3)}}, "number of axes"),
        ({"shapes": {"input_ids": (1, 99)}}, "positions for 24 tokens"),
        ({"preprocess": TextPreprocess(max_length=99)}, "positions for 24 tokens"),
        ({"revision": "main"}, "only to a model on the hub"),
    ],
)
def test_descriptions_that_do_not_fit_are_refused_before_the_export(bert, tmp_path, description, message):
    with pytest.raises(InputError, match=message):
        describe_model(ModelSource(str(bert[1]), **description), tmp_path)


def test_shapes_pin_an_onnx_file_and_leave_the_original(tmp_path):
    path = write_linear(tmp_path / "linear.onnx", np.eye(4))
    before = path.read_bytes()
    session = OnnxSession(prepared(path, shapes={"x": (2, 4)}) / MODEL_FILE)
    assert session.inputs[0].shape == session.outputs[0].shape == (2, 4)
    assert path.read_bytes() == before
    with pytest.raises(InputError, match="only dynamic axes"):
        prepared(path, shapes={"x": (2, 5)})


def test_a_model_that_the_runtime_refuses_is_named(tmp_path):
    path = write_graph(tmp_path / "odd.onnx", "g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
    with pytest.raises(InputError, match=r"odd\.onnx.*NoSuchOperator"):
        prepared(path)


def test_a_newer_card_is_refused(tmp_path):
    (tmp_path / CARD_FILE).write_text('{"version": 2}')
    with pytest.raises(InputError, match="newer np"):
        read_card(tmp_path)


def test_an_onnx_run_imports_neither_torch_nor_transformers(bert, texts, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/m.onnx").write_bytes((bert[2] / MODEL_FILE).read_bytes())
    script = f"""
import sys
from pathlib import Path
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.measure import evaluate, profile
from np_cli.models.prepare import prepare_model
from np_cli.models.source import ModelSource
prepare_model(ModelSource("bare/m.onnx", preprocess=TextPreprocess({str(bert[1])!r}, 8)), Path("out"), None)
[batch] = open_samples(DataSource(Path("texts.txt")), Path("out"), batch_size=5).batches()
print(batch.inputs["input_ids"].shape, {{"torch", "transformers"}} & set(sys.modules))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("(5, 8) set()\n", "")
