"""The tutorial's matmul with batches and an epilogue, and the sum of what split cubes leave."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType, unravel
from rooftile.ops._epilogues import parted
from rooftile.ops._matmul.plan import Plan, accumulation_type
from rooftile.ops._quantization import Quantized
from rooftile.tile import Region, Tile, View

Batch = tuple[Any, ...]


@rt.struct
class Epilogue:
    """The arrays have the shape of `c`. `axes` says which of "mn" each varies along."""

    function: rt.Const[Callable[..., Any]]
    arrays: tuple[Any, ...]
    axes: rt.Const[tuple[str, ...]]

    def of(self, sums: Tile, batch: Batch, region: Region) -> Tile:
        others = []
        for array, own in zip(self.arrays, self.axes, strict=True):
            part = array[(*batch, *[slice(None) if axis in own else 0 for axis in "mn"])]
            others.append(tile.view(part, *own).at(region).load(0) if own else part)
        return sums.map(self.function, *others)


def for_tiles(epilogue: Any) -> Epilogue | None:
    """What a tuned function was given, as these kernels take it."""
    function, arrays = parted(epilogue)
    varying = (zip("mn", x.strides[-2:], strict=True) for x in arrays)
    axes = tuple("".join(axis for axis, stride in own if stride != 0) for own in varying)
    return None if function is None else Epilogue(function, arrays, axes)


def product(
    p: Any,
    a: Any,
    b: Any,
    c: rt.Tensor,
    bias: rt.Tensor,
    epilogue: Epilogue | None,
    plan: rt.Const[Plan],
    run: rt.Const[int | None],
    split: rt.Const[bool],
) -> None:
    """With `split`, a first axis of `c` has a place for each of the cubes that share a sum."""
    for cube in plan.cubes(p):
        own = c[cube.share("k")[0]] if split else c
        batch = _batch(cube, own)
        lhs, rhs = _operands(a, b, batch)
        out = tile.view(own[batch], "m", "n").at(cube)
        acc = tile.accumulator(out, accumulation_type(a.dtype), matrix=plan.matrix)
        for part in acc.runs("k", run):
            for step, (left, right) in plan.steps(part, lhs, rhs):
                acc.at(step).mma(left, right)
        out.store(acc, combine="separate", through=_finish(bias, batch, epilogue))


def leafwise_product(
    p: Any,
    a: Any,
    b: Any,
    c: rt.Tensor,
    bias: rt.Tensor,
    epilogue: Epilogue | None,
    plan: rt.Const[Plan],
) -> None:
    """Each leaf sums a step in its registers, and only the steps before the last go to memory."""
    wide = accumulation_type(a.dtype)
    for cube in p:
        batch = _batch(cube, c)
        out, finish = tile.view(c[batch], "m", "n"), _finish(bias, batch, epilogue)
        earlier = tile.accumulator(out.at(cube), wide, zeroed=False)
        for step, (left, right) in plan.staged(cube, *_operands(a, b, batch)):
            first, last = step.origin("k") == 0, step.origin("k") + step.size("k") == p.space["k"]
            for rows in step:
                for leaf in rows:
                    acc = tile.accumulator(out.at(leaf), wide)
                    acc.mma(left, right)
                    if not first:
                        acc.store(earlier.at(leaf), combine="add")
                    if last:
                        out.at(leaf).store(acc, combine="separate", through=finish)
                    else:
                        earlier.at(leaf).store(acc, combine="separate")


def sum_parts(
    p: Any, parts: rt.Tensor, c: rt.Tensor, bias: rt.Tensor, epilogue: Epilogue | None
) -> None:
    """The first of the cubes that shared a tile adds their parts, in a fixed order."""
    for cube in p:
        batch, (index, sharers) = _batch(cube, c), cube.share("k")
        if index == 0:
            total = _total(parts[(slice(None), *batch)], sharers)
            out = tile.view(c[batch], "m", "n").at(cube)
            out.store(total, combine="separate", through=_finish(bias, batch, epilogue))


def apply(p: Any, c: rt.Tensor, epilogue: Epilogue) -> None:
    for cube in p:
        sums = tile.view(c[batch := _batch(cube, c)], "m", "n").at(cube)
        sums.store(epilogue.of(sums.load(), batch, cube), combine="separate")


def _total(parts: rt.Tensor, count: Any) -> View:
    @rt.function
    def total(m: Any, n: Any, width: int = 0) -> Any:
        so_far = 0
        for i in range(count):
            so_far += parts.load((i, m, n), width) if width else parts[i, m, n]
        return so_far

    return tile.view(total, "m", "n", dtype=parts.dtype, vectors_along="n")


def _batch(cube: Region, c: rt.Tensor) -> Batch:
    return tuple(unravel(cube.origin("b"), c.shape[:-2])) if c.ndim > 2 else ()


def _operands(a: Any, b: Any, batch: Batch) -> tuple[View, View]:
    def view(x: Any, *axes: str) -> Any:  # a convolution's patches are a view already
        return tile.view(x[batch], *axes) if isinstance(x, rt.Tensor) else x[batch]

    return view(a, "m", "k"), _unpacked(b, a.dtype) if isinstance(b, Quantized) else view(
        b, "k", "n"
    )


def _unpacked(q: Quantized, other: DType) -> View:
    """Plans start a vector of 32-bit sums at a multiple of its width, so it lies in one block."""

    def element(k: Any, n: Any, width: int = 0) -> Any:
        return q._read((k, n), width)

    whole = q.block % (rt.device_properties().vector_bytes // 4) == 0 and other is not rt.f64
    along = ("k" if q.transposed else "n") if whole else None
    return tile.view(element, "k", "n", dtype=rt.f32, vectors_along=along, prefetch=q._prefetch)


def _finish(
    bias: rt.Tensor | None, batch: Batch, epilogue: Epilogue | None
) -> Callable[[Tile, Region], Tile] | None:
    def finish(sums: Tile, region: Region) -> Tile:
        if bias is not None:
            sums = sums + tile.view(bias[batch], "m", "n").at(region).load(0).astype(sums.dtype)
        return sums if epilogue is None else epilogue.of(sums, batch, region)

    return None if bias is None and epilogue is None else finish


# By whether one unit fills a core. Shapes are checked on the host.
APPLY = rt.kernel(plane_dim=1, checked=False)(apply)
LEAFWISE_PRODUCT = rt.kernel(plane_dim=1, checked=False)(leafwise_product)
PRODUCT, SUM_PARTS = (
    {
        serial: rt.kernel(plane_dim=1 if serial else None, checked=False)(f)
        for serial in (True, False)
    }
    for f in (product, sum_parts)
)
