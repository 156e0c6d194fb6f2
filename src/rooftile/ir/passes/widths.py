"""Computes on ints in the fewest bits that their ranges need, so that a register holds more.

Narrowness only spreads forward from narrow values, such as loaded bytes: nothing is truncated to
get it. The wide value stays behind as a cast, which is dead unless something needs it.
"""

from __future__ import annotations

from collections.abc import Callable

from rooftile.ir.analyses.intervals import INTERVALS, Range, hull
from rooftile.ir.analyses.ranges import Ranges
from rooftile.ir.analyses.spans import within
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.types import DType, i8, i16, i32, u8, u16, u32

_NARROW = (u8, i8, i16, u16, i32)
_COMPARISONS = ("eq", "ne", "lt", "le")
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "and", "or", "xor", "select"}
    | {"floordiv", "mod", "shl", "shr"}
)
_NOT_ON_BYTES = ("mul", "floordiv", "mod", "shl", "shr")  # x86 has no such instructions


def narrow_ints(program: Program, irregular: Callable[[Op], bool]) -> None:
    """Narrow the ops that are `irregular`, which the back end computes once for each unit."""
    ops = list(program.body.walk())
    if not any(irregular(op) and _source(op) is not op for op in ops):
        return
    ranges, needs = Ranges(program), dict[Op, Range]()
    for op in ranges.walk():
        if op.kind in (*_ARITHMETIC, *_COMPARISONS, "for") and op.args[-1].dtype.is_int:
            operands = [ranges.of(arg) for arg in op.args]
            result = INTERVALS[op.kind](*operands) if op.kind in _ARITHMETIC else operands[-1]
            if result or op.kind in ("and", "or", "xor"):  # which fit wherever their operands do
                needs[op] = hull(result or operands[-1], *operands[op.kind == "select" :])
    varying = {op: [irregular(arg) for arg in op.args] for op in ops}
    counters: dict[Op, DType] = {}

    def rule(b: Builder, op: Op) -> Op:
        if op.block is None:
            return op
        op.args = tuple([b.cast(arg, counters[arg]) if arg in counters else arg for arg in op.args])
        if op.kind == "in_range" and varying[op] == [True, False]:
            return _in_range(b, op)
        dtype = _narrowest(op, needs[op], varying[op]) if op in needs else None
        if dtype is None:
            folded = rebuild(b, op) if op.kind == "cast" else op
            return op if folded in counters else folded  # a bare counter would be widened again
        args = [b.cast(arg, dtype) if arg.dtype.is_int else arg for arg in op.args]
        if op.kind == "for":
            counters[op], op.type, op.args = op.dtype, dtype.scalar, tuple(args)
            return op
        return b.cast(b.select(*args) if op.kind == "select" else b.apply(op.kind, *args), op.dtype)

    rewrite(program, rule)
    remove_dead_code(program)


def _source(op: Op) -> Op:
    """The narrower int or bool whose value `op` has, or else `op`."""
    if op.kind != "cast" or not op.dtype.is_int or op.args[0].dtype.is_float:
        return op
    source = op.args[0]
    widened = source.dtype.bits < op.dtype.bits and within(source.dtype.bounds, op.dtype.bounds)
    return source if widened else op


def _narrowest(op: Op, needed: Range, varying: list[bool]) -> DType | None:
    pairs = zip(op.args, varying, strict=True)
    sources = [_source(arg).dtype for arg, varies in pairs if varies and arg.dtype.is_int]
    if not any(source.is_int for source in sources):
        return None
    least = max(source.bits for source in sources)
    least = max(least, 32 if op.kind == "for" else 16 if op.kind in _NOT_ON_BYTES else 8)
    usable = (dtype for dtype in _NARROW if least <= dtype.bits < op.args[-1].dtype.bits)
    return next((dtype for dtype in usable if within(needed, dtype.bounds)), None)


def _in_range(b: Builder, op: Op) -> Op:
    """An index that was loaded in 32 bits is checked in 32, whatever the extent."""
    index, extent = _source(op.args[0]), op.args[1]
    if extent.dtype.bits <= 32 or not within(index.dtype.bounds, i32.bounds):
        return op
    limit = b.apply("min", extent, b.const(1 << 31, extent.type))
    return b.apply("lt", b.cast(b.cast(index, i32), u32), b.cast(limit, u32))
