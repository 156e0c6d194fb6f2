"""Moves 64-bit index arithmetic to 32 bits, for devices whose sizes and offsets all fit there.

Each 64-bit value gets a twin that holds its low half. An address needs only that, and so does any
use at which the value provably fits. What nothing else needs of the 64-bit code ends up dead.
"""

from __future__ import annotations

from collections.abc import Callable

from rooftile.ir.analyses.ranges import Ranges, slot_ranges
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import TOUCHES, Op, Program, Slot
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.types import i32, i64

_SIZES = ("extent", "stride", "grid", "position", "cube", "plane", "lane")
# The low half of the result depends on the operands' low halves alone.
_MODULAR = frozenset(
    {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "select"}
    | {"splat", "pack", "extract", "permute"}
)
# The result is the same in 32 bits, if the operands fit.
_EXACT = ("min", "max", "abs", "floordiv", "mod", "shr", "eq", "ne", "lt", "le", "in_range")
_ADDRESSES = {"load": (0, 1), "store": (0, 1), "atomic": (0,), "prefetch": (0,)}
_INDICES = {**_ADDRESSES, "plane_shuffle": (1,)}
_GREATEST = i32.bounds[1]


def narrow_index(
    program: Program, greatest: Callable[[Op], int | None], most_int: int | None
) -> None:
    """Make i32 the index type.

    Every launch keeps these bounds, unless they are None: a size is at most `greatest(leaf)`, and
    an i64 argument at most `most_int` away from 0.
    """
    if most_int is not None:
        _bound_int_arguments(program, most_int)
    bounds = _retype_leaves(program, greatest)
    ranges = Ranges(program, slot_ranges(program))
    fitting = {
        op: [_is_wide(arg) and max(map(abs, ranges.of(arg))) <= _GREATEST for arg in op.args]
        for op in ranges.walk()
        if any(map(_is_wide, (op, *op.args)))
    }
    rewrite(program, _Narrower(fitting, bounds).rule)
    remove_dead_code(program)


def _bound_int_arguments(program: Program, most: int) -> None:
    """So that loops and masks on them work in 32 bits."""

    def rule(b: Builder, op: Op) -> Op:
        if op.kind != "arg" or op.dtype is not i64:
            return op
        low = b.apply("max", b.cast(op, i32), b.const(-most, i32))
        return b.cast(b.apply("min", low, b.const(most, i32)), i64)

    rewrite(program, rule)


def _retype_leaves(program: Program, greatest: Callable[[Op], int | None]) -> set[Op]:
    """Gives the `min` ops that tell the ranges of each bound, and change no value."""
    bounds = set()

    def rule(b: Builder, op: Op) -> Op:
        if op.kind not in _SIZES:
            return op
        leaf = b.leaf(op.kind, op.attr, i32)
        if (bound := greatest(op)) is not None:
            leaf = b.apply("min", leaf, b.const(bound, i32))
            bounds.add(leaf)
        return b.cast(leaf, i64)

    program.index = i32
    rewrite(program, rule)
    return bounds


def _is_wide(op: Op) -> bool:
    return op.dtype.is_int and op.dtype.bits == 64


class _Narrower:
    def __init__(self, fitting: dict[Op, list[bool]], bounds: set[Op]) -> None:
        self.fitting = fitting
        self.bounds = bounds
        self.lows: dict[Op, Op] = {}
        self.slots: dict[Slot, Slot] = {}
        self.dtypes = {op: [arg.dtype for arg in op.args] for op in fitting}

    def low(self, b: Builder, value: Op) -> Op:
        return (self.lows.get(value) or b.cast(value, i32)) if _is_wide(value) else value

    def rule(self, b: Builder, op: Op) -> Op:
        if op in self.bounds:
            return op.args[0]
        fits = self.fitting.get(op)
        if fits is None:
            return op
        wide = list(map(b.cast, op.args, self.dtypes[op]))  # a loop may count in 32 bits by now
        lows = [self.low(b, arg) for arg in wide]
        all_fit = all(fit for arg, fit in zip(wide, fits, strict=True) if _is_wide(arg))
        if op.kind in _EXACT and all_fit:
            return b.cast(b.apply(op.kind, *lows), op.dtype)
        if op.kind == "cast" and not _is_wide(op) and (all_fit or op.dtype.is_int):
            return b.cast(lows[0], op.dtype)
        if op.kind == "for" and all_fit:
            op.type, op.args = i32.scalar, tuple(lows)
            return op

        indices = _INDICES.get(op.kind, range(len(wide)) if op.kind in TOUCHES else ())
        op.args = tuple(
            low if i in indices else b.cast(low, arg.dtype) if fit else arg
            for i, (arg, low, fit) in enumerate(zip(wide, lows, fits, strict=True))
        )
        if op.kind == "set":
            b.set(self.twin(op.attr), lows[0])
        elif op.kind == "get":
            self.lows[op] = b.get(self.twin(op.attr))
        elif op.kind in _MODULAR or (op.kind == "shl" and fits[1]):
            self.lows[op] = rebuild(b, Op(op.kind, op.type.of(i32), tuple(lows), op.attr))
        elif op.kind in ("cast", "bitcast") and _is_wide(op) and not wide[0].dtype.is_float:
            self.lows[op] = b.cast(lows[0], i32)
        return op

    def twin(self, slot: Slot) -> Slot:
        return self.slots.setdefault(slot, Slot(slot.type.of(i32)))
