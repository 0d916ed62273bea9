"""From a checkpoint, float or quantized, to a checked decoder graph."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from transformers import AutoTokenizer, GenerationConfig

from np_cli.data.card import MODEL_FILE, TOKENIZER_FILE, copy_companions
from np_cli.errors import StepError
from np_cli.formats.schemes import ActivationMode
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.writing import write_json
from np_cli.models.language import DEFAULT_MAX_LENGTH
from np_cli.models.loading import loading
from np_cli.models.onnx.files import save_graph
from np_cli.progress import Progress, silent
from np_cli.summaries.graph_quantize import DecoderExport, LogitsCheck
from np_cli.targets.onnxruntime.decoder.cache import attach_cache, attention_nodes
from np_cli.targets.onnxruntime.decoder.check import (
    ROUNDING_ERROR,
    ReferenceLogits,
    TextOrigin,
    check_logits,
    random_text,
)
from np_cli.targets.onnxruntime.decoder.folder import GenaiSettings, describe_graph
from np_cli.targets.onnxruntime.decoder.join import join_linears
from np_cli.targets.onnxruntime.decoder.padding import accept_any_padding
from np_cli.targets.onnxruntime.decoder.running import open_decoder
from np_cli.targets.onnxruntime.decoder.tracing.graph import implementation, trace_graph
from np_cli.targets.onnxruntime.decoder.tracing.traced import unexportable
from np_cli.targets.onnxruntime.decoder.weights import LazyModel, Reading
from np_cli.targets.onnxruntime.integers import CheckpointLayer, IntegerLinear, quantized_modules, store_integers

LONGEST_CONTEXT = 2**18  # the graph holds the rotary angles of every position
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def export_decoder(
    checkpoint: Path, destination: Path, *, trust_code: bool = False, progress: Progress = silent
) -> tuple[DecoderExport, list[str]]:
    """Writes the graph, and all that np and onnxruntime-genai need beside it, into an existing folder."""
    progress("Tracing the model", 0, 0)
    source = LazyModel(checkpoint, trust_code=trust_code)
    layers, (generation, warnings) = source.integer_modules(), _generation(source)
    plain = trace_graph(source, generation.context)
    join_linears(plain, lambda name: layers[name].kind if name in layers else None)
    attach_cache(plain)
    accept_any_padding(plain)

    progress("Writing the graph", 0, 0)
    warnings += _copy_tokenizer(checkpoint, destination, trust_code)  # first, so that the graph's own card wins
    model = _write(plain, layers, generation, destination)
    schemes = Counter(module.scheme for module in quantized_modules(model).values())
    progress("Comparing the graph with the checkpoint", 0, 0)
    tokens = random_text(generation.vocabulary, generation.context)
    expected = ReferenceLogits.of(partial(_reference, source), TextOrigin.RANDOM, tokens)
    exact, rounded = check_logits(expected, open_decoder(destination)), None
    if any(not scheme.endswith(ActivationMode.FLOAT) for scheme in schemes):
        # Rounded activations would hide a small fault, so the same graph is also run without that rounding.
        with tempfile.TemporaryDirectory(prefix="np-") as scratch:
            _write(plain, {name: _unrounded(layer) for name, layer in layers.items()}, generation, Path(scratch))
            exact, rounded = check_logits(expected, open_decoder(Path(scratch))), exact
    _require_equal(exact, rounded, expected)

    attention = attention_nodes(model)
    rotary = sum("do_rotary" in node.attributes for node in attention)
    summary = DecoderExport(len(model.graph), len(attention), rotary, generation.context, dict(schemes), exact, rounded)
    return summary, warnings


def _write(plain: ir.Model, layers: Mapping[str, CheckpointLayer], generation: GenaiSettings, folder: Path) -> ir.Model:
    model = plain.clone()
    store_integers(model, layers)
    save_graph(model, folder / MODEL_FILE)
    describe_graph(model, generation, folder)
    return model


def _unrounded(layer: CheckpointLayer) -> CheckpointLayer:
    return replace(layer, read=lambda: IntegerLinear(layer.read().weight, ActivationMode.FLOAT))


def _reference(source: LazyModel, tokens: np.ndarray) -> np.ndarray:
    """By the model's own attention, masks and experts."""
    with torch.inference_mode(), implementation(source.model, "eager"), Reading(source):
        ids = torch.from_numpy(tokens)
        logits = source.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    source.read.cache_clear()
    return logits.numpy()


def _require_equal(exact: LogitsCheck, rounded: LogitsCheck | None, expected: ReferenceLogits) -> None:
    if not np.isfinite(expected.logits).all():
        raise StepError("The checkpoint's own logits are not finite.", "Check that its weights are whole.")
    if not exact.error <= ROUNDING_ERROR:
        raise unexportable("", f"computes something that the graph misses: their logits differ by {exact.error:.1%}")
    if rounded and not np.isfinite(rounded.error):
        raise StepError("With integer activations, the graph's logits are not finite.", "Use an A16 scheme.")


def _generation(source: LazyModel) -> tuple[GenaiSettings, list[str]]:
    config, folder = source.model.config.get_text_config(), source.folder
    own = GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").is_file() else None

    def ids(name: str) -> list[int]:
        found = (getattr(holder, name, None) for holder in (own, config, source.model.config))
        listed: int | list[int] = next((each for each in found if each is not None), [])
        return [each for each in (listed if isinstance(listed, list) else [listed]) if 0 <= each < config.vocab_size]

    ends = ids("eos_token_id") or [0]
    positions = getattr(config, "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
    generation = GenaiSettings(
        min(positions, LONGEST_CONTEXT),
        config.vocab_size,
        config.hidden_size,
        (ids("bos_token_id") or ends)[0],
        tuple(ends),
        (ids("pad_token_id") or ends)[0],
        {name: value for name in _SAMPLING if (value := getattr(own, name, None)) is not None},
    )
    shortened = f"The graph reads {LONGEST_CONTEXT} tokens at most, where the checkpoint reads {positions}."
    return generation, [shortened] * (positions > LONGEST_CONTEXT)


def _copy_tokenizer(checkpoint: Path, destination: Path, trust_code: bool) -> list[str]:
    copy_companions(checkpoint, destination)
    config = read_config(checkpoint)
    config.pop("quantization_config", None)  # it describes files that are not here
    write_json(destination / "config.json", config)
    if all((destination / name).is_file() for name in (TOKENIZER_FILE, "tokenizer_config.json")):
        return []
    if not any(destination.glob("tokenizer*")) and not any(destination.glob("vocab.*")):
        return ["The checkpoint has no tokenizer, so the graph cannot be given text."]
    with loading("the tokenizer", checkpoint):  # onnxruntime-genai reads only the newer format
        AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=trust_code).save_pretrained(destination)
    return []
