"""Each kind of Hugging Face model: exported, read with its labels, and scored as an independent tool scores it."""

import json

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from lm_eval.tasks.mlqa.utils import exact_match_score, f1_score
from PIL import Image
from sklearn.metrics import jaccard_score

from np_cli.data.card import MODEL_FILE, read_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, Task
from np_cli.data.formats import data_files, has_labels
from np_cli.measure.evaluate import evaluate
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import VOCABULARY, onnx_pair, prepared, write_bert, write_image, write_tokenizer


def scores(folder, data, *metrics, batch_size=None):
    samples = open_samples(DataSource(data), folder, labelled=True, batch_size=batch_size)
    pair = onnx_pair(folder / MODEL_FILE, folder / MODEL_FILE, metrics)
    [result] = evaluate([pair], samples, label_names=read_card(folder).labels)
    return [metric.value for metric in result.metrics]


def test_a_model_of_no_known_task_is_exported_by_its_own_class_with_all_its_outputs(tmp_path):
    model = write_bert(tmp_path / "bert", "ForPreTraining")
    folder = prepared(tmp_path / "bert")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("the film is good", return_tensors="pt")
    found = OnnxSession(folder / MODEL_FILE).run({name: each.numpy() for name, each in inputs.items()})
    assert read_card(folder).task is None and list(found) == ["prediction_logits", "seq_relationship_logits"]
    for name, expected in model(**inputs).items():
        np.testing.assert_allclose(found[name], expected.detach(), atol=1e-4)


def test_answers_are_scored_as_squad_scores_them(tmp_path):
    model = write_bert(tmp_path / "qa", "ForQuestionAnswering")
    folder, tokenizer = prepared(tmp_path / "qa"), transformers.AutoTokenizer.from_pretrained(tmp_path / "qa")
    generator, rows, expected = np.random.default_rng(0), [], []
    for _ in range(12):
        words = generator.choice(VOCABULARY[7:22], generator.integers(3, 9)).tolist()
        inputs = tokenizer("is anna good ?", " ".join(words), return_tensors="pt")
        starts, ends = (logits[0, 6:-1] for logits in model(**inputs).values())
        spans = [(first, last) for first in range(len(words)) for last in range(first, len(words))]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        right, found = [f"The {words[0]}!", " ".join(words[1:])], " ".join(words[first : last + 1])
        rows.append({"id": "q", "context": " ".join(words), "question": "is anna good ?", "answers": {"text": right}})
        expected.append([max(score(found, each, "en") for each in right) for score in (exact_match_score, f1_score)])
    (data := tmp_path / "squad.jsonl").write_text("\n".join(map(json.dumps, rows)))
    exact, f1 = np.mean(expected, axis=0)
    assert has_labels(DataSource(data), Task.QUESTION_ANSWERING) and 0 < exact < f1 < 1
    assert scores(folder, data, Metric.EXACT_MATCH, Metric.F1, batch_size=5) == pytest.approx([exact, f1])


def test_a_masked_language_model_is_scored_on_the_tokens_that_were_masked(tmp_path):
    model = write_bert(tmp_path / "mlm", "ForMaskedLM")
    folder, generator = prepared(tmp_path / "mlm"), np.random.default_rng(0)
    texts = [" ".join(generator.choice(VOCABULARY[5:22], 14)) for _ in range(40)]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))
    originals = transformers.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt").input_ids
    ids = torch.tensor(
        np.concatenate([b.inputs["input_ids"] for b in open_samples(DataSource(data), folder).batches()])
    )
    is_masked = ids == VOCABULARY.index("[MASK]")
    assert is_masked.sum(1).tolist() == [2] * 40 and torch.equal(ids[~is_masked], originals[~is_masked])
    best = model(ids).logits[is_masked].topk(5).indices
    expected = (best == originals[is_masked][:, None]).any(1).float().mean().item()
    assert expected > 0 and scores(folder, data, Metric.TOP5_ACCURACY) == pytest.approx([expected])


