"""Loads and stores: one element, a run of them, or a gather, with or without a mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rooftile.backends.cpu.codegen import stages
from rooftile.backends.cpu.codegen.facts import MAX_SHUFFLED
from rooftile.backends.cpu.codegen.plane import Guess, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of, sequence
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

    @property
    def element(self) -> str:
        return stored_element(self.buffer)

    @property
    def tag(self) -> str:
        return self.plane.frame.region(self.buffer, self.plane.lanes).tag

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
        usable = isinstance(stride, int) and aligned and self.width >= 4 and self.width % 2 == 0
        return stride if usable and isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED else 0

    def lowest(self, skipped: int = 0) -> Reg:
        """With a short stride: the lowest element's address, or that of one `skipped` later."""
        assert isinstance(self.offsets, Linear)
        back = min(self.short_stride, 0) * (self.width - 1)
        offset = self.plane.code.binary("add", self.offsets.base, back + skipped)
        return address(self.plane, self.buffer, offset)

    @property
    def may_overrun(self) -> bool:
        """Whether a run may touch the elements that are off: only this thread sees them."""
        return self.anchored and self.buffer.space != "global"

    @property
    def has_mask_registers(self) -> bool:
        return self.plane.mask_element == "i1"

    def each_address(self) -> list[Reg]:
        offsets = (self.plane.lane_of(self.offsets, lane) for lane in range(self.width))
        return [address(self.plane, self.buffer, offset) for offset in offsets]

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


