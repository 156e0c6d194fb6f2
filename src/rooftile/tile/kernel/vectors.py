"""A small tile as one unit's vectors, along its last axis. Accumulators and stages use those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.tiles import Shape, Sizes, tile_type
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, kind_of
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.tiles import Tile, require_shape, tile_of

_MOST_UNROLLED = 4096  # elements

Place = dict[str, int]


def pieces(shape: Sizes) -> Iterator[tuple[Place, int]]:
    """The place of the first element, and the width, of each vector. Width 0 is a scalar."""
    from rooftile.ir.passes.tiles.looping import storage

    return storage.pieces(shape, list(shape)[-1], lanes())


def tabulate(shape: Sizes, piece: Callable[[Place, int], Any]) -> Tile:
    """The tile whose vector of this width at this place is `piece(place, width)`."""
    require_shape(shape)
    if Shape(shape) > _MOST_UNROLLED:
        raise CompileError(
            f"a unit holds up to {_MOST_UNROLLED} elements of an accumulator as one tile, not "
            f"{dict(shape)}. Go down to a smaller region"
        )
    return of_vectors(shape, [piece(place, width) for place, width in pieces(shape)])


def of_vectors(shape: Sizes, vectors: Iterable[Any]) -> Tile:
    """The tile of these vectors, in the order of `pieces`. A number fills its vector."""
    given = list(vectors)
    dtype, weak, _ = kind_of(given[0])
    ops = [convert(x, dtype, width) for x, (_, width) in zip(given, pieces(shape), strict=True)]
    packed = active().builder.pure("tile_pack", tile_type(dtype, shape), *ops, attr=tuple(shape))
    return tile_of(Value(packed, weak), shape)


def vectors_of(tile: Tile) -> list[Any]:
    return [tile._piece(place, tile.axes[-1], width) for place, width in pieces(tile._sizes)]


def load_flat(row: Tensor, shape: Sizes, at: Any = 0) -> Tile:
    vectors = []
    for _, width in pieces(shape):
        vectors.append(row.load(at, width) if width else row[at])
        at = at + (width or 1)
    return of_vectors(shape, vectors)


def store_flat(row: Tensor, tile: Tile) -> None:
    at = 0
    for (_, width), vector in zip(pieces(tile._sizes), vectors_of(tile), strict=True):
        if width:
            row.store(at, vector)
        else:
            row[at] = vector
        at += width or 1


def multiply_add(x: Any, y: Any, total: Any) -> Any:
    """`x * y + total`, which is rounded once if they are floats and the device can."""
    fused = total.dtype.is_float and active().properties.fma
    return rt.fma(x, y, total) if fused else total + x * y
