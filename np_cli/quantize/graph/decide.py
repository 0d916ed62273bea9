"""Which precision each layer is asked to have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from np_cli.errors import SettingError, nearest
from np_cli.formats.precision import Precision
from np_cli.models.onnx.modules import Member
from np_cli.models.operators import Operator
from np_cli.quantize.graph.precision import resolve_precision, rule_key, rule_precision
from np_cli.quantize.graph.settings import QuantizeSettings, Rule, RuleKind

BY_SCHEME = "scheme"
NOT_FINITE = "a weight that holds infinity or NaN"  # such as a table of masks
FRONT_END = "the default for a generating model's convolutions"  # they do little of the work, and much of the damage


class Unit(Protocol):
    """What deciding needs of a layer, whether it is in an ONNX graph or in a program."""

    @property
    def key(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def operator(self) -> Operator: ...
    @property
    def members(self) -> tuple[Member, ...]: ...
    @property
    def module_names(self) -> list[str]: ...
    @property
    def weight(self) -> object | None: ...
    @property
    def obstacle(self) -> str | None: ...


@dataclass(frozen=True)
class Choice:
    precision: Precision | None  # None is float
    chosen_by: str


Decisions = Mapping[str, Choice]
"""By `Layer.key`."""


class Decided(Protocol):
    @property
    def decisions(self) -> Decisions: ...


def decide(layers: Sequence[Unit], settings: QuantizeSettings) -> dict[str, Choice]:
    return {layer.key: choose(layer.operator, layer.members, settings) for layer in layers}


def choose(operator: Operator, answers_to: Sequence[Member], settings: QuantizeSettings) -> Choice:
    """The last matching rule of the highest kind wins."""
    matching = [rule for rule in settings.rules if reaches(rule, operator, answers_to)]
    if not matching and operator is Operator.EMBEDDING and not settings.techniques.integer_embeddings:
        return Choice(None, "integer_embeddings false")
    if not matching:
        return Choice(resolve_precision(settings), BY_SCHEME)
    winner = max(reversed(matching), key=lambda rule: list(RuleKind).index(rule.kind))
    precision = rule_precision(settings, winner)
    for rule in matching:
        if rule.kind is RuleKind.BY_MODULE and rule_precision(settings, rule) != precision:
            problem = f"Modules {rule.pattern} and {winner.pattern} run as one kernel, but their overrides differ."
            raise SettingError(problem, "Give them the same override, or remove one.", key=rule_key(rule))
    return Choice(precision, describe_rule(winner))


def describe_rule(rule: Rule) -> str:
    return f"{rule.kind} {rule.pattern}"


def match_rules(layers: Sequence[Unit], others: Sequence[Member], settings: QuantizeSettings) -> dict[str, list[str]]:
    """The modules that each rule reaches. `others` are the modules that are always in float, such as norms."""
    matched = {}
    for rule in settings.rules:
        reached = [layer for layer in layers if reaches(rule, layer.operator, layer.members)]
        names = [
            member.name for layer in reached for member in layer.members if reaches(rule, layer.operator, [member])
        ]
        names += [member.name for member in others if reaches(rule, None, [member])]
        if not names:
            raise unmatched(rule, layers, others)
        if rule_precision(settings, rule) is not None and all(layer.obstacle for layer in reached):
            why = reached[0].obstacle if reached else "it has no integer kernel"
            problem = f"`{rule.pattern}` reaches nothing that can be quantized ({names[0]}: {why})."
            raise SettingError(problem, "Remove the rule; `np modules ls` shows what can.", key=rule_key(rule))
        matched[describe_rule(rule)] = list(dict.fromkeys(names))
    return matched


def reaches(rule: Rule, operator: Operator | None, answers_to: Sequence[Member]) -> bool:
    match rule.kind:
        case RuleKind.BY_OPERATOR:
            return rule.pattern == operator
        case RuleKind.BY_MODULE:
            return any(rule.pattern == str(member.id) for member in answers_to)
    # People call the whole network `model`, so `model.lm_head` finds `lm_head`. A pattern that needs no such help
    # to match `model.` itself, like `model.*`, is about the part of that name alone.
    prefixes = ("",) if re.match(rule.pattern, "model.") else ("", "model.")
    return any(re.match(rule.pattern, prefix + member.name) for member in answers_to for prefix in prefixes)


def unmatched(rule: Rule, layers: Sequence[Unit], others: Sequence[Member]) -> SettingError:
    every = [*(member for layer in layers for member in layer.members), *others]
    if rule.kind is RuleKind.BY_OPERATOR:
        hint = f"This model has {', '.join(sorted({layer.operator for layer in layers})) or 'none'}."
    elif rule.kind is RuleKind.BY_MODULE:
        hint = f"Ids end at {max((member.id for member in every), default=0)}, and some are optimized away."
    elif inside := [member.name for member in every if re.search(rule.pattern, member.name)]:
        hint = f"Patterns match from a name's start: `.*{rule.pattern}` would find {inside[0]}."
    else:
        names = [member.name for member in every]
        hint = f"The nearest names are {', '.join(nearest(rule.pattern, names) or names[:3])}."
    problem = f"`{rule.pattern}` under {rule.kind} matches no module."
    return SettingError(problem, f"{hint} `np modules ls` lists them all.", key=rule_key(rule))
