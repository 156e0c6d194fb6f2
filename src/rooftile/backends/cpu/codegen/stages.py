"""Units that walk along rows of their own, as in `for d in range(n): total += x[i, d]`.

A stretch of each lane's row is transposed into a stage, so that a pass of the loop reads one
vector. Stores collect in a stage likewise. Each unit's arithmetic keeps its order.
"""

from __future__ import annotations

from functools import reduce

from rooftile.backends.cpu.codegen.facts import Stage
from rooftile.backends.cpu.codegen.frame import StageState, TaskFrame
from rooftile.backends.cpu.codegen.plane import Plane
from rooftile.backends.cpu.codegen.text import Code, Reg, constant
from rooftile.ir.nodes import Buffer, Op

# Bytes of each lane's row.
_STRETCH = 256
_REREAD_STRETCH = 2048
_BLOCK = 16  # that one load takes, and within which shuffles are cheap
_PARAMETERS = tuple(
    Reg(f"%{name}", element)
    for element, names in (("ptr", "array offsets stage"), ("i64", "count lowest highest"))
    for name in names.split()
)


def _state(plane: Plane, stage: Stage) -> StageState:
    frame, code = plane.frame, plane.code
    if stage not in frame.stages:
        size = stage.buffer.dtype.itemsize
        stretch = _REREAD_STRETCH if stage.is_reread else _STRETCH
        frame.stages[stage] = StageState(
            frame.reserve(stretch * plane.lanes),
            stretch // size,
            code.alloca(f"[{plane.lanes} x i64], align 64"),
            *(code.alloca("i64", lasting=True) for _ in range(2)),
        )
    return frame.stages[stage]


def empty(plane: Plane, loop: Op | None) -> None:
    """Call before a loop. With None, when the plane lies in another column than the last."""
    for stage in dict.fromkeys(plane.facts.stages.values()):
        if stage.emptied_by is loop:
            state = _state(plane, stage)
            for variable in (state.first, state.room):
                plane.code.store(constant(0), variable)


def load(plane: Plane, op: Op, element: str) -> Reg:
    code, stage = plane.code, plane.facts.stages[op]
    state, skipped = _state(plane, stage), stage.shifts[op] - min(stage.shifts.values())
    terms = (
        reduce(lambda a, b: code.binary("mul", a, b), map(plane.first, product), constant(factor))
        for product, factor in stage.shared.terms.items()
    )
    place = reduce(lambda a, b: code.binary("add", a, b), terms)

    def held() -> Reg:
        return code.binary("sub", place, code.load(state.first, "i64"))

    def refill() -> None:
        room = _reach(plane, stage, state.capacity - stage.spread)
        behind = code.binary("sub", room, 1) if stage.rate < 0 else constant(0)
        code.store(code.binary("sub", place, behind), state.first)
        code.store(room, state.room)
        back = code.binary("add", behind, skipped)
        _transpose(plane, op, state, back, code.binary("add", room, stage.spread))

    code.choose(code.compare("ult", held(), code.load(state.room, "i64")), lambda: None, refill)
    at = _row(plane, state, code.binary("add", held(), skipped), element)
    return code.load(at, element, plane.lanes, f", align 1{state.area.tag}")


def _reach(plane: Plane, stage: Stage, most: int) -> Reg:
    """How many elements lie from this pass's to the last pass's, up to `most`."""
    code, loop = plane.code, stage.loop
    rising, stop = loop.args[2].constant > 0, plane.uniform(loop.args[1])
    counter = plane.first(loop)
    if stop is None:
        stops, active = plane.vector(loop.args[1]), plane.active()
        stops = code.select(active, stops, code.splat(counter, plane.lanes)) if active else stops
        stop = plane.frame.arithmetic.reduce("max" if rising else "min", loop.dtype, stops)
    passes = code.binary("sub", *((stop, counter) if rising else (counter, stop)))
    later = code.intrinsic(
        "umin", code.resize(code.binary("sub", passes, 1), "i64"), constant(most)
    )
    reach = code.binary("add", code.binary("mul", later, abs(stage.rate)), 1)
    return code.intrinsic("umin", reach, constant(most))


def store(plane: Plane, op: Op, value: Reg) -> None:
    """Every lane is on, and every pass of the loop stores."""
    code, stage = plane.code, plane.facts.stages[op]
    state, (start, stop) = _state(plane, stage), map(plane.first, stage.loop.args[:2])
    counter, last = plane.first(stage.loop), state.capacity - 1
    place = code.binary("and", code.resize(code.binary("sub", counter, start), "i64"), last)
    code.store(value, _row(plane, state, place, value.element), f", align 1{state.area.tag}")
    more = code.compare("ne", code.binary("add", counter, 1), stop)
    code.choose(
        code.binary("and", more, code.compare("ne", place, last)),
        lambda: None,
        lambda: _transpose(plane, op, state, place, code.binary("add", place, 1)),
    )


