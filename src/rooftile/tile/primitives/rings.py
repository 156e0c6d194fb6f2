"""`tile.staged` for swizzled stages, which all planes fill between barriers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import CompileError, LaunchError
from rooftile.ir import matrix
from rooftile.ir.nodes import Block, Op
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.trace import active
from rooftile.runtime.operands import start_of, to_view
from rooftile.tile.kernel.regions import Region, by_edge, cut_box
from rooftile.tile.kernel.sources import FunctionSource, Source, TensorSource, read_tile, restrict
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
            raise CompileError(
                f"{self.reader} copies a tensor. Give a function Reader.SWIZZLED, or locate= and "
                "Reader.ASYNC"
            )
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


def _chunks(operand: RingOperand) -> Iterator[tuple[tuple[Int, Int], tuple[int, int], Any]]:
    """This unit's place, each step from it, and whether that stays inside the stage.

    Eight neighbouring units take one row of a panel, which is one line of the source.
    """
    (rows, columns), width = operand.shape, matrix.ROW // operand.source.dtype.itemsize
    row, column = rt.unit_pos() // _CHUNKS, rt.unit_pos() % _CHUNKS * (width // _CHUNKS)
    per_turn = rt.cube_dim() // _CHUNKS
    for across, down in itertools.product(range(0, columns, width), range(0, rows, per_turn)):
        yield (row, column), (down, across), down + per_turn <= rows or row + down < rows


@rt.function
def _fill(operand: RingOperand, stage: Swizzled, step: Region) -> None:
    move = _copy if operand.reader is Reader.ASYNC else _load
    for box in by_edge(restrict(step._box, operand.order)):
        for at, steps, inside in list(_chunks(operand)):
            if inside:
                move(operand, stage, stage._offset(at, *steps), box, at, steps)


def _hoist_locating(operand: RingOperand, step: Region) -> None:
    """Trace it before the walk, whose steps then share what they do not change, even a division."""
    if operand.reader is Reader.ASYNC and getattr(operand.source, "locate", None):
        for at, steps, _ in _chunks(operand):
            _located(operand, step._box, at, steps)


def _located(operand: RingOperand, box: Box, at: Any, steps: Any) -> tuple[Any, Int, Any, Any]:
    """A chunk's tensor, its offset there, any index to check, and whether it is there at all."""
    source, (rows, columns) = operand.source, (box[axis] for axis in operand.order)
    if not (isinstance(source, FunctionSource) and source.locate):
        tensor = operand.tensor
        own = tensor._offset + at[0] * tensor._steps[0] + at[1]  # which no step of the walk changes
        moves = (rows.origin, columns.origin), steps
        start = sum((down * tensor._steps[0] + across for down, across in moves), own)
        return tensor, start, None, True
    places = zip(operand.order, (rows, columns), at, steps, strict=True)
    place = {axis: span.origin + (own + step) for axis, span, own, step in places}
    found = source.locate(*(place[axis] for axis in source.axes))
    if not (isinstance(found, tuple) and len(found) == 3 and isinstance(found[0], Tensor)):
        raise CompileError(f"locate= gives a tensor, an index and a bool, not {found!r}")
    tensor, index, there = found
    return tensor, tensor._unchecked()._element(index), index, there


def _copy(operand: RingOperand, stage: Swizzled, to: Int, box: Box, at: Any, steps: Any) -> None:
    tensor, start, index, there = _located(operand, box, at, steps)
    copies.require_copyable(stage, tensor)
    (rows, columns), whole = (box[axis] for axis in operand.order), stage._width // _CHUNKS
    count: Int = whole
    if columns.ragged:
        left = rt.i32(rt.maximum(columns.length, 0)) - rt.i32(at[1] + steps[1])
        count = rt.minimum(rt.maximum(left, 0), whole)
    if rows.ragged:
        count = rt.where(rt.i32(at[0] + steps[0]) < rt.i32(rt.maximum(rows.length, 0)), count, 0)
    if there is not True:
        count = rt.where(there, count, 0)
    if index is not None:
        copies.check_run(tensor, index, count)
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
    """One barrier a step: past it, this step's stage is full and an earlier one's is free."""
    if depth < 2 or walk.region._launch.roles.load_only:
        raise CompileError(
            "all planes fill Reader.ASYNC and Reader.SWIZZLED stages while they work on others, "
            "so these take no fillers and a depth of at least 2"
        )
    rings, grouped = (
        [operand.allocate(depth) for operand in operands],
        _may_run_group_mma(walk.region),
    )
    # In a deep ring, a step's `group_mma`s run on while the next one's are issued.
    lag = int(grouped and depth > 3)
    ahead = depth - 1 - lag
    copying = any(operand.reader is Reader.ASYNC for operand in operands)

    def start(number: Int, slot: Int) -> None:
        if number < walk.total:
            for operand, ring in zip(operands, rings, strict=True):
                _fill(operand, ring[slot], walk.step(number))
        if copying:
            copies.async_commit()  # even an empty batch, so that a wait can count them

    for operand in operands:
        _hoist_locating(operand, walk.step(0))
    if copying:  # an earlier walk may have used this ring, and even have left its loop early
        copies.async_wait(0)
    rt.sync_cube()
    for number in range(ahead):
        start(number, number)
    # With the last wait on a path that skips the loop, the assembler serialises its products.
    if not lag or walk.total > 0:
        whole_walk = TracedOps()
        reading, filling = rt.i32(0), rt.i32(ahead)
        for number in range(walk.total):
            if copying:
                copies.async_wait(ahead - 1)
            if grouped:
                copies.fence_shared()
            rt.sync_cube()
            start(number + ahead, filling)
            step, slot = walk.step(number), reading
            filling, reading = [rt.where(x == depth - 1, 0, x + 1) for x in (filling, reading)]
            traced = TracedOps()
            pairs = zip(operands, rings, strict=True)
            yield step, tuple([operand.view(ring[slot], step) for operand, ring in pairs])
            if traced.include("group_mma"):
                matrices.group_commit()
                matrices.group_wait(lag)
        if lag and whole_walk.include("group_mma"):
            matrices.group_wait(0)
