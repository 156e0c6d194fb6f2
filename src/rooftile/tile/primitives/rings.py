"""`tile.staged` for swizzled stages, which all planes fill between barriers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import CompileError, LaunchError
from rooftile.ir import matrix
from rooftile.ir.nodes import Block, Op
from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.runtime.operands import start_of, to_view
from rooftile.tile.kernel.regions import Region, by_edge, cut_box
from rooftile.tile.kernel.sources import Source, TensorSource, read_tile, restrict
from rooftile.tile.kernel.stages import Reader, StagedWalk
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.boxes import Box, Int
from rooftile.tile.partition.level import Scope
from rooftile.tile.primitives import copies, matrices
from rooftile.tile.primitives.offer import emit
from rooftile.tile.primitives.swizzling import Swizzled, SwizzledSource, swizzled

_CHUNKS = matrix.ROW // matrix.CHUNK


@dataclass(frozen=True, eq=False)
class RingOperand:
    """A view, and the shape of its stage."""

    source: Source
    reader: Reader
    order: tuple[str, str]  # the axes of the stage's rows and columns
    shape: tuple[int, int]

    def allocate(self, depth: int) -> Swizzled:
        ring = swizzled((depth, *self.shape), self.source.dtype)._unchecked()
        ring._buffer.name = f"the stage of {self.source.axes}"
        return ring

    def view(self, stage: Swizzled, step: Region) -> View:
        source = SwizzledSource(stage, self.source.axes, self.order, step._box)
        return View(source, step, step)

    @property
    def tensor(self) -> Any:
        """With its axes in the stage's order."""
        if not isinstance(self.source, TensorSource):
            raise CompileError(f"{self.reader} copies a tensor. Give a function Reader.SWIZZLED")
        return self.source.tensor if self.source.axes == self.order else self.source.tensor.T


def operands_of(
    walk: StagedWalk, views: Sequence[View], readers: Sequence[Reader]
) -> list[RingOperand]:
    if walk.region._scopes != {Scope.CUBE}:
        raise CompileError("stages belong to a whole cube. Stage above its planes and units")
    found, step = [], walk.step(0)
    for view, reader in zip(views, readers, strict=True):
        if len(view.axes) != 2 or not reader.swizzles:
            raise CompileError(
                "where one stage is swizzled all are, and each holds a view of two axes: "
                f"not so {view} with {reader}"
            )
        along = view._source.contiguous
        rows, columns = sorted(view.axes, key=lambda a: (a == along, a in walk.level.axes))
        shape = step._static_size(rows), step._static_size(columns)
        found.append(RingOperand(view._source, reader, (rows, columns), shape))
    return found


def reader_for(array: Any) -> Reader:
    """On the host: the fastest swizzling reader that can stage the last two axes of an array."""
    x = to_view(array, "the array")
    if len(x.shape) < 2:
        raise LaunchError(f"a stage holds two axes, and the array has shape {x.shape}")
    dense = next((axis for axis in (-1, -2) if x.strides[axis] == x.dtype.itemsize), None)
    others = tuple(step for axis, step in enumerate(x.strides, -len(x.strides)) if axis != dense)
    if dense is None or any(n % matrix.CHUNK for n in (start_of(x), *others)):
        return Reader.SWIZZLED
    return Reader.ASYNC if matrix.bulk_refusal(start_of(x), x.shape, others) else Reader.BULK


class TracedOps:
    """The ops that are traced from here on, up to the end of the block."""

    def __init__(self) -> None:
        self._block = active().builder.block
        self._first = len(self._block.ops)

    def __iter__(self) -> Iterator[Op]:
        since = Block()
        since.ops = self._block.ops[self._first :]
        for op in since.walk():
            yield from op.attr.body.block.walk() if op.kind == "tile_apply" else [op]

    def include(self, kind: str) -> bool:
        return any(op.kind == kind for op in self)


def _may_run_group_mma(region: Region) -> bool:
    grouped = any(level.scope is Scope.PLANE_GROUP for level in region._below)
    return grouped and "wgmma.f16" in active().properties.matrix_instructions


