"""Which precision each linear layer of a checkpoint gets. Nothing heavy is imported."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from np_cli.errors import SettingError, nearest
from np_cli.quantize.llm.settings import LlmSettings, Precision, Rule


@dataclass(frozen=True)
class RuleMatch:
    pattern: str
    component: str | None  # where the rule was written; None is the step itself
    matched: tuple[str, ...]  # a later rule may have taken some of them


@dataclass(frozen=True)
class Assignment:
    precisions: dict[str, Precision | None]  # by layer; None is float
    matches: tuple[RuleMatch, ...]


def assign(
    settings: LlmSettings,
    layers: Sequence[str],
    float_by_default: Collection[str] = (),
    components: Mapping[str, Collection[str]] | None = None,
) -> Assignment:
    """Those of `layers` that are `float_by_default`, such as the output head, are quantized only by a rule.

    `components` gives the layers of each part of a model that has several.
    """
    precisions = {name: None if name in float_by_default else settings.precision for name in layers}
    shared = [_match(rule, layers, None) for rule in settings.rules]
    for rule, match in zip(settings.rules, shared, strict=True):
        precisions |= dict.fromkeys(match.matched, rule.precision)

    matches = list(shared)
    for component in settings.components:
        members = set(_members(component.name, components or {}))
        inside = [name for name in layers if name in members]
        own = [_match(rule, inside, component.name) for rule in component.rules[len(shared) :]]
        precisions |= {name: component.precision for name in inside if name not in float_by_default}
        for rule, match in zip(component.rules, shared + own, strict=True):
            precisions |= dict.fromkeys(members.intersection(match.matched), rule.precision)
        matches += own
    return Assignment(precisions, tuple(matches))


def _members(name: str, components: Mapping[str, Collection[str]]) -> Collection[str]:
    if name not in components:
        fix = f"It has: {', '.join(components)}." if components else "It is all one; remove `components`."
        raise SettingError(f"The model has no component `{name}`.", fix, key=("components", name))
    return components[name]


def _match(rule: Rule, layers: Sequence[str], component: str | None) -> RuleMatch:
    """People often write `model.` for the whole model, which is tried where the names as they are give nothing."""
    pattern = re.compile(rule.pattern)
    for prefix in ("", "model."):
        if matched := tuple(name for name in layers if pattern.match(prefix + name)):
            return RuleMatch(rule.pattern, component, matched)
    key = (*(("components", component) if component else ()), "mixed_precision", "by_name", rule.pattern)
    raise SettingError(f"`{rule.pattern}` matches no linear layer.", _suggestion(pattern, layers), key=key)


def _suggestion(pattern: re.Pattern[str], layers: Sequence[str]) -> str:
    if found := next((name for name in layers if pattern.search(name)), None):
        return f"Patterns match from a name's start: `.*{pattern.pattern}` finds `{found}`."
    text = re.sub(r"\.[*+]|[\\^$]", "", pattern.pattern)
    endings = {name.rpartition(".")[2]: name for name in reversed(layers)}
    close = nearest(text, layers) or [endings[ending] for ending in nearest(text, endings)]
    names = ", ".join(f"`{name}`" for name in close or layers[:3])
    return f"{'The nearest names are' if close else 'Names look like'} {names}. `np modules ls` lists them all."
