"""The plan's chain of models: each step, and the exports that turn a checkpoint into what the next one takes."""

from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.problems import Problems
from np_cli.config.recipe import Step
from np_cli.config.steps.kind import Form
from np_cli.config.winner import Ladder
from np_cli.errors import InputError
from np_cli.machine.devices import passed_over_gpu, resolve_devices
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.optimize.settings import OptimizeSettings
from np_cli.prune.settings import PruneSettings
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.runner.environment import machine_identity
from np_cli.runner.routes import Route, graph_device, require_installed
from np_cli.runner.tasks import Builder, BuildTask, Locate
from np_cli.steps.jobs import (
    CaptureJob,
    CheckpointJob,
    ConvertJob,
    Data,
    ExportJob,
    LadderJob,
    LowerJob,
    Mixed,
    ModelInput,
    NoJob,
    PrepareJob,
    RungJob,
    StepJob,
)
from np_cli.targets.lookup import graph_support
from np_cli.targets.table import find_target
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.sources import pointing_at


@dataclass(frozen=True)
class Model:
    """One of the experiment's models, in the form in which it is exported."""

    input: ModelInput
    task: BuildTask | None  # None for the user's own checkpoint


class Chain:
    """In an experiment with graph steps every model is a graph; otherwise checkpoints stay as they are."""

    def __init__(
        self, experiment: ExperimentSpec, source: ModelSource, route: Route, builder: Builder, locate: Locate
    ) -> None:
        self._experiment, self._source, self.route = experiment, source, route
        self._builder, self._locate = builder, locate
        self._is_checkpoint = model_kind(source.path) is ModelKind.HUGGING_FACE
        steps = experiment.recipe.steps
        for step in steps:
            self._refuse_unsuitable(step)
        forms = {step.kind.takes for step in steps}
        stays = self._is_checkpoint and (Form.CHECKPOINT in forms or route.measures_checkpoints)
        self.makes_graphs = Form.GRAPH in forms or not (stays or model_kind(source.path) is ModelKind.GGUF)
        self.notes: list[str] = []
        self.steps: list[BuildTask] = []  # one for each step of the recipe
        self.ladders: list[BuildTask] = []  # what those of graph_prune share, in a sweep that names a winner
        self._early: list[BuildTask] = []  # cheap, and able to refuse the experiment
        self._work: list[BuildTask] = []
        is_measured = experiment.recipe.profiles or experiment.recipe.evaluations
        target = find_target(experiment.project.target)
        if (
            is_measured
            and target.runs_checkpoints_alone
            and any(isinstance(each.resolved.settings, LlmSettings) for each in steps)
        ):
            try:
                require_installed(target, "Measuring the result")
            except InputError as error:
                fix = f"{error.fix} Or remove `profile` and `evaluate`: writing the file does not need it."
                raise InputError(error.problem, fix, experiment.name) from error
        runs_graphs = self.makes_graphs or bool(is_measured and not route.measures_checkpoints)
        self._choose_devices(runs_graphs, Form.CHECKPOINT in forms or not runs_graphs)
        self._checkpoint = Model(source, None)
        self.unconverted: list[Model] = []  # the models as the steps take them
        self.program = self._capture(route.capture) if route.capture else None  # for a target that lowers programs
        # By position: INPUT_MODEL, then each step's result.
        self.models = [self._as_graph(self._checkpoint, None) if self.makes_graphs else self._checkpoint]
        # The checks of names need the program, or else the graph.
        self._early, self._work = ([self.program], self._work) if self.program else (self._work, [])

    @property
    def tasks(self) -> list[BuildTask]:
        return self._early + self._work

    def add(self, step: Step, data: Data | None, locate: Locate) -> None:
        if step.kind.takes is Form.GRAPH:
            self._add_graph_step(step, data, locate)
        else:
            self._add_checkpoint_step(step, data, locate)

    def convert(self, data: Data | None) -> None:
        """Once every step is added. A model between two steps stays in ONNX, unless something measures it."""
        self.unconverted = list(self.models)
        if self.route.converts and self.makes_graphs:
            wanted = (
                self.models[at] for at in sorted({0, len(self.steps), *self._experiment.recipe.measured_positions})
            )
            converted = {
                key: self._converted(model, data) for key, model in {id(each): each for each in wanted}.items()
            }
            self.models = [converted.get(id(model), model) for model in self.models]

    def measured(self, data: Data | None) -> list[ModelInput]:
        """The models to measure, by position. A family that runs only as graphs is exported for it."""
        if self.makes_graphs or self.route.measures_checkpoints:
            return [model.input for model in self.models]
        distinct = {id(model): model for model in self.models}
        graphs = {key: self._as_graph(model, model.task.id if model.task else None) for key, model in distinct.items()}
        if self.route.converts:
            graphs = {key: self._converted(graph, data) for key, graph in graphs.items()}
        return [graphs[id(model)].input for model in self.models]

    def _converted(self, graph: Model, data: Data | None) -> Model:
        assert graph.task is not None
        is_input = graph.task.id == "prepare_model"
        job = ConvertJob(graph.task.output, data, self.route.target)
        task = self._builder.task(f"convert_{'model' if is_input else graph.task.id}", "convert.run", job, self._locate)
        # The input goes first, so that a model which the runtime cannot take is refused before any step.
        self._work.insert(0 if graph.task in self._early else len(self._work), task)
        return Model(task.output, task)

    def _refuse_unsuitable(self, step: Step) -> None:
        name, family = step.kind.name, self.route.family
        if step.kind.takes is Form.GRAPH and name not in self.route.steps:
            fix = f"Use {' or '.join(self.route.steps)}." if self.route.steps else "Name the model that it came from."
            raise step.body.error(f"`{name}` cannot act on {family}.", fix)
        if step.kind.takes is Form.CHECKPOINT and not (self._is_checkpoint and self.route.export):
            what = "does not generate text" if self._is_checkpoint else "is not one"
            problem = f"`{name}` takes a language model's Hugging Face checkpoint, and {family} {what}."
            raise step.body.error(problem, "Use graph_quantize, or give `model` a language model's hub id or folder.")

    def _choose_devices(self, runs_graphs: bool, runs_torch: bool) -> None:
        asked = self._experiment.device
        with pointing_at(self._experiment.device_where):
            self._torch_devices = resolve_devices(asked, for_torch=True) if runs_torch else ()
            if runs_graphs:
                settings = [step.resolved.settings for step in self._experiment.recipe.steps]
                self.device, notes = graph_device(asked, self.route, [self._source], settings)
                self.notes += notes
            else:
                self.device = self._torch_devices[0]
        if len(self._torch_devices) > 1 and all(step.kind.passes_on for step in self._experiment.recipe.steps):
            problem = "No step of this experiment shares the model between GPUs."
            raise InputError(problem, "Name one device.", self._experiment.device_where)
        if graph_support(self.route.target).runs_on_gpus:
            self.notes += filter(None, [passed_over_gpu(asked, for_torch=not runs_graphs)])

    def _add_checkpoint_step(self, step: Step, data: Data | None, locate: Locate) -> None:
        resolved, devices, model = step.resolved, self._torch_devices, self._checkpoint.input
        assert not isinstance(model, Mixed)
        if step.kind.passes_on and isinstance(model, ModelSource):
            model = replace(model, weights=False)
        shared = devices if len(devices) > 1 else ()
        problems = Problems()
        datasets = problems.checked(self._experiment.datasets_of(step, problems))
        job = CheckpointJob(model, resolved.settings, data, resolved.num_samples, devices[0], shared, datasets)
        if resolved.names_modules and (step.position > 1 or self.makes_graphs):
            early = replace(job, model=self._source, data=None)
            self._early.insert(0, self._builder.task(f"check_{step.id}", f"{step.kind.name}.check", early, locate))
        task = self._run(step, f"{step.kind.name}.run", job, locate)
        if step.kind.passes_on:
            self.models.append(self.models[-1])
            return
        self._checkpoint = Model(Mixed(model, task.output) if step.kind.is_last else task.output, task)
        self.models.append(self._as_graph(self._checkpoint, step.id) if self.makes_graphs else self._checkpoint)

    def _add_graph_step(self, step: Step, data: Data | None, locate: Locate) -> None:
        resolved, first, last = step.resolved, self.models[0].input, self.models[-1].input
        assert isinstance(first, Path) and isinstance(last, Path)
        if self.program and step.kind.name == "graph_quantize":
            first = last = self.program.output
        machine = machine_identity() if resolved.budget or step.kind.is_timed else None
        settings = step.settings_among(self._experiment.recipe.steps)
        target = self.route.target if step.kind.depends_on_target else self.route.float_target
        job = StepJob(last, settings, data, resolved.num_samples, self.device, machine, target)
        if (ladder := self._experiment.ladder) and step.id == ladder.step_id and settings.keep:
            self._add_rung(step, ladder, job, locate)
            return
        if resolved.names_modules and (step.position > 1 or self.program):
            early = replace(job, input_model=first, data=None)
            is_own = step.kind.name != "graph_quantize"
            adapter = f"{step.kind.name}.check" if is_own else f"{self.route.inspect}.check_rules"
            self._early.append(self._builder.task(f"check_{step.id}", adapter, early, locate))
        task = self._run(step, self.route.steps[step.kind.name], job, locate)
        self.models.append(Model(task.output, task))

    def _add_rung(self, step: Step, ladder: Ladder, job: StepJob[PruneSettings], locate: Locate) -> None:
        """One task prunes to every share that the sweep lists, and each trial takes its own."""
        share, job = job.settings.keep, replace(job, target=ladder.target)
        assert share is not None
        if share == 1:
            self._run(step, "graph_prune.keep_all", NoJob(), locate)
            self.models.append(self.models[-1])
            return
        shared = replace(job, settings=replace(job.settings, keep=None, quantizing=ladder.quantizing))
        rungs = self._builder.task(f"fit_{step.id}", "graph_prune.ladder", LadderJob(shared, ladder.shares), locate)
        self._work.append(rungs)
        self.ladders.append(rungs)
        task = self._run(step, "graph_prune.rung", RungJob(shared, rungs.output, share), locate)
        self.models.append(Model(task.output, task))

    def _run(self, step: Step, adapter: str, job: object, locate: Locate) -> BuildTask:
        self.steps.append(self._builder.task(step.id, adapter, job, locate))
        self._work.append(self.steps[-1])
        return self.steps[-1]

    def _capture(self, adapter: str) -> BuildTask:
        job = CaptureJob(self._source, self._program_handlers(), self._experiment.recipe.batch_size, self.route.target)
        return self._builder.task("capture_model", adapter, job, self._locate)

    def _as_graph(self, checkpoint: Model, step_id: str | None) -> Model:
        """Adds the task that exports a checkpoint. `step_id` is the step that made it."""
        assert not isinstance(checkpoint.input, Mixed)
        route, handlers = self.route, self._program_handlers()
        job: PrepareJob | ExportJob | LowerJob
        if self.program and route.prepare:
            adapter, job = route.prepare, LowerJob(self.program.output, route.target)
        elif step_id is None and route.prepare:
            adapter, job = route.prepare, PrepareJob(self._source, self.device, handlers, route.float_target)
        else:
            assert route.export
            adapter, job = (
                route.export,
                ExportJob(checkpoint.input, self._source, self.device, handlers, route.float_target),
            )
        task = self._builder.task(f"export_{step_id}" if step_id else "prepare_model", adapter, job, self._locate)
        self._work.append(task)
        return Model(task.output, task)

    def _program_handlers(self) -> tuple[str, ...]:
        """The handlers that act during export: all, unless a first graph_optimize leaves some out."""
        steps = self._experiment.recipe.steps
        first = next((step.resolved.settings for step in steps if step.kind.takes is Form.GRAPH), None)
        if not isinstance(first, OptimizeSettings) or model_kind(self._source.path) is ModelKind.ONNX:
            return PROGRAM_HANDLERS
        return tuple(name for name in PROGRAM_HANDLERS if name in first.pattern_handlers)
