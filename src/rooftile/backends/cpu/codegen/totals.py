"""An element that all units update, as in `total[0] += v`: a reduction in registers.

Each group of tasks leaves its own part in the workspace, and the parts are combined in order at the
end. The groups depend on the launch's sizes alone, so a sum has the same bits on any threads.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.combining import locked, neutral, working_type
from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.ledger import Total, Update
from rooftile.backends.cpu.codegen.plane import Plane
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of, type_name
from rooftile.ir.analyses.atomics import form_of
from rooftile.ir.analyses.spans import Spans, within
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, f64, i32, u8

PART_BYTES = 16  # an offset and a value
_MAX_TOTALS = 32  # in a kernel. Each costs code, and so many are not in registers any more
_MAX_ALTERNATING = 2  # more totals than this hide one another's latency
_NEAR_ADDS = 16  # into one register. The error is then under 8 eps times the sum of magnitudes
_SHORT = 1 << 16  # the greatest magnitude of a short int
_UNTOUCHED = -(2**63)  # in place of an offset


def combined_lanes(plane: Plane, op: Op, dtype: DType | None = None) -> tuple[Reg, DType]:
    """An update's operand in the type that combines it, and neutral in the lanes that are off."""
    code, (how, _, given) = plane.code, Update.of(op)
    operand, dtype = plane.vector(op.args[1]), dtype or working_type(given)
    operand = plane.frame.arithmetic.cast(operand, given, dtype)
    if active := plane.active():
        operand = code.select(active, operand, starting_value(how, given, dtype, plane.lanes))
    return operand, dtype


def starting_value(how: str, given: DType, working: DType, width: int = 0) -> Reg:
    return neutral(how, given if given.kind == "b" else working, width)


def add(plane: Plane, op: Op) -> bool:
    """Put off a plane's updates, unless the kernel has too many totals."""
    frame, code = plane.frame, plane.code
    short = _adds_short_ints(plane, op)
    key = op.attr[0], Update.of(op), plane.lanes, short, form_of(op.args[0])
    if key not in frame.ledger.totals:
        if len(frame.ledger.totals) == _MAX_TOTALS:
            return False
        frame.ledger.totals[key] = _make(plane, op, short)
    total = frame.ledger.totals[key]
    operand, dtype = combined_lanes(plane, op, total.near_type)
    code.store(code.resize(plane.first(op.args[0]), "i64", True), total.offset)
    first, *others = (code.load(at, operand.element, operand.width) for at in total.near)
    new = frame.arithmetic.apply(total.update.how, dtype, first, operand)
    for at, value in zip(total.near, [*others, new], strict=True):
        code.store(value, at)
    if total.countdown:
        left, done = code.binary("sub", code.load(total.countdown, "i32"), 1), code.label()
        code.store(left, total.countdown)
        code.require(code.compare("eq", left, 0), done, likely=False)
        _carry(frame, total)
        code.enter(done)
    return True


def _adds_short_ints(plane: Plane, op: Op) -> bool:
    """Whether it adds bytes, counts or the like to 64 bits. Lanes of 32 then do for a while."""
    if op.attr[1] != "add" or not op.dtype.is_int or op.dtype.bits < 64 or plane.lanes == 1:
        return False
    return within(Spans(plane.facts.program).of(op.args[1]), (-_SHORT, _SHORT))


def _make(plane: Plane, op: Op, short: bool) -> Total:
    code, update, lanes = plane.code, Update.of(op), plane.lanes
    dtype = i32 if short else working_type(update.given)
    analysis = plane.frame.ledger.analysis(plane.facts.program)
    rounds = dtype.is_float and update.how == "add"
    alternates = dtype.is_float and len(analysis.atomics) <= _MAX_ALTERNATING

    def variables(count: int, element: str, width: int = 0) -> list[Reg]:
        return [code.alloca(type_name(element, width), lasting=True) for _ in range(count)]

    near = variables(1 + alternates, element_of(dtype), lanes)
    far = variables(short + rounds * (1 + (dtype is f64)), "i64" if short else "double", lanes)
    countdown = variables(1, "i32")[0] if far else None
    return Total(op.attr[0], update, lanes, variables(1, "i64")[0], near, dtype, far, countdown)


