"""Products with quantised operands, on matrix instructions.

Levels are multiplied as they are, or as the 16-bit floats that hold them exactly. Each block's sums
are then scaled and added up in f32, so no weight is ever rounded.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import device_for, dtype_of, scratch, streaming
from rooftile.ops._matmul.kernels import SUM_PARTS, Epilogue, for_tiles
from rooftile.ops._matmul.plan import rounded_sizes
from rooftile.ops._quantization import Quantized
from rooftile.tile import Levels, Partitioning, Reader, Region, Space, Tile, View, carry

STEP = 128  # terms
_RUN = 32  # terms of int4 that one chunk holds, and the fewest that an instruction takes of bytes
_LONG = 1 << 15  # terms, past which the sums of runs of steps are carried into a total
_STEPS_IN_A_RUN = 64
_GROUP, _SIDE = 4, 16  # the planes in a group, and the rows of one plane


@dataclass(frozen=True)
class ScaledPlan:
    """Planes share out the rows: those of the weights, or of `a` if that is quantised too."""

    rows: int
    columns: int
    depth: int
    grouped: bool
    by_loaders: bool  # where both operands can be copied in bulk
    split: int = 1  # cubes that share a sum

    def levels(self, rows: str, columns: str, reader: Reader) -> Levels:
        side, planes = _SIDE * (_GROUP if self.grouped else 1), self.rows // _SIDE
        levels = Levels.leaf(**{rows: side, columns: self.columns, "k": STEP})
        if self.grouped:
            levels = levels.plane_groups(_GROUP, **{rows: planes // _GROUP})
        else:
            levels = levels.planes(**{rows: planes})
        levels = levels.walk_every("k")
        levels = levels.filled_by(_GROUP) if reader is Reader.BULK else levels
        levels = levels.cubes("m", "n")
        return levels.across(k=self.split) if self.split > 1 else levels.flattened()


def _reader(x: Any) -> Reader:
    """Of a matrix whose last axis is summed. SWIZZLED says that it cannot be copied in chunks."""
    from rooftile.tile.primitives import reader_for  # on demand, since a first call is timed

    return reader_for(x) if x.strides[-1] == x.dtype.itemsize else Reader.SWIZZLED


def _in_whole_blocks(q: Quantized) -> bool:
    """Whether instructions can take its rows, and never meet two scales."""
    even = q.block % STEP == 0 or q.block in (_RUN, 2 * _RUN) or q.block >= q.length
    whole = q.length > 0 and q.length % (_RUN if q.scheme == "int4" else _RUN // 2) == 0
    return even and whole and len(q.shape) == 2 and _reader(q.values) is not Reader.SWIZZLED


def suits(a: Any, b: Quantized) -> bool:
    """Whether `multiply` takes these. The blocks of both must run along the sum."""
    has = device_for(b.values).properties.matrix_instructions
    if not (has and b.transposed and _in_whole_blocks(b)):
        return False
    if not isinstance(a, Quantized):
        return len(a.shape) == 2 and a.dtype.itemsize == 2 and f"mma.{dtype_of(a)}" in has
    alike = a.scheme == b.scheme != "int4" and f"mma.{dtype_of(a.values)}" in has
    return alike and not a.transposed and _in_whole_blocks(a)


def _levels_of(q: Quantized, axis: str) -> View:
    """Each chunk of int4 is staged twice in a row: for its low halves, and for its high ones."""
    if q.scheme != "int4":
        return tile.view(q.values, axis, "k")

    def locate(row: Any, k: Any) -> tuple[Any, tuple[Any, Any], bool]:
        return q.values, (row, k // _RUN * (_RUN // 2) + k % (_RUN // 2)), True

    def byte(row: Any, k: Any, width: int = 0) -> Any:
        index = locate(row, k)[1]
        return q.values.load(index, width) if width else q.values[index]

    return tile.view(byte, axis, "k", dtype=rt.u8, vectors_along="k", locate=locate)


def _as_floats(levels: Tile, scheme: str) -> Any:
    """An int in the fraction of a float costs an addition, and a conversion several times that."""
    if scheme == "fp8":
        return levels.astype(rt.f32)
    bits, bias = rt.bitcast(levels, rt.u8).astype(rt.i32), 128
    if scheme == "int4":
        shift = tile.arange(k=levels.shape[1]) >> 2 & 4  # 4 in the second chunk of each two
        bits, bias = bits >> shift & 15, 8
    return rt.bitcast(bits ^ (0x4B000000 + bias), rt.f32) - rt.f32(2.0**23 + bias)


def _scales(q: Quantized, axis: str, step: Region, first: int) -> Tile:
    block = rt.minimum((step.origin("k") + first) // q.block, q.scales.shape[1] - 1)
    return tile.view(q.scales[:, block], axis).at(step).load(0)


def _plus_step(
    total: Tile, a: Any, b: Quantized, step: Region, stages: Iterable[View], terms: int
) -> Any:
    lhs, rhs = [stage.load(0) for stage in stages]
    for first in range(0, STEP, terms):
        x, y = lhs[:, first : first + terms], rhs[:, first : first + terms]
        scales = _scales(b, "n", step, first)  # before the product, which hides their latency
        if isinstance(a, Quantized):
            others = _scales(a, "m", step, first)
            sums = tile.dot(x, y, "k", partial=True).astype(rt.f32) * others
        else:
            sums = tile.dot(x, _as_floats(y, b.scheme).astype(a.dtype), "k", partial=True)
        total = rt.fma(sums, scales, total)
    return total


@rt.kernel(checked=False)
def scaled_product(
    p: Any,
    a: Any,
    b: Quantized,
    c: rt.Tensor,
    bias: rt.Tensor,
    epilogue: Epilogue | None,
    reader: rt.Const[Reader],
    depth: rt.Const[int],
    terms: rt.Const[int],
    long: rt.Const[bool],
) -> None:
    """So many `terms` share their scales. A first axis of `c` is for cubes that share a sum."""
    from rooftile.tile.primitives import by_role, is_loader

    lhs = _levels_of(a, "m") if isinstance(a, Quantized) else tile.view(a, "m", "k")
    for cube in by_role(p) if reader is Reader.BULK else p:
        total = earlier = tile.full(0, rt.f32, **cube.shape("m", "n"))
        for step, stages in tile.staged(cube, lhs, _levels_of(b, "n"), depth=depth, readers=reader):
            total = _plus_step(total, a, b, step, stages, terms)
            if long and step.origin("k") // STEP % _STEPS_IN_A_RUN == 0:
                earlier, total = carry(earlier, total)
        if not is_loader(cube):
            target = c[cube.share("k")[0]] if c.ndim > 2 else c
            _finish(earlier + total if long else total, cube, target, bias, epilogue)


def _finish(sums: Tile, cube: Region, c: rt.Tensor, bias: Any, epilogue: Epilogue | None) -> None:
    if bias is not None:
        sums = sums + tile.view(bias, "m", "n").at(cube).load(0).astype(rt.f32)
    result = sums if epilogue is None else epilogue.of(sums, (), cube)
    tile.view(c, "m", "n").at(cube).store(result, combine="separate")


@rt.kernel(checked=False)
def _copy_terms(x: rt.Tensor, out: rt.Tensor, evens_first: rt.Const[bool]) -> None:
    """With `evens_first`, each run is put in the order of the halves of a chunk of int4."""
    row, k = rt.position()
    within, half = k % _RUN, _RUN // 2
    out[row, k] = x[row, k - within + within % half * 2 + within // half if evens_first else k]


def _terms(a: Any, b: Quantized) -> int:
    """How many neighbours in a step share their scales."""
    blocks = [q.block for q in (a, b) if isinstance(q, Quantized) and q.block < STEP]
    return min((block for block in blocks if block < b.length), default=STEP)


def _configs(a: Any, b: Quantized, c: Any) -> list[dict[str, ScaledPlan]]:
    properties, both = device_for(c).properties, isinstance(a, Quantized)
    _, m, n, k = rounded_sizes(c.shape, b.length)
    grouped = "wgmma.f16" in properties.matrix_instructions
    rows, columns = (m, n) if both else (n, m)
    roomy = grouped and _terms(a, b) == STEP  # each block of a step has sums of its own
    wide = min(max(columns, _SIDE), 128 if roomy else 64)
    enough = 4 * rows * rt.cdiv(columns, wide) >= 3 * 128 * properties.cores
    by_loaders, plans = grouped and b.scheme != "int4", []
    for high in (128, 64) if enough and rows > 64 else (64, 128):
        stage = STEP * (high + wide * (1 if both else 2))
        depth = min(properties.shared_bytes // (stage + 64), 5 if grouped else 3)
        tiles = rt.cdiv(rows, high) * rt.cdiv(columns, wide)
        plan = ScaledPlan(high, wide, depth, grouped, by_loaders)
        split = max(min(properties.cores // tiles, k // (8 * STEP), 16), 1)
        plans += [replace(plan, split=split), plan, replace(plan, by_loaders=False)]
    return [{"plan": plan} for plan in dict.fromkeys(plans)]


def _work(a: Any, b: Quantized, c: Any) -> rt.Work:
    left = (a.values, a.scales) if isinstance(a, Quantized) else (a,)
    moved = streaming(0, *left, b.values, b.scales, c)
    return replace(moved, flops=2 * math.prod(c.shape) * b.length, dtype=dtype_of(left[0]))


@rt.autotune(_configs, name="ops.matmul.scaled", work=_work, writes=("c",), ranked=True)
def multiply(a: Any, b: Quantized, c: Any, bias: Any, epilogue: Any, *, plan: ScaledPlan) -> None:
    """For operands that `suits` has passed. `bias` has the shape of `c`."""
    both, (m, n), k = isinstance(a, Quantized), c.shape, b.length
    if not both and (b.scheme == "int4" or _reader(a) is Reader.SWIZZLED):
        given, a = a, scratch(c, (m, k), a.dtype)
        _copy_terms.over((m, k))(given, a, b.scheme == "int4")
    readers = {_reader(x) for x in (a.values if both else a, b.values)}
    reader = Reader.BULK if plan.by_loaders and readers == {Reader.BULK} else Reader.ASYNC
    levels = plan.levels("m", "n", reader) if both else plan.levels("n", "m", reader)
    p = Partitioning(Space(m=m, n=n, k=k), levels).all_dynamic()
    how = reader, plan.depth, _terms(a, b), bool(k > _LONG)
    epilogue = for_tiles(epilogue)
    if (sharers := p.sharers("k")) == 1:
        scaled_product[p](a, b, c, bias, epilogue, *how)
    else:
        parts = scratch(c, (sharers, m, n), rt.f32)
        scaled_product[p](a, b, parts, None, None, *how)
        SUM_PARTS[False][p](parts, c, bias, epilogue)
