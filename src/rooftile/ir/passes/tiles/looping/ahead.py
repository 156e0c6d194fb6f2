"""Keeps memory busy while a CPU computes on tiles that are in its cache already.

Such loops prefetch what their block has yet to load or store. For what it has loaded, they prefetch
its next turn's: that of the next pass of the loop around it, or else that of the next cube.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from rooftile.ir.nodes import Block, Buffer, Op, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.looping.storage import CACHE_LINE
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.rewriting import rebuild
from rooftile.ir.tiles import Addressing, Int, Sizes, dense_axis, is_tile, moved_sizes, without

_MOST_OPS = 200  # that an address is followed through
_SMALLEST = 1 << 10  # bytes in a tile
_MOST_BYTES = 1 << 17  # that one nest fetches. More would push its own tiles out of the cache


@dataclass(frozen=True)
class _Fetch:
    """A tile in an argument's memory."""

    buffer: Buffer
    start: Op
    strides: dict[str, Op]
    sizes: Sizes
    dense: str

    def part(self, w: TileWriter, number: Op, parts: int) -> None:
        """Prefetch one of so many parts: some whole rows, or a run of cache lines in one."""
        rows = {axis: n for axis, n in without(self.sizes, self.dense).items() if n > 1}
        lines = -(-self.sizes[self.dense] * self.buffer.dtype.itemsize // CACHE_LINE)
        lines += bool(rows)  # a row may start anywhere in a line
        height, line = math.prod(rows.values()), CACHE_LINE // self.buffer.step
        run = -(-lines // max(1, parts // height))
        runs, down = -(-lines // run), -(-height // parts)
        with w.when(w.less(number if height * runs < parts * down else 0, height * runs)):
            first, which = _divided(w, number, runs) if rows else (0, number)
            for i in range(down):
                row = w.plus(w.times(first, down), i)
                start = w.plus(self.start, w.times(which, run * line))
                for axis in reversed([*rows][1:]):
                    row, place = _divided(w, row, rows[axis])
                    start = w.plus(start, w.times(place, self.strides[axis]))
                start = w.plus(start, *(w.times(row, self.strides[a]) for a in [*rows][:1]))
                for j in range(run):
                    w.effect("prefetch", w.at(w.plus(start, j * line)), attr=self.buffer)


def _divided(w: TileWriter, x: Int, by: int) -> tuple[Int, Int]:
    if by == 1:
        return x, 0
    return w.apply("floordiv", w.at(x), w.index(by)), w.apply("mod", w.at(x), w.index(by))


class Fetches:
    """What one nest prefetches, a part in each pass."""

    def __init__(self, w: TileWriter, tiles: list[_Fetch]) -> None:
        self.w, self._tiles, self._passes = w, tiles, Slot(w.program.index.scalar)
        w.set(self._passes, w.index(0))

    def advance(self, passes: int) -> None:
        """In one of about so many passes."""
        w = self.w
        number = w.apply("max", w.get(self._passes), w.index(0))  # so that its division is cheap
        for tile in self._tiles:
            tile.part(w, number, passes)
        w.set(self._passes, w.at(w.plus(number, 1)))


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

    def take(self, now: Op, room: int, streamed: list[Op]) -> Fetches | None:
        """Up to `room` bytes for loops that the op `now` runs, less loads that they overlap."""
        waiting, position = self._waiting.get(now.block, []), self.graph.position
        room, taken = min(room, _MOST_BYTES), []
        for op in [op for op in waiting if op not in streamed]:
            due = op.kind == "tile_load" or position[op] > position[now]
            if due and _bytes(op) <= room and (fetch := self._fetch(op, now)):
                waiting.remove(op)
                room -= _bytes(op)
                taken.append(fetch)
        return Fetches(self.w, taken) if taken else None

    def _fetch(self, op: Op, now: Op) -> _Fetch | None:
        w, position, given = self.w, self.graph.position, Addressing.of(op)
        loop = next(reversed(self.graph.loops[op]), None)
        made: dict[Op, Op | None] = {}

        def turned(x: Op) -> Op | None:
            """Its value now, or on the next turn. None if that cannot be known yet."""
            if x not in made:
                made[x] = None
                made[x] = compute(x) if len(made) < _MOST_OPS else None
            return made[x]

        def compute(x: Op) -> Op | None:
            if op in self._read and (x is loop if loop else (x.kind, x.attr) == ("cube", 0)):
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
        stays = op in self._read and start is given.start
        if start is None or stays or len(known) < len(strides):
            return None
        return _Fetch(op.attr.buffer, start, known, moved_sizes(op), str(dense_axis(op)))


def _bytes(op: Op) -> int:
    return math.prod(moved_sizes(op).values()) * int(op.attr.buffer.dtype.itemsize)


def _is_plain(op: Op) -> bool:
    dense = dense_axis(op) is not None and not is_tile(Addressing.of(op).offsets)
    return op.attr.buffer.space == "global" and dense and _bytes(op) >= _SMALLEST
