"""A detector's timm ResNet as transformers' own, which is the same network. timm would bring in torchvision."""

from pathlib import Path
from typing import Any

import transformers

from np_cli.data.side_files import read_settings

_BOTTLENECK = "bottleneck", (256, 512, 1024, 2048)
_BASIC = "basic", (64, 128, 256, 512)
_RESNETS = {
    "resnet18": (*_BASIC, (2, 2, 2, 2)),
    "resnet34": (*_BASIC, (3, 4, 6, 3)),
    "resnet50": (*_BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (*_BOTTLENECK, (3, 4, 23, 3)),
}
_PARTS = {"conv": "convolution", "bn": "normalization"}


def without_timm(folder: Path) -> dict[str, Any]:
    """`from_pretrained` arguments that replace a timm backbone with transformers' own; none for any other model."""
    settings = read_settings(folder / "config.json")
    stated = settings.get("backbone_config") or {}
    name = str(stated.get("backbone") or settings.get("backbone")).partition(".")[0]
    is_timm = stated.get("model_type") == "timm_backbone" if stated else settings.get("use_timm_backbone", True)
    if not is_timm or name not in _RESNETS or settings.get("dilation"):
        return {}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    layer_type, widths, depths = _RESNETS[name]
    config.backbone_config = transformers.ResNetConfig(
        num_channels=config.backbone_config.num_channels,
        layer_type=layer_type,
        hidden_sizes=list(widths),
        depths=list(depths),
        out_indices=list(config.backbone_config.out_indices),
    )
    renamed = {rf"\.model\.{old}1\.": f".model.embedder.embedder.{new}." for old, new in _PARTS.items()}
    for stage in range(len(depths)):
        block, into = rf"\.model\.layer{stage + 1}\.(\d+)", rf".model.encoder.stages.{stage}.layers.\1"
        for place, (old, new) in enumerate(_PARTS.items()):
            renamed[rf"{block}\.downsample\.{place}\."] = f"{into}.shortcut.{new}."
            renamed |= {rf"{block}\.{old}{layer + 1}\.": f"{into}.layer.{layer}.{new}." for layer in range(3)}
    return {"config": config, "key_mapping": renamed}
