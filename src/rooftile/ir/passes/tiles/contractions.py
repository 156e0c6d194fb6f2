"""Chooses which products are sums along rows, and not register tiles of multiply-adds."""

from __future__ import annotations

import math

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.tiles.graph import is_elementwise, tile_operands
from rooftile.ir.rewriting import rewrite
from rooftile.ir.tiles import Body, Fold, broadcast, dense_axis, sizes_of

_FEW_ROWS = 4  # too few to repay turning the other operand over


def own_size(op: Op, other: Op) -> int:
    """How many times a product uses each element of `other`."""
    return math.prod(n for axis, n in sizes_of(op).items() if axis not in sizes_of(other))


def loaded_along(op: Op, depth: int = 4) -> str | None:
    """The dense axis of the load that a few element-wise ops make this tile from."""
    if op.kind == "tile_load":
        return dense_axis(op)
    sources = tile_operands(op) if depth and is_elementwise(op) else []
    return next(filter(None, (loaded_along(arg, depth - 1) for arg in sources)), None)


def reduce_thin_products(program: Program) -> None:
    def rule(b: Builder, op: Op) -> Op:
        if op.kind != "tile_dot":
            return op
        summed = op.attr.summed
        thin, thick = sorted(op.args[:2], key=lambda side: int(side.type.width))
        rows = own_size(thin, thick)
        if rows > 1 and (rows > _FEW_ROWS or loaded_along(thick) != summed):
            return op
        sizes = sizes_of(thin) | sizes_of(thick)
        sides = [broadcast(b, b.cast(side, op.dtype), sizes) for side in op.args[:2]]
        fold = Fold(summed, Body.of("add", op.dtype), products=True)
        return fold.emit(b, op.attr.limits(op)[summed], b.const(0, op.dtype), *sides)[0]

    if any(op.kind == "tile_dot" for op in program.body.walk()):
        rewrite(program, rule)


def widen_products(program: Program) -> None:
    """Without matrix instructions, operands are multiplied in the type of the sums."""

    def is_narrow(op: Op) -> bool:
        return op.kind == "tile_dot" and op.args[0].dtype is not op.dtype

    def rule(b: Builder, op: Op) -> Op:
        if is_narrow(op):
            op.args = (*(b.cast(side, op.dtype) for side in op.args[:2]), *op.args[2:])
        return op

    if any(map(is_narrow, program.body.walk())):
        rewrite(program, rule)
