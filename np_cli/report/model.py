"""What report.json holds."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.config.problems import shown
from np_cli.errors import InputError
from np_cli.measure.metrics import Metric
from np_cli.models.session import OperatorTime
from np_cli.summaries.profile import ComponentProfile, Latency
from np_cli.targets.table import TARGETS
from np_cli.targets.target import Target

REPORT_FILE = "report.json"
REPORT_VERSION = "1.0"


# An end that is not finite is stored as null, and is then no interval.
Interval = Annotated[tuple[float, float] | None, BeforeValidator(lambda ends: None if None in (ends or ()) else ends)]


class Status(StrEnum):
    SUCCEEDED = "succeeded"
    CACHED = "cached"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    REQUIREMENT_NOT_MET = "requirement_not_met"  # in report.json, only of a whole run


class ReportPart(BaseModel):
    # Keys that an engine adds pass through, and a number that is not finite is written as null.
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True, ser_json_inf_nan="null")


class TaskReport(ReportPart):
    id: str
    status: Status
    key: str
    seconds: float = 0  # for a cached task, this and its peak are those of the run that made it
    peak_memory_bytes: int = 0
    artifacts: str | None = None
    summary: dict[str, Any] = {}  # np_cli.summaries declares its keys
    summary_version: int = 1  # np 0.1 did not write the key
    highlights: list[str] = []
    unmet: list[str] = []  # how the result misses the step's budget, or gains nothing
    ruined: list[str] = []  # how its output check misses the default requirement
    warnings: list[str] = []

    def shortfalls(self) -> list[str]:
        no_gain, missed = self.summary.get("no_gain"), " misses its budget; this is the nearest"
        return [f"{self.id}{'' if text == no_gain else missed}: {text}" for text in self.unmet]


class ModelReport(ReportPart):
    key: str
    size_bytes: int  # 0 where there are no weights: a mix that is not exported, or a config.json alone


class ProfileReport(ReportPart):
    id: str
    model: str
    executions: int
    size_bytes: int
    latency_ms: Latency
    peak_memory_bytes: int
    device: str
    timed_out: bool
    input_shapes: dict[str, list[int]]
    random_inputs: bool
    components: dict[str, ComponentProfile] = {}
    generated_tokens: int | None = None  # in one execution
    time_to_first_token_ms: Latency | None = None
    decode_tokens_per_second: float | None = None  # the median of the executions
    runtime: str
    emulated: bool = False  # a quantized checkpoint that ran on float kernels, so its timings are not a server's
    operators: list[OperatorTime] = []


class MetricReport(ReportPart):
    name: str
    source_model: str
    target_model: str
    source_value: float | None
    value: float | None
    samples: int
    difference_interval: Interval
    note: str | None
    random_inputs: bool
    outputs: dict[str, float | None] = {}
    components: dict[str, float | None] = {}
    value_interval: Interval = None
    sequence_length: int | None = None  # of a language model's windows, which are then the samples
    task: str | None = None  # lm-eval's, whose questions are then the samples
    task_metric: str | None = None
    higher_is_better: bool | None = None  # of the task's metric
    near_chance: str | None = None  # why the source's own score says nothing
    estimate: float | None = None  # of an agreement on other samples, from how far the scores have moved

    @property
    def label(self) -> str:
        return f"{self.name} {self.task} ({self.task_metric})" if self.task else self.name

    @property
    def is_score(self) -> bool:
        """Whether higher is better."""
        return Metric(self.name).higher_is_better if self.higher_is_better is None else self.higher_is_better


class RequirementReport(ReportPart):
    name: str
    target_model: str
    met: bool
    threshold: float | None
    message: str
    where: str


class EvaluationReport(ReportPart):
    id: str
    metrics: list[MetricReport]
    requirements: list[RequirementReport] = []
    ruined: list[str] = []  # how a model misses the default requirement


class WinnerReport(ReportPart):
    trial: int
    profile: list[ProfileReport]  # the input model and then the winner, timed in turns; none if size alone counts
    evaluate: list[EvaluationReport]  # on the confirmation samples, the trial's own, or both
    confirmed: bool  # whether those samples played no part in the choice
    notes: list[str] = []


class Environment(ReportPart):
    np: str
    source_sha256: str
    python: str
    platform: str
    libraries: dict[str, str]
    device: str
    hardware: dict[str, str]
    instruction_set: str
    threads: int
    seed: int
    inputs: dict[str, dict[str, str | None]]  # the model and data sets, as the project names them, with hashes
    files: dict[str, str]  # hashes of the YAML files
    settings_sha256: str  # of what run.yaml, run.detail.yaml and the assignments resolve to
    assignments: list[str]
    hash_version: int = 1  # of `settings_sha256`, and of the lists of files behind `inputs`


class Report(ReportPart):
    version: str = REPORT_VERSION
    status: Status
    experiment: str
    error: str | None = None
    notes: list[str]
    warnings: list[str]  # those about the whole; each step and task has its own
    steps: list[TaskReport]
    profile: list[ProfileReport]
    evaluate: list[EvaluationReport]
    tasks: list[TaskReport]  # those that are not steps, such as prepare_model
    checkpoints: dict[str, ModelReport]  # the input model and each finished step's result, by name
    environment: Environment
    configuration: dict[str, Any]  # every setting as it was resolved, by its dotted path; a sweep's are in its trials
    trials: list["TrialReport"] = []  # of a sweep, which has no steps or measurements of its own
    winner: WinnerReport | None = None  # of a sweep that names one

    @property
    def title(self) -> str:
        return self.experiment

    @property
    def names_winner(self) -> bool:
        """Whether it is a sweep that was asked to, even if none met the requirements."""
        return self.winner is not None or any(trial.lost for trial in self.trials)

    def winning_trial(self) -> "TrialReport | None":
        """With its final timing and its confirmation, in place of the measurements that chose it."""
        if self.winner is None:
            return None
        trial = self.trials[self.winner.trial]
        return trial.model_copy(
            update={"profile": self.winner.profile or trial.profile, "evaluate": self.winner.evaluate}
        )

    def is_same(self, name: str, other: str) -> bool:
        found = self.checkpoints.get(name), self.checkpoints.get(other)
        return found[0] is not None and found[0] == found[1]

    def main_tasks(self) -> list[TaskReport]:
        """The steps, and any other task in which the run ended."""
        ended = [task for task in self.tasks if task.status in (Status.FAILED, Status.CANCELLED)]
        done = [step for step in self.steps if step.status is not Status.SKIPPED]
        return [*done, *ended, *(step for step in self.steps if step.status is Status.SKIPPED)]

    def changes_model(self) -> bool:
        return OUTPUT_MODEL in self.checkpoints and not self.is_same(INPUT_MODEL, OUTPUT_MODEL)

    def sizes(self) -> tuple[int, int] | None:
        """The bytes of the input model and of the result; None unless both have weights."""
        if not self.changes_model() or INPUT_MODEL not in self.checkpoints:
            return None
        before, after = (self.checkpoints[name].size_bytes for name in (INPUT_MODEL, OUTPUT_MODEL))
        return (before, after) if before and after else None

    def overall_metrics(self) -> list[MetricReport]:
        """The metrics that compare the result with the input model."""
        return [
            metric
            for entry in self.evaluate
            for metric in entry.metrics
            if self.is_same(metric.source_model, INPUT_MODEL) and self.is_same(metric.target_model, OUTPUT_MODEL)
        ]

    def before_and_after(self) -> tuple[ProfileReport, ProfileReport] | None:
        def timing(name: str) -> ProfileReport | None:
            same = (entry for entry in self.profile if self.is_same(entry.model, name))
            return max(same, key=lambda entry: entry.model == name, default=None)

        before, after = timing(INPUT_MODEL), timing(OUTPUT_MODEL)
        return (before, after) if before and after and not self.is_same(INPUT_MODEL, OUTPUT_MODEL) else None

    def unmet(self) -> list[str]:
        """Each budget and requirement that is not met, in words."""
        verdicts = (verdict for entry in self.evaluate for verdict in entry.requirements if not verdict.met)
        budgets = (text for step in self.steps for text in step.shortfalls())
        return [*budgets, *(f"{verdict.where}: {verdict.message}" for verdict in verdicts), *self.ruined()]

    def problems(self) -> list[str]:
        return [*filter(None, [self.error]), *self.unmet()]

    def ruined(self) -> list[str]:
        """Where the default requirement is not met, in words."""
        entries: list[TaskReport | EvaluationReport] = [*self.tasks, *self.steps, *self.evaluate]
        return [f"{entry.id}: {text}" for entry in entries for text in entry.ruined]

    def every_warning(self) -> list[str]:
        return [
            *(f"{task.id}: {text}" for task in (*self.tasks, *self.steps) for text in task.warnings),
            *self.warnings,
        ]


class TrialReport(Report):
    """One point of a sweep's grid."""

    trials: list["TrialReport"] = Field(default=[], exclude=True)
    winner: WinnerReport | None = Field(default=None, exclude=True)
    trial: int  # from 0
    settings: dict[str, Any]
    pareto: bool
    lost: str | None = None  # why it is not the winner, in a sweep that names one

    @property
    def title(self) -> str:
        return f"{self.experiment}, trial {self.trial}"


def target_of(report: Report) -> Target | None:
    """None for a whole sweep, and for a target that this np does not have."""
    return TARGETS.get(report.configuration.get("target", ""))


def read_report(experiment: Path) -> Report:
    path = experiment / REPORT_FILE
    if not path.exists():
        raise InputError("This experiment has no result yet.", "Run it with `np run`.", shown(experiment))
    try:
        fields = json.loads(path.read_bytes())
        if int(str(fields["version"]).partition(".")[0]) > int(REPORT_VERSION.partition(".")[0]):
            problem = f"A newer np wrote this report, as version {fields['version']}."
            raise InputError(problem, "Upgrade np.", shown(path))
        return Report.model_validate(fields)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError("The report is damaged.", "`np run` writes it again.", shown(path)) from error
