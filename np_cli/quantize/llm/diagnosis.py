"""Why a quantized model is ruined, as far as the errors of its layers and blocks show, and what to try."""

import re
from collections.abc import Mapping
from itertools import pairwise

from np_cli.models.quality import RUINED_BELOW_DB
from np_cli.quantize.llm.output_check import CheckResult
from np_cli.quantize.llm.settings import Algorithm, LlmSettings

_STANDS_OUT_DB = 10.0  # a layer's error is then ten times the next one's
_FEW_LAYERS = 3


def likely_cause(check: CheckResult, weight_snr_db: Mapping[str, float], settings: LlmSettings) -> str:
    """Sentences that name the layer or the block with the largest error, and say what to try."""
    by_part = {"inputs": check.activation_snr_db, "weights": weight_snr_db}
    errors = sorted((snr, name, part) for part, snrs in by_part.items() for name, snr in snrs.items())
    if errors:
        snr, name, part = errors[0]
        others = [(each, other) for each, other, _ in errors if other != name]
        ruined = list(dict.fromkeys(other for each, other in others if each < RUINED_BELOW_DB))
        if snr < RUINED_BELOW_DB or (others and snr <= others[0][0] - _STANDS_OUT_DB):
            found = f"The likely cause is `{name}`: rounding its {part} leaves an SNR of {snr:.1f} dB"
            if ruined:
                found += f", and {len(ruined)} more layers are below {RUINED_BELOW_DB:g} dB"
            remedy = _remedy(part, settings)
            if len(ruined) < _FEW_LAYERS:
                remedy = f"{_keep_in_float(re.escape(name) + '$')}, or {remedy}"
            return f"{found}. Try {remedy}."
    remedy = _remedy(errors[0][2] if errors else "weights", settings)
    if block := _harmful_block(check.block_errors):
        remedy = f"{_keep_in_float(re.escape(f'{block}.'))}, or {remedy}"
        return f"The likely cause is `{block}`, where most of the error arises. Try {remedy}."
    return f"No one layer stands out, so the scheme is likely too coarse for this model. Try {remedy}."


def _harmful_block(errors: Mapping[str, float]) -> str | None:
    """The block that adds more than half of the largest error, if any. With only two blocks, that says nothing."""
    steps = pairwise([0.0, *errors.values()])
    growth = {name: after - before for name, (before, after) in zip(errors, steps, strict=True)}
    if len(growth) <= 2:
        return None
    worst = max(growth, key=growth.__getitem__)
    return worst if growth[worst] > max(errors.values()) / 2 else None


def _keep_in_float(pattern: str) -> str:
    return f"`'{pattern}': null` under `mixed_precision.by_name`, which leaves it in float"


def _remedy(part: str, settings: LlmSettings) -> str:
    if part == "inputs":
        smoothing = "" if settings.algorithm is Algorithm.SMOOTHQUANT else "`algorithm: SMOOTHQUANT`, or "
        is_static = settings.precision and settings.precision.is_static
        return f"{smoothing}{'`scheme: W8-A8_dynamic`' if is_static else 'an A16 scheme'}"
    weight = settings.precision and settings.precision.weights
    options = [] if settings.algorithm is Algorithm.GPTQ else ["`algorithm: GPTQ`"]
    if settings.precision and settings.precision.name:  # a target's own scheme
        return ", or ".join([*options, "a scheme with more bits"])
    if weight and weight.group_size != 32:
        options.append("groups of 32")
    return ", or ".join([*options, "a W8 scheme" if weight and weight.bits == 4 else "more layers in float"])
