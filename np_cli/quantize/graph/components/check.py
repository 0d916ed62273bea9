"""A step's check of the whole pipeline, once each component has passed its own."""

from collections.abc import Sequence

from np_cli.data.card import read_card
from np_cli.data.samples import Samples
from np_cli.measure.components.evaluate import evaluate_pipelines
from np_cli.measure.evaluate import ModelPair
from np_cli.measure.metrics import Metric, Requirement, judge
from np_cli.measure.ruin import Findings
from np_cli.models.session import ModelFile
from np_cli.progress import Progress
from np_cli.quantize.graph.check import CHECKED_SAMPLES, MOST_JUDGING_SAMPLES
from np_cli.summaries.graph_quantize import PipelineCheck

_CURE = "`np analyze sensitivity` shows which modules cause the error."


def check_pipeline(
    source: ModelFile,
    result: ModelFile,
    samples: Samples,
    budget: Sequence[Requirement],
    device: str,
    progress: Progress,
) -> tuple[PipelineCheck, Findings]:
    checked = samples.take(MOST_JUDGING_SAMPLES if budget else CHECKED_SAMPLES)
    comparison = ModelPair(source, result, (Metric.SNR, Metric.AGREEMENT, *(limit.metric for limit in budget)))
    [evaluation] = evaluate_pipelines(
        [comparison],
        checked,
        device=device,
        by_component=False,
        progress=lambda _, done, total: progress("Checking the whole pipeline", done, total),
    )
    snr, agreement, *limited = evaluation.metrics
    verdicts = [
        judge(limit, each.value, each.source_value, near_chance=each.near_chance)
        for limit, each in zip(budget, limited, strict=True)
    ]
    tokens = agreement.value if read_card(source.path).generation else None
    unmet = [f"For the whole pipeline, {verdict.message}" for verdict in verdicts if not verdict.met]

    findings = Findings(evaluation.ruined, evaluation.warnings).explained(lambda: _CURE)
    return PipelineCheck(len(checked), samples.is_random, snr.outputs, tokens, unmet), findings
