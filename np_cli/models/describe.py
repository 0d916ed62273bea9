"""Working out a model's card, and saving its tokenizer or processor, without touching its weights."""

import shutil
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from np_cli.data.card import TOKENS_OUTPUT, ModelCard, Port, Tokenizing, copy_companions, read_card
from np_cli.data.class_names import label_names
from np_cli.data.descriptions import ENCODER_DECODER_TASKS, ImagePreprocess, Task, TextPreprocess
from np_cli.data.images import complete, image_input
from np_cli.data.reader import describe, fits, fixed_size
from np_cli.data.side_files import (
    CARD_FILE,
    MODULES_FILE,
    PROCESSOR_FILE,
    SENTENCE_FILE,
    VOCABULARY_FILES,
    matches,
    read_settings,
)
from np_cli.data.texts import text_roles
from np_cli.errors import InputError
from np_cli.machine.worker import Worker
from np_cli.models.processors import (
    position_limit,
    save_ctc_symbols,
    save_feature_extractor,
    save_image_processor,
    save_tokenizer,
)
from np_cli.models.shapes import pin_ports, with_sizes
from np_cli.models.source import LocatedModel, ModelKind, ModelSource, is_timm, reads_texts_and_images, task_of
from np_cli.models.timm_models import save_timm_config, timm_preprocess

Saved = TypeVar("Saved")

_MAY_CLASSIFY = (None, Task.IMAGE_CLASSIFICATION, Task.TEXT_CLASSIFICATION, Task.TOKEN_CLASSIFICATION)
_IMAGE_TASKS = (Task.IMAGE_CLASSIFICATION, Task.OBJECT_DETECTION, Task.SEMANTIC_SEGMENTATION)
_HAS_CLASSES = (*_MAY_CLASSIFY, *_IMAGE_TASKS)


def describe_pretrained(source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool) -> ModelCard:
    """The card that the export of a Hugging Face model will have."""
    config, task = read_settings(located.folder / "config.json"), source.task or task_of(located.folder)
    from_timm, processor = is_timm(config), read_settings(located.folder / PROCESSOR_FILE)
    if from_timm:
        config = save_timm_config(located.folder, folder)
    else:
        shutil.copyfile(located.folder / "config.json", folder / "config.json")
    _copy_sentence_modules(located, folder)
    names = config.get("id2label") or {}  # transformers gives the head one score for each
    numbered = tuple(f"LABEL_{number}" for number in range(config.get("num_labels", 2)))
    labels = label_names(names, len(names)) or (numbered if task else ()) if task in _HAS_CLASSES else ()
    card = ModelCard((), (), task, labels)
    is_any_kind = task in (None, Task.EMBEDDINGS)
    if task is Task.SPEECH_CTC or (is_any_kind and "sampling_rate" in processor):
        if source.preprocess:
            raise InputError("The model reads sounds, which `preprocess` does not describe.", "Remove it.", source.path)
        audio, inputs = save_feature_extractor(located.folder, folder, trust_code)
        card = _with_symbols(replace(card, inputs=inputs, audio=audio), located, folder, trust_code)
    elif task is None and reads_texts_and_images(config):
        images = pretrained_for_images(card, source, located, folder, trust_code).inputs
        save_tokenizer(located.folder, folder, trust_code)
        texts = (Port(name, "int64", ("texts", "sequence")) for name in ("input_ids", "attention_mask"))
        card = replace(card, inputs=(*texts, *images))  # no reader pairs texts with images, so its data is arrays
    elif from_timm and not source.preprocess:
        recipe = timm_preprocess(config["pretrained_cfg"], source.path)
        card = pretrained_for_images(card, replace(source, preprocess=recipe), located, folder, trust_code)
    elif task in _IMAGE_TASKS or (is_any_kind and (from_timm or processor or "num_channels" in config)):
        card = pretrained_for_images(card, source, located, folder, trust_code)
    else:
        if isinstance(source.preprocess, ImagePreprocess):
            raise InputError("`preprocess` describes images, and the model reads text.", "Remove it.", source.path)
        text, has_segments = tokenizing(source, located, folder, trust_code)
        names = ("input_ids", "attention_mask", *["token_type_ids"] * has_segments)
        card = replace(card, inputs=tuple(Port(name, "int64", ("batch", "sequence")) for name in names), text=text)
    return pinned(card, source)


