"""Loads and stores: one element, a run of them, or a gather, with or without a mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from rooftile.backends.cpu.codegen import short_rows, stages
from rooftile.backends.cpu.codegen.facts import MAX_SHUFFLED
from rooftile.backends.cpu.codegen.frame import MemoryArea
from rooftile.backends.cpu.codegen.plane import Guess, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of, sequence
from rooftile.ir.nodes import Buffer, Op


@dataclass(frozen=True)
class _Access:
    """The elements that one op touches: a plane's, or those of one unit's vector."""

    plane: Plane
    buffer: Buffer
    offsets: Value
    width: int  # 0: one element
    mask: Reg | None
    anchored: bool = False  # whether at least one element is known to be on
    narrow: tuple[Op | None, Op] | None = None  # the offsets, as a shared one plus smaller ints

    @property
    def element(self) -> str:
        return stored_element(self.buffer)

    @property
    def tag(self) -> str:
        return _region(self.plane, self.buffer).tag

    @property
    def unaligned(self) -> str:
        return f", align 1{self.tag}"

    @property
    def start(self) -> Reg | None:
        """The first element's address, if the others follow it."""
        offsets, buffer = self.offsets, self.buffer
        if not isinstance(offsets, Linear):
            return None
        consecutive = self.width <= 1 or offsets.stride == buffer.dtype.itemsize // buffer.step
        return address(self.plane, buffer, offsets.base) if consecutive else None

    @property
    def short_stride(self) -> int:
        """The distance between the elements, if whole vectors cover them with few to spare."""
        stride = self.offsets.stride if isinstance(self.offsets, Linear) else None
        aligned = self.buffer.step == self.buffer.dtype.itemsize
        aligned &= self.buffer.space == "global"
        usable = isinstance(stride, int) and aligned and self.width >= 4 and self.width % 2 == 0
        return stride if usable and isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED else 0

    @property
    def may_overrun(self) -> bool:
        """Whether a run may touch the elements that are off: only this thread sees them."""
        return self.anchored and self.buffer.space != "global"

    @property
    def has_mask_registers(self) -> bool:
        return self.plane.mask_element == "i1"

    def each_address(self) -> Iterator[Reg]:
        plane, code, element = self.plane, self.plane.code, f"i{8 * self.buffer.step}"
        if self.mask is not None:
            places = code.convert("ptrtoint", self.addresses()[0], "i64")
            return (
                code.convert("inttoptr", x, "ptr") for x in plane.each_offset(places, self.width)
            )
        if self.narrow is None or isinstance(self.offsets, Linear):
            return (
                address(plane, self.buffer, x) for x in plane.each_offset(self.offsets, self.width)
            )
        shared, index = self.narrow
        start = address(plane, self.buffer, plane.first(shared) if shared else constant(0))
        indices = plane.each_offset(plane[index], self.width)
        return (
            code.offset(start, code.resize(x, "i64", index.dtype.kind == "i"), element)
            for x in indices
        )

    @property
    def has_gathers(self) -> bool:
        """Whether the processor's own gather is quicker than a load for each lane."""
        machine = self.plane.frame.machine
        wide = self.buffer.dtype.bits >= 32 and machine.vector_bytes >= 32
        return wide and (self.has_mask_registers or not machine.cpu.startswith("znver"))

    def within_array(self) -> Reg:
        """Whether the elements that are off lie between the array's ends too."""
        assert isinstance(self.offsets, Linear) and isinstance(self.offsets.stride, int)
        code, span = self.plane.code, self.offsets.stride * (self.width - 1)
        lowest, highest = self.plane.frame.offset_range(self.buffer)
        first = code.resize(self.offsets.base, "i64", signed=True)
        above = code.compare("sge", first, code.binary("sub", lowest, min(span, 0)))
        below = code.compare("sle", first, code.binary("sub", highest, max(span, 0)))
        return code.binary("and", above, below)

    def addresses(self) -> tuple[Reg, Reg]:
        """The operands of a gather or a scatter: the addresses, and the mask."""
        code = self.plane.code
        addresses = address(self.plane, self.buffer, self.plane.vector(self.offsets, self.width))
        everything = constant(True, "i1", self.width)
        if self.mask is None or self.has_mask_registers:
            return addresses, self.mask or everything
        # Sending the lanes that are off to a spare word saves a branch for each lane.
        spare = code.splat(code.alloca("i64"), self.width)
        return code.select(self.mask, addresses, spare), everything


