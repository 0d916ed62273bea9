"""A weight that is read only as far as it is used.

vLLM's loaders take a whole tensor, cut their rank's share out of it, and copy that. Given one of these, they cut views
that hold no values, and only the copy reads any. So np needs no rules of its own for how vLLM shards a layer.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Reader = Callable[..., torch.Tensor]
"""Takes a slice for each axis, and gives those values in float32."""


class LazyWeight(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    _reader: Reader
    _whole: torch.Tensor  # on the meta device, as is its view
    _view: torch.Tensor

    @classmethod
    def of(cls, shape: Sequence[int], reader: Reader) -> Self:
        whole = torch.empty(shape, device="meta", dtype=torch.float32)
        return cls._viewing(reader, whole, whole)

    @classmethod
    def _viewing(cls, reader: Reader, whole: torch.Tensor, view: torch.Tensor) -> Self:
        layout = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        self: Self = torch.Tensor._make_wrapper_subclass(cls, view.shape, dtype=view.dtype, device="cpu", **layout)
        self._reader, self._whole, self._view = reader, whole, view
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        first, named = arguments[0], named or {}
        if operator is torch.ops.aten.copy_.default and first.is_meta:  # vLLM counts what a loader would copy
            return first
        if operator.is_view and isinstance(first, cls) and operator.overloadpacket is not torch.ops.aten.to:
            views = operator(first._view, *arguments[1:], **named)
            if all(
                each.dtype is first.dtype and torch._C._is_alias_of(each, first._whole) for each in tree_leaves(views)
            ):
                return tree_map_only(torch.Tensor, lambda view: cls._viewing(first._reader, first._whole, view), views)
        arguments, named = tree_map_only(cls, cls._read, (arguments, named))
        return operator(*arguments, **named)

    def _read(self) -> torch.Tensor:
        """Reads the smallest box around the view."""
        whole, view = self._whole, self._view
        starts = [
            view.storage_offset() // stride % size for size, stride in zip(whole.shape, whole.stride(), strict=True)
        ]
        stops, steps = [start + 1 for start in starts], []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            axis = next((axis for axis, own in enumerate(whole.stride()) if stride % own == 0))
            steps.append((axis, stride // whole.stride(axis)))
            stops[axis] += (size - 1) * steps[-1][1]
        if not view.numel() or any(stop > size for stop, size in zip(stops, whole.shape, strict=True)):
            values = self._reader(*(slice(0, size) for size in whole.shape)).contiguous()
            return values.as_strided(view.shape, view.stride(), values.storage_offset() + view.storage_offset())
        values = self._reader(*map(slice, starts, stops))
        return values.as_strided(view.shape, [values.stride(axis) * step for axis, step in steps])
