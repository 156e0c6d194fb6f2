"""A tile's presence as masks, and how the operands of an element-wise op stand in for padding."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from rooftile.ir.tiles import Sizes, broadcast, iota
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.core.arithmetic import common_kind
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, kind_of, known, to_op
from rooftile.tile.kernel.presence import (
    Edge,
    Presence,
    both,
    chosen,
    either,
    meet,
    where_apart,
)
from rooftile.tile.kernel.starts import lacks_its_start, on_entry
from rooftile.tile.partition.boxes import Bool

# What a walk gathers its steps with. A missing element leaves the other operand as it is.
_ADDING = (
    *(operator.add, rt.maximum, rt.minimum, operator.or_, operator.xor, rt.fma, rt.where),
    *(operator.isub, operator.imul, operator.itruediv, operator.iand),
)

Prepare = Callable[[list[Any]], list[Any]]


def repeated(x: Any, sizes: Sizes) -> Any:
    """A number, or a tile's value, along all of these axes."""
    return Value(broadcast(active().builder, to_op(x), sizes), kind_of(x).weak)


def counting(axis: str, size: int) -> Any:
    return Value(iota(active().builder, axis, size))


def edge_mask(edge: Edge, axis: str, sizes: Sizes) -> Bool:
    """Of the elements that an edge has. True: all of them."""
    above, below = known(edge.low) == 0, known(edge.high) == sizes[axis]
    if above and below:
        return True
    places = counting(axis, sizes[axis])
    return repeated(both(above or places >= edge.low, below or places < edge.high), sizes)


def mask_of(edges: Mapping[str, Edge], sizes: Sizes) -> Bool:
    return both(*(edge_mask(edge, axis, sizes) for axis, edge in edges.items()))


def in_any(presences: Sequence[Presence], sizes: Sizes) -> Bool:
    """The mask of the elements that, along each axis, some tile has."""
    edges = [presence.by_axis for presence in presences]
    return both(
        *(either(*[edge_mask(x[axis], axis, sizes) for x in edges if axis in x]) for axis in sizes)
    )


def or_else(mask: Bool, value: Any, fill: Any) -> Any:
    return value if mask is True else rt.where(mask, value, fill)


def neutral(function: Callable[..., Any], dtype: DType) -> Any:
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


def common(presences: Sequence[Presence], sizes: Sizes) -> Presence:
    """Of what is present only where all of these are."""
    return reduce(lambda a, b: meet(a, b, sizes)[0], presences)


def meeting(
    function: Any, operands: Sequence[Any], given: Sequence[Presence], sizes: Sizes
) -> tuple[Presence, Prepare]:
    """The presence of an element-wise result, and what to do to its operands first."""
    if function not in _ADDING:
        return common(given, sizes), lambda values: values
    sides = given[1:] if function is rt.where else [common(given[:-1], sizes), given[-1]]
    presence, apart = meet(sides[0], sides[1], sizes, adding=True)
    own = [where_apart(side, apart, sizes) for side in sides]
    if function is rt.where:
        guarded = common([given[0], presence], sizes).over(sizes)
        presence = chosen(either(*apart.values()), presence.over(sizes), guarded)

    def prepare(values: list[Any]) -> list[Any]:
        left, right = (mask_of(side.by_axis, sizes) for side in own)
        if left is True and right is True:
            return values
        if function is rt.where:
            return [rt.where(left ^ right, left, values[0] != 0), *values[1:]]
        kind = common_kind(*values)
        fill = neutral(function, kind.dtype)
        fill = fill if kind.weak else kind.dtype(fill)
        masks = [left] * (len(values) - 1) + [right]
        fills = [stand_in(x, its, fill) for x, its in zip(operands, given, strict=True)]
        if function is rt.fma:  # only its last operand gathers
            fills[:2] = fill, fill
        return [or_else(*each) for each in zip(masks, values, fills, strict=True)]

    def stand_in(operand: Any, its: Presence, fill: Any) -> Any:
        if (start := on_entry(operand)) is None:
            return fill
        if start.constant == known(fill) or (lacks := lacks_its_start(its, apart)) is False:
            return fill
        return rt.where(lacks, repeated(Value(start, operand.weak), sizes), fill)

    return presence, prepare
