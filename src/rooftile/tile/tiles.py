"""Tiles: small arrays with named axes, which one unit holds in registers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar

from rooftile.errors import CompileError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.trace import active
from rooftile.language.values import Value, as_dtype, is_number, kind_of, static_int
from rooftile.language.vectors import permute
from rooftile.tile.space import require_axes
from rooftile.tile.widening import map_elements

MAX_ELEMENTS = 4096

Place = dict[str, int]


def lanes() -> int:
    """The elements in one of a tile's vectors."""
    return active().properties.vector_bytes // 4


def chunks(size: int) -> list[tuple[int, int]]:
    """The start and width of each vector of a row. Width 0 is a scalar."""
    pieces, start = [], 0
    while start < size:
        width = min(lanes(), 1 << (size - start).bit_length() - 1)
        pieces.append((start, 0 if width == 1 else width))
        start += width
    return pieces


def pieces(shape: Mapping[str, int]) -> Iterator[tuple[Place, int]]:
    """The place of the first element, and the width, of each vector of a tile."""
    *leading, last = shape
    for row in itertools.product(*(range(shape[axis]) for axis in leading)):
        for start, width in chunks(shape[last]):
            yield dict(zip(shape, (*row, start), strict=True)), width


def tabulate(shape: Mapping[str, int], piece: Callable[[Place, int], Any]) -> Tile:
    """The tile whose vector of this width at this place is `piece(place, width)`."""
    if min(shape.values()) < 1 or reduce(operator.mul, shape.values()) > MAX_ELEMENTS:
        raise CompileError(
            f"a tile lives in registers, and has 1 to {MAX_ELEMENTS} elements, but this one is "
            f"{dict(shape)}. Go down to a smaller region"
        )
    made = tuple(_spread(piece(place, width), width) for place, width in pieces(shape))
    return Tile(tuple(shape), tuple(shape.values()), made)


def _spread(x: Any, width: int) -> Any:
    return rt.vector(x, width) if width and not kind_of(x).width else x


@dataclass(frozen=True, eq=False, repr=False)
class Tile:
    """Element-wise math on tiles broadcasts by axis name."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    _vectors: tuple[Any, ...]  # along the last axis, in the order of `pieces`

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us
    __add__: ClassVar[Callable[[Tile, Any], Tile]]  # the operators are set below
    __mul__: ClassVar[Callable[[Tile, Any], Tile]]

    @property
    def dtype(self) -> DType:
        return kind_of(self._vectors[0]).dtype

    @property
    def _sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape, strict=True))

    def _piece(self, place: Mapping[str, int], axis: str, width: int) -> Any:
        """`width` elements along `axis` from `place`, or one where the tile lacks that axis."""
        row = 0
        for name, size in zip(self.axes[:-1], self.shape, strict=False):
            row = row * size + place[name]
        cuts, column = chunks(self.shape[-1]), place[self.axes[-1]]
        index = max(i for i, (start, _) in enumerate(cuts) if start <= column)
        vector, (start, held) = self._vectors[row * len(cuts) + index], cuts[index]
        if not width or axis not in self.axes:
            return vector[column - start] if held else vector
        if axis == self.axes[-1] and (start, held) == (column, width):
            return vector
        steps = ({**place, axis: place[axis] + i} for i in range(width))
        return rt.vector([self._piece(step, axis, 0) for step in steps])

    @staticmethod
    def _elementwise(function: Callable[..., Any], *operands: Any) -> Tile:
        tiles = sorted((x for x in operands if isinstance(x, Tile)), key=lambda t: -len(t.axes))
        if any(isinstance(x, Value) and kind_of(x).width for x in operands):
            raise CompileError("a vector has no named axis, so it cannot meet a tile")
        sizes: dict[str, int] = {}
        for axis, size in (pair for tile in tiles for pair in tile._sizes.items()):
            if sizes.setdefault(axis, size) != size:
                raise CompileError(f"tiles of {sizes[axis]} and {size} along {axis!r} differ")
        last = list(sizes)[-1]

        def piece(place: Place, width: int) -> Any:
            return function(
                *(x._piece(place, last, width) if isinstance(x, Tile) else x for x in operands)
            )

        return tabulate(sizes, piece)

    def map(self, function: Callable[..., Any], *others: Any) -> Tile:
        """Apply a function of single elements. It may branch, and stays vectorised if it can."""
        return Tile._elementwise(partial(map_elements, function), self, *others)

    def astype(self, dtype: Any) -> Tile:
        return Tile._elementwise(as_dtype(dtype), self)

    def transpose(self, *axes: str) -> Tile:
        """The same elements, with the axes in this order. Vectors run along the last."""
        if sorted(axes) != sorted(self.axes):
            raise CompileError(f"transpose needs the tile's axes, {self.axes}, in some order")
        if axes == self.axes:
            return self
        old, new, squares = self.axes[-1], axes[-1], {}
        widths = {start + i: (start, w) for start, w in chunks(self.shape[-1]) for i in range(w)}

        def piece(place: Place, width: int) -> Any:
            start, held = widths.get(place[old], (0, 0))
            if old == new or not width or held != width:
                return self._piece(place, new, width)
            corner = {**place, old: start}
            if (key := tuple(corner.values())) not in squares:
                rows = [
                    self._piece({**corner, new: place[new] + i}, old, width) for i in range(width)
                ]
                squares[key] = _transposed(rows)
            return squares[key][place[old] - start]

        return tabulate({axis: self._sizes[axis] for axis in axes}, piece)

    def _reduce(self, axis: str, combine: Callable[[Any, Any], Any], method: str) -> Any:
        require_axes((axis,), self.axes, "the tile")
        rest = {name: size for name, size in self._sizes.items() if name != axis}

        def across(place: Place) -> Any:
            parts = [self._piece({**place, axis: at}, axis, w) for at, w in chunks(self.shape[-1])]
            groups = itertools.groupby(parts, key=lambda part: kind_of(part).width)
            totals = [reduce(combine, group) for _, group in groups]
            return reduce(
                combine, [getattr(t, method)() if kind_of(t).width else t for t in totals]
            )

        def piece(place: Place, width: int) -> Any:
            last = list(rest)[-1]
            if axis != self.axes[-1]:
                count = self._sizes[axis]
                return reduce(
                    combine, (self._piece({**place, axis: i}, last, width) for i in range(count))
                )
            totals = [across({**place, last: place[last] + i}) for i in range(width or 1)]
            return rt.vector(totals) if width else totals[0]

        return tabulate(rest, piece).astype(self.dtype) if rest else self.dtype(across({}))

    def sum(self, axis: str) -> Any:
        """Reduce one axis away. Narrow floats are summed in f32, and narrow ints in i32."""
        return self._widened()._reduce(axis, operator.add, "sum")

    def _widened(self) -> Tile:
        narrow = self.dtype.bits < 32
        return self.astype(rt.f32 if self.dtype.is_float else rt.i32) if narrow else self

    def max(self, axis: str) -> Any:
        return self._reduce(axis, rt.maximum, "max")

    def min(self, axis: str) -> Any:
        return self._reduce(axis, rt.minimum, "min")

    def __getitem__(self, index: Any) -> Any:
        """An element or a sub-tile, by compile-time ints and slices."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) > len(self.axes):
            raise CompileError(f"this tile has the axes {self.axes}, so fewer indices")
        chosen: dict[str, Any] = {axis: range(size) for axis, size in self._sizes.items()}
        for axis, item in zip(self.axes, items, strict=False):
            at = _static_index(item)
            if isinstance(at, int) and not -len(chosen[axis]) <= at < len(chosen[axis]):
                raise CompileError(f"{self} has no element {at} along {axis!r}")
            chosen[axis] = chosen[axis][at]
        kept = {axis: len(taken) for axis, taken in chosen.items() if isinstance(taken, range)}

        def piece(place: Place, width: int) -> Any:
            last = list(kept)[-1]
            source = chosen | {axis: chosen[axis][at] for axis, at in place.items()}
            if not width or chosen[last].step == 1:
                return self._piece(source, last, width)
            run = chosen[last][place[last] :][:width]
            return rt.vector([self._piece(source | {last: at}, last, 0) for at in run])

        return tabulate(kept, piece) if kept else self._piece(chosen, "", 0)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise CompileError("a tile has no single truth. Use rt.where, or .map with a function")

    def __repr__(self) -> str:
        return f"a tile of {self._sizes}"


