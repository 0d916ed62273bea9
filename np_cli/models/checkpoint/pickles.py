"""Weights in PyTorch's own format. Its restricted loader builds tensors and nothing else, so it runs no code."""

import pickle
import zipfile
from pathlib import Path

import torch

from np_cli.errors import InputError
from np_cli.models.source import TRUST_CODE
from np_cli.models.weight_files import COPY_AGAIN


def read_pickled(path: Path, trust_code: bool) -> dict[str, torch.Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=not trust_code, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling may raise anything
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            problem = "The file holds more than tensors, and loading the rest can run code."
            raise InputError(problem, TRUST_CODE, str(path)) from error
        raise InputError(
            "Cannot read the weights: the file is damaged, or not PyTorch's.", COPY_AGAIN, str(path)
        ) from error
    entries = loaded.items() if isinstance(loaded, dict) else ()
    if not (tensors := {name: value for name, value in entries if isinstance(value, torch.Tensor)}):
        raise InputError("The file is not a state dict.", "Save the model with `save_pretrained`.", str(path))
    return tensors
