"""The plan: an experiment as a list of keyed tasks. Making it hashes the inputs, and opens no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from np_cli.config.recipe import Checkpoint, Evaluation, Recipe, Step
from np_cli.config.steps.graph_optimize import OptimizeSettings
from np_cli.data.descriptions import DataSource
from np_cli.engines.graph.handlers.catalog import PROGRAM_HANDLERS
from np_cli.engines.measure.metrics import Metric
from np_cli.engines.models.source import ModelKind, model_kind
from np_cli.errors import InputError, SettingError
from np_cli.runner.environment import machine_identity
from np_cli.runner.tasks import Builder, Locate, Task
from np_cli.runtimes.devices import passed_over_gpu, resolve_device
from np_cli.steps.jobs import CheckJob, Data, EvaluateJob, Labels, Pair, Part, PrepareJob, ProfileJob, StepJob, Timing
from np_cli.workspace.experiment import Experiment, Project
from np_cli.workspace.sources import Named, located, pointing_at


@dataclass(frozen=True)
class Comparison:
    """The metrics of an evaluate entry that concern one pair of checkpoints."""

    evaluation: Evaluation
    source: Checkpoint
    target: Checkpoint
    metrics: tuple[Metric, ...]


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    device: str
    notes: Sequence[str]
    calibration: Data | None
    evaluation: Data | None
    comparisons: Sequence[Comparison]
    check: Task
    models: Sequence[Task]  # by checkpoint position: INPUT_MODEL, then each step
    rule_checks: Sequence[Task]
    profile: Task | None
    evaluate: Task | None

    @property
    def tasks(self) -> list[Task]:
        measures = filter(None, (self.profile, self.evaluate))
        return [self.check, self.models[0], *self.rule_checks, *self.models[1:], *measures]


def make_plan(experiment: Experiment, builder: Builder) -> Plan:
    project, recipe = experiment.project, experiment.recipe
    with pointing_at(experiment.device_where):
        device = resolve_device(experiment.device)
    for named in project.inputs().values():
        with pointing_at(named.where):
            builder.hasher.contents(named.source)
    calibration, evaluation, notes = _divide_data(project, recipe)
    notes += filter(None, [passed_over_gpu(experiment.device)])
    timed_on = _one_at_a_time(evaluation or calibration)
    labels, locate = _labels(recipe), _locator(experiment)

    checked = CheckJob(
        project.model.source,
        calibration if recipe.steps or (recipe.profiles and not evaluation) else None,
        evaluation if recipe.evaluations or recipe.profiles else None,
        labels,
        Labels.NEEDED if _budgets_on_labels(recipe) else Labels.UNUSED,
    )
    check = builder.task("check_inputs", "check_inputs.run", checked, locate)
    prepared = PrepareJob(project.model.source, device, _program_handlers(project, recipe))
    models = [builder.task("prepare_model", "prepare_model.run", prepared, locate)]
    rule_checks = []
    for step in recipe.steps:
        resolved, in_step = step.resolved, _step_locator(step, locate)
        machine = machine_identity() if resolved.budget else None
        data = calibration if step.kind.uses_batch_size else _one_at_a_time(calibration)
        job = StepJob(models[-1].output, resolved.settings, data, resolved.num_samples, device, machine)
        if resolved.names_modules and step.position > 1:
            early = replace(job, input_model=models[0].output, data=None)
            rule_checks.append(builder.task(f"check_{step.id}", f"{step.kind.name}.check", early, in_step))
        models.append(builder.task(step.id, f"{step.kind.name}.run", job, in_step))

    profile = evaluate = None
    if recipe.profiles:
        timings = tuple(
            Timing(models[p.checkpoint.position].output, p.num_executions, p.timeout) for p in recipe.profiles
        )
        profile = builder.task("profile", "profile.run", ProfileJob(timings, timed_on, device, machine_identity()))
    comparisons = [comparison for entry in recipe.evaluations for comparison in _comparisons(entry)]
    if comparisons:
        pairs = tuple(
            Pair(
                models[c.source.position].output, models[c.target.position].output, c.metrics, not c.evaluation.metrics
            )
            for c in comparisons
        )
        evaluate = builder.task("evaluate", "evaluate.run", EvaluateJob(pairs, evaluation, labels, device), locate)
    return Plan(
        experiment, device, notes, calibration, evaluation, comparisons, check, models, rule_checks, profile, evaluate
    )


def _program_handlers(project: Project, recipe: Recipe) -> tuple[str, ...]:
    """All of them, so that experiments share one export, unless a first graph_optimize leaves some out."""
    first = recipe.steps[0].resolved.settings if recipe.steps else None
    if not isinstance(first, OptimizeSettings) or model_kind(project.model.source.path) is ModelKind.ONNX:
        return PROGRAM_HANDLERS
    return tuple(name for name in PROGRAM_HANDLERS if name in first.pattern_handlers)


def _divide_data(project: Project, recipe: Recipe) -> tuple[Data | None, Data | None, list[str]]:
    """The samples that steps may see, the samples that results are measured on, and what to tell the user."""

    def use(named: Named[DataSource], part: Part = Part.WHOLE) -> Data:
        return Data(named.source, part, recipe.batch_size)

    calibration, evaluation = project.calibration, project.evaluation
    if calibration and evaluation:
        same = calibration.source.path == evaluation.source.path and recipe.steps and recipe.evaluations
        note = "Calibration and evaluation are the same samples, so the scores may flatter the result."
        return use(calibration), use(evaluation), [note] if same else []
    only = calibration or evaluation
    if only is None:
        return None, None, ["The project has no data, so every check and measurement runs on random inputs."]
    calibrates = any(
        step.resolved.needs_calibration or (calibration and step.resolved.welcomes_calibration) for step in recipe.steps
    )
    if calibrates and recipe.evaluations:
        note = f"{only.name} is the only data set, so it is split, with a fixed seed, into calibration and evaluation."
        return use(only, Part.CALIBRATION), use(only, Part.EVALUATION), [note]
    if calibrates:
        return use(only), None, [] if calibration else [f"There is no calibration set, so {only.name} serves as one."]
    if calibration:
        note = f"There is no evaluation set, so results are measured on {only.name}, which the steps see too."
        return use(only), use(only), [note] if recipe.evaluations else []
    note = "There is no calibration set and no step needs one, so the steps check themselves on random inputs."
    return None, use(only), [note] if recipe.steps else []


def _one_at_a_time(data: Data | None) -> Data | None:
    return data and replace(data, batch_size=1)


def _comparisons(evaluation: Evaluation) -> list[Comparison]:
    if evaluation.metrics is None:
        required = tuple(requirement.metric for requirement in evaluation.requirements)
        return [Comparison(evaluation, evaluation.source, evaluation.target, required)]
    by_pair: dict[tuple[Checkpoint, Checkpoint], dict[Metric, None]] = {}
    for request in evaluation.metrics:
        by_pair.setdefault((request.source, request.target), {})[request.metric] = None
    return [Comparison(evaluation, *pair, tuple(metrics)) for pair, metrics in by_pair.items()]


def _labels(recipe: Recipe) -> Labels:
    if recipe.label_uses():
        return Labels.NEEDED
    return Labels.WELCOME if any(entry.metrics is None for entry in recipe.evaluations) else Labels.UNUSED


def _budgets_on_labels(recipe: Recipe) -> list[str]:
    """Where they are written."""
    budgets = ((step, step.resolved.budget) for step in recipe.steps)
    return [step.place_of(budget.key).where for step, budget in budgets if budget and budget.needs_labels]


def _locator(experiment: Experiment) -> Locate:
    def locate(error: InputError) -> InputError:
        key = error.key if isinstance(error, SettingError) else ()
        if key == ("batch_size",):
            return located(error, experiment.batch_size_where)
        if key == ("calibration", "labels"):
            return located(error, _budgets_on_labels(experiment.recipe)[0], "The budget needs calibration labels. ")
        if key == ("evaluation", "labels"):
            use = experiment.recipe.label_uses()[0]
            return located(error, use.where, f"{use.metric} needs labels. ")
        return error if error.where else located(error, experiment.project.model.where)

    return locate


def _step_locator(step: Step, otherwise: Locate) -> Locate:
    return lambda error: (
        step.locate(error) if isinstance(error, SettingError) and error.key != ("batch_size",) else otherwise(error)
    )
