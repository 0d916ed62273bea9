"""Vision-language models, calibrated on images with text."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from np_cli.data.descriptions import DataSource
from np_cli.data.formats import data_files
from np_cli.errors import InputError
from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.vision_language import image_samples
from np_cli.progress import silent
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import GptqParameters, LlmSettings
from np_cli.steps import advanced_quantize
from np_cli.steps.jobs import CheckpointJob, Context, Data
from tests.tiny_language_models import random_tokens, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}\n{% endfor %}"
)
GPTQ = LlmSettings(GptqParameters(), precision_of(Choices(Scheme.W4_A16)))
NAMES = [f"{number}.png" for number in range(4)]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), tiny_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=8)
    text = tiny_model("llama", vocab_size=261).config
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_id=260)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        pixels, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number, name in enumerate(NAMES):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (40, 48, 3), np.uint8)).save(folder / name)
    return folder


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_language_model_is_calibrated_on_images_and_the_tower_stays_as_it_is(llava, images, tmp_path):
    job = CheckpointJob(llava, GPTQ, Data(DataSource(images), batch_size=1), 32, "cpu")
    summary = advanced_quantize.run(job, Context(tmp_path / "output", silent, False, tmp_path / "resume")).summary
    assert (summary["calibration_samples"], summary["proof"]["kind"]) == (4, "loaded")
    assert summary["precisions"]["W4-A16, groups of 32"] == 14
    before, after = (load_file(each / "model.safetensors") for each in (llava, tmp_path / "output"))
    towers = [name for name in before if "vision_tower" in name or "projector" in name]
    assert len(towers) > 30
    assert all(before[name].equal(after[name]) for name in towers)


def test_each_way_of_pairing_images_and_texts_gives_the_same_samples(llava, images, tmp_path):
    def read(path):
        return list(image_samples(llava, DataSource(path), -1, 512, "whole", False))

    turns = [{"from": "human", "value": "<image>\nDescribe the image."}, {"from": "gpt", "value": "Noise."}]
    table = jsonl(tmp_path / "llava.jsonl", ({"image": f"images/{name}", "conversations": turns} for name in NAMES))
    expected = read(table)
    text = transformers.AutoTokenizer.from_pretrained(llava).decode(expected[0]["input_ids"][0])
    assert text == f"user: {'<image>' * 16}Describe the image.assistant: Noise."
    assert images / NAMES[0] in data_files(DataSource(table)).values()

    rows = [{"Image": {"bytes": (images / name).read_bytes()}, "Caption": ["Noise.", "Dots."]} for name in NAMES]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "hub.parquet")
    found = [read(tmp_path / "hub.parquet")]
    for name in NAMES:
        (images / name).with_suffix(".txt").write_text("Noise.\n")
    found.append(read(images))
    assert len(data_files(DataSource(images))) == 8
    (images / "metadata.csv").write_text("file_name;text\n" + "".join(f"{name};Noise.\n" for name in NAMES))
    for samples in (*found, read(images)):
        for own, other in zip(samples, expected, strict=True):
            assert all(own[key].equal(other[key]) for key in other)

    (cut,) = image_samples(llava, DataSource(images), 1, 3, "whole", False)
    assert cut["input_ids"].shape == cut["attention_mask"].shape == (1, len("user: ") + 16 + 3)


def test_a_missing_image_is_named_with_its_row(llava, images):
    jsonl(images / "metadata.jsonl", [{"file_name": NAMES[0]}, {"file_name": "gone.png"}])
    with pytest.raises(InputError, match=r"metadata.jsonl:2: Cannot read the image.*gone.png"):
        list(image_samples(llava, DataSource(images), -1, 512, "whole", False))


def test_features_that_are_added_between_blocks_reach_the_later_ones(tmp_path):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 270, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision, image_token_id=265, vision_start_token_id=264
    )
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "float")
    tokens = random_tokens(1, 12)
    tokens[0, 1], tokens[0, 2:6] = 264, 265
    sample = {"input_ids": tokens, "mm_token_type_ids": (tokens == 265).int()}
    sample |= {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    quantize_checkpoint(tmp_path / "float", tmp_path / "output", GPTQ, [sample] * 2, resume=tmp_path / "resume")
    (streams,) = (tmp_path / "resume").glob("*/*.layers.2/streams/model.safetensors")
    with torch.no_grad():
        expected = model.model(**sample).last_hidden_state
        assert model.model.language_model.norm(load_file(streams)["float.0"]).allclose(expected, atol=1e-5)
