"""Which precision each linear layer of a checkpoint gets. Nothing heavy is imported."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from np_cli.errors import SettingError
from np_cli.formats.precision import Precision
from np_cli.quantize.llm.settings import LlmSettings, NameRule
from np_cli.quantize.names import matching_names, suggest_names
from np_cli.summaries.advanced_quantize import RuleMatch


@dataclass(frozen=True)
class PrecisionMap:
    precisions: dict[str, Precision | None]  # by layer; None is float
    matches: tuple[RuleMatch, ...]


def assign(
    settings: LlmSettings,
    layers: Sequence[str],
    float_by_default: Collection[str] = (),
    components: Mapping[str, Collection[str]] | None = None,
) -> PrecisionMap:
    """Each layer's precision. Those that are `float_by_default`, such as the head, are quantized only by a rule.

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
    return PrecisionMap(precisions, tuple(matches))


def _members(name: str, components: Mapping[str, Collection[str]]) -> Collection[str]:
    if name not in components:
        fix = (
            f"It has: {', '.join(components)}."
            if components
            else "It has no components at all, so remove `components`."
        )
        raise SettingError(f"The model has no component `{name}`.", fix, key=("components", name))
    return components[name]


def _match(rule: NameRule, layers: Sequence[str], component: str | None) -> RuleMatch:
    if matched := matching_names(rule.pattern, layers):
        return RuleMatch(rule.pattern, component, tuple(matched))
    key = (*(("components", component) if component else ()), "mixed_precision", "by_name", rule.pattern)
    raise SettingError(f"`{rule.pattern}` matches no linear layer.", suggest_names(rule.pattern, layers), key=key)
