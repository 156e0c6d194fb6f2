"""Gives each unit its part of the tiles that several units hold, and adds what passes between them.

Afterwards every tile is one unit's own. Where units may disagree, each keeps a whole copy.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program, Slot
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.spreading import folds, stages
from rooftile.ir.passes.tiles.spreading.exchange import (
    Posted,
    Posting,
    SharedExchange,
    SpreadTile,
    runs_along,
)
from rooftile.ir.passes.tiles.spreading.holders import (
    Holders,
    choose_holders,
    control_levels,
    main_planes_apart,
)
from rooftile.ir.passes.tiles.spreading.layouts import AxisLayout, own_sizes, restricted, run_axis
from rooftile.ir.passes.tiles.spreading.ordering import order_accesses
from rooftile.ir.passes.tiles.spreading.products import TeamProducts
from rooftile.ir.passes.tiles.spreading.tiles import TeamTiles
from rooftile.ir.passes.tiles.spreading.units import Unit, both, plane_among
from rooftile.ir.passes.tiles.teams import planes_of, team_of
from rooftile.ir.passes.tiles.writer import TileTarget, TileWriter
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.tiles import (
    Addressing,
    Application,
    DealtStore,
    Shape,
    Sizes,
    Team,
    is_tile,
    moved_sizes,
    sizes_of,
    tile_type,
)

_FOR_OPERANDS = 0.7  # of the shared memory that is free. The rest is for reductions and the like


def spread(
    program: Program, target: TileTarget, stores: Sequence[DealtStore]
) -> dict[Shape, Sizes]:
    """Gives the sizes of the tile that each shape of part comes from."""
    w = TileWriter(program, target)
    with main_planes_apart(program) as apart:
        _spread(w, apart, stores)
    stages.fence_plain_reads(program)
    return w.wholes


def _spread(w: TileWriter, apart: set[Op], stores: Sequence[DealtStore]) -> None:
    program, target = w.program, w.target
    graph, control = Graph(program), control_levels(program)
    chosen = choose_holders(program, graph, control, target, apart)
    planes = {op: x.team.planes for x in chosen for op in x.ops}
    # A tile that is not spread, or spread over a part of its region, is still all of theirs to see.
    planes |= {
        op: planes_of(team, program) for op in graph.ops if (team := _of_several(op, program))
    }
    planes = {op: n for op, n in planes.items() if not stages.is_staged(op)}  # its walk orders it
    if order_accesses(program, planes, control, target, stores):
        _spread(w, apart, stores)
        return
    taken = sum(math.prod(x.shape) * x.dtype.itemsize for x in program.allocations("shared"))
    room = int((target.shared_bytes - taken) * _FOR_OPERANDS)
    buffers: dict[Hashable, Buffer] = {}
    spreaders = [_Spreader(w, holders, graph, buffers, room) for holders in chosen]
    spreader_of = {
        op: x for x, holders in zip(spreaders, chosen, strict=True) for op in holders.ops
    }

    def rule(b: Builder, op: Op) -> Op | None:
        if op in spreader_of:
            return spreader_of[op].lower(op)
        if stages.is_staged(op):
            whole = {axis: AxisLayout(1, size, 1) for axis, size in sizes_of(op).items()}
            return SharedExchange(Unit(w, Team()), "", {}).read(stages.stage_of(op), whole)
        if op.kind == "tile_store" and (team := team_of(op)):
            lane = w.leaf("lane") if team.whole_planes and program.plane_dim > 1 else w.index(0)
            with w.when(w.all([_in_first_team(w, team, 1), w.apply("eq", lane, w.index(0))])):
                w.append(op)
            return None
        return op

    rewrite(program, rule, w)


def _of_several(op: Op, program: Program) -> Team | None:
    team = team_of(op)
    return team if team and (team.whole_planes or planes_of(team, program) > 1) else None


def _in_first_team(w: TileWriter, region: Team, planes: int) -> Op:
    """Of those, each of so many planes, that hold a copy of the region's tile."""
    sharing = planes_of(region, w.program)
    return w.less(plane_among(w, region, sharing) if sharing > planes else 0, planes)


