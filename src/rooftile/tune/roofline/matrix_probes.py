"""Kernels that keep a device's matrix instructions as busy as they can be."""

from collections.abc import Callable
from typing import Any

from rooftile.ir import matrix
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.runtime.properties import Properties
from rooftile.tile import primitives

UNITS = 256
_CHAINS = 8  # independent sums, which hide an instruction's latency
_COLUMNS = 256


def by_planes(out: rt.Tensor, rounds: Any, kind: rt.Const[str]) -> None:
    word = rt.u32(rt.lane() + 1) * 0x01010101
    chains = tuple(rt.vector(out.dtype(chain), 4) for chain in range(_CHAINS))
    for _ in range(rounds):
        chains = tuple(primitives.mma(kind, [word] * 4, [word] * 2, sums) for sums in chains)
    out[rt.cube_pos(), rt.unit_pos()] = sum(chains[1:], chains[0]).max()


def by_groups(out: rt.Tensor, rounds: Any, kind: rt.Const[str]) -> None:
    given = matrix.KINDS[kind][0]
    width, depth = matrix.ROW // given.itemsize, matrix.DEPTH // given.itemsize
    stage, sums = primitives.swizzled((_COLUMNS, width), given), rt.local(_COLUMNS // 2, out.dtype)
    for column in range(width):
        stage[rt.unit_pos(), column] = (column + rt.unit_pos()) % 7 - 3  # zeros run too fast
    sums.store(0, rt.vector(out.dtype(0), len(sums)))
    primitives.fence_shared()
    rt.sync_cube()
    for _ in range(rounds):
        primitives.group_fence()
        for step in rt.unroll(range(0, width, depth)):
            primitives.group_mma(kind, sums, stage, (0, step), stage, (0, step))
        primitives.group_commit()
        primitives.group_wait(1)
    primitives.group_wait(0)
    out[rt.cube_pos(), rt.unit_pos()] = sums.load(0, len(sums)).max()


def fastest(properties: Properties, dtype: DType) -> tuple[Callable[..., None], int]:
    """The kernel for a type, and the flops of one plane's round."""
    if f"wgmma.{dtype}" in properties.matrix_instructions:
        return by_groups, 2 * 16 * _COLUMNS * matrix.ROW // dtype.itemsize
    return by_planes, 2 * 16 * 8 * _CHAINS * matrix.DEPTH // dtype.itemsize
