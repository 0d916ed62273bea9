"""What the declaration of a step consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

from np_cli.config.declaration import Section
from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.errors import SettingError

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
    takes: Form = Form.GRAPH
    passes_on: bool = False  # it only looks at the model's settings, and the next step gets the same model
    is_last: bool = False  # it measures its own result, which no step can take
    uses_batch_size: bool = True
    first_choices: Callable[[bool], Mapping[str, str]] = lambda has_data: {}  # what a new run.yaml says
    decoder_choices: Mapping[str, str] = field(default_factory=dict)  # and instead, for a language model's graph
    switched: tuple[str, ...] = ()  # blocks of the detail file that exist only if run.yaml sets the same key
    # By key of the detail file: whether it exists under run.yaml's choices.
    conditional: Mapping[tuple[str, ...], Callable[[Choices], bool]] = field(default_factory=dict)
    # Given a target: the keys, and items of lists, that cannot act on it. The detail file leaves them out.
    foreign: Callable[[str], Sequence[tuple[str, ...]]] = lambda target: ()
    detail_example: str = ""  # shown commented out in the detail file
