"""Applies a mix from file to file. It holds a few rows of one tensor at a time, never the model."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from np_cli.errors import InputError, StepError
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.checkpoint.unloaded import module_patterns
from np_cli.models.checkpoint.writing import ShardWriter, copy_companions, write_json
from np_cli.models.source import read_settings
from np_cli.progress import Progress, silent
from np_cli.search.export import compressed, quark
from np_cli.search.export.contents import Contents, container_of
from np_cli.search.export.formats import ExportFormat, refusal
from np_cli.search.export.layers import EncodedLayer, Layer, encoded_layers
from np_cli.search.export.source import Product, SourceCheckpoint
from np_cli.search.layout import AttentionKind, Split
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import EMULATED_BY_VLLM, SCHEMES, Mode, Partition, Scaling, Scheme
from np_cli.search.quantizers import quantize_weight

_CACHE_SCALE = re.compile(r"\.([qkv]_scale|kv_scale|(prob_)?output_scale)$")


@dataclass(frozen=True)
class Exported:
    size_bytes: int
    serve_flags: tuple[str, ...]  # what `vllm serve` needs, to compute what was evaluated
    warnings: tuple[str, ...]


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
    products = [(product, mix.mode_of(group)) for group in groups for product in source.products(group)]
    replaced = {key for group in groups for key in source.stored_keys(group)}
    kept = [layer for name, layer in source.encoded.items() if f"{name}.weight" not in replaced]
    copied = [key for key in source.plain if key not in replaced and not _is_cache_scale(source, key)]

    with ShardWriter(destination) as shards:
        writer = _Writer(source, mix, format, shards)
        work = [
            *(partial(writer.copy, key) for key in copied),
            *(partial(writer.keep, layer) for layer in kept),
            *(partial(writer.quantize, product, mode) for product, mode in products),
        ]
        for done, write in enumerate(work, 1):
            write()
            progress("exporting", done, len(work))
        quantization = writer.finish()

    _check_complete(source, destination, [layer.name for product, _ in products for layer in product.layers], replaced)
    copy_companions(checkpoint, destination)
    write_mix(mix, destination)
    config = read_settings(checkpoint / "config.json")
    config.pop("quantization_config", None)
    config.pop("transformers_weights", None)  # the source's file
    write_json(destination / "config.json", config | quantization)
    flags = ("--kv-cache-dtype", "fp8") if mix.kv_cache is Mode.FP8 else ()
    return Exported(shards.size_bytes, flags, (EMULATED_BY_VLLM,) if Mode.MXFP6_E2M3 in mix.used_modes else ())


def _is_cache_scale(source: SourceCheckpoint, key: str) -> bool:
    """Those of an FP8 source belong to its `quantization_config`, which the mix's replaces."""
    return source.storage.scheme is not None and key in source.unloaded and bool(_CACHE_SCALE.search(key))


def _check_complete(
    source: SourceCheckpoint, folder: Path, quantized: Iterable[str], replaced: Collection[str]
) -> None:
    """Each tensor of the source is in the written files, as it was or as a quantized layer."""
    written = stored_tensors(folder)
    missing = {*quantized, *source.encoded} - encoded_layers(written).keys()
    for key, tensor in source.plain.items():
        is_copied = key in written and (written[key].shape, written[key].dtype) == (tensor.shape, tensor.dtype)
        if not (is_copied or key in replaced or _is_cache_scale(source, key)):
            missing.add(key)
    if missing:
        raise StepError(
            f"{min(missing)} is missing from the export.", "Please report this, with the model's config.json."
        )


class _Writer:
    """Writes tensors, and notes for config.json what it wrote."""

    def __init__(self, source: SourceCheckpoint, mix: Mix, format: ExportFormat, shards: ShardWriter) -> None:
        self._source, self._mix, self._shards = source, mix, shards
        self._format = quark if format is ExportFormat.QUARK else compressed
        self._quantized: dict[str, Scheme] = {}
        self._native = {head.name} if (head := source.layout.head) else set()  # the files lack a tied head

    def copy(self, key: str) -> None:
        tensor = self._source.stored[key]
        self._shards.copy(key, tensor)
        name = key.removesuffix(".weight")
        if (len(tensor.shape) == 2 and name != key) or container_of(name) != name:
            self._native.add(container_of(name))

    def keep(self, layer: EncodedLayer) -> None:
        """A layer that is stored as FP8 keeps its numbers, under the format's names."""
        scheme = self._source.storage.scheme
        assert scheme is not None
        self._shards.copy(f"{layer.name}.weight", layer.weight)
        self._add_scale(f"{layer.name}.weight_scale", layer.scale.read().float(), scheme.weights.scaling)
        if scheme.calibrates:
            if (key := f"{layer.name}.input_scale") not in self._source.stored:
                fix = "Check that the model's files are all there, and that config.json is theirs."
                raise InputError(f"The checkpoint has no {key}.", fix, str(self._source.folder))
            self._add_scale(key, self._source.stored[key].read().float(), Scaling.TENSOR)
        self._quantized[container_of(layer.name)] = scheme

    def quantize(self, product: Product, mode: Mode) -> None:
        scheme, amax = SCHEMES[mode], product.shared_amax(mode)
        encoding = scheme.weights
        row_bytes = product.matrices[0].inputs * encoding.element.bits // 8
        for layer in product.layers:
            scales: list[torch.Tensor] = []
            dtype = torch.uint8 if encoding.scaling is Scaling.MX else torch.float8_e4m3fn
            name, shape = self._format.weight_name(encoding), (layer.rows, row_bytes)
            self._shards.add_pieces(f"{layer.name}.{name}", dtype, shape, self._codes(layer, mode, amax, scales))
            scale = scales[0] if encoding.scaling is Scaling.TENSOR else torch.cat(scales)
            self._add_scale(f"{layer.name}.weight_scale", scale, encoding.scaling)
            if scheme.calibrates:
                shared = max(self._mix.input_scales[matrix.name] for matrix in product.matrices)
                self._add_scale(f"{layer.name}.input_scale", torch.tensor(shared), Scaling.TENSOR)
            self._quantized[container_of(layer.name)] = scheme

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
        return {"quantization_config": self._format.describe(contents)}

    def _codes(
        self, layer: Layer, mode: Mode, amax: torch.Tensor | None, scales: list[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        for piece in layer.pieces():
            if not all(extreme.isfinite() for extreme in piece.aminmax()):
                fix = "The checkpoint is damaged: download or save it again."
                raise InputError(f"{layer.name} holds NaN or infinity.", fix, str(layer.weight.path))
            quantized = quantize_weight(piece, mode, amax)
            scales.append(quantized.scale)
            yield quantized.codes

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
            names = self._source.stored_names(group)
            separate = [name for name in names if name.endswith((".k_proj", ".v_proj"))]
            keys = self._format.cache_scale_names(names[0].rpartition(".")[0], bool(separate))
            for key, scale in zip(keys, self._mix.kv_scales[attention.name], strict=True):
                self._add_scale(key, torch.tensor(scale), Scaling.TENSOR)
            yield from separate or names

    def _add_scale(self, key: str, scale: torch.Tensor, scaling: Scaling) -> None:
        is_grid = scaling in (Scaling.MX, Scaling.BLOCK)
        self._shards.add(key, scale if is_grid else scale.reshape(self._format.scale_shape(scaling)))