def test_a_ctc_model_is_decoded_as_its_tokenizer_decodes(tmp_path):
    torch.manual_seed(0)
    source, sounds = tmp_path / "ctc", tmp_path / "sounds"
    config = transformers.Wav2Vec2Config(
        vocab_size=7, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_stride=(20, 20), conv_kernel=(20, 20), num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.Wav2Vec2ForCTC(config).eval()
    model.lm_head.bias.data -= model(torch.randn(1, 40_000)).logits[0].mean(0).detach()  # so that every symbol occurs
    model.save_pretrained(source)
    (source / "vocab.json").write_text(
        json.dumps({symbol: n for n, symbol in enumerate(["<pad>", "|", *"ABCD", "<unk>"])})
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(source / "vocab.json", bos_token=None, eos_token=None)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    for part in (tokenizer, extractor):
        part.save_pretrained(source)
    sounds.mkdir()
    words = 0
    for number in range(3):
        sound = np.random.default_rng(number).uniform(-0.5, 0.5, 24_000 + 4000 * number).astype(np.float32)
        soundfile.write(sounds / f"{number}.wav", sound, 16_000, "FLOAT")
        logits = model(**extractor(sound, sampling_rate=16_000, return_tensors="pt")).logits
        text = tokenizer.decode(logits[0].argmax(-1)).replace("<unk>", "")
        (sounds / f"{number}.txt").write_text(f"{text.lower()}, more.")  # one word that the model misses
        words += len(text.split()) + 1
    assert words > 6 and scores(prepared(source), sounds, Metric.WER) == pytest.approx([3 / words])
    assert "0.txt" in data_files(DataSource(sounds))


def test_segmentation_is_scored_as_scikit_learn_scores_it(tmp_path):
    torch.manual_seed(0)
    source, data = tmp_path / "segformer", tmp_path / "data"
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, depths=[1], sr_ratios=[1], hidden_sizes=[8], patch_sizes=[3], strides=[4],
        num_attention_heads=[1], mlp_ratios=[1], decoder_hidden_size=8, num_labels=3, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(size={"height": 32, "width": 32}, do_reduce_labels=True)
    for part in (model, processor):
        part.save_pretrained(source)
    (data / "masks").mkdir(parents=True)
    right, found = [], []
    for number in range(3):
        image = Image.open(write_image(data / "images" / f"{number}.png", (40 + number, 30), seed=number))
        values = np.random.default_rng(number).integers(0, 4, image.size[::-1], np.uint8)
        Image.fromarray(values).save(data / "masks" / f"{number}.png")
        outputs = model(**processor(image, return_tensors="pt"))
        [classes] = processor.post_process_semantic_segmentation(outputs, [values.shape])
        right.append(values[values > 0] - 1)
        found.append(classes.numpy()[values > 0])
    expected = jaccard_score(np.concatenate(right), np.concatenate(found), average="macro")
    assert scores(prepared(source), data, Metric.MEAN_IOU) == pytest.approx([expected], abs=1e-3)
    assert len(data_files(DataSource(data))) == 6


def test_a_sentence_model_keeps_its_dense_layer_its_modules_and_each_tokens_vector(tmp_path):
    source = tmp_path / "mini"
    model, dense = write_bert(source, "Model"), torch.nn.Linear(16, 4)
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()]
    (source / "modules.json").write_text(json.dumps(listing))
    settings = {"in_features": 16, "out_features": 4, "activation_function": "torch.nn.modules.activation.Tanh"}
    for name, config in (("1_Pooling", {"pooling_mode_mean_tokens": True}), ("2_Dense", settings)):
        (source / name).mkdir()
        (source / name / "config.json").write_text(json.dumps(config))
    weights = {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()}
    safetensors.torch.save_file(weights, source / "2_Dense" / "model.safetensors")
    folder = prepared(source)
    assert all(
        (folder / name).is_file() for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors")
    )

    (data := tmp_path / "pairs.csv").write_text("query,passage\nthe fox,anna lives in paris\n")
    batches = list(open_samples(DataSource(data), folder).batches())
    assert [batch.inputs["input_ids"].size for batch in batches] == [4, 6]  # the two texts are embedded apart
    tokens = model(torch.tensor(batches[0].inputs["input_ids"])).last_hidden_state.detach()
    found = OnnxSession(folder / MODEL_FILE).run(batches[0].inputs)
    assert list(found) == ["sentence_embedding", "last_hidden_state"]
    np.testing.assert_allclose(found["last_hidden_state"], tokens, atol=1e-4)
    np.testing.assert_allclose(found["sentence_embedding"], dense(tokens.mean(1)).tanh().detach(), atol=1e-4)
    pair = onnx_pair(folder / MODEL_FILE, folder / MODEL_FILE, (Metric.SNR,))
    [result] = evaluate([pair], open_samples(DataSource(data), folder))
    assert list(result.metrics[0].outputs) == ["sentence_embedding"]


def test_a_timm_model_gets_timms_own_preprocessing(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", pretrained=False, num_classes=1000).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    files = [write_image(tmp_path / f"images/{seed}.png", (200 + seed, 170), seed=seed) for seed in range(6)]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = torch.stack([transform(Image.open(file)) for file in files])
    folder = prepared(tmp_path / "timm")
    [batch] = open_samples(DataSource(tmp_path / "images"), folder, batch_size=6).batches()
    np.testing.assert_allclose(batch.inputs["pixel_values"], expected, atol=1e-5)
    logits = OnnxSession(folder / MODEL_FILE).run(batch.inputs)["logits"]
    np.testing.assert_allclose(logits, model(expected).detach(), atol=1e-4)
    assert read_card(folder).labels[1].startswith("goldfish")


def test_a_model_of_texts_and_images_takes_any_number_of_each(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(VOCABULARY), "bos_token_id": 1, "eos_token_id": 3, **tower}
    config = transformers.CLIPConfig(text_config=text, vision_config={"image_size": 32, "patch_size": 16, **tower})
    (model := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path / "clip")
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(tmp_path / "clip")
    texts = write_tokenizer(tmp_path / "clip")(["a fox", "a good dog", "paris"], padding=True, return_tensors="pt")
    inputs = {
        "input_ids": texts.input_ids,
        "attention_mask": texts.attention_mask,
        "pixel_values": torch.rand(2, 3, 32, 32),
    }
    found = OnnxSession(prepared(tmp_path / "clip") / MODEL_FILE).run(
        {name: each.numpy() for name, each in inputs.items()}
    )
    np.testing.assert_allclose(found["logits_per_image"], model(**inputs).logits_per_image.detach(), atol=1e-4)
