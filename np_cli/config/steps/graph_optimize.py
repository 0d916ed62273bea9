"""The settings of graph_optimize."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from np_cli.config.declaration import KeepEmpty, OneOf, Settings
from np_cli.config.steps.kind import Defaults, Resolved, StepKind
from np_cli.errors import SettingError
from np_cli.optimize.handlers.catalog import HANDLER_NAMES
from np_cli.optimize.settings import OptimizeSettings
from np_cli.targets.lookup import graph_support, unreachable_handlers

Handler = Annotated[str, OneOf(HANDLER_NAMES, "handler")]
_HANDLERS = ("pattern_handlers",)


class OptimizeChoices(Settings):
    pass


class OptimizeDetail(Settings):
    # With every handler commented out, YAML reads the list as null. That means none, not the default set.
    pattern_handlers: Annotated[
        list[Handler] | None, BeforeValidator(lambda names: [] if names is None else names), KeepEmpty()
    ] = Field(default=None, description="The rewrites to apply. Comment one out to leave it out.")


def _resolve(choices: OptimizeChoices, detail: OptimizeDetail, target: str) -> Resolved[OptimizeSettings]:
    listed = graph_support(target).default_handlers if detail.pattern_handlers is None else detail.pattern_handlers
    handlers = tuple(sorted(set(listed)))
    warnings = [SettingError(text, key=_HANDLERS) for text in unreachable_handlers(handlers, target)]
    return Resolved(OptimizeSettings(handlers), warnings=warnings)


def _defaults(choices: OptimizeChoices, target: str) -> Defaults:
    return {_HANDLERS: graph_support(target).default_handlers}


def _foreign(target: str) -> list[tuple[str, ...]]:
    return [(*_HANDLERS, name) for name in HANDLER_NAMES if name not in graph_support(target).handlers]


GRAPH_OPTIMIZE = StepKind(
    name="graph_optimize",
    short_name="go",
    about="Rewrites the graph into a leaner one that computes the same.",
    choices=OptimizeChoices,
    detail=OptimizeDetail,
    resolve=_resolve,
    defaults=_defaults,
    uses_batch_size=False,
    foreign=_foreign,
)
