"""run.yaml and run.detail.yaml, resolved into indexed steps and measurements with every default filled in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from np_cli.config.declaration import DEFAULT, Section
from np_cli.config.document import Document, Place
from np_cli.config.measures import (
    INPUT_MODEL,
    OUTPUT_MODEL,
    EvaluateDetail,
    EvaluateEntry,
    Limit,
    MetricSettings,
    ProfileDetail,
    ProfileEntry,
    TaskSettings,
    requirement_errors,
)
from np_cli.config.parsing import S, parse
from np_cli.config.problems import Problems, suggest
from np_cli.config.run_files import (
    DETAIL_FILE,
    INDEXED,
    RUN_FILE,
    DetailFile,
    GlobalDetail,
    RunFile,
    StepEntry,
    Winner,
    outline_steps,
)
from np_cli.config.steps import STEP_KINDS
from np_cli.config.steps.kind import AnyKind, Resolved, order_error
from np_cli.errors import InputError, SettingError, nearest
from np_cli.measure.harness.files import LmTask, check_task
from np_cli.measure.metrics import Metric
from np_cli.quantize.llm.settings import LlmSettings


@dataclass(frozen=True)
class NamedModel:
    name: str
    position: int  # how many steps have acted on it


@dataclass(frozen=True)
class Step:
    id: str
    position: int  # from 1
    kind: AnyKind
    choices: Section
    detail: Section
    resolve: Callable[[Any, Any, str], Resolved[Any]]  # its kind's `resolve`, or `resolve_last`
    resolved: Resolved[Any]
    body: Place  # in run.yaml
    block: Place  # in run.detail.yaml

    def settings_among(self, steps: Sequence["Step"]) -> Any:
        """Its settings, with whatever it must know of the steps after it."""
        later = [step.resolved for step in steps if step.position > self.position]
        return self.kind.before(self.resolved.settings, later)

    def locate(self, error: SettingError) -> InputError:
        return self.place_of(error.key).error(error.problem, error.fix)

    def place_of(self, key: tuple[str, ...]) -> Place:
        """Where a setting is written. Some keys may stand in either file."""
        in_run_file = self.block.value is None or (
            key and key[0] in self.kind.choices.model_fields and self.block.at(key[0]).value in (None, DEFAULT)
        )
        return _ignoring_case(self.body if in_run_file else self.block, key)


@dataclass(frozen=True)
class ProfileRequest:
    id: str
    stage: NamedModel
    detail: ProfileDetail
    where: str = field(compare=False)  # of `prompt_tokens` or `new_tokens`


@dataclass(frozen=True)
class MetricRequest:
    metric: Metric
    source: NamedModel
    target: NamedModel
    where: str
    task: LmTask | None = None


@dataclass(frozen=True)
class RequiredLimit:
    metric: Metric
    limit: Limit
    where: str


@dataclass(frozen=True)
class Evaluation:
    id: str
    source: NamedModel
    target: NamedModel
    metrics: tuple[MetricRequest, ...] | None  # None until the task and the labels are known
    requirements: tuple[RequiredLimit, ...]
    sequence_length: int | None
    num_samples: int | None
    where: str = field(compare=False)  # of `sequence_length` or `num_samples`


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...]
    profiles: tuple[ProfileRequest, ...]
    evaluations: tuple[Evaluation, ...]
    stages: Mapping[str, int]
    batch_size: int
    gpu_device: str | None
    winner: Winner | None = None

    @property
    def measured_positions(self) -> set[int]:
        compared: list[Evaluation | MetricRequest] = [*self.evaluations]
        compared += (each for entry in self.evaluations for each in entry.metrics or ())
        models = [model for each in compared for model in (each.source, each.target)]
        return {model.position for model in (*models, *(each.stage for each in self.profiles))}

    def metric_uses(self) -> list[RequiredLimit | MetricRequest]:
        """Where the user names a metric."""
        uses: list[RequiredLimit | MetricRequest] = []
        for evaluation in self.evaluations:
            uses += evaluation.requirements
            uses += evaluation.metrics or ()
        return uses

    def label_uses(self) -> list[RequiredLimit | MetricRequest]:
        return [use for use in self.metric_uses() if use.metric.needs_labels]


def resolve_recipe(run: Document, detail: Document, target: str, problems: Problems) -> Recipe:
    """Whatever has an error is left out, and the error goes to `problems`."""
    outline = parse(RunFile, run.at(), problems)
    entries = outline_steps(run, problems)
    stages = _stages(entries)
    profiles = {f"profile[{index}]": item for index, item in enumerate(run.at("profile").items())}
    evaluations = {f"evaluate[{index}]": item for index, item in enumerate(run.at("evaluate").items())}
    settings = _global_detail(detail, [*(entry.id for entry in entries), *profiles, *evaluations], problems)
    blocks = detail.at("detail")
    read = (
        _step(entry, at, blocks.at(entry.id), target, problems, is_last=at == len(entries))
        for at, entry in enumerate(entries, 1)
    )
    steps = tuple(filter(None, read))
    known = [(STEP_KINDS[entry.name], entry.body) for entry in entries if entry.name in STEP_KINDS]
    for at, (kind, body) in enumerate(known):
        if error := order_error(kind, [before for before, _ in known[:at]], target):
            problems.add(body.error(error.problem, error.fix))
    _refuse_rounding_twice(steps, problems)
    for step in steps:
        try:
            step.settings_among(steps)
        except SettingError as refusal:
            problems.add(step.locate(refusal))
    timed = [_profile(id, item, blocks.at(id), stages, problems) for id, item in profiles.items()]
    compared = [_evaluation(id, item, blocks.at(id), stages, problems) for id, item in evaluations.items()]
    measures = tuple(filter(None, timed)), tuple(filter(None, compared))
    return Recipe(
        steps, *measures, stages, settings.batch_size, settings.gpu_device, outline.winner if outline else None
    )


def _refuse_rounding_twice(steps: Sequence[Step], problems: Problems) -> None:
    for first, second in pairwise(step for step in steps if isinstance(step.resolved.settings, LlmSettings)):
        if first.resolved.settings.precision:
            problem = f"{first.id} has already quantized the checkpoint, which would be rounded twice."
            problems.add(second.body.error(problem, "To compose two steps, give the first one `scheme: null`."))


def find_model(name: str, stages: Mapping[str, int], where: str) -> NamedModel:
    if name.upper() not in stages:
        raise InputError(f"This experiment has no model `{name}`.", suggest(name, stages), where)
    return NamedModel(name.upper(), stages[name.upper()])


def _stages(entries: Sequence[StepEntry]) -> dict[str, int]:
    by_step = {name.upper(): at for at, entry in enumerate(entries, 1) for name in (entry.name, entry.id)}
    return {INPUT_MODEL: 0, **by_step, OUTPUT_MODEL: len(entries)}


def _global_detail(detail: Document, ids: Sequence[str], problems: Problems) -> GlobalDetail:
    misplaced = [key for key in detail.at().names() if key in GlobalDetail.model_fields or INDEXED.fullmatch(key)]
    for key in misplaced:
        problems.add(detail.at(key).error(f"`{key}` is outside `detail`.", "Indent it under the key `detail:`."))
    parse(DetailFile, detail.at(), problems, without=misplaced)
    blocks = detail.at("detail")
    if not isinstance(blocks.value, dict):
        return GlobalDetail()
    strays = [key for key in blocks.names() if key not in ids and INDEXED.fullmatch(key)]
    for key in strays:
        fix = f"{suggest(key, ids)} An index counts from 0. `np experiments detail` comments out such blocks."
        problems.add(blocks.at(key).error(f"{RUN_FILE} has no `{key}`.", fix))
    known = [*ids, *strays]
    return parse(GlobalDetail, blocks, problems, without=known, also_suggest=ids) or GlobalDetail()


def _step(
    entry: StepEntry, position: int, block: Place, target: str, problems: Problems, *, is_last: bool
) -> Step | None:
    if not (kind := STEP_KINDS.get(entry.name)):
        return None
    in_detail_file, in_run_file = f"{DETAIL_FILE}, under `{entry.id}`", f"{RUN_FILE}, under `{entry.name}`"
    choices = _parse_own(kind.choices, entry.body, kind.detail, entry.id, in_detail_file, problems)
    detail = _parse_own(kind.detail, block, kind.choices, entry.id, in_run_file, problems)
    if choices is None or detail is None:
        return None
    resolve = (kind.resolve_last if is_last else None) or kind.resolve
    step = Step(entry.id, position, kind, choices, detail, resolve, resolve(choices, detail, target), entry.body, block)
    for error in step.resolved.errors:
        problems.add(step.locate(error))
    return step


def _parse_own(own: type[S], place: Place, other: type[Section], id: str, home: str, problems: Problems) -> S | None:
    """A step's settings lie in two files, so a key of one may be written in the other by mistake."""
    misplaced = [key for key in place.names() if key in other.model_fields.keys() - own.model_fields.keys()]
    for key in misplaced:
        written = place.at(key)
        if written.where.startswith("--set"):
            problems.add(written.error(f"`{key}` is not set in this block.", f"Set `{id}.{key}` by itself."))
        else:
            problems.add(written.error(f"`{key}` is not set in this file.", f"Move it to {home}."))
    unknown = (key for key in place.names() if key not in (*own.model_fields, *misplaced))
    alike = [name for key in unknown for name in nearest(key, list(other.model_fields), count=1)]
    return parse(own, place, problems, without=misplaced, also_suggest=alike)