def stored_element(buffer: Buffer) -> str:
    return "i8" if buffer.dtype.kind == "b" else element_of(buffer.dtype)


def _region(plane: Plane, buffer: Buffer) -> MemoryArea:
    return plane.frame.region(buffer, plane.host[0] if plane.host else plane.lanes)


def address(plane: Plane, buffer: Buffer, offset: Reg) -> Reg:
    start = plane.own(_region(plane, buffer))
    return plane.code.offset(start, offset, f"i{8 * buffer.step}")


def offsets_of(plane: Plane, buffer: Buffer, offset: Op) -> Value:
    """A plane's local arrays are interleaved, so that a uniform index is a run of elements."""
    code, value, lanes = plane.code, plane[offset], plane.lanes
    if buffer.space != "local" or lanes == 1:
        return value
    if uniform := plane.uniform(offset):
        return Linear(code.binary("mul", uniform, lanes), 1)
    rows = code.binary("mul", plane.vector(value), lanes)
    return code.binary("add", rows, sequence(range(lanes), rows.element))


def _access(plane: Plane, op: Op, width: int, mask: Op | None, varies: bool) -> _Access:
    offset, stride = op.args[:2]
    if not varies:
        step = 0 if not width else stride.constant or plane.first(stride)
        first = plane.first(offset)
        if plane.host and op.attr.space == "local":
            lanes, lane = plane.host
            lane = plane.code.resize(lane, first.element)
            first = plane.code.binary("add", plane.code.binary("mul", first, lanes), lane)
        return _Access(
            plane, op.attr, Linear(first, step), width, plane.first(mask) if mask else None
        )
    on = plane.active()
    if mask:
        on = plane.code.binary("and", on, plane.vector(mask)) if on else plane.vector(mask)
    offsets, narrow = offsets_of(plane, op.attr, offset), _narrow_offsets(plane, op)
    return _Access(plane, op.attr, offsets, plane.lanes, on, not mask, narrow)


def _narrow_offsets(plane: Plane, op: Op) -> tuple[Op | None, Op] | None:
    offset = op.args[0]
    for shared, own in permutations(offset.args) if offset.kind == "add" else [(None, offset)]:
        widened = (
            own.kind == "cast"
            and own.args[0].dtype.is_int
            and 8 <= own.args[0].dtype.bits < own.dtype.bits
        )
        at_hand = widened and own.args[0] in plane.values and op.attr.space == "global"
        if at_hand and (shared is None or plane.facts.strides[shared] == 0):
            return shared, own.args[0]
    return None


