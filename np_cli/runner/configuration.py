"""An experiment's settings with every default filled in, as a dry run shows them and a report records them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from np_cli.config.recipe import Evaluation
from np_cli.config.steps.kind import Defaults
from np_cli.targets.table import SERVER
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.sources import Named


def configuration(experiment: ExperimentSpec) -> dict[str, Any]:
    """Every setting in use, as a JSON value, by its dotted path."""
    project, recipe, tasks = experiment.project, experiment.recipe, task_settings(experiment)
    measures = {**tasks.pop("profile"), **tasks.pop("evaluate")}
    settings: dict[str, Any] = {
        **{key: value for role, named in reversed(project.inputs().items()) for key, value in _input(role, named)},
        "target": project.target,
        "gpu_device": experiment.device,
        "batch_size": recipe.batch_size,
        "steps": [step.kind.name for step in recipe.steps],
        **tasks,
        **measures,
    }
    text = json.dumps(settings, default=lambda value: value.name if isinstance(value, Path) else str(value))
    return dict(_flattened(json.loads(text)))


def _input(role: str, named: Named[Any]) -> Iterator[tuple[str, object]]:
    """Its name, and whatever its registration says beyond where its files are."""
    yield role, named.name
    described = asdict(named.source).items()
    yield from (
        (f"{role}.{key}", value)
        for key, value in described
        if key not in ("path", "components", "weights", "with_tokenizer")
    )


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if key == "rules":  # as they are written in run.detail.yaml
            for rule in value:
                kind, pattern = rule.pop("kind", "by_name"), rule.pop("pattern")
                own = next(iter(rule.values()))
                yield from _flattened({pattern: "float" if own is None else own}, f"{prefix}mixed_precision.{kind}.")
        elif key == "components" and isinstance(value, list):
            for each in value:
                name, own = each.pop("name"), each.pop("settings", {})
                yield from _flattened({"scheme": "FLOAT"} if own is None else own | each, f"{prefix}{key}.{name}.")
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield prefix + key, value


def task_settings(experiment: ExperimentSpec) -> dict[str, Mapping[str, object]]:
    recipe = experiment.recipe
    settings: dict[str, Mapping[str, object]] = {}
    for step in recipe.steps:
        defaults = step.kind.defaults(step.choices, experiment.project.target)
        recorded = asdict(step.resolved.settings, dict_factory=partial(_as_recorded, experiment.project.target))
        own = _with_defaults(recorded, defaults, ())
        settings[step.id] = own | {"num_samples": step.resolved.num_samples}
    settings["profile"] = {each.id: {"model": each.stage.name, **dict(each.detail)} for each in recipe.profiles}
    settings["evaluate"] = {each.id: _evaluation(each) for each in recipe.evaluations}
    return settings


def _evaluation(entry: Evaluation) -> dict[str, object]:
    metrics = [f"{each.metric} ({each.source.name} to {each.target.name})" for each in entry.metrics or ()]
    return {
        "metrics": metrics or f"the defaults ({entry.source.name} to {entry.target.name})",
        "require": {each.metric: each.limit.model_dump(exclude_none=True) for each in entry.requirements},
        "sequence_length": entry.sequence_length,
        "num_samples": entry.num_samples,
    }


def _as_recorded(target: str, fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A step's settings under the keys that reports have always had. What a target declares goes by its name."""
    recorded: dict[str, Any] = {}
    for key, value in fields:
        if key == "kernels":
            recorded["target"] = target
        elif key == "roofline":
            recorded |= {key: value, "export_format": value.pop("export_format")}
        elif key == "target" and isinstance(value, Mapping):
            recorded[f"for_{SERVER.name}"] = target == SERVER.name
        elif key == "kv_cache" and isinstance(value, Mapping):
            recorded[key] = f"FP{value['element']['bits']}"
        elif key == "engine":
            recorded[key] = value["name"]
        else:
            recorded[key] = _precision(value) if key == "precision" and isinstance(value, Mapping) else value
    return recorded


def _precision(precision: Mapping[str, Any]) -> dict[str, Any]:
    weights, activations = precision["weights"], precision["activations"]
    return {
        "scheme": precision["name"],  # a target's own
        "weight": {
            "bits": weights["element"]["bits"],
            "group_size": weights["group_size"],
            "range": precision["weight_range"],
            "signed_scales": weights["signed_scales"],
        },
        "activation": activations
        and {"granularity": activations["granularity"], "dynamic": not precision["is_static"]},
    }


def _with_defaults(settings: Mapping[str, object], defaults: Defaults, parent: tuple[str, ...]) -> dict[str, object]:
    """Says in words what each setting that was left to its default now is."""
    filled = dict(settings)
    for name, value in settings.items():
        if isinstance(value, Mapping):
            filled[name] = _with_defaults(value, defaults, (*parent, name))
        elif value is None and (*parent, name) in defaults:
            filled[name] = f"default ({defaults[*parent, name]})"
    return filled
