"""What a sweep that names a winner needs of its trials, and what they then share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from np_cli.config.document import Place
from np_cli.config.recipe import Recipe
from np_cli.config.run_files import Cost
from np_cli.errors import InputError
from np_cli.prune.settings import Quantizing

PRUNING_STEP = "graph_prune[0]"


@dataclass(frozen=True)
class Ladder:
    """The amounts of pruning, which are all made from one fit. That is timed as the first pruned trial runs."""

    shares: tuple[float, ...]  # falling, and below 1
    target: str
    quantizing: Quantizing | None
    step_id: str = PRUNING_STEP


def kept_share(recipe: Recipe) -> float:
    return next((step.resolved.settings.keep or 1.0 for step in recipe.steps if step.id == PRUNING_STEP), 1.0)


def shared_ladder(recipes: Sequence[Recipe], targets: Sequence[str]) -> Ladder:
    shares = [kept_share(recipe) for recipe in recipes]
    first = next((at for at, share in enumerate(shares) if share < 1), 0)
    steps = recipes[first].steps
    quantizing = next((step.settings_among(steps).quantizing for step in steps if step.id == PRUNING_STEP), None)
    return Ladder(tuple(sorted(set(shares) - {1}, reverse=True)), targets[first], quantizing)


def winner_errors(recipe: Recipe, place: Place, *, is_sweep: bool) -> Iterator[InputError]:
    """`place` is that of `winner`."""
    if recipe.winner is None:
        return
    last = len(recipe.steps)
    if not is_sweep:
        yield place.error("There is no `sweep` to name the winner of.", "Add one, or remove `winner`.")
    if any(step.kind.is_last or step.kind.passes_on for step in recipe.steps):
        yield place.error("The search and the Roofline choose their own best mix.", "Remove `winner`.")
    elif all(entry.target.position != last for entry in recipe.evaluations):
        yield place.error("A winner must be evaluated.", "Add `evaluate: [OUTPUT_MODEL]`, with what you `require`.")
    elif recipe.winner.by is Cost.LATENCY and all(entry.stage.position != last for entry in recipe.profiles):
        yield place.error("To win by latency, a trial must be timed.", "Add `profile: [OUTPUT_MODEL]`.")
