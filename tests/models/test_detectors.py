import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from np_cli.data.card import read_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, Task
from np_cli.errors import InputError
from np_cli.models.pretrained import load_module
from np_cli.quantize.graph.settings import QuantizeSettings
from tests.quantize.graph.harness import quantize_graph
from tests.tiny_models import prepared, write_image

# From transformers' names for a ResNet's tensors to timm's.
TIMM_NAMES = {
    r"embedder\.embedder\.convolution": lambda found: "conv1",
    r"embedder\.embedder\.normalization": lambda found: "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"shortcut\.(convolution|normalization)": lambda found: f"downsample.{int(found[1] != 'convolution')}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
}


def save_detr(folder, **backbone):
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(layer_type="basic", **backbone),
        d_model=16,
        num_queries=5,
        num_labels=3,
        **{f"{side}_{key}": size for key, size in sides.items() for side in ("encoder", "decoder")},
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.save_pretrained(folder)
    return model


def test_a_timm_resnet_loads_without_timm(tmp_path):
    model = save_detr(tmp_path, hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, out_indices=[1, 2, 3, 4])
    tensors = load_file(tmp_path / "model.safetensors")
    for pattern, name in TIMM_NAMES.items():
        tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
    assert any(key.endswith("layer2.0.downsample.0.weight") for key in tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    del config["backbone_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"backbone": "resnet18"}))

    module, names, _ = load_module(tmp_path, Task.OBJECT_DETECTION)
    with torch.no_grad():
        expected = model(pixels := torch.randn(1, 3, 64, 64))
        torch.testing.assert_close(list(module(pixels)), [expected[name] for name in names])


@pytest.mark.slow
def test_a_detector_takes_images_of_any_proportions_and_each_output_is_checked(tmp_path):
    save_detr(tmp_path / "detr", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    transformers.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 80}).save_pretrained(
        tmp_path / "detr"
    )
    folder = prepared(tmp_path / "detr")
    assert read_card(folder).inputs[0].shape == ("batch", 3, "height", "width")
    for seed, size in enumerate([(60, 40), (40, 60), (50, 50)]):
        write_image(tmp_path / "images" / "cat" / f"{seed}.png", size, seed=seed)
    samples = open_samples(DataSource(tmp_path / "images"), folder)
    assert len({np.shape(batch.inputs["pixel_values"]) for batch in samples.batches()}) == 3
    checked = quantize_graph(folder / "model.onnx", tmp_path / "q.onnx", QuantizeSettings(), samples).summary.check
    assert list(checked.outputs) == ["logits", "pred_boxes"] and min(each.snr for each in checked.outputs.values()) > 15
    with pytest.raises(InputError, match="no boxes"):
        open_samples(DataSource(tmp_path / "images"), folder, labelled=True)
