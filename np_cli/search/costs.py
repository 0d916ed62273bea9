"""An estimate of a search's evaluations, time, memory and disk. No weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from np_cli.machine.devices import CPU
from np_cli.quantize.llm.alternatives import estimate_alternatives
from np_cli.quantize.llm.estimate import DISK_BYTES_A_SECOND, LIBRARIES_BYTES, DeviceSpeeds, Estimate, device_speeds
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.layout import ModelLayout
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.plan import SearchPlan
from np_cli.search.refine import MOST_REFINING
from np_cli.search.roofline.operators import FLOAT_BYTES, cache_bytes, experts_read
from np_cli.search.roofline.scorer import Roofline
from np_cli.search.samples import SearchData
from np_cli.search.settings import TextMetric

_BESIDE_MATMULS = 1.5  # attention, and rounding the activations
_STARTING_SECONDS = 30
_ROUNDING = 12  # operations on each weight
_SECONDS_A_GROUP = 300e-6  # of an eager decode step, with its hooks
_AT_ONCE = {True: 256, False: 8}  # generated answers, in a server and in transformers


@dataclass(frozen=True)
class SearchCosts(Estimate):
    """An evaluation may stop early, and so may the walk. A winner whose verdict is uncertain takes longer."""

    candidates: int
    evaluations: int  # besides the baseline's


def estimate_search(
    folder: Path, layout: ModelLayout, plan: SearchPlan, samples: SearchData, devices: Sequence[str], trust_code: bool
) -> SearchCosts:
    settings, parameters = plan.settings, layout.parameters
    evaluations = settings.most_evaluations(len(plan.mixes)) + MOST_REFINING * settings.refine
    speeds = _speeds(devices[0])
    host = speeds if devices[0] == CPU else _speeds(CPU)
    held = parameters * (4 if devices[0] == CPU else FLOAT_BYTES)
    judged = len(samples.chosen_on) * (evaluations + 1) + len(samples.held_back)
    seconds = _STARTING_SECONDS + judged * _seconds_a_sample(layout, plan, samples, speeds, len(devices), held)
    # The checkpoint is read once to start, and then about half of it for each mix.
    reading = parameters * FLOAT_BYTES / DISK_BYTES_A_SECOND / len(devices)
    seconds += (1 + evaluations / 2) * (reading + parameters * _ROUNDING * speeds.element / len(devices))
    cache = sum(cache_bytes(each, len(devices), samples.max_length, FLOAT_BYTES) for each in layout.attention)
    memory = LIBRARIES_BYTES + held / len(devices) + _AT_ONCE[False] * cache
    result = max(each.weight_bytes for each in Roofline(layout, plan.usable).rank(plan.mixes))
    # On the host, it is read once for the scales that ranks share, and once to export; if it is timed, twice.
    passes = (len(devices) > 1) + 1 + (devices[0] != CPU if settings.measure_speed is None else settings.measure_speed)
    seconds += passes * parameters * (FLOAT_BYTES / DISK_BYTES_A_SECOND + _ROUNDING * host.element)
    disk = 2.0 * result
    if settings.metric is TextMetric.KLD and layout.head:
        disk += 2 * (len(samples.chosen_on) + len(samples.held_back)) * samples.max_length * layout.head.outputs
    if plan.algorithm is Algorithm.GPTQ and samples.calibration is not None:
        formats = {group: {PRECISIONS[mode].weights for mode in modes} for group, modes in plan.choices.items()}
        rounded = [(group.parameters, format) for group, own in formats.items() for format in own]
        each_weight = sum(count for count, _ in rounded) / sum(group.parameters for group in layout.groups)
        windows, length = samples.calibration.shape
        rounding = estimate_alternatives(folder, each_weight, windows, length, devices, trust_code)
        seconds, memory = seconds + rounding.seconds, max(memory, rounding.memory_bytes)
        disk += sum(count * format.bits / 8 for count, format in rounded)
    return SearchCosts(seconds, memory, disk, result, len(plan.mixes), evaluations)


def _seconds_a_sample(
    layout: ModelLayout, plan: SearchPlan, samples: SearchData, speeds: DeviceSpeeds, ranks: int, held: float
) -> float:
    (read, generated), at_once = samples.tokens_a_sample(), _AT_ONCE[bool(plan.settings.engine.backend)]

    def used(tokens: float) -> float:
        """The weights that so many tokens pass through."""
        experts = next((group.matrices[0].experts for group in layout.groups if group.is_routed), 1)
        idle = 1 - experts_read(experts, layout.experts_per_token or experts, tokens) / experts
        routed = sum(group.parameters for group in layout.groups if group.is_routed)
        return layout.parameters + layout.tower_parameters - layout.unread_parameters - idle * routed

    arithmetic = (read + generated) * used(1) * _BESIDE_MATMULS * speeds.calibrating / ranks
    # The trial's operation on an element moves eight bytes.
    step = used(at_once) * held / layout.parameters / 8 * speeds.element / ranks
    return arithmetic + generated * (step + len(layout.groups) * _SECONDS_A_GROUP) / at_once


def _speeds(device: str) -> DeviceSpeeds:
    """A GPU computes in 16 bits, as it does when it calibrates 4-bit weights."""
    return device_speeds(device, None if device == CPU else PRECISIONS[Mode.INT4])
