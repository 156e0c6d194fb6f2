"""Handlers for loads, stores and atomics."""

from __future__ import annotations

from rooftile.backends.cuda import prelude
from rooftile.backends.cuda.expressions import (
    bitcast,
    c_type,
    cast,
    elementwise,
    from_word,
    literal,
    to_word,
    word_type,
)
from rooftile.backends.cuda.writer import Handler, Writer
from rooftile.ir.nodes import Op
from rooftile.ir.types import UNSIGNED, DType, bool_, f32, f64, u8

# By bytes: the type that moves them in one access, and the names of its 32-bit words.
_WIDE = {2: ("u16", [""]), 4: ("u32", [""]), 8: ("uint2", [".x", ".y"])}
_WIDE[16] = ("uint4", [".x", ".y", ".z", ".w"])
_NATIVE = {"add": "Add", "min": "Min", "max": "Max", "and": "And", "or": "Or", "xor": "Xor"}
_NATIVE |= {"exchange": "Exch", "cas": "CAS"}


def _stored_type(dtype: DType) -> str:
    return c_type(u8 if dtype is bool_ else dtype)  # any byte but 0 is true


def _load(w: Writer, op: Op) -> str | list[str]:
    dtype = op.dtype
    at = w.address(op.attr, op.args[0], reads=(op.type.width or 1) * dtype.itemsize)
    if op.type.width:
        return _load_wide(w, dtype, op.type.width, at)
    stored = _stored_type(dtype)
    value = f"*({stored}*){at}" if op.attr.step == dtype.itemsize else f"read_bytes<{stored}>{at}"
    return f"{w.name(op.args[2])} ? {value} : {literal(0, dtype)}" if op.args[2:] else value


def _load_wide(w: Writer, dtype: DType, width: int, at: str) -> list[str]:
    (wide, members), name = _WIDE[width * dtype.itemsize], w.fresh()
    w.line(f"const {wide} {name} = *({wide}*){at};")
    words = [name + member for member in members]
    if dtype.bits == 64:
        parts = [f"(u64){high} << 32 | {low}" for low, high in (words[:2], words[2:])]
    else:
        parts = [f"{word} >> {shift}" for word in words for shift in range(0, 32, dtype.bits)]
    return [from_word(part, dtype) for part in parts[:width]]


def _store(w: Writer, op: Op) -> None:
    value, at = op.args[2], w.address(op.attr, op.args[0])
    stored = _stored_type(value.dtype)
    if value.type.width:
        wide, _ = _WIDE[value.type.width * value.dtype.itemsize]
        words = ", ".join(_words(w.elements(value), value.dtype))
        statement = f"*({wide}*){at} = {'' if wide[1] != 'i' else f'make_{wide}'}({words});"
    elif op.attr.step == value.dtype.itemsize:
        statement = f"*({stored}*){at} = {w.name(value)};"
    else:
        statement = f"write_bytes<{stored}>({at}, {w.name(value)});"
    w.line(f"if ({w.name(op.args[3])}) {statement}" if op.args[3:] else statement)


def _words(elements: list[str], dtype: DType) -> list[str]:
    if dtype.bits == 64:
        return [f"(u32)({to_word(x, dtype, 'u64')} >> {by})" for x in elements for by in (0, 32)]
    each = 32 // dtype.bits
    parts = [
        f"{to_word(x, dtype, 'u32')} << {i % each * dtype.bits}" for i, x in enumerate(elements)
    ]
    return [" | ".join(parts[i : i + each]) for i in range(0, len(parts), each)]


def _atomic(w: Writer, op: Op) -> str:
    (buffer, how), dtype = op.attr, op.dtype
    at, operands = w.address(buffer, op.args[0]), [w.name(arg) for arg in op.args[1:]]
    element, given = f"({c_type(dtype)}*){at}", op.args[1].dtype
    if buffer.space == "local":  # no other unit sees it, and the instructions cannot reach it
        old = w.define(dtype, f"*{element}")
        w.line(f"*{element} = {_updated(how, dtype, given, old, operands)};")
        return old
    w.require(prelude.ATOMICS)
    has_instruction = given is dtype and how in _NATIVE
    if has_instruction and how == "add" and dtype in (f32, f64):
        return f"{'atomic_add_f32' if dtype is f32 else 'atomicAdd'}({element}, {operands[0]})"
    if has_instruction and dtype.bits >= 32 and (dtype.is_int or how in ("exchange", "cas")):
        native = dtype if how in ("min", "max") else UNSIGNED[dtype.bits]
        values = ", ".join(bitcast(x, dtype, native) for x in operands)
        return bitcast(f"atomic{_NATIVE[how]}(({native.name}*){at}, {values})", native, dtype)
    new = _updated(how, dtype, given, "old", operands)
    update = f"[&]({c_type(dtype)} old) {{ return {new}; }}"
    return f"atomic_update<{word_type(dtype)}>({element}, {update})"


def _updated(how: str, dtype: DType, given: DType, old: str, operands: list[str]) -> str:
    value = operands[-1]
    if how == "exchange":
        return value
    if how == "cas":
        found, expected = (to_word(x, dtype, "u64") for x in (old, operands[0]))
        return f"{found} == {expected} ? {value} : {old}"
    wide = f32 if given.is_narrow_float else given
    combined = elementwise(how, wide, _as(old, dtype, wide), _as(value, given, wide))
    return _as(f"({combined})", wide, dtype)


def _as(x: str, source: DType, to: DType) -> str:
    if source is to:
        return x
    if f32 not in (source, to) and (source.is_narrow_float or to.is_narrow_float):
        return _as(_as(x, source, f32), f32, to)
    return f"({cast(x, source, to)})"


def _lookup(w: Writer, op: Op) -> str:
    table, index = op.attr, w.name(op.args[0])
    words = ",".join(map(str, table.words.tolist()))
    w.require(f"static __device__ const u32 {table}[] = {{{words}}};\n")
    return f"(u32){index} < {len(table.words)} ? {table}[{index}] : 0"


HANDLERS: dict[str, Handler] = {
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "lookup": _lookup,
    "prefetch": lambda w, op: None,  # other planes hide a load's latency
}
