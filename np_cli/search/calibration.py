"""Rounds a source's weights with GPTQ, once for each format that a search may choose."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.models.checkpoint.names import StoredRows
from np_cli.progress import Progress
from np_cli.quantize.llm.alternatives import Alternative, round_alternatives
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.search.layout import Group
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights


def alternatives_for(choices: Mapping[Group, Collection[Mode]]) -> dict[Mode, Alternative]:
    """Modes that differ only in their activations share one."""
    found = {}
    for mode in (mode for mode in PRECISIONS if any(mode in modes for modes in choices.values())):
        format = PRECISIONS[mode].weights
        alike = [each for each, precision in PRECISIONS.items() if precision.weights == format]
        groups = (group for group, modes in choices.items() if set(alike) & set(modes))
        method = CalibrationMethod.HISTOGRAM if format.bits < 8 else CalibrationMethod.MINMAX
        parameters = frozenset(matrix.parameter for group in groups for matrix in group.matrices)
        found[mode] = Alternative(alike[0], Precision(format, weight_range=RangeMethod(method)), parameters)
    return found


def calibrate_weights(
    source: SourceCheckpoint,
    choices: Mapping[Group, Collection[Mode]],
    windows: np.ndarray,
    journal: Path,
    devices: Sequence[str],
    trust_code: bool,
    progress: Progress,
) -> MixWeights:
    """`choices` are the modes that each group may take."""
    alternatives = alternatives_for(choices)
    layers = [layer for group, modes in choices.items() if modes for layer in _layers(source, group)]
    samples = [{"input_ids": window[None]} for window in torch.from_numpy(windows)]
    work = source.folder, layers, list(dict.fromkeys(alternatives.values())), samples, journal
    rounded = round_alternatives(*work, devices, trust_code, progress)
    return MixWeights(source, {mode: rounded[each.name] for mode, each in alternatives.items()})


def _layers(source: SourceCheckpoint, group: Group) -> Iterator[LinearLayer]:
    for fused in source.fused_layers(group):
        start = 0
        for index, layer in enumerate(fused.layers):
            matrix = fused.matrices[0 if group.is_routed else index]
            stored = StoredRows(layer.name, fused.expert, slice(start, start + layer.shape[0]))
            start = stored.rows.stop if group.is_routed else 0
            yield LinearLayer(
                layer.name, matrix.parameter, stored, layer.shape, group.block, None, is_conv1d=matrix.is_transposed
            )
