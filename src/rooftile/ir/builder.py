"""Appends ops to a program. It folds constants, applies identities, and reuses equal pure ops."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rooftile.ir import numerics
from rooftile.ir.identities import IDENTITIES
from rooftile.ir.messages import Site
from rooftile.ir.nodes import VOID, Block, Buffer, Op, Program, Slot
from rooftile.ir.ops import OPS
from rooftile.ir.types import DType, Type, bool_, f32, f64, i64, u64

_COMMON_FLOATS = frozenset((0.0, 1.0, -1.0, 0.5, math.inf, -math.inf))
_CONSTANT = ("const", "splat")  # the kinds of op that may have a `constant`


def as_array(op: Op) -> numerics.Values:
    """A constant as a 0-d array."""
    return np.array(op.constant, op.dtype.dtype)


class Builder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.block = program.body
        self.block.open = True
        self.count = 0  # ops appended so far
        self.merging = False  # whether ops go at the end of a path whose blocks have closed
        self._known: dict[tuple[Any, ...], Op] = {}

    def append(self, op: Op) -> Op:
        op.block = self.block
        self.block.ops.append(op)
        self.count += 1
        return op

    def effect(
        self, kind: str, *args: Op, type: Type = VOID, attr: Any = None, site: Site | None = None
    ) -> Op:
        """Append an op that is not pure."""
        return self.append(Op(kind, type, args, attr, site=site))

    def control(self, kind: str, *args: Op, attr: Any = None) -> Op:
        """Append an `if`, `for`, `loop` or `scope`, with empty blocks."""
        blocks = (Block(), Block()) if kind == "if" else (Block(),)
        return self.append(Op(kind, args[0].type if kind == "for" else VOID, args, attr, blocks))

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Build at the end of `block`, but before its `break` if it has one."""
        outer, was_open = self.block, block.open
        exits = [block.ops.pop()] if block.breaks else []
        self.block, block.open = block, True
        try:
            yield
        finally:
            block.ops += exits
            self.block, block.open = outer, was_open

    def leaf(self, kind: str, attr: Any = None, dtype: DType | None = None) -> Op:
        dtype = dtype or self.program.index
        # Floats go by their bits: 0.0 equals -0.0, and a NaN, which has a sign too, equals nothing.
        key = (kind, dtype.name, struct.pack("d", attr) if isinstance(attr, float) else attr)
        if (op := self._known.get(key)) is None:
            op = self._known[key] = Op(kind, dtype.scalar, attr=attr)
        return op

    def const(self, value: Any, type: DType | Type) -> Op:
        """`value` cast to `type`, in every element."""
        dtype, width = (type, 0) if isinstance(type, DType) else type
        if not _is_exact(value, dtype):
            value = cast_number(value, dtype).item()
        op = self.leaf("const", value, dtype)
        return self.splat(op, width) if width else op

    def index(self, value: int) -> Op:
        return self.const(value, self.program.index)

    def pure(self, kind: str, type: Type, *args: Op, attr: Any = None) -> Op:
        """A pure op of a stated type, or a simpler or earlier value that equals it."""
        identity = IDENTITIES.get(kind)
        if identity and (simpler := identity(self, type, attr, *args)) is not None:
            return simpler
        key = (kind, type.dtype.name, type.width, attr, args)
        op = self._known.get(key)
        if op is None or not (op.block and op.block.open):
            op = self._known[key] = self.append(Op(kind, type, args, attr))
        return op

    def apply(self, kind: str, *args: Op) -> Op:
        """An element-wise op of the table."""
        spec = OPS[kind]
        type = args[0].type.of(bool_) if spec.gives_bool else args[0].type
        may_fold = args[0].kind in _CONSTANT and args[-1].kind in _CONSTANT
        if may_fold and spec.evaluate and all(arg.constant is not None for arg in args):
            with np.errstate(all="ignore"):
                return self.const(spec.evaluate(*map(as_array, args)), type)
        return self.pure(kind, type, *args)

    def select(self, condition: Op, yes: Op, no: Op) -> Op:
        return self.pure("select", yes.type, condition, yes, no)

    def cast(self, value: Op, dtype: DType) -> Op:
        if value.dtype is dtype:
            return value
        if value.constant is not None:
            return self.const(as_array(value), value.type.of(dtype))
        return self.pure("cast", value.type.of(dtype), value)

    def bitcast(self, value: Op, dtype: DType) -> Op:
        if value.dtype is dtype:
            return value
        if value.constant is not None:
            result = as_array(value).view(dtype.dtype)
            if result == result:  # a Python float would not keep a NaN's payload
                return self.const(result, value.type.of(dtype))
        return self.pure("bitcast", value.type.of(dtype), value)

    def splat(self, value: Op, width: int) -> Op:
        return self.pure("splat", Type(value.dtype, width), value)

    def pack(self, values: Sequence[Op]) -> Op:
        return self.pure("pack", Type(values[0].dtype, len(values)), *values)

    def extract(self, vector: Op, index: int) -> Op:
        return self.pure("extract", vector.dtype.scalar, vector, attr=index)

    def permute(self, a: Op, b: Op, indices: Sequence[int]) -> Op:
        return self.pure("permute", Type(a.dtype, len(indices)), a, b, attr=tuple(indices))

    def get(self, slot: Slot) -> Op:
        return self.effect("get", type=slot.type, attr=slot)

    def set(self, slot: Slot, value: Op) -> None:
        self.effect("set", value, attr=slot)

    def load(
        self,
        buffer: Buffer,
        offset: Op,
        width: int = 0,
        stride: Op | None = None,
        mask: Op | None = None,
        site: Site | None = None,
    ) -> Op:
        args = (offset, stride or self.index(1), *([mask] if mask else []))
        return self.effect("load", *args, type=Type(buffer.dtype, width), attr=buffer, site=site)

    def store(
        self,
        buffer: Buffer,
        offset: Op,
        value: Op,
        stride: Op | None = None,
        mask: Op | None = None,
        site: Site | None = None,
    ) -> None:
        args = (offset, stride or self.index(1), value, *([mask] if mask else []))
        self.effect("store", *args, attr=buffer, site=site)


def _is_exact(value: Any, dtype: DType) -> bool:
    """Whether a cast would plainly leave it as it is. Asking NumPy takes ten times as long."""
    if value.__class__ is int:
        return dtype.is_int and dtype.holds(value)
    if value.__class__ is float:
        return dtype is f64 or (dtype is f32 and value in _COMMON_FLOATS)
    return value.__class__ is bool and dtype is bool_


def cast_number(value: Any, dtype: DType) -> numerics.Values:
    """A Python or NumPy number, cast as the `cast` op would."""
    if isinstance(value, int) and not i64.holds(value):
        value = np.array(value & u64.bounds[1], u64) if dtype.is_int else np.array(value, f64)
    with np.errstate(all="ignore"):
        return numerics.cast(np.asarray(value), dtype)
