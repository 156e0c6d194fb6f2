"""Reductions and running sums along an axis that several units share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.spreading.exchange import Posting, SharedExchange, SpreadTile
from rooftile.ir.passes.tiles.spreading.layouts import (
    AxisLayout,
    Digit,
    Layout,
    own_sizes,
    restricted,
)
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import (
    Body,
    Fold,
    Sizes,
    below,
    broadcast,
    iota,
    real_limits,
    sizes_of,
    tile_type,
    without,
)
from rooftile.ir.types import i32

_PEERS = "peers."  # the axis of the units whose partial results are gathered. No view has its name


def _fold_own(
    w: TileWriter, fold: Fold, axis: str, identities: Sequence[Op], rest: Sequence[Op]
) -> list[Op]:
    """`rest` has the tiles, and then what the fold's body uses."""
    whole = w.const(sizes_of(rest[0])[axis], i32)
    return replace(fold, axis=axis).emit(w, whole, *identities, *rest)


def _gathered(
    exchange: SharedExchange, part: Op, layout: Layout, sizes: Sizes, digits: Sequence[Digit]
) -> Op:
    """The parts of all the units that differ by these digits, along one more axis."""
    peers = AxisLayout.stacked(1, 1, digits)
    posted_as = {**layout, _PEERS: peers}
    own = broadcast(exchange.w, part, own_sizes(posted_as))
    tile = SpreadTile(own, posted_as, {**sizes, _PEERS: peers.ways})
    [posted] = exchange.post([Posting(tile, _PEERS)])
    return exchange.read(posted, {**layout, _PEERS: AxisLayout(1, peers.ways, 1)})


def reduce(exchange: SharedExchange, op: Op, tiles: Sequence[Op], layout: Layout) -> list[Op]:
    """This unit's part of each result, in what is left of the layout."""
    w, unit, fold = exchange.w, exchange.unit, op.attr
    limit, identities, given, captured = fold.operands(op)
    axis, sizes = fold.axis, sizes_of(given[0])
    mask = unit.within(layout, {axis: sizes[axis]} | real_limits({axis: limit}, sizes))
    if mask.constant is not True:
        pairs = zip(tiles, [*identities] * (1 + fold.products), strict=True)
        tiles = [w.select(mask, tile, broadcast(w, x, sizes_of(tile))) for tile, x in pairs]
    for name in layout[axis].parts(axis):
        tiles = _fold_own(w, fold, name, identities, [*tiles, *captured])
        fold = replace(fold, products=False)

    shuffles = w.target.plane_ops and not w.target.serial
    digits = layout[axis].digits
    by_lane = [digit for digit in digits if shuffles and digit.divisor < unit.plane_dim]
    for digit in by_lane:
        for bit in range(digit.radix.bit_length() - 1):
            others = [unit.shuffled(tile, digit.divisor << bit) for tile in tiles]
            tiles = fold.body.call(w, [*tiles, *others, *captured], tiles[0].type.width)
    rest, digits = without(sizes, axis), tuple([x for x in digits if x not in by_lane])
    # A number is read from one place, so that all its holders are seen to agree on it.
    if not rest and shuffles and unit.team.planes == 1:
        return [w.effect("plane_shuffle", x, w.index(0), type=x.type) for x in tiles]
    if digits or not rest:
        tiles = [_gathered(exchange, x, restricted(layout, rest), rest, digits) for x in tiles]
        tiles = _fold_own(w, fold, _PEERS, identities, [*tiles, *captured])
    return list(tiles)


def scan(exchange: SharedExchange, tile: SpreadTile, axis: str) -> Op:
    """Each unit holds one run along the axis."""
    w, split, own = exchange.w, tile.layout[axis], sizes_of(tile.own)
    [name] = split.parts(axis)
    sums = w.pure("tile_scan", tile.own.type, tile.own, attr=name)
    if not split.digits:
        return sums
    rest, zero = without(tile.sizes, axis), w.const(0, sums.dtype)
    add = Fold(name, Body.of("add", sums.dtype))
    [total] = _fold_own(w, add, name, [zero], [tile.own])
    totals = _gathered(exchange, total, restricted(tile.layout, rest), rest, split.digits)
    place = exchange.unit.offset(AxisLayout.stacked(1, 1, split.digits).digits)
    earlier = below(w, iota(w, _PEERS, split.ways), w.narrow(place), sizes_of(totals))
    totals = w.select(earlier, totals, w.const(0, tile_type(sums.dtype, sizes_of(totals))))
    [before] = _fold_own(w, add, _PEERS, [zero], [totals])
    return w.apply("add", broadcast(w, before, own), sums)
