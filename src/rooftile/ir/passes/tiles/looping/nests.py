"""Loop nests over a tile's vectors. Masks are left to the last few vectors of a row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from rooftile.ir.passes.tiles.looping.ahead import Fetches
from rooftile.ir.passes.tiles.looping.demand import Limits
from rooftile.ir.passes.tiles.looping.elements import Visit
from rooftile.ir.passes.tiles.looping.storage import Place
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Int, Sizes, chunks

Run = tuple[list[tuple[Place, int]], Visit]  # some vectors of a row, each with its width


@dataclass
class Nest:
    w: TileWriter
    sizes: Sizes  # outermost first
    axis: str  # that vectors run along
    unrolled: bool
    bounds: Limits = field(default_factory=dict)  # past which it need not go
    limits: Sequence[tuple[str, Int]] = ()  # past which what it reads or writes needs a mask
    whole: bool = False  # whether the limits are known to leave nothing out
    lanes: int = 0  # by default, the target's
    together: int = 1  # rows that are read by turns. If the last is padding, all take masks
    seldom: bool = False  # whether short code matters more than speed
    apart: bool = False  # whether a group's vectors come from as many parts of the row
    fetches: Fetches | None = None

    def rows(self) -> Iterator[dict[str, Int]]:
        return self._rows([axis for axis in self.sizes if axis != self.axis], {})

    def _rows(self, axes: list[str], place: dict[str, Int]) -> Iterator[dict[str, Int]]:
        if not axes:
            yield place
            return
        axis, size = axes[0], self.sizes[axes[0]]
        stop = size if self.unrolled else self.bounds.get(axis, size)
        for index in self.w.loop(0, stop, unrolled=self.unrolled):
            yield from self._rows(axes[1:], place | {axis: index})

    def runs(
        self,
        row: Place,
        group: int = 1,
        repeat: int = 1,
        loop: Callable[[Int, Int, int], Iterator[Int]] | None = None,
    ) -> Iterator[Run]:
        """A row, up to `group` vectors at a time.

        `loop` makes the main loop. By default it is a plain one, whose body the back end repeats.
        """
        w, axis, lanes = self.w, self.axis, self.lanes or self.w.target.lanes
        size, width = self.sizes[axis], 0 if lanes == 1 else lanes
        bounds = {} if self.unrolled else {a: n for a, n in self.bounds.items() if a != axis}

        def visit(inside: bool) -> Visit:
            return Visit(axis, tuple(self.sizes) if inside or self.whole else (), bounds)

        def straight(start: int, inside: bool) -> Iterator[Run]:
            rest = [({**row, axis: at}, n) for at, n in chunks(size, lanes, start)]
            for first in range(0, len(rest), group):
                yield rest[first : first + group], visit(inside)  # type: ignore[misc]

        if self.unrolled:
            yield from straight(0, False)
            return
        limits = [(a, n) for a, n in self.limits if a in self.sizes and bounds.get(a) != n]
        vectors, bound = size - size % lanes, self.bounds.get(axis, size)
        stop = w.least(vectors, bound) if vectors else 0
        safe = w.least(stop, *(n for a, n in limits if a == axis)) if vectors else 0
        inside = w.all(w.less(row[a], n) for a, n in limits if a != axis)
        some_rows = inside.constant is not True
        if vectors and some_rows:
            safe = w.select(inside, w.at(safe), w.index(0))
        if limits or group > 1:  # one wide vector would not repay a copy without masks
            several = (
                size > lanes if limits and self.lanes > w.target.lanes else size >= group * lanes
            )
            safe = w.rounded_down(safe, group * lanes) if several else 0
        gap: Int = lanes
        end, step = safe, group * lanes
        if self.apart:
            end = gap = w.apply("floordiv", w.at(safe), w.index(group))
            step = lanes
        for start in (loop or partial(w.loop, repeat=repeat))(0, end, step):
            places = [{**row, axis: w.plus(start, w.times(i, gap))} for i in range(group)]
            if self.fetches:
                rows = math.prod(self.sizes.values()) // size
                self.fetches.advance(rows * max(1, size // (group * lanes)))
            yield [(place, width) for place in places], visit(True)
        if not limits and bound == size:
            assert isinstance(safe, int)
            yield from straight(safe, True)
            return
        if limits or group > 1:
            for start in (loop if loop and self.together > 1 and some_rows else w.loop)(
                safe, stop, lanes
            ):
                yield [({**row, axis: start}, width)], visit(not limits)
        yield from straight(vectors, not limits)

    def pieces(self, repeat: int = 1) -> Iterator[tuple[Place, int, Visit]]:
        for row in self.rows():
            for run, visit in self.runs(row, repeat=repeat):
                for place, width in run:
                    yield place, width, visit
