"""One update of one element, or of a vector of them: with a plain store, or locked."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.ledger import Update
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of, literal
from rooftile.ir.analyses.atomics import identity
from rooftile.ir.types import DType, f32, u8


def working_type(dtype: DType) -> DType:
    """The type in which values of `dtype` are combined."""
    return u8 if dtype.kind == "b" else f32 if dtype.is_narrow_float else dtype


def neutral(how: str, dtype: DType, width: int = 0) -> Reg:
    """The operand that changes nothing, as it is stored."""
    return literal(identity(how, dtype), u8 if dtype.kind == "b" else dtype, width)


def updated(frame: TaskFrame, update: Update, old: Reg, operands: list[Reg]) -> Reg:
    """What the update leaves where it finds `old`. Bools are bytes here."""
    code, arithmetic, (how, dtype, given) = frame.code, frame.arithmetic, update
    if how in ("exchange", "replace"):
        return operands[0]
    if how == "cas":
        same = code.compare("eq", code.as_int(old), code.as_int(operands[0]))
        return code.select(same, operands[1], old)
    held, given = (u8 if type.kind == "b" else type for type in (dtype, given))
    wide = working_type(given)
    sides = arithmetic.cast(old, held, wide), arithmetic.cast(operands[0], given, wide)
    new = arithmetic.cast(arithmetic.apply(how, wide, *sides), wide, dtype)
    return code.resize(new, "i8") if dtype.kind == "b" else new


def plainly(frame: TaskFrame, update: Update, at: Reg, operands: list[Reg], tag: str) -> Reg:
    """Update as many neighbours as the operands have elements, and give the old ones."""
    code, tag = frame.code, f", align {update.dtype.itemsize}{tag}"
    old = code.load(at, _stored(update.dtype), operands[0].width, tag)
    code.store(updated(frame, update, old, operands), at, tag)
    return old


def masked(
    frame: TaskFrame, update: Update, at: Reg, operands: list[Reg], mask: Reg, tag: str
) -> Reg:
    """As `plainly`, for the neighbours that `mask` names."""
    code, zero = frame.code, constant(0, _stored(update.dtype), mask.width)
    old = code.masked_load(at, mask, zero, tag)
    new = updated(frame, update, old, operands)
    code.call(f"masked.store.{zero.suffix}.p0", None, new, at, mask, tag=tag)
    return old


def locked(frame: TaskFrame, update: Update, at: Reg, operands: list[Reg], tag: str = "") -> Reg:
    code, (how, dtype, given) = frame.code, update
    element, bits = _stored(dtype), f"i{dtype.bits}"

    def swap(expected: Reg, new: Reg) -> Reg:
        both = f"{code.as_int(expected)}, {code.as_int(new)}"
        pair = code.value(f"cmpxchg {at}, {both} monotonic monotonic{tag}", f"{{{bits}, i1}}")
        return code.value(f"extractvalue {pair}, 0", bits)

    if how == "cas":
        found = swap(*operands)
    elif how == "exchange" or (given is dtype and how != "mul" and not dtype.is_float):
        unsigned = "u" if how in ("min", "max") and dtype.kind != "i" else ""
        opcode = "xchg" if how == "exchange" else unsigned + how
        operand = code.as_int(operands[0])
        found = code.value(f"atomicrmw {opcode} {at}, {operand} monotonic{tag}", bits)
    else:
        retry, how_loaded = code.label(), f"monotonic, align {dtype.itemsize}{tag}"
        guess = code.variable(code.value(f"load atomic {bits}, {at} {how_loaded}", bits))
        code.enter(retry)
        seen = code.load(guess, bits)
        found = swap(seen, updated(frame, update, code.convert("bitcast", seen, element), operands))
        code.store(found, guess)
        code.require(code.compare("eq", found, seen), retry)
    return code.convert("bitcast", found, element)


def locking_function(frame: TaskFrame, name: str, update: Update) -> str:
    """For each bit of `lanes`, it updates `count` neighbours, by operands `pitch` apart."""
    code, element, given = frame.code, _stored(update.dtype), _stored(update.given)
    base, offsets, rows = (Reg(f"%{word}", "ptr") for word in ("base", "offsets", "rows"))
    lanes, count, pitch = (Reg(f"%{word}", "i64") for word in ("lanes", "count", "pitch"))
    pending, head = code.variable(lanes), code.label()
    code.enter(head)
    bits = code.load(pending, "i64")
    lane = code.intrinsic("cttz", bits, constant(True, "i1"))
    first = code.offset(base, code.load(code.offset(offsets, lane, "i64"), "i64"), element)
    row = code.offset(rows, code.binary("mul", lane, pitch), given)
    with code.count(constant(0), count) as index:
        operand = code.load(code.offset(row, index, given), given)
        locked(frame, update, code.offset(first, index, element), [operand])
    code.store(rest := code.binary("and", bits, code.binary("sub", bits, 1)), pending)
    code.require(code.compare("eq", rest, 0), head)
    code.do("ret void")
    parameters = ", ".join(map(str, (base, offsets, rows, lanes, count, pitch)))
    # It keeps its caller's registers, which the plain way beside the call then need not spill.
    return code.function(f"internal preserve_mostcc void {name}({parameters}) noinline")


def _stored(dtype: DType) -> str:
    return "i8" if dtype.kind == "b" else element_of(dtype)
