"""Calls back to the host: failed checks and prints. And the flag that stops a launch."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.expressions import as_condition
from rooftile.backends.cpu.codegen.frame import CONTEXT, TaskFrame
from rooftile.backends.cpu.codegen.plane import Linear, Plane
from rooftile.backends.cpu.codegen.text import Reg
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.nodes import Op

_PRINT, _FAIL, _STOP = range(3)  # words of the context
_SCALAR_CHECK_EFFORT = 20  # LLVM tries to prove each from all the others


def check(plane: Plane, op: Op) -> None:
    code = plane.code
    passed, doubtful = code.label(), code.label()
    lane: Reg | int = 0
    if uniform := plane.uniform(op.args[0]):
        code.effort += _SCALAR_CHECK_EFFORT
        code.require(uniform, doubtful, likely=True)
        code.jump(passed, doubtful)
        if active := plane.active():  # the fields may differ between lanes
            lane = plane.lowest(code.bitmask(active))
    else:
        condition = as_condition(plane, plane[op.args[0]])
        if every := _at_short_ends(plane, op.args[0]) or condition.every:
            unsure = code.label()
            code.require(every, unsure, likely=True)
            code.jump(passed, unsure)
        failing = code.invert(condition.compute())
        if active := plane.active():
            failing = code.binary("and", failing, active)
        bits = code.bitmask(failing)
        code.require(code.compare("eq", bits, 0), doubtful, likely=True)
        code.jump(passed, doubtful)
        lane = plane.lowest(bits)
    _report(plane, _FAIL, op.attr, op.args[1:], lane)
    code.jump(plane.frame.failed, passed)


def _at_short_ends(plane: Plane, test: Op) -> Reg | None:
    """A bounds test of the lanes that are on at the end of a row, where the others would fail."""
    if test.kind != "in_range" or not plane.is_cut_short:
        return None
    if not all(arg.block is None or arg in plane.values for arg in test.args):
        return None
    index, extent, dtype = plane[test.args[0]], plane.uniform(test.args[1]), test.args[0].dtype
    if not (extent and isinstance(index, Linear) and isinstance(index.stride, int)):
        return None
    if abs(index.stride) * plane.lanes >= 1 << dtype.bits - 2:  # it might wrap between the ends
        return None
    ends = index.base, plane.lane_of(index, plane.last_lane())
    tests = (plane.frame.arithmetic.apply("in_range", dtype, end, extent) for end in ends)
    return plane.code.binary("and", *tests)


def print_(plane: Plane, op: Op) -> None:
    plane.each_lane(lambda lane: _report(plane, _PRINT, op.attr, op.args, lane))


def _report(
    plane: Plane, callback: int, message: int, fields: tuple[Op, ...], lane: Reg | int
) -> None:
    code, frame = plane.code, plane.frame
    words = frame.report_words = frame.report_words or code.alloca(f"[{MAX_FIELDS} x i64]")
    for index, field in enumerate(fields):
        bits = code.as_int(plane.lane_of(plane[field], lane))
        code.store(code.resize(bits, "i64"), code.offset(words, 8 * index))
    function = code.load(code.offset(CONTEXT, 8 * callback), "ptr")
    code.do(f"call void {function.name}({CONTEXT}, i64 {message}, {words}) cold")


def poll(frame: TaskFrame) -> None:
    """Give up if the launch has been stopped."""
    code = frame.code
    flag = code.value(f"load volatile i32, {frame.word(_STOP, 'ptr', CONTEXT)}", "i32")
    code.require(code.compare("eq", flag, 0), frame.failed, likely=True)
