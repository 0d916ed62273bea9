"""The parts of steps' summaries that the views understand. A summary of any other shape is shown as it is."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from np_cli.report.model import Report, TaskReport


class View(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


V = TypeVar("V", bound=View)


class Module(View):
    id: int | None = None
    name: str
    operator: str = "LINEAR"
    shape: tuple[int, ...] | None = None  # of its weight
    precision: str
    chosen_by: str | None = Field(default=None, validation_alias=AliasChoices("chosen_by", "reason"))
    output_snr_db: float | None = None
    weight_snr_db: float | None = None


class BlockError(View):
    name: str
    output_snr_db: float


class Quantized(View):
    modules: list[Module] = Field(validation_alias=AliasChoices("layers", "modules"), min_length=1)
    blocks: list[BlockError] = []


class Estimate(View):
    modes: dict[str, str] = {}
    decode_tokens_per_second: float = Field(gt=0)
    predicted_ms_per_token: float
    weight_bytes: int
    fits: bool
    decode_flops: float = 0  # on one GPU, in one step
    decode_bytes: float = 0

    @property
    def mix(self) -> str:
        return " ".join(f"{part}={mode}" for part, mode in self.modes.items() if mode != "native") or "native"


class Gpu(View):
    description: str
    bf16_tflops: float
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    memory_tb_per_second: float


class Serving(View):
    hardware: Gpu
    tensor_parallel_size: int
    isl: int
    osl: int
    batch: int


class Roofline(Serving):
    candidates: list[Estimate] = Field(min_length=1)  # fastest first
    basis: str

    @property
    def baseline(self) -> Estimate:
        return next((each for each in self.candidates if each.mix == "native"), self.candidates[-1])

    @property
    def best(self) -> Estimate:
        return next((each for each in self.candidates if each.fits), self.candidates[0])


class Evaluated(Estimate):
    stage: str
    label: str
    value: float | None  # None, like the drop, where the mix gave no finite result
    baseline_value: float | None
    drop: float | None
    drop_interval: tuple[float | None, float | None]
    samples: int
    passed: bool
    is_certain: bool
    stopped_early: bool = False
    overrides: dict[str, str] = {}


class Search(View):
    roofline: Serving | None = None
    metric: str
    max_drop: float
    drop_is_relative: bool
    baseline: Estimate
    candidates: list[Estimate]
    evaluations: list[Evaluated]
    best: Evaluated | None

    def show_drop(self, drop: float | None) -> str:
        return "undefined" if drop is None else f"{drop:.2%}" if self.drop_is_relative else f"{drop:.3g} nats"

    def show_interval(self, evaluated: Evaluated) -> str:
        low, high = map(self.show_drop, evaluated.drop_interval)
        return "" if evaluated.drop is None else f"{low.removesuffix(' nats')} to {high}"


class Undelegated(View):
    operator: str
    count: int
    modules: list[str] = []


class Delegation(View):
    not_delegated: list[Undelegated]


def view(kind: type[V], summary: Mapping[str, Any]) -> V | None:
    try:
        return kind.model_validate(summary)
    except ValidationError:
        return None


def last_view(kind: type[V], report: Report) -> V | None:
    return next(filter(None, (view(kind, step.summary) for step in reversed(report.steps))), None)


def estimates_of(report: Report) -> Search | Roofline | None:
    """A search's; or the Roofline's, if the run made no model that they could be taken to describe."""
    return last_view(Search, report) or (None if report.changes_model() else last_view(Roofline, report))


def summaries_of(step: TaskReport) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The step's own summary, then each component's, with a title."""
    yield step.id, step.summary
    components = step.summary.get("components")
    for name, summary in components.items() if isinstance(components, Mapping) else ():
        if isinstance(summary, Mapping):
            yield f"{step.id}, {name}", summary
