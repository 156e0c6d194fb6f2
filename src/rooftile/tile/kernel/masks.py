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
    no,
    stood_in_for,
)
from rooftile.tile.partition.boxes import Bool

# What a walk gathers its steps with. A missing element leaves the other operand as it is.
IN_PLACE = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(operator.iand, operator.ior, operator.ixor),
)
_ADDING = (
    *IN_PLACE,
    operator.add,
    operator.or_,
    operator.xor,
    rt.maximum,
    rt.minimum,
    rt.fma,
    rt.where,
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


def meeting(function: Any, given: Sequence[Presence], sizes: Sizes) -> tuple[Presence, Prepare]:
    """The presence of an element-wise result, and what to do to its operands first."""
    if function not in _ADDING:
        return common(given, sizes), lambda values: values
    a, b = given[1:] if function is rt.where else [common(given[:-1], sizes), given[-1]]
    presence, apart = meet(a, b, sizes, adding=True)
    own = stood_in_for(a, b, apart, sizes), stood_in_for(b, a, apart, sizes)
    if function is rt.where:
        guarded = common([given[0], presence], sizes).over(sizes)
        presence = chosen(either(*apart.values()), presence.over(sizes), guarded)
        presence = _with_lone_starts(presence, a, b)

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
        return [or_else(mask, value, fill) for mask, value in zip(masks, values, strict=True)]

    return presence, prepare


def _with_lone_starts(chosen: Presence, a: Presence, b: Presence) -> Presence:
    """Where only a start is there to choose, it is chosen, whatever the condition's padding is."""
    edges, theirs = chosen.by_axis, b.by_axis
    for axis, x in a.by_axis.items():
        if (y := theirs.get(axis)) and either(x.kept, y.kept) is not False:
            lone = either(both(x.kept, y.placed, no(y.kept)), both(y.kept, x.placed, no(x.kept)))
            edge = edges[axis]
            kept, spoiled = either(edge.kept, lone), both(edge.spoiled, no(lone))
            edges[axis] = edge._replace(kept=kept, spoiled=spoiled)
    return chosen.with_edges(edges)
