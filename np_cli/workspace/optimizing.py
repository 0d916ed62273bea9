"""The project and the experiment of `np optimize`. Asking the same again finds them, and nothing is ever replaced."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from np_cli.config.document import Document, Value, read_text
from np_cli.config.measures import METRICS, EvaluateEntry, Limit, requirement_errors
from np_cli.config.optimizing import DEFAULT_DROP, Wishes, drop_limits, optimizing_text
from np_cli.config.parsing import parse
from np_cli.config.problems import Problems
from np_cli.config.project import TARGETS as TARGET_NAMES
from np_cli.config.run_files import PROJECT_FILE, RUN_FILE, Winner
from np_cli.config.suitability import check_metric, check_target
from np_cli.data.descriptions import Task
from np_cli.data.formats import has_labels
from np_cli.errors import InputError
from np_cli.measure.metrics import Metric
from np_cli.models.source import ModelKind, ModelSource, component_names, guess_task, model_kind
from np_cli.targets.table import TARGETS
from np_cli.targets.target import Target
from np_cli.workspace.arguments import flag_values
from np_cli.workspace.create import draft_project, write_experiment
from np_cli.workspace.layout import WorkspaceDir, check_name
from np_cli.workspace.sources import pointing_at
from np_cli.writing import write_texts

EXPERIMENT = "optimize"
_LONGEST_NAME = 56


@dataclass(frozen=True)
class Request:
    """The command's flags, as they were typed."""

    model: str
    data: Value
    max_drop: str | None = None
    require: Sequence[str] = ()
    targets: Sequence[str] = ()
    time_limit: str | None = None
    max_size: str | None = None
    name: str | None = None
    task: str | None = None
    shapes: Sequence[str] = ()
    columns: Sequence[str] = ()
    gpu_device: str | None = None


def create_optimization(workspace: WorkspaceDir, request: Request) -> Path:
    """Returns the experiment's folder. Nothing is written if a flag is wrong."""
    flag_values(Winner, time_limit=request.time_limit, max_size=request.max_size)
    if request.name is not None:
        check_name(request.name, "a project", "--name")
    projects, name = workspace.root / "projects", request.name or _name_of(request.model)
    flags: dict[str, Value] = {"model": request.model, "calibration": request.data, "task": request.task}

    def draft(more: Mapping[str, Value]) -> tuple[str, ModelSource, bool]:
        try:
            text, project = draft_project(
                workspace, projects / name, {**flags, **more}, request.shapes, None, request.columns
            )
        except InputError as error:
            for each in getattr(error, "errors", (error,)):
                each.where = {"--calibration": "--data", "--model": "MODEL"}.get(each.where or "", each.where)
            raise
        assert project.calibration is not None
        return text, project.model.source, has_labels(project.calibration.source, guess_task(project.model.source))

    _, model, is_labelled = draft({})
    task = guess_task(model)
    targets = _targets(request.targets, model, task)
    wishes = Wishes(_limits(request, task, is_labelled=is_labelled), targets, request.time_limit, request.max_size)
    run = optimizing_text(task, wishes, has_components=bool(component_names(model)))
    # Graphs are timed against each other, so all run on one device. INT8 kernels are for the CPU.
    device = request.gpu_device or ("auto" if task is Task.TEXT_GENERATION else "cpu")
    text, _, _ = draft({"gpu_device": device, "target": targets[0].name})

    project = next(_free_or_same(projects / name, PROJECT_FILE, text))
    folder = next(_free_or_same(project / EXPERIMENT, RUN_FILE, run))
    workspace.ensure_state()
    if not (project / PROJECT_FILE).exists():
        write_texts(project, {PROJECT_FILE: text})
    return folder if (folder / RUN_FILE).exists() else write_experiment(workspace, folder, {RUN_FILE: run})


def _name_of(model: str) -> str:
    path = Path(model).absolute()
    own = path.name if not path.is_file() else path.parent.name if path.stem == "model" else path.stem
    return re.sub(r"[^\w.+-]+", "-", own).strip(".+-")[:_LONGEST_NAME] or "model"


