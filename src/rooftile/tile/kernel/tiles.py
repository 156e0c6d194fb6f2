"""Tiles: small arrays with named axes, which one unit holds in registers."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar

from rooftile.errors import CompileError
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.vectors import permute
from rooftile.language.core.arithmetic import common_kind
from rooftile.language.core.trace import active, tracing
from rooftile.language.core.values import Value, as_dtype, is_number, kind_of, static_int
from rooftile.tile.kernel.partial_results import Audit
from rooftile.tile.kernel.presence import (
    NUMBER,
    Edge,
    Presence,
    both,
    chosen,
    either,
    meet,
    where_apart,
)
from rooftile.tile.kernel.widening import map_elements
from rooftile.tile.partition.space import require_axes

MAX_ELEMENTS = 4096

Place = dict[str, int]

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": operator.add,
    "max": rt.maximum,
    "min": rt.minimum,
}
# What a walk gathers its steps with. A missing element leaves the other operand as it is.
_ADDING = (
    *(*_REDUCTIONS.values(), operator.or_, operator.xor, rt.fma, rt.where),
    *(operator.isub, operator.imul, operator.itruediv, operator.iand),
)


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
    return of_vectors(shape, [_spread(piece(place, n), n) for place, n in pieces(shape)])


def of_vectors(shape: Mapping[str, int], vectors: Iterable[Any]) -> Tile:
    """The tile of these vectors, in the order of `pieces`."""
    return Tile(tuple(shape), tuple(shape.values()), tuple(vectors), Presence.whole(shape))


def _spread(x: Any, width: int) -> Any:
    return rt.vector(x, width) if width and not kind_of(x).width else x


@dataclass(frozen=True, eq=False, repr=False)
class Tile:
    """Element-wise math on tiles broadcasts by axis name."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    _vectors: tuple[Any, ...]  # along the last axis, in the order of `pieces`
    _presence: Presence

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
    def _elementwise(function: Callable[..., Any] | _Mapping, *operands: Any) -> Tile:
        tiles = sorted((x for x in operands if isinstance(x, Tile)), key=lambda t: -len(t.axes))
        if any(isinstance(x, Value) and kind_of(x).width for x in operands):
            raise CompileError("a vector has no named axis, so it cannot meet a tile")
        sizes: dict[str, int] = {}
        for axis, size in (pair for tile in tiles for pair in tile._sizes.items()):
            if sizes.setdefault(axis, size) != size:
                raise CompileError(f"tiles of {sizes[axis]} and {size} along {axis!r} differ")
        last, (presence, prepare) = list(sizes)[-1], _meeting(function, operands, sizes)

        def piece(place: Place, width: int) -> Any:
            given = [x._piece(place, last, width) if isinstance(x, Tile) else x for x in operands]
            if isinstance(function, _Mapping):
                real = partial(_in_any, tiles, sizes, place, width)
                return map_elements(function.function, given, real)
            return function(*prepare(given, place, width))

        return replace(tabulate(sizes, piece), _presence=presence.over(sizes))

    def map(self, function: Callable[..., Any], *others: Any) -> Tile:
        """Apply a function of single elements. It may branch, and stays vectorised if it can."""
        return Tile._elementwise(_Mapping(function), self, *others)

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

        sizes = {axis: self._sizes[axis] for axis in axes}
        return replace(tabulate(sizes, piece), _presence=self._presence.over(sizes))

    def _filled(self, axis: str, edge: Edge, fill: Any) -> Tile:
        """With `fill` for the elements that this edge leaves out, which are then present."""
        sizes, only = self._sizes, NUMBER.with_edges({axis: edge})
        vectors = [
            _or_else(_mask(only, sizes, place, width), vector, fill)
            for (place, width), vector in zip(pieces(sizes), self._vectors, strict=True)
        ]
        self._presence.require_intact()
        others = self._presence.by_axis | {axis: Edge(0, sizes[axis])}
        presence = self._presence.with_edges(others)._replace(stale=False)
        return replace(self, _vectors=tuple(vectors), _presence=presence)

    def _reduce(self, axis: str, method: str, partial: bool) -> Any:
        require_axes((axis,), self.axes, "the tile")
        edge, combine = self._presence.by_axis[axis], _REDUCTIONS[method]
        filled = self._filled(axis, edge, _neutral(combine, self.dtype))
        return _audited(filled._fold(axis, combine, method), axis, edge, partial)

    def _fold(self, axis: str, combine: Callable[[Any, Any], Any], method: str) -> Any:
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

        if not rest:
            return self.dtype(across({}))
        folded = tabulate(rest, piece).astype(self.dtype)
        return replace(folded, _presence=self._presence.over(rest))

    def sum(self, axis: str, *, partial: bool = False) -> Any:
        """Reduce one axis away. Narrow floats are summed in f32, and narrow ints in i32.

        `partial` allows it where other units, planes or cubes hold the rest of the axis.
        """
        return self._widened()._reduce(axis, "sum", partial)

    def _widened(self) -> Tile:
        narrow = self.dtype.bits < 32
        return self.astype(rt.f32 if self.dtype.is_float else rt.i32) if narrow else self

    def max(self, axis: str, *, partial: bool = False) -> Any:
        return self._reduce(axis, "max", partial)

    def min(self, axis: str, *, partial: bool = False) -> Any:
        return self._reduce(axis, "min", partial)

    def __getitem__(self, index: Any) -> Any:
        """An element or a sub-tile, by compile-time ints and slices."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) > len(self.axes):
            raise CompileError(f"this tile has the axes {self.axes}, so fewer indices")
        chosen: dict[str, Any] = {axis: range(size) for axis, size in self._sizes.items()}
        for axis, item in zip(self.axes, items, strict=False):
            at = _static_index(item)
            if isinstance(at, int) and not -len(chosen[axis]) <= at < len(chosen[axis]):
                raise CompileError(f"{self!r} has no element {at} along {axis!r}")
            chosen[axis] = chosen[axis][at]
        kept = {axis: len(taken) for axis, taken in chosen.items() if isinstance(taken, range)}

        def piece(place: Place, width: int) -> Any:
            last = list(kept)[-1]
            source = chosen | {axis: chosen[axis][at] for axis, at in place.items()}
            if not width or chosen[last].step == 1:
                return self._piece(source, last, width)
            run = chosen[last][place[last] :][:width]
            return rt.vector([self._piece(source | {last: at}, last, 0) for at in run])

        if not kept:
            return self._piece(chosen, "", 0)
        return replace(tabulate(kept, piece), _presence=self._presence.part(chosen, self._sizes))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise CompileError("a tile has no single truth. Use rt.where, or .map with a function")

    def __repr__(self) -> str:
        return f"a tile of {self._sizes}"

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """The elements in brackets, a row to a line, as NumPy shows them."""

        def text(place: Place, depth: int) -> str:
            axis, indent = self.axes[depth], "\n" + " " * (depth + 1)
            places = [place | {axis: i} for i in range(self.shape[depth])]
            if axis != self.axes[-1]:
                return f"[{indent.join([text(inner, depth + 1) for inner in places])}]"
            fields = [format(self._piece(inner, "", 0), spec) for inner in places]
            lines = [fields[i : i + MAX_FIELDS] for i in range(0, len(fields), MAX_FIELDS)]
            return f"[{indent.join(map(' '.join, lines))}]"

        return text({}, 0) if tracing.trace else repr(self)


def _mask(presence: Presence, sizes: Mapping[str, int], place: Place, width: int) -> Any:
    last = list(sizes)[-1]
    return both(
        *(
            edge.has(place[axis], width if axis == last else 0, sizes[axis])
            for axis, edge in presence.by_axis.items()
        )
    )


@dataclass(frozen=True, eq=False)
class _Mapping:
    function: Callable[..., Any]


def _in_any(tiles: Sequence[Tile], sizes: Mapping[str, int], place: Place, width: int) -> Any:
    """The mask of the elements that, along each axis, some tile has."""
    masks, last = [], list(sizes)[-1]
    for axis, size in sizes.items():
        edges = (tile._presence.by_axis[axis] for tile in tiles if axis in tile.axes)
        masks.append(either(*[e.has(place[axis], width * (axis == last), size) for e in edges]))
    return both(*masks)


def _or_else(mask: Any, value: Any, fill: Any) -> Any:
    return value if mask is True else rt.where(mask, value, fill)


def _neutral(function: Callable[..., Any], dtype: DType) -> Any:
    """The operand that leaves the other as it is."""
    if function in (rt.maximum, rt.minimum):
        bounds = (
            (-math.inf, math.inf) if dtype.is_float else dtype.bounds if dtype.is_int else (0, 1)
        )
        number = bounds[function is rt.minimum]
    elif function is operator.iand:
        number = -1 if dtype.kind == "i" else dtype.bounds[1] if dtype.is_int else 1
    else:
        number = int(function in (operator.imul, operator.itruediv))
    return bool(number) if dtype is rt.bool_ else number


Prepare = Callable[[list[Any], Place, int], list[Any]]


def _meeting(
    function: Any, operands: tuple[Any, ...], sizes: Mapping[str, int]
) -> tuple[Presence, Prepare]:
    """The presence of an element-wise result, and what to do to its operands' vectors first."""
    given = [x._presence if isinstance(x, Tile) else NUMBER for x in operands]

    def common(presences: list[Presence]) -> Presence:
        return reduce(lambda a, b: meet(a, b, sizes)[0], presences)

    if function not in _ADDING:
        return common(given), lambda vectors, *_: vectors
    sides = given[1:] if function is rt.where else [common(given[:-1]), given[-1]]
    presence, apart = meet(sides[0], sides[1], sizes, adding=True)
    own = [where_apart(side, apart, sizes) for side in sides]
    if function is rt.where:
        guarded = common([given[0], presence]).over(sizes)
        presence = chosen(either(*apart.values()), presence.over(sizes), guarded)

    def prepare(vectors: list[Any], place: Place, width: int) -> list[Any]:
        left, right = (_mask(side, sizes, place, width) for side in own)
        if left is True and right is True:
            return vectors
        if function is rt.where:
            return [rt.where(left ^ right, left, vectors[0] != 0), *vectors[1:]]
        kind = common_kind(*vectors)
        neutral = _neutral(function, kind.dtype)
        fill = neutral if kind.weak else kind.dtype(neutral)
        masks = [left] * (len(vectors) - 1) + [right]
        return [_or_else(mask, x, fill) for mask, x in zip(masks, vectors, strict=True)]

    return presence, prepare


