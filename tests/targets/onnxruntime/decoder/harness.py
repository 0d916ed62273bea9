"""Tiny checkpoints, their graphs, and transformers as the judge of them."""

import json
from collections import Counter

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import WEIGHT_INTEGERS, int8_activations
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode
from np_cli.models.checkpoint.compressed import Compression, quantization_config
from np_cli.models.decoder import TokenSamples
from np_cli.models.onnx.files import load_graph
from np_cli.models.onnx.modules import members
from np_cli.quantize.graph import driver, sensitivity
from np_cli.search.graph.automatic import MixSearch
from np_cli.steps import graph_quantize
from np_cli.targets.onnxruntime.decoder.export import export_decoder
from np_cli.targets.onnxruntime.decoder.quantizer import DecoderQuantizer
from tests.tiny_language_models import random_tokens

TOKENS = random_tokens(2, 40).numpy()


def exported(checkpoint):
    folder = checkpoint.with_name(f"{checkpoint.name}-graph")
    folder.mkdir()
    return folder, export_decoder(checkpoint, folder)[0]


def transformers_logits(checkpoint, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.from_numpy(tokens)).logits.numpy()


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def operators(folder):
    return Counter(node.op_type for node in load_graph(folder / "model.onnx").graph)


def module_ids(folder):
    return {member.name: member.id for node in load_graph(folder / "model.onnx").graph for member in members(node)}


def size(folder):
    return (folder / "model.onnx").stat().st_size


def integers(bits, granularity, group_size=None, mode=ActivationMode.FLOAT, activation_granularity=None):
    is_static = mode is ActivationMode.STATIC
    activations = activation_granularity and int8_activations(activation_granularity, is_static=is_static)
    return Precision(Format(WEIGHT_INTEGERS[bits], granularity, group_size), activations, is_static)


def round_checkpoint(folder, precision_of):
    """In place, with bfloat16 scales of both signs. Returns each layer's integers and scales."""
    tensors, layers, groups = load_file(folder / "model.safetensors"), {}, {}
    for name in [
        key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.ndim == 2 and "layers" in key
    ]:
        if name.endswith("gate") or (precision := precision_of(name)) is None:
            continue
        weight, format = tensors.pop(f"{name}.weight"), precision.weights
        blocks, top = weight.unflatten(1, (-1, format.group_size or weight.shape[1])), 2 ** (format.bits - 1) - 1
        reach = blocks.abs().amax().reshape(1, 1) if format.granularity is Granularity.TENSOR else blocks.abs().amax(2)
        scales = (reach / top).bfloat16().float()
        scales[1::2] *= -1
        values = (blocks / scales[..., None]).round().clamp(-top, top).flatten(1).to(torch.int8)
        input_scale = torch.tensor([0.125]) if precision.is_static else None
        layers[name], compression = (values, scales), Compression(precision, is_packed=True)
        tensors |= compression.tensors(name, values, scales, input_scale)
        groups.setdefault(compression, []).append(name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config(list(groups.items()), [])
    (folder / "config.json").write_text(json.dumps(config))
    return layers


def quantize_decoder(source, folder, settings, windows=None):
    samples = TokenSamples.of(source, windows)
    search = MixSearch(timed_on=None if windows is None else samples.one_token())
    return driver.quantize(
        DecoderQuantizer.open(source / "model.onnx", settings), folder / "model.onnx", samples, search
    )


def list_modules(source, settings, searched):
    return graph_quantize.list_modules(DecoderQuantizer.open(source / "model.onnx", settings), searched)


def analyze_sensitivity(source, settings, windows, metric, count):
    quantizer = DecoderQuantizer.open(source / "model.onnx", settings)
    return sensitivity.analyze_sensitivity(quantizer, TokenSamples.of(source, windows), metric, count)
