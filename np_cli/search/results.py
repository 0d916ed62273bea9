"""What a search found."""

from dataclasses import dataclass, replace
from enum import StrEnum

from np_cli.measure.scores import Scores
from np_cli.search.mix import Mix
from np_cli.search.roofline.scorer import Estimate
from np_cli.search.settings import SearchSettings
from np_cli.search.verdicts import DropBudget, MixVerdict
from np_cli.summaries.roofline import Costs, Serving
from np_cli.summaries.search import Baseline, EvaluatedMix, SearchCandidate, SearchSummary


class SearchStage(StrEnum):
    PARTITIONS = "walk"
    REFINE = "refine"
    CONFIRM = "confirm"  # on the samples that were held back


@dataclass(frozen=True)
class MixTrial:
    stage: SearchStage
    estimate: Estimate
    verdict: MixVerdict
    stopped_early: bool = False


@dataclass(frozen=True)
class SearchResult:
    settings: SearchSettings
    budget: DropBudget
    baseline: Scores
    native: Estimate
    candidates: tuple[Estimate, ...]  # fastest first
    trials: tuple[MixTrial, ...]  # in the order in which they were made
    best: MixTrial | None
    mix: Mix | None  # the best one's, with its scales
    warnings: tuple[str, ...]
    unmet: str | None  # why there is no best

    def summary(self) -> SearchSummary:
        best = replace(_row(self.best), overrides=self.best.estimate.mix.overrides) if self.best else None
        return SearchSummary(
            engine=self.settings.engine.name,
            hardware=self.settings.roofline.hardware.name,
            roofline=Serving(**vars(self.settings.roofline)),
            metric=self.baseline.name,
            max_drop=self.budget.max_drop,
            drop_is_relative=self.budget.is_relative,
            baseline=Baseline(**self.native.figures(Costs), value=self.baseline.value, samples=len(self.baseline)),
            candidates=[SearchCandidate(**each.figures(Costs), modes=each.mix.named_modes) for each in self.candidates],
            evaluations=list(map(_row, self.trials)),
            best=best,
        )

    def highlights(self) -> list[str]:
        lines = [f"Baseline {self.baseline.name}: {self.baseline.value:.5g} on {len(self.baseline)} samples"]
        if self.best:
            estimate, verdict, show = self.best.estimate, self.best.verdict, self.budget.show
            unseen = " that the choice never saw" if self.best.stage is SearchStage.CONFIRM else ""
            speed = estimate.decode_tokens_per_second / self.native.decode_tokens_per_second
            lines += [
                f"Best of {len(self.trials)} evaluated: {estimate.mix.label}",
                f"It drops {show(verdict.drop)} (95%: {' to '.join(map(show, verdict.drop_interval))}) "
                f"on {verdict.samples} samples{unseen}, within {show(self.budget.max_drop)}",
                f"Its weights are {1 - estimate.weight_bytes / self.native.weight_bytes:.1%} smaller, and it decodes "
                f"an estimated {speed:.2f}x as fast on {self.settings.roofline.hardware.description}",
            ]
        return lines


def _row(trial: MixTrial) -> EvaluatedMix:
    mix = trial.estimate.mix
    return EvaluatedMix(
        **trial.estimate.figures(Costs),
        **vars(trial.verdict),
        modes=mix.named_modes,
        stage=trial.stage,
        label=mix.label,
        stopped_early=trial.stopped_early,
    )
