"""Complex numbers whose parts may be vectors, and the roots of unity."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType, scratch

_TERMS = {4: 5, 8: 9}  # of each series, by the bytes in a float: enough for an eighth of a turn
_HALF_PI_REST = 6.123233995736766e-17  # what `math.pi / 2` leaves out
_LONGEST_IN_32_BITS = 1 << 28
_ROW = 16  # a table's rows are whole vectors


def multiply_add(x: Any, y: Any, total: Any) -> Any:
    return rt.fma(x, y, total) if rt.device_properties().fma else total + x * y


def scaled(x: Any, factor: Any) -> Any:
    """A negative factor leaves 0 as 0, and not as -0."""
    return multiply_add(x, factor, 0)


@rt.struct
class Parts:
    """A complex number. Unlike the language's own, it holds vectors too, and its product fuses."""

    real: Any
    imag: Any

    def __add__(self, other: Parts) -> Parts:
        return Parts(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Parts) -> Parts:
        return Parts(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Parts) -> Parts:
        return Parts(
            multiply_add(self.real, other.real, -(self.imag * other.imag)),
            multiply_add(self.imag, other.real, self.real * other.imag),
        )

    def conjugate(self) -> Parts:
        return Parts(self.real, -self.imag)

    def scaled(self, factor: Any) -> Parts:
        return Parts(self.real * factor, self.imag * factor)

    def mean_with_conjugate(self, other: Parts) -> Parts:
        return self.scaled(0.5) + other.conjugate().scaled(0.5)

    def plus(self, other: Parts, factor: Any) -> Parts:
        """`self + factor * other`, for a real factor."""
        return Parts(
            multiply_add(other.real, factor, self.real), multiply_add(other.imag, factor, self.imag)
        )

    def crossed(self, other: Parts) -> tuple[Parts, Parts]:
        """`self - 1j * other` and `self + 1j * other`."""
        return (
            Parts(self.real + other.imag, self.imag - other.real),
            Parts(self.real - other.imag, self.imag + other.real),
        )


def as_order(n: int) -> Any:
    """`n`, in a type that `root` can compute in."""
    return rt.i32(n) if n < _LONGEST_IN_32_BITS else rt.i64(n)


def root(power: Any, order: Any, dtype: DType) -> Parts:
    """`exp(-2j * pi * power / order)`, for an `order` from `as_order` and a power near its size.

    Quarter turns are taken off in ints, which `rt.sin` cannot do. So the error is under one ULP.
    """
    power = order.dtype(power)
    quarters = order.dtype(dtype(power) * (4 / dtype(order)) + 0.5)
    rest = dtype(4 * power - quarters * order) / dtype(order)  # in quarter turns, up to a half
    square, terms = rest * rest, _TERMS[dtype.itemsize]
    series = [
        (-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) for k in range(2 * terms + 1)
    ]
    slope = float(dtype.dtype.type(series[1]))
    series[1] = series[1] - slope + _HALF_PI_REST
    cos = _polynomial(series[0::2], square)
    sin = multiply_add(rest, dtype(slope), rest * _polynomial(series[1::2], square))
    odd = quarters & 1 != 0
    real, imag = rt.where(odd, sin, cos), rt.where(odd, cos, sin)
    return Parts(
        rt.where((quarters + 1) & 2 != 0, -real, real), rt.where(quarters & 2 != 0, imag, -imag)
    )


def _polynomial(coefficients: list[float], x: Any) -> Any:
    total = x.dtype(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, x.dtype(coefficient))
    return total


@rt.kernel(checked=False)
def fill_roots(table: rt.Tensor, top: int, order: Any, first: int, step: int) -> None:
    row, column = rt.position()
    found = root(order.dtype(first + row * step) * order.dtype(column), order, table.dtype)
    table[top + row, 0, column], table[top + row, 1, column] = found.real, found.imag


def empty_table(like: rt.Tensor, dtype: DType, rows: int, columns: int) -> rt.Tensor:
    """[row, part, column]. An odd count of vectors spreads the rows over the cache."""
    table: rt.Tensor = scratch(like, (rows, 2, (rt.cdiv(columns, _ROW) | 1) * _ROW), dtype)
    return table


def fill(
    table: rt.Tensor, row: int, order: int, columns: int, rows: int = 1, step: int = 0
) -> None:
    """With one row, the roots of `order`. With more, row `i` has every `i * step`-th of them."""
    shape = rows, rt.cdiv(columns, _ROW) * _ROW
    fill_roots.over(shape)(table, row, as_order(order), 0 if step else 1, step)


def roots_table(
    like: rt.Tensor, dtype: DType, order: int, columns: int, rows: int = 1, step: int = 0
) -> rt.Tensor:
    fill(table := empty_table(like, dtype, rows, columns), 0, order, columns, rows, step)
    return table


def root_at(row: rt.Tensor, column: int) -> Parts:
    """From a row of a `roots_table`."""
    return Parts(row[0, column], row[1, column])