def _audited(result: Any, axis: str, edge: Edge, partial: bool) -> Any:
    """The result of reducing along an edge."""
    vectors = result._vectors if isinstance(result, Tile) else [result]
    noted = Audit.current().reduced(axis, edge.split, vectors, partial)
    return replace(result, _vectors=tuple(noted)) if isinstance(result, Tile) else noted[0]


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
    """`x * y + total`, which is rounded once if they are floats and the device can."""
    fused = total.dtype.is_float and active().properties.fma
    return rt.fma(x, y, total) if fused else total + x * y


def dot(a: Tile, b: Tile, axis: str, *, partial: bool = False) -> Any:
    """The product of two tiles, summed over `axis`. Narrow types are widened, as by `Tile.sum`."""
    for side in (a, b):
        if not isinstance(side, Tile):
            raise CompileError(f"dot multiplies tiles, not {side!r}. For views, use an accumulator")
        require_axes((axis,), side.axes, "the tile")
    if a._sizes[axis] != b._sizes[axis]:
        raise CompileError(f"tiles of {a._sizes[axis]} and {b._sizes[axis]} along {axis!r} differ")
    edge = meet(a._presence, b._presence, a._sizes)[0].by_axis[axis]
    a, b = (side._widened()._filled(axis, edge, 0) for side in (a, b))
    return _audited(_sum_of_products(a, b, axis), axis, edge, partial)


