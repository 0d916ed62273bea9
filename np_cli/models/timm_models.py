"""A timm model's classes and preprocessing, from its config.json. transformers loads it, through timm."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import ImagePreprocess, Interpolation, Resize
from np_cli.data.side_files import CONFIG_FILE
from np_cli.errors import InputError
from np_cli.models.loading import loading
from np_cli.models.source import is_timm


def save_timm_config(source: Path, folder: Path) -> dict[str, Any]:
    """Writes config.json with the names of the classes, which timm keeps apart for ImageNet."""
    if find_spec("timm") is None:
        fix = "Install np's extra: `pip install 'np-cli[timm]'`."
        raise InputError("This model needs timm, which is not installed.", fix, str(source))
    with loading("the timm model's settings", source):
        from transformers import AutoConfig

        names = AutoConfig.from_pretrained(source, trust_remote_code=False).id2label
    config = json.loads((source / CONFIG_FILE).read_bytes()) | {"id2label": {str(k): v for k, v in names.items()}}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    return config


def timm_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """For `from_pretrained`. timm saves a fine-tuned model's `num_classes` twice, which transformers refuses."""
    arguments = dict(config.get("model_args") or {}) if is_timm(config) else {}
    return {"model_args": arguments} if arguments.pop("num_classes", None) is not None else {}


def timm_preprocess(settings: dict[str, Any], where: str) -> ImagePreprocess:
    """As timm evaluates an image. `settings` is the model's `pretrained_cfg`."""
    _, height, width = settings["input_size"]
    outer = tuple(math.floor(side / (settings.get("crop_pct") or 0.875)) for side in (height, width))
    mode = settings.get("crop_mode") or "center"
    if mode not in ("center", "squash") or (mode == "center" and height != width):
        raise InputError(
            f"np cannot reproduce timm's crop of these images ({mode}).", "Give a `preprocess` block.", where
        )
    return ImagePreprocess(
        size=(height, width),
        resize=Resize.CENTER_CROP,
        resize_to=(outer[0], outer[1]) if mode == "squash" else outer[0],
        interpolation=Interpolation(settings.get("interpolation", "bilinear")),
        scale=1 / 255,
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        rounds_crop=True,
    )
