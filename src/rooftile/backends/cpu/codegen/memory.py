"""Loads and stores: one element, a run of them, or a gather, with or without a mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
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
        return self.plane.frame.region(self.buffer).tag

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
    return plane.code.offset(plane.own(plane.frame.region(buffer)), offset, f"i{8 * buffer.step}")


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
    """An index that is clamped, wrapped or widened is still a run in most planes: look."""
    plane, buffer, offsets = access.plane, access.buffer, access.offsets
    hopeful = op.args[0] in plane.facts.arithmetical and buffer.space != "local"
    if not plane.facts.varies(op) and not access.width:
        way = "scalar"
    elif isinstance(offsets, Linear):
        way = "vector" if offsets.stride == buffer.dtype.itemsize // buffer.step else "strided"
    else:
        way = "gather" if op.kind == "load" else "scatter"
    plane.frame.ways.setdefault(op, way)
    if not (hopeful and isinstance(offsets, Reg)):
        return how(access)
    run = Linear(plane.code.extract(offsets, 0), buffer.dtype.itemsize // buffer.step)
    found = plane.code.all(plane.code.compare("eq", offsets, plane.vector(run)))
    return plane.code.choose(found, lambda: how(replace(access, offsets=run)), lambda: how(access))


def load(plane: Plane, op: Op) -> Value:
    varies = plane.facts.varies(op)
    mask = op.args[2] if len(op.args) > 2 else None
    loaded = _perform(op, _access(plane, op, op.type.width, mask, varies), _load)
    assert loaded
    if op.dtype.kind == "b":
        loaded = plane.code.compare("ne", loaded, 0)
    return loaded if varies else Linear(loaded)


def _load(access: _Access) -> Reg:
    code, mask, start = access.plane.code, access.mask, access.start
    zero = constant(0, access.element, access.width)
    if start is None:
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


def store(plane: Plane, op: Op) -> None:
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
        if mask is None and isinstance(access.offsets, Linear):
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
