import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from transformers import AutoTokenizer

from np_cli.data.card import read_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.random_inputs import model_samples
from np_cli.data.sound import load_windows
from np_cli.errors import SettingError
from np_cli.measure.components.answer import answer
from np_cli.models.components.loading import ComponentSamples, open_pipeline
from np_cli.models.onnx.files import load_graph
from np_cli.models.source import ModelSource, locate_model
from np_cli.optimize.settings import OptimizeSettings
from np_cli.progress import silent
from np_cli.quantize.graph.components.check import check_pipeline
from np_cli.quantize.graph.settings import ErrorMetric, QuantizeSettings
from np_cli.runner.routes import choose_route
from np_cli.steps import components, convert, lowered
from np_cli.steps.checkpoints import stored_components
from np_cli.steps.jobs import (
    ConvertJob,
    Data,
    EvaluateJob,
    Labels,
    ModulesJob,
    Pair,
    PrepareJob,
    ProfileJob,
    SensitivityJob,
    StepJob,
    Timing,
)
from np_cli.targets.lookup import graph_support
from np_cli.workspace.arguments import model_argument
from tests.devices import GRAPH_DEVICES
from tests.models.components.harness import TEXTS, context, quantize_job, quantized, save_checkpoint, write_sounds
from tests.tiny_language_models import tiny_tokenizer
from tests.tiny_models import write_image

FILES = ("encoder.onnx", "decoder.onnx")


def exported(folder, family, **generation):
    """The PyTorch model. The folder gets `data`, the export as `float`, and `optimized`."""
    model = save_checkpoint(folder / "checkpoint", family, **generation)
    if model.main_input_name == "input_ids":
        (data := folder / "data.txt").write_text("\n".join(TEXTS))
    else:
        data = write_sounds(folder / "data")
    outcome = components.prepare(PrepareJob(ModelSource(str(folder / "checkpoint")), "cpu"), context(folder / "float"))
    assert outcome.summary["export_snr"] > 80 and not outcome.warnings
    settings = OptimizeSettings(tuple(graph_support("onnxruntime").default_handlers))
    job = StepJob(folder / "float", settings, Data(DataSource(data)), -1, "cpu")
    assert not components.optimize(job, context(folder / "optimized")).warnings
    return model, data


def assert_generates_as_transformers(model, folder, data, device="cpu"):
    pipeline = open_pipeline(folder, device)
    for batch in open_samples(DataSource(data), folder, batch_size=2).batches():
        for row, tokens in enumerate(pipeline.run(batch).tokens):
            inputs = {name: torch.from_numpy(array[row : row + 1]) for name, array in batch.inputs.items()}
            whisper = (
                {"force_unique_generate_call": True, "max_new_tokens": 11} if "Whisper" in str(type(model)) else {}
            )
            assert tokens == model.generate(**inputs, **whisper, use_cache=False)[0].tolist()


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    model, data = exported(folder, "t5", no_repeat_ngram_size=1)
    outcome = quantized(folder / "optimized", data, folder / "quantized")
    return folder, model, data, outcome


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_the_graphs_generate_as_transformers_does(t5, device):
    folder, model, data, _ = t5
    assert_generates_as_transformers(model, folder / "optimized", data, device)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["whisper", "bart", "marian", "m2m_100", "speech_to_text"])
def test_other_families_export_generate_and_quantize(tmp_path, family):
    model, data = exported(tmp_path, family)
    assert_generates_as_transformers(model, tmp_path / "optimized", data)
    assert quantized(tmp_path / "optimized", data, tmp_path / "quantized").summary["check"]["outputs"]["logits"] > 15
    if family == "whisper":
        assert_transcribes_every_window(tmp_path / "optimized", tmp_path / "long.wav")


def assert_transcribes_every_window(folder, path):
    """The tiny Whisper hears one second at a time."""
    time = np.arange(40_000) / 16_000
    soundfile.write(path, np.sin(2 * np.pi * 600 * time**2) * 0.3, 16_000, "FLOAT")
    whole, parts = answer(stored_components(folder), str(path), 5, "cpu"), []
    for window in list(load_windows(path, 16_000, 1, range(3))):
        soundfile.write(path, window, 16_000, "FLOAT")
        parts.append(answer(stored_components(folder), str(path), 5, "cpu"))
    assert whole.text.split() == [word for part in parts for word in part.text.split()]
    assert whole.tokens == sum(part.tokens for part in parts) > parts[0].tokens


def test_cross_attention_keys_are_computed_once_in_the_encoder(t5):
    folder, _, data, _ = t5
    job = ModulesJob(folder / "float", quantize_job(folder, data).settings, None)
    homes = {row["name"]: row["component"] for row in components.modules(job, None).summary["modules"]}
    assert homes["decoder.block.1.layer.1.EncDecAttention.k"] == "encoder"
    assert homes["decoder.block.1.layer.1.EncDecAttention.q"] == homes["lm_head"] == "decoder"
    assert not any("SelfAttention" in name for name in homes if homes[name] == "encoder" and "decoder" in name)
    assert not any(
        "DenseReluDense" in name and "decoder" in name
        for name in load_graph(folder / "float" / FILES[0]).graph.initializers
    )
    assert "MultiHeadAttention" not in {node.op_type for node in load_graph(folder / "quantized" / FILES[1]).graph}