class _Spreader:
    def __init__(
        self,
        w: TileWriter,
        holders: Holders,
        graph: Graph,
        buffers: dict[Hashable, Buffer],
        room: int,
    ) -> None:
        self.w, self.graph, self.unit = w, graph, Unit(w, holders.team)
        self.exchange = SharedExchange(self.unit, holders.barrier, buffers)
        self.tiles = TeamTiles(self.exchange, holders, graph)
        self.products = TeamProducts(self.tiles, room // self.exchange.teams)
        self.slots: dict[Slot, Slot] = {}
        self.results: dict[Op, list[Op]] = {}
        self.summed: dict[Op, Op] = {}  # the product that each of these additions makes
        self.shown: dict[Op, Posted] = {}  # the tiles whose elements are read one by one

    def lower(self, op: Op) -> Op | None:
        """What stands for it, if it gives a number or a vector."""
        if op.kind == "tile_piece":
            return self._piece(op)
        if op.kind == "tile_result" and not is_tile(op):
            return self.results[op.args[0]][int(op.attr)]
        if op.kind == "tile_dot" and (total := self.products.sum_of(op)):
            self.summed[total] = op
            return None
        if op.kind == "tile_dot":
            self.products.multiply(op)
        elif op in self.summed:
            self.products.multiply(self.summed[op], op)
        elif op.kind != "tile_broadcast" and op not in self.tiles.staying:
            self._make(op)
        if is_tile(op):
            self._show(op)
            self.products.hoist(op)
        return None

    def _make(self, op: Op) -> None:
        tiles, layout = self.tiles, self.tiles.layout_of(op)
        match op.kind:
            case "tile_result":
                layout = restricted(tiles.layout_of(op.args[0]), sizes_of(op))
                own = self.results[op.args[0]][op.attr]
            case "tile_load" if stages.is_staged(op):
                own = self.exchange.read(stages.stage_of(op), layout)
            case "tile_slice":
                own = self.exchange.read(self._sliced(op), layout)
            case "tile_scan":
                layout = {**layout, op.attr: layout[op.attr].blocked()}
                terms = SpreadTile(tiles.own(op.args[0], layout), layout, sizes_of(op))
                own = folds.scan(self.exchange, terms, op.attr)
            case _:
                own = self._by_unit(op, tuple([tiles.own(arg, layout) for arg in op.args]))
        if is_tile(op):
            tiles.define(op, own, layout)

    def _by_unit(self, op: Op, args: tuple[Op, ...]) -> Op:
        """An op whose operands are all in its own layout."""
        w, layout = self.w, self.tiles.layout_of(op)
        twin = Op(op.kind, tile_type(op.dtype, own_sizes(layout)), args, op.attr, site=op.site)
        match op.kind:
            case "get" | "set":
                type = tile_type(op.attr.type.dtype, own_sizes(layout))
                twin.type = type if op.kind == "get" else op.type
                twin.attr = self.slots.setdefault(op.attr, Slot(type))
                return w.append(twin)
            case "tile_load" | "tile_store":
                planes, sizes = self.unit.team.planes, moved_sizes(op)
                first = _in_first_team(
                    w, op.attr.team, planes if op.kind == "tile_store" else 1 << 10
                )
                with w.when(first):
                    return self.unit.move(
                        op.kind, op.attr, Addressing.of(twin), layout, sizes, op.site
                    )
            case "tile_reduce":
                self.results[op] = folds.reduce(
                    self.exchange, op, op.attr.operands(twin)[2], layout
                )
                return op
            case "tile_apply":
                mask = both(w, [args[0], self.unit.within(layout, sizes_of(op))], own_sizes(layout))
                twin.args, twin.attr = (mask, *args[1:]), self._application(op)
                return w.append(twin)
        return rebuild(w, twin)

    def _application(self, op: Op) -> Application:
        how: Application = op.attr
        if how.vectors and how.along:
            if self.tiles.layout_of(op)[how.along].run % how.vectors.results[0].type.width == 0:
                return replace(how, team=None, along=run_axis(how.along))
        return Application(how.body)

    def _sliced(self, op: Op) -> Posted:
        tile = self.tiles.spread(op.args[0])
        [whole] = self.exchange.post([Posting(tile, runs_along(tile.layout))])
        taken = dict(op.attr)
        start = sum(getattr(taken[a], "start", taken[a]) * n for a, n in whole.strides.items())
        strides = {a: n * taken[a].step for a, n in whole.strides.items() if a in sizes_of(op)}
        return Posted(whole.buffer, self.w.plus(whole.start, start), strides, sizes_of(op))

    def _show(self, op: Op) -> None:
        """Post as much of a tile as its pieces reach."""
        reach: dict[str, int] = {}
        for piece in (user for user in self.graph.users[op] if user.kind == "tile_piece"):
            for axis, at in piece.attr[0]:
                width = piece.type.width if axis == piece.attr[1] else 0
                reach[axis] = max(reach.get(axis, 0), at + (width or 1))
        if reach:
            tile = self.tiles.spread(op)._replace(sizes=reach)
            [self.shown[op]] = self.exchange.post([Posting(tile, runs_along(tile.layout))], True)

    def _piece(self, op: Op) -> Op:
        w, posted, (place, along) = self.w, self.shown[op.args[0]], op.attr
        offset = w.plus(posted.start, sum(at * posted.strides[axis] for axis, at in place))
        return w.load(posted.buffer, w.at(offset), op.type.width, w.index(posted.strides[along]))
