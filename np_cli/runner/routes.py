"""Which adapters serve a model. Each family of models is one row, chosen without opening the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.suitability import check_target
from np_cli.data.descriptions import Task
from np_cli.errors import InputError
from np_cli.machine.devices import CHOOSE_CPU, CPU, resolve_device
from np_cli.models.source import ModelKind, ModelSource, component_names, guess_task, model_kind
from np_cli.targets.lookup import graph_support, graph_target, target_of_file
from np_cli.targets.table import DEFAULT_TARGET
from np_cli.targets.target import Target


@dataclass(frozen=True)
class Route:
    """Adapters are `module.function` in np_cli.steps."""

    family: str  # as an error words it
    check: str
    prepare: str | None  # from the user's model to graphs; None where `export` does that too
    export: str | None  # from a checkpoint to graphs; None for a family that no step takes as a checkpoint
    steps: Mapping[str, str]  # the graph steps that it can take
    inspect: str  # the module with `modules`, `sensitivity` and `check_rules` for graph_quantize
    profile: str
    evaluate: str
    generate: str | None = None
    measures_checkpoints: bool = False
    capture: str | None = None  # to the program that `prepare` and graph_quantize then lower
    target: str = DEFAULT_TARGET  # whose graphs they make and run

    @property
    def converts(self) -> bool:
        """Whether the steps act on ONNX graphs, which are then turned into the runtime's own files."""
        return bool(self.steps and graph_support(self.target).converter)

    @property
    def float_target(self) -> str:
        """For the tasks that do the same for every runtime that starts from ONNX, and so are shared among them."""
        return DEFAULT_TARGET if self.converts else self.target


GRAPH = Route(
    "this model",
    check="check_inputs.run",
    prepare="prepare_model.run",
    export=None,
    steps={name: f"{name}.run" for name in ("graph_optimize", "graph_prune", "graph_quantize", "ffn_quantize")},
    inspect="graph_quantize",
    profile="profile.run",
    evaluate="evaluate.run",
)
LANGUAGE = Route(
    "a language model",
    check="language.check",
    prepare=None,
    export="decoder.export",
    steps={"graph_optimize": "decoder.optimize", "graph_quantize": "graph_quantize.run"},
    inspect="graph_quantize",
    profile="language.profile",
    evaluate="language.evaluate",
    generate="language.generate",
    measures_checkpoints=True,
)
COMPONENTS = Route(
    "a model of several components",
    check="components.check",
    prepare="components.prepare",
    export="components.export",
    steps={"graph_optimize": "components.optimize", "graph_quantize": "components.quantize"},
    inspect="components",
    profile="components.profile",
    evaluate="components.evaluate",
    generate="components.generate",
)
PROGRAM = replace(
    GRAPH,
    capture="program.capture",
    prepare="program.lower",
    steps={"graph_optimize": "program.optimize", "graph_quantize": "graph_quantize.run"},
)
LOWERED = replace(GRAPH, check="lowered.check", prepare="lowered.prepare", steps={})
LOWERED_COMPONENTS = replace(COMPONENTS, check=LOWERED.check, prepare=LOWERED.prepare, export=None, steps={})
GGUF = replace(LANGUAGE, family="a finished .gguf", export=None, steps={})


def choose_route(model: ModelSource, target_name: str = DEFAULT_TARGET) -> Route:
    if model_kind(model.path) is ModelKind.LOWERED:
        target, suffix = target_of_file(Path(model.path)), Path(model.path).suffix
        require_installed(target, f"A {suffix} file")
        return replace(
            LOWERED_COMPONENTS if model.components else LOWERED, family=f"a finished {suffix}", target=target.name
        )
    if model_kind(model.path) is ModelKind.GGUF:
        return GGUF
    target, task = graph_target(target_name), guess_task(model)
    check_target(model, target.name, task)
    require_installed(target, f"The target {target.name}")
    if graph_support(target.name).programs:
        route = PROGRAM
    elif component_names(model):
        route = COMPONENTS
    else:
        route = LANGUAGE if task is Task.TEXT_GENERATION else GRAPH
    return replace(route, target=target.name)


def graph_device(
    asked: str, route: Route, models: Sequence[ModelSource], settings: Sequence[object] = ()
) -> tuple[str, list[str]]:
    """One device for these models and the steps' results, so that timings compare; and a note if `auto` skips a GPU."""
    title, graphs = graph_target(route.target).title, graph_support(route.target)
    if not graphs.runs_on_gpus and asked not in ("auto", CPU):
        raise InputError(f"{title} runs on the CPU alone, not on {asked}.", CHOOSE_CPU)
    device = resolve_device(asked) if graphs.runs_on_gpus else CPU
    if device == CPU or asked.strip().lower() != "auto":
        return device, []
    if not (lacking := graphs.runtime.lacking_gpu_kernels(models, settings, route.measures_checkpoints)):
        return device, []
    return CPU, [
        f"`auto` is cpu for every graph here, the input model's too: {title} has no GPU kernels for {lacking}. "
        f"To use the GPU all the same, name {device}."
    ]


def require_installed(target: Target, subject: str) -> None:
    if not target.is_installed:
        problem = f"{subject} needs {target.package or target.library}, which is not installed."
        raise InputError(problem, f"Install np's extra: `pip install 'np-cli[{target.extra}]'`.")
