"""Roles that split once: one unit issues bulk copies, and the main planes use what arrives."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir import matrix
from rooftile.ir.nodes import Slot
from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, to_index, to_op
from rooftile.tile.kernel.regions import Region, Root, Tiling
from rooftile.tile.kernel.stages import Reader, StagedWalk
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.boxes import Instance, Int
from rooftile.tile.partition.roles import LoadSpecialization, Role
from rooftile.tile.primitives import copies, matrices, rings
from rooftile.tile.primitives.offer import emit, having
from rooftile.tile.primitives.swizzling import Swizzled

_LOADER_REGISTERS = 40

Steps = Iterator[tuple[Region, tuple[View, ...]]]


@dataclass(frozen=True, eq=False)
class _Ring:
    """Each role keeps its own place in the ring, from one tile of the cube to the next."""

    stages: list[Swizzled]
    full: copies.Barriers
    empty: copies.Barriers
    places: dict[Role, tuple[Slot, Slot]]  # the slot, and the parity of the lap

    def advance(self, role: Role) -> tuple[Any, Any]:
        """Move on, and give the place that is left."""
        b, place = active().builder, self.places[role]
        values: list[Any] = [Value(b.get(held)) for held in place]
        slot, lap = values
        wraps = slot == self.stages[0].shape[0] - 1
        following = rt.where(wraps, 0, slot + 1), rt.where(wraps, lap ^ 1, lap)
        for held, value in zip(place, following, strict=True):
            b.set(held, convert(value, rt.i32))
        return slot, lap


class _Entry:
    """The kernel's start. Rings are only known later, so their setup is written back into it."""

    def __init__(self) -> None:
        b = active().builder
        self.every_unit = b.control("if", b.const(True, rt.bool_)).blocks[0]
        self.first_unit = b.control("if", to_op(rt.unit_pos() == 0)).blocks[0]
        self.rings: dict[Hashable, _Ring] = {}

    def ring(self, operands: Sequence[rings.RingOperand], depth: int, planes: int) -> _Ring:
        """Both roles, and all walks over the same shapes, get the same one."""
        key = depth, *((operand.shape, operand.source.dtype) for operand in operands)
        if key not in self.rings:
            b, stages = active().builder, [operand.allocate(depth) for operand in operands]
            full, empty = (copies.Barriers(depth)._unchecked() for _ in range(2))
            places = {role: (Slot(rt.i32.scalar), Slot(rt.i32.scalar)) for role in Role}
            ring = _Ring(stages, full, empty, places)
            with b.inside(self.every_unit):
                for held in (held for place in places.values() for held in place):
                    b.set(held, b.const(0, rt.i32))
            with b.inside(self.first_unit):
                for slot in range(depth):
                    ring.full.init(slot, 1)
                    ring.empty.init(slot, planes)
            self.rings[key] = ring
        return self.rings[key]


@dataclass(frozen=True, eq=False)
class _Split(Tiling):
    """A launch as one role sees it."""

    loading: bool
    plane: Int
    entry: _Entry = field(repr=False)

    @property
    def instance(self) -> Instance:
        first = self.roles.load_only * self.roles.loaders_first
        return replace(super().instance, plane=self.plane - first)

    @property
    def is_main(self) -> Any:
        return not self.loading


