"""The run.yaml of `np optimize`: a sweep that suits the model, and names its winner."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import yaml

from np_cli.config.measures import Limit
from np_cli.config.run_files import Cost
from np_cli.config.scaffold import render_template
from np_cli.data.descriptions import ENCODER_DECODER_TASKS, Task
from np_cli.formats.schemes import Scheme
from np_cli.measure.metrics import Metric, default_metrics
from np_cli.targets.target import Target

DEFAULT_DROP = 0.01
DEFAULT_TIME_LIMIT = "15m"  # but none for a language model, of which one trial may take hours
_LEAST_NOISE = 1e-4
_SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)  # three trials bisect seven
_SCHEME, _KEEP, _MIX = "graph_quantize[0].scheme", "graph_prune[0].keep", "graph_quantize[0].automatic_mixed_precision"
_UNPRUNED = ["graph_optimize", "graph_quantize"]
_FLOAT_SHARES = (0.05, 0.25)  # of the modules

Case = dict[str, object]


@dataclass(frozen=True)
class Wishes:
    require: Mapping[Metric, Limit]
    targets: Sequence[Target]
    time_limit: str | None  # as typed, like `max_size`
    max_size: str | None


def drop_limits(task: Task | None, drop: float, *, has_labels: bool) -> dict[Metric, Limit]:
    """On the task's own metric, or else on agreement with the float model."""
    metrics = default_metrics(task, has_labels)
    if scores := [metric for metric in metrics if not metric.compares_models]:
        return {Metric.F1 if Metric.F1 in scores else scores[0]: Limit(max_drop=drop)}
    agreement = {Task.EMBEDDINGS: Metric.COSINE, Task.OBJECT_DETECTION: Metric.BOX_AGREEMENT}
    limits = {agreement.get(task, Metric.AGREEMENT) if task else Metric.AGREEMENT: Limit(value=round(1 - drop, 9))}
    if task is None:  # its outputs may be values and not scores; this SNR is about a cosine of 1 - drop
        limits[Metric.SNR] = Limit(value=round(-10 * math.log10(max(2 * drop, _LEAST_NOISE)), 1))
    return limits


def optimizing_text(task: Task | None, wishes: Wishes, *, has_components: bool) -> str:
    is_language = task is Task.TEXT_GENERATION
    can_prune = not (is_language or has_components or task in ENCODER_DECODER_TASKS)
    prunes = can_prune and any(target.graphs and not target.graphs.programs for target in wishes.targets)
    by_target = {
        target.name: _language_cases(target, wishes) if is_language else _graph_cases(target, prunes=prunes)
        for target in wishes.targets
    }
    first, *others = by_target.values()
    is_alike = all(cases == first for cases in others)
    cases = first if is_alike else [{"target": name, **case} for name, own in by_target.items() for case in own]
    steps = (
        ["advanced_quantize"]
        if is_language
        else ["graph_optimize", *[{"graph_prune": {"keep": 1}}] * prunes, "graph_quantize"]
    )
    is_timed = not is_language or all(target.is_timed_here for target in wishes.targets)
    shown = default_metrics(task, labelled=False) if is_language else (Metric.SNR,)
    time_limit = wishes.time_limit or (None if is_language else DEFAULT_TIME_LIMIT)
    limits = {metric: limit.model_dump(exclude_none=True) for metric, limit in wishes.require.items()}
    return render_template(
        "optimize.yaml",
        flow=_flow,
        steps=steps,
        cases=cases,
        targets=list(by_target) if is_alike else [],
        is_timed=is_timed,
        metrics=list(dict.fromkeys((*shown, *wishes.require))),
        require={metric: limit["value"] if list(limit) == ["value"] else limit for metric, limit in limits.items()},
        winner={"by": Cost.LATENCY if is_timed else Cost.SIZE, "time_limit": time_limit, "max_size": wishes.max_size},
    )


def _graph_cases(target: Target, *, prunes: bool) -> list[Case]:
    assert target.graphs is not None
    static, dynamic, weights = (Case({_SCHEME: each}) for each in (Scheme.W8_A8, Scheme.W8_A8_DYNAMIC, Scheme.W8_A16))
    mixes = [_with_float(scheme, share) for share in _FLOAT_SHARES for scheme in (Scheme.W8_A8, Scheme.W8_A8_DYNAMIC)]
    cases = [case for case in (static, dynamic, *mixes, weights) if case[_SCHEME] in target.graphs.kernels.schemes]
    if prunes and target.graphs.programs:
        return [{"steps": _UNPRUNED, **case} for case in cases]
    return cases + [{**scheme, _KEEP: share} for scheme in (static, dynamic) for share in _SHARES if prunes]


def _with_float(scheme: Scheme, share: float) -> Case:
    """A few modules often cause most of the error, and may do so with their weights alone."""
    candidates = [{"scheme": scheme, "ratio": 1 - share}, {"scheme": "FLOAT", "ratio": share}]
    return {_SCHEME: scheme, _MIX: "GREEDY", f"{_MIX}.candidates": candidates}


def _language_cases(target: Target, wishes: Wishes) -> list[Case]:
    fits_size = wishes.max_size and target.checkpoints and target.checkpoints.tensor_types
    sized: list[Case] = [{"advanced_quantize[0].max_size": wishes.max_size}] if fits_size else []
    return [*map(dict, target.language_cases), *sized]


def _flow(value: object) -> str:
    """On one line."""
    plain = json.loads(json.dumps([value]))  # without the enumerations' types
    return yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, width=math.inf).strip()[1:-1]
