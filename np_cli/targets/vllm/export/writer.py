"""Applies a mix from file to file. It holds a few rows of one tensor at a time, never the model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from np_cli.errors import InputError, StepError
from np_cli.formats.floats import FP8_TENSOR
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint import compressed
from np_cli.models.checkpoint.names import module_patterns
from np_cli.models.checkpoint.quantized import CACHE_SCALE, EncodedLayer
from np_cli.models.checkpoint.reading import read_config, stored_tensors
from np_cli.models.checkpoint.writing import PLEASE_REPORT, ShardWriter, write_side_files
from np_cli.progress import Progress, silent
from np_cli.search.export_formats import ServeCommand, refusal
from np_cli.search.kernels import ExportFormat, LayerKind
from np_cli.search.layout import AttentionKind, Split
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import PRECISIONS, Mode, Partition
from np_cli.search.source import FusedLayers, SourceCheckpoint
from np_cli.search.weights import MixWeights
from np_cli.summaries.search import Deployment
from np_cli.targets.vllm.export import quark
from np_cli.targets.vllm.export.contents import Contents, compressed_tensors_config, container_of
from np_cli.targets.vllm.serving import command_for_mix


def export_mix(
    weights: MixWeights,
    mix: Mix,
    destination: Path,
    format: ExportFormat,
    deployment: Deployment | None = None,
    progress: Progress = silent,
) -> ServeCommand:
    """`destination` is a new or empty folder. config.json is written last, so that no half-made export loads."""
    source = weights.source
    mix.check(source.layout)
    if reason := refusal(format, source.layout.groups, mix):
        raise InputError(f"The mix cannot be exported: {reason}.", "Choose the other format, or other modes.")
    command = command_for_mix(source.layout, mix, format, deployment or Deployment())
    if destination.is_dir() and any(destination.iterdir()):
        raise InputError("The folder is not empty.", "Choose a new or empty one.", str(destination))
    groups = [group for group in source.layout.groups if mix.mode_of(group) is not Mode.NATIVE]
    fused_layers, replaced = weights.quantized(mix), {key for group in groups for key in source.stored_keys(group)}
    kept = [layer for name, layer in source.encoded.items() if f"{name}.weight" not in replaced]
    biases = _stacked_biases(source) if format is ExportFormat.QUARK else []
    copied = [key for key in source.plain if key not in replaced and key not in biases]
    copied = [key for key in copied if not _is_cache_scale(source, key)]

    with ShardWriter(destination) as shards:
        writer = _MixWriter(weights, mix, format, shards)
        work = [
            *(partial(writer.copy, key) for key in copied),
            *(partial(writer.unstack_bias, key) for key in biases),
            *(partial(writer.keep, layer) for layer in kept),
            *(partial(writer.quantize, fused, mode) for fused, mode in fused_layers),
        ]
        for done, write in enumerate(work, 1):
            write()
            progress("exporting", done, len(work))
        quantization = writer.finish()

    quantized = [layer.name for fused, _ in fused_layers for layer in fused.layers]
    _check_complete(source, destination, quantized, copied)
    write_mix(mix, destination)
    config = read_config(source.folder)
    config.pop("quantization_config", None)
    write_side_files(source.folder, destination, config | quantization)
    return command


def _stacked_biases(source: SourceCheckpoint) -> list[str]:
    groups = (group for group in source.layout.groups if group.kind is LayerKind.INTERLEAVED_EXPERTS)
    keys = (f"{source.stack_name(matrix)}_bias" for group in groups for matrix in group.matrices)
    return [key for key in keys if key in source.plain]


def _is_cache_scale(source: SourceCheckpoint, key: str) -> bool:
    """Whether it is an FP8 source's KV cache scale, which is dropped with that source's `quantization_config`."""
    return source.storage.precision is not None and key in source.unloaded and bool(CACHE_SCALE.search(key))


def _check_complete(source: SourceCheckpoint, folder: Path, quantized: list[str], copied: list[str]) -> None:
    """Each tensor of the source is in the written files, as it was or as a quantized layer."""
    written = stored_tensors(folder)
    missing = {name for name in (*quantized, *source.encoded) if f"{name}.weight_scale" not in written}
    for key in copied:
        original = source.stored[key]
        if key not in written or (written[key].shape, written[key].dtype) != (original.shape, original.dtype):
            missing.add(key)
    if missing:
        raise StepError(f"{min(missing)} is missing from the export.", PLEASE_REPORT)


class _MixWriter:
    """Writes tensors, and notes for config.json what it wrote."""

    def __init__(self, weights: MixWeights, mix: Mix, format: ExportFormat, shards: ShardWriter) -> None:
        source = weights.source
        self._weights, self._source, self._mix, self._shards = weights, source, mix, shards
        self._is_quark = format is ExportFormat.QUARK
        self._quantized: dict[str, Precision] = {}
        self._native = {head.name} if (head := source.layout.head) else set()  # the files lack a tied head

    def copy(self, key: str) -> None:
        tensor = self._source.stored[key]
        self._shards.copy(key, tensor)
        name = key.removesuffix(".weight")
        if (len(tensor.shape) == 2 and name != key) or container_of(name) != name:
            self._native.add(container_of(name))

    def unstack_bias(self, key: str) -> None:
        stack, (container, _, leaf) = self._source.stored[key], key.removesuffix("_bias").rpartition(".")
        for expert in range(stack.shape[0]):
            self._shards.copy(f"{container}.{expert}.{leaf}.bias", stack.at(expert))

    def keep(self, layer: EncodedLayer) -> None:
        """A quantized layer keeps its numbers, under the export format's names."""
        precision = self._source.storage.precision
        assert precision is not None
        self._shards.copy(f"{layer.name}.weight", layer.weight)
        self._add_scale(f"{layer.name}.weight_scale", layer.scales(), precision.weights)
        if precision.is_static:
            self._add_scale(f"{layer.name}.input_scale", self._source.input_scale(layer))
        if precision.weights == FP8_TENSOR:  # both formats pair such weights with per-tensor inputs, dynamic or not
            precision = replace(precision, activations=FP8_TENSOR)
        self._quantized[container_of(layer.name)] = precision

    def quantize(self, fused: FusedLayers, mode: Mode) -> None:
        precision = PRECISIONS[mode]
        compression, format = compressed.Compression.usual(precision), precision.weights
        scales_in = [self._mix.input_scales[matrix.name] for matrix in fused.matrices if precision.is_static]
        input_scale = torch.tensor([max(scales_in)]) if scales_in else None
        for layer, pieces in zip(fused.layers, self._weights.encoded(fused, mode), strict=True):
            scales: list[torch.Tensor] = []
            rows = _packed_rows(compression, pieces, scales)
            first, key = next(rows), f"{layer.name}.{'weight' if self._is_quark else compression.weight_name}"
            self._shards.add_pieces(key, first.dtype, (layer.shape[0], first.shape[1]), chain([first], rows))
            beside = compression.beside_weight(
                layer.name, layer.shape, format.pack_scales(torch.cat(scales)), input_scale
            )
            for key, tensor in beside.items():
                shape = quark.scale_shape(format if key.endswith("weight_scale") else FP8_TENSOR)
                self._shards.add(key, tensor.reshape(shape) if self._is_quark and shape is not None else tensor)
            self._quantized[container_of(layer.name)] = precision

    def finish(self) -> dict[str, object]:
        """Adds the cache's scales, and gives the entry for config.json."""
        has_fp8_cache = self._mix.kv_cache is Mode.FP8
        writers = tuple(self._add_cache_scales()) if has_fp8_cache else ()
        if not self._quantized and not has_fp8_cache:
            return {}
        source = self._source
        floats = {key for key in source.unloaded if key in source.plain}
        matrices = [key for key in floats if len(source.plain[key].shape) > 1]
        native = (*sorted(self._native), *module_patterns(matrices, source.stored.keys() - floats))
        contents = Contents(self._source.layout.model_type, self._quantized, native, has_fp8_cache, writers)
        return {
            "quantization_config": quark.describe(contents) if self._is_quark else compressed_tensors_config(contents)
        }

    def _add_cache_scales(self) -> Iterator[str]:
        """Yields the layers that compute keys and values. vLLM reads no scale for latent attention."""
        layout = self._source.layout
        for attention in layout.attention:
            if attention.kind is not AttentionKind.GROUPED:
                continue
            group = next(
                group
                for group in layout.groups
                if (group.layer, group.partition) == (attention.layer, Partition.SELF_ATTN)
                and group.matrices[0].split is not Split.INPUTS
            )
            names = [layer.name for fused in self._source.fused_layers(group) for layer in fused.layers]
            separate = [name for name in names if name.endswith((".k_proj", ".v_proj"))]
            keys = quark.CACHE_SCALES if self._is_quark and separate else ("k_scale", "v_scale")
            for key, scale in zip(keys, self._mix.kv_scales[attention.name], strict=True):
                self._add_scale(f"{names[0].rpartition('.')[0]}.{key}", torch.tensor(scale))
            yield from separate or names

    def _add_scale(self, key: str, scales: torch.Tensor, format: Format = FP8_TENSOR) -> None:
        shape = quark.scale_shape(format) if self._is_quark else compressed.scale_shape(format)
        self._shards.add(key, format.pack_scales(scales if shape is None else scales.reshape(shape)))


def _packed_rows(
    compression: compressed.Compression, pieces: Iterator[tuple[torch.Tensor, ...]], scales: list[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Yields a layer's weight a few rows at a time, and appends those rows' scales to `scales`."""
    for levels, own in pieces:
        scales.append(own)
        yield compression.weight(levels)
