"""Calls back to the host: failed checks and prints. And the flag that stops a launch."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.expressions import as_condition
from rooftile.backends.cpu.codegen.frame import CONTEXT, TaskFrame
from rooftile.backends.cpu.codegen.plane import Plane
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
        if condition.every:
            unsure = code.label()
            code.require(condition.every, unsure, likely=True)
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
