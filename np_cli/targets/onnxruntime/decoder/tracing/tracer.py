"""Recording what a model does to its inputs. The values are real, but a layer with weights gives random ones."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from np_cli.targets.onnxruntime.decoder.tracing.operators import OPERATORS, linear, lookup, pick, reshape, unknown
from np_cli.targets.onnxruntime.decoder.tracing.traced import Matrix, Traced, Write, unexportable
from np_cli.targets.onnxruntime.decoder.weights import LazyModel, Reading

# Each gives its input back, unless the shape or the type has changed.
_COPIES = frozenset({"_to_copy", "alias", "clone", "contiguous", "detach", "dropout", "expand", "slice", "to", "view"})


class Tracer(Reading):
    def __init__(self, source: LazyModel) -> None:
        super().__init__(source)
        self.scopes = [""]
        self.recent: dict[Traced, torch.Tensor] = {}  # values, for whoever must recognize a function by them
        self._traced = WeakTensorKeyDictionary()
        self._order = count()
        self._paused = False
        self._generator = torch.Generator().manual_seed(0)

    def of(self, tensor: object) -> Traced | None:
        return self._traced.get(tensor) if isinstance(tensor, torch.Tensor) else None

    def record(self, value: torch.Tensor, write: Write, *args: Any, fresh: bool = False) -> torch.Tensor:
        """Says how a tensor is made. A `fresh` one depends on the tokens, and counts as not on their positions."""
        self.bind(value, self.node(value, write, args, fresh=fresh))
        return value

    def node(self, value: torch.Tensor, write: Write, args: tuple[Any, ...], *, fresh: bool = False) -> Traced:
        with self.paused():
            args = tree_map_only(torch.Tensor, lambda each: self.of(each) or self.real(each).clone(), args)
        sources = [each for each in tree_leaves(args) if isinstance(each, Traced)]
        tokens = fresh or any(each.reads_tokens for each in sources)
        positions = not fresh and (not sources or any(each.reads_positions for each in sources))
        return Traced(
            write, args, tuple(value.shape), value.dtype, self.scopes[-1], next(self._order), tokens, positions
        )

    def bind(self, value: torch.Tensor, traced: Traced) -> None:
        self._traced[value], self.recent[traced] = traced, value

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        sources = [traced for each in tree_leaves((args, kwargs)) if (traced := self.of(each))]
        if self._paused or not sources:
            return super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")  # in place or not, the tensor then holds the result
        operands = [
            args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
            for at, each in enumerate(func._schema.arguments)
        ]
        if (layer := self._layer(name, operands)) is not None:
            return layer
        write = OPERATORS.get(f"{name}.{func._overloadname}") or OPERATORS.get(name)
        if write is None:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result, first = super().__torch_dispatch__(func, types, args, kwargs), self.of(operands[0])
        if isinstance(result, torch.Tensor):
            if first and name in _COPIES and (first.shape, first.dtype) == (result.shape, result.dtype):
                self._traced[result] = first
            else:
                self.record(result, write or unknown(name), *operands)
        elif isinstance(result, list | tuple):
            several = self.node(result[0], write or unknown(name), tuple(operands))
            for index, each in enumerate(result):
                self.record(each, pick, several, index)
        elif name == "_local_scalar_dense" and any(each.reads_tokens for each in sources):
            raise unexportable(self.scopes[-1], "chooses what to run from the values of its tokens")
        return result

    def _layer(self, name: str, operands: list[Any]) -> torch.Tensor | None:
        """The result of an operator that reads a whole weight, which it need not do to be traced."""
        match name, operands:
            case "embedding", [table, indices, *_] if rows := self._matrix(table):
                return self.record(self.random(*indices.shape, rows.shape[1]), lookup, rows, indices, fresh=True)
            case "linear", [x, weight, bias] if rows := self._matrix(weight):
                pass
            case "addmm", [bias, x, weight, 1, 1] if rows := self._matrix(weight, torch.t):  # transformers' Conv1D
                pass
            case _:
                return None
        source = self.of(x) or x
        while isinstance(source, Traced) and source.write is reshape and source.args[0].shape[-1] == x.shape[-1]:
            source = source.args[0]  # a matmul takes any rank, so flattening the tokens for it is needless
        result = self.record(self.random(*source.shape[:-1], rows.shape[0]), linear, source, rows, bias, fresh=True)
        return self.record(result.view(*x.shape[:-1], -1), reshape, result) if source.shape != x.shape else result

    def _matrix(self, weight: torch.Tensor, view: Callable[..., torch.Tensor] = torch.Tensor.detach) -> Matrix | None:
        name, source = self.source.name_of(weight), self.source
        if name is None or weight.ndim != 2:
            return None
        outputs, inputs = view(weight).shape
        return Matrix(name, (outputs, inputs), lambda: view(source.read(name)).numpy())
