"""Which adapters serve a model. Each family of models is one row, chosen without opening the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from np_cli.config.suitability import check_target
from np_cli.data.descriptions import Task
from np_cli.errors import InputError
from np_cli.machine.devices import CHOOSE_CPU, CPU, resolve_device
from np_cli.models.source import ModelKind, ModelSource, component_names, guess_task, model_kind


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
    runs_pte: bool = False

    def device(self, asked: str, *, for_torch: bool = False) -> str:
        if not self.runs_pte:
            return resolve_device(asked, for_torch=for_torch)
        if asked not in ("auto", CPU):
            raise InputError(f"XNNPACK runs on the CPU alone, not on {asked}.", CHOOSE_CPU)
        return CPU


GRAPH = Route(
    "this model",
    check="check_inputs.run",
    prepare="prepare_model.run",
    export=None,
    steps={name: f"{name}.run" for name in ("graph_optimize", "graph_quantize", "ffn_quantize")},
    inspect="graph_quantize",
    profile="profile.run",
    evaluate="evaluate.run",
)
LANGUAGE = Route(
    "a language model",
    check="language.check",
    prepare=None,
    export="decoder.export",
    steps={"graph_optimize": "decoder.optimize", "graph_quantize": "decoder.quantize"},
    inspect="decoder",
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
XNNPACK = replace(
    GRAPH,
    capture="program.capture",
    prepare="xnnpack.prepare",
    steps={"graph_optimize": "program.optimize", "graph_quantize": "xnnpack.quantize"},
    inspect="xnnpack",
    runs_pte=True,
)
PTE = replace(GRAPH, family="a finished .pte", check="pte.check", prepare="pte.prepare", steps={}, runs_pte=True)


def choose_route(model: ModelSource, target: str | None = None) -> Route:
    is_pte = model_kind(model.path) is ModelKind.LOWERED
    if is_pte or target == "xnnpack":
        check_target(model, "xnnpack", guess_task(model))
        if find_spec("executorch") is None:
            problem = f"{'A .pte file' if is_pte else 'The target xnnpack'} needs ExecuTorch, which is not installed."
            raise InputError(problem, "Install np's extra: `pip install 'np-cli[executorch]'`.")
        return PTE if is_pte else XNNPACK
    if component_names(model):
        return COMPONENTS
    return LANGUAGE if guess_task(model) is Task.TEXT_GENERATION else GRAPH
