"""What is served to measure a mix's speed, and the estimate for just that."""

import math
from dataclasses import dataclass, replace

from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.roofline.scorer import PREFILL_TOKENS, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.search import MeasuredSpeed, Speed

TIMED_STEPS = 32


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int  # before the first token
    context_tokens: int  # while decoding
    new_tokens: int  # enough for the first request to go on until the last has decoded for a while


def workload_for(layout: ModelLayout, settings: RooflineSettings, batch: int) -> Workload:
    """The Roofline's, shortened if the model cannot read that much."""
    context = settings.isl + settings.osl // 2
    new_tokens = 2 * math.ceil(settings.batch * context / PREFILL_TOKENS) + TIMED_STEPS + 2
    if layout.positions:
        new_tokens = min(new_tokens, layout.positions // 2)
        context = min(context, layout.positions - new_tokens)
    return Workload(batch, min(settings.isl, context), context, new_tokens)


def beside_estimate(
    speed: Speed, layout: ModelLayout, settings: RooflineSettings, mix: Mix, workload: Workload
) -> MeasuredSpeed:
    isl, osl = workload.prompt_tokens, max(1, 2 * (workload.context_tokens - workload.prompt_tokens))
    found = Roofline(layout, replace(settings, batch=speed.batch, isl=isl, osl=osl)).estimate(mix)
    estimate = Speed(found.batch or speed.batch, found.decode_tokens_per_second, found.time_to_first_token_ms or 0)
    return MeasuredSpeed(**vars(speed), estimate=estimate)
