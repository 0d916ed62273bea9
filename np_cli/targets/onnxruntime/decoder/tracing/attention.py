"""Attention as GroupQueryAttention, which also rotates, masks and keeps the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from np_cli.models.onnx.splice import MICROSOFT, integers
from np_cli.targets.onnxruntime.decoder.cache import ATTENTION
from np_cli.targets.onnxruntime.decoder.session import STALE_CACHE
from np_cli.targets.onnxruntime.decoder.tracing.operators import layer_norm, reshape, rms_norm, transpose
from np_cli.targets.onnxruntime.decoder.tracing.rotary import Rotaries, Rotation
from np_cli.targets.onnxruntime.decoder.tracing.traced import Traced, unexportable
from np_cli.targets.onnxruntime.decoder.tracing.tracer import Tracer
from np_cli.targets.onnxruntime.decoder.tracing.writer import Writer

_KERNEL_HEAD_SIZE = 16  # the kernel takes multiples of it
_HANDLED = ("position_ids", "cache_position")  # tensors that transformers' own attention functions ignore too


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    scale: float
    window: int | None  # the tokens that one sees, itself included
    softcap: float | None
    rotation: Rotation | None
    context: int


class Attention:
    """The two functions that transformers calls in place of its own."""

    def __init__(self, tracer: Tracer, rotaries: Rotaries, context: int) -> None:
        self._tracer, self._rotaries, self._context = tracer, rotaries, context
        self._masks = WeakTensorKeyDictionary()
        self.calls = 0

    def mask(self, mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
        """A token that stands for the mask."""
        token = torch.zeros(1, 1, 1, 1)
        self._masks[token] = mask_function
        return token

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        tracer, scope = self._tracer, self._tracer.scopes[-1]
        self.calls += 1
        if extra := [name for name, each in others.items() if isinstance(each, torch.Tensor) and name not in _HANDLED]:
            raise unexportable(scope, f"gives its attention {extra[0]}, which the runtime's kernel does not take")
        q, k, v = (tracer.of(each) for each in (query, key, value))
        if not (q and k and v) or k.shape[2] != q.shape[2]:
            raise unexportable(scope, "attends to something other than the text so far")
        size = -(-max(q.shape[-1], v.shape[-1]) // _KERNEL_HEAD_SIZE) * _KERNEL_HEAD_SIZE
        with tracer.paused():
            window, rotation = self._window(attention_mask), None
            if (queries := self._rotaries.undo(q)) and (keys := self._rotaries.undo(k)) and queries[1] == keys[1]:
                (q, rotation), k = queries, keys[0]
        scale = q.shape[-1] ** -0.5 if scaling is None else scaling
        heads = Heads(q.shape[1], k.shape[1], size, scale, window, softcap, rotation, self._context)

        batch, _, length, _ = q.shape
        pieces = [self._flat(each, size) for each in (q, k, v)]
        tracer.recent.clear()
        result = tracer.random(batch, length, heads.count * size)
        tracer.record(result, _group_query_attention, pieces, heads, s_aux, fresh=True)
        return result.view(batch, length, heads.count, size)[..., : v.shape[-1]], None

    def _window(self, mask: torch.Tensor | None) -> int | None:
        """Asks the mask's own function whom tokens see, and refuses all but a causal window."""
        scope, zero, keys = self._tracer.scopes[-1], torch.tensor(0), torch.arange(self._context)
        if mask is None or mask not in self._masks:
            raise unexportable(scope, "has no causal mask, or one of its own making")
        queries = torch.linspace(0, self._context - 1, 8).long()[:, None]
        seen = self._masks[mask](zero, zero, queries, keys)
        window = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            raise unexportable(scope, "has a mask that is neither causal nor a sliding window")
        return window if window < self._context else None

    def _flat(self, heads: Traced, size: int) -> Traced:
        """From [batch, heads, sequence, size] to [batch, sequence, heads * size]."""
        batch, count, length, own_size = heads.shape
        rows = self._tokens_first(heads)
        if own_size < size:  # zeros change no score, and are cut from the result
            rows = self._node((batch, length, count, size), _padded, rows, size - own_size)
        return self._node((batch, length, count * size), reshape, rows)

    def _tokens_first(self, heads: Traced) -> Traced:
        batch, count, length, size = heads.shape
        if heads.write is transpose and {axis % 4 for axis in heads.args[1:]} == {1, 2}:
            return heads.args[0]
        if heads.write is rms_norm or (heads.write is layer_norm and len(heads.args[1]) == 1):
            moved = self._node((batch, length, count, size), heads.write, self._tokens_first(heads.args[0]))
            return replace(moved, args=moved.args + heads.args[1:], scope=heads.scope)
        return self._node((batch, length, count, size), transpose, heads, 1, 2)

    def _node(self, shape: tuple[int, ...], write: Callable[..., Any], *args: Any) -> Traced:
        return self._tracer.node(torch.empty(shape), write, args)


