"""Where a unit keeps, on its way forward, what it cannot compute again on its way back.

A value outside all loops stays in a slot. Each loop has a *frame* for every pass through its body,
in local memory while they fit. Otherwise they are *spilled* to arrays that the host provides.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import reduce

from rooftile.ir.builder import Builder
from rooftile.ir.gradient.nesting import Nesting, Size, evaluate
from rooftile.ir.gradient.parameters import NewParameters
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Block, Buffer, Op, Slot
from rooftile.ir.types import DType, bool_, f32, f64, i32, i64

# A value; ("reached", a block), which is the last stretch that ran; or ("trips", a loop).
Key = Op | tuple[str, Block | Op]


def _stored_as(dtype: DType) -> DType:
    return (f64 if dtype.is_float else i64) if dtype.bits == 64 else f32 if dtype.is_float else i32


@dataclass(eq=False)
class FrameColumn:
    """The values of one type in a loop's frames."""

    array: Buffer
    width: Slot  # how many each frame has, which is known once all is built
    keys: dict[Key, int] = field(default_factory=dict)


@dataclass(eq=False)
class Frames:
    """Those of one loop. Its `nest` is it and the loops around it, if the host can count them."""

    nest: list[Op] | None
    count: Slot  # with no nest: how many are in use
    site: Site | None
    columns: dict[DType, FrameColumn] = field(default_factory=dict)
    capacity: int = 0  # in local memory

    @property
    def bytes(self) -> int:
        return sum(dtype.itemsize * len(column.keys) for dtype, column in self.columns.items())

    def needed(self, size: Size) -> int:
        assert self.nest is not None
        bounds = ([evaluate(bound, size) for bound in loop.args] for loop in self.nest)
        return math.prod(max(0, -((start - stop) // (step or 1))) for start, stop, step in bounds)


class Keeper:
    def __init__(self, nesting: Nesting, parameters: NewParameters, *, spilled: bool) -> None:
        self._nesting, self._parameters, self.spilled = nesting, parameters, spilled
        self._index = parameters.program.index
        self._frames: dict[Op, Frames] = {}
        self.slots: dict[Key, Slot] = {}
        self.keys: dict[Key, None] = {}
        self.current: dict[Op, Op] = {}  # for each loop that is being built, its frame's number
        self.unit: Op | None = None  # if spilled: this one's place among those that run

    @property
    def frames(self) -> list[Frames]:
        return [frames for frames in self._frames.values() if frames.columns]

    def of(self, loop: Op) -> Frames:
        if loop not in self._frames:
            nesting, nest = self._nesting, [loop, *self._nesting.loops(loop)]
            known = all(nesting.is_counted(x) and all(map(nesting.is_fixed, x.args)) for x in nest)
            site = next((op.site for op in loop.blocks[0].walk() if op.site), None)
            count = Slot(self._index.scalar)
            self._frames[loop] = Frames(nest if known else None, count, site)
        return self._frames[loop]

    def read(self, b: Builder, key: Key, block: Block, dtype: DType) -> Op:
        """`block` is where the way forward writes it."""
        self.keys[key] = None
        if (loop := self._nesting.loop_of(block)) is None:
            return b.get(self.slots.setdefault(key, Slot(dtype.scalar)))
        columns, held = self.of(loop).columns, _stored_as(dtype)
        if held not in columns:
            array = self._parameters.own_array(("spill", held), held) if self.spilled else None
            array = array or Buffer("the values that a loop keeps", "local", held)
            columns[held] = FrameColumn(array, Slot(self._index.scalar))
        columns[held].keys.setdefault(key, len(columns[held].keys))
        value = b.load(*self._element(b, key, loop, held))
        return b.apply("ne", value, b.const(0, held)) if dtype is bool_ else b.cast(value, dtype)

    def write(self, b: Builder, key: Key, block: Block, value: Op) -> None:
        """Does nothing unless the way back reads it."""
        if key not in self.keys:
            return
        if (loop := self._nesting.loop_of(block)) is None:
            b.set(self.slots[key], value)
        else:
            held = _stored_as(value.dtype)
            b.store(*self._element(b, key, loop, held), b.cast(value, held))

    def _element(self, b: Builder, key: Key, loop: Op, held: DType) -> tuple[Buffer, Op]:
        frames = self._frames[loop]
        column = frames.columns[held]
        first = b.apply("mul", self.current[loop], b.get(column.width))
        offset = b.apply("add", first, b.index(column.keys[key]))
        if self.unit:
            number = self.number(frames)
            row = b.apply("add", self._parameters.own_int(b, ("first row", number, held)), offset)
            units = self._parameters.own_int(b, "units")
            offset = b.apply("add", b.apply("mul", row, units), self.unit)
        return column.array, offset

    def number(self, frames: Frames) -> int:
        """Its name among the host's numbers."""
        return list(self._frames.values()).index(frames)

    @property
    def may_overflow(self) -> bool:
        """Whether only a run can tell if the frames fit."""
        return any(frames.nest is None for frames in self.frames)

    def share(self, local_bytes: int) -> None:
        """Give each loop its part of local memory. Short ones leave theirs to the others."""

        def most_bytes(frames: Frames) -> float:
            bounds = (bound for loop in frames.nest or () for bound in loop.args)
            if frames.nest is None or any(bound.constant is None for bound in bounds):
                return math.inf
            return frames.needed(lambda leaf: 0) * frames.bytes

        ordered = sorted(self.frames, key=most_bytes)
        for done, frames in enumerate(ordered):
            part = min(local_bytes // (len(ordered) - done), most_bytes(frames))
            frames.capacity = max(1, int(part) // frames.bytes)
            local_bytes -= frames.capacity * frames.bytes
            for column in () if self.spilled else frames.columns.values():
                column.array.shape = (frames.capacity * len(column.keys),)

    def start(self, b: Builder) -> None:
        for slot in self.slots.values():
            b.set(slot, b.const(0, slot.type))
        for frames in self._frames.values():
            b.set(frames.count, b.index(0))
            for column in frames.columns.values():
                b.set(column.width, b.index(len(column.keys)))

    def overflowed(self, b: Builder, depths: list[Op]) -> Op:
        """Given how many of each of `frames` the unit has used."""
        pairs = zip(self.frames, depths, strict=True)
        tests = (b.apply("lt", b.index(frames.capacity), depth) for frames, depth in pairs)
        return reduce(lambda x, y: b.apply("or", x, y), tests)


def trips(b: Builder, start: Op, stop: Op, step: Op) -> Op:
    """The length of a range."""
    if step.constant in (1, -1):
        length = b.apply("sub", *((stop, start) if step.constant == 1 else (start, stop)))
    else:
        length = b.apply("neg", b.apply("floordiv", b.apply("sub", start, stop), step))
    return b.cast(b.apply("max", length, b.const(0, length.type)), b.program.index)