def describe_graph(
    card: ModelCard, source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool
) -> ModelCard:
    """Completes a card that has only a graph's inputs and outputs, from `preprocess` or the files beside the graph."""
    beside = located.folder
    task = source.task or task_of(beside)
    task = None if task in ENCODER_DECODER_TASKS else task  # one graph of such a model does not generate
    if task is Task.FILL_MASK and not source.task and TOKENS_OUTPUT in _names(card.outputs):
        task = Task.EMBEDDINGS  # it was exported without its head
    card = replace(card, task=task)
    card = pinned(replace(card, labels=_labels_beside(card, beside)), source)
    if CARD_FILE in located.files and _names((own := read_card(beside)).inputs) == _names(card.inputs):
        own = replace(own, inputs=card.inputs, outputs=card.outputs, task=card.task, components=(), generation=None)
        card = with_edits(own, source, located, folder, trust_code)
    elif card.labels or (task and "config.json" in located.files):
        shutil.copyfile(beside / "config.json", folder / "config.json")
        _copy_sentence_modules(located, folder)

    reads_text = text_roles(card.inputs) is not None
    has_tokenizer = any(name.startswith("tokenizer") for name in located.files)
    if isinstance(source.preprocess, ImagePreprocess):
        (folder / PROCESSOR_FILE).unlink(missing_ok=True)  # it no longer describes this model
        return replace(card, image=complete(source.preprocess, image_input(card.inputs)), uses_processor=False)
    if source.preprocess and not reads_text:
        problem = f"`preprocess` describes text, and the model takes {', '.join(map(describe, card.inputs))}."
        raise InputError(problem, "Remove it, and give the data as arrays.", source.path)
    if source.preprocess or (reads_text and has_tokenizer and not card.text):
        text = tokenizing(source, located, folder, trust_code)[0]
        by_token = (port.name for port in card.outputs if len(port.shape or ()) == 3)  # until it is measured
        return replace(card, text=replace(text, token_outputs=tuple(by_token)))
    takes_images = len(card.inputs) == 1 and len(card.inputs[0].shape or ()) == 4
    if takes_images and PROCESSOR_FILE in located.files and not (card.image or card.uses_processor):
        recipe, _ = _call(located, save_image_processor, beside, folder, trust_code)
        return replace(card, image=recipe, uses_processor=recipe is None)
    if "sampling_rate" in read_settings(beside / PROCESSOR_FILE):
        audio, features = _call(located, save_feature_extractor, beside, folder, trust_code)
        if set(_names(card.inputs)) <= set(_names(features)):
            return _with_symbols(replace(card, audio=audio), located, folder, trust_code)
    return card


def with_edits(
    card: ModelCard, source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool
) -> ModelCard:
    """The card of one of np's exports, as the files beside it now have it. They are copied to `folder`."""
    beside = located.folder
    copy_companions(beside, folder)
    if card.task in _HAS_CLASSES:
        card = replace(card, labels=_labels_beside(card, beside) or card.labels)
    if source.preprocess:
        return card
    if card.text:
        return replace(card, text=_edited_text(card.text, tokenizing(source, located, folder, trust_code)[0], beside))
    if (card.image or card.uses_processor) and PROCESSOR_FILE in located.files:
        recipe, _ = _call(located, save_image_processor, beside, folder, trust_code)
        if recipe and card.image:
            recipe = replace(recipe, layout=card.image.layout)
        return replace(card, image=recipe, uses_processor=recipe is None)
    if card.audio and PROCESSOR_FILE in located.files:
        return replace(card, audio=_call(located, save_feature_extractor, beside, folder, trust_code)[0])
    return card


def _copy_sentence_modules(located: LocatedModel, folder: Path) -> None:
    """sentence-transformers applies these itself to the tokens that an ONNX model gives."""
    copy_companions(located.folder, folder, (MODULES_FILE, "config_sentence_transformers.json"))


def _with_symbols(card: ModelCard, located: LocatedModel, folder: Path, trust_code: bool) -> ModelCard:
    if card.task is not Task.SPEECH_CTC or not any(matches(name, VOCABULARY_FILES) for name in located.files):
        return card
    return replace(card, labels=_call(located, save_ctc_symbols, located.folder, folder, trust_code))


