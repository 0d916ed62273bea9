"""A Hugging Face folder as a PyTorch module with plain tensors in and out."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from np_cli.data.card import SENTENCE_OUTPUT, TOKENS_OUTPUT
from np_cli.data.descriptions import Task
from np_cli.data.side_files import CONFIG_FILE, read_settings
from np_cli.errors import InputError
from np_cli.models.backbones import without_timm
from np_cli.models.loading import loading
from np_cli.models.sentences import sentence_stages
from np_cli.models.source import reads_texts_and_images, task_of
from np_cli.models.timm_models import timm_arguments

_AUTO_CLASSES = {
    Task.IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    Task.TEXT_CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    Task.QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    Task.FILL_MASK: "AutoModelForMaskedLM",
    Task.EMBEDDINGS: "AutoModel",
    Task.OBJECT_DETECTION: "AutoModelForObjectDetection",
    Task.SEMANTIC_SEGMENTATION: "AutoModelForSemanticSegmentation",
    Task.SPEECH_CTC: "AutoModelForCTC",
    Task.TEXT_TO_TEXT: "AutoModelForSeq2SeqLM",
    Task.SPEECH_TO_TEXT: "AutoModelForSpeechSeq2Seq",
    Task.IMAGE_TO_TEXT: "AutoModelForImageTextToText",
}
_OUTPUTS = {
    None: (),  # all that it gives
    Task.OBJECT_DETECTION: ("logits", "pred_boxes"),
    Task.QUESTION_ANSWERING: ("start_logits", "end_logits"),
    Task.EMBEDDINGS: (TOKENS_OUTPUT,),
}
_OPTIONAL_INPUTS = {"token_type_ids"}  # a tokenizer may give these to a model that does not take them


def load_module(
    folder: Path, task: Task | None, *, trust_code: bool = False, with_tokens: bool = False
) -> tuple[torch.nn.Module, list[str], set[str]]:
    """The module, its outputs' names, and the inputs that it does not take.

    It is not wrapped in another module, so its parts keep the names that users know. With no task, the names are
    known once it has run. `with_tokens` adds each token's vector to a sentence's.
    """
    model = load_weights(folder, task, trust_code)
    model.config.use_cache = False
    original, names = model.forward, list(_OUTPUTS.get(task, ["logits"]))
    stages = sentence_stages(folder, model) if task is Task.EMBEDDINGS else []
    if stages:
        names = [SENTENCE_OUTPUT, *names[:with_tokens]]

    def run(**inputs: Tensor | None) -> tuple[Tensor, ...]:
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        outputs = dict(original(**given, return_dict=True))
        for stage in stages:
            features = outputs.get(SENTENCE_OUTPUT, outputs[TOKENS_OUTPUT])
            outputs[SENTENCE_OUTPUT] = stage(features, given["attention_mask"])
        if not names:
            names.extend(name for name, value in outputs.items() if isinstance(value, Tensor))
        return tuple(outputs[name] for name in names)

    # torch.export names a graph's inputs after the parameters.
    def on_images(pixel_values: Tensor) -> tuple[Tensor, ...]:
        return run(pixel_values=pixel_values)

    def on_waveforms(input_values: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, ...]:
        return run(input_values=input_values, attention_mask=attention_mask)

    def on_spectrograms(input_features: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, ...]:
        return run(input_features=input_features, attention_mask=attention_mask)

    def on_text(input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> tuple[Tensor, ...]:
        return run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    def on_both(input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor) -> tuple[Tensor, ...]:
        return run(input_ids=input_ids, attention_mask=attention_mask, pixel_values=pixel_values)

    by_input = {"pixel_values": on_images, "input_values": on_waveforms, "input_features": on_spectrograms}
    takes_both = task is None and reads_texts_and_images(read_settings(folder / CONFIG_FILE))
    model.forward = on_both if takes_both else by_input.get(model.main_input_name, on_text)
    return model, names, _OPTIONAL_INPUTS - inspect.signature(original).parameters.keys()


def load_weights(folder: Path, task: Task | None, trust_code: bool) -> transformers.PreTrainedModel:
    config = read_settings(folder / CONFIG_FILE)
    with loading(f"the model for {task}" if task else "the model", folder):
        model, report = _model_class(config, task).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # the plain formula, without sdpa's guards against fully masked rows
            trust_remote_code=trust_code,
            output_loading_info=True,
            **(without_timm(folder) if task is Task.OBJECT_DETECTION else {}),
            **timm_arguments(config),
        )
    # transformers fills missing weights with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not _is_unread(key, task)):
        problem = f"The model has no trained weights for {', '.join(missing[:4])}, which {task or 'its class'} needs."
        in_body = (key for key in missing if key.startswith(f"{model.base_model_prefix}.") and "pooler." not in key)
        if (own := task_of(folder)) and own is not task:
            fix = f"Set `task: {own}`, which it was saved for, or use a model that was fine-tuned for {task}."
        elif model.base_model is not model and not any(in_body):
            fix = "Use a model that was fine-tuned with this head. `task: embeddings` takes it without one."
        else:
            fix = "Save the model again with `save_pretrained`, so that its weights and config.json belong together."
        raise InputError(problem, fix, str(folder))
    return model.eval()


def _model_class(config: dict[str, Any], task: Task | None) -> Any:
    """The task's class. With no task, or for an encoder that was saved alone, the class that saved the model."""
    saved: Sequence[str] = config.get("architectures") or [""]
    own_code = {str(target).rpartition(".")[2]: auto for auto, target in (config.get("auto_map") or {}).items()}
    is_encoder = task is Task.EMBEDDINGS and saved[0].endswith(("EncoderModel", "TextModel", "VisionModel"))
    if task is None or is_encoder:
        return getattr(transformers, own_code.get(saved[0], saved[0]) or "AutoModel")
    return getattr(transformers, _AUTO_CLASSES[task])


def _is_unread(weight: str, task: Task | None) -> bool:
    """Embeddings and decoders never read the pooler, and only training masks a sound's frames."""
    return (task in (Task.EMBEDDINGS, Task.IMAGE_TO_TEXT) and "pooler." in weight) or weight.endswith(
        "masked_spec_embed"
    )