def test_the_decoder_is_calibrated_on_what_it_computes_while_generating(t5):
    folder, _, data, _ = t5
    pipeline, samples = open_pipeline(folder / "float"), open_samples(DataSource(data), folder / "float")
    for batch, seen in zip(samples.batches(), ComponentSamples(pipeline, "decoder", samples).batches(), strict=True):
        run = pipeline.run(batch)
        assert seen.inputs["decoder_input_ids"].tolist() == [run.tokens[0][:-1]]
        whole = seen.judged(pipeline.sessions["decoder"].run(seen.inputs))
        np.testing.assert_allclose(whole["logits"], run.outputs["logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("detail", "changed"),
    [
        ({"components": {"decoder": {"weight": {"granularity": "GROUP", "group_size": 32}}}}, ["decoder.onnx"]),
        ({"components": {"encoder": {"scheme": "FLOAT"}}}, ["encoder.onnx"]),
        ({"mixed_precision": {"by_name": {"lm_head": None}}}, ["decoder.onnx"]),
    ],
)
def test_an_override_on_one_component_changes_only_that_file(t5, tmp_path, detail, changed):
    folder, _, data, _ = t5
    quantized(folder / "optimized", data, tmp_path / "out", **detail)
    before, after = folder / "quantized", tmp_path / "out"
    assert [file for file in FILES if (before / file).read_bytes() != (after / file).read_bytes()] == changed


def test_a_rule_in_the_wrong_component_is_sent_to_the_right_one(t5):
    block = {"encoder": {"mixed_precision": {"by_name": {"lm_head": None}}}}
    with pytest.raises(SettingError, match="It matches in decoder"):
        components.check_rules(quantize_job(t5[0] / "float", None, components=block), None)


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_evaluate_gives_the_agreement_that_separate_runs_of_each_model_show(t5, tmp_path, device):
    folder, _, data, outcome = t5
    assert outcome.summary["check"]["token_agreement"] > 0.8
    rough = tmp_path / "rough"
    blocks = {"encoder": {"scheme": "FLOAT"}, "decoder": {"scheme": "W4-A16", "weight": {"percentile": 51}}}
    assert "is ruined" in " ".join(quantized(folder / "float", data, rough, components=blocks).ruined)
    job = EvaluateJob((Pair(folder / "float", rough, (), True),), Data(DataSource(data)), Labels.WELCOME, device)
    (entry,) = components.evaluate(job, context(tmp_path / "out")).summary["entries"]
    found = {metric["name"]: metric for metric in entry["metrics"]}

    source, target, same, equal = open_pipeline(folder / "float"), open_pipeline(rough), [], []
    for batch in open_samples(DataSource(data), rough).batches():
        (seen,), (tokens,) = source.seen_by("decoder", batch), source.run(batch).tokens
        same += (seen.judged(target.sessions["decoder"].run(seen.inputs))["logits"].argmax(-1) == tokens[1:]).tolist()
        equal.append(target.run(batch).tokens[0] == tokens)
    assert found["AGREEMENT"]["value"] == pytest.approx(np.mean(same)) and np.mean(same) < 0.8
    assert found["AGREEMENT"]["components"] == {"encoder": 1.0, "decoder": found["AGREEMENT"]["value"]}
    assert found["SNR"]["components"]["encoder"] > 100
    assert found["TEXT_AGREEMENT"]["value"] == np.mean(equal) < 1 and "became" in found["TEXT_AGREEMENT"]["note"]

    _, guessed = check_pipeline(
        stored_components(folder / "float"), stored_components(rough), model_samples(rough).take(2), (), device, silent
    )
    assert not guessed.ruined and "The model is ruined on random inputs" in " ".join(guessed.warnings)


def test_openvino_runs_the_components_in_integers_and_times_them(t5, tmp_path):
    (folder, _, text, _), out = t5, tmp_path / "xml"
    data, settings = Data(DataSource(text)), QuantizeSettings(kernels=graph_support("openvino").kernels)
    job = StepJob(folder / "optimized", settings, data, -1, "cpu", target="openvino")
    summary = components.quantize(job, context(tmp_path / "int8")).summary
    assert all(each["check"]["integer_kernels"] for each in summary["components"].values())
    assert not convert.run(ConvertJob(tmp_path / "int8", data, "openvino"), context(out)).warnings
    assert sorted(file.suffix for file in out.glob("*coder.*")) == [".bin", ".bin", ".xml", ".xml"]

    batch = next(open_samples(DataSource(text), out).batches())
    expected = open_pipeline(folder / "float").run(batch)
    found = open_pipeline(out, runtime=stored_components(out).runtime).run(batch, expected).outputs["logits"]
    allowed = np.isfinite(found) & (found > -1e3)
    assert np.corrcoef(expected.outputs["logits"][allowed], found[allowed])[0, 1] > 0.99

    given_back = model_argument(str(out)).source
    route = choose_route(given_back)
    assert (route.prepare, route.profile, route.target) == ("lowered.prepare", "components.profile", "openvino")
    assert {*out.glob("*coder.*")} <= {*locate_model(given_back).files.values()}
    lowered.prepare(PrepareJob(given_back, "cpu"), context(again := tmp_path / "again"))
    assert read_card(again) == read_card(out)
    timed = components.profile(ProfileJob((Timing(again, 2, 10),), data, "cpu", ""), context(tmp_path / "timed"))
    [entry] = timed.summary["entries"]
    assert entry["runtime"] == "openvino" and list(entry["components"]) == ["encoder", "decoder"]


def test_profile_times_each_component_within_the_whole(t5, tmp_path):
    folder, _, data, _ = t5
    job = ProfileJob((Timing(folder / "quantized", 1, 60),), Data(DataSource(data)), "cpu", "here")
    (entry,) = components.profile(job, context(tmp_path / "out")).summary["entries"]
    encoder, decoder = entry["components"].values()
    assert (encoder["runs"], decoder["runs"]) == (1, entry["generated_tokens"])
    assert encoder["latency_ms"]["median"] + decoder["latency_ms"]["median"] < entry["latency_ms"]["median"]
    assert entry["size_bytes"] == sum((folder / "quantized" / file).stat().st_size for file in FILES)
    assert {each["part"] for each in entry["operators"]} == {"encoder", "decoder, one token"}


def test_an_answer_says_when_the_limit_cut_it_off(t5):
    folder, model, _, _ = t5
    tokenizer = AutoTokenizer.from_pretrained(folder / "checkpoint")
    expected = model.generate(**tokenizer(TEXTS[0], return_tensors="pt"), max_length=4, use_cache=False)[0]
    found = answer(stored_components(folder / "float"), TEXTS[0], 3, "cpu")
    assert (found.text, found.tokens) == (tokenizer.decode(expected, skip_special_tokens=True).strip(), 3)
    assert found.is_cut_off


def test_sensitivity_ranks_both_components_together(t5, tmp_path):
    folder, _, data, _ = t5
    rules = {"by_operator": {"LINEAR": None, "EMBEDDING": None}}
    rules["by_name"] = {"encoder.*wo": {"weight": {"dtype": "INT4"}}, "lm_head": {"weight": {"dtype": "INT8"}}}
    job = SensitivityJob(quantize_job(folder / "optimized", data, mixed_precision=rules), ErrorMetric.SNR, 2)
    rows = components.sensitivity(job, context(tmp_path / "out")).summary["modules"]
    assert {row["component"] for row in rows} == {"encoder", "decoder"} and len(rows) == 2
    assert rows[0]["snr"] < rows[1]["snr"] and sum(row["share"] for row in rows) == pytest.approx(1)


def test_an_export_given_back_as_components_still_generates(t5, tmp_path):
    given = t5[0] / "quantized"
    source = ModelSource(str(given / FILES[0]), components={file[:-5]: str(given / file) for file in FILES})
    components.prepare(PrepareJob(source, "cpu"), context(tmp_path / "out"))
    assert read_card(tmp_path / "out") == read_card(given)

    edited = shutil.copytree(given, tmp_path / "edited")
    rules = json.loads((edited / "generation_config.json").read_text())
    (edited / "generation_config.json").write_text(json.dumps(rules | {"max_length": 7}))
    source = ModelSource(str(edited / FILES[0]), components={file[:-5]: str(edited / file) for file in FILES})
    components.prepare(PrepareJob(source, "cpu"), context(tmp_path / "again"))
    assert read_card(tmp_path / "again").generation.max_length == 7


def test_a_model_that_reads_images_generates_as_transformers(tmp_path):
    tokenizer, special = tiny_tokenizer(), {"pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    sees = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32
    )
    writes = transformers.TrOCRConfig(
        vocab_size=len(tokenizer), d_model=32, decoder_layers=1, decoder_attention_heads=2, init_std=0.3, **special
    )
    torch.manual_seed(0)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(sees, writes)
    for part in (transformers.VisionEncoderDecoderModel(config), tokenizer, transformers.ViTImageProcessorPil(size=32)):
        part.save_pretrained(tmp_path / "ocr")
    (tmp_path / "ocr/generation_config.json").write_text(json.dumps({**special, "max_length": 9}))
    image = write_image(tmp_path / "line.png")
    outcome = components.prepare(PrepareJob(ModelSource(str(tmp_path / "ocr")), "cpu"), context(tmp_path / "float"))
    assert outcome.summary["export_snr"] > 80 and not outcome.warnings
    pixels = transformers.ViTImageProcessorPil(size=32)(Image.open(image), return_tensors="pt").pixel_values
    tokens = transformers.VisionEncoderDecoderModel.from_pretrained(tmp_path / "ocr").generate(pixels)[0]
    assert (
        answer(stored_components(tmp_path / "float"), str(image), 8, "cpu").text
        == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    )
