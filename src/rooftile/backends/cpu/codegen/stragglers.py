"""The last lanes of an uneven loop finish it one at a time, once that costs less than a plane.

So one long row, or one slow point, never makes a plane slower than its units alone would be.
"""

from __future__ import annotations

from collections.abc import Callable

from rooftile.backends.cpu.codegen.plane import BreakTarget, Cell, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, constant
from rooftile.ir.nodes import Op


def finish(plane: Plane, loop: Op, end: str, rest_of_loop: Callable[[Plane], None]) -> None:
    """Call at the start of a pass. If few lanes are on, they run `rest_of_loop` and go to `end`.

    The value of a `for` is its counter's by then.
    """
    code, facts, active = plane.code, plane.facts, plane.active()
    if loop not in facts.fewest_lanes or not active:
        return
    assert facts.alone
    ops = list(loop.blocks[0].walk())
    used = dict.fromkeys(arg for op in (loop, *ops) for arg in op.args)
    outer = [op for op in (*used, loop) if op in plane.values and op not in set(ops)]
    slots = list(dict.fromkeys(op.attr for op in ops if op.kind in ("get", "set")))
    written = {op.attr for op in ops if op.kind == "set"}

    def run(lane: Reg | int) -> None:
        def own(value: Value) -> Linear:
            return Linear(plane.lane_of(value, lane))

        def put(cell: Cell, value: Reg) -> None:
            plane.write(cell, code.insert(plane.vector(plane.read(cell)), value, lane))

        unit = Plane(plane.frame, {key: own(at) for key, at in plane.places.items()}, facts.alone)
        unit.values = {op: own(value) for op, value in values.items()}
        unit.host = plane.lanes, lane if isinstance(lane, Reg) else constant(lane)
        unit.exits = {label: BreakTarget(code.label()) for label in facts.escapes(loop)}
        exits, done = dict(unit.exits), code.label()
        for slot in slots:
            unit.write(unit.slot(slot), own(plane.read(plane.slot(slot))))
        rest_of_loop(unit)
        for label, target in exits.items():
            code.jump(done, target.label)
            gone = plane.exits[label].gone
            assert gone
            mask = code.load(gone, plane.mask_element, plane.lanes)
            code.store(code.insert(mask, constant(-1, mask.element), lane), gone)
        code.enter(done)
        for slot in slots:  # one that lanes agree on is not read again
            if slot in written and not isinstance(facts.slot_strides[slot], int):
                final = unit.read(unit.slot(slot))
                put(plane.slot(slot), unit.lane_of(final, 0))

    count = code.resize(code.intrinsic("ctpop", code.bitmask(active)), "i32")
    few, enough = code.label(), code.label()
    code.require(code.compare("uge", count, facts.fewest_lanes[loop]), few, likely=True)
    code.jump(enough, few)
    values = {op: x if isinstance(x := plane[op], Linear) else plane.vector(x) for op in outer}
    plane.each_lane(run)
    code.jump(end, enough)
