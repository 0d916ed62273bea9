"""Finding the files of the model that a job names, and merging its adapter."""

from dataclasses import dataclass
from pathlib import Path

from np_cli.data.card import read_card
from np_cli.models.session import ModelFile
from np_cli.models.source import ModelSource
from np_cli.steps.jobs import Context, Mixed, ModelInput, Outcome
from np_cli.targets.lookup import graph_file, graph_support, in_any_form, target_of_file


@dataclass(frozen=True)
class MergeJob:
    model: ModelSource  # with a LoRA adapter, or pickled weights


def merge(job: MergeJob, context: Context) -> Outcome:
    from np_cli.models.checkpoint.merging import convert_weights  # it imports PyTorch

    convert_weights(Path(job.model.path), context.output, trust_code=context.trust_code, progress=context.progress)
    return Outcome()


def model_folder(model: ModelInput, context: Context) -> Path:
    """For a search's result, the checkpoint that was searched."""
    if isinstance(model, Mixed):
        return model_folder(model.model, context)
    if not isinstance(model, ModelSource):
        return model
    path = Path(model.path)  # the runner has put a folder in place of a hub id
    return path.parent if path.is_file() else path


def stored_folder(model: ModelInput) -> Path:
    """For the adapters of graphs, which an earlier task always made."""
    assert isinstance(model, Path)
    return model


def stored_components(model: ModelInput) -> ModelFile:
    """A folder of several graphs, with the runtime whose files they are."""
    folder = stored_folder(model)
    file = in_any_form(folder / read_card(folder).components[0].file)
    return ModelFile(folder, graph_support(target_of_file(file).name).runtime)


def stored_file(model: ModelInput) -> ModelFile:
    file = graph_file(stored_folder(model))
    assert file is not None
    return ModelFile(file, graph_support(target_of_file(file).name).runtime)