def _profile(
    id: str, item: Place, block: Place, stages: Mapping[str, int], problems: Problems
) -> ProfileRequest | None:
    entry = _parse_own(ProfileEntry, item, ProfileDetail, id, f"{DETAIL_FILE}, under `{id}`", problems)
    detail = parse(ProfileDetail, block, problems)
    with problems.collecting():
        stage = entry and find_model(entry.model, stages, item.where)
        if stage and detail:
            where = block.at("prompt_tokens" if detail.prompt_tokens else "new_tokens").where
            return ProfileRequest(id, stage, detail, where)
    return None


def _evaluation(id: str, item: Place, block: Place, stages: Mapping[str, int], problems: Problems) -> Evaluation | None:
    entry, detail = parse(EvaluateEntry, item, problems), parse(EvaluateDetail, block, problems)
    if entry is None or detail is None:
        return None

    def find(name: str, place: Place) -> NamedModel:
        with problems.collecting():
            return find_model(name, stages, place.where)
        return NamedModel(name, 0)

    source = find(entry.source_model, item.at("source_model"))
    target = find(entry.target_model, item.at("target_model"))
    listing = (block if detail.metrics else item).at("metrics")
    metrics = []
    for index, single in enumerate(detail.metrics or entry.metrics or ()):
        [(metric, own)] = single.items()
        at = _ignoring_case(listing.at(index), (metric,))
        own_source = find(own.source_model, at.at("source_model")) if own.source_model else source
        own_target = find(own.target_model, at.at("target_model")) if own.target_model else target
        task = None
        with problems.collecting():
            task = resolve_task(metric, own, at)
        metrics.append(MetricRequest(metric, own_source, own_target, at.where, task))
    requirements = tuple(
        RequiredLimit(metric, limit, _ignoring_case(item.at("require"), (metric,)).where)
        for metric, limit in entry.require.items()
    )
    for requirement in requirements:
        with problems.collecting():
            _check_requirement(requirement, metrics, listing)
    length, count = detail.sequence_length or entry.sequence_length, detail.num_samples or entry.num_samples
    holder = block if detail.sequence_length or detail.num_samples else item
    where = holder.at("sequence_length" if length else "num_samples").where
    return Evaluation(id, source, target, tuple(metrics) or None, requirements, length, count, where)