def _perform(op: Op, access: _Access, how: Callable[[_Access], Reg | None]) -> Reg | None:
    """Take the best way that the offsets turn out to allow."""
    plane, buffer, offsets, code = access.plane, access.buffer, access.offsets, access.plane.code

    def trying(test: Reg, line: Linear, otherwise: Callable[[], Reg | None]) -> Reg:
        return code.choose(test, lambda: how(replace(access, offsets=line)), otherwise)

    def likely_rows(lengths: tuple[int, ...]) -> Reg | None:
        if not lengths or not isinstance(offsets, Linear) or isinstance(offsets.stride, int):
            return how(access)
        found = code.compare("eq", offsets.stride, lengths[0])
        return trying(found, Linear(offsets.base, lengths[0]), lambda: likely_rows(lengths[1:]))

    def repeated(guess: Guess) -> Reg:
        few = how(replace(access, offsets=guess.line, width=access.width // guess.repeats))
        assert few
        return code.shuffle(few, few, [lane // guess.repeats for lane in range(access.width)])

    if isinstance(offsets, Guess) and offsets.repeats > 1:
        if op.kind == "load" and not access.mask:
            return code.choose(offsets.holds, lambda: repeated(offsets), lambda: how(access))
    elif isinstance(offsets, Guess):
        if offsets.line.stride or (op.kind == "load" and (access.anchored or not access.mask)):
            return trying(offsets.holds, offsets.line, lambda: how(access))
    elif isinstance(offsets, Reg) and op.args[0] in plane.facts.runs and buffer.space != "local":
        run = Linear(code.extract(offsets, 0), buffer.dtype.itemsize // buffer.step)
        found = code.all(code.compare("eq", offsets, plane.vector(run)))
        return trying(found, run, lambda: how(access))
    return likely_rows(() if access.mask else plane.facts.likely_strides.get(op, ()))


def _note_way(plane: Plane, op: Op) -> None:
    if not plane.host:
        plane.frame.ways.setdefault(op, plane.facts.way(op))


def load(plane: Plane, op: Op) -> Value:
    varies = plane.facts.varies(op)
    mask = op.args[2] if len(op.args) > 2 else None
    _note_way(plane, op)
    loaded: Reg | None
    if op in plane.facts.stages:
        loaded = stages.load(plane, op, stored_element(op.attr))
    elif row := plane.facts.short_rows.get(op):
        if op is next(iter(row.columns)):
            plane.columns[row] = short_rows.load(plane, row, stored_element(op.attr))
        loaded = plane.columns[row][row.columns[op]]
    else:
        loaded = _perform(op, _access(plane, op, op.type.width, mask, varies), _load)
    assert loaded
    if op.dtype.kind == "b":
        loaded = plane.code.compare("ne", loaded, 0)
    return loaded if varies else Linear(loaded)


def _load(access: _Access) -> Reg:
    code, mask, start = access.plane.code, access.mask, access.start
    zero, offsets = constant(0, access.element, access.width), access.offsets

    def whole() -> Reg:
        if start:
            return code.load(start, access.element, access.width, access.unaligned)
        assert isinstance(offsets, Linear)
        return short_rows.load_every(access.plane, access.buffer, offsets, zero)

    def part() -> Reg:
        assert mask
        native = access.has_mask_registers or (
            "avx" in access.plane.frame.machine.features and zero.bits >= 32
        )
        if not (start and native):
            return _gather(access)
        return code.masked_load(start, mask, zero, access.tag)

    if not (start or access.short_stride):
        return _gather(access)
    if mask is None or (start and access.may_overrun):
        return whole()
    if not access.width:
        return code.choose(mask, whole, lambda: zero)
    wide = zero.bits >= 32 and "avx" in access.plane.frame.machine.features
    if start and (wide or access.has_mask_registers):
        return part()
    harmless = access.anchored and access.buffer.space == "global"
    return code.choose(access.within_array() if harmless else code.all(mask), whole, part)


def _gather(access: _Access) -> Reg:
    code, mask, offsets = access.plane.code, access.mask, access.offsets
    zero, linear = constant(0, access.element, access.width), isinstance(offsets, Linear)
    if access.anchored and isinstance(offsets, Linear) and offsets.stride == 0:
        at = address(access.plane, access.buffer, offsets.base)
        return code.splat(code.load(at, zero.element, 0, access.unaligned), access.width)
    if (linear and mask is None) or not (access.has_gathers or access.has_mask_registers):
        tag = ", align 1" if mask else access.unaligned
        gathered = code.pack([code.load(at, zero.element, 0, tag) for at in access.each_address()])
    else:
        pointers, on = access.addresses()
        name = f"masked.gather.{zero.suffix}.{pointers.suffix}"
        gathered = code.call(name, zero, pointers, on, zero)
    return code.select(mask, gathered, zero) if mask and not access.anchored else gathered


def store(plane: Plane, op: Op) -> None:
    _note_way(plane, op)
    if op in plane.facts.stages and not plane.mask:
        stages.store(plane, op, _stored(plane, op))
    elif not (row := plane.facts.short_rows.get(op)):
        _store_one(plane, op)
    elif op is next(reversed(row.columns)):
        stores = sorted(row.columns, key=row.columns.__getitem__)
        columns = [_stored(plane, each) for each in stores]
        short_rows.store(plane, op.attr, plane[stores[0].args[0]], columns)


def _stored(plane: Plane, op: Op) -> Reg:
    return plane.code.convert("zext", plane.vector(op.args[2]), stored_element(op.attr))


def _store_one(plane: Plane, op: Op) -> None:
    value, mask = op.args[2], op.args[3] if len(op.args) > 3 else None
    varies = plane.facts.varies(op) or (op.attr.space == "local" and plane.lanes > 1)
    access = _access(plane, op, value.type.width, mask, varies)
    stored = plane.vector(value) if varies else plane.first(value)
    stored = plane.code.convert("zext", stored, access.element)
    _perform(op, access, lambda chosen: _store(chosen, stored))


def replace_elements(plane: Plane, op: Op) -> Reg:
    """The atomic "replace". Lanes take turns, unless they are known to be apart."""
    code, buffer, offsets = plane.code, op.attr[0], plane[op.args[0]]
    access = _Access(plane, buffer, offsets, plane.lanes, plane.active(), anchored=True)
    new = code.convert("zext", plane.vector(op.args[1]), access.element)
    if isinstance(offsets, Linear) and isinstance(offsets.stride, int) and offsets.stride:
        old = _load(access)
        _store(access, new)
    else:
        pointers, olds = address(plane, buffer, plane.vector(offsets)), []
        if access.mask:
            spare = code.splat(code.variable(constant(0)), plane.lanes)
            pointers = code.select(access.mask, pointers, spare)
        for lane in range(plane.lanes):
            at = code.extract(pointers, lane)
            olds.append(code.load(at, access.element, 0, access.unaligned))
            code.store(code.extract(new, lane), at, access.unaligned)
        old = code.pack(olds)
    return code.compare("ne", old, 0) if op.dtype.kind == "b" else old


def _store(access: _Access, value: Reg) -> None:
    code, mask, start = access.plane.code, access.mask, access.start
    if start is None:
        _scatter(access, value)
        return

    def whole() -> None:
        code.store(value, start, access.unaligned)

    def streamed() -> None:
        bits = value.width * value.bits
        hint = f", align {min(bits // 8, 64)}{access.tag}, !nontemporal !{{i32 1}}"
        # As another type, or LLVM merges it with the ordinary store and drops the hint.
        word = 32 if value.bits == 64 else 64
        cast = f"bitcast {value} to <{bits // word} x i{word}>"
        code.store(code.value(cast, f"i{word}", bits // word), start, hint)

    def piece(first: Reg, elements: Reg) -> None:
        code.store(elements, code.offset(start, first, value.element), access.unaligned)

    def part() -> None:
        assert mask
        wide = value.bits >= 32 and "avx" in access.plane.frame.machine.features
        if access.anchored and access.plane.is_cut_short and not access.has_mask_registers:
            access.plane.each_piece(value, piece)
        elif wide or access.has_mask_registers:
            code.call(f"masked.store.{value.suffix}.p0", None, value, start, mask, tag=access.tag)
        else:
            _scatter(access, value)

    if mask is None and access.plane.streamed:
        code.choose(code.invert(access.plane.streamed), whole, streamed)
    elif mask is None:
        whole()
    elif not access.width:
        with code.when(mask):
            whole()
    elif access.may_overrun:
        old = code.load(start, value.element, value.width, access.unaligned)
        old = code.opaque(old) if old.bits >= 32 else old  # or LLVM makes it a masked store
        code.store(code.select(mask, value, old), start, access.unaligned)
    elif access.has_mask_registers:
        part()
    else:  # a masked store takes dozens of cycles on AMD's cores
        code.choose(code.all(mask), whole, part)


def _scatter(access: _Access, value: Reg) -> None:
    code, mask, offsets = access.plane.code, access.mask, access.offsets
    if mask is None and isinstance(offsets, Linear) and access.short_stride == -1:
        lowest = access.plane.lane_of(offsets, value.width - 1)
        backward = code.shuffle(value, value, range(value.width)[::-1])
        code.store(backward, address(access.plane, access.buffer, lowest), access.unaligned)
    elif access.has_mask_registers and not (mask is None and isinstance(offsets, Linear)):
        pointers, on = access.addresses()
        code.call(f"masked.scatter.{value.suffix}.{pointers.suffix}", None, value, pointers, on)
    else:
        for lane, at in enumerate(access.each_address()):
            code.store(code.extract(value, lane), at, ", align 1" if mask else access.unaligned)


def prefetch(plane: Plane, op: Op) -> None:
    at = address(plane, op.attr, plane.lane_of(offsets_of(plane, op.attr, op.args[0]), 0))
    fetch(plane.code, at)


def fetch(code: Code, at: Reg) -> None:
    for_reading, into_every_level, data = (constant(flag, "i32") for flag in (0, 3, 1))
    code.call("prefetch.p0", None, at, for_reading, into_every_level, data)
