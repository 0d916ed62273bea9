"""Reading an export of either format, or a model that is stored as FP8, back as floats."""

from pathlib import Path

import torch

from np_cli.engines.checkpoint.names import ModelWeights, Readable, place
from np_cli.engines.checkpoint.reading import stored_tensors
from np_cli.engines.checkpoint.skeleton import empty_model
from np_cli.engines.search.export.layers import encoded_layers, plain_tensors


def dequantizing_weights(model: torch.nn.Module, folder: Path) -> ModelWeights:
    """The parameters by their names in memory, read when asked for. Quantized ones come as float32."""
    stored = stored_tensors(folder)
    layers = encoded_layers(stored)
    readable: dict[str, Readable] = dict(plain_tensors(stored, layers))
    readable |= {f"{name}.weight": layer for name, layer in layers.items()}
    return ModelWeights(model, readable, str(folder))


def dequantized_model(folder: Path, trust_code: bool = False) -> torch.nn.Module:
    """The whole model with plain float32 layers. Its activations are not quantized."""
    model = empty_model(folder, trust_code=trust_code)
    weights = dequantizing_weights(model, folder)
    loaded: dict[int, torch.nn.Parameter] = {}
    for name, empty in model.state_dict(keep_vars=True).items():
        if id(empty) not in loaded:
            loaded[id(empty)] = torch.nn.Parameter(weights.read(name).to(empty.dtype), requires_grad=False)
        place(model, name, loaded[id(empty)])
    return model
