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
from rooftile.ir.passes.tiles.spreading.units import element_of, elements_of, tile_of
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import (
    Body,
    Fold,
    Sizes,
    broadcast,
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


def _combined(w: TileWriter, body: Body, tiles: Sequence[Op], captured: Sequence[Op]) -> list[Op]:
    if body.only_computes:
        return body.call(w, [*tiles, *captured], tiles[0].type.width)
    places = zip(*(elements_of(w, tile) for tile in tiles), strict=True)
    each = [body.call(w, [*elements, *captured]) for elements in places]
    return [tile_of(w, sizes_of(tiles[0]), column) for column in zip(*each, strict=True)]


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
        fold = replace(fold, products=False, in_order=None)

    shuffles = w.target.plane_ops and not w.target.serial
    digits = layout[axis].digits
    by_lane = [digit for digit in digits if shuffles and digit.divisor < unit.plane_dim]
    for digit in by_lane:
        for bit in range(digit.radix.bit_length() - 1):
            others = [unit.shuffled(tile, digit.divisor << bit) for tile in tiles]
            tiles = _combined(w, fold.body, [*tiles, *others], captured)
    rest, digits = without(sizes, axis), tuple([x for x in digits if x not in by_lane])
    # A number is read from one place, so that all its holders are seen to agree on it.
    if not rest and shuffles and unit.team.planes == 1:
        return [w.effect("plane_shuffle", x, w.index(0), type=x.type) for x in tiles]
    if digits or not rest:
        tiles = [_gathered(exchange, x, restricted(layout, rest), rest, digits) for x in tiles]
        tiles = _fold_own(w, fold, _PEERS, identities, [*tiles, *captured])
    return list(tiles)


def _at(w: TileWriter, tile: Op, axis: str, index: int) -> Op:
    sizes = sizes_of(tile)
    if len(sizes) == 1:
        return element_of(w, tile, {axis: index})
    taken = tuple([(name, index if name == axis else range(n)) for name, n in sizes.items()])
    return w.pure("tile_slice", tile_type(tile.dtype, without(sizes, axis)), tile, attr=taken)


def scan(exchange: SharedExchange, tile: SpreadTile, axis: str) -> Op:
    """Each unit holds one run along the axis, and adds the very sum that its neighbours end on."""
    w, unit, split, own = exchange.w, exchange.unit, tile.layout[axis], sizes_of(tile.own)
    [name] = split.parts(axis)
    sums = w.pure("tile_scan", tile.own.type, tile.own, attr=name)
    total, digits = _at(w, sums, name, own[name] - 1), split.digits

    def after(before: Op, condition: Op) -> Op:
        moved = w.apply("add", broadcast(w, before, own), sums)
        return w.select(broadcast(w, condition, own), moved, sums)

    while (
        digits and w.target.plane_ops and not w.target.serial and digits[0].divisor < unit.plane_dim
    ):
        for bit in range(digits[0].radix.bit_length() - 1):
            other = unit.shuffled(total, digits[0].divisor << bit)
            upper = w.apply("and", unit.digit(digits[0]), w.index(1 << bit))
            sums, total = after(other, w.less(0, upper)), w.apply("add", total, other)
        digits = digits[1:]
    if not digits:
        return sums
    rest, peers = without(tile.sizes, axis), AxisLayout.stacked(1, 1, digits)
    totals = _gathered(exchange, total, restricted(tile.layout, rest), rest, digits)
    place = unit.offset(peers.digits)
    before = so_far = _at(w, totals, _PEERS, 0)
    for peer in range(1, peers.ways - 1):
        so_far = w.apply("add", so_far, _at(w, totals, _PEERS, peer))
        before = w.select(broadcast(w, w.less(peer, place), sizes_of(so_far)), so_far, before)
    return after(before, w.less(0, place))
