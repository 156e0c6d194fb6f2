"""The one kernel of the matmul family, and the one that sums what split cubes leave."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rooftile import tile
from rooftile.language import api as rt
from rooftile.language.core.arithmetic import binary
from rooftile.ops._matmul.plan import IN_PLACE, Plan, accumulation_type
from rooftile.ops._quantization import Quantized
from rooftile.tile import Accumulator, PlaneRoles, Region, Tile, View
from rooftile.tile.kernel.long_sums import in_runs
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.sources import FunctionSource


def product(
    p: Any,
    a: Any,
    b: Any,
    c: rt.Tensor,
    bias: rt.Tensor,
    partials: rt.Tensor,
    plan: rt.Const[Plan],
    epilogue: rt.Const[Any],
) -> None:
    _product(p, a, b, c, bias, partials, plan, epilogue, long=False)


def long_product(
    p: Any,
    a: Any,
    b: Any,
    c: rt.Tensor,
    bias: rt.Tensor,
    partials: rt.Tensor,
    plan: rt.Const[Plan],
    epilogue: rt.Const[Any],
) -> None:
    """For sums of floats that are longer than the plan's run."""
    _product(p, a, b, c, bias, partials, plan, epilogue, long=True)


@rt.function
def _product(
    p: Any,
    a: Any,
    b: Any,
    c: rt.Tensor,
    bias: rt.Tensor,
    partials: rt.Tensor,
    plan: Plan,
    epilogue: Any,
    long: bool,
) -> None:
    wide = accumulation_type(a.dtype)
    roles = PlaneRoles(p.planes_per_cube() - p.fillers(), p.fillers(), plan.loaders_first)
    for cube in _cubes(p.with_roles(roles), plan):
        batch = _batch(cube, c)
        lhs = _operand(a[batch], "m", "k", plan)
        rhs = _unpacked(b, wide) if isinstance(b, Quantized) else _operand(b[batch], "k", "n", plan)
        out = tile.view(c[batch], "m", "n").at(cube)
        acc = tile.accumulator(out, wide, matrix=plan.matrix)
        for run in in_runs(acc, cube, "k", _run_length(plan, rhs, c)) if long else (cube,):
            _add_product(acc.at(run), lhs, rhs, plan)
        index, sharers = cube.share("k")
        if partials is None or sharers == 1:
            out.store(acc, combine="separate", through=_finish(bias, batch, epilogue))
        else:
            own = partials[index, cube.origin("b")]
            tile.view(own, "m", "n").at(cube).store(acc, combine="separate")


def _run_length(plan: Plan, rhs: View, c: rt.Tensor) -> int:
    """Vectors along k share a run among their elements, and have the same error at a longer one."""
    along_k = rhs._source.contiguous == "k" and dict(plan.levels._leaf)["k"] % lanes() == 0
    shared = lanes() // 2 if along_k and plan.readers == IN_PLACE else 1
    return plan.run_length(c.dtype, rt.cube_dim() == 1) * shared


@rt.function
def _add_product(acc: Accumulator, lhs: View, rhs: View, plan: Plan) -> None:
    multiply = _dot2 if plan.paired else None
    if plan.readers == IN_PLACE:
        acc._multiply(lhs, rhs, multiply)
        return
    one_unit = rt.cube_dim() == 1  # a CPU converts as it packs, and reads `a` in any order
    for step, (left, right) in tile.staged(
        acc._bound,
        lhs,
        rhs,
        depth=plan.depth,
        readers=plan.readers,
        loads=plan.loads,
        dtype=acc.dtype if one_unit else None,
        dense=(lhs._source.contiguous if one_unit else None, None),
    ):
        acc.at(step)._multiply(left, right, multiply)