def _edited_text(before: Tokenizing, now: Tokenizing, beside: Path) -> Tokenizing:
    """`now` is what the tokenizer's files say. A length that the user chose stays until they state another."""
    if before.stated_length is None:  # such a card does not say where its length came from
        length = min(filter(None, (before.max_length, now.max_length)), default=None)
    else:
        length = before.max_length if now.stated_length == before.stated_length else now.max_length
    return replace(
        now,
        max_length=length,
        lower_case=now.lower_case if (beside / SENTENCE_FILE).is_file() else before.lower_case,
        padding_is_exact=before.padding_is_exact and now.pad_left == before.pad_left,
        token_outputs=before.token_outputs,
    )


def pretrained_for_images(
    card: ModelCard, source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool
) -> ModelCard:
    recipe = source.preprocess
    if isinstance(recipe, TextPreprocess):
        raise InputError("`preprocess` describes text, and the model reads images.", "Remove it.", source.path)
    config = read_settings(located.folder / "config.json")
    config = config.get("vision_config") or config.get("encoder") or config
    stated = source.shapes.get("pixel_values", ())[2:]
    side = config.get("image_size", 224)
    size = stated if stated and all(isinstance(each, int) and each > 0 for each in stated) else None
    size = size or (tuple(side) if isinstance(side, list) else (side, side))
    channels, uses_processor = config.get("num_channels", 3), False
    if recipe:
        size = (recipe.size,) * 2 if isinstance(recipe.size, int) else recipe.size or size
        port = Port("pixel_values", "float32", ("batch", channels, *size))
        recipe = complete(recipe, port)
    elif PROCESSOR_FILE in located.files:
        recipe, shape = save_image_processor(located.folder, folder, trust_code)
        uses_processor = recipe is None
        if not (recipe and recipe.size is None):
            # A side of None: the processor keeps each image's proportions.
            size = ("height", "width") if None in shape else tuple(filter(None, shape[1:]))
        if stated and not fits([each for each in stated if isinstance(each, int)], size):
            problem = f"`shapes` asks for images of {list(stated)}, and the model's processor makes {list(size)}."
            raise InputError(problem, "Use the processor's size, or give a `preprocess` block too.", source.path)
    inputs = (Port("pixel_values", "float32", ("batch", channels, *size)),)
    return replace(card, inputs=inputs, image=recipe, uses_processor=uses_processor)


def tokenizing(source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool) -> tuple[Tokenizing, bool]:
    text, has_segments = _call(located, save_tokenizer, located.tokenizer or located.folder, folder, trust_code)
    limit = position_limit(read_settings(located.folder / "config.json"))
    wanted = source.preprocess.max_length if isinstance(source.preprocess, TextPreprocess) else None
    lengths = [shape[1] for shape in source.shapes.values() if len(shape) == 2 and isinstance(shape[1], int)]
    if limit and (longest := max([wanted or 0, *lengths])) > limit:
        problem = f"The model has positions for {limit} tokens, not {longest}."
        raise InputError(problem, "Lower `max_length`, or the length under `shapes`.", source.path)
    own = min(filter(None, (text.max_length, limit)), default=None)
    return replace(text, max_length=wanted or own, stated_length=own or 0), has_segments


def _call(located: LocatedModel, save: Callable[[Path, Path, bool], Saved], *arguments: Path | bool) -> Saved:
    """transformers imports PyTorch wherever it can, which a run on an ONNX file must never do."""
    if located.kind is not ModelKind.ONNX:
        return save(*arguments)  # type: ignore[arg-type]
    with Worker(save, *arguments) as worker:
        return worker.call(copy)


def pinned(card: ModelCard, source: ModelSource) -> ModelCard:
    inputs, sizes = pin_ports(card.inputs, source.shapes)
    wanted = source.preprocess.max_length if isinstance(source.preprocess, TextPreprocess) else None
    for port in inputs:
        if wanted and wanted > (fixed_size(port, 1) or wanted):
            problem = f"`max_length` is {wanted}, and the model takes {describe(port)}."
            raise InputError(problem, "Lower it, or leave it out.", source.path)
    return replace(card, inputs=inputs, outputs=tuple(with_sizes(port, sizes) for port in card.outputs))


def _names(ports: Sequence[Port]) -> list[str]:
    return [port.name for port in ports]


def _labels_beside(card: ModelCard, folder: Path) -> tuple[str, ...]:
    """The class names in the config.json beside a graph, in the order of the graph's scores."""
    count = replace(card, labels=()).class_count if card.task in _MAY_CLASSIFY else None
    return label_names(read_settings(folder / "config.json").get("id2label") or {}, count)
