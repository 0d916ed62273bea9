"""Which precision each layer is asked to have, by the scheme and the manual rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from np_cli.errors import SettingError
from np_cli.formats.precision import Precision
from np_cli.models.layers import Layer, Member
from np_cli.models.operators import Operator
from np_cli.quantize.graph.precision import resolve_precision, rule_key, rule_precision
from np_cli.quantize.graph.settings import QuantizeSettings, Rule, RuleKind
from np_cli.quantize.names import matching_names, suggest_names

BY_SCHEME = "scheme"
NOT_FINITE = "a weight that holds infinity or NaN"  # such as a table of masks


@dataclass(frozen=True)
class Decision:
    precision: Precision | None  # None is float
    chosen_by: str


Decisions = Mapping[str, Decision]
"""By `Layer.key`."""


class RuleMatcher:
    """Applies rules to the modules of one model."""

    def __init__(self, modules: Iterable[Member]) -> None:
        self.modules = list(dict.fromkeys(modules))
        self._names_by_pattern: dict[str, set[str]] = {}

    @classmethod
    def of(cls, layers: Sequence[Layer], float_modules: Iterable[Member]) -> "RuleMatcher":
        return cls([*(member for layer in layers for member in layer.members), *float_modules])

    def matches(self, rule: Rule, operator: Operator | None, members: Sequence[Member]) -> bool:
        if rule.kind is RuleKind.BY_OPERATOR:
            return rule.pattern == operator
        if rule.kind is RuleKind.BY_MODULE:
            return any(rule.pattern == str(member.id) for member in members)
        if rule.pattern not in self._names_by_pattern:
            names = [member.name for member in self.modules]
            self._names_by_pattern[rule.pattern] = set(matching_names(rule.pattern, names))
        return any(member.name in self._names_by_pattern[rule.pattern] for member in members)

    def decide(self, operator: Operator, members: Sequence[Member], settings: QuantizeSettings) -> Decision:
        """The last matching rule of the highest kind wins."""
        matching = [rule for rule in settings.rules if self.matches(rule, operator, members)]
        if not matching and operator is Operator.EMBEDDING and not settings.techniques.integer_embeddings:
            return Decision(None, "integer_embeddings false")
        if not matching:
            return Decision(resolve_precision(settings), BY_SCHEME)
        winner = max(reversed(matching), key=lambda rule: list(RuleKind).index(rule.kind))
        precision = rule_precision(settings, winner)
        for rule in matching:
            if rule.kind is RuleKind.BY_MODULE and rule_precision(settings, rule) != precision:
                problem = f"Modules {rule.pattern} and {winner.pattern} run as one kernel, but their overrides differ."
                raise SettingError(problem, "Give them the same override, or remove one.", key=rule_key(rule))
        return Decision(precision, describe_rule(winner))

    def unmatched(self, rule: Rule, layers: Sequence[Layer] = ()) -> SettingError:
        if rule.kind is RuleKind.BY_NAME:
            fix = suggest_names(rule.pattern, [member.name for member in self.modules])
        elif rule.kind is RuleKind.BY_MODULE:
            last = max((member.id for member in self.modules), default=0)
            fix = f"Ids end at {last}, and some are optimized away. `np modules ls` lists them all."
        else:
            operators = ", ".join(sorted({layer.operator for layer in layers})) or "none"
            fix = f"This model has {operators}. `np modules ls` lists them all."
        return SettingError(f"`{rule.pattern}` under {rule.kind} matches no module.", fix, key=rule_key(rule))


def decide(layers: Sequence[Layer], float_modules: Iterable[Member], settings: QuantizeSettings) -> dict[str, Decision]:
    matcher = RuleMatcher.of(layers, float_modules)
    return {layer.key: matcher.decide(layer.operator, layer.members, settings) for layer in layers}


def describe_rule(rule: Rule) -> str:
    return f"{rule.kind} {rule.pattern}"


def match_rules(
    layers: Sequence[Layer], float_modules: Iterable[Member], settings: QuantizeSettings
) -> dict[str, list[str]]:
    """The names of the modules that each rule matches. A rule that can have no effect is an error."""
    others = list(float_modules)
    matcher, matched = RuleMatcher.of(layers, others), {}
    modules = [(layer.operator, member) for layer in layers for member in layer.members]
    for rule in settings.rules:
        names = [member.name for operator, member in modules if matcher.matches(rule, operator, [member])]
        names += [member.name for member in others if matcher.matches(rule, None, [member])]
        if not names:
            raise matcher.unmatched(rule, layers)
        reached = [layer for layer in layers if matcher.matches(rule, layer.operator, layer.members)]
        if rule_precision(settings, rule) is not None and all(layer.obstacle for layer in reached):
            why = reached[0].obstacle if reached else "it has no integer kernel"
            problem = f"`{rule.pattern}` reaches nothing that can be quantized ({names[0]}: {why})."
            raise SettingError(problem, "Remove the rule; `np modules ls` shows what can.", key=rule_key(rule))
        matched[describe_rule(rule)] = list(dict.fromkeys(names))
    return matched
