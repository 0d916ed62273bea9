"""A source's weights under each mode: GPTQ's where it has rounded them, and otherwise the nearest values.

The engines and the export all take their numbers from here.
"""

import hashlib
import math
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from np_cli.errors import InputError
from np_cli.formats.format import Format, Granularity
from np_cli.models.checkpoint.quantized import EncodedLayer, widened, within
from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors, tensors_in
from np_cli.models.checkpoint.seals import is_intact, sealing
from np_cli.models.checkpoint.writing import ShardWriter
from np_cli.models.weight_files import SINGLE_FILE
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.layout import Group, Split, WeightMatrix
from np_cli.search.mix import WEIGHTS_FILE, Mix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.source import FusedLayers, SourceCheckpoint, SourceLayer

Tensors = Mapping[str, StoredTensor]
_CHECKED_ROWS = 8
_MOST_FUSED = 8


class MixWeights:
    def __init__(self, source: SourceCheckpoint, calibrated: Mapping[Mode, Tensors] | None = None) -> None:
        self.source, self._calibrated = source, calibrated or {}
        self._row_peaks: dict[str, StoredTensor] = {}  # each row's largest magnitude, by layer
        self._recent_peaks: dict[str, torch.Tensor] = {}

    @classmethod
    def of_mix(cls, source: SourceCheckpoint, mix: Mix, folder: Path) -> "MixWeights":
        """`folder` is where the mix was found. GPTQ's weights are in an export of it there, or in a file beside it."""
        mix.check(source.layout)
        if mix.algorithm is Algorithm.RTN:
            return cls(source)
        if mix.checksums.get("source") != cls(source)._checksum(mix, of_source=True):
            problem = "GPTQ rounded this mix's weights from another model's, or to other modes."
            raise InputError(problem, "Search this model, or name the one that was searched.", str(folder))
        file, is_export = folder / WEIGHTS_FILE, (folder / "config.json").exists()
        if file.is_file() or is_export:
            found = cls(
                source, dict.fromkeys(PRECISIONS, tensors_in(file) if file.is_file() else stored_tensors(folder))
            )
            with suppress(InputError, IndexError):  # those of another mix may not even have its shapes
                if found._checksum(mix) == mix.checksums.get("weights"):
                    return found
        problem = f"The weights that GPTQ rounded for this mix are not beside it, in {WEIGHTS_FILE} or its export."
        raise InputError(problem, "Use the mix in the folder that the search wrote.", str(folder))

    def claimed_by(self, mix: Mix) -> Mix:
        """The mix, as one that stands for these calibrated weights and no others."""
        checksums = {"source": self._checksum(mix, of_source=True), "weights": self._checksum(mix)}
        return replace(mix, algorithm=Algorithm.GPTQ, checksums=checksums)

    def _checksum(self, mix: Mix, of_source: bool = False) -> str:
        """Of each quantized group's format and first rows, which tell fine-tunes and calibrations apart."""
        digest = hashlib.sha256()
        for group in self.source.layout.groups:
            if (mode := mix.mode_of(group)) is not Mode.NATIVE and self.source.has_layers(group):
                fused = self.source.fused_layers(group)[0]
                outputs, inputs = fused.layers[0].shape
                spans = slice(0, min(outputs, _CHECKED_ROWS)), slice(0, inputs)
                values = self.read_part(fused, 0, Mode.NATIVE if of_source else mode, *spans, "cpu") + 0.0  # no -0
                digest.update(f"{group.name} {mode}".encode() + values.contiguous().numpy().tobytes())
        return digest.hexdigest()[:32]

    def calibrated(self, fused: FusedLayers, mode: Mode) -> list[EncodedLayer]:
        """GPTQ's layers in place of these. There are none if it has not rounded them."""
        tensors = self._calibrated.get(mode, {})
        if not all(f"{layer.name}.weight_scale" in tensors for layer in fused.layers):
            return []
        layers = [EncodedLayer(layer.name, PRECISIONS[mode], tensors) for layer in fused.layers]
        if [layer.shape for layer in layers] != [layer.shape for layer in fused.layers]:
            problem = f"{layers[0].name} is not this model's layer in {mode}."
            raise InputError(problem, "Use the mix that a search wrote for this model.", str(layers[0].weight.path))
        return layers

    def has_all(self, group: Group, mix: Mix) -> bool:
        """Whether GPTQ has rounded all of a group."""
        layers = self.source.fused_layers(group) if self.source.has_layers(group) else []
        return bool(layers) and all(self.calibrated(fused, mix.mode_of(group)) for fused in layers)

    def in_memory(self, group: Group, matrix: WeightMatrix, expert: int, mode: Mode) -> torch.Tensor | None:
        """GPTQ's values for one of transformers' matrices, or for one expert of it, as [outputs, inputs]."""
        if mode not in self._calibrated or not self.source.has_layers(group):
            return None
        index = group.matrices.index(matrix)
        layers = self.calibrated(self.source.fused_layers(group)[index * matrix.experts + expert], mode)
        own = layers if group.is_routed else layers[index : index + 1]
        return torch.cat([layer.read() for layer in own]) if own else None

    def encoded(self, fused: FusedLayers, mode: Mode) -> list[Iterator[tuple[torch.Tensor, torch.Tensor]]]:
        """For each of the layers, its levels and each row's scales, a few rows at a time."""
        if layers := self.calibrated(fused, mode):
            return [layer.encoded_pieces() for layer in layers]
        format = PRECISIONS[mode].weights
        peak = format.shared_peak(piece for layer in fused.layers for piece in _finite_pieces(layer))

        def nearest(layer: SourceLayer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            for piece in _finite_pieces(layer):
                scales = format.scales(piece, peak=peak)
                yield format.levels(piece, scales), scales

        return list(map(nearest, fused.layers))

    def read_part(
        self, fused: FusedLayers, index: int, mode: Mode, rows: slice, columns: slice, device: str
    ) -> torch.Tensor:
        """Some rows and columns of one of the layers. After `share_peaks`, little else of it is read."""
        layer = (self.calibrated(fused, mode) or fused.layers)[index]
        if mode is Mode.NATIVE or layer is not fused.layers[index]:
            return layer.read_part(rows, columns, device).float()
        format, (outputs, inputs) = PRECISIONS[mode].weights, layer.shape
        tall = widened(rows, format.row_multiple if format.granularity is Granularity.BLOCK else 1, outputs)
        wide = widened(columns, format.row_multiple, inputs)
        part = layer.read_part(tall, wide, device).float()
        if format.granularity is Granularity.CHANNEL and part.shape[1] < inputs:
            scales = format.scale_for(self._peaks(layer)[tall, None].to(device))
        else:
            peak = format.shared_peak(map(self._peaks, fused.layers))
            scales = format.scales(part, peak=peak if peak is None else peak.to(device))
        return format.rounded(part, scales)[within(rows, tall), within(columns, wide)]

    def save_peaks(self, group: Group, mode: Mode, folder: Path) -> Path | None:
        """Finds once what each rank would read whole layers for: the scales that span their shares, if any do."""
        if mode is Mode.NATIVE:
            return None
        format = PRECISIONS[mode].weights
        file = folder / f"peaks-{group.name}-{format.granularity}"
        if not (every := [each for each in self.source.fused_layers(group) if _spans_ranks(format, each)]):
            return None
        if all(self.calibrated(fused, mode) for fused in every):
            return None
        if not is_intact(file):
            with sealing(file):
                save_file({layer.name: self._peaks(layer) for fused in every for layer in fused.layers}, file)
        return file

    def share_peaks(self, files: Iterable[Path]) -> None:
        for file in files:
            self._row_peaks |= tensors_in(file)

    def save(self, mix: Mix, folder: Path) -> None:
        """Writes what `of_mix` reads."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with ShardWriter(Path(scratch), shard_bytes=sys.maxsize) as file:
                for layer in (layer for fused, mode in self.quantized(mix) for layer in self.calibrated(fused, mode)):
                    for part, tensor in layer.parts().items():
                        file.copy(f"{layer.name}.{part}", tensor)
            (Path(scratch) / SINGLE_FILE).rename(folder / WEIGHTS_FILE)

    def quantized(self, mix: Mix) -> list[tuple[FusedLayers, Mode]]:
        groups = (group for group in self.source.layout.groups if mix.mode_of(group) is not Mode.NATIVE)
        return [(fused, mix.mode_of(group)) for group in groups for fused in self.source.fused_layers(group)]

    def _peaks(self, layer: SourceLayer) -> torch.Tensor:
        if saved := self._row_peaks.get(layer.name):
            return saved.read()
        if layer.name not in self._recent_peaks:  # a loader may take a layer in many parts
            self._recent_peaks = dict(list(self._recent_peaks.items())[-_MOST_FUSED:])
            self._recent_peaks[layer.name] = torch.cat([each.abs().amax(dim=1).float() for each in layer.pieces()])
        return self._recent_peaks[layer.name]


def _spans_ranks(format: Format, fused: FusedLayers) -> bool:
    is_by_row = format.granularity is Granularity.CHANNEL
    return format.has_tensor_scale or (is_by_row and fused.matrices[0].split is Split.INPUTS)


def _finite_pieces(layer: SourceLayer) -> Iterator[torch.Tensor]:
    for piece in (each.float() for each in layer.pieces()):
        if not all(map(math.isfinite, piece.aminmax())):
            fix = "The checkpoint is damaged: download or save it again."
            raise InputError(f"{layer.name} holds NaN or infinity.", fix, str(layer.weight.path))
        yield piece