@rt.function
def _fill(operand: RingOperand, stage: Swizzled, step: Region) -> None:
    """Eight neighbouring units take one row of a panel, which is one line of the source."""
    rows, columns = operand.shape
    row = rt.unit_pos() // _CHUNKS
    column = rt.unit_pos() % _CHUNKS * (stage._width // _CHUNKS)
    per_turn = rt.cube_dim() // _CHUNKS
    move = _copy if operand.reader is Reader.ASYNC else _load
    for box in by_edge(restrict(step._box, operand.order)):
        for across in rt.unroll(range(0, columns, stage._width)):
            for down in rt.unroll(range(0, rows, per_turn)):
                if down + per_turn <= rows or row + down < rows:
                    to = stage._offset((row, column), down, across)
                    move(operand, stage, to, box, (row, column), (down, across))


def _copy(operand: RingOperand, stage: Swizzled, to: Int, box: Box, at: Any, steps: Any) -> None:
    tensor, (rows, columns) = operand.tensor, (box[axis] for axis in operand.order)
    copies.require_copyable(stage, tensor)
    stride, whole = tensor._steps[0], stage._width // _CHUNKS
    own = tensor._offset + at[0] * stride + at[1]  # which no step of the walk changes
    start = own + (rows.origin * stride + columns.origin) + (steps[0] * stride + steps[1])
    count: Int = whole
    if columns.ragged:
        left = rt.i32(rt.maximum(columns.length, 0)) - rt.i32(at[1] + steps[1])
        count = rt.minimum(rt.maximum(left, 0), whole)
    if rows.ragged:
        count = rt.where(rt.i32(at[0] + steps[0]) < rt.i32(rt.maximum(rows.length, 0)), count, 0)
    emit("cp.async", "async_copy", to, start, count, attr=(stage._buffer, tensor._buffer))


def _load(operand: RingOperand, stage: Swizzled, to: Int, box: Box, at: Any, steps: Any) -> None:
    shape = dict(zip(operand.order, (1, stage._width // _CHUNKS), strict=True))
    offsets = {axis: x + step for axis, x, step in zip(operand.order, at, steps, strict=True)}
    run = read_tile(operand.source, cut_box(box, shape, offsets), shape)
    stage._flat.store(to, rt.vector([run[0, i] for i in range(run.shape[1])]))


@rt.function
def in_lockstep(
    walk: StagedWalk, operands: Sequence[RingOperand], depth: int
) -> Iterator[tuple[Region, tuple[View, ...]]]:
    """One barrier a step: past it, this step's stage is full and the last one's is free."""
    if depth < 2 or walk.region._launch.roles.load_only:
        raise CompileError(
            "all planes fill Reader.ASYNC and Reader.SWIZZLED stages while they work on others, "
            "so these take no fillers and a depth of at least 2"
        )
    rings, grouped = (
        [operand.allocate(depth) for operand in operands],
        _may_run_group_mma(walk.region),
    )
    copying = any(operand.reader is Reader.ASYNC for operand in operands)

    def start(number: Int, slot: Int) -> None:
        if number < walk.total:
            for operand, ring in zip(operands, rings, strict=True):
                _fill(operand, ring[slot], walk.step(number))
        if copying:
            copies.async_commit()  # even an empty batch, so that a wait can count them

    if copying:  # an earlier walk may have used this ring, and even have left its loop early
        copies.async_wait(0)
    rt.sync_cube()
    for number in range(depth - 1):
        start(number, number)
    reading, filling = rt.i32(0), rt.i32(depth - 1)
    for number in range(walk.total):
        if copying:
            copies.async_wait(depth - 2)
        if grouped:
            copies.fence_shared()
        rt.sync_cube()
        start(number + (depth - 1), filling)
        step, slot = walk.step(number), reading
        filling, reading = reading, rt.where(reading == depth - 1, 0, reading + 1)
        traced = TracedOps()
        yield (
            step,
            tuple([o.view(ring[slot], step) for o, ring in zip(operands, rings, strict=True)]),
        )
        if traced.include("group_mma"):
            matrices.group_commit()
            matrices.group_wait(0)
