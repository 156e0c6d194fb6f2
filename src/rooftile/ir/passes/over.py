"""Deals the independent units of an `over` program to cubes, for GPUs."""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Scalar, Slot
from rooftile.ir.types import UNSIGNED, DType, u32


def flatten_over(program: Program, units: int) -> None:
    """Make `program` a plain one, with cubes of `units` units.

    The extents become its last parameters; their product must fit the index type. Launch it on any
    grid `(x, y, 1)` that has enough units, and fewer than the unsigned index type counts.
    """
    index, unsigned = program.index, UNSIGNED[program.index.bits]
    params = [Scalar(f"extent{axis}", index) for axis in range(program.over_rank)]
    body, program.body = program.body, Block()
    program.params += params
    program.cube_dim, program.over_rank = (units, 1, 1), 0

    b = Builder(program)
    extents = [b.leaf("arg", param) for param in params]
    cube = _flat(b, b.leaf("cube", 1), b.leaf("grid", 0), b.leaf("cube", 0))
    unit = _flat(b, b.leaf("plane"), b.index(program.plane_dim), b.leaf("lane"))
    flat = _flat(b, cube, b.index(units), unit)
    total = b.index(1)
    for extent in extents:
        total = b.apply("mul", total, extent)

    guard = b.control("if", b.apply("lt", b.cast(flat, unsigned), b.cast(total, unsigned)))
    with b.inside(guard.blocks[0]):
        if len(extents) == 1:
            positions = [flat]
        elif unsigned is u32:
            positions = _positions(b, flat, extents, u32)
        else:  # GPUs emulate 64-bit division, at several times the cost
            slots = [Slot(index.scalar) for _ in extents]
            small = b.control("if", b.apply("le", total, b.index(u32.bounds[1])))
            for side, dtype in zip(small.blocks, (u32, unsigned), strict=True):
                with b.inside(side):
                    for slot, value in zip(slots, _positions(b, flat, extents, dtype), strict=True):
                        b.set(slot, value)
            positions = [b.get(slot) for slot in slots]

        leaves = {"position": positions, "grid": extents}
        for op in body.walk():
            op.args = tuple([leaves[a.kind][a.attr] if a.kind in leaves else a for a in op.args])
        for op in body.ops:
            b.append(op)


def _flat(b: Builder, outer: Op, size: Op, inner: Op) -> Op:
    return b.apply("add", b.apply("mul", outer, size), inner)


def _positions(b: Builder, flat: Op, extents: list[Op], dtype: DType) -> list[Op]:
    rest, positions = b.cast(flat, dtype), []
    for extent in reversed(extents[1:]):
        divisor = b.cast(extent, dtype)
        quotient = b.apply("div_trunc", rest, divisor)
        positions.append(b.apply("sub", rest, b.apply("mul", quotient, divisor)))
        rest = quotient
    return [b.cast(position, flat.dtype) for position in reversed([*positions, rest])]
