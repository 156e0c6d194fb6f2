"""A launch with one unit per element. Lanes lie along the last axis, and a task is a tile."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from rooftile.backends.cpu.codegen import atomics, control, streaming
from rooftile.backends.cpu.codegen.facts import Irregular
from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.plane import Linear, Plane
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of
from rooftile.ir.nodes import Op

_TILE_ELEMENTS = 4096
_TALLY_TILE_ELEMENTS = 65536  # enough adds to pay for handing the totals in
_LOOPING_TILE_ELEMENTS = 1024  # at most, where a unit may run for long
_LOOPING_TASKS = 256  # and how many tasks such a launch should have, if it has the planes
_STRIDED_COLUMNS = 32  # cache lines that a tile keeps open, where each lane has its own


@dataclass(frozen=True)
class _Tiling:
    """All axes but the last count as rows."""

    rows: Reg
    columns: Reg
    tile_rows: Reg
    tile_columns: Reg
    across: Reg  # tiles in a row of tiles


def _ceil_div(code: Code, a: Reg, b: Reg) -> Reg:
    return code.binary("udiv", code.binary("add", a, code.binary("sub", b, 1)), b)


def _tiling(frame: TaskFrame) -> _Tiling:
    code, facts, rank = frame.code, frame.facts, frame.program.over_rank
    rows = reduce(
        lambda a, b: code.binary("mul", a, b), map(frame.word, range(rank - 1)), constant(1)
    )
    columns = frame.word(rank - 1)
    if facts.summaries[frame.program.body].kinds & {"for", "loop"}:
        share = code.binary("udiv", code.binary("mul", rows, columns), _LOOPING_TASKS)
        size = code.intrinsic("umin", share, constant(_LOOPING_TILE_ELEMENTS))
        size = code.intrinsic("umax", code.binary("and", size, -facts.lanes), constant(facts.lanes))
    else:
        size = constant(_TALLY_TILE_ELEMENTS if atomics.tallied_buffers(frame) else _TILE_ELEMENTS)
    widest = size
    if rank > 1 and any(_is_strided(frame, op) for op in frame.program.body.walk()):
        widest = code.intrinsic("umin", size, constant(_STRIDED_COLUMNS))
    tile_columns = code.intrinsic("umax", code.intrinsic("umin", columns, widest), constant(1))
    tile_rows = code.binary("udiv", size, tile_columns)
    return _Tiling(rows, columns, tile_rows, tile_columns, _ceil_div(code, columns, tile_columns))


def _is_strided(frame: TaskFrame, op: Op) -> bool:
    accesses = op.kind in ("load", "store") and op.attr.space == "global"
    return accesses and frame.facts.strides[op.args[0]] is Irregular.DYNAMIC


def count_tasks(frame: TaskFrame) -> Reg:
    code, tiling = frame.code, _tiling(frame)
    return code.binary("mul", _ceil_div(code, tiling.rows, tiling.tile_rows), tiling.across)


def run_tasks(frame: TaskFrame, begin: Reg, end: Reg) -> None:
    code, tiling, rank = frame.code, _tiling(frame), frame.program.over_rank

    def span(tile: Reg, size: Reg, extent: Reg) -> tuple[Reg, Reg]:
        first = code.binary("mul", tile, size)
        return first, code.intrinsic("smin", code.binary("add", first, size), extent)

    stream, units = streaming.find(frame), code.binary("mul", tiling.rows, tiling.columns)

    def run(outer: list[Reg], first: Reg, last: Reg) -> None:
        if stream is None:
            _run_row(frame, outer, first, last)
            return
        plane = _plane(frame, [*outer, first], set())
        on, head = stream.head(plane, units, code.binary("sub", last, first))
        aligned = code.binary("add", first, head)
        with code.count(code.resize(code.invert(on), "i64"), constant(2)) as part:
            rest = code.compare("eq", part, 1)
            bounds = code.select(rest, aligned, first), code.select(rest, last, aligned)
            _run_row(frame, outer, *bounds, code.binary("and", on, rest))

    with code.count(begin, end) as task:
        across, down = code.digits(task, [tiling.across, tiling.rows])
        columns = span(across, tiling.tile_columns, tiling.columns)
        if rank == 1:
            run([], *columns)
        else:
            with code.count(*span(down, tiling.tile_rows, tiling.rows)) as row:
                extents = [frame.word(axis) for axis in range(rank - 1)]
                run(code.digits(row, extents[::-1])[::-1], *columns)
    if stream:  # nothing else orders such stores before the news that the task has ended
        with code.when(code.compare("uge", units, streaming.LEAST_BYTES // 8)):
            code.call("x86.sse.sfence", None)


def _run_row(
    frame: TaskFrame, outer: list[Reg], begin: Reg, end: Reg, streamed: Reg | None = None
) -> None:
    """Full planes run with no mask and few checks, and what is left over with both."""
    code, lanes, body = frame.code, frame.facts.lanes, frame.program.body
    if lanes > 1 and frame.facts.summaries[body].size <= control.MAX_COPIED:
        safe_end, proven = _safe_end(frame, outer, begin, end)
        length = code.binary("sub", safe_end, begin)
        middle = code.binary("add", begin, code.binary("and", length, -lanes))
        with code.count(begin, middle, lanes) as column:
            plane = _plane(frame, [*outer, column], proven)
            plane.streamed = streamed
            control.emit(plane, body.ops)
        begin = middle
    with code.count(begin, end, lanes) as column:
        plane = _plane(frame, [*outer, column], set())
        if lanes > 1:
            plane.keep_first(code.binary("sub", end, column))
        control.emit(plane, body.ops)


def _safe_end(frame: TaskFrame, outer: list[Reg], begin: Reg, end: Reg) -> tuple[Reg, set[Op]]:
    """How far along a row the checks of `position + constant` hold, and which checks those are."""
    code, proven = frame.code, set()
    for op in frame.program.body.walk():
        if op.kind != "check" or op.args[0].kind != "in_range":
            continue
        (index, extent), shift = op.args[0].args, 0
        if index.kind == "add" and index.args[1].constant is not None:
            index, shift = index.args[0], index.args[1].constant
        if index.kind != "position" or extent.kind not in ("extent", "const", "grid"):
            continue
        limit = code.resize(frame.leaf(extent), "i64")
        if index.attr < len(outer):
            inside = code.compare("ult", code.binary("add", outer[index.attr], shift), limit)
            end = code.select(inside, end, begin)
        elif shift >= 0:
            end = code.intrinsic("smin", end, code.binary("sub", limit, shift))
        else:
            continue
        proven.add(op)
    return code.intrinsic("smax", end, begin), proven


def _plane(frame: TaskFrame, position: list[Reg], proven: set[Op]) -> Plane:
    plane, index = Plane(frame, {}), element_of(frame.program.index)
    plane.proven = proven
    for axis, place in enumerate(position):
        along = plane.lanes > 1 and axis == len(position) - 1
        plane.places["position", axis] = Linear(frame.code.resize(place, index), int(along))
    return plane
