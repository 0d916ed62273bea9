"""Reading an export of either format, or a model that is stored as FP8, back as floats."""

from pathlib import Path

import torch

from np_cli.models.checkpoint.names import ModelWeights, Readable
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.search.export.layers import encoded_layers, plain_tensors


def dequantizing_weights(model: torch.nn.Module, folder: Path) -> ModelWeights:
    """The parameters by their names in memory, read when asked for. Quantized ones come as float32."""
    stored = stored_tensors(folder)
    layers = encoded_layers(stored)
    readable: dict[str, Readable] = dict(plain_tensors(stored, layers))
    readable |= {f"{name}.weight": layer for name, layer in layers.items()}
    return ModelWeights(model, readable, str(folder))
