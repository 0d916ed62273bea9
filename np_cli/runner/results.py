"""From a plan and what its tasks found to the report. Requirements are judged here, so a cached run judges them too."""

import platform
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from np_cli.config.recipe import Evaluation, NamedModel, Recipe, RequiredLimit, Step
from np_cli.errors import InputError
from np_cli.machine.devices import cpu_threads
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import judge
from np_cli.measure.sizes import checkpoint_bytes, file_bytes, result_bytes
from np_cli.models.hub import local_copy_notes
from np_cli.models.source import ModelKind, ModelSource, locate_model, model_kind
from np_cli.prune.settings import PruneSettings
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.report.comparison import unlike_conditions
from np_cli.report.model import (
    Environment,
    EvaluationReport,
    MetricReport,
    ModelReport,
    ProfileReport,
    Report,
    RequirementReport,
    Status,
    TaskReport,
    TrialReport,
    WinnerReport,
)
from np_cli.report.tables import slowdown
from np_cli.report.trials import pareto_flags, sweep_status, trial_warnings
from np_cli.runner.configuration import configuration
from np_cli.runner.environment import device_descriptions, library_versions, source_digest
from np_cli.runner.inputs import contents_of, step_inputs
from np_cli.runner.keys import Hasher, digest
from np_cli.runner.plan import Plan, comparisons_of
from np_cli.runner.plan_steps import Model
from np_cli.runner.schedule import Attempt
from np_cli.runner.settings_digest import HASH_VERSION, settings_digest
from np_cli.runner.tasks import BuildTask, Done
from np_cli.steps.jobs import SEED, Part
from np_cli.summaries.stored import SUMMARY_VERSION
from np_cli.targets.lookup import model_suffixes
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.store import TRIALS_FOLDER

_NO_RESULTS: dict[str, Any] = {"steps": [], "profile": [], "evaluate": [], "tasks": [], "checkpoints": {}}


@dataclass(frozen=True)
class Verdicts:
    """Of a sweep that names a winner."""

    winner: WinnerReport | None
    lost: Mapping[int, str]  # why, for each other trial
    missed: Container[int]  # the trials that are not accurate enough, or too large
    notes: Sequence[str]
    tasks: Sequence[TaskReport]
    has_results: bool  # whether any trial was judged, as against failed or passed over


def make_report(attempt: Attempt, hasher: Hasher) -> Report:
    """The report of one plan. If it was stopped early, that happened in the first task that is not done."""
    plan, done, stop = attempt.plan, attempt.done, attempt.stop
    recipe = plan.experiment.recipe
    ending = Status.CANCELLED if isinstance(stop, KeyboardInterrupt) else Status.FAILED
    stopped = stop and next((task for task in plan.tasks if task.id not in done), None)

    def task_report(task: BuildTask, step: Step | None = None) -> TaskReport:
        if task.id not in done:
            return TaskReport(id=task.id, key=task.key, status=ending if task is stopped else Status.SKIPPED)
        fields = asdict(done[task.id].record)
        if task in (plan.profile, plan.evaluate):
            del fields["summary"]  # it has a section of its own
        if step and _is_accepted_in_step(recipe, step):
            fields |= {"ruined": [], "warnings": fields["warnings"] + fields["ruined"]}
        status = Status.CACHED if done[task.id].is_cached else Status.SUCCEEDED
        artifacts = f"{step.position:02}_{step.kind.name}/artifacts" if step else None
        return TaskReport(
            id=task.id, key=task.key, status=status, artifacts=artifacts, summary_version=SUMMARY_VERSION, **fields
        )

    def entries(task: BuildTask | None) -> Sequence[Mapping[str, Any]]:
        return done[task.id].record.summary["entries"] if task and task.id in done else []

    evaluations, warnings = _evaluations(plan, entries(plan.evaluate))
    report = Report(
        status=ending if stop else Status.SUCCEEDED,
        experiment=plan.experiment.name,
        error=str(stop) if stop and ending is Status.FAILED else None,
        notes=[*plan.notes, *local_copy_notes(), *_sample_counts(plan, done)],
        warnings=[*warnings, *_near_chance(evaluations)],
        steps=[task_report(task, step) for task, step in zip(plan.chain.steps, recipe.steps, strict=True)],
        profile=[
            ProfileReport(id=entry.id, model=entry.stage.name, **result)
            for entry, result in zip(recipe.profiles, entries(plan.profile), strict=False)
        ],
        evaluate=evaluations,
        tasks=[task_report(task) for task in plan.tasks if task not in plan.chain.steps],
        checkpoints={
            name: _model_report(model, hasher)
            for name, position in recipe.stages.items()
            if (model := plan.chain.models[position]).task is None or model.task.id in done
        },
        environment=_environment(plan, hasher),
        configuration=configuration(plan.experiment),
    )
    if (pair := report.before_and_after()) and (warning := slowdown(*pair)):
        report.warnings.append(warning)
    return report.model_copy(update={"status": Status.REQUIREMENT_NOT_MET}) if report.unmet() and not stop else report


