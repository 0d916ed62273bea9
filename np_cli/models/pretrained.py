"""A Hugging Face folder as a PyTorch module with plain tensors in and out."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from np_cli.data.descriptions import Task
from np_cli.errors import InputError
from np_cli.models.backbones import without_timm
from np_cli.models.loading import loading

_AUTO_CLASSES = {
    Task.IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    Task.TEXT_CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    Task.EMBEDDINGS: "AutoModel",
    Task.OBJECT_DETECTION: "AutoModelForObjectDetection",
    Task.TEXT_TO_TEXT: "AutoModelForSeq2SeqLM",
    Task.SPEECH_TO_TEXT: "AutoModelForSpeechSeq2Seq",
}
# sentence-transformers' older flags, in the order in which it joins their results
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

Head = Callable[[transformers.utils.ModelOutput, torch.Tensor], tuple[torch.Tensor, ...]]


def load_module(folder: Path, task: Task, *, trust_code: bool = False) -> tuple[torch.nn.Module, list[str], set[str]]:
    """The module, its outputs' names, and the inputs that it reads.

    It is not wrapped in another module, so its parts keep the names that users know.
    """
    output_names, head = _head(folder, task)
    model = load_weights(folder, task, trust_code)
    model.config.use_cache = False
    original = model.forward

    def on_images(pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return head(original(pixel_values=pixel_values, return_dict=True), pixel_values)

    def on_text(
        input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        outputs = original(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **segments)
        return head(outputs, attention_mask)

    model.forward = on_images if model.main_input_name == "pixel_values" else on_text
    segments = {"token_type_ids"} & inspect.signature(original).parameters.keys()
    return model, output_names, {"pixel_values", "input_ids", "attention_mask", *segments}


def load_weights(folder: Path, task: Task, trust_code: bool) -> transformers.PreTrainedModel:
    with loading(f"the model for {task}", folder):
        model, report = getattr(transformers, _AUTO_CLASSES[task]).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # the plain formula, without sdpa's guards against fully masked rows
            trust_remote_code=trust_code,
            use_safetensors=None if trust_code else True,
            output_loading_info=True,
            **(without_timm(folder) if task is Task.OBJECT_DETECTION else {}),
        )
    # transformers fills missing weights with random numbers. Embeddings never read the pooler.
    missing = sorted(key for key in report["missing_keys"] if task is not Task.EMBEDDINGS or "pooler." not in key)
    if missing:
        raise InputError(
            f"The model has no trained weights for {', '.join(missing[:4])}, which {task} needs.",
            "Use a model that was fine-tuned for this task, or set the `task` that it was trained for.",
            str(folder),
        )
    return model.eval()


def _head(folder: Path, task: Task) -> tuple[list[str], Head]:
    if task is Task.OBJECT_DETECTION:
        return ["logits", "pred_boxes"], lambda outputs, mask: (outputs.logits, outputs.pred_boxes)
    if task is not Task.EMBEDDINGS:
        return ["logits"], lambda outputs, mask: (outputs.logits,)
    stages = _sentence_stages(folder)
    if not stages:
        return ["last_hidden_state"], lambda outputs, mask: (outputs.last_hidden_state,)

    def embed(outputs: transformers.utils.ModelOutput, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = outputs.last_hidden_state
        for stage in stages:
            features = stage(features, mask)
        return (features,)

    return ["sentence_embedding"], embed


def _sentence_stages(folder: Path) -> list[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    """What a sentence-transformers folder does after its transformer."""
    listing = folder / "modules.json"
    stages = []
    for entry in json.loads(listing.read_bytes()) if listing.exists() else []:
        kind = entry["type"].rpartition(".")[2]
        if kind == "Pooling":
            stages.append(_pooling(folder / entry["path"] / "config.json"))
        elif kind == "Normalize":
            stages.append(lambda features, mask: torch.nn.functional.normalize(features, dim=-1))
        elif kind != "Transformer":
            fix = "Export the whole model to ONNX yourself, and give np the .onnx file."
            raise InputError(f"np cannot export the sentence-transformers module {kind}.", fix, str(listing))
    return stages


def _pooling(path: Path) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    if not path.exists():
        raise InputError("The model's pooling settings are missing.", "Copy the whole model folder.", str(path))
    config = json.loads(path.read_bytes())
    named = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(_POOLING_FLAGS.values()):
        raise InputError(f"Unknown pooling {modes}.", f"Use one of {', '.join(_POOLING_FLAGS.values())}.", str(path))

    def pool(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        parts = [_pool(mode, tokens, mask.unsqueeze(-1).to(tokens.dtype)) for mode in modes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    return pool


def _pool(mode: str, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, -1e9).amax(dim=1)
    if mode == "weightedmean":
        weights = weights * weights.cumsum(dim=1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(dim=1) == weights.sum(dim=1, keepdim=True))
    count = weights.sum(dim=1).clamp(min=1e-9)
    return (tokens * weights).sum(dim=1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
