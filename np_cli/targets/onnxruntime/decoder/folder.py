"""What a decoder's folder holds besides its graph: the card, and the settings that onnxruntime-genai loads it by."""

import json
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from np_cli.data.card import MODEL_FILE, ModelCard, copy_companions, write_card
from np_cli.data.descriptions import Task
from np_cli.data.reader import ports_of
from np_cli.errors import InputError
from np_cli.models.decoder import LOGITS, MASK, PAST, PRESENT, TOKENS
from np_cli.models.onnx.files import input_specs, load_graph, output_specs, save_graph
from np_cli.targets.onnxruntime.decoder.cache import attention_nodes
from np_cli.targets.onnxruntime.decoder.padding import accept_any_padding
from np_cli.targets.onnxruntime.decoder.session import GENAI_FILE


@dataclass(frozen=True)
class GenaiSettings:
    context: int
    vocabulary: int
    hidden_size: int
    start_id: int
    end_ids: tuple[int, ...]
    pad_id: int
    search: dict[str, bool | int | float]  # the model's own choices for sampling


def describe_graph(model: ir.Model, generation: GenaiSettings, folder: Path) -> None:
    inputs, outputs = ports_of(input_specs(model)), ports_of(output_specs(model))
    write_card(ModelCard(inputs, outputs, Task.TEXT_GENERATION), folder)
    layers = attention_nodes(model)
    cache_shape = layers[0].outputs[1].shape
    assert cache_shape is not None
    decoder = {
        "filename": MODEL_FILE,
        # The mask grows with every token, so each plan of memory would serve one step.
        "session_options": {"provider_options": [], "enable_mem_pattern": False},
        "head_size": cache_shape[3],
        "hidden_size": generation.hidden_size,
        "num_attention_heads": layers[0].attributes.get_int("num_heads"),
        "num_key_value_heads": layers[0].attributes.get_int("kv_num_heads"),
        "num_hidden_layers": len(layers),
        "inputs": {
            "input_ids": TOKENS,
            "attention_mask": MASK,
            "past_key_names": f"{PAST}.%d.key",
            "past_value_names": f"{PAST}.%d.value",
        },
        "outputs": {
            "logits": LOGITS,
            "present_key_names": f"{PRESENT}.%d.key",
            "present_value_names": f"{PRESENT}.%d.value",
        },
    }
    settings = {
        "model": {
            "type": "decoder",  # the library refuses a family that it has not heard of, and the graph needs none
            "bos_token_id": generation.start_id,
            "eos_token_id": generation.end_ids,
            "pad_token_id": generation.pad_id,
            "context_length": generation.context,
            "vocab_size": generation.vocabulary,
            "decoder": decoder,
        },
        "search": {"max_length": generation.context, "past_present_share_buffer": True, **generation.search},
    }
    (folder / GENAI_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def adopt(graph: Path, folder: Path) -> None:
    """Takes in a decoder that np exported before, with only the files that belong to it."""
    if not (graph.parent / GENAI_FILE).is_file():
        fix = "Copy the whole folder that `np export` wrote, or give np the Hugging Face checkpoint."
        raise InputError(f"A language model's graph needs its {GENAI_FILE} beside it.", fix, str(graph))
    model = load_graph(graph)
    accept_any_padding(model)
    save_graph(model, folder / MODEL_FILE)
    copy_companions(graph.parent, folder)


def start_token(folder: Path) -> int:
    return int(json.loads((folder / GENAI_FILE).read_bytes())["model"]["bos_token_id"])
