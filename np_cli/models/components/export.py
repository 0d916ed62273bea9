"""An encoder-decoder model as encoder.onnx and decoder.onnx, checked against the PyTorch model that they came from."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from transformers import PreTrainedModel

from np_cli.data.card import Component, ModelCard
from np_cli.data.reader import named_axes, ports_of
from np_cli.data.samples import Batch, Tensors
from np_cli.errors import InputError
from np_cli.models.components.generator import CROSS, DECODER, ENCODER, LOGITS, PAST, PRESENT, TOKENS, limited_to
from np_cli.models.components.loading import open_pipeline, pipeline_placement
from np_cli.models.components.torch_model import Function, cache_names, decoder_function, encoder_function
from np_cli.models.export import as_tensors, example_batches
from np_cli.models.fidelity import MIN_EXPORT_SNR, Fidelity
from np_cli.models.onnx.files import input_specs, load_graph, output_specs, save_graph
from np_cli.models.onnx.modules import label_modules
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.prepare import Prepared
from np_cli.models.program.conversion import Conversion
from np_cli.models.program.to_onnx import DynamicAxes, capture
from np_cli.progress import Progress

STATES, MASK = "last_hidden_state", "attention_mask"
_TRACED_TOKENS, _TRACED_PAST = 3, 4
_CHECKED_CALLS = (0, 2, 3, 6)  # where the decoder's calls begin and end: with no cache, a step, and several tokens
_GENERATED_TOKENS = 8
_EXPORT_YOURSELF = "Export it yourself, and give np the .onnx files as `components`."
_MIN_ROUNDED_SNR = 3.0  # integer kernels round their inputs, and random ones overflow fixed ranges


@dataclass(frozen=True)
class _Reference:
    """What PyTorch computes without a cache."""

    batch: Batch
    tokens: np.ndarray
    outputs: Tensors


def export_encoder_decoder(
    model: PreTrainedModel,
    card: ModelCard,
    folder: Path,
    convert: Conversion,
    device: str,
    progress: Progress,
    put_integers: Callable[[ir.Model], object] | None = None,
) -> tuple[ModelCard, Prepared]:
    """The completed card, and the check's result. `put_integers` changes each graph once it has passed in float."""
    vocabulary = model.get_input_embeddings().weight.shape[0] if card.text else 0
    traced, *checked = example_batches(card.inputs, card, vocabulary)
    references = [_reference(model, batch) for batch in checked]
    generated = _generate(model, card, checked[0])

    names = [port.name for port in card.inputs]
    axes = {port.name: named_axes(port) for port in card.inputs}
    encode, inputs = encoder_function(model.forward, names), as_tensors(traced.inputs)
    with torch.no_grad():
        states, *cross = encode(**inputs)
    if not cross:
        raise InputError("The model keeps no cross-attention keys and values in transformers' cache.", _EXPORT_YOURSELF)
    layers = len(cross) // 2
    step, step_axes = _decoder_inputs(card, inputs, cross)
    decode = decoder_function(model.forward, list(step), states.shape[-1])

    def write(name: str, function: Function, example: Mapping[str, torch.Tensor], axes: DynamicAxes) -> Component:
        progress(f"Exporting the {name}", int(name == DECODER), 3)
        outputs = [STATES, *cache_names(CROSS, layers)] if name == ENCODER else [LOGITS, *cache_names(PRESENT, layers)]
        model.forward = function  # not a wrapper, so that the modules keep the names that users know
        try:
            program = capture(model, example, axes)
        finally:
            del model.forward
        program.graph.eliminate_dead_code()
        graph = convert(program, outputs, axes, name)
        RemoveUnusedNodesPass()(graph)  # and with them, the other component's weights
        component = Component(name, ports_of(input_specs(graph)), ports_of(output_specs(graph)))
        save_graph(graph, folder / component.file)
        return component

    components = write(ENCODER, encode, inputs, axes), write(DECODER, decode, step, step_axes)
    card = replace(card, components=components, outputs=components[1].outputs[:1])
    progress("Checking the export", 2, 3)
    snr = _check(card, folder, references, device, MIN_EXPORT_SNR)
    pipeline, first = open_pipeline(folder, device, limited_to(card, _GENERATED_TOKENS)), replace(checked[0], size=1)
    warnings = []
    if (ours := list(pipeline.run(first).tokens[0])) != generated:
        warnings.append(
            f"On a random input np generates the tokens {ours}, and transformers' greedy search {generated}. "
            "The graphs are right, so generation_config.json may hold a rule that np does not apply."
        )
    if put_integers:
        for component in components:
            graph = load_graph(folder / component.file)
            label_modules(graph)
            put_integers(graph)
            save_graph(graph, folder / component.file)
        snr = _check(card, folder, references, device, _MIN_ROUNDED_SNR)
    return card, Prepared(card.task, snr, pipeline_placement(folder, pipeline, first, device).device, tuple(warnings))


