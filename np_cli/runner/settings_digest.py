"""A digest of what an experiment's files mean.

It is made of the keys and values of the YAML files, which never change, and not of np's own classes. A setting counts
only if the step would resolve to something else without it, so a default that is spelt out changes nothing.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from np_cli.config.declaration import Section
from np_cli.config.parsing import S
from np_cli.config.recipe import Evaluation, Step
from np_cli.config.steps.kind import Resolved
from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.formats.schemes import ActivationMode
from np_cli.machine.instruction_set import DEFAULT_INSTRUCTION_SET
from np_cli.models.source import ModelSource, is_hub_id
from np_cli.quantize.graph.precision import resolve_precision
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from np_cli.runner.inputs import inputs_of
from np_cli.workspace.experiment import ExperimentSpec

HASH_VERSION = 2  # of this digest, and of the list of files behind each hash in a report's `inputs`
_UNORDERED = ("pattern_handlers", "modes")
_PATHS = ("hardware", "eval_data", "eval_metric")


def settings_digest(*trials: ExperimentSpec) -> str:
    """The paths of models and data sets are left out, since their contents are hashed separately."""
    return hashlib.sha256(json.dumps(list(map(_settings, trials)), sort_keys=True).encode()).hexdigest()


def _settings(experiment: ExperimentSpec) -> dict[str, object]:
    recipe, target, inputs = experiment.recipe, experiment.project.target, inputs_of(experiment)
    return {
        "model": _model(experiment.project.model.source),
        **{role: _data(source) for role, source in inputs.items() if isinstance(source, DataSource)},
        "target": target,
        "gpu_device": experiment.device,
        "batch_size": recipe.batch_size,
        "steps": [{step.kind.name: _step(step, target)} for step in recipe.steps],
        "profile": [{"model": entry.stage.position, **dict(entry.detail)} for entry in recipe.profiles],
        "evaluate": list(map(_evaluation, recipe.evaluations)),
        **({"winner": dict(recipe.winner)} if recipe.winner else {}),
    }


def _model(source: ModelSource) -> dict[str, object]:
    preprocess = source.preprocess
    if isinstance(preprocess, TextPreprocess) and preprocess.tokenizer and not is_hub_id(preprocess.tokenizer):
        preprocess = replace(preprocess, tokenizer=None)
    return {
        "path": source.path if is_hub_id(source.path) else None,
        "revision": source.revision,
        "task": source.task,
        "shapes": source.shapes,
        "components": list(source.components),
        "preprocess": preprocess and _stated(preprocess),
    }


def _data(source: DataSource) -> dict[str, object]:
    return {"columns": _stated(source.columns), "label_map": source.label_map}


def _evaluation(entry: Evaluation) -> dict[str, object]:
    metrics = [
        {
            "name": each.metric,
            "source_model": each.source.position,
            "target_model": each.target.position,
            **(_stated(replace(each.task, task=each.task.name, data=None)) if each.task else {}),
        }
        for each in entry.metrics or ()
    ]
    return {
        "source_model": entry.source.position,
        "target_model": entry.target.position,
        "metrics": metrics,
        "require": {each.metric: each.limit.model_dump(exclude_none=True) for each in entry.requirements},
        "sequence_length": entry.sequence_length,
        "num_samples": entry.num_samples,
    }


def _stated(description: Any) -> dict[str, object]:
    """The values that are not defaults, of a dataclass that is built from a file's keys by their names."""
    values = ((each, getattr(description, each.name)) for each in fields(description) if each.compare)
    return {each.name: value for each, value in values if value != each.default}


def _step(step: Step, target: str) -> dict[str, object]:
    """A step's settings from both files as one mapping, since some keys may stand in either."""
    effect = _effect(step.resolved)

    def is_same(choices: Section, detail: Section) -> bool:
        return _effect(step.resolve(choices, detail, target)) == effect

    detail = _shortest(step.detail, partial(is_same, step.choices))
    choices = _shortest(step.choices, lambda shorter: is_same(shorter, detail))
    in_run_file, in_detail_file = _plain_section(choices), _plain_section(detail)
    for key in in_run_file.keys() & in_detail_file.keys():  # a switch in one file, and its block in the other
        in_detail_file[f"{key} block"] = in_detail_file.pop(key)
    return in_run_file | in_detail_file


def _effect(resolved: Resolved[Any]) -> object:
    """What a step will do, for comparing within this process."""
    settings = resolved.settings
    if resolved.errors:
        return None
    if not isinstance(settings, QuantizeSettings):
        return settings, resolved.num_samples, resolved.datasets
    # graph_quantize fills in its defaults later than the other steps do.
    settings = replace(settings, instruction_set=settings.instruction_set or DEFAULT_INSTRUCTION_SET)
    if settings.rules or settings.automatic or settings.components:  # these inherit only what is stated
        return settings, resolved.num_samples
    is_static = settings.scheme.activations is ActivationMode.STATIC  # else a language model has other defaults
    rest = replace(
        settings, weight=WeightSettings(), activation=ActivationSettings() if is_static else settings.activation
    )
    return rest, resolve_precision(settings), resolved.num_samples


def _shortest(section: S, is_same: Callable[[S], bool]) -> S:
    """The section without each key whose absence `is_same` accepts."""

    def rebuilt(values: Mapping[str, Any]) -> S:
        return type(section).model_construct(**values)

    def is_same_with(key: str, value: object) -> bool:
        return is_same(rebuilt(stated | {key: value}))

    stated = {key: value for key, value in section if key in section.model_fields_set}
    for key, value in list(stated.items()):
        others = {other: item for other, item in stated.items() if other != key}
        if is_same(rebuilt(others)):
            del stated[key]
        elif isinstance(value, Section):
            stated[key] = _shortest(value, partial(is_same_with, key))
        elif key == "components":
            stated[key] = _shortest_components(value, partial(is_same_with, key))
    return rebuilt(stated)


def _shortest_components(blocks: Mapping[str, S], is_same: Callable[[dict[str, S]], bool]) -> dict[str, S]:
    def is_same_with(name: str, block: S) -> bool:
        return is_same(kept | {name: block})

    kept = dict(blocks)
    for name, block in blocks.items():
        kept[name] = _shortest(block, partial(is_same_with, name))
    return {name: block for name, block in sorted(kept.items()) if block.model_fields_set}


def _plain_section(section: Section) -> dict[str, object]:
    return {key: _plain(value, key) for key, value in section if key in section.model_fields_set}


def _plain(value: Any, key: str = "") -> object:
    if isinstance(value, Section):
        return _plain_section(value)
    if isinstance(value, Mapping):  # as pairs, since the order of rules matters
        return [(name, _plain(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return sorted(set(value)) if key in _UNORDERED else list(map(_plain, value))
    return Path(value).name if key in _PATHS and isinstance(value, str) else value