def _free_or_same(folder: Path, file: str, text: str) -> Iterator[Path]:
    """Of `name`, `name-2` and so on, the folders that are absent or whose file says just this."""
    for number in count(1):
        each = folder.with_name(f"{folder.name}-{number}") if number > 1 else folder
        with suppress(InputError):
            if not each.exists() or ((each / file).is_file() and read_text(each / file) == text):
                yield each


def _targets(names: Sequence[str], model: ModelSource, task: Task | None) -> list[Target]:
    def check(target: Target) -> None:
        kind = model_kind(model.path)
        if kind in (ModelKind.LOWERED, ModelKind.GGUF):
            raise InputError("This is a runtime's finished file.", "Name the model that it came from.", "MODEL")
        if task is Task.TEXT_GENERATION and not target.language_cases:
            raise InputError(f"The target {target.name} takes no language model.", "Leave it out.")
        if task is not Task.TEXT_GENERATION and not target.graphs:
            raise InputError(f"The target {target.name} takes only language models.", "Leave it out.")
        if task is Task.TEXT_GENERATION and kind is not ModelKind.HUGGING_FACE:
            raise InputError("A language model must be a checkpoint.", "Name its hub id or folder.", "MODEL")
        if not target.is_installed and (target.graphs or target.runs_checkpoints_alone):
            fix = f"Install np's extra: `pip install 'np-cli[{target.extra}]'`."
            raise InputError(f"The target {target.name} is not installed.", fix)
        check_target(model, target.name, task)

    with pointing_at("--target"):
        named = [TARGETS[TARGET_NAMES.match(name)] for each in names for name in each.replace(",", " ").split()]
        for target in named:
            check(target)
    if named:
        return list({target.name: target for target in named}.values())
    found, refusals = [], []
    for target in (target for target in TARGETS.values() if target.is_timed_here and target.is_installed):
        try:
            check(target)
            found.append(target)
        except InputError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    return sorted(found, key=lambda target: not target.runs_checkpoints_alone)


def _limits(request: Request, task: Task | None, *, is_labelled: bool) -> dict[Metric, Limit]:
    drop = flag_values(Limit, max_drop=request.max_drop).max_drop if request.max_drop is not None else None
    if drop is None and not request.require:
        drop = DEFAULT_DROP
    limits = {} if drop is None else drop_limits(task, drop, has_labels=is_labelled)
    for text in request.require:
        key, equals, value = text.partition("=")
        name, _, kind = key.rstrip("<> ").partition(".")
        where, problems = f"--require {text}", Problems()
        if not equals:
            raise InputError("This is not METRIC=LIMIT.", "Write it like `SNR=25` or `F1.max_drop=0.02`.", where)
        with pointing_at(where):
            metric = Metric(METRICS.match(name.strip()))
        entries: Value = {"require": {metric: {kind or "value": value.strip()}}}
        limit = problems.checked(parse(EvaluateEntry, Document("", entries, {(): where}).at(), problems)).require[
            metric
        ]
        check_metric(metric, task, where, has_data=True)
        _check_limit(metric, limit, key, where, is_labelled=is_labelled)
        limits[metric] = limits.get(metric, limit).model_copy(update=limit.model_dump(exclude_none=True))
    return limits


def _check_limit(metric: Metric, limit: Limit, key: str, where: str, *, is_labelled: bool) -> None:
    for error in requirement_errors(limit.on(metric)):
        raise InputError(error.problem, error.fix, where)
    if metric is Metric.LM_EVAL:
        raise InputError("LM_EVAL needs a task.", "Require it in the experiment's run.yaml, and type `np run`.", where)
    if metric.needs_labels and not is_labelled:
        raise InputError(f"{metric} needs labels, and the data has none.", "Require AGREEMENT or SNR.", where)
    if (sign := key.strip()[-1:]) in ("<", ">") and (sign == ">") != (
        metric.higher_is_better and limit.max_drop is None
    ):
        raise InputError(f"A limit on {metric} cannot point that way.", "Write `=`, for the worst that may be.", where)
