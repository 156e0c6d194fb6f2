"""Stages: each step of a walk copied close to the cores before it is used."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.values import as_dtype, to_index
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.pairs import PairedStage, in_pairs, pairs_of
from rooftile.tile.kernel.regions import Region, by_edge, cut_box, largest_divisor, nest, unravel
from rooftile.tile.kernel.sources import (
    Corner,
    FunctionSource,
    Source,
    Strided,
    corner_of,
    read_tile,
    restrict,
    write_tile,
)
from rooftile.tile.kernel.tiles import Tile
from rooftile.tile.kernel.vectors import load_flat, of_vectors, store_flat, vectors_of
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.boxes import Box, Int, as_interior, cdiv, is_interior
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.placement import Placement, place
from rooftile.tile.partition.roles import LoadSpecialization, Role
from rooftile.tile.partition.space import require_axes

_ROWS_AHEAD = 16


class Reader(enum.Enum):
    """How the loading units share the vectors of a stage."""

    CYCLIC = "cyclic"  # round robin over all of them, so that neighbours read neighbours
    STRIDED = "strided"  # each unit takes one run
    BY_TILE = "by tile"  # each plane takes one run, round robin over its units
    IN_PLACE = "in place"  # the operand is not staged
    SWIZZLED = "swizzled"  # plain loads, into a stage that matrix instructions can read
    ASYNC = "async"  # the same stage, by 16-byte copies in the background
    BULK = "bulk"  # the same stage, by bulk copies that one load-only unit issues

    @property
    def swizzles(self) -> bool:
        return self in (Reader.SWIZZLED, Reader.ASYNC, Reader.BULK)


@dataclass(eq=False)
class _Stage(Strided):
    """One step's box of an operand, in panels.

    A panel is as wide as `panel` along the `contiguous` axis, and dense along the others. On a CPU
    it is one leaf wide, so that a leaf reads one stream. On a GPU it is the whole stage.
    """

    tensor: Tensor
    axes: tuple[str, ...]  # in memory order
    dtype: DType
    sizes: dict[str, int]
    panel: int
    zero_filled: bool
    base: Int = 0
    corner: Corner | None = None
    padded: bool = True
    memory = "shared"

    def __post_init__(self) -> None:
        self.contiguous = self.axes[-1]

    def for_box(self, box: Box, regular: Callable[[str], bool]) -> Source:
        last = self.axes[-1]
        size = box[last].size or 0
        if self.panel == self.sizes[last] or (regular(last) and size and self.panel % size == 0):
            # A walk of the kernel's own may end short of the space's edge, or past the stage's.
            exact = not all(map(regular, self.axes))
            return replace(self, padded=False, zero_filled=False) if exact else self

        def element(*at: Int) -> Any:  # a vector of this box might straddle two panels
            return self.read(dict(zip(self.axes, at, strict=True)), {}, last, 0, True)

        return FunctionSource(element, self.axes, self.dtype)

    def locate(self, corner: Corner, step: Mapping[str, Int], axis: str) -> tuple[Int, Int]:
        assert self.corner is not None
        *leading, last = self.axes
        steps = _steps(self.sizes, self.panel)
        along, offset = corner[last] - self.corner[last], self.base
        if self.panel != self.sizes[last]:
            along = along // self.panel * steps[""] + along % self.panel
        offset += along + step.get(last, 0)
        for name in leading:
            offset += (corner[name] - self.corner[name] + step.get(name, 0)) * steps[name]
        return offset, steps.get(axis, 0)

    def panels(self) -> Tensor:
        """A stage of two axes, by panel, row and column."""
        (_, rows), (_, columns) = self.sizes.items()
        shape = columns // self.panel, rows, self.panel
        steps = _steps(self.sizes, self.panel)[""], self.panel, 1
        return replace(self.tensor, shape=shape, _steps=steps, _offset=self.base)


def _steps(sizes: dict[str, int], panel: int) -> dict[str, int]:
    """The distance between neighbours along each axis, and (under "") between panels."""
    *leading, last = sizes
    steps, step = {last: 1}, panel
    for axis in reversed(leading):
        steps[axis], step = step, step * sizes[axis]
    # A spare row keeps panels a power of two apart from landing in one cache set.
    return steps | {"": step + panel * (panel != sizes[last])}


@dataclass(frozen=True, eq=False)
class _Ring:
    """One operand's stages, and who fills them."""

    source: Source
    stage: _Stage
    size: int  # of one stage
    reader: Reader
    role: Role
    paired: str | None  # the axis along which the stage holds pairs

    def at(self, box: Box, slot: Int) -> _Stage:
        return replace(self.stage, base=slot * self.size, corner=corner_of(box))

    def filled(self, step: Region, slot: Int) -> View:
        stage: Source = self.at(self.box_of(step), slot)
        if self.paired:
            stage = PairedStage(stage, self.paired, step._box[self.paired])
        return View(stage, step, step)

    def box_of(self, step: Region) -> Box:
        """What a stage holds of this step, which overhangs where the stage is the larger."""
        box = dict(restrict(step._box, self.stage.axes))
        if self.paired:
            box[self.paired] = in_pairs(box[self.paired], step.origin(self.paired))
        for axis, size in self.stage.sizes.items():
            if size != box[axis].size:
                box[axis] = replace(box[axis], size=size, ragged=True)
        return box