def _decoder_inputs(
    card: ModelCard, given: Mapping[str, torch.Tensor], cross: Sequence[torch.Tensor]
) -> tuple[dict[str, torch.Tensor], DynamicAxes]:
    varies = card.text is not None or bool(named_axes(card.inputs[0]).keys() - {0})
    inputs = {TOKENS: torch.ones((2, _TRACED_TOKENS), dtype=torch.long)}
    axes = {TOKENS: {0: "batch", 1: "tokens"}}

    def two_rows(tensor: torch.Tensor) -> torch.Tensor:  # the encoder's batch may be pinned; the decoder's never is
        return torch.cat([tensor[:1]] * 2).contiguous()

    if MASK in given:
        inputs[MASK], axes[MASK] = two_rows(given[MASK]), {0: "batch"} | ({1: "sequence"} if varies else {})
    source = {2: "sequence" if card.text else "encoded"} if varies else {}
    for name, tensor in zip(cache_names(CROSS, len(cross) // 2), cross, strict=True):
        inputs[name], axes[name] = two_rows(tensor), {0: "batch"} | source
    for name, tensor in zip(cache_names(PAST, len(cross) // 2), cross, strict=True):
        inputs[name] = torch.cat([two_rows(tensor[:, :, :1])] * _TRACED_PAST, dim=2)
        axes[name] = {0: "batch", 2: "past"}
    return inputs, axes


def _check(card: ModelCard, folder: Path, references: Sequence[_Reference], device: str, min_snr: float) -> float:
    sessions = {each.name: OnnxSession(folder / each.file, device) for each in card.components}
    fidelity = Fidelity()
    for reference in references:
        fidelity.update(reference.outputs, _in_steps(card, sessions, reference), reference.batch)
    return fidelity.require_match(min_snr, _EXPORT_YOURSELF)


def _in_steps(card: ModelCard, sessions: Mapping[str, OnnxSession], reference: _Reference) -> Tensors:
    tensors = {**reference.batch.inputs, **sessions[ENCODER].run(reference.batch.inputs)}
    for name in [name for name in tensors if name.startswith(CROSS)]:
        tensors[name.replace(CROSS, PAST)] = tensors[name][:, :, :0]
    logits = []
    for start, end in pairwise(_CHECKED_CALLS):
        tensors[TOKENS] = reference.tokens[:, start:end]
        outputs = sessions[DECODER].run({port.name: tensors[port.name] for port in card.components[1].inputs})
        logits.append(outputs.pop(LOGITS))
        tensors |= {name.replace(PRESENT, PAST): cached for name, cached in outputs.items()}
    return {STATES: tensors[STATES], LOGITS: np.concatenate(logits, axis=1)}


@torch.no_grad()
def _reference(model: PreTrainedModel, batch: Batch) -> _Reference:
    vocabulary = model.get_output_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(min(5, vocabulary - 1), vocabulary, (batch.size, _CHECKED_CALLS[-1]))
    outputs = model(**as_tensors({**batch.inputs, TOKENS: tokens}), use_cache=False, return_dict=True)
    return _Reference(
        batch, tokens, {STATES: outputs.encoder_last_hidden_state.numpy(), LOGITS: outputs.logits.numpy()}
    )


def _generate(model: PreTrainedModel, card: ModelCard, batch: Batch) -> list[int]:
    """The first sample's first tokens, by transformers itself."""
    rules = limited_to(card, _GENERATED_TOKENS).generation
    assert rules is not None
    options: dict[str, object] = {"max_length": rules.max_length, "max_new_tokens": None}
    if "force_unique_generate_call" in inspect.signature(model.generate).parameters:  # Whisper's, in one window
        options = {"max_new_tokens": rules.max_length - len(rules.prompt), "force_unique_generate_call": True}
    first = {name: tensor[:1] for name, tensor in as_tensors(batch.inputs).items()}
    options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": False}
    return model.generate(**first, **options)[0].tolist()