def _row(plane: Plane, state: StageState, place: Reg, element: str) -> Reg:
    return plane.code.offset(
        state.area.address, plane.code.binary("mul", place, plane.lanes), element
    )


def _transpose(plane: Plane, op: Op, state: StageState, back: Reg, count: Reg) -> None:
    """Move `count` elements of each lane's row, from `back` before the one that `op` names."""
    code, frame, buffer = plane.code, plane.frame, op.attr
    offsets = code.binary("sub", plane.vector(op.args[0]), code.splat(back, plane.lanes))
    offsets = code.value(f"freeze {offsets}", "i64", plane.lanes)  # a lane may be off
    code.store(offsets, state.offsets, ", align 8")
    args = frame.region(buffer).address, state.offsets, state.area.address, count
    name = f"@stage.{op.kind}.{buffer.dtype.bits}.{plane.lanes}"
    if name not in code.declarations.intrinsics:
        mover = _Mover(frame, buffer, plane.lanes, op.kind == "load")
        code.declarations.intrinsics[name] = mover.function(name)
    code.do(f"call void {name}({', '.join(map(str, (*args, *frame.offset_range(buffer))))})")


class _Mover:
    """The function that moves elements between rows and a stage.

    A load takes any offsets, since checks come later: it reads only between the array's lowest
    and highest elements. A store is given the very elements to write.
    """

    def __init__(self, frame: TaskFrame, buffer: Buffer, lanes: int, loads: bool) -> None:
        self.code, self.lanes, self.loads = Code(frame.code.declarations), lanes, loads
        size = buffer.dtype.itemsize
        self.element = {4: "float", 8: "double"}.get(size, f"i{8 * size}")
        self.side = min(_BLOCK // size, lanes)  # of the squares that are transposed
        self.group = max(self.side, min(frame.machine.vector_bytes // size, lanes))

    def function(self, name: str) -> str:
        code, (_, offsets, _, count, lowest, highest) = self.code, _PARAMETERS
        if self.loads:
            padded = code.intrinsic("umax", count, constant(self.side))
            last = code.binary("sub", highest, code.binary("sub", padded, 1))
            starts = code.load(offsets, "i64", self.lanes, ", align 8")
            above = code.compare("sge", starts, code.splat(lowest, self.lanes))
            below = code.compare("sle", starts, code.splat(last, self.lanes))
            whole = code.all(code.binary("and", above, below))
        else:
            padded, whole = count, code.compare("uge", count, self.side)
        code.choose(whole, lambda: self._in_squares(padded), self._one_by_one)
        code.do("ret void")
        parameters = ", ".join(map(str, _PARAMETERS))
        return code.function(f"internal void {name}({parameters}) noinline")

    def _start(self, lane: Reg) -> Reg:
        return self.code.load(self.code.offset(_PARAMETERS[1], lane, "i64"), "i64")

    def _staged(self, place: Reg, lane: Reg) -> Reg:
        code = self.code
        offset = code.binary("add", code.binary("mul", place, self.lanes), lane)
        return code.offset(_PARAMETERS[2], offset, self.element)

    def _one_by_one(self) -> None:
        code, (array, _, _, count, lowest, highest) = self.code, _PARAMETERS
        with code.count(constant(0), constant(self.lanes)) as lane:
            start = self._start(lane)
            with code.count(constant(0), count) as place:
                offset = code.binary("add", start, place)
                if self.loads:
                    offset = code.intrinsic("smax", code.intrinsic("smin", offset, highest), lowest)
                ends = code.offset(array, offset, self.element), self._staged(place, lane)
                source, target = ends if self.loads else ends[::-1]
                code.store(code.load(source, self.element), target)

    def _in_squares(self, count: Reg) -> None:
        """The last square overlaps the one before it."""
        code, side, element, loose = self.code, self.side, self.element, ", align 1"
        with code.count(constant(0), constant(self.lanes), self.group) as first:
            starts = [self._start(code.binary("add", first, lane)) for lane in range(self.group)]
            rows = [code.offset(_PARAMETERS[0], start, element) for start in starts]
            with code.count(constant(0), count, side) as place:
                place = code.intrinsic("umin", place, code.binary("sub", count, side))
                parts = [code.offset(row, place, element) for row in rows]
                staged = [self._staged(code.binary("add", place, k), first) for k in range(side)]
                if self.loads:
                    loaded = [code.load(part, element, side, loose) for part in parts]
                    vectors = code.transposed([code.join(loaded[k::side]) for k in range(side)])
                    for vector, at in zip(vectors, staged, strict=True):
                        code.store(vector, at, loose)
                else:
                    vectors = code.transposed(
                        [code.load(at, element, self.group, loose) for at in staged]
                    )
                    for lane, at in enumerate(parts):
                        vector, begin = vectors[lane % side], lane - lane % side
                        part = code.shuffle(vector, vector, range(begin, begin + side))
                        code.store(part, at, loose)