def _main_registers(launch: Tiling) -> int | None:
    """What each main unit can have if the loaders give theirs up, where that is a gain."""
    roles, entry = launch.roles, matrix.entry_registers(rt.cube_dim())
    whole = roles.main % matrix.GROUP == roles.load_only % matrix.GROUP == 0
    if not whole or "setmaxnreg" not in active().properties.features:
        return None
    spare = entry * roles.total - _LOADER_REGISTERS * roles.load_only
    share = min(spare // roles.main // 8 * 8, 240)
    return share if share > entry else None


@rt.function
def by_role(p: Root) -> Iterator[Region]:
    """`for cube in by_role(p)` is `for cube in p`, compiled once for each role.

    In the loaders' copy one unit runs, and `tile.staged` issues `Reader.BULK` copies and gives no
    steps. In the main planes' copy, it gives each step as its stages arrive.
    """
    having("tma")
    if not isinstance(p, Root) or not p._launch.roles.load_only:
        raise CompileError(
            "by_role takes a partitioning with fillers. Add .filled_by(4) to its walk"
        )
    launch, entry = p._launch, _Entry()
    rt.sync_cube()
    roles, registers = launch.roles, _main_registers(launch)
    # A shuffle shows the compiler that a plane agrees on this, so what follows from it is uniform.
    plane = rt.plane_broadcast(rt.plane_pos(), 0) % 32

    def seen_by(loading: bool) -> Root:
        split = _Split(launch.signature, launch.root, roles, loading, plane, entry)
        return replace(p, _launch=split, _main_only=not loading)

    if roles.is_loader(plane):
        if registers:
            matrices.set_registers(_LOADER_REGISTERS)
        if rt.unit_pos() == (0 if roles.loaders_first else roles.main * rt.plane_dim()):
            yield from seen_by(True)
    else:
        if registers:
            matrices.set_registers(registers)
        emit("tma", "sync_planes", attr=p._team().working)  # which tells tiles who can meet here
        yield from seen_by(False)


def is_loader(region: Region) -> bool:
    """Whether this is the loaders' copy of a loop over `by_role`. It is known at compile time."""
    if not isinstance(region, Region):
        raise CompileError(f"is_loader takes a region of a partitioning, not {region!r}")
    return isinstance(region._launch, _Split) and region._launch.loading


def staged(
    walk: StagedWalk,
    views: Sequence[View],
    readers: Sequence[Reader],
    depth: int,
    loads: LoadSpecialization | None,
    dtype: Any,
) -> Steps:
    """`tile.staged`, for swizzled stages."""
    if dtype is not None:
        raise CompileError("a swizzled stage holds its view's own type, so it takes no dtype=")
    if loads and loads.sides(Role.MAIN if Reader.BULK in readers else Role.LOAD_ONLY):
        raise CompileError(
            "load-only planes issue Reader.BULK's copies, and main planes the others"
        )
    operands, launch = rings.operands_of(walk, views, readers), walk.region._launch
    if Reader.BULK not in readers:
        return rings.in_lockstep(walk, operands, depth)
    having("tma")
    if not isinstance(launch, _Split) or {*readers} != {Reader.BULK} or depth < 2:
        raise CompileError(
            "Reader.BULK fills all the stages of a ring of depth 2 or more, inside "
            "`for cube in primitives.by_role(p)`"
        )
    if {*walk.region._stopped} & {*walk.level.axes}:
        raise CompileError(
            "Reader.BULK copies whole steps, so until() cannot end a walk of it. "
            "Pass steps= to tile.staged, or use Reader.ASYNC"
        )
    ring = launch.entry.ring(operands, depth, launch.roles.main)
    return _produce(walk, operands, ring) if launch.loading else _consume(walk, operands, ring)


def _require_same_edge(operand: rings.RingOperand, region: Region) -> None:
    """The hardware writes zeros past the tensor's edge, which must then be the space's too."""
    trace, tensor = active(), operand.tensor
    for axis, extent in zip(operand.order, tensor.shape, strict=True):
        if trace.checked and axis in region._launch.signature.overhanging:
            has, needs = (to_index(n, "an extent") for n in (extent, region._launch.root[axis].end))
            trace.check(
                trace.builder.apply("eq", has, needs),
                *(f"{tensor} has ", has, f" elements along {axis!r}, and the space ", needs),
                ". Reader.BULK needs them equal: slice the array on the host",
                error=KernelIndexError,
            )


@rt.function
def _produce(walk: StagedWalk, operands: Sequence[rings.RingOperand], ring: _Ring) -> Steps:
    size = sum(math.prod(o.shape) * o.source.dtype.itemsize for o in operands)
    for operand in operands:
        _require_same_edge(operand, walk.region)
    for number in range(walk.total):
        (slot, lap), box = ring.advance(Role.LOAD_ONLY), walk.step(number)._box
        ring.empty.wait(slot, lap ^ 1)
        ring.full.arrive(slot, size)
        for operand, stages in zip(operands, ring.stages, strict=True):
            corner = tuple([box[axis].origin for axis in operand.order])
            copies.bulk_copy(stages[slot], operand.tensor._unchecked(), corner, ring.full, slot)
    yield from ()


@rt.function
def _release(ring: _Ring, slot: Int) -> None:
    rt.sync_plane()
    if rt.lane() == 0:
        ring.empty.arrive(slot)


def _reads_plainly(step: rings.TracedOps, ring: _Ring) -> bool:
    """The lowering of tiles adds the fences for what becomes of a `tile_load`."""
    ops = [op for op in step if op.kind in ("load", "load_matrices")]
    read = {op.attr if op.kind == "load" else op.attr[0] for op in ops}
    return any(stage._buffer in read for stage in ring.stages)


@rt.function
def _consume(walk: StagedWalk, operands: Sequence[rings.RingOperand], ring: _Ring) -> Steps:
    """An accumulator's `group_mma`s run on into the next step, which then frees their stage."""
    whole_walk, before = rings.TracedOps(), rt.i32(0)
    for number in range(walk.total):
        (slot, lap), step = ring.advance(Role.MAIN), walk.step(number)
        exits = len(active().exits)
        ring.full.wait(slot, lap)
        pairs, traced = zip(operands, ring.stages, strict=True), rings.TracedOps()
        yield step, tuple([operand.view(stages[slot], step) for operand, stages in pairs])
        if len(active().exits) != exits:
            raise CompileError("the loaders cannot follow a `break` or `return` from this loop")
        if _reads_plainly(traced, ring):
            copies.fence_shared()  # or the next copy may overtake those reads, despite the barrier
        if traced.include("group_mma"):
            matrices.group_commit()
            matrices.group_wait(1)
            if number > 0:
                _release(ring, before)
            before = slot
        else:
            _release(ring, slot)
    if whole_walk.include("group_mma"):
        matrices.group_wait(0)
        if walk.total > 0:
            _release(ring, before)
