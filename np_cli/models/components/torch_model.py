"""An encoder-decoder model in PyTorch as two functions of plain tensors, by way of transformers' own cache."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import torch
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from np_cli.data.descriptions import Generation
from np_cli.models.components.decoding import allowed_scores, fixed_token, is_finished
from np_cli.models.components.generator import CROSS, PAST, TOKENS

Function = Callable[..., tuple[torch.Tensor, ...]]


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}{kind}_{layer}" for layer in range(layers) for kind in ("key", "value")]


def encoder_function(forward: Callable[..., BaseModelOutput], names: Sequence[str]) -> Function:
    """Gives the encoder's states, then each layer's cross-attention keys and values. It runs one decoding step to
    have the model compute them its own way; tracing drops the rest of that step, which nothing reads."""

    def encode(**inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        first = inputs[names[0]]
        start = first.new_zeros((first.shape[0], 1), dtype=torch.long)
        outputs = forward(**inputs, **{TOKENS: start}, **_caching(forward, cache))
        return outputs.encoder_last_hidden_state, *_tensors(cache.cross_attention_cache)

    return _taking(names, encode)


def decoder_function(forward: Callable[..., BaseModelOutput], names: Sequence[str], width: int) -> Function:
    """Gives the logits, then each layer's keys and values with the new tokens' added."""

    def decode(**inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        past, cross = ([inputs.pop(name) for name in names if name.startswith(kind)] for kind in (PAST, CROSS))
        cache = EncoderDecoderCache(_filled(past), _filled(cross))
        states = cross[0].new_zeros((cross[0].shape[0], cross[0].shape[2], width))  # only their shape is read
        outputs = forward(**inputs, encoder_outputs=BaseModelOutput(states), **_caching(forward, cache))
        return outputs.logits, *_tensors(cache.self_attention_cache)

    return _taking(names, decode)


@torch.no_grad()
def decoder_tokens(model: PreTrainedModel, inputs: Mapping[str, torch.Tensor], rules: Generation) -> torch.Tensor:
    """[1, tokens]: all that the decoder is fed while it generates for one sample."""
    states, tokens = model.get_encoder()(**inputs, return_dict=True), list[int]()
    mask = {name: tensor for name, tensor in inputs.items() if name == "attention_mask"}
    cache, device = EncoderDecoderCache(DynamicCache(), DynamicCache()), states[0].device
    while not is_finished(tokens, rules):
        if (token := fixed_token(tokens, rules)) is None:
            new = {TOKENS: torch.tensor([tokens[cache.get_seq_length() :]], device=device)}
            logits = model(encoder_outputs=states, **mask, **new, **_caching(model.forward, cache)).logits
            token = int(allowed_scores(logits[0, -1].float().cpu().numpy(), tokens, rules).argmax())
        tokens.append(token)
    return torch.tensor([tokens[:-1]], device=device)


def _caching(forward: Callable[..., object], cache: EncoderDecoderCache) -> dict[str, object]:
    name = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"  # by version
    return {name: cache, "use_cache": True, "return_dict": True}


def _filled(tensors: Sequence[torch.Tensor]) -> DynamicCache:
    """Without `update`, whose joining would copy them in every step."""
    cache = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def _tensors(cache: DynamicCache) -> list[torch.Tensor]:
    return list(chain.from_iterable((layer.keys, layer.values) for layer in cache.layers))


def _taking(names: Sequence[str], function: Function) -> Function:
    """The tracer names a graph's inputs after the parameters."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
