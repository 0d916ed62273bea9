"""Applies a mix from file to file. It holds a few rows of one tensor at a time, never the model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from np_cli.errors import InputError, StepError
from np_cli.formats.floats import E4M3, FP8_TENSOR
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint import compressed
from np_cli.models.checkpoint.names import module_patterns
from np_cli.models.checkpoint.quantized import CACHE_SCALE, EncodedLayer, small_float_layers
from np_cli.models.checkpoint.reading import read_config, stored_tensors
from np_cli.models.checkpoint.writing import PLEASE_REPORT, ShardWriter, write_side_files
from np_cli.progress import Progress, silent
from np_cli.search.export_formats import Exported, ExportFormat, refusal
from np_cli.search.layout import AttentionKind, Split
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import FP6_WARNING, PRECISIONS, Mode, Partition
from np_cli.search.source import FusedLayers, SourceCheckpoint, SourceLayer
from np_cli.targets.vllm.export import quark
from np_cli.targets.vllm.export.contents import Contents, compressed_tensors_config, container_of


def export_mix(
    checkpoint: Path,
    mix: Mix,
    destination: Path,
    format: ExportFormat,
    progress: Progress = silent,
    trust_code: bool = False,
) -> Exported:
    """`destination` is a new or empty folder. config.json is written last, so that no half-made export loads."""
    source = SourceCheckpoint(checkpoint, trust_code)
    mix.check(source.layout)
    if reason := refusal(format, source.layout, mix):
        raise InputError(f"The mix cannot be exported: {reason}.", "Choose the other format, or other modes.")
    if destination.is_dir() and any(destination.iterdir()):
        raise InputError("The folder is not empty.", "Choose a new or empty one.", str(destination))
    groups = [group for group in source.layout.groups if mix.mode_of(group) is not Mode.NATIVE]
    fused_layers = [(fused, mix.mode_of(group)) for group in groups for fused in source.fused_layers(group)]
    replaced = {key for group in groups for key in source.stored_keys(group)}
    kept = [layer for name, layer in source.encoded.items() if f"{name}.weight" not in replaced]
    copied = [key for key in source.plain if key not in replaced and not _is_cache_scale(source, key)]

    with ShardWriter(destination) as shards:
        writer = _MixWriter(source, mix, format, shards)
        work = [
            *(partial(writer.copy, key) for key in copied),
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
    config = read_config(checkpoint)
    config.pop("quantization_config", None)
    write_side_files(checkpoint, destination, config | quantization)
    flags = ("--kv-cache-dtype", "fp8") if mix.kv_cache is Mode.FP8 else ()
    return Exported(shards.size_bytes, flags, (FP6_WARNING,) if Mode.MXFP6_E2M3 in mix.used_modes else ())


def _is_cache_scale(source: SourceCheckpoint, key: str) -> bool:
    """Whether it is an FP8 source's KV cache scale, which is dropped with that source's `quantization_config`."""
    return source.storage.precision is not None and key in source.unloaded and bool(CACHE_SCALE.search(key))


def _check_complete(source: SourceCheckpoint, folder: Path, quantized: list[str], copied: list[str]) -> None:
    """Each tensor of the source is in the written files, as it was or as a quantized layer."""
    written = stored_tensors(folder)
    missing = {*quantized, *source.encoded} - small_float_layers(written).keys()
    for key in copied:
        original = source.stored[key]
        if key not in written or (written[key].shape, written[key].dtype) != (original.shape, original.dtype):
            missing.add(key)
    if missing:
        raise StepError(f"{min(missing)} is missing from the export.", PLEASE_REPORT)


class _MixWriter:
    """Writes tensors, and notes for config.json what it wrote."""

    def __init__(self, source: SourceCheckpoint, mix: Mix, format: ExportFormat, shards: ShardWriter) -> None:
        self._source, self._mix, self._shards = source, mix, shards
        self._is_quark = format is ExportFormat.QUARK
        self._quantized: dict[str, Precision] = {}
        self._native = {head.name} if (head := source.layout.head) else set()  # the files lack a tied head

    def copy(self, key: str) -> None:
        tensor = self._source.stored[key]
        self._shards.copy(key, tensor)
        name = key.removesuffix(".weight")
        if (len(tensor.shape) == 2 and name != key) or container_of(name) != name:
            self._native.add(container_of(name))

    def keep(self, layer: EncodedLayer) -> None:
        """An FP8 layer keeps its numbers, under the export format's names."""
        precision = self._source.storage.precision
        assert precision is not None
        self._shards.copy(f"{layer.name}.weight", layer.weight)
        self._add_scale(f"{layer.name}.weight_scale", layer.scales(), precision.weights)
        if precision.is_static:
            self._add_scale(f"{layer.name}.input_scale", self._source.input_scale(layer.name))
        if precision.weights == FP8_TENSOR:  # both formats pair such weights with per-tensor inputs, dynamic or not
            precision = replace(precision, activations=FP8_TENSOR)
        self._quantized[container_of(layer.name)] = precision

    def quantize(self, fused: FusedLayers, mode: Mode) -> None:
        precision, shared = PRECISIONS[mode], fused.shared_scale(mode)
        format = precision.weights
        row_bytes = fused.matrices[0].inputs * format.bits // 8
        dtype = torch.float8_e4m3fn if format.element == E4M3 else torch.uint8
        weight_name = "weight" if self._is_quark else compressed.Compression.usual(precision).weight_name
        for layer in fused.layers:
            scales: list[torch.Tensor] = []
            key = f"{layer.name}.{weight_name}"
            self._shards.add_pieces(key, dtype, (layer.rows, row_bytes), _packed_rows(layer, format, shared, scales))
            self._add_scale(f"{layer.name}.weight_scale", torch.cat(scales) if shared is None else shared, format)
            if precision.is_static:
                widest = max(self._mix.input_scales[matrix.name] for matrix in fused.matrices)
                self._add_scale(f"{layer.name}.input_scale", torch.tensor(widest))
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
    layer: SourceLayer, format: Format, shared: torch.Tensor | None, scales: list[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Yields the layer's bytes a few rows at a time, and appends those rows' scales to `scales`."""
    for piece in (each.float() for each in layer.pieces()):
        if not all(extreme.isfinite() for extreme in piece.aminmax()):
            fix = "The checkpoint is damaged: download or save it again."
            raise InputError(f"{layer.name} holds NaN or infinity.", fix, str(layer.weight.path))
        scales.append(format.scales(piece) if shared is None else shared)
        yield format.element.pack(format.levels(piece, scales[-1]))
