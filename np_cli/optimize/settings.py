"""What graph_optimize is asked to do. Nothing heavy is imported."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizeSettings:
    pattern_handlers: tuple[str, ...]  # sorted, since their order in the file has no effect
