"""The step's proof of its own output, read back by the libraries that users will load it with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig

from np_cli.engines.checkpoint.integers import dequantized_model, dequantizing_weights, integer_layers
from np_cli.engines.checkpoint.reading import read_config, stored_tensors
from np_cli.engines.checkpoint.skeleton import auto_class, empty_model
from np_cli.engines.llm.output import Output, checksum
from np_cli.engines.llm.source import Source
from np_cli.engines.llm.streams import Sample
from np_cli.engines.models.loading import loading
from np_cli.errors import StepError
from np_cli.numerics.error_measures import kl_divergences

WHOLE_MODEL_BYTES = 2 * 10**9  # in float32; a larger model is never loaded whole
_COMPARED_TOKENS = 128
_REPORT = "Please report this, with the model's config.json."


@dataclass(frozen=True)
class Comparison:
    """Of the output's next-token predictions with the input's."""

    tokens: int
    kld: float
    agreement: float


def check_tensors(folder: Path, source: Source, output: Output, checksums: Mapping[str, tuple[float, float]]) -> None:
    """No weight is missing, and compressed-tensors decompresses each layer to what the walk measured."""
    model = empty_model(folder, trust_code=source.model.is_custom_code())
    dequantizing_weights(model, folder).require(model.state_dict())
    if not checksums:
        return
    decompress = _decompressor(folder)
    for layer, _ in source.survey.quantized.values():
        found = torch.tensor([checksum(decompress(name)) for name in output.stored_names(layer)], dtype=torch.float64)
        expected = torch.tensor(checksums[layer.name], dtype=torch.float64)
        if not (found.sum(dim=0) - expected).abs().max() <= 1e-5 * expected[1]:
            raise StepError(f"{layer.name} does not read back as it was quantized.", _REPORT)


def can_load_whole(source: Source, output: Output) -> bool:
    size = 4 * sum(parameter.numel() for parameter in source.model.parameters())
    return size <= WHOLE_MODEL_BYTES and not output.storage.only_vllm_reads


@torch.no_grad()
def compare_whole(folder: Path, source: Source, sample: Sample) -> Comparison:
    """transformers loads the folder, holds the weights that np reads from it, and runs it."""
    trust_code = source.model.is_custom_code()
    expected = _logits(dequantized_model(source.folder, trust_code=trust_code), sample, source.device)
    empty = empty_model(folder, trust_code=trust_code)
    with loading("the quantized model", folder):
        model, report = auto_class(empty.config).from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_code, output_loading_info=True
        )
    if report["missing_keys"]:
        raise StepError(f"transformers finds no {min(report['missing_keys'])} in the quantized model.", _REPORT)
    for parameter in model.parameters():  # experts come in their scales' type, which a GPU's kernels do not convert
        if parameter.ndim == 3 and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    found = _logits(model, sample, source.device)  # which also decompresses it
    weights, held = dequantizing_weights(empty, folder), model.state_dict()
    for name in empty.state_dict():
        # It multiplies experts' integers and scales in the scales' type, which may be bfloat16.
        if name in weights and not held[name].cpu().float().allclose(weights.read(name).float(), rtol=2**-7, atol=1e-7):
            raise StepError(f"transformers misreads {name} in the quantized model.", _REPORT)
    if not found.isfinite().all():
        raise StepError("The quantized model's output is not finite.", "Leave more layers in float.")
    kld = float(kl_divergences(expected.numpy(), found.numpy()).mean())
    return Comparison(len(found), max(kld, 0.0), float((found.argmax(dim=1) == expected.argmax(dim=1)).float().mean()))


def _logits(model: torch.nn.Module, sample: Sample, device: str) -> torch.Tensor:
    read = "decoder_input_ids" if "decoder_input_ids" in sample else "input_ids"
    cut = {read, *(() if read == "decoder_input_ids" else ("attention_mask",))}
    inputs = {
        name: (each[:1, :_COMPARED_TOKENS] if name in cut else each[:1]).to(device) for name, each in sample.items()
    }
    return model.to(device)(**inputs, use_cache=False).logits[0].float().cpu()


def _decompressor(folder: Path) -> Callable[[str], torch.Tensor]:
    settings = read_config(folder)["quantization_config"]
    schemes = QuantizationConfig.model_validate(settings).config_groups
    layers, stored = integer_layers(folder), stored_tensors(folder)

    def decompress(name: str) -> torch.Tensor:
        scheme = schemes[layers[name].group]
        compressor = BaseCompressor.get_value_from_registry(settings["config_groups"][layers[name].group]["format"])
        keys = {part: f"{name}.{part}" for part in ("weight", "weight_packed", "weight_scale", "weight_shape")}
        parts = {part: stored[key].read() for part, key in keys.items() if key in stored}
        return compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]

    return decompress
