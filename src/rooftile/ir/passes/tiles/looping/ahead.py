"""Keeps memory busy while a CPU computes on tiles that are in its cache already.

Such loops prefetch where their block will store, and what it will load on its next turn: in the
next pass of the loop around it, or else in the next cube.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rooftile.ir.nodes import Block, Buffer, Op
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.looping.storage import CACHE_LINE, Place
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.rewriting import rebuild
from rooftile.ir.tiles import Addressing, Sizes, dense_axis, is_tile, moved_sizes

_MOST_OPS = 200  # that an address is followed through
_SMALLEST, _LARGEST = 1 << 10, 1 << 17  # bytes in a tile. A larger one would not stay in the cache


@dataclass(frozen=True)
class Fetch:
    """A tile in an argument's memory."""

    buffer: Buffer
    start: Op
    strides: dict[str, Op]
    sizes: Sizes
    dense: str

    def run(self, w: TileWriter, place: Place, count: int) -> None:
        """Prefetch so many neighbours."""
        first = w.plus(self.start, *(w.times(place[a], n) for a, n in self.strides.items()))
        for ahead in range(0, count * self.buffer.dtype.itemsize, CACHE_LINE):
            w.effect("prefetch", w.at(w.plus(first, ahead // self.buffer.step)), attr=self.buffer)


class Prefetcher:
    def __init__(self, w: TileWriter, graph: Graph) -> None:
        self.w, self.graph = w, graph
        self._waiting: dict[Block | None, list[Op]] = {}  # for loops that will fetch them
        self._read: set[Op] = set()  # the loads that some loops have made
        for op in graph.ops if w.target.serial else ():
            if op.kind in ("tile_load", "tile_store") and _is_plain(op):
                self._waiting.setdefault(op.block, []).append(op)

    def note(self, loads: list[Op]) -> bool:
        """Whether loops that make these loads leave memory idle."""
        idle = self._read.issuperset(loads)
        self._read.update(loads)
        return idle

    def take(self, now: Op, sizes: Sizes, axis: str) -> Iterator[Fetch]:
        """What falls to idle loops over these sizes, which the op `now` runs."""
        waiting, position = self._waiting.get(now.block, []), self.graph.position
        for op in [op for op in waiting if moved_sizes(op) == sizes and dense_axis(op) == axis]:
            if op in self._read if op.kind == "tile_load" else position[op] > position[now]:
                waiting.remove(op)
                if fetch := self._fetch(op, now):
                    yield fetch

    def _fetch(self, op: Op, now: Op) -> Fetch | None:
        w, position, given = self.w, self.graph.position, Addressing.of(op)
        loop = next(reversed(self.graph.loops[op]), None)
        made: dict[Op, Op | None] = {}

        def turned(x: Op) -> Op | None:
            """Its value now, or for a load on the next turn. None if that cannot be known yet."""
            if x not in made:
                made[x] = None
                made[x] = compute(x) if len(made) < _MOST_OPS else None
            return made[x]

        def compute(x: Op) -> Op | None:
            if op.kind == "tile_load" and (x is loop if loop else (x.kind, x.attr) == ("cube", 0)):
                return w.apply("add", x, x.args[2] if loop else w.index(1))
            if x.block is None:
                return w.leaf(x.kind, x.attr, x.dtype)
            if x.kind.startswith("tile_") or x.type.width:
                return None
            if OPS[x.kind].effect is not Effect.PURE:
                return x if position.get(x, -1) < position[now] else None
            args = [arg for arg in map(turned, x.args) if arg]
            twin = Op(x.kind, x.type, tuple(args), x.attr)
            return rebuild(w, twin) if len(args) == len(x.args) else None

        start, strides = turned(given.start), {a: turned(n) for a, n in given.strides.items()}
        known = {axis: stride for axis, stride in strides.items() if stride}
        stays = op.kind == "tile_load" and start is given.start
        if start is None or stays or len(known) < len(strides):
            return None
        return Fetch(op.attr.buffer, start, known, moved_sizes(op), str(dense_axis(op)))


def _is_plain(op: Op) -> bool:
    tile, buffer = op if op.kind == "tile_load" else op.args[0], op.attr.buffer
    size = int(tile.type.width) * buffer.dtype.itemsize
    dense = dense_axis(op) is not None and not is_tile(Addressing.of(op).offsets)
    return buffer.space == "global" and dense and _SMALLEST <= size <= _LARGEST
