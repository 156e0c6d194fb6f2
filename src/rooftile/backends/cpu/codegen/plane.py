"""A plane as SIMD lanes: the forms that its values take, its mask, and its variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rooftile.backends.cpu.codegen.facts import Facts, ShortRow, Stride
from rooftile.backends.cpu.codegen.frame import MemoryArea, TaskFrame
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of, sequence, type_name
from rooftile.ir.nodes import Label, Op, Slot
from rooftile.ir.types import Type


class Linear(NamedTuple):
    """Lane i holds `base + i * stride`. With stride 0, `base` may have any type."""

    base: Reg
    stride: int | Reg = 0


class Condition(NamedTuple):
    """A bool for each lane, with scalar tests that mostly spare computing them."""

    every: Reg | None  # if true, so is each lane
    none: Reg | None  # if true, each lane is false
    compute: Callable[[], Reg]
    cost: int = 1


class Guess(NamedTuple):
    """An int for each lane, with a scalar test that mostly spares computing them."""

    line: Linear
    holds: Reg  # if true, the lanes lie on the line
    compute: Callable[[], Reg]
    cost: int
    repeats: int = 1  # how many lanes in a row have each point of the line, as in `i // 2`


Value = Linear | Condition | Guess | Reg  # a Reg is a vector with one element for each lane


class Cell(NamedTuple):
    """Memory for one value of a plane. It holds just lane 0 where the stride is constant."""

    address: Reg
    type: Type
    stride: Stride
    tag: str = ""


class BreakTarget(NamedTuple):
    """Where a `break` goes."""

    label: str
    gone: Reg | None = None  # the address of a mask: the lanes that have left
    taken: Reg | None = None  # for a scope with barriers, the address of a flag: the cube leaves


class Plane:
    """The state of emitting code that one plane runs."""

    def __init__(
        self,
        frame: TaskFrame,
        places: dict[tuple[str, int | None], Linear],
        facts: Facts | None = None,
    ) -> None:
        """`facts` are those of the copy of the body that it runs, if not the frame's own."""
        self.frame = frame
        self.code = frame.code
        self.facts = facts or frame.facts
        self.lanes = self.facts.lanes
        self.places = places  # the leaves that say where the plane is, by kind and axis
        self.values: dict[Op, Value] = {}
        self.mask: Reg | None = None  # None: all lanes are on
        self.speculating = False  # otherwise at least one lane is on, wherever code runs
        self.streamed: Reg | None = None  # whether its one store is aligned and passes the caches
        self.host: tuple[int, Reg] | None = None  # of a unit that has left a plane: lanes and lane
        self.columns: dict[ShortRow, list[Reg]] = {}  # as each row was last loaded
        self.exits: dict[Label, BreakTarget] = {}
        self.rejoins: list[str] = []  # where to go once no lane is on; the innermost is last
        # Without mask registers, a mask is a vector of ints whose sign bits count.
        self.mask_element = "i1" if frame.machine.vector_bytes == 64 else "i32"
        self._masks: dict[Reg, Reg] = {}  # by the bools made from them
        self._counts: dict[Reg | None, Reg] = {}  # of the masks that keep only the first lanes

    def __getitem__(self, op: Op) -> Value:
        if (value := self.values.get(op)) is not None:
            return value
        if op.kind == "lane":
            return Linear(constant(0, element_of(op.dtype)), int(self.lanes > 1))
        if op.kind in ("position", "cube", "plane"):
            return self.places[op.kind, op.attr]
        assert op.block is None
        return Linear(self.frame.leaf(op))

    def uniform(self, op: Op) -> Reg | None:
        value = self[op]
        return value.base if isinstance(value, Linear) and value.stride == 0 else None

    def first(self, op: Op) -> Reg:
        """Lane 0 of a value that is known to be linear."""
        value = self[op]
        assert isinstance(value, Linear)
        return value.base

    def vector(self, value: Op | Value, width: int = 0) -> Reg:
        code, width = self.code, width or self.lanes
        value = self[value] if isinstance(value, Op) else value
        if not isinstance(value, Linear):
            return value if isinstance(value, Reg) else value.compute()
        base, stride = code.splat(value.base, width), value.stride
        if isinstance(stride, Reg):
            steps = code.binary(
                "mul", code.splat(stride, width), sequence(range(width), base.element)
            )
            return code.binary("add", base, steps)
        if stride == 0:
            return base
        return code.binary("add", base, sequence([i * stride for i in range(width)], base.element))

    def lane_of(self, value: Value, lane: Reg | int) -> Reg:
        code = self.code
        if not isinstance(value, Linear):
            return code.extract(self.vector(value), lane)
        if value.stride == 0:
            return value.base
        at = (
            code.resize(lane, value.base.element)
            if isinstance(lane, Reg)
            else value.base.like(lane)
        )
        return code.binary("add", value.base, code.binary("mul", at, value.stride))

    def each_offset(self, offsets: Value, width: int = 0) -> Iterator[Reg]:
        """Every lane, for addresses. Loading one back costs less than extracting it does."""
        code, width = self.code, width or self.lanes
        if isinstance(offsets, Linear):
            yield from (self.lane_of(offsets, lane) for lane in range(width))
            return
        vector = self.vector(offsets, width)
        kept, element = code.variable(vector), vector.element
        for lane in range(width):
            yield code.value(
                f"load volatile {element}, {code.offset(kept, lane, element)}", element
            )

    def own(self, region: MemoryArea) -> Reg:
        """The address of this plane's part of a region."""
        if not region.plane_bytes:
            return region.address
        plane = self.code.resize(self.places["plane", None].base, "i64")
        return self.code.offset(region.address, self.code.binary("mul", plane, region.plane_bytes))

    # Masks. They are opaque on the way in and out: LLVM would turn them back into bools, and then
    # pack and unpack those in every block.

    def to_mask(self, bools: Reg) -> Reg:
        if self.mask_element == "i1":
            return bools
        return self._masks.get(bools) or self.code.opaque(self.code.convert("sext", bools, "i32"))

    def to_bools(self, mask: Reg) -> Reg:
        if self.mask_element == "i1":
            return mask
        bools = self.code.compare("slt", self.code.opaque(mask), 0)
        self._masks[bools] = mask
        return bools

    def filled_mask(self, on: bool) -> Reg:
        return constant(-on, self.mask_element, self.lanes)

    def active(self) -> Reg | None:
        """Whether each lane is on, or None if all are."""
        return self.mask and self.to_bools(self.mask)

    def restrict(self, mask: Reg) -> None:
        self.mask = self.code.binary("and", self.mask, mask) if self.mask else mask

    def keep_first(self, count: Reg) -> None:
        """Turn off all but the first `count` lanes."""
        code = self.code
        count = code.resize(code.intrinsic("smin", count, count.like(self.lanes)), "i32")
        lanes, whole = sequence(range(self.lanes), "i32"), self.mask is None
        self.restrict(self.to_mask(code.compare("slt", lanes, code.splat(count, self.lanes))))
        if whole and self.mask:
            self._counts[self.mask] = count

    @property
    def is_cut_short(self) -> bool:
        """Whether the lanes that are on are known to be the first ones, as at the end of a row."""
        return self.mask in self._counts

    def last_lane(self) -> Reg:
        """Of a plane that is cut short."""
        return self.code.binary("sub", self._counts[self.mask], 1)

    def each_piece(self, value: Reg, body: Callable[[Reg, Reg], object]) -> None:
        """Emit `body(first lane, part of value)` for runs that make up the lanes that are on.

        The plane is cut short by one lane at least. A masked store would be slower, and keep the
        loads after it waiting.
        """
        assert self.mask
        code, count, width = self.code, self._counts[self.mask], self.lanes
        first = count.like(0)
        while width := width // 2:
            taken = code.compare("ne", code.binary("and", count, width), 0)
            low, high = (code.shuffle(value, value, range(at, at + width)) for at in (0, width))
            with code.when(taken):
                body(first, low)
            first = code.binary("and", count, -width)
            value = code.select(taken, high, low)

    def drop(self, labels: list[Label]) -> None:
        """Turn off the lanes that have left these scopes."""
        for label in labels:
            gone = self.exits[label].gone
            assert gone
            self.restrict(self.code.invert(self.code.load(gone, self.mask_element, self.lanes)))

    def skip_if_empty(self, target: str, likely: bool | None = None) -> None:
        """`likely` says whether the mask is mostly empty, which guides register allocation."""
        if mask := self.mask:
            code = self.code
            while mask.element != "i1" and 4 * mask.width > self.frame.machine.vector_bytes:
                mask = code.binary("or", *code.halves(mask))
            code.require(
                code.any(self.to_bools(mask)), target, None if likely is None else not likely
            )

    def each_lane(self, body: Callable[[Reg | int], None], unrolled: bool = False) -> None:
        """Emit `body` to run for each lane that is on, in order."""
        code, active = self.code, self.active()
        if self.lanes == 1 or (unrolled and not active):
            for lane in range(self.lanes):
                body(lane)
            return
        element, head, done = f"i{self.lanes}", code.label(), code.label()
        pending = code.variable(code.bitmask(active) if active else constant(-1, element))
        code.enter(head)
        bits = code.load(pending, element)
        body(self.lowest(bits))
        rest = code.binary("and", bits, code.binary("sub", bits, 1))
        code.store(rest, pending)
        code.require(code.compare("ne", rest, 0), done)
        code.jump(head, done, code.declarations.loop(1))

    def lowest(self, bits: Reg) -> Reg:
        return self.code.resize(self.code.intrinsic("cttz", bits, constant(True, "i1")), "i32")

    # Variables.

    def layout(self, type: Type, stride: Stride) -> tuple[str, int]:
        """The element and the width of what a cell holds."""
        if isinstance(stride, int):
            return element_of(type.dtype), type.width
        return self.mask_element if type.dtype.kind == "b" else element_of(type.dtype), self.lanes

    def cell(self, type: Type, stride: Stride, lasting: bool = False) -> Cell:
        address = self.code.alloca(type_name(*self.layout(type, stride)), lasting)
        return Cell(address, type, stride)

    def slot(self, slot: Slot) -> Cell:
        stride, variables = self.facts.slot_strides[slot], self.frame.variables
        if (slot, self.facts) not in variables:
            variables[slot, self.facts] = self.cell(slot.type, stride, lasting=True).address
        return Cell(variables[slot, self.facts], slot.type, stride)

    def read(self, cell: Cell) -> Value:
        held = self.code.load(cell.address, *self.layout(cell.type, cell.stride), cell.tag)
        if isinstance(cell.stride, int):
            return Linear(held, cell.stride)
        return self.to_bools(held) if cell.type.dtype.kind == "b" else held

    def write(self, cell: Cell, value: Value, masked: bool = False) -> None:
        code = self.code
        if isinstance(cell.stride, int):
            assert isinstance(value, Linear)
            code.store(value.base, cell.address, cell.tag)
            return
        new = self.vector(value)
        new = self.to_mask(new) if cell.type.dtype.kind == "b" else new
        if masked and (active := self.active()):
            new = code.select(
                active, new, code.load(cell.address, new.element, new.width, cell.tag)
            )
        code.store(new, cell.address, cell.tag)
