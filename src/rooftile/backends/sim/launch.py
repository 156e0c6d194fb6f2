"""Runs a launch, a batch of cubes at a time."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import Any

import numpy as np

from rooftile.backends.sim.arguments import lay_out
from rooftile.backends.sim.batch import CUBE, LANE, PLANE, UNIFORM, Batch, Clock, along, cube_shape
from rooftile.backends.sim.control import flatten
from rooftile.backends.sim.flight import Contested
from rooftile.backends.sim.groups import Group, schedule
from rooftile.backends.sim.memory import Allocation, Memory
from rooftile.backends.sim.spinning import watched_buffers
from rooftile.errors import InternalError
from rooftile.ir.nodes import TOUCHES, Buffer, Op, Program
from rooftile.ir.numerics import Values

# A batch is large enough to hide the cost of a NumPy call, and small enough to stay in cache.
_BATCH_UNITS = 1 << 15
_BATCH_BYTES = 1 << 27  # were no value uniform
_SHADOW_BYTES = 40  # for each element of shared memory, at most


class Simulation:
    """A program that is ready to launch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.code = flatten(program)
        ops = list(program.body.walk())
        self.leaves = {arg for op in ops for arg in op.args if arg.block is None}
        self.written = set(program.buffers("store", "atomic"))
        self.watched = watched_buffers(program)
        self.allocations = program.allocations("shared") + program.allocations("local")
        moving = [op for op in ops if op.kind in ("async_copy", "bulk_copy", "group_mma")]
        self.contested = {buffer for op in moving for buffer in op.attr[: len(TOUCHES[op.kind])]}
        units = math.prod(cube_shape(program))
        cube_bytes = 1 + units * sum(op.dtype.itemsize * max(op.type.width, 1) for op in ops)
        for buffer in self.allocations:
            extra = _SHADOW_BYTES if buffer.space == "shared" else 1
            copies = 1 if buffer.space == "shared" else units
            cube_bytes += copies * math.prod(buffer.shape) * (buffer.dtype.itemsize + extra)
        self.batch_cubes = max(1, min(_BATCH_UNITS // units, _BATCH_BYTES // cube_bytes))

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        given = dict(zip(self.program.params, args, strict=True))
        arrays = {param: arg for param, arg in given.items() if isinstance(param, Buffer)}
        storages = lay_out(arrays, self.written, self.watched)
        clock, count = Clock(), math.prod(grid)
        for start in range(0, count, self.batch_cubes):
            cubes = range(start, min(start + self.batch_cubes, count))
            batch = Batch(self.program, grid, cubes, clock)
            memories = {buffer: Memory(batch, buffer, its) for buffer, its in storages.items()}
            for buffer in self.allocations:
                kind = Contested if buffer in self.contested else Allocation
                memories[buffer] = kind(batch, buffer, buffer in self.watched)
            self._run(batch, memories, given)

    def _run(self, batch: Batch, memories: dict[Buffer, Memory], given: dict[Any, Any]) -> None:
        try:
            with np.errstate(all="ignore"):
                values: dict[object, Any] = {
                    op: _leaf(op, batch, memories, given) for op in self.leaves
                }
                schedule(Group(batch, memories, self.code, batch.present, batch.present, values))
        finally:
            for _, text in sorted(batch.printed, key=itemgetter(0)):
                print(text, end="")


def _leaf(op: Op, batch: Batch, memories: dict[Buffer, Memory], given: dict[Any, Any]) -> Values:
    dtype = op.dtype.dtype
    match op.kind:
        case "position" | "cube":
            cubes = np.arange(batch.cubes.start, batch.cubes.stop)
            place = batch.coordinates(cubes)[op.attr].astype(dtype)
            return along(CUBE, place if (place != place[0]).any() else place[:1])
        case "plane":
            return along(PLANE, np.arange(batch.planes, dtype=dtype))
        case "lane":
            return along(LANE, np.arange(batch.lanes, dtype=dtype))
        case "const":
            value = op.attr
        case "arg":
            value = given[op.attr]
        case "grid":
            value = batch.grid[op.attr]
        case "extent" | "stride":
            layout = memories[op.attr[0]].layout
            value = (layout.shape if op.kind == "extent" else layout.strides)[op.attr[1]]
        case _:
            raise InternalError(f"the simulator has no value for {op}")
    return np.array(value, dtype).reshape(UNIFORM)
