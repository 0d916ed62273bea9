"""A vision-language model's inputs for images with text, made by its own processor."""

import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.data.conversations import Conversation, image_table, read_conversations
from np_cli.data.descriptions import DataSource
from np_cli.data.formats import DataFormat, list_files
from np_cli.data.side_files import CONFIG_FILE, read_settings
from np_cli.data.windows import Share
from np_cli.errors import InputError, first_line
from np_cli.models.loading import loading

if TYPE_CHECKING:
    import torch
    from PIL import Image


def shows_images(folder: Path, source: DataSource) -> bool:
    """Whether the model reads images, and the data set has some."""
    if "vision_config" not in read_settings(folder / CONFIG_FILE):
        return False
    kind = list_files(source.path)[0]
    return kind is DataFormat.IMAGES or (kind is DataFormat.TABLE and image_table(source.path) is not None)


def image_samples(
    folder: Path, source: DataSource, count: int, text_tokens: int, share: Share, trust_code: bool
) -> Iterator[dict[str, "torch.Tensor"]]:
    """The first `count` conversations, or all if that is negative. Each ends `text_tokens` after its last image."""
    from transformers import AutoProcessor

    with loading("the processor", folder):
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_code, backend="pil")
    files = list_files(source.path)[1]
    if not next(read_conversations(source.path, files, source.columns), None):
        raise InputError("The data set holds no samples.", "Add some, or check the path.", str(source.path))
    if share == "calibration":
        quarter = max(1, sum(1 for _ in read_conversations(source.path, files, source.columns)) // 4)
        count = quarter if count < 0 else min(count, quarter)
    for conversation in islice(read_conversations(source.path, files, source.columns), None if count < 0 else count):
        inputs = _processed(processor, conversation)
        tokens = inputs["input_ids"]
        marks = (tokens[0] == getattr(processor, "image_token_id", -1)).nonzero()
        end = (int(marks[-1]) + 1 if len(marks) else tokens.shape[1] * bool(conversation.images)) + text_tokens
        yield {name: each[:, :end] if each.shape == tokens.shape else each for name, each in inputs.items()}


def _processed(processor: Any, conversation: Conversation) -> dict[str, "torch.Tensor"]:
    images = [_open(image, conversation.where) for image in conversation.images]
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in conversation.turns]
    if not (asking := next((each for each in messages if each["role"] == "user"), None)):
        raise InputError(
            "The conversation has no turn of the user's.", "Add one, or remove the row.", conversation.where
        )
    asking["content"] = [*({"type": "image", "image": image} for image in images), *asking["content"]]
    try:
        if processor.chat_template:
            inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        else:
            text = processor.image_token * len(images) + "\n".join(text for _, text in conversation.turns)
            inputs = processor(text=[text], images=images or None, return_tensors="pt")
    except Exception as error:  # processors and their templates share no narrower base
        problem = f"The model's processor refuses this sample: {first_line(error)}"
        raise InputError(problem, "Change it, or remove it.", conversation.where) from error
    return {"input_ids": inputs["input_ids"], **inputs}


def _open(image: Path | bytes, where: str) -> "Image.Image":
    from np_cli.data.image_files import load_image

    try:
        if isinstance(image, Path):
            return load_image(image)
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(image)
            return load_image(Path(file.name))
    except InputError as error:
        raise InputError(error.problem, "Correct the image or its path, or remove the sample.", where) from error
