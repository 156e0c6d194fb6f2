"""Has a kernel's tiles lowered when its tracing ends, and refuses those that do not fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from rooftile.ir.nodes import Block, Buffer, Space
from rooftile.ir.tiles import DealtStore, Team
from rooftile.ir.types import i64
from rooftile.language.builtins.tensor import TooMuchMemory
from rooftile.language.core.trace import Trace, active
from rooftile.tile.kernel.partial_results import Audit


def lanes() -> int:
    """The elements in one of a tile's vectors."""
    return active().properties.vector_bytes // 4


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.stores: list[DealtStore] = []

    def __call__(self) -> None:
        # The passes load only now, since a process that finds its traces stored needs none.
        from rooftile.ir.passes.tiles.lowering import lower_tiles
        from rooftile.ir.passes.tiles.writer import TileTarget

        program, has = self.trace.program, self.trace.properties
        before = {*program.allocations("shared"), *program.allocations("local")}
        target = TileTarget(
            lanes=lanes(),
            registers=has.vector_registers,
            serial=has.serial_units,
            fma=has.fma,
            plane_ops="plane_ops" in has.features,
            i64=i64 in has.dtypes,
            shared_bytes=has.shared_bytes,
            matrix_instructions=has.matrix_instructions,
        )
        lower_tiles(program, target, self.stores)
        self._require_room("shared", "cube", has.shared_bytes, before)
        self._require_room("local", "unit", has.local_bytes, before)

    def _require_room(self, space: Space, owner: str, limit: int, others: set[Buffer]) -> None:
        buffers = self.trace.program.allocations(space)
        sizes = {buffer: math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers}
        tiles = [buffer for buffer in buffers if buffer not in others]
        if tiles and sum(sizes.values()) > limit:
            raise TooMuchMemory(
                f"{max(tiles, key=sizes.__getitem__).name}, does not fit. The kernel needs "
                f"{sum(sizes.values()):,} bytes of {space} memory for each {owner}, and "
                f"{self.trace.properties.model} has {limit:,}. Use a smaller region"
            )


def lower_at_the_end() -> None:
    trace = active("a tile")
    if _Lowering not in trace.audits:
        Audit.current()  # first, since it follows the tiles
        trace.audits[_Lowering] = _Lowering(trace)


@contextmanager
def dealt_store(team: Team, copies: bool) -> Iterator[None]:
    """Note what is traced inside as one store by these units, to be ordered with their others."""
    lower_at_the_end()
    trace, made = active(), Block()
    block, first = trace.builder.block, len(trace.builder.block.ops)
    yield
    made.ops = block.ops[first:]
    if team.planes > 1 or (team.whole_planes and trace.program.plane_dim > 1):
        cast(_Lowering, trace.audits[_Lowering]).stores.append(
            DealtStore([*made.walk()], team, copies)
        )
