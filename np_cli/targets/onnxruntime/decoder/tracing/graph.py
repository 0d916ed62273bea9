"""One run of a model under the tracer, and the labelled float graph that it gives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from np_cli.errors import NpError
from np_cli.models.decoder import LOGITS
from np_cli.models.onnx.modules import MEMBERS_KEY, SCOPES_KEY, label_modules
from np_cli.models.onnx.splice import integers
from np_cli.targets.onnxruntime.decoder.tracing.attention import Attention, positions
from np_cli.targets.onnxruntime.decoder.tracing.experts import run_experts
from np_cli.targets.onnxruntime.decoder.tracing.norms import recognize_norm
from np_cli.targets.onnxruntime.decoder.tracing.rotary import Rotaries
from np_cli.targets.onnxruntime.decoder.tracing.traced import Traced, unexportable
from np_cli.targets.onnxruntime.decoder.tracing.tracer import Tracer
from np_cli.targets.onnxruntime.decoder.tracing.writer import END, Writer
from np_cli.targets.onnxruntime.decoder.weights import LazyModel

_IMPLEMENTATION = "np_export"
_IR_VERSION = 11


def trace_graph(source: LazyModel, context: int) -> ir.Model:
    """Without a cache yet. Its weights are read when it is saved."""
    writer = Writer(*islice(_spare_primes(source.model), 2))
    with torch.inference_mode():
        logits = writer.write(_trace(source, writer.batch, writer.length, context))
    graph, logits.name = writer.graph, LOGITS
    graph.outputs.append(logits)
    graph.inputs.append(writer.tokens)
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="np")
    RemoveUnusedNodesPass()(model)
    label_modules(model)  # before these two are inputs, so that counting tokens makes no module
    graph.inputs.extend([writer.mask, *([writer.logits_to_keep] if writer.logits_to_keep.uses() else [])])
    for node in graph:
        del node.metadata_props[SCOPES_KEY]
        if node.op_type == "Concat":  # it only packs, and is there or not as the layers before it are joined
            node.metadata_props.pop(MEMBERS_KEY, None)
    return model


def _trace(source: LazyModel, batch: int, length: int, context: int) -> Traced:
    model, tracer = source.model, Tracer(source)
    if model.config.is_encoder_decoder or not model._can_set_attn_implementation():
        raise unexportable(type(model).__name__, "is not a decoder that uses transformers' attention interface")
    tokens = tracer.record(torch.ones(batch, length, dtype=torch.int64), lambda w, _: w.tokens, fresh=True)
    places = tracer.record(torch.arange(length).repeat(batch, 1), positions)
    rotaries = Rotaries(tracer, places)
    attention = Attention(tracer, rotaries, context)
    AttentionInterface.register(_IMPLEMENTATION, attention.attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, attention.mask)
    ExpertsInterface.register(_IMPLEMENTATION, partial(run_experts, tracer))
    try:
        with _watching(model, tracer, rotaries), implementation(model, _IMPLEMENTATION), tracer:
            mask = torch.ones_like(tokens)
            logits = model(input_ids=tokens, attention_mask=mask, position_ids=places, use_cache=False).logits
    except NpError:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise unexportable(tracer.scopes[-1], f"fails when it is traced ({error})") from error
    result = tracer.of(logits)
    if result is None or not attention.calls:
        raise unexportable(type(model).__name__, "has no attention, so its state is not a KV cache")
    return result


@contextmanager
def implementation(model: torch.nn.Module, name: str) -> Iterator[None]:
    """Makes the model use this implementation of attention, masks and experts."""
    config = model.config
    before = config._attn_implementation, config._experts_implementation
    config._attn_implementation = config._experts_implementation = name
    try:
        yield
    finally:
        config._attn_implementation, config._experts_implementation = before


@contextmanager
def _watching(model: torch.nn.Module, tracer: Tracer, rotaries: Rotaries) -> Iterator[None]:
    def enter(name: str, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        tracer.scopes.append(name)

    def leave(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not any(True for _ in module.children()):
            rotaries.recognize(module, args, kwargs, output)
            recognize_norm(tracer, module, args, output)
        tracer.scopes.pop()

    def before_head(module: torch.nn.Module, args: tuple[Any, ...]) -> torch.Tensor:
        return tracer.record(args[0].clone(), _last_tokens, args[0])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(before_head))
        yield


def _last_tokens(w: Writer, result: Traced, hidden: Traced) -> ir.Value:
    """A slice from -0 keeps them all."""
    w.axis_names[w.length] = "kept"
    return w.op("Slice", hidden, w.op("Neg", w.logits_to_keep), integers([END]), integers([1]))


def _spare_primes(model: torch.nn.Module) -> Iterator[int]:
    """The primes that divide no size of the model."""
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape}
    sizes |= {each for each in tree_leaves(model.config.to_dict()) if isinstance(each, int)}
    for number in count(7):  # 3 and 5 also turn up in sizes that a model works out
        if all(number % divisor for divisor in range(2, number)) and all(size % number for size in sizes if size):
            yield number