def resolve_task(metric: Metric, settings: MetricSettings, place: Place) -> LmTask | None:
    """The task of an LM_EVAL item, checked. Its paths start at the folder of the file that holds it."""
    given = settings.model_dump(include=set(TaskSettings.model_fields), exclude_defaults=True)
    if metric is not Metric.LM_EVAL:
        if given:
            key = next(iter(given))
            raise place.at(key).error(f"{metric} takes no `{key}`: only LM_EVAL does.", "Remove it.")
        return None
    if not settings.task:
        raise place.error("LM_EVAL needs a `task`.", "Write `LM_EVAL: {task: gsm8k}`, or name a task's .yaml file.")
    folder = Path(place.document.name).parent
    for key in ("data", "task") if LmTask(settings.task).is_file else ("data",):
        if key in given:
            base = Path() if place.at(key).where.startswith("--") else folder
            given[key] = str((base / Path(given[key]).expanduser()).resolve())
    try:
        check_task(task := LmTask(**given))
    except InputError as error:
        raise place.error(error.placed_problem, error.fix) from error
    return task


def _check_requirement(requirement: RequiredLimit, metrics: Sequence[MetricRequest], listing: Place) -> None:
    metric, limit = requirement.metric, requirement.limit
    if metric is Metric.LM_EVAL and not metrics:
        fix = "Add it to `metrics`, as `LM_EVAL: {task: gsm8k}`."
        raise InputError("LM_EVAL is required, and no task is named.", fix, requirement.where)
    if metrics and metric not in (request.metric for request in metrics):
        problem = f"`metrics` leaves out {metric}, which is required at {requirement.where}."
        raise listing.error(problem, f"Add {metric} to the list, or remove the requirement.")
    for error in requirement_errors(limit.on(metric)):
        raise InputError(error.problem, error.fix, requirement.where)


def _ignoring_case(place: Place, key: Sequence[str]) -> Place:
    for part in key:
        written = place.names()
        place = place.at(part if part in written else next((k for k in written if k.upper() == part.upper()), part))
    return place