def _static_index(item: Any) -> int | slice:
    if not isinstance(item, slice):
        return static_int(item, "a tile's index")
    bounds = item.start, item.stop, item.step
    return slice(*(None if n is None else static_int(n, "a tile's slice") for n in bounds))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors turned over, by swapping blocks of half the size, then a quarter..."""
    width = step = len(rows)
    while step := step // 2:
        low = [i if not i & step else width + i - step for i in range(width)]
        high = [i + step for i in low]
        rows = [
            permute(rows[i & ~step], rows[i | step], high if i & step else low)
            for i in range(width)
        ]
    return rows


def full(value: Any, dtype: Any, /, **sizes: int) -> Tile:
    """A tile of one value: `full(0, rt.f32, m=4, n=8)`."""
    if not sizes:
        raise CompileError("a tile has at least one axis, as in tile.full(0, rt.f32, m=4)")
    element = as_dtype(dtype)(value)
    return tabulate(
        {a: static_int(n, "a tile's size") for a, n in sizes.items()}, lambda *_: element
    )


def multiply_add(x: Any, y: Any, total: Any) -> Any:
    """`x * y + total`, which is rounded once if they are floats."""
    return rt.fma(x, y, total) if total.dtype.is_float else total + x * y


def dot(a: Tile, b: Tile, axis: str) -> Any:
    """The product of two tiles, summed over `axis`. Narrow types are widened, as by `Tile.sum`."""
    for side in (a, b):
        if not isinstance(side, Tile):
            raise CompileError(f"dot multiplies tiles, not {side!r}. For views, use an accumulator")
        require_axes((axis,), side.axes, "the tile")
    a, b = a._widened(), b._widened()
    if axis == b.axes[-1] == a.axes[-1]:
        sizes = {name: n for name, n in (a._sizes | b._sizes).items() if name != axis}
        frame = full(True, rt.bool_, **sizes, **{axis: a.shape[-1]})  # orders the product's axes
        return Tile._elementwise(lambda _, x, y: x * y, frame, a, b).sum(axis)

    def at(tile: Tile, i: int) -> Any:
        return tile[tuple(i if name == axis else slice(None) for name in tile.axes)]

    if a._sizes[axis] != b._sizes[axis]:
        raise CompileError(f"tiles of {a._sizes[axis]} and {b._sizes[axis]} along {axis!r} differ")
    total = at(a, 0) * at(b, 0)
    for i in range(1, a._sizes[axis]):
        total = multiply_add(at(a, i), at(b, i), total)
    return total


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(tile: Tile, *others: Any) -> Any:
        if not all(isinstance(other, Tile) or is_number(other) for other in others):
            return NotImplemented
        return Tile._elementwise(function, *((*others, tile) if reflected else (tile, *others)))

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(Tile, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Tile, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in "eq ne lt le gt ge neg abs invert".split():
    setattr(Tile, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
