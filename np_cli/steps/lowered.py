"""Taking a runtime's own finished files as a model, to be profiled or evaluated as they are."""

import shutil
from pathlib import Path

from np_cli.data.card import Component, ModelCard, write_card
from np_cli.data.reader import ports_of
from np_cli.machine.devices import CPU
from np_cli.models.components.describe import describe_components
from np_cli.models.describe import describe_graph
from np_cli.models.onnx.external_data import weights_beside
from np_cli.models.source import ModelSource, locate_model
from np_cli.steps.check_inputs import check_sets
from np_cli.steps.jobs import CheckJob, Context, Outcome, PrepareJob
from np_cli.targets.graphs import GraphSupport
from np_cli.targets.lookup import graph_support, target_of_file


def check(job: CheckJob, context: Context) -> Outcome:
    _describe(job.model, context)
    return check_sets(job, context)


def prepare(job: PrepareJob, context: Context) -> Outcome:
    _describe(job.model, context)
    own = Path(_graphs(job.model).file)
    for name, path in (job.model.components or {own.stem: job.model.path}).items():
        shutil.copyfile(path, context.output / f"{name}{own.suffix}")
        for weights in weights_beside(Path(path)):
            shutil.copyfile(weights, context.output / f"{name}{weights.suffix}")
    return Outcome()


def _describe(model: ModelSource, context: Context) -> None:
    def read(name: str, path: Path) -> Component:
        session = _graphs(model).runtime.open(path, CPU)
        return Component(name, ports_of(session.inputs), ports_of(session.outputs))

    context.progress("Reading the model", 0, 0)
    if model.components:
        describe_components(model, context.output, trust_code=context.trust_code, read=read)
        return
    located = locate_model(model, trust_code=context.trust_code)
    whole = read("model", located.path)
    bare = ModelCard(whole.inputs, whole.outputs)
    write_card(describe_graph(bare, model, located, context.output, context.trust_code), context.output)


def _graphs(model: ModelSource) -> GraphSupport:
    return graph_support(target_of_file(Path(model.path)).name)
