"""A launch with one unit per element. Lanes lie along the last axis, and a task is a tile.

The interior of each row runs in whole planes, with no mask and few checks. What is left runs the
edge copy of the body. `plan.py` has chosen the copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from rooftile.backends.cpu.codegen import control, fetching, stages, streaming
from rooftile.backends.cpu.codegen.facts import Facts
from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.guesses import all_of
from rooftile.backends.cpu.codegen.interior import Interior, Separation
from rooftile.backends.cpu.codegen.plan import BodyPlan, Merged
from rooftile.backends.cpu.codegen.plane import Linear, Plane
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of

_TILE_ELEMENTS = 4096
_LONG_LINE, _LONG_TILE = 4 << 20, 32768  # a tile that is streamed has an edge at both ends
_LOOPING_TILE_ELEMENTS = 1024  # at most, where a unit may run for long
_LOOPING_TASKS = 256  # and how many tasks such a launch should have, if it has the planes
_STRIDED_COLUMNS = 32  # cache lines that a tile keeps open, where each lane has its own
_READ_RUNS = 4  # at once, in a kernel that only sums. One run leaves memory idle half of the time
_SUMMING_TILE_ELEMENTS = 1 << 16  # at most, so that those runs are long,
_SUMMING_TASKS = 64  # in a launch that still has this many tasks
_MAX_SUMMING_OPS = 24
_MERGED_PLANES = 8  # in the longest row that is merged with its neighbours

_Rows = tuple[Reg, Reg] | None  # a range on the last axis but one, if there is such an axis


class _Tiling(NamedTuple):
    """All axes but the last count as rows."""

    rows: Reg
    columns: Reg
    tile_rows: Reg
    tile_columns: Reg
    across: Reg  # tiles in a row of tiles. The last takes what is left, if less than a plane


class OverLaunch(NamedTuple):
    plan: BodyPlan

    def count_tasks(self, frame: TaskFrame) -> Reg:
        code, tiling = frame.code, _tiling(frame, self.plan)
        return code.binary("mul", _ceil_div(code, tiling.rows, tiling.tile_rows), tiling.across)

    def run_tasks(self, frame: TaskFrame, begin: Reg, end: Reg) -> None:
        _Tiles(frame, self.plan).run(begin, end)


def _ceil_div(code: Code, a: Reg, b: Reg) -> Reg:
    return code.binary("udiv", code.binary("add", a, code.binary("sub", b, 1)), b)


def _tiling(frame: TaskFrame, plan: BodyPlan) -> _Tiling:
    code, facts, rank = frame.code, plan.main, frame.program.over_rank
    lanes = facts.lanes
    rows = reduce(
        lambda a, b: code.binary("mul", a, b), map(frame.units_along, range(rank - 1)), constant(1)
    )
    columns, size = frame.word(rank - 1), constant(_TILE_ELEMENTS)
    kinds = facts.summaries[facts.program.body].kinds
    if rank == 1 and "atomic" not in kinds:
        size = code.select(code.compare("uge", columns, _LONG_LINE), constant(_LONG_TILE), size)
    if frame.program.strips:
        size = constant(_LOOPING_TILE_ELEMENTS)
    elif kinds & {"for", "loop"}:
        share = code.binary("udiv", code.binary("mul", rows, columns), _LOOPING_TASKS)
        size = code.intrinsic("umin", share, constant(_LOOPING_TILE_ELEMENTS))
        size = code.intrinsic("umax", code.binary("and", size, -lanes), constant(lanes))
    elif (parts := _parts_of_a_tile(plan)) > 1:
        share = code.binary("and", code.binary("udiv", columns, _SUMMING_TASKS), -parts * lanes)
        share = code.intrinsic("umin", share, constant(_SUMMING_TILE_ELEMENTS))
        size = code.intrinsic("umax", share, size)
    widest = size
    if rank > 1 and (most := _most_columns(facts)):
        widest = code.intrinsic("umin", size, constant(most))
    tile_columns = code.intrinsic("umax", code.intrinsic("umin", columns, widest), constant(1))
    tile_rows = code.binary("udiv", size, tile_columns)
    if plan.merged:  # so that they are whole planes
        whole = code.binary("and", tile_rows, -lanes)
        tile_rows = code.select(code.compare("eq", whole, 0), tile_rows, whole)
    spanned = code.intrinsic("smax", code.binary("sub", columns, lanes - 1), constant(1))
    return _Tiling(rows, columns, tile_rows, tile_columns, _ceil_div(code, spanned, tile_columns))


def _parts_of_a_tile(plan: BodyPlan) -> int:
    """In how many parts, which take turns, a tile of a kernel that only sums is read."""
    facts, program = plan.main, plan.main.program
    summary = facts.summaries[program.body]
    if program.over_rank > 1 or not plan.rows or summary.size > _MAX_SUMMING_OPS:
        return 1
    if summary.kinds & {"store", "print", "for", "loop"} or "atomic" not in summary.kinds:
        return 1
    accesses = [op for op in program.body.walk() if op.kind in ("load", "atomic")]
    runs = [op for op in accesses if facts.way(op) != "scalar"]
    if not runs or any(op.kind == "atomic" or facts.way(op) != "vector" for op in runs):
        return 1
    return max(1, _READ_RUNS >> (len({op.attr for op in runs}) - 1).bit_length())


def _most_columns(facts: Facts) -> int | None:
    """A narrow tile uses a stage, or the cache lines of a transposed array, for many rows."""
    if any(stage.emptied_by is None for stage in facts.stages.values()):
        return facts.lanes
    accesses = (op for op in facts.program.body.walk() if op.kind in ("load", "store"))
    if any(op.attr.space == "global" and facts.way(op) == "strided" for op in accesses):
        return max(_STRIDED_COLUMNS, facts.lanes)
    return None


class _Tiles:
    def __init__(self, frame: TaskFrame, plan: BodyPlan) -> None:
        self.frame, self.code, self.plan = frame, frame.code, plan
        self.rank, self.tiling = frame.program.over_rank, _tiling(frame, plan)
        self.units = self.code.binary("mul", self.tiling.rows, self.tiling.columns)
        self.stream = plan.rows and streaming.find(plan.rows.facts, frame.machine)
        self.holds = plan.rows and self._holds(plan.rows.interior)
        self.repeats = constant(False, "i1")  # whether a row's last plane may overlap another
        if plan.repeatable and plan.main.lanes > 1:
            loaded, stored = (frame.program.buffers(kind) for kind in ("load", "store"))
            pairs = (Separation(a, b) for a in loaded for b in stored)
            self.repeats = self._apart(
                p for p in pairs if p.first.space == p.second.space == "global"
            )
        # Prints come in the rows' order, and each streamed row has its own first cache line.
        prints = "print" in plan.edge.summaries[plan.edge.program.body].kinds
        self.row_by_row = constant(prints, "i1")
        if self.stream:
            self.row_by_row = self.stream.is_worth(self.code, self.units, self.tiling.columns)
            self.row_by_row = self.code.binary("or", self.row_by_row, prints)
        lasting = any(stage.emptied_by is None for stage in plan.main.stages.values())
        self.staged_column = self.code.alloca("i64", lasting=True) if lasting else None
        if self.staged_column:
            self.code.store(constant(-1), self.staged_column)

    def _holds(self, interior: Interior) -> Reg:
        needs = [*map(self.frame.formula, interior.needs), self._apart(interior.separations)]
        return all_of(self.code, needs)

    def _apart(self, separations: Iterable[Separation]) -> Reg:
        frame, code = self.frame, self.code
        tests = [
            code.binary("or", frame.apart(a, b), frame.identical(a, b))
            if same
            else frame.apart(a, b)
            for a, b, same in separations
        ]
        return all_of(code, tests)

    def run(self, begin: Reg, end: Reg) -> None:
        code, tiling = self.code, self.tiling
        with code.count(begin, end) as task:
            across, down = code.digits(task, [tiling.across, tiling.rows])
            first = code.binary("mul", across, tiling.tile_columns)
            at_end = code.compare("eq", code.binary("add", across, 1), tiling.across)
            last = code.select(
                at_end, tiling.columns, code.binary("add", first, tiling.tile_columns)
            )
            if self.rank == 1:
                self._rows([], None, first, last)
            else:
                self._tile(code.binary("mul", down, tiling.tile_rows), first, last)
        if self.stream:  # nothing else orders such stores before the news that the task has ended
            with code.when(code.compare("uge", self.units, streaming.LEAST_BYTES // 8)):
                code.call("x86.sse.sfence", None)

    def _tile(self, top: Reg, first: Reg, last: Reg) -> None:
        """In stretches of rows that differ only on the last axis but one."""
        code, tiling, merged = self.code, self.tiling, self.plan.merged
        bottom = code.intrinsic("smin", code.binary("add", top, tiling.tile_rows), tiling.rows)
        extents = [self.frame.units_along(axis) for axis in range(self.rank - 1)]
        with _advancing(code, top, bottom) as (flat, following):
            row, *outer = code.digits(flat, extents[::-1])
            outer.reverse()
            stop = code.binary("add", row, code.binary("sub", bottom, flat))
            stop = code.intrinsic("smin", stop, extents[-1])
            stop = code.select(self.row_by_row, code.binary("add", row, 1), stop)
            joined = None
            if merged:
                joined, stop = self._stretch(merged, row, stop)
            code.store(code.binary("add", flat, code.binary("sub", stop, row)), following)
            if merged and joined:
                units = code.binary("mul", code.binary("sub", stop, row), tiling.columns)
                if merged.copy is self.plan.rows:
                    stop = code.select(joined, code.binary("add", row, 1), stop)
                    last = code.select(joined, units, last)
                else:
                    facts = merged.copy.facts
                    with code.when(joined), self._planes(constant(0), units, facts.lanes) as column:
                        self._emit(self._plane(facts, [*outer, row, column]))
                    stop = code.select(joined, row, stop)
            self._rows(outer, (row, stop), first, last, joined)

    def _stretch(self, merged: Merged, row: Reg, stop: Reg) -> tuple[Reg, Reg]:
        """Whether the rows from `row` on are merged, and where that changes."""
        code, frame, columns = self.code, self.frame, self.tiling.columns
        interior, lanes = merged.copy.interior, merged.copy.facts.lanes
        longest = _MERGED_PLANES * lanes
        tests = [code.compare("ule", columns, longest), code.compare("eq", self.tiling.across, 1)]
        usable = all_of(code, [*tests, *map(frame.formula, merged.density), self._holds(interior)])
        end = stop
        if interior.bordered:
            start = frame.formula(interior.first)
            early = code.binary("and", usable, code.compare("slt", row, start))
            end = code.intrinsic("smin", stop, frame.formula(interior.end))
            stop = code.select(early, code.intrinsic("smin", stop, start), stop)
            usable = code.binary("and", usable, code.invert(early))
        count = code.binary("sub", end, row)
        whole = code.binary("and", count, -lanes)
        count = code.select(self.repeats, count, whole)
        enough = code.compare("sge", code.binary("mul", count, columns), lanes)
        joined = code.binary("and", usable, enough)
        return joined, code.select(joined, code.binary("add", row, count), stop)

    def _rows(
        self, outer: list[Reg], rows: _Rows, begin: Reg, end: Reg, joined: Reg | None = None
    ) -> None:
        """The same columns of each row: first the edge before the interior, in all the rows."""
        code, copy = self.code, self.plan.rows
        if not (copy and self.holds):
            self._edge(outer, rows, begin, end)
            return
        first, last, lanes, streamed = begin, end, copy.facts.lanes, None
        repeats = self.repeats
        if copy.interior.bordered:
            first = code.intrinsic("smax", first, self.frame.formula(copy.interior.first))
            last = code.intrinsic("smin", last, self.frame.formula(copy.interior.end))
        if self.stream:
            run = code.binary("sub", last, first)
            run = code.select(joined, constant(0), run) if joined else run
            corner = [*outer, rows[0], first] if rows else [first]
            streamed, head = self.stream.head(self._plane(copy.facts, corner), self.units, run)
            first = code.binary("add", first, head)
            repeats = code.binary("and", repeats, code.invert(streamed))
        length = code.binary("sub", last, first)
        step = lanes * _parts_of_a_tile(self.plan)
        whole = code.binary("add", first, code.binary("and", length, -step))
        some = code.binary("and", self.holds, code.compare("sge", length, step))
        first, last = code.select(some, first, begin), code.select(repeats, last, whole)
        last = code.select(some, last, begin)

        def interior() -> None:
            with (
                self._each_row(outer, rows, first, last) as row,
                self._planes(first, last, lanes) as column,
            ):
                plane = self._plane(copy.facts, [*row, column])
                plane.streamed = streamed
                self._follow_column(plane, column)
                self._emit(plane)
                fetching.fetch_ahead(plane, self.stream.store if self.stream else None, self.units)

        if not (copy.interior.bordered or self.stream):
            interior()
            self._edge(outer, rows, last, end)
            return
        # One copy of the edge serves both sides of the interior.
        again, done = code.label(), code.label()
        start_at, stop_at = code.variable(begin), code.variable(first)
        code.enter(again)
        stop = code.load(stop_at, "i64")
        self._edge(outer, rows, code.load(start_at, "i64"), stop)
        code.require(code.compare("ne", stop, end), done)
        interior()
        code.store(last, start_at)
        code.store(end, stop_at)
        code.jump(again, done, code.declarations.loop())

    @contextmanager
    def _each_row(self, outer: list[Reg], rows: _Rows, begin: Reg, end: Reg) -> Iterator[list[Reg]]:
        """The position on all axes but the last, unless there are no columns."""
        if rows is None:
            yield outer
            return
        with self.code.when(self.code.compare("slt", begin, end)), self.code.count(*rows) as row:
            yield [*outer, row]

    @contextmanager
    def _planes(self, first: Reg, last: Reg, lanes: int) -> Iterator[Reg]:
        """If they are not a whole number, the last one overlaps the one before it."""
        code, parts = self.code, _parts_of_a_tile(self.plan)
        if parts > 1:
            length = code.binary("udiv", code.binary("sub", last, first), parts)
            with (
                code.count(first, code.binary("add", first, length), lanes) as column,
                code.count(constant(0), constant(parts), 1, unroll=parts) as part,
            ):
                yield code.binary("add", column, code.binary("mul", part, length))
            return
        with code.count(first, last, lanes) as column:
            overlaps = self.plan.repeatable and lanes > 1
            yield (
                code.intrinsic("smin", column, code.binary("sub", last, lanes))
                if overlaps
                else column
            )

    def _follow_column(self, plane: Plane, column: Reg) -> None:
        if at := self.staged_column:
            with self.code.when(self.code.compare("ne", self.code.load(at, "i64"), column)):
                stages.empty(plane, None)
                self.code.store(column, at)

    def _edge(self, outer: list[Reg], rows: _Rows, begin: Reg, end: Reg) -> None:
        edge = self.plan.edge

        def run(row: list[Reg], column: Reg) -> None:
            plane = self._plane(edge, [*row, column])
            if plane.lanes > 1:
                plane.keep_first(self.code.binary("sub", end, column))
            self._emit(plane)

        each_row, columns = (
            self._each_row(outer, rows, begin, end),
            self.code.count(begin, end, edge.lanes),
        )
        if self.plan.rows and edge.lanes > 1:  # it is narrow, and its rows share a mask and checks
            with columns as column, each_row as row:
                run(row, column)
        else:
            with each_row as row, columns as column:
                run(row, column)

    def _emit(self, plane: Plane) -> None:
        control.emit(plane, plane.facts.program.body.ops)

    def _plane(self, facts: Facts, position: list[Reg]) -> Plane:
        plane, index = Plane(self.frame, {}, facts), element_of(facts.program.index)
        for axis, place in enumerate(position):
            along = plane.lanes > 1 and axis == len(position) - 1
            plane.places["position", axis] = Linear(self.code.resize(place, index), int(along))
        return plane


@contextmanager
def _advancing(code: Code, begin: Reg, end: Reg) -> Iterator[tuple[Reg, Reg]]:
    """A loop whose body stores the counter's next value at the address that it is given."""
    head, done, address = code.label(), code.label(), code.variable(begin)
    code.enter(head)
    yield code.load(address, begin.element), address
    code.require(code.compare("slt", code.load(address, begin.element), end), done)
    code.jump(head, done, code.declarations.loop())