def address(plane: Plane, buffer: Buffer, offset: Reg) -> Reg:
    start = plane.own(plane.frame.region(buffer, plane.lanes))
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
        offsets = Linear(plane.first(offset), step)
        return _Access(plane, op.attr, offsets, width, plane.first(mask) if mask else None)
    on = plane.active()
    if mask:
        on = plane.code.binary("and", on, plane.vector(mask)) if on else plane.vector(mask)
    return _Access(plane, op.attr, offsets_of(plane, op.attr, offset), plane.lanes, on, not mask)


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

    if isinstance(offsets, Guess):
        if offsets.line.stride or (op.kind == "load" and (access.anchored or not access.mask)):
            return trying(offsets.holds, offsets.line, lambda: how(access))
    elif isinstance(offsets, Reg) and op.args[0] in plane.facts.runs and buffer.space != "local":
        run = Linear(code.extract(offsets, 0), buffer.dtype.itemsize // buffer.step)
        found = code.all(code.compare("eq", offsets, plane.vector(run)))
        return trying(found, run, lambda: how(access))
    shuffles = op.kind == "load" and not access.mask
    return likely_rows(plane.facts.row_lengths.get(op, ()) if shuffles else ())


def load(plane: Plane, op: Op) -> Value:
    varies = plane.facts.varies(op)
    mask = op.args[2] if len(op.args) > 2 else None
    plane.frame.ways.setdefault(op, plane.facts.way(op))
    loaded: Reg | None
    if op in plane.facts.stages:
        loaded = stages.load(plane, op, stored_element(op.attr))
    else:
        loaded = _perform(op, _access(plane, op, op.type.width, mask, varies), _load)
    assert loaded
    if op.dtype.kind == "b":
        loaded = plane.code.compare("ne", loaded, 0)
    return loaded if varies else Linear(loaded)


def _load(access: _Access) -> Reg:
    code, mask, start = access.plane.code, access.mask, access.start
    zero = constant(0, access.element, access.width)
    if start is None:
        if access.anchored and isinstance(access.offsets, Linear) and access.offsets.stride == 0:
            at = address(access.plane, access.buffer, access.offsets.base)
            return code.splat(code.load(at, zero.element, 0, access.unaligned), access.width)
        if mask is None and access.short_stride:
            return _load_and_shuffle(access)
        if mask is None and isinstance(access.offsets, Linear):
            addresses = access.each_address()
            return code.pack([code.load(at, zero.element, 0, access.unaligned) for at in addresses])
        pointers, on = access.addresses()
        name = f"masked.gather.{zero.suffix}.{pointers.suffix}"
        gathered = code.call(name, zero, pointers, on, zero)
        return code.select(mask, gathered, zero) if mask and not access.anchored else gathered

    def whole() -> Reg:
        return code.load(start, access.element, access.width, access.unaligned)

    def part() -> Reg:
        assert mask
        return code.call(f"masked.load.{zero.suffix}.p0", zero, start, mask, zero, tag=access.tag)

    if mask is None or access.may_overrun:
        return whole()
    if not access.width:
        return code.choose(mask, whole, lambda: zero)
    native = access.has_mask_registers or (
        "avx" in access.plane.frame.machine.features and zero.bits >= 32
    )
    return part() if native else code.choose(code.all(mask), whole, part)


def _load_and_shuffle(access: _Access) -> Reg:
    """In two halves that overlap, so that nothing past the last element is read."""
    code, stride, width = access.plane.code, abs(access.short_stride), access.width
    half, overlap = width // 2 * stride, stride - 1
    low, high = (
        code.load(access.lowest(skipped), access.element, half, access.unaligned)
        for skipped in (0, half - overlap)
    )
    picks = [at + overlap * (at >= half) for at in range(0, 2 * half, stride)]
    return code.shuffle(low, high, picks if access.short_stride > 0 else picks[::-1])


def store(plane: Plane, op: Op) -> None:
    plane.frame.ways.setdefault(op, plane.facts.way(op))
    group = plane.facts.groups.get(op, (op,))
    if op in plane.facts.stages and not plane.mask:
        stages.store(plane, op, _stored(plane, op))
    elif len(group) > 1 and not plane.mask:
        _store_rows(plane, group)
    else:
        for member in group:
            _store_one(plane, member)


def _stored(plane: Plane, op: Op) -> Reg:
    return plane.code.convert("zext", plane.vector(op.args[2]), stored_element(op.attr))


def _store_one(plane: Plane, op: Op) -> None:
    value, mask = op.args[2], op.args[3] if len(op.args) > 3 else None
    varies = plane.facts.varies(op) or (op.attr.space == "local" and plane.lanes > 1)
    access = _access(plane, op, value.type.width, mask, varies)
    stored = plane.vector(value) if varies else plane.first(value)
    stored = plane.code.convert("zext", stored, access.element)
    _perform(op, access, lambda chosen: _store(chosen, stored))


def _store_rows(plane: Plane, group: tuple[Op, ...]) -> None:
    """One store for each column of short rows."""
    code, lanes, length, offsets = plane.code, plane.lanes, len(group), plane[group[0].args[0]]
    assert isinstance(offsets, Linear)

    def interleaved() -> None:
        columns = [_stored(plane, op) for op in group]
        columns += [columns[0]._replace(name="poison")] * (length == 3)
        left, right = (
            code.join(columns[: len(columns) // 2]),
            code.join(columns[len(columns) // 2 :]),
        )
        picks = [at % length * lanes + at // length for at in range(length * lanes)]
        access = _Access(plane, group[0].attr, Linear(offsets.base, 1), length * lanes, None)
        _store(access, code.shuffle(left, right, picks))

    def in_turn() -> None:
        for op in group:
            _store_one(plane, op)

    if isinstance(offsets.stride, int):
        interleaved()
    else:
        code.choose(code.compare("eq", offsets.stride, length), interleaved, in_turn)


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
        if mask is None and access.short_stride == -1:
            backward = code.shuffle(value, value, range(value.width)[::-1])
            code.store(backward, access.lowest(), access.unaligned)
        elif mask is None and isinstance(access.offsets, Linear):
            for lane, at in enumerate(access.each_address()):
                code.store(code.extract(value, lane), at, access.unaligned)
        else:
            pointers, on = access.addresses()
            code.call(f"masked.scatter.{value.suffix}.{pointers.suffix}", None, value, pointers, on)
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

    def part() -> None:
        assert mask
        code.call(f"masked.store.{value.suffix}.p0", None, value, start, mask, tag=access.tag)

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


def prefetch(plane: Plane, op: Op) -> None:
    at = address(plane, op.attr, plane.lane_of(offsets_of(plane, op.attr, op.args[0]), 0))
    for_reading, into_every_level, data = (constant(flag, "i32") for flag in (0, 3, 1))
    plane.code.call("prefetch.p0", None, at, for_reading, into_every_level, data)
