"""From graph_quantize's settings to each component's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.data.card import Component, read_card
from np_cli.errors import SettingError, did_you_mean
from np_cli.measure.metrics import Metric, Requirement
from np_cli.models.layers import Member
from np_cli.models.onnx.files import load_graph
from np_cli.models.onnx.layers import OnnxLayer, find_layers, float_modules
from np_cli.models.onnx.modules import label_modules
from np_cli.quantize.graph.decide import RuleMatcher, match_rules
from np_cli.quantize.graph.precision import rule_key
from np_cli.quantize.graph.settings import QuantizeSettings, Rule, RuleKind


@dataclass(frozen=True)
class ComponentPlan:
    """What the step does to one component."""

    component: Component
    settings: QuantizeSettings | None  # None leaves it in float
    num_samples: int | None = None  # by default the step's
    has_block: bool = False
    own_rules: tuple[Rule, ...] = ()
    divides_budget: bool = False  # its budget is a part of the step's

    @contextmanager
    def locating(self, step: QuantizeSettings) -> Iterator[None]:
        """Points an engine's refusal at the component's block, unless it is about one of the step's own rules."""
        try:
            yield
        except SettingError as error:
            inherited = {rule_key(rule) for rule in step.rules} - {rule_key(rule) for rule in self.own_rules}
            is_own = self.has_block and error.key[:3] not in inherited and error.key != ("batch_size",)
            key = ("components", self.component.name, *error.key) if is_own else error.key
            raise SettingError(f"In {self.component.name}: {error.problem}", error.fix, error.where, key) from error


@dataclass(frozen=True)
class _Modules:
    layers: Sequence[OnnxLayer]
    others: Sequence[Member]

    def has(self, rule: Rule) -> bool:
        matcher = RuleMatcher.of(self.layers, self.others)
        in_layers = any(matcher.matches(rule, layer.operator, layer.members) for layer in self.layers)
        return in_layers or matcher.matches(rule, None, self.others)

    def refusal(self, rule: Rule, settings: QuantizeSettings) -> SettingError | None:
        try:
            match_rules(self.layers, self.others, replace(settings, rules=(rule,)))
        except SettingError as error:
            return error
        return None


def divide_settings(folder: Path, step: QuantizeSettings) -> list[ComponentPlan]:
    """A rule of the step acts in each component where it matches, and must match in one."""
    card = read_card(folder)
    components = {each.name: each for each in card.components}
    blocks = {each.name: each for each in step.components}
    for name in sorted(blocks.keys() - components.keys()):
        fix = f"{did_you_mean(name, components)}The components are {', '.join(components)}."
        raise SettingError(f"The model has no component `{name}`.", fix, key=("components", name))
    has_rules = step.rules or any(each.settings and each.settings.rules for each in step.components)
    modules = {name: _modules(folder / each.file) for name, each in components.items()} if has_rules else {}
    matching = {rule: _components_matching(rule, modules, step) for rule in step.rules}

    plans = []
    for name, component in components.items():
        block = blocks.get(name)
        own = block.settings if block else replace(step, rules=(), components=())
        if own is None:
            plans.append(ComponentPlan(component, None))
            continue
        for rule in own.rules:
            _require_in(name, rule, modules)
        inherited = (rule for rule in step.rules if name in matching[rule])
        settings = replace(own, rules=(*inherited, *own.rules), generates=card.generation is not None)
        divides = bool(own.automatic and step.automatic and own.automatic.budget == step.automatic.budget)
        if divides and own.automatic:
            parts = len(components) - sum(each.settings is None for each in step.components)
            budget = tuple(_part_of(limit, parts) for limit in own.automatic.budget)
            settings = replace(settings, automatic=replace(own.automatic, budget=budget))
        count = block.num_samples if block else None
        plans.append(ComponentPlan(component, settings, count, block is not None, own.rules, divides))
    return plans


def _modules(path: Path) -> _Modules:
    model = load_graph(path)
    label_modules(model)
    layers = find_layers(model)
    return _Modules(layers, list(float_modules(model, layers)))


def _components_matching(rule: Rule, modules: dict[str, _Modules], step: QuantizeSettings) -> list[str]:
    if rule.kind is RuleKind.BY_MODULE:
        fix = f"Move it under the component that `np modules ls` shows: `components: {{{next(iter(modules))}: ...}}`."
        raise SettingError(
            "Each component numbers its own modules, so an id alone names none.", fix, key=rule_key(rule)
        )
    refusals = {name: each.refusal(rule, step) for name, each in modules.items() if each.has(rule)}
    if not refusals:
        layers = [layer for each in modules.values() for layer in each.layers]
        raise RuleMatcher.of(layers, [member for each in modules.values() for member in each.others]).unmatched(
            rule, layers
        )
    if len(errors := [error for error in refusals.values() if error]) == len(refusals):
        raise errors[0]
    return [name for name, error in refusals.items() if not error]


def _require_in(name: str, rule: Rule, modules: dict[str, _Modules]) -> None:
    elsewhere = [other for other, each in modules.items() if each.has(rule)]
    if rule.kind is RuleKind.BY_NAME and elsewhere and name not in elsewhere:
        problem = f"`{rule.pattern}` matches no module of {name}. It matches in {elsewhere[0]}."
        fix = f"Move it under `components.{elsewhere[0]}`, or up to the step."
        raise SettingError(problem, fix, key=("components", name, *rule_key(rule)))


def _part_of(limit: Requirement, parts: int) -> Requirement:
    """The components' errors add up, so each may use an equal part of what the step's budget allows."""
    bound = limit.bound
    if bound is not None and limit.metric in (Metric.SNR, Metric.WORST_CHANNEL_SNR):
        bound += 10 * math.log10(parts)
    elif bound is not None and limit.metric in (Metric.AGREEMENT, Metric.COSINE):
        bound = 1 - (1 - bound) / parts
    elif bound is not None and limit.metric in (Metric.MSE, Metric.KLD):
        bound /= parts
    elif bound is not None and limit.metric in (Metric.MAE, Metric.PCTL_MAX):
        bound /= math.sqrt(parts)
    return replace(limit, bound=bound, max_drop=limit.max_drop and limit.max_drop / parts)
