"""Splits vectors into scalars, for targets whose units have no vector registers."""

from __future__ import annotations

from collections.abc import Iterator

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program, Slot
from rooftile.ir.ops import FRAGMENTS
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.types import DType, Type

_ANY_POWER = 1 << 64  # what divides 0
_WHOLE = ("splat", "pack", *FRAGMENTS)


def split_vectors(program: Program, wide_access_bytes: int = 0) -> None:
    """Replace each vector by a `pack` of scalars. Its users unpack it, so that it ends up dead.

    Contiguous, unmasked and aligned accesses stay vectors of up to `wide_access_bytes`: a load that
    only `extract`s use, or a store of a `pack`.
    """
    rewrite(program, _Splitter(wide_access_bytes).rule)


class _Splitter:
    def __init__(self, wide_bytes: int) -> None:
        self.wide_bytes = wide_bytes
        self.slots: dict[Slot, list[Slot]] = {}
        self.factors: dict[Op, int] = {}

    def rule(self, b: Builder, op: Op) -> Op | None:
        kind, width = op.kind, op.type.width
        if self.wide_bytes and op.dtype.is_int:
            self.factors[op] = self.find_factor(op)
        if kind in _WHOLE or not (width or any(a.type.width for a in op.args)):
            return op
        if kind == "extract":
            return b.extract(op.args[0], op.attr)
        if kind == "load":
            return b.pack(list(self.load(b, op)))
        if kind == "store":
            self.store(b, op)
            return None
        if kind == "get":
            return b.pack([b.get(slot) for slot in self.parts(op.attr)])
        operands = [_elements(b, arg) for arg in op.args]
        if kind == "set":
            for slot, value in zip(self.parts(op.attr), operands[0], strict=True):
                b.set(slot, value)
            return None
        if kind == "reduce":
            return _tree(b, op.attr, operands[0])
        if kind == "regroup":
            return b.pack(list(_regrouped(b, operands[0], op.dtype)))
        if kind == "permute":
            both = operands[0] + operands[1]
            return b.pack([both[i] for i in op.attr])
        scalars = (Op(kind, op.dtype.scalar, args, op.attr) for args in zip(*operands, strict=True))
        items = [rebuild(b, scalar) for scalar in scalars]
        if self.wide_bytes and op.dtype.is_int:
            self.factors |= {x: self.find_factor(x) for x in items if x not in self.factors}
        return b.pack(items)

    def parts(self, slot: Slot) -> list[Slot]:
        if slot not in self.slots:
            self.slots[slot] = [Slot(slot.type.dtype.scalar) for _ in range(slot.type.width)]
        return self.slots[slot]

    def load(self, b: Builder, op: Op) -> Iterator[Op]:
        for _, count, offset, mask in self.pieces(b, op, op.type.width, op.args[2:]):
            if count > 1:
                yield from _elements(b, b.load(op.attr, offset, count, site=op.site))
            else:
                yield b.load(op.attr, offset, mask=mask, site=op.site)

    def store(self, b: Builder, op: Op) -> None:
        values = _elements(b, op.args[2])
        for first, count, offset, mask in self.pieces(b, op, len(values), op.args[3:]):
            value = values[first]
            if count > 1:  # not `b.pack`, which may give a splat
                items = tuple(values[first : first + count])
                value = b.append(Op("pack", Type(value.dtype, count), items))
            b.store(op.attr, offset, value, mask=mask, site=op.site)

    def pieces(
        self, b: Builder, op: Op, width: int, masks: tuple[Op, ...]
    ) -> Iterator[tuple[int, int, Op, Op | None]]:
        """The accesses that make up `op`: first element, count, offset and mask."""
        offset, stride = op.args[:2]
        masked = bool(masks) and masks[0].constant is not True
        most = 1 if masked or stride.constant != 1 else self.widest(op.attr, offset)
        first = 0
        while first < width:
            count = min(most, 1 << ((width - first).bit_length() - 1))
            at = b.apply("add", offset, b.apply("mul", stride, b.index(first)))
            yield first, count, at, b.extract(masks[0], first) if masked else None
            first += count

    def widest(self, buffer: Buffer, offset: Op) -> int:
        """How many elements one aligned access at `offset` may span."""
        alignment = buffer.alignment or (self.wide_bytes if buffer.space == "shared" else 0)
        elements = min(alignment, self.wide_bytes) // buffer.dtype.itemsize
        return max(1, min(elements, self.factor(offset)))

    def factor(self, op: Op) -> int:
        """A power of two that divides `op`, which wrapping around cannot spoil."""
        return self.factors.get(op, 1)

    def find_factor(self, op: Op) -> int:
        factors = [self.factor(arg) for arg in op.args]
        match op.kind:
            case "const":
                return int(op.attr & -op.attr) or _ANY_POWER
            case "stride":
                buffer, axis = op.attr
                return 1 if buffer.unit_strides[axis] else max(1, buffer.alignment // buffer.step)
            case "add" | "sub" | "neg" | "min" | "max" | "or" | "xor" | "cast" | "rem_trunc":
                return min(factors)
            case "mul":
                return min(_ANY_POWER, factors[0] * factors[1])
            case "and":
                return max(factors)
            case "shl_raw":
                return min(_ANY_POWER, factors[0] << int(op.args[1].constant or 0))
            case "select":
                return min(factors[1:])
            case "for":
                return min(factors[0], factors[2])
        return 1


def _elements(b: Builder, vector: Op) -> list[Op]:
    return [b.extract(vector, i) for i in range(vector.type.width)]


def _regrouped(b: Builder, values: list[Op], dtype: DType) -> Iterator[Op]:
    source = values[0].dtype
    if source.bits > dtype.bits:
        for value in values:
            for shift in range(0, source.bits, dtype.bits):
                yield b.cast(b.apply("shr_raw", value, b.const(shift, source)), dtype)
        return
    parts = iter(values)
    for word in parts:
        word = b.cast(word, dtype)
        for shift in range(source.bits, dtype.bits, source.bits):
            moved = b.apply("shl_raw", b.cast(next(parts), dtype), b.const(shift, dtype))
            word = b.apply("or", word, moved)
        yield word


def _tree(b: Builder, kind: str, values: list[Op]) -> Op:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return b.apply(kind, _tree(b, kind, values[:half]), _tree(b, kind, values[half:]))