def clear(frame: TaskFrame, total: Total) -> None:
    frame.code.store(constant(_UNTOUCHED), total.offset)
    _clear_near(frame.code, total)
    for at in total.far:
        frame.code.store(neutral("add", _part_type(total), total.lanes), at)


def _clear_near(code: Code, total: Total) -> None:
    how, _, given = total.update
    for at in total.near:
        code.store(starting_value(how, given, total.near_type, total.lanes), at)
    if total.countdown:
        adds = _NEAR_ADDS * len(total.near) if given.is_float else i32.bounds[1] // _SHORT
        code.store(constant(adds, "i32"), total.countdown)


def _near(frame: TaskFrame, total: Total) -> Reg:
    dtype = total.near_type
    first, *others = (frame.code.load(at, element_of(dtype), total.lanes) for at in total.near)
    return frame.arithmetic.apply(total.update.how, dtype, first, *others) if others else first


def _carry(frame: TaskFrame, total: Total) -> None:
    wide = frame.arithmetic.cast(_near(frame, total), total.near_type, _part_type(total))
    _add_exactly(frame.code, total.far, wide)
    _clear_near(frame.code, total)


def _add_exactly(code: Code, sum: list[Reg], value: Reg) -> None:
    """Add to the first variable, and what that rounds away to the second, if there is one."""
    old = code.load(sum[0], value.element, value.width)
    code.store(new := code.binary("fadd" if value.is_float else "add", old, value), sum[0])
    for errors in sum[1:]:
        taken = code.binary("fsub", new, old)
        of_old = code.binary("fsub", old, code.binary("fsub", new, taken))
        error = code.binary("fadd", of_old, code.binary("fsub", value, taken))
        code.store(code.binary("fadd", code.load(errors, "double", value.width), error), errors)


def _rounded(code: Code, sum: list[Reg], dtype: DType, width: int = 0) -> Reg:
    value, *errors = (code.load(at, element_of(dtype), width) for at in sum)
    for error in errors:  # it is NaN once the sum is infinite, and would turn -0.0 into 0.0
        value = code.select(code.compare("one", error, 0), code.binary("fadd", value, error), value)
    return value


def _part_type(total: Total) -> DType:
    given = total.update.given
    return f64 if total.far and given.is_float else working_type(given)


def hand_in(frame: TaskFrame, total: Total, part: Reg) -> None:
    """Store what a group of tasks has come to."""
    code, dtype = frame.code, _part_type(total)
    if total.far:
        _carry(frame, total)
    lanes = _rounded(code, total.far, dtype, total.lanes) if total.far else _near(frame, total)
    code.store(code.load(total.offset, "i64"), part)
    value = frame.arithmetic.reduce(total.update.how, dtype, lanes)
    code.store(value, code.offset(part, 8))


def finish(frame: TaskFrame, total: Total, parts: Reg, groups: Reg, pitch: int) -> None:
    """Combine the groups' parts, which lie `pitch` bytes apart, and update the element."""
    code, (how, held, given), dtype = frame.code, total.update, _part_type(total)
    start = starting_value(how, given, dtype)
    sum = [code.variable(start) for _ in total.far or [start]]
    offset = code.variable(constant(_UNTOUCHED))
    with code.count(constant(0), groups) as group:
        part = code.offset(parts, code.binary("mul", group, pitch))
        code.store(code.intrinsic("smax", *(code.load(at, "i64") for at in (offset, part))), offset)
        value = code.load(code.offset(part, 8), start.element)
        if total.far:
            _add_exactly(code, sum, value)
        else:
            so_far = code.load(sum[0], start.element)
            code.store(frame.arithmetic.apply(how, dtype, so_far, value), sum[0])
    found = code.load(offset, "i64")
    with code.when(code.compare("ne", found, _UNTOUCHED)):
        value = _rounded(code, sum, dtype)
        at = code.offset(frame.region(total.buffer).address, found, f"i{held.bits}")
        locked(
            frame,
            Update(how, held, held if dtype is u8 and held.kind == "b" else dtype),
            at,
            [value],
        )
