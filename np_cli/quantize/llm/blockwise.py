"""Runs a float or quantized checkpoint from its files, with one block's weights in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from np_cli.models.checkpoint.loader import Loader, replacing_forward
from np_cli.models.checkpoint.names import stored_rows
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.error_measures import snr_db
from np_cli.quantize.llm.layers import block_lists
from np_cli.quantize.llm.linears import Intercepting, LoadedLinear
from np_cli.quantize.llm.streams import Sample

_KEPT_TOKENS = 32  # of each block's output


@dataclass(frozen=True)
class BlockwiseRun:
    logits: list[torch.Tensor]  # for each window, [tokens, vocabulary]
    block_outputs: dict[str, torch.Tensor]  # for the first window's first tokens, in the order in which they ran
    activation_snr_db: dict[str, float]  # by layer: its outputs with rounded inputs, against those with exact ones


@torch.no_grad()
def run_blockwise(loader: Loader, layers: Mapping[str, EncodedLayer], batches: Sequence[Sample]) -> BlockwiseRun:
    """The model's own forward pass, in float32. The quantized `layers` round their inputs as the checkpoint says."""
    model, device = loader.model, loader.device
    rounding = _InputRounding(loader, layers)
    blocks = [f"{name}.{index}" for name, each in block_lists(model).items() for index in range(len(each))]
    block_outputs: dict[str, torch.Tensor] = {}

    def loading_forward(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with rounding.loaded(loader.names_in(name)):
            output = forward(*args, **kwargs)
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        block_outputs.setdefault(name, hidden[0, :_KEPT_TOKENS].to("cpu", copy=True))
        return output

    with ExitStack() as stack:
        stack.enter_context(rounding.loaded(loader.names_outside(blocks)))
        for name in blocks:
            module = model.get_submodule(name)
            stack.enter_context(replacing_forward(module, partial(loading_forward, name, module.forward)))
        logits: list[torch.Tensor] = []
        for batch in batches:
            inputs = {name: tensor.to(device) for name, tensor in batch.items()}
            logits += model(**inputs, use_cache=False).logits.float().cpu()
    return BlockwiseRun(logits, block_outputs, rounding.snr_db())


class _InputRounding:
    """Rounds the inputs of the layers that have quantized activations, and measures what that costs each."""

    def __init__(self, loader: Loader, layers: Mapping[str, EncodedLayer]) -> None:
        self._loader = loader
        self._layers = {name: layer for name, layer in layers.items() if layer.precision.activations}
        self._errors: dict[str, list[torch.Tensor]] = defaultdict(list)

    @contextmanager
    def loaded(self, names: Sequence[str]) -> Iterator[None]:
        with (
            self._loader.loaded(names, to_run=True),
            Intercepting(self._linears(names if self._layers else ()), self._matmul),
        ):
            yield

    def snr_db(self) -> dict[str, float]:
        """Each layer's output SNR. Every token has the same weight, or attention sinks would dominate it."""
        return {name: snr_db(1, float(torch.cat(errors).mean())) for name, errors in self._errors.items()}

    def _linears(self, names: Iterable[str]) -> Iterator[LoadedLinear]:
        model = self._loader.model
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in (name for name in names if name in parameters and parameters[name].ndim in (2, 3)):
            for piece in stored_rows(model, name):
                # An expert's gate and up are one matmul in memory, which goes by the first's name.
                if (layer := self._layers.get(piece.name)) and piece.rows.start == 0:
                    weight = parameters[name].data if piece.expert is None else parameters[name].data[piece.expert]
                    weight = weight.T if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight
                    linear = LoadedLinear(layer.name, name, piece.expert, weight, None, None, weight.dtype)
                    if (scale := layer.input_scale()) is not None:
                        linear.input_scale = scale.to(weight)
                    yield linear

    def _matmul(self, linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        exact = linear.apply(inputs, linear.weight, bias)
        format = self._layers[linear.name].precision.activations
        if not (format and inputs.numel()):
            return exact
        outputs = linear.apply(format.rounded_inputs(inputs, linear.input_scale), linear.weight, bias)
        self._errors[linear.name].append(token_errors(outputs, exact).flatten().cpu())
        return outputs


def token_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each token's squared error, as a share of its squared size."""
    return (found - expected).square().sum(dim=-1) / expected.square().sum(dim=-1).clamp(min=1e-30)