def _sum_of_products(a: Tile, b: Tile, axis: str) -> Any:
    size = a._sizes[axis]

    def total(indices: Sequence[int | slice], start: Callable[[Any, Any], Any]) -> Any:
        first, *rest = (
            [
                side[tuple(i if name == axis else slice(None) for name in side.axes)]
                for side in (a, b)
            ]
            for i in indices
        )
        return reduce(
            lambda so_far, pair: multiply_add(pair[0], pair[1], so_far), rest, start(*first)
        )

    if not axis == b.axes[-1] == a.axes[-1]:
        return total(range(size), operator.mul)

    def framed(x: Tile, y: Tile) -> Tile:
        sizes = {name: n for name, n in (x._sizes | y._sizes).items() if name != axis}
        frame = full(True, rt.bool_, **sizes, **{axis: x.shape[-1]})  # orders the product's axes
        return Tile._elementwise(lambda _, u, v: u * v, frame, x, y)

    whole = size - size % lanes()
    runs = [slice(at, at + lanes()) for at in range(0, whole, lanes())]
    groups = filter(None, [runs, [slice(whole, size)] * (whole < size)])
    parts = [total(group, framed)._fold(axis, operator.add, "sum") for group in groups]
    return reduce(operator.add, parts)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(tile: Tile, *others: Any) -> Any:
        if not all(isinstance(other, Tile) or is_number(other) for other in others):
            return NotImplemented
        return Tile._elementwise(function, *((*others, tile) if reflected else (tile, *others)))

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(Tile, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Tile, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in "eq ne lt le gt ge neg abs invert isub imul itruediv iand".split():
    setattr(Tile, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