def sweep_report(
    trials: Sequence[ExperimentSpec],
    attempts: Sequence[Attempt | InputError],
    hasher: Hasher,
    verdicts: Verdicts | None = None,
) -> Report:
    """An error stands for a trial that could not be planned."""
    made = [make_report(each, hasher) if isinstance(each, Attempt) else each for each in attempts]
    environment = next(each.environment for each in made if isinstance(each, Report))
    reports = [
        each if isinstance(each, Report) else _refused_report(trial, each, environment)
        for trial, each in zip(trials, made, strict=True)
    ]
    if verdicts:
        reports = [_judged(report, number, verdicts) for number, report in enumerate(reports)]
    entries = []
    for number, (trial, report, pareto) in enumerate(zip(trials, reports, pareto_flags(reports), strict=True)):
        steps = [
            step.model_copy(update={"artifacts": step.artifacts and f"{TRIALS_FOLDER}/{number}/{step.artifacts}"})
            for step in report.steps
        ]
        fields: dict[str, Any] = dict(report) | {"steps": steps}
        lost = verdicts.lost.get(number) if verdicts else None
        entries.append(TrialReport(**fields, trial=number, settings=dict(trial.settings), pareto=pareto, lost=lost))
    error = None
    if failed := [entry for entry in entries if entry.status is Status.FAILED]:
        error = f"{len(failed)} of {len(entries)} trials failed. Trial {failed[0].trial}: {failed[0].error}"
    status, notes = sweep_status(reports), [note for report in reports for note in report.notes]
    if verdicts and status is not Status.CANCELLED and (verdicts.has_results or not failed):
        # A trial that failed has only lost.
        status, error = Status.SUCCEEDED if verdicts.winner else Status.REQUIREMENT_NOT_MET, None
    results: dict[str, Any] = _NO_RESULTS | {"tasks": list(verdicts.tasks) if verdicts else []}
    measured = [each for each in entries if each.status is not Status.SKIPPED]
    warnings = trial_warnings([entries[verdicts.winner.trial]] if verdicts and verdicts.winner else measured)
    warnings += (f"The trials are not alike. {text}" for text in unlike_conditions(measured))
    return Report(
        status=status,
        experiment=reports[0].experiment,
        error=error,
        notes=list(dict.fromkeys([*notes, *(verdicts.notes if verdicts else ())])),
        warnings=warnings,
        environment=reports[0].environment.model_copy(update={"settings_sha256": settings_digest(*trials)}),
        configuration={},
        trials=entries,
        winner=verdicts.winner if verdicts else None,
        **results,
    )


def _judged(trial: Report, number: int, verdicts: Verdicts) -> Report:
    """The confirmation, which a trial's own report lacks, has the last word. Some trials were never evaluated."""
    if trial.status in (Status.FAILED, Status.CANCELLED):
        return trial
    status = trial.status if trial.evaluate else Status.SKIPPED
    if number in verdicts.missed:
        status = Status.REQUIREMENT_NOT_MET
    elif verdicts.winner and verdicts.winner.trial == number:
        status = Status.SUCCEEDED
    return trial.model_copy(update={"status": status})


def _refused_report(trial: ExperimentSpec, error: InputError, environment: Environment) -> Report:
    """The report of a trial that could not be planned. `environment` is another trial's."""
    return Report(
        status=Status.FAILED,
        experiment=trial.name,
        error=str(error),
        notes=[],
        warnings=[],
        environment=environment.model_copy(update={"inputs": {}, "settings_sha256": settings_digest(trial)}),
        configuration=configuration(trial),
        **_NO_RESULTS,
    )


def metric_reports(result: Mapping[str, Any], source: str, target: str) -> list[MetricReport]:
    shared = {key: value for key, value in result.items() if key not in ("metrics", "ruined", "warnings")}
    return [MetricReport(source_model=source, target_model=target, **shared | metric) for metric in result["metrics"]]


def _evaluations(plan: Plan, results: Sequence[Mapping[str, Any]]) -> tuple[list[EvaluationReport], list[str]]:
    """The reports and their warnings. Ruin that the user's own requirement accepts is a warning."""
    metrics: defaultdict[Evaluation, list[MetricReport]] = defaultdict(list)
    ruined: defaultdict[Evaluation, list[str]] = defaultdict(list)
    warnings: list[str] = []
    for comparison, result in zip(comparisons_of(plan.experiment.recipe), results, strict=False):
        entry, source, target = comparison.evaluation, comparison.source, comparison.target
        metrics[entry] += (found := metric_reports(result, source.name, target.name))
        subject = f"{target.name} against {source.name}"
        warnings += (f"{entry.id}: {subject}: {text}" for text in result["warnings"])
        texts = [f"{subject}: {text}" for text in result["ruined"]]
        if _is_accepted_in_evaluation(plan.experiment.recipe, source, target, found):
            warnings += (f"{entry.id}: {text}" for text in texts)
        else:
            ruined[entry] += texts
    reports = [
        EvaluationReport(id=entry.id, metrics=found, requirements=_verdicts(entry, found), ruined=ruined[entry])
        for entry, found in metrics.items()
    ]
    return reports, warnings


