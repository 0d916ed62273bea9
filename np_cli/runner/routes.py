"""Which adapters serve a model. Each family of models is one row, chosen without opening the model."""

from collections.abc import Mapping
from dataclasses import dataclass

from np_cli.data.descriptions import Task
from np_cli.engines.models.source import ModelSource, component_names, guess_task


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


def choose_route(model: ModelSource) -> Route:
    if component_names(model):
        return COMPONENTS
    return LANGUAGE if guess_task(model) is Task.TEXT_GENERATION else GRAPH
