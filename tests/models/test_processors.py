import numpy as np
import pytest
import transformers
from transformers.image_utils import load_image

from np_cli.data.card import ModelCard, Port, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.models.processors import save_image_processor
from tests.tiny_models import write_image


@pytest.mark.parametrize(
    ("family", "settings", "has_recipe"),
    [
        ("ViT", {"size": {"height": 24, "width": 32}}, True),
        ("ConvNext", {"size": {"shortest_edge": 32}}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, True),
        ("DeiT", {}, True),
        ("CLIP", {}, True),
        ("Bit", {}, True),
        ("MobileNetV2", {}, True),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}, True),
        ("EfficientNet", {"size": {"height": 32, "width": 32}}, False),
    ],
)
def test_pixels_equal_the_models_own_processor(tmp_path, family, settings, has_recipe):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path / "source")
    recipe, shape = save_image_processor(tmp_path / "source", tmp_path, trust_code=False)
    assert (recipe is not None) == has_recipe
    inputs = (Port("pixel_values", "float32", ("batch", *shape)),)
    write_card(ModelCard(inputs, (), image=recipe, uses_processor=recipe is None), tmp_path)

    generator = np.random.default_rng(0)
    files = [
        write_image(tmp_path / f"images/{seed}.png", generator.integers(9, 500, 2), mode, seed)
        for seed, mode in enumerate(["RGB", "RGB", "RGB", "L", "RGBA", "P", "LA", "1"])
    ]
    [batch] = open_samples(DataSource(tmp_path / "images"), tmp_path, batch_size=len(files)).batches()
    expected = processor([load_image(str(file)) for file in files], return_tensors="np")["pixel_values"]
    np.testing.assert_array_equal(batch.inputs["pixel_values"], expected)
