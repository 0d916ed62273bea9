"""The settings of graph_optimize."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from np_cli.config.declaration import KeepEmpty, OneOf, Settings
from np_cli.config.steps.kind import Defaults, Resolved, StepKind
from np_cli.engines.graph.handlers.catalog import GRAPH_HANDLERS, HANDLER_NAMES, PROGRAM_HANDLERS, default_handlers
from np_cli.engines.graph.quantize.settings import XNNPACK
from np_cli.errors import SettingError

Handler = Annotated[str, OneOf(HANDLER_NAMES, "handler")]
_HANDLERS = ("pattern_handlers",)
_NAMED = 5


@dataclass(frozen=True)
class OptimizeSettings:
    pattern_handlers: tuple[str, ...]  # sorted, since their order in the file has no effect


class OptimizeChoices(Settings):
    pass


class OptimizeDetail(Settings):
    # With every handler commented out, YAML reads the list as null. That means none, not the default set.
    pattern_handlers: Annotated[
        list[Handler] | None, BeforeValidator(lambda names: [] if names is None else names), KeepEmpty()
    ] = Field(default=None, description="The rewrites to apply. Comment one out to leave it out.")


def _resolve(choices: OptimizeChoices, detail: OptimizeDetail, target: str) -> Resolved[OptimizeSettings]:
    handlers = sorted(set(_usual(target) if detail.pattern_handlers is None else detail.pattern_handlers))
    warnings = [SettingError(text, key=_HANDLERS) for text in out_of_reach(handlers) if target == XNNPACK]
    return Resolved(OptimizeSettings(tuple(handlers)), warnings=warnings)


def out_of_reach(handlers: Sequence[str]) -> list[str]:
    """A warning, if some of them cannot reach XNNPACK."""
    listed = [name for name in handlers if name in GRAPH_HANDLERS]
    names = ", ".join(listed[:_NAMED]) + f" and {len(listed) - _NAMED} more" * (len(listed) > _NAMED)
    text = f"{names} cannot reach the target xnnpack, which lowers the PyTorch program and never sees ONNX."
    return [f"{text} Remove {'them' if listed[1:] else 'it'} from `pattern_handlers`."] if listed else []


def _usual(target: str) -> tuple[str, ...]:
    return PROGRAM_HANDLERS if target == XNNPACK else default_handlers(target)


def _defaults(choices: OptimizeChoices, target: str) -> Defaults:
    return {_HANDLERS: _usual(target)}


GRAPH_OPTIMIZE = StepKind(
    name="graph_optimize",
    short_name="go",
    about="Rewrites the graph into a leaner one that computes the same.",
    choices=OptimizeChoices,
    detail=OptimizeDetail,
    resolve=_resolve,
    defaults=_defaults,
    uses_batch_size=False,
    foreign={XNNPACK: [(*_HANDLERS, name) for name in GRAPH_HANDLERS]},
)
