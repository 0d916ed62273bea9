from np_cli.search.hardware import HARDWARE
from np_cli.search.modes import Mode
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.export.writer import export_mix
from np_cli.targets.vllm.kernels import KERNELS

SOURCES_MODES = HARDWARE["mi355"].default_modes


def serving(hardware="h200", modes=None, **others):
    gpu = HARDWARE[hardware]
    return RooflineSettings(gpu, (Mode.NATIVE, *modes) if modes else gpu.default_modes, KERNELS, **others)


def nearest(folder):
    return MixWeights(SourceCheckpoint(folder))


def export(folder, *arguments):
    return export_mix(nearest(folder), *arguments)
