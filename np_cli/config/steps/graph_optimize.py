"""The settings of graph_optimize."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from np_cli.config.declaration import KeepEmpty, OneOf, Settings
from np_cli.config.steps.kind import Defaults, Resolved, StepKind
from np_cli.engines.graph.handlers.catalog import HANDLER_NAMES, default_handlers

Handler = Annotated[str, OneOf(HANDLER_NAMES, "handler")]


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
    handlers = default_handlers(target) if detail.pattern_handlers is None else detail.pattern_handlers
    return Resolved(OptimizeSettings(tuple(sorted(set(handlers)))))


def _defaults(choices: OptimizeChoices, target: str) -> Defaults:
    return {("pattern_handlers",): tuple(default_handlers(target))}


GRAPH_OPTIMIZE = StepKind(
    name="graph_optimize",
    short_name="go",
    about="Rewrites the graph into a leaner one that computes the same.",
    choices=OptimizeChoices,
    detail=OptimizeDetail,
    resolve=_resolve,
    defaults=_defaults,
    uses_batch_size=False,
)
