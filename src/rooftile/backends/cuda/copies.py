"""The kernel that copies between views with any strides, which the driver's copies cannot."""

from __future__ import annotations

from functools import reduce

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.types import UNSIGNED
from rooftile.runtime.device import DeviceView


def copy_program(itemsize: int, rank: int, alignment: int) -> Program:
    """Launch it over the views' shape, with the source and then the target."""
    dtype = UNSIGNED[8 * itemsize]
    source, target = (
        Buffer(name, "global", dtype, (), (False,) * rank, alignment) for name in ("from", "to")
    )
    program = Program("copy", [source, target], plane_dim=32, over_rank=rank)
    b = Builder(program)

    def offset(buffer: Buffer) -> Op:
        terms = [
            b.apply("mul", b.leaf("position", axis), b.leaf("stride", (buffer, axis)))
            for axis in range(rank)
        ]
        return reduce(lambda x, y: b.apply("add", x, y), terms)

    b.store(target, offset(target), b.load(source, offset(source)))
    return program


def is_dense(view: DeviceView) -> bool:
    """Whether the elements lie in row-major order, with nothing between them."""
    expected = view.dtype.itemsize
    for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if extent > 1 and stride != expected:
            return False
        expected *= extent
    return True