def positions(w: Writer, result: Traced | None = None) -> ir.Value:
    """The new tokens' positions. The mask counts each row's tokens, cached ones included; padding is moved last."""

    def make() -> ir.Value:
        first = w.op("Max", w.op("Sub", _lengths(w), w.size(w.length)), integers([0]))
        steps = w.op("Range", 0, w.op("Squeeze", w.size(w.length)), 1)
        return w.op("Add", w.op("Unsqueeze", first, integers([1])), steps)

    return w.once("positions", make)


def _lengths(w: Writer) -> ir.Value:
    return w.once("lengths", lambda: w.op("ReduceSum", w.mask, integers([1]), keepdims=0))


def _padded(w: Writer, result: Traced, x: Traced, zeros: int) -> ir.Value:
    return w.op("Pad", x, integers([0, zeros]), None, integers([-1]))


def _group_query_attention(
    w: Writer, result: Traced, pieces: list[Traced], heads: Heads, sinks: torch.Tensor | None
) -> ir.Value:
    last = w.once("last", lambda: w.op("Cast", w.op("Add", _lengths(w), -1), to=ir.DataType.INT32))
    total = w.once("total", lambda: w.op("Cast", w.op("Shape", w.mask, start=1), to=ir.DataType.INT32))
    packed = w.op("Concat", *pieces, axis=-1)  # it goes again where one layer makes all three
    operands: list[Any] = [packed, None, None, None, None, last, total, None, None, None, None, sinks]
    attributes = {"num_heads": heads.count, "kv_num_heads": heads.kv_count, "scale": float(heads.scale)}
    if rotation := heads.rotation:
        operands[7:10] = w.once(rotation, lambda: _angles(w, rotation, heads.context))
        attributes |= {"do_rotary": 1, "rotary_interleaved": int(rotation.interleaved)}
    if heads.window:
        attributes["local_window_size"] = heads.window
    if heads.softcap:
        attributes["softcap"] = float(heads.softcap)
    while operands[-1] is None:
        operands.pop()
    output, *cache = w.node(ATTENTION, operands, 3, MICROSOFT, **attributes)
    for value in cache:
        value.type, value.shape = (
            ir.TensorType(ir.DataType.FLOAT),
            ir.Shape(["batch", heads.kv_count, None, heads.size]),
        )
    return output


def _angles(w: Writer, rotation: Rotation, context: int) -> list[ir.Value | None]:
    """The kernel's cos and sin, and the rows of them to read where those are not simply the positions."""
    tables, short = rotation.tables(context)
    cos, sin = (w.constant(table.numpy()) for table in tables)
    if not short:
        return [cos, sin, None]
    longest = w.op("ReduceMax", w.op("CumSum", w.mask, 1), keepdims=0)  # `_lengths` counts the new padding too
    is_long = w.op("Greater", longest, short)
    cached = w.op("Sub", w.op("ReduceMax", _lengths(w)), w.size(w.length))
    was_short = w.op("And", w.op("Greater", cached, 0), w.op("LessOrEqual", cached, short))
    is_stale = w.op("Cast", w.op("And", is_long, was_short), to=ir.DataType.INT64)
    offset = w.op("Gather", integers([short]), is_stale)  # an error, unless the index is 0
    guard = offset.producer()
    assert guard is not None
    guard.name = f"{guard.name}: {STALE_CACHE}"
    return [cos, sin, w.op("Add", positions(w), w.op("Where", is_long, offset, 0))]
