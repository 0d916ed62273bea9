from np_cli.progress import silent
from np_cli.search.calibration import calibrate_weights
from np_cli.search.hardware import HARDWARE
from np_cli.search.modes import Mode
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.export.writer import export_mix
from np_cli.targets.vllm.kernels import KERNELS
from tests.tiny_language_models import random_tokens

SOURCES_MODES = HARDWARE["mi355"].default_modes


def serving(hardware="h200", modes=None, **others):
    gpu = HARDWARE[hardware]
    return RooflineSettings(gpu, (Mode.NATIVE, *modes) if modes else gpu.default_modes, KERNELS, **others)


def nearest(folder):
    return MixWeights(SourceCheckpoint(folder))


def calibrated(folder, modes, devices=("cpu",), journal="gptq"):
    source = SourceCheckpoint(folder)
    choices, windows = dict.fromkeys(source.layout.groups, modes), random_tokens(4, 256, seed=5).numpy()
    return calibrate_weights(source, choices, windows, folder / journal, devices, False, silent)


def export(folder, *arguments):
    return export_mix(nearest(folder), *arguments)
