"""Tiles: arrays with named axes, which the units of a region hold between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rooftile.errors import CompileError
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.tiles import Shape, Sizes, sizes_of, tile_type, without
from rooftile.ir.types import DType, Type
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import TooMuchMemory
from rooftile.language.core.trace import active, tracing
from rooftile.language.core.values import Value, as_dtype, is_number, kind_of, static_int, to_op
from rooftile.language.flow.merging import Carried
from rooftile.tile.kernel import folding
from rooftile.tile.kernel.functions import map_elements
from rooftile.tile.kernel.lowering import lanes, lower_at_the_end
from rooftile.tile.kernel.masks import IN_PLACE, common, counting, in_any, meeting, repeated
from rooftile.tile.kernel.partial_results import Audit
from rooftile.tile.kernel.presence import NUMBER, Edge, Presence, both, no, refuse_losses
from rooftile.tile.kernel.starts import after_a_pass, reached, to_compute
from rooftile.tile.partition.boxes import Int
from rooftile.tile.partition.space import require_axes

if TYPE_CHECKING:
    from rooftile.ir.passes.tiles.looping.storage import Registers

_MOST_ELEMENTS = 2**31 - 1
_MOST_PRINTED = 4096  # elements. Of a larger tile, only the ends of each axis are shown
_PRINTED_ENDS = 3


def require_shape(sizes: Sizes) -> None:
    if min(sizes.values()) < 1:
        raise CompileError(f"a tile has at least one element, but this one is {dict(sizes)}")
    if (count := int(Shape(sizes))) > _MOST_ELEMENTS:
        raise TooMuchMemory(
            f"a tile of {Shape(sizes)} does not fit: it has {count:,} elements, and the limit is "
            f"{_MOST_ELEMENTS:,}. Use a smaller region, or walk an axis"
        )


def tile_of(
    value: Any, sizes: Sizes, presence: Presence | None = None, made_from: Sequence[Tile] = ()
) -> Tile:
    """A number or a tile's value, repeated to these sizes, in their order.

    If the order of a tile that it is `made_from` is not known, nor is its own.
    """
    require_shape(sizes)
    lower_at_the_end()
    presence = Presence.whole(sizes) if presence is None else presence.over(sizes)
    unknown = [tile._order for tile in made_from if len(sizes) > 1 and not tile._is_ordered]
    order = 0
    for axis in reversed([*sizes]):
        order = order * len(sizes) + presence.axes.index(axis)
    return Tile(repeated(value, sizes), presence, unknown[0] if unknown else order)


def joint_sizes(tiles: Sequence[Tile]) -> dict[str, int]:
    """What they broadcast to, in the order of the one with most axes."""
    sizes: dict[str, int] = {}
    for tile in sorted(tiles, key=lambda tile: -len(tile.axes)):
        for axis, size in tile._sizes.items():
            if sizes.setdefault(axis, size) != size:
                raise CompileError(f"tiles of {sizes[axis]} and {size} along {axis!r} differ")
    require_shape(sizes)
    return sizes


Operator = Callable[..., "Tile"]


def _operator(function: Callable[..., Any], reflected: bool = False) -> Operator:
    def method(tile: Tile, *others: Any) -> Any:
        if not all(isinstance(other, Tile) or is_number(other) for other in others):
            return NotImplemented
        return Tile._elementwise(function, *((*others, tile) if reflected else (tile, *others)))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Operator, Operator]:
    return _operator(function), _operator(function, reflected=True)


@dataclass(frozen=True, eq=False, repr=False)
class Tile(Carried):
    """Element-wise math on tiles broadcasts by axis name."""

    _value: Value  # whose width is a Shape
    _presence: Presence
    # A digit for each axis: its place among the sorted ones. As a number, it lets tiles in
    # different orders meet where run-time paths do.
    _order: Int

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __invert__, __pos__ = _operator(operator.invert), _operator(operator.pos)
    # These differ from the plain ones where a step has padding.
    __iadd__, __isub__, __imul__, __itruediv__, __iand__, __ior__, __ixor__ = map(
        _operator, IN_PLACE
    )
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return _operator(operator.eq)(self, other)

    def __ne__(self, other: object) -> Any:
        return _operator(operator.ne)(self, other)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @cached_property
    def axes(self) -> tuple[str, ...]:
        names = self._presence.axes
        if not self._is_ordered:
            return names
        return tuple(
            [names[self._order // len(names) ** i % len(names)] for i in range(len(names))]
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple([sizes_of(self._value.op)[axis] for axis in self.axes])

    @property
    def _is_ordered(self) -> bool:
        return not isinstance(self._order, Value)

    @property
    def _sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape, strict=True))

    @cached_property
    def _registers(self) -> Registers | None:
        from rooftile.ir.passes.tiles.looping import storage

        op = self._value.op
        return storage.Registers.of(op, lanes()) if op.kind == "tile_pack" else None

    def _after_a_pass(self, entering: Any) -> Tile:
        walks = any(edge.walked is not False for edge in self._presence.edges)
        if not (walks and isinstance(entering, Tile) and entering._sizes == self._sizes):
            return self
        value, presence = after_a_pass(
            entering._value, entering._presence, self._value, self._presence
        )
        return self if presence is self._presence else Tile(value, presence, self._order)

    def _piece(self, place: Mapping[str, int], axis: str, width: int) -> Any:
        """`width` elements along `axis` from `place`, or one where the tile lacks that axis."""
        b, op, width = active().builder, to_op(self._value), width * (axis in self.axes)
        if self._registers:
            return Value(self._registers.read(b, place, axis, width), self._value.weak)
        at = tuple([(name, place[name]) for name in sizes_of(op)]), axis if width else self.axes[-1]
        return Value(b.pure("tile_piece", Type(op.dtype, width), op, attr=at), self._value.weak)

    @staticmethod
    def _elementwise(
        function: Callable[..., Any], *operands: Any, by_element: bool = False
    ) -> Tile:
        if any(isinstance(x, Value) and kind_of(x).width for x in operands):
            raise CompileError("a vector has no named axis, so it cannot meet a tile")
        tiles = [x for x in operands if isinstance(x, Tile)]
        tiles = about_to_meet(tiles, function in IN_PLACE)
        sizes, ready = joint_sizes(tiles), iter(tiles)
        operands = tuple([next(ready) if isinstance(x, Tile) else x for x in operands])
        values = [repeated(x._value, sizes) if isinstance(x, Tile) else x for x in operands]
        given = [x._presence if isinstance(x, Tile) else NUMBER for x in operands]
        if by_element or _loops(function, values):
            wanted, left = zip(*(to_compute(tile._presence, sizes) for tile in tiles), strict=True)
            result = map_elements(function, values, lambda: in_any(wanted, sizes))
            skips = result.op.kind == "tile_apply"
            return tile_of(result, sizes, common(left if skips else given, sizes), tiles)
        presence, prepare = meeting(function, given, sizes)
        return tile_of(function(*prepare(values)), sizes, presence, tiles)

    def map(self, function: Callable[..., Any], *others: Any) -> Tile:
        """Apply a function of single elements. It may branch, and stays vectorised if it can."""
        return Tile._elementwise(function, self, *others, by_element=True)

    def astype(self, dtype: Any) -> Tile:
        return Tile._elementwise(as_dtype(dtype), self)

    def transpose(self, *axes: str) -> Tile:
        """The same elements, with the axes in this order for indexing and printing."""
        if sorted(axes) != sorted(self.axes):
            raise CompileError(f"transpose needs the tile's axes, {self.axes}, in some order")
        return tile_of(self._value, {axis: self._sizes[axis] for axis in axes}, self._presence)

    def _edge(self, axis: str) -> Edge:
        """Along an axis that is about to be reduced."""
        if not isinstance(axis, str):
            raise CompileError(f"a tile's axis goes by its name, one of {self.axes}, not {axis!r}")
        require_axes((axis,), self.axes, "the tile")
        self._presence.require_intact()
        return self._presence.by_axis[axis]

    def _fold(self, axis: str, kind: str, partial: bool) -> Any:
        result = folding.fold(self._value, axis, self._edge(axis), kind)
        return _reduced([result], axis, [self], self._presence, partial)[0]

    def sum(self, axis: str, *, partial: bool = False) -> Any:
        """Reduce one axis away. Narrow floats are summed in f32, and narrow ints in i32.

        `partial` allows it where other units, planes or cubes hold the rest of the axis.
        """
        return self._fold(axis, "add", partial)

    def max(self, axis: str, *, partial: bool = False) -> Any:
        return self._fold(axis, "max", partial)

    def min(self, axis: str, *, partial: bool = False) -> Any:
        return self._fold(axis, "min", partial)

    def argmax(self, axis: str, *, partial: bool = False) -> Any:
        """Where in the tile the first greatest element is, or the first NaN, as an i32."""
        return self._place_of(rt.maximum, axis, partial)

    def argmin(self, axis: str, *, partial: bool = False) -> Any:
        """Where in the tile the first least element is, or the first NaN, as an i32."""
        return self._place_of(rt.minimum, axis, partial)

    def _place_of(self, choice: Callable[..., Any], axis: str, partial: bool) -> Any:
        place = folding.place_of(self._value, axis, self._edge(axis), choice)
        return _reduced([place], axis, [self], self._presence, partial)[0]

    def cumsum(self, axis: str, *, partial: bool = False) -> Tile:
        """The running sums along an axis, in the type that `sum` gives."""
        edge = self._edge(axis)
        sums = folding.running_sum(self._value, axis, edge)
        [sums] = Audit.current().reduced(axis, edge.split, [sums], partial)
        return replace(self, _value=sums)

    def reduce(
        self,
        function: Callable[..., Any],
        axis: str,
        identity: Any = None,
        *,
        partial: bool = False,
    ) -> Any:
        """Combine the elements along an axis, two at a time and in any order."""
        identities = None if identity is None else [identity]
        return reduce(
            lambda a, b: [function(a[0], b[0])], [self], axis, identities, partial=partial
        )[0]

    def __getitem__(self, index: Any) -> Any:
        """An element or a sub-tile, by compile-time ints and slices."""
        items = index if isinstance(index, tuple) else (index,)
        if not self._is_ordered:
            raise CompileError(
                f"this tile's axes, {self.axes}, are in different orders on different run-time "
                "paths. To index it, first say which you mean with .transpose(...)"
            )
        if len(items) > len(self.axes):
            raise CompileError(f"this tile has the axes {self.axes}, so fewer indices")
        chosen: dict[str, Any] = {axis: range(size) for axis, size in self._sizes.items()}
        for axis, item in zip(self.axes, items, strict=False):
            at = _static_index(item)
            if isinstance(at, int) and not -len(chosen[axis]) <= at < len(chosen[axis]):
                raise CompileError(f"{self!r} has no element {at} along {axis!r}")
            chosen[axis] = chosen[axis][at]
        kept = {axis: len(taken) for axis, taken in chosen.items() if isinstance(taken, range)}
        if not kept:
            losses = self._presence.losses()
            has = [edge.has(chosen[a], self._sizes[a]) for a, edge in losses.by_axis.items()]
            refuse_losses(both(losses.stale, no(both(*has))))
            return self._piece(chosen, "", 0)
        require_shape(kept)
        op = to_op(self._value)
        if chosen != {axis: range(size) for axis, size in self._sizes.items()}:
            taken = tuple([(axis, chosen[axis]) for axis in sizes_of(op)])
            op = active().builder.pure("tile_slice", tile_type(op.dtype, kept), op, attr=taken)
        return tile_of(Value(op, self._value.weak), kept, self._presence.part(chosen, self._sizes))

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
        shortened = Shape(self._sizes) > _MOST_PRINTED

        def text(place: dict[str, int], depth: int) -> str:
            if depth == len(self.axes):
                return format(self._piece(place, "", 0), spec)
            axis, size, indent = self.axes[depth], self.shape[depth], "\n" + " " * (depth + 1)
            shown: list[int | None] = list(range(min(size, _MOST_PRINTED)))
            if shortened and size > 2 * _PRINTED_ENDS:
                shown[_PRINTED_ENDS:] = None, *range(size - _PRINTED_ENDS, size)
            parts = ["..." if i is None else text(place | {axis: i}, depth + 1) for i in shown]
            most = MAX_FIELDS if axis == self.axes[-1] else 1
            lines = (" ".join(parts[i : i + most]) for i in range(0, len(parts), most))
            return f"[{indent.join(lines)}]"

        return text({}, 0) if tracing.trace else repr(self)


def about_to_meet(tiles: Sequence[Tile], in_place: bool = False) -> list[Tile]:
    """The same, where one that gathers the steps of a walk goes on from its start."""
    if all(edge.walked is False for tile in tiles for edge in tile._presence.edges):
        return list(tiles)
    presences = reached([tile._presence for tile in tiles], in_place)
    return [Tile(x._value, own, x._order) for x, own in zip(tiles, presences, strict=True)]


def _loops(function: Callable[..., Any], operands: Sequence[Any]) -> bool:
    """Whether it is an int to a run-time power."""
    ints = function is operator.pow and not any(kind_of(x).dtype.is_float for x in operands)
    return ints and isinstance(operands[1], Value)


def _reduced(
    values: Sequence[Any], axis: str, tiles: Sequence[Tile], presence: Presence, partial: bool
) -> list[Any]:
    """The tiles or the numbers that reducing an axis has left."""
    values = Audit.current().reduced(axis, presence.by_axis[axis].split, values, partial)
    rest, presence = without(joint_sizes(tiles), axis), presence.aged()._replace(stale=False)
    return [tile_of(value, rest, presence, tiles) if rest else value for value in values]


def _static_index(item: Any) -> int | slice:
    if not isinstance(item, slice):
        return static_int(item, "a tile's index")
    bounds = item.start, item.stop, item.step
    return slice(*(None if n is None else static_int(n, "a tile's slice") for n in bounds))


def full(value: Any, dtype: Any, /, **sizes: int) -> Tile:
    """A tile of one value: `full(0, rt.f32, m=4, n=8)`."""
    if not sizes:
        raise CompileError("a tile has at least one axis, as in tile.full(0, rt.f32, m=4)")
    if isinstance(value, Tile) or kind_of(value).width:
        raise CompileError("tile.full takes one number. To repeat a tile, add it to one of zeros")
    known = {axis: static_int(size, "a tile's size") for axis, size in sizes.items()}
    return tile_of(as_dtype(dtype)(value), known)


def arange(**size: int) -> Tile:
    """The i32s from 0 up, along one axis and with no padding: `arange(n=8)`."""
    if len(size) != 1:
        raise CompileError("tile.arange takes one axis and its size, as in tile.arange(n=8)")
    [(axis, count)] = full(0, rt.i32, **size)._sizes.items()
    return tile_of(counting(axis, count), {axis: count})


def _along(axis: str, tiles: Sequence[Tile]) -> tuple[dict[str, int], Presence]:
    """The sizes and the presence of tiles that are reduced together."""
    sizes = joint_sizes(tiles)
    edges = [NUMBER.with_edges({axis: tile._edge(axis)}) for tile in tiles]
    others = common([tile._presence.over(without(tile._sizes, axis)) for tile in tiles], sizes)
    return sizes, others.with_edges(others.by_axis | common(edges, sizes).by_axis)


def reduce(
    function: Callable[..., Sequence[Any]],
    tiles: Sequence[Tile],
    axis: str,
    identity: Sequence[Any] | None = None,
    *,
    partial: bool = False,
) -> tuple[Any, ...]:
    """Reduce several tiles together. `function(a, b)` takes and gives a number for each."""
    several = isinstance(tiles, tuple | list) and all(isinstance(x, Tile) for x in tiles)
    if not (several and tiles and callable(function)):
        raise CompileError(
            "tile.reduce takes a function and a tuple of tiles. For one, use t.reduce"
        )

    def one_for_each(given: Any, what: str) -> Sequence[Any]:
        if not isinstance(given, tuple | list) or len(given) != len(tiles):
            raise CompileError(f"{what} must be a tuple of {len(tiles)} numbers, one for each tile")
        return given

    tiles = about_to_meet(tiles)
    sizes, presence = _along(axis, tiles)
    results = folding.fold_by(
        lambda a, b: one_for_each(function(a, b), "what the function gives"),
        [tile.dtype(repeated(tile._value, sizes)) for tile in tiles],
        axis,
        presence.by_axis[axis],
        None if identity is None else one_for_each(identity, "the identity"),
    )
    return tuple(_reduced(results, axis, tiles, presence, partial))


def dot(a: Tile, b: Tile, axis: str, *, partial: bool = False, tf32: bool = False) -> Any:
    """The product of two tiles, summed over `axis`. Narrow types are widened, as by `Tile.sum`.

    `tf32` lets matrix instructions multiply f32s, of whose fractions they keep 10 bits.
    """
    for side in (a, b):
        if not isinstance(side, Tile):
            raise CompileError(f"dot multiplies tiles, not {side!r}. For views, use an accumulator")
    a, b = about_to_meet([a, b])
    sizes, met = _along(axis, [a, b])
    wanted, presence = to_compute(met, sizes)
    edges = wanted.by_axis | {axis: met.by_axis[axis]}
    result = folding.product(a._value, b._value, axis, edges, bool(tf32))
    return _reduced([result], axis, [a, b], presence, partial)[0]
