"""A search's result as a transformers model."""

from pathlib import Path

import torch

from np_cli.machine.devices import CPU
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.export.source import SourceCheckpoint
from np_cli.search.mix import read_mix
from np_cli.search.modes import Mode


def load_searched(checkpoint: Path, folder: Path, device: str = CPU, trust_code: bool = False) -> torch.nn.Module:
    """It computes what the search evaluated. `folder` holds a mix for `checkpoint`, or an export to read back."""
    source, mix = SourceCheckpoint(checkpoint, trust_code), read_mix(folder)
    mix.check(source.layout)
    export = folder if (folder / "config.json").exists() else None
    emulator = TorchEmulator(source, device, trust_code, taps_cache=mix.kv_cache is Mode.FP8, export=export)
    (emulator.taps.follow if export else emulator.apply)(mix)
    return emulator.module