def _is_accepted_in_step(recipe: Recipe, step: Step) -> bool:
    """Whether a `require` or budget takes the place of the default requirement, that nothing is ruined."""
    return step.resolved.budget is not None or _is_required(recipe, step.position)


def _is_accepted_in_evaluation(
    recipe: Recipe, source: NamedModel, target: NamedModel, metrics: Sequence[MetricReport]
) -> bool:
    """Whether a `require` that spans the later model, or a budget, takes the default requirement's place.

    A budget was judged on calibration samples, so it does not count if the evaluation shows it to be missed.
    """
    first, last = sorted((source.position, target.position))
    if _is_required(recipe, last):
        return True
    return any(step.resolved.budget and not _misses_budget(step, metrics) for step in recipe.steps[first:last])


def _is_required(recipe: Recipe, position: int) -> bool:
    """Whether a `require` compares a model from before the step at this position with one from after it."""
    spans = (sorted((each.source.position, each.target.position)) for each in recipe.evaluations if each.requirements)
    return any(first < position <= last for first, last in spans)


def _misses_budget(step: Step, metrics: Sequence[MetricReport]) -> bool:
    settings = step.resolved.settings
    return any(
        not judge(limit, metric.value, metric.source_value).met
        for limit in (settings.budget if isinstance(settings, QuantizeSettings | PruneSettings) else ())
        for metric in metrics
        if metric.name == limit.metric
    )


def _near_chance(evaluations: Sequence[EvaluationReport]) -> list[str]:
    """The warnings that a source model scores near chance, each once, unless a requirement's verdict has it."""
    verdicts = " ".join(verdict.message for entry in evaluations for verdict in entry.requirements)
    doubts = dict.fromkeys(metric.near_chance for entry in evaluations for metric in entry.metrics)
    return [doubt for doubt in doubts if doubt and doubt not in verdicts]


def _verdicts(entry: Evaluation, metrics: Sequence[MetricReport]) -> list[RequirementReport]:
    return [_verdict(each, metric) for each in entry.requirements for metric in metrics if metric.name == each.metric]


def _verdict(required: RequiredLimit, metric: MetricReport) -> RequirementReport:
    limit = required.limit.on(required.metric)
    verdict = judge(limit, metric.value, metric.source_value, metric.higher_is_better, near_chance=metric.near_chance)
    verdict = replace(verdict, message=verdict.message.replace(metric.name, metric.label, 1))
    return RequirementReport(
        name=metric.name, target_model=metric.target_model, where=required.where, **asdict(verdict)
    )


def _sample_counts(plan: Plan, done: Mapping[str, Done]) -> list[str]:
    counts = done[plan.check.id].record.summary if plan.check and plan.check.id in done else {}
    if (
        plan.confirm
        or not plan.calibration
        or plan.calibration.part is Part.WHOLE
        or "evaluation_samples" not in counts
    ):
        return []
    return [f"The split gave {counts['calibration_samples']} and {counts['evaluation_samples']} samples."]


def _model_report(model: Model, hasher: Hasher) -> ModelReport:
    if model.task:
        return ModelReport(key=model.task.key, size_bytes=result_bytes(model.task.output, model_suffixes()))
    source = model.input
    assert isinstance(source, ModelSource)
    if model_kind(source.path) is ModelKind.GGUF:
        size = file_bytes(Path(source.path))
    else:
        size = checkpoint_bytes(locate_model(replace(source, weights=False)).folder) if source.weights else 0
    return ModelReport(key=digest(hasher.contents(source)), size_bytes=size)


def _environment(plan: Plan, hasher: Hasher) -> Environment:
    inputs = {role: {"name": named.name, **hasher.contents(named.source)} for role, named in plan.inputs.items()}
    for role, source in step_inputs(plan.experiment).items():
        name = source.name if isinstance(source, LmTask | Path) else Path(source.path).name
        inputs[role] = {"name": name, **contents_of(source, hasher)}
    return Environment(
        np=metadata.version("np-cli"),
        source_sha256=source_digest(),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        libraries=library_versions(),
        device=plan.chain.device,
        hardware=device_descriptions(),
        instruction_set=this_instruction_set(),
        threads=cpu_threads(),
        seed=SEED,
        inputs=inputs,
        files=dict(plan.experiment.files),
        settings_sha256=settings_digest(plan.experiment),
        assignments=list(plan.experiment.assignments),
        hash_version=HASH_VERSION,
    )
