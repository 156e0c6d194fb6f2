"""Atomics, one lane after another, and the private totals that keep threads from contending."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rooftile.backends.cpu.codegen import memory
from rooftile.backends.cpu.codegen.arithmetic import native_casts
from rooftile.backends.cpu.codegen.frame import Tally, TaskFrame
from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of, type_name
from rooftile.errors import CompileError
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.types import DType, bf16, f32, u8

_TALLY_ELEMENTS = 4096


class _Update(NamedTuple):
    how: str
    dtype: DType
    given: DType  # the type of its operand


def atomic(plane: Plane, op: Op) -> Value:
    frame, code, (buffer, how) = plane.frame, plane.code, op.attr
    if how == "replace" and plane.lanes > 1:
        return memory.replace_elements(plane, op)
    _refuse_unsupported(frame, op)
    element, width = memory.stored_element(buffer), plane.lanes * (plane.lanes > 1)
    offsets = memory.offsets_of(plane, buffer, op.args[0])
    values = [plane[arg] for arg in op.args[1:]]
    values = [value if isinstance(value, Linear) else plane.vector(value) for value in values]
    update = _Update(how, op.dtype, op.args[1].dtype)
    results = code.alloca(type_name(element, width))

    def apply(lane: Reg | int, locked: bool, tally: Tally | None) -> None:
        offset = plane.lane_of(offsets, lane)
        operands = [plane.lane_of(value, lane) for value in values]
        operands = [code.resize(x, "i8") if x.element == "i1" else x for x in operands]
        region = tally.region if tally else frame.region(buffer)
        at = code.offset(plane.own(region), offset, element)
        if locked:
            old = _locked(frame, update, at, operands)
        else:
            old = code.load(at, element, 0, region.tag)
            code.store(_updated(frame, update, old, operands), at, region.tag)
        if op in plane.facts.used:
            code.store(
                code.insert(code.load(results, element, width), old, lane) if width else old,
                results,
            )

    def run(locked: bool, tally: Tally | None = None) -> Callable[[], None]:
        return lambda: plane.each_lane(lambda lane: apply(lane, locked, tally), not locked)

    if tally := frame.tallies.get(buffer):
        code.choose(tally.enabled, run(False, tally), run(True))
    else:
        run(buffer.space == "global" and how != "replace")()  # one thread runs a whole cube
    old = code.load(results, element, width)
    old = code.compare("ne", old, 0) if op.dtype.kind == "b" else old
    return old if width else Linear(old)


def _refuse_unsupported(frame: TaskFrame, op: Op) -> None:
    buffer, how = op.attr
    where = f"\n{op.site}" if op.site else ""
    if buffer.step != op.dtype.itemsize:
        raise CompileError(
            f"an atomic needs aligned elements, and those of `{buffer.name}` are not. "
            f"Pass a copy of the array.{where}"
        )
    convertible = op.dtype in {bf16, *native_casts(frame.machine)}
    if op.dtype.is_narrow_float and how not in ("exchange", "replace", "cas") and not convertible:
        raise CompileError(f"this CPU has no atomic {how} of {op.dtype}. Use an f32 array.{where}")


def _updated(frame: TaskFrame, update: _Update, old: Reg, operands: list[Reg]) -> Reg:
    code, arithmetic, (how, dtype, given) = frame.code, frame.arithmetic, update
    if how in ("exchange", "replace"):
        return operands[0]
    if how == "cas":
        same = code.compare("eq", code.as_int(old), code.as_int(operands[0]))
        return code.select(same, operands[1], old)
    held, given = (u8 if type.kind == "b" else type for type in (dtype, given))
    wide = f32 if given.is_narrow_float else given
    sides = arithmetic.cast(old, held, wide), arithmetic.cast(operands[0], given, wide)
    new = arithmetic.cast(arithmetic.apply(how, wide, *sides), wide, dtype)
    return code.resize(new, "i8") if dtype.kind == "b" else new


def _locked(frame: TaskFrame, update: _Update, at: Reg, operands: list[Reg]) -> Reg:
    code, (how, dtype, given) = frame.code, update
    element, bits = "i8" if dtype.kind == "b" else element_of(dtype), f"i{dtype.bits}"

    def swap(expected: Reg, new: Reg) -> Reg:
        both = f"{code.as_int(expected)}, {code.as_int(new)}"
        pair = code.value(f"cmpxchg {at}, {both} monotonic monotonic", f"{{{bits}, i1}}")
        return code.value(f"extractvalue {pair}, 0", bits)

    if how == "cas":
        found = swap(*operands)
    elif how == "exchange" or (given is dtype and how != "mul" and not dtype.is_float):
        unsigned = "u" if how in ("min", "max") and dtype.kind != "i" else ""
        opcode = "xchg" if how == "exchange" else unsigned + how
        found = code.value(f"atomicrmw {opcode} {at}, {code.as_int(operands[0])} monotonic", bits)
    else:
        retry = code.label()
        first = code.value(f"load atomic {bits}, {at} monotonic, align {dtype.itemsize}", bits)
        guess = code.variable(first)
        code.enter(retry)
        seen = code.load(guess, bits)
        found = swap(
            seen, _updated(frame, update, code.convert("bitcast", seen, element), operands)
        )
        code.store(found, guess)
        code.require(code.compare("eq", found, seen), retry)
    return code.convert("bitcast", found, element)


def tallied_buffers(frame: TaskFrame) -> list[Buffer]:
    """The dense int arrays that the kernel only adds to, never looking at what they held.

    Atomics are relaxed and no cube may wait for another, so those adds can all be put off.
    """
    only_added: dict[Buffer, bool] = {}
    for op in frame.program.body.walk():
        if op.kind == "atomic":
            adds = op.attr[1] == "add" and op.args[1].dtype is op.dtype
            blind = adds and op not in frame.facts.used
            only_added[op.attr[0]] = blind and only_added.get(op.attr[0], True)
        elif op.kind in ("load", "store"):
            only_added[op.attr] = False
    return [
        buffer
        for buffer, added in only_added.items()
        if added and buffer.space == "global" and buffer.dtype.is_int
        if buffer.unit_strides in ((), (True,))
    ]


def open_tallies(frame: TaskFrame) -> None:
    code = frame.code
    for buffer in tallied_buffers(frame):
        low, high = _bounds(frame, buffer)
        enabled = code.compare("ule", _length(frame, buffer), _TALLY_ELEMENTS)
        for other in frame.program.params:
            if isinstance(other, Buffer) and other is not buffer:
                other_low, other_high = _bounds(frame, other)
                below, above = (
                    code.compare("ule", other_high, low),
                    code.compare("ule", high, other_low),
                )
                enabled = code.binary("and", enabled, code.binary("or", below, above))
        region = frame.reserve(_TALLY_ELEMENTS * buffer.dtype.itemsize)
        with code.when(enabled):
            code.clear(region.address, code.binary("sub", high, low))
        frame.tallies[buffer] = Tally(enabled, region)


def flush_tallies(frame: TaskFrame) -> None:
    code = frame.code
    for buffer, tally in frame.tallies.items():
        element = memory.stored_element(buffer)
        with code.when(tally.enabled), code.count(constant(0), _length(frame, buffer)) as index:
            total = code.load(code.offset(tally.region.address, index, element), element)
            with code.when(code.compare("ne", total, 0)):
                at = code.offset(frame.region(buffer).address, index, element)
                _locked(frame, _Update("add", buffer.dtype, buffer.dtype), at, [total])


def _length(frame: TaskFrame, buffer: Buffer) -> Reg:
    return frame.extent(buffer, 0) if buffer.ndim else constant(1)


def _bounds(frame: TaskFrame, buffer: Buffer) -> tuple[Reg, Reg]:
    """The first address of an array's bytes, and the one past its last."""
    code = frame.code
    low = code.convert("ptrtoint", frame.region(buffer).address, "i64")
    high = code.binary("add", low, buffer.dtype.itemsize)
    for axis, unit in enumerate(buffer.unit_strides):
        last = code.binary("sub", frame.extent(buffer, axis), 1)
        reach = code.binary(
            "mul", last, buffer.dtype.itemsize if unit else frame.byte_stride(buffer, axis)
        )
        low = code.binary("add", low, code.intrinsic("smin", reach, constant(0)))
        high = code.binary("add", high, code.intrinsic("smax", reach, constant(0)))
    return low, high
