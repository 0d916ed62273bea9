"""Sizes of axes, fixed or symbolic. Two sizes compare equal only if they are equal for every input."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

END = 2**31 - 1  # exporters write "to the end of the axis" as this, or as any larger number
LAST = 2**63 - 1  # and np as this
UNNAMED = "?"


class SymbolicSize(NamedTuple):
    """A positive integer times some symbols, each of which stands for a non-negative integer."""

    factor: int
    symbols: tuple[str, ...]

    def __str__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


Size = int | SymbolicSize
Shape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    factor, symbols = 1, list[str]()
    for size in sizes:
        if isinstance(size, int):
            factor *= size
        else:
            factor *= size.factor
            symbols += size.symbols
    return SymbolicSize(factor, tuple(sorted(symbols))) if symbols and factor else factor


def quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part`, if that is always a whole number."""
    top, symbols = (whole, []) if isinstance(whole, int) else (whole.factor, list(whole.symbols))
    bottom, cancelled = (part, ()) if isinstance(part, int) else part
    if bottom <= 0 or top % bottom:
        return None
    for symbol in cancelled:
        if symbol not in symbols:
            return None
        symbols.remove(symbol)
    return SymbolicSize(top // bottom, tuple(symbols)) if symbols else top // bottom


def fixed(sizes: Iterable[Size | None] | None) -> list[int] | None:
    """The sizes as plain integers, if all of them are."""
    if sizes is None:
        return None
    listed = list(sizes)
    numbers = [size for size in listed if isinstance(size, int)]
    return numbers if len(numbers) == len(listed) else None


class Symbols:
    """Names the sizes that are not products. The same calculation always gets the same symbol."""

    def __init__(self) -> None:
        self._by_meaning: dict[Hashable, SymbolicSize] = {}
        self._capped: dict[Size, Size] = {}

    def named(self, *meaning: Hashable) -> SymbolicSize:
        if meaning not in self._by_meaning:
            self._by_meaning[meaning] = SymbolicSize(1, (f"{UNNAMED}{len(self._by_meaning)}",))
        return self._by_meaning[meaning]

    def add(self, a: Size, b: Size) -> Size | None:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if a == 0 or b == 0:
            return b if a == 0 else a
        if isinstance(a, SymbolicSize) and isinstance(b, SymbolicSize) and a.symbols == b.symbols:
            return SymbolicSize(a.factor + b.factor, a.symbols)
        if any(isinstance(size, int) and size < 0 for size in (a, b)):
            return None
        return self.named("sum", frozenset((a, b)))

    def smaller(self, a: Size, b: Size) -> Size:
        if a == b:
            return a
        result = self.named("min", frozenset((a, b)))
        for cap, size in ((a, b), (b, a)):
            if isinstance(cap, int) and cap > 1:
                self._capped[result] = size
        return result

    def broadcast(self, a: Size, b: Size) -> Size:
        # min(512, n) is 1 only when n is, so a position table cut to n rows broadcasts to n.
        if a == b or b == 1 or self._capped.get(b) == a:
            return a
        if a == 1 or self._capped.get(a) == b:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        return self.named("broadcast", frozenset((a, b)))

    def broadcast_shapes(self, shapes: Iterable[Shape]) -> Shape:
        result: Shape = ()
        for shape in shapes:
            rank = max(len(result), len(shape))
            left, right = ((1,) * (rank - len(sizes)) + sizes for sizes in (result, shape))
            result = tuple(map(self.broadcast, left, right))
        return result
