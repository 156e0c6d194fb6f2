"""Products, norms, determinants and inverses of small arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from rooftile.errors import CompileError, KernelError
from rooftile.ir.types import DType, bool_, f32, f64
from rooftile.language.arrays.elements import (
    Elements,
    arranged,
    broadcast_shape,
    common_dtype,
    each,
    elements_of,
    on_device,
    require_small,
    typed,
)
from rooftile.language.arrays.reductions import along
from rooftile.language.arrays.small import new_array
from rooftile.language.builtins.math import maximum, minimum, sqrt, where
from rooftile.language.core.complexes import complex_of
from rooftile.language.core.slopes import with_slopes
from rooftile.language.core.trace import active
from rooftile.language.core.values import convert
from rooftile.language.flow.merging import either

Rows = list[list[Any]]

# By the float's bits. Cofactors serve where the determinant is at least this share of the most that
# rows of their sizes could give, and where those sizes are within this factor of 1.
_LEAST_SHARE = {32: 2.0**-10, 64: 2.0**-16}
_SIZE_RANGE = {32: 2.0**24, 64: 2.0**200}


class SingularMatrix(KernelError, np.linalg.LinAlgError):
    """A matrix that has no inverse."""


def _alike(*arrays: Any) -> list[Elements]:
    given = [elements_of(a) for a in arrays]
    dtype = common_dtype(items.flat[0].dtype for items in given)
    return [typed(items, dtype) for items in given]


def _inner(xs: Sequence[Any] | Elements, ys: Sequence[Any] | Elements) -> Any:
    if (dtype := xs[0].dtype).is_narrow_float:
        return dtype(_inner([*map(f32, xs)], [*map(f32, ys)]))
    return reduce(operator.add, map(operator.mul, xs, ys))


def _paired(x: Elements, y: Elements, name: str) -> Elements:
    """The inner products along the last axes, with the other axes broadcast."""
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-1]:
        lengths = " and ".join(str(a.shape[-1]) if a.ndim else "a number" for a in (x, y))
        raise CompileError(f"{name} needs axes of one length to sum over, not {lengths}")
    require_small(shape := broadcast_shape(x.shape[:-1], y.shape[:-1]))
    x, y = (np.broadcast_to(a, (*shape, a.shape[-1])) for a in (x, y))
    return arranged([_inner(x[at], y[at]) for at in np.ndindex(shape)], shape)


def matmul(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    if y.ndim > 1:
        y = y.swapaxes(-1, -2)
        x, y = (x[..., None, :], y[..., None, :, :]) if x.ndim > 1 else (x, y)
    return new_array(_paired(x, y, "@"))


def _each_with_each(x: Elements, y: Elements, name: str) -> Any:
    if not (x.ndim and y.ndim):
        return new_array(each(operator.mul, x, y))
    return new_array(_paired(x.reshape(*x.shape[:-1], *[1] * (y.ndim - 1), -1), y, name))


def dot(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    return _each_with_each(x, y.swapaxes(-1, -2) if y.ndim > 1 else y, "np.dot")


def inner(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    return _each_with_each(x, y, "np.inner")


def _conjugated(items: Elements) -> Elements:
    return each(lambda x: x.conjugate(), items)


def vecdot(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    return new_array(_paired(_conjugated(x), y, "np.vecdot"))


def vdot(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    return new_array(_paired(_conjugated(x).reshape(-1), y.reshape(-1), "np.vdot"))


def outer(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    return new_array(each(operator.mul, x.reshape(-1, 1), y.reshape(-1)))


def cross(a: Any, b: Any) -> Any:
    x, y = _alike(a, b)
    if x.shape[-1:] == y.shape[-1:] == (2,):
        return new_array(each(_determinant_of_two, x[..., 0], y[..., 1], x[..., 1], y[..., 0]))
    if not x.shape[-1:] == y.shape[-1:] == (3,):
        raise CompileError(f"np.cross takes vectors of 3, not shapes {x.shape} and {y.shape}")
    one, two = [1, 2, 0], [2, 0, 1]
    return new_array(each(_determinant_of_two, x[..., one], y[..., two], x[..., two], y[..., one]))


def _determinant_of_two(a: Any, d: Any, b: Any, c: Any) -> Any:
    return a * d - b * c


def _inexact(*arrays: Any) -> list[Elements]:
    given = _alike(*arrays)
    return [x if x.flat[0].dtype.part.is_float else typed(x, on_device(f64)) for x in given]


def _length(line: list[Any]) -> Any:
    if not line[0].dtype.is_complex:
        square = _inner(line, line)
    else:
        reals, imaginaries = [z.real for z in line], [z.imag for z in line]
        square = _inner(reals, reals) + _inner(imaginaries, imaginaries)
    length = sqrt(square)
    return with_slopes(length, lambda: [(square, where(length == 0, 0, 0.5 / length))])


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    [items] = _inexact(x)
    axes = items.ndim if axis is None else np.size(axis)
    norms: dict[Any, Callable[[list[Any]], Any]] = {
        None: _length,
        "fro" if axes == 2 else 2: _length,
    }
    if axes == 1:
        norms[1] = lambda line: reduce(operator.add, map(abs, line))
        norms[math.inf] = lambda line: reduce(maximum, map(abs, line))
        norms[-math.inf] = lambda line: reduce(minimum, map(abs, line))
    if ord not in norms or (axes > 2 and (ord is not None or axis is not None)):
        raise CompileError(
            "np.linalg.norm takes an `ord` of 1, 2 or ±inf for a vector in a kernel, and only "
            "Frobenius's norm for a matrix"
        )
    return along(norms[ord], items, axis, keepdims)


def _square(items: Elements, name: str) -> Rows:
    if items.ndim != 2 or items.shape[0] != items.shape[1]:
        raise CompileError(f"np.linalg.{name} takes one square matrix, not shape {items.shape}")
    if (dtype := items.flat[0].dtype).is_narrow_float:
        raise CompileError(f"np.linalg.{name} does not take {dtype}. Cast it to rt.f32")
    return [list(row) for row in items]


def _minors(m: Rows) -> Callable[[tuple[int, ...], tuple[int, ...]], Any]:
    """The determinant of some rows and columns, which shares its smaller ones with the others."""

    @cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> Any:
        if len(rows) < 2:
            return m[rows[0]][columns[0]] if rows else m[0][0].dtype(1)
        # Expanding along the last row of (0, 1, 2) leaves only the pairs (0, 1) and (2, 3) of 4×4.
        at = 2 if len(m) == 4 and rows[:2] == (0, 1) and len(rows) == 3 else 0
        rest = rows[:at] + rows[at + 1 :]
        terms = [
            m[rows[at]][c] * minor(rest, columns[:k] + columns[k + 1 :])
            for k, c in enumerate(columns)
        ]
        result = terms[0]
        for k, term in enumerate(terms[1:]):
            result = result + term if k % 2 else result - term
        return result

    return minor


def _size(x: Any) -> Any:
    return abs(x.real) + abs(x.imag) if x.dtype.is_complex else abs(x)


def _guarded(m: Rows, determinant: Any, quick: Sequence[Any], careful: Callable[[], Any]) -> Any:
    """The `quick` results by cofactors, unless those may have cancelled or left the range."""
    if active().program.fast_math:
        return quick
    bits = determinant.dtype.part.bits
    sizes = [reduce(operator.add, map(_size, row)) for row in m]
    sound = _size(determinant) > _LEAST_SHARE[bits] * reduce(operator.mul, sizes)
    for size in sizes:
        sound = sound & (size < _SIZE_RANGE[bits]) & (size > 1 / _SIZE_RANGE[bits])
    return either(convert(~sound, bool_), lambda: tuple(careful()), lambda: tuple(quick), rare=True)


def _eliminated(m: Rows, right: Rows) -> tuple[Rows, Any]:
    """Gaussian elimination with row swaps, in the widest float, as NumPy's is.

    It gives the upper triangle with `right` beside it, and whether the swaps were odd.
    """
    wide: DType = complex_of(on_device(f64)) if m[0][0].dtype.is_complex else on_device(f64)
    rows, odd = [[*map(wide, a + b)] for a, b in zip(m, right, strict=True)], bool_(False)
    for k in range(len(rows)):
        for below in rows[k + 1 :]:
            swap = _size(below[k]) > _size(rows[k][k])
            odd = odd ^ swap
            for j in range(k, len(below)):
                rows[k][j], below[j] = (
                    where(swap, below[j], rows[k][j]),
                    where(swap, rows[k][j], below[j]),
                )
        for below in rows[k + 1 :]:
            factor = where(rows[k][k] == 0, below[k], below[k] / rows[k][k])
            for j in range(k + 1, len(below)):
                below[j] = below[j] - factor * rows[k][j]
    return rows, odd


def _solved(m: Rows, right: Rows) -> list[Any]:
    (rows, _), n = _eliminated(m, right), len(m)
    regular = reduce(operator.and_, (rows[k][k] != 0 for k in range(n)))
    active().check(regular.op, "Singular matrix", error=SingularMatrix)
    for k in reversed(range(n)):
        for j in range(n, len(rows[k])):
            known = (rows[k][i] * rows[i][j] for i in range(k + 1, n))
            rows[k][j] = reduce(operator.sub, known, rows[k][j]) / rows[k][k]
    return [m[0][0].dtype(x) for row in rows for x in row[n:]]


def det(a: Any) -> Any:
    m = _square(_inexact(a)[0], "det")
    every = tuple(range(len(m)))
    quick = _minors(m)(every, every)

    def careful() -> list[Any]:
        rows, odd = _eliminated(m, [[]] * len(m))
        product = reduce(operator.mul, (rows[k][k] for k in every))
        return [quick.dtype(where(product == 0, 0, where(odd, -product, product)))]

    return with_slopes(_guarded(m, quick, [quick], careful)[0], lambda: [(quick, quick.dtype(1))])


def inv(a: Any) -> Any:
    m = _square(_inexact(a)[0], "inv")
    every, minor = tuple(range(len(m))), _minors(m)
    determinant = minor(every, every)
    scales = (scale := 1 / determinant), -scale
    without = [every[:k] + every[k + 1 :] for k in every]
    quick = [minor(without[j], without[i]) * scales[(i + j) % 2] for i in every for j in every]
    identity = [[int(i == j) for j in every] for i in every]
    items = _guarded(m, determinant, quick, lambda: _solved(m, identity))
    return new_array(arranged(items, (len(m), len(m))))


def solve(a: Any, b: Any) -> Any:
    x, y = _inexact(a, b)
    m = _square(x, "solve")
    if y.ndim not in (1, 2) or len(y) != len(m):
        raise CompileError(f"np.linalg.solve cannot take shapes {x.shape} and {y.shape}")
    return new_array(arranged(_solved(m, [list(row) for row in y.reshape(len(m), -1)]), y.shape))
