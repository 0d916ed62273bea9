"""Taking a runtime's own finished file as a model, to be profiled or evaluated as it is."""

import shutil
from pathlib import Path

from np_cli.data.card import ModelCard, write_card
from np_cli.data.reader import ports_of
from np_cli.machine.devices import CPU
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
    source, destination = Path(job.model.path), context.output / _graphs(job.model).file
    shutil.copyfile(source, destination)
    for weights in weights_beside(source):
        shutil.copyfile(weights, destination.with_suffix(weights.suffix))
    return Outcome()


def _describe(model: ModelSource, context: Context) -> None:
    context.progress("Reading the model", 0, 0)
    located = locate_model(model, trust_code=context.trust_code)
    session = _graphs(model).runtime.open(located.path, CPU)
    bare = ModelCard(ports_of(session.inputs), ports_of(session.outputs))
    write_card(describe_graph(bare, model, located, context.output, context.trust_code), context.output)


def _graphs(model: ModelSource) -> GraphSupport:
    return graph_support(target_of_file(Path(model.path)).name)
