"""Fits each GPU's four constants to published vLLM measurements, and reports the Roofline's error against them.

    python -m benchmarks.roofline

All are of Llama-3.1-70B in FP8, taken to have an FP8 cache. The MI300X's are from AMD's ROCm/vllm documentation, and
the others from NVIDIA's aiconfigurator.
"""

import statistics
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np
import torch
import transformers
from scipy.optimize import least_squares

from np_cli.search.discovery import layout_of
from np_cli.search.hardware import HARDWARE
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.scorer import Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.roofline import Constants
from np_cli.targets.vllm.kernels import KERNELS

LAYERS = 80
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ALL_FP8 = Mix(dict.fromkeys((Partition.SELF_ATTN, Partition.MLP, Partition.KV_CACHE), Mode.FP8))

# One GPU's measurements cannot tell every constant apart (the MI300X's are all of eight GPUs), so the fit is drawn
# towards usual values. Moving a constant by its spread, as a factor, costs as much as missing a measurement by 5%.
USUAL = Constants(
    memory_efficiency=0.75, launch_microseconds=3.5, all_reduce_microseconds=4, all_reduce_gb_per_second=90
)
SPREAD = Constants(
    memory_efficiency=1.15, launch_microseconds=1.4, all_reduce_microseconds=1.8, all_reduce_gb_per_second=2.5
)
NOISE = 0.05


@dataclass(frozen=True)
class Measurement:
    hardware: str
    gpus: int
    isl: int
    osl: int
    batch: int
    ms_per_token: float


_MI300_SECONDS = (17.236, 18.057, 18.450, 19.677, 22.072, 24.932, 33.287, 46.484)  # end to end, at batch 1 to 128
_NVIDIA_MS = {  # at batch 4 and 64
    "h100": {2: (17.41, 28.77), 8: (9.11, 15.45)},
    "h200": {1: (21.47, 37.44), 2: (13.91, 22.71), 8: (7.93, 12.73)},
    "b200": {1: (16.34, 23.10), 2: (10.64, 15.89), 8: (6.32, 12.54)},
}
MEASUREMENTS = [
    *(Measurement("mi300", 8, 128, 2048, 2**power, 1000 * s / 2048) for power, s in enumerate(_MI300_SECONDS)),
    *(
        Measurement(hardware, gpus, 1024, 1024, batch, ms)
        for hardware, by_gpus in _NVIDIA_MS.items()
        for gpus, pair in by_gpus.items()
        for batch, ms in zip((4, 64), pair, strict=True)
    ),
]


@cache
def layout(layers):
    with torch.device("meta"):
        return layout_of(transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_70B)))


def predicted(point, constants):
    """The layers are alike and their times add up, so two short models give the long one's time, far sooner."""
    gpu = replace(HARDWARE[point.hardware], constants=constants)
    settings = RooflineSettings(gpu, gpu.modes, KERNELS, point.gpus, point.isl, point.osl, point.batch)
    one, two = (Roofline(layout(count), settings).estimate(ALL_FP8).predicted_ms_per_token for count in (1, 2))
    return one + (LAYERS - 1) * (two - one)


def error(point, constants):
    return predicted(point, constants) / point.ms_per_token - 1


def fit(points):
    usual, spread = np.log(astuple(USUAL)), np.log(astuple(SPREAD))

    def residuals(logs):
        misses = np.log1p([error(point, Constants(*np.exp(logs))) for point in points])
        return np.concatenate([misses / NOISE, (logs - usual) / spread])

    bounds = (-np.inf, [0, np.inf, np.inf, np.inf])  # the efficiency is at most 1
    return Constants(*np.exp(least_squares(residuals, usual, bounds=bounds, ftol=1e-4).x))


def spread_of(errors):
    sizes = [abs(each) for each in errors]
    return f"{statistics.median(sizes):.1%} / {max(sizes):.1%}"


def main():
    print("| GPU | Points | Fitted constants | Error, median / worst | Point left out | GPU left out |")
    print("|---|---|---|---|---|---|")
    totals = [[], [], []]
    for name in dict.fromkeys(point.hardware for point in MEASUREMENTS):
        own = [point for point in MEASUREMENTS if point.hardware == name]
        borrowed = fit([point for point in MEASUREMENTS if point not in own])
        errors = (
            [error(point, HARDWARE[name].constants) for point in own],
            [error(point, fit([other for other in own if other != point])) for point in own],
            [error(point, borrowed) for point in own],
        )
        constants = ", ".join(f"{value:.3g}" for value in astuple(fit(own)))
        print(f"| {name} | {len(own)} | {constants} | {' | '.join(map(spread_of, errors))} |")
        for total, each in zip(totals, errors, strict=True):
            total += each
    print(f"| All | {len(MEASUREMENTS)} | | {' | '.join(map(spread_of, totals))} |")


if __name__ == "__main__":
    main()