def sum_partials(
    p: Any, partials: rt.Tensor, c: rt.Tensor, bias: rt.Tensor, epilogue: rt.Const[Any]
) -> None:
    """The first of the cubes that shared a tile adds their parts, in a fixed order."""
    for cube in p:
        batch = _batch(cube, c)
        index, sharers = cube.share("k")
        if index == 0 and sharers > 1:
            total = _total(partials[:, cube.origin("b")], sharers)
            out = tile.view(c[batch], "m", "n").at(cube)
            out.store(total, combine="separate", through=_finish(bias, batch, epilogue))


def _total(parts: rt.Tensor, count: Any) -> View:
    @rt.function
    def total(m: Any, n: Any, width: int = 0) -> Any:
        so_far = 0
        for i in range(count):
            so_far += parts.load((i, m, n), width) if width else parts[i, m, n]
        return so_far

    return tile.view(total, "m", "n", dtype=parts.dtype, vectors_along="n")


def _cubes(p: Any, plan: Plan) -> Any:
    if tile.Reader.BULK not in plan.readers:
        return p
    from rooftile.tile.primitives import by_role  # on demand, since a first call is timed

    return by_role(p)


def _batch(cube: Region, c: rt.Tensor) -> tuple[Any, ...]:
    flat, index = cube.origin("b"), []
    for extent in reversed(c.shape[1:-2]):
        index.append(flat % extent)
        flat //= extent
    return (flat, *reversed(index)) if c.ndim > 2 else ()


def _finish(
    bias: rt.Tensor | None, batch: tuple[Any, ...], epilogue: Callable[[Any], Any] | None
) -> Callable[[Tile, Region], Tile]:
    def finish(sums: Tile, region: Region) -> Tile:
        if bias is not None:
            sums = sums + tile.view(bias[batch], "m", "n").at(region).load(0).astype(sums.dtype)
        return sums if epilogue is None else sums.map(epilogue)

    return finish


def _operand(x: rt.Tensor | View, rows: str, columns: str, plan: Plan) -> View:
    if isinstance(x, View):  # a convolution's patches
        return x
    plain = tile.view(x, rows, columns)
    return _pairs(x if columns == "k" else x.T, plain) if plan.paired else plain


def _unpacked(q: Quantized, wide: Any) -> View:
    """Plans start a vector of 32-bit sums at a multiple of its width, so it lies in one block."""
    along = "k" if q.transposed else "n"

    def element(k: Any, n: Any, width: int = 0) -> Any:
        return q._read((k, n), width)

    whole = q.block % lanes() == 0 and wide is rt.f32
    return View(FunctionSource(element, ("k", "n"), rt.f32, along if whole else None, q._prefetch))


def _pairs(x: rt.Tensor, plain: View) -> View:
    """`x[i, k]` of i8, as i32s that each hold two neighbours along k in their halves."""
    other, along = next(axis for axis in plain.axes if axis != "k"), plain._source.contiguous

    @rt.function
    def pair(i: Any, k: Any, width: int = 0) -> Any:
        whole = 2 * (k + (width - 1 if width and along == "k" else 0)) + 1 < x.shape[1]
        if not width:
            even, odd = x[i, 2 * k], x[i, 2 * k + 1] if whole else 0
        elif along != "k":
            even, odd = x.T.load((2 * k, i), width), x.T.load((2 * k + 1, i), width) if whole else 0
        else:
            last = [True] * (2 * width - 1) + [False]
            both = (
                x.load((i, 2 * k), 2 * width, None)
                if whole
                else x.load((i, 2 * k), 2 * width, last)
            )
            even, odd = both[::2], both[1::2]
        return rt.i32(even) & 0xFFFF | rt.i32(odd) << 16

    return tile.view(pair, other, "k", dtype=rt.i32, vectors_along=along)


def _dot2(x: Any, y: Any, total: Any) -> Any:
    return total + binary("dot2", x, y)


# Shapes are checked on the host. The first of each is for a device where one unit fills a core.
PRODUCT, LONG_PRODUCT, SUM_PARTIALS = (
    {
        one_unit: rt.kernel(plane_dim=1 if one_unit else None, checked=False)(f)
        for one_unit in (True, False)
    }
    for f in (product, long_product, sum_partials)
)
