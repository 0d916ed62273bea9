"""What the declaration of a step consists of, and which steps can follow which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from np_cli.config.declaration import Section
from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.errors import InputError, SettingError
from np_cli.targets.table import DEFAULT_TARGET, find_target
from np_cli.targets.target import Target

Choices = TypeVar("Choices", bound=Section)
Detail = TypeVar("Detail", bound=Section)
EngineSettings = TypeVar("EngineSettings")

Defaults = Mapping[tuple[str, ...], str | Sequence[str]]
"""By key: in words, what a dependent default now is; or the items of a default list."""


class Form(StrEnum):
    """What a step takes and gives."""

    CHECKPOINT = "checkpoint"
    GRAPH = "graph"


@dataclass(frozen=True)
class Budget:
    """What a step's search for the fastest result must meet. Such a result holds for one machine alone."""

    key: tuple[str, ...]
    needs_labels: bool


@dataclass(frozen=True)
class CalibrationNeed:
    """The setting that cannot do without calibration data."""

    key: str
    otherwise: str  # what to do for lack of data


@dataclass(frozen=True)
class Resolved(Generic[EngineSettings]):
    settings: EngineSettings  # a frozen dataclass, which goes into the cache key and to the adapter
    needs_calibration: CalibrationNeed | None = None
    num_samples: int = ALL_SAMPLES
    names_modules: bool = False  # if so, the adapter's `check` sees the input model before any step runs
    errors: Sequence[SettingError] = ()
    budget: Budget | None = None
    welcomes_calibration: bool = False  # it calibrates if the project has a calibration set
    datasets: Sequence[str] = ()  # the step's keys that are set and name a data set
    warnings: Sequence[SettingError] = ()  # for `np validate`; the adapter gives its own


@dataclass(frozen=True)
class StepKind(Generic[Choices, Detail, EngineSettings]):
    name: str
    short_name: str
    about: str
    choices: type[Choices]  # its body in run.yaml
    detail: type[Detail]  # its block in run.detail.yaml
    resolve: Callable[[Choices, Detail, str], Resolved[EngineSettings]]  # given the project's target
    defaults: Callable[[Choices, str], Defaults]  # given the project's target
    # In place of `resolve` if no step follows, for a step whose defaults depend on who reads its result.
    resolve_last: Callable[[Choices, Detail, str], Resolved[EngineSettings]] | None = None
    # Completes its settings with what it must know of the later steps, or raises SettingError.
    before: Callable[[EngineSettings, Sequence[Resolved[Any]]], EngineSettings] = lambda settings, later: settings
    is_timed: bool = False  # its result depends on timings even without a budget
    depends_on_target: bool = False  # even among the runtimes that start from the same ONNX graph
    takes: Form = Form.GRAPH
    passes_on: bool = False  # it reads only the model's config, and the next step gets the same model
    is_last: bool = False  # it measures its own result, which no step can take
    uses_batch_size: bool = True
    first_choices: Callable[[bool, str], Mapping[str, str]] = lambda has_data, target: {}  # what a new run.yaml says
    offered: Callable[[str], Mapping[str, Sequence[str]]] = lambda target: {}  # the values that it lists, if not all
    decoder_choices: Mapping[str, str] = field(default_factory=dict)  # and instead, for a language model's graph
    # By key of the detail file: whether it exists under run.yaml's choices.
    conditional: Mapping[tuple[str, ...], Callable[[Choices], bool]] = field(default_factory=dict)
    # Given a target: the keys, and items of lists, that cannot act on it. The detail file leaves them out.
    foreign: Callable[[str], Sequence[tuple[str, ...]]] = lambda target: ()
    detail_example: str = ""  # shown commented out in the detail file


AnyKind = StepKind[Any, Any, Any]


def merged(choices: Section, detail: Section, errors: list[SettingError]) -> dict[str, Any]:
    """The value of each key of `choices` that either file sets. Two different values are an error."""
    values = {}
    for key in type(choices).model_fields:
        given = [value for section in (choices, detail) if (value := getattr(section, key)) is not None]
        if given and given[0] != given[-1]:
            errors.append(SettingError(f"`{key}` has one value in each file.", "Keep one of the two.", key=(key,)))
        if given:
            values[key] = given[0]
    return values


def order_error(kind: AnyKind, before: Sequence[AnyKind], target: str) -> InputError | None:
    """Why a step cannot follow these steps for this target, if it cannot."""
    if last := next((each for each in before if each.is_last), None):
        return InputError(f"No step can follow `{last.name}`.", f"Move `{kind.name}` before it, or remove it.")
    if (kind.is_last or kind.passes_on) and any(each.name == "advanced_quantize" for each in before):
        problem = f"`{kind.name}` chooses among floating-point formats, and `advanced_quantize` has made integers."
        return InputError(problem, "Give each its own experiment.")
    if kind.name == "graph_prune" and (done := next((each for each in before if "quantize" in each.name), None)):
        problem = f"`graph_prune` refits float weights, and `{done.name}` has rounded them."
        return InputError(
            problem, f"Move it before `{done.name}`." if done.takes is Form.GRAPH else "Remove one of them."
        )
    graph = next((each for each in before if each.takes is Form.GRAPH), None)
    if kind.takes is Form.CHECKPOINT and graph:
        problem = f"`{kind.name}` takes a checkpoint, and `{graph.name}` has made a graph of it."
        return InputError(problem, f"Move it before `{graph.name}`.")
    return _unsuited(kind, before, find_target(target))


def _unsuited(kind: AnyKind, before: Sequence[AnyKind], target: Target) -> InputError | None:
    if kind.takes is Form.GRAPH and target.graphs is None:
        problem = f"`{kind.name}` makes a graph, and {target.title} serves checkpoints."
        return InputError(problem, f"Remove the step, or set `target: {DEFAULT_TARGET}` in project.yaml.")
    if not (target.graphs and target.graphs.programs):
        return None
    if kind.name not in ("graph_optimize", "graph_quantize"):
        made = "an ONNX graph" if kind.takes is Form.GRAPH else "a language model's checkpoint"
        problem = f"`{kind.name}` acts on {made}, which cannot reach the target {target.name}."
        return InputError(problem, "Use graph_optimize and graph_quantize, or another `target` in project.yaml.")
    if kind.name == "graph_quantize" and kind in before:
        problem = f"For {target.name}, `graph_quantize` gives a finished file, which cannot be quantized again."
        return InputError(problem, "Keep one such step, and give modules other precisions under `mixed_precision`.")
    return None
