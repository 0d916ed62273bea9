"""Taking a finished .pte as a model, to be profiled or evaluated as it is."""

import shutil

from np_cli.data.card import ModelCard, write_card
from np_cli.data.reader import ports_of
from np_cli.models.describe import describe_graph
from np_cli.models.source import ModelSource, locate_model
from np_cli.steps.check_inputs import check_sets
from np_cli.steps.jobs import CheckJob, Context, Outcome, PrepareJob
from np_cli.targets.xnnpack.backend import PTE_FILE
from np_cli.targets.xnnpack.session import PteSession


def check(job: CheckJob, context: Context) -> Outcome:
    _describe(job.model, context)
    return check_sets(job, context)


def prepare(job: PrepareJob, context: Context) -> Outcome:
    _describe(job.model, context)
    shutil.copyfile(job.model.path, context.output / PTE_FILE)
    return Outcome()


def _describe(model: ModelSource, context: Context) -> None:
    context.progress("Reading the model", 0, 0)
    located = locate_model(model, trust_code=context.trust_code)
    session = PteSession(located.path)
    bare = ModelCard(ports_of(session.inputs), ports_of(session.outputs))
    write_card(describe_graph(bare, model, located, context.output, context.trust_code), context.output)
