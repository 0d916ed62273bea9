"""What a search found."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from np_cli.measure.scores import Scores
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.mix import Mix
from np_cli.search.roofline.scorer import Estimate
from np_cli.search.settings import SearchSettings
from np_cli.search.verdicts import DropBudget, MixVerdict
from np_cli.search.weights import MixWeights
from np_cli.summaries.roofline import Costs
from np_cli.summaries.search import (
    Baseline,
    Deployment,
    EvaluatedMix,
    MeasuredSpeed,
    Measurement,
    SearchCandidate,
    SearchSummary,
)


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
    algorithm: Algorithm
    deployment: Deployment
    weights: MixWeights = field(compare=False)
    measured: Measurement | None = None

    def summary(self) -> SearchSummary:
        best = replace(_row(self.best), overrides=self.best.estimate.mix.overrides) if self.best else None
        return SearchSummary(
            engine=self.settings.engine.name,
            hardware=self.settings.roofline.hardware.name,
            roofline=self.settings.roofline.serving(),
            metric=self.baseline.name,
            max_drop=self.budget.max_drop,
            drop_is_relative=self.budget.is_relative,
            baseline=Baseline(**self.native.figures(Costs), value=self.baseline.value, samples=len(self.baseline)),
            candidates=[SearchCandidate(**each.figures(Costs), modes=each.mix.named_modes) for each in self.candidates],
            evaluations=list(map(_row, self.trials)),
            best=best,
            algorithm=self.algorithm,
            deployment=self.deployment,
            measured=self.measured,
        )

    def highlights(self) -> list[str]:
        lines = [f"Baseline {self.baseline.name}: {self.baseline.value:.5g} on {len(self.baseline)} samples"]
        if self.best:
            estimate, verdict, show = self.best.estimate, self.best.verdict, self.budget.show
            unseen = " that the choice never saw" if self.best.stage is SearchStage.CONFIRM else ""
            lines += [
                f"Best of {len(self.trials)} evaluated: {estimate.mix.label}, with weights rounded by {self.algorithm}",
                f"It drops {show(verdict.drop)} (95%: {' to '.join(map(show, verdict.drop_interval))}) "
                f"on {verdict.samples} samples{unseen}, within {show(self.budget.max_drop)}",
                f"Its weights are {1 - estimate.weight_bytes / self.native.weight_bytes:.1%} smaller, and "
                f"{self._gain(estimate)} on {self.settings.roofline.hardware.description}",
            ]
        if self.measured:
            speeds = {"the original": self.measured.baseline, "the best mix": self.measured.best}
            lines += [_measured(self.measured.device, name, speed) for name, speed in speeds.items() if speed]
        return lines

    def _gain(self, best: Estimate) -> str:
        if best.batch and not self.native.batch:
            return f"unlike the original it fits, at an estimated {best.decode_tokens_per_second:,.0f} tokens/s"
        speed = best.decode_tokens_per_second / self.native.decode_tokens_per_second
        batches = f", at a batch of {best.batch} in place of {self.native.batch}," * (best.batch != self.native.batch)
        return f"it decodes an estimated {speed:.2f}x as fast{batches}"


def _measured(device: str, name: str, speed: MeasuredSpeed) -> str:
    return (
        f"Measured on {device}, {name} decodes {speed.decode_tokens_per_second:,.0f} tokens/s at a batch of "
        f"{speed.batch} (estimated: {speed.estimate.decode_tokens_per_second:,.0f}), and its first token takes "
        f"{speed.time_to_first_token_ms:,.1f} ms ({speed.estimate.time_to_first_token_ms:,.1f})"
    )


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
