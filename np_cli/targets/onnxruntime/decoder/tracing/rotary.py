"""Recognizing a rotary embedding by what it does to the queries and keys, so that attention's kernel can do it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from np_cli.targets.onnxruntime.decoder.tracing.traced import Traced, ancestry
from np_cli.targets.onnxruntime.decoder.tracing.tracer import Tracer

Angles = Callable[[torch.Tensor], torch.Tensor]
"""From positions to [cos and sin, positions, columns], by the model's own module."""

_KERNEL_PAIRS = 8  # the kernel rotates a multiple of this many pairs


@dataclass(frozen=True)
class Rotation:
    angles: Angles
    columns: tuple[int, int]  # the end and the step of those that hold each pair's angle once
    interleaved: bool  # a pair is two neighbours; otherwise it has one number from each half

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        return self.angles(positions)[..., : self.columns[0] : self.columns[1]]

    def applied(self, heads: torch.Tensor) -> torch.Tensor:
        """To [batch, heads, sequence, size]."""
        cos, sin = self.at(torch.arange(heads.shape[2]))
        pairs, result = cos.shape[-1], heads.clone()
        halves = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        first, second = halves if self.interleaved else (slice(pairs), slice(pairs, 2 * pairs))
        result[..., first] = heads[..., first] * cos - heads[..., second] * sin
        result[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return result

    def tables(self, context: int) -> tuple[torch.Tensor, int]:
        """The angles of every position, and 0. LongRoPE changes them all once a text is longer than some number of
        tokens: then that many short angles come first, and the number is given."""

        def has_changed(length: int) -> bool:
            return not torch.equal(self.at(torch.tensor([1, length - 1]))[:, 0], self.at(torch.tensor([1, 1]))[:, 0])

        whole = self.at(torch.arange(context))
        if not has_changed(context):
            return whole, 0
        short = bisect_left(range(context), True, lo=2, key=has_changed) - 1
        return torch.cat([self.at(torch.arange(short)), whole], dim=1), short


class Rotaries:
    def __init__(self, tracer: Tracer, positions: torch.Tensor) -> None:
        self._tracer, self._positions = tracer, positions
        self._angles: dict[Traced, Angles] = {}

    def recognize(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """Remembers a module that makes two tensors from the positions alone."""
        tracer, given = self._tracer, self._positions
        pair = [tracer.of(each) for each in output] if isinstance(output, tuple) and len(output) == 2 else [None]
        if not all(each and not each.reads_tokens and len(each.shape) == 3 for each in pair):
            return

        def angles(positions: torch.Tensor) -> torch.Tensor:
            call = tree_map(lambda each: positions[None] if each is given else each, (args, kwargs))
            return torch.cat(module.forward(*call[0], **call[1]))

        if any(each is given for each in tree_leaves((args, kwargs))):
            self._angles |= {each: angles for each in pair if each}

    def undo(self, rotated: Traced) -> tuple[Traced, Rotation] | None:
        """What was rotated to give a tensor, and how. None leaves whatever was done in the graph, as it was traced."""
        values, positions = self._tracer.recent, self._tracer.of(self._positions)
        steps = list(ancestry(rotated, lambda each: each.reads_positions and each not in self._angles))
        modules = {self._angles[each] for each in steps if each in self._angles}
        if len(modules) != 1 or positions in steps:  # a second use of the positions may show only far into a text
            return None
        angles = modules.pop()
        width = angles(torch.arange(2)).shape[-1]
        oldest = min(each.order for each in values)
        earlier = ancestry(rotated, lambda each: each.order > oldest)
        plain = [
            each for each in earlier if each in values and each.shape == rotated.shape and not each.reads_positions
        ]
        for source in sorted(plain, key=lambda each: -each.order):
            for end, step in ((width // 2, 1), (width, 2), (width, 1)):
                if (pairs := end // step) % _KERNEL_PAIRS or 2 * pairs > rotated.shape[-1]:
                    continue
                for rotation in (Rotation(angles, (end, step), interleaved) for interleaved in (False, True)):
                    if torch.allclose(rotation.applied(values[source]), values[rotated], rtol=1e-4, atol=1e-4):
                        return source, rotation
        return None