def _room(step: Region, axis: str) -> int:
    """The step's size, rounded up to the whole tiles that the levels below read."""
    tile = next((level.tile[axis] for level in step._below if axis in level.axes), 1)
    return int(cdiv(step._static_size(axis), tile) * tile)


def _ring(view: View, step: Region, level: Level, depth: int, how: tuple[Any, ...]) -> _Ring:
    reader, role, dtype, dense = how
    require_axes([dense] if dense else [], view.axes, "the view")
    order = sorted(
        view.axes, key=lambda a: (a == dense, step._static_size(a) > 1, a not in level.axes)
    )
    sizes = {axis: _room(step, axis) for axis in order}
    last, one_unit = order[-1], rt.cube_dim() == 1
    element, walked = (
        view.dtype if dtype is None else as_dtype(dtype),
        [a for a in order if a in level.axes],
    )
    of_bytes = view.dtype.is_int and view.dtype.bits == 8 and element is rt.i16
    paired = walked[0] if one_unit and of_bytes and len(walked) == 1 else None
    if paired:
        sizes[paired], element = cdiv(sizes[paired], 2), rt.i32
    leaf = dict(step._levels._leaf).get(last, 1)
    panel = leaf if one_unit and last not in level.axes and sizes[last] % leaf == 0 else sizes[last]
    size = _steps(sizes, panel)[""] * (sizes[last] // panel)
    tensor = allocate("shared", depth * size, element, f"the stage of {view.axes}")
    stage = _Stage(tensor, tuple(order), element, sizes, panel, zero_filled=not one_unit)
    return _Ring(view._source, stage, size, reader, role, paired)


@rt.function
def _fill_alone(source: Source, stage: _Stage, box: Box) -> None:
    """Pack the panels that reach into the space, reading the source in its own order."""
    along, last = source.contiguous, stage.axes[-1]
    wide = stage.panel if stage.panel <= 8 * lanes() else largest_divisor(stage.panel, 2 * lanes())
    shape = dict.fromkeys(stage.axes, 1) | {last: wide}
    piece = shape
    if along is not None and along != last:
        shape = shape | {along: largest_divisor(stage.sizes[along], lanes())}
        piece = shape | {last: wide if wide % lanes() else lanes()}  # a square takes the least code
    order = sorted(stage.axes, key=lambda axis: axis == (along or last))
    for offsets in nest([(0, box[axis].length, shape[axis]) for axis in order]):
        part = dict(cut_box(box, shape, dict(zip(order, offsets, strict=True))))
        part |= as_interior({axis: part[axis] for axis in order if shape[axis] == 1})
        for start in Range(0, wide, piece[last], 1) if piece[last] < wide else (0,):
            own = cut_box(part, {last: piece[last]}, {last: start})
            if along is not None and len(order) > 1:  # rows are too short for the CPU's prefetcher
                for row in rt.unroll(range(piece[order[-2]])):
                    source.prefetch(corner_of(own), {order[-2]: _ROWS_AHEAD + row})
            write_tile(stage, as_interior(own), _read(source, own, {a: piece[a] for a in order}))


@rt.function
def _read(source: Source, box: Box, shape: dict[str, int]) -> Tile:
    """Several rows at an edge come through memory, in a loop, which takes less code than masks."""
    *leading, _ = shape
    tall = [axis for axis in leading if shape[axis] > 1]
    if (inside := is_interior(box)) is True or inside:
        return read_tile(source, as_interior(box), shape)
    if len(tall) != 1:
        return read_tile(source, box, shape)
    count, row = shape[tall[0]], shape | {tall[0]: 1}
    rows = allocate("local", (count, math.prod(row.values())), source.dtype)._unchecked()
    for i in Range(0, count, 1, 1):
        store_flat(rows[i], read_tile(source, cut_box(box, {tall[0]: 1}, {tall[0]: i}), row))
    return of_vectors(
        shape, [v for i in rt.unroll(range(count)) for v in vectors_of(load_flat(rows[i], row))]
    )


@rt.function
def _fill_together(ring: _Ring, region: Region, box: Box, slot: Int) -> None:
    """Fill the whole stage, with zeros past the edge, by the planes of the operand's role."""
    stage, roles, width = ring.at(box, slot), region._launch.roles, rt.plane_dim()
    along = ring.source.contiguous or stage.axes[-1]
    run = largest_divisor(stage.sizes[along], lanes())
    shape = {axis: 1 for axis in stage.axes if axis != along} | {along: run}
    counts = {axis: stage.sizes[axis] // size for axis, size in shape.items()}
    planes = roles.load_only if ring.role is Role.LOAD_ONLY else roles.main
    tasks, plane = math.prod(counts.values()), roles.index_in_role(rt.plane_pos())
    turns = cdiv(tasks, planes * width)
    if region._launch.is_main ^ (ring.role is Role.LOAD_ONLY):
        for edge in by_edge(box):
            for (turn,) in nest([(0, turns, 1)]):
                if ring.reader is Reader.CYCLIC:
                    task = (turn * planes + plane) * width + rt.lane()
                elif ring.reader is Reader.STRIDED:
                    task = (plane * width + rt.lane()) * turns + turn
                else:
                    task = (plane * turns + turn) * width + rt.lane()
                if tasks % (planes * width) == 0 or task < tasks:
                    offsets = {axis: i * shape[axis] for axis, i in unravel(task, counts).items()}
                    part = cut_box(edge, shape, offsets)
                    write_tile(stage, as_interior(part), read_tile(ring.source, part, shape))


def per_view(given: Any, count: int, what: str) -> list[Any]:
    if not isinstance(given, tuple | list):
        return [given] * count
    if len(given) != count:
        raise CompileError(f"staged has {count} views, but {len(given)} {what}")
    return list(given)


class StagedWalk:
    """The steps of the walk below a region, by their number."""

    def __init__(self, region: Region, most: Any = None) -> None:
        if not region._below or region._below[0].scope is not None:
            raise CompileError("tile.staged needs a region whose next level is a walk")
        self.region, self.level = region, region._below[0]
        launch = region._launch
        self.placement: Placement = place(
            launch.signature, region._depth, region._box, launch.instance
        )
        self.counts = [rt.maximum(cdiv(stop, step), 0) for _, stop, step in self.placement.loops]
        self.total = math.prod(self.counts)
        if most is not None:
            to_index(most, "steps")  # which refuses what is no int
            self.total = rt.minimum(self.total, rt.maximum(most, 0))

    def step(self, number: Int) -> Region:
        counters: list[Int] = []
        for i in reversed(range(len(self.counts))):
            counters.append((number % self.counts[i] if i else number) * self.placement.loops[i][2])
            number = number // self.counts[i] if i else 0
        depth = self.region._depth + 1
        return self.region._child(self.level, self.placement, counters[::-1], depth, False)

    def rings(
        self,
        views: Sequence[View],
        depth: int,
        readers: Any,
        loads: LoadSpecialization | None,
        dtype: Any,
        dense: Any,
    ) -> list[_Ring | None]:
        default = Role.LOAD_ONLY if self.level.fillers else Role.MAIN
        roles = per_view((loads.lhs, loads.rhs) if loads else default, len(views), "roles")
        if Role.LOAD_ONLY in roles and not self.region._launch.roles.load_only:
            raise CompileError("a load-only operand needs fillers. Add .filled_by(n) to the walk")
        readers = [Reader(reader) for reader in per_view(readers, len(views), "readers")]
        if {*readers} - {Reader.IN_PLACE} and rt.cube_dim() > 1:
            if self.region._main_only and Role.LOAD_ONLY in roles:
                raise CompileError(
                    "fillers have no part in this region, so they cannot load its stages. "
                    "Put filled_by on the outermost staged walk only"
                )
            if self.region._scopes - {Scope.CUBE}:
                raise CompileError(
                    "stages belong to a whole cube. Stage above its planes and units"
                )
        hows = zip(
            readers,
            roles,
            per_view(dtype, len(views), "dtypes"),
            per_view(dense, len(views), "dense axes"),
            strict=True,
        )
        return [
            None if how[0] is Reader.IN_PLACE else _ring(view, self.step(0), self.level, depth, how)
            for view, how in zip(views, hows, strict=True)
        ]


@rt.function
def fill_rings(rings: Sequence[_Ring], step: Region, slot: Int) -> None:
    for ring in rings:
        source, box = ring.source, ring.box_of(step)
        if rt.cube_dim() > 1:
            _fill_together(ring, step, box, slot)
        elif ring.paired:
            pairs = pairs_of(source, ring.paired, step._box[ring.paired])
            _fill_alone(pairs, ring.at(box, slot), box)
        elif source.pack and source.contiguous == ring.stage.contiguous:
            source.pack(ring.at(box, slot).panels(), step)
        else:
            _fill_alone(source, ring.at(box, slot), box)
