"""Finding the files of the model that a job names."""

from pathlib import Path

from np_cli.data.card import MODEL_FILE
from np_cli.engines.models.source import ModelSource, locate_model
from np_cli.runtimes.session import PTE_FILE
from np_cli.steps.jobs import Context, Mixed, ModelInput


def model_folder(model: ModelInput, context: Context) -> Path:
    """For a search's result, the checkpoint that was searched."""
    if isinstance(model, Mixed):
        return model_folder(model.model, context)
    return locate_model(model, trust_code=context.trust_code).folder if isinstance(model, ModelSource) else model


def stored_folder(model: ModelInput) -> Path:
    """For the adapters of graphs, which an earlier task always made."""
    assert isinstance(model, Path)
    return model


def stored_file(model: ModelInput) -> Path:
    """A stored model of one graph, in its target's format."""
    folder = stored_folder(model)
    return folder / (PTE_FILE if (folder / PTE_FILE).exists() else MODEL_FILE)
