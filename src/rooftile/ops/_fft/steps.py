"""The element-wise kernels that come before, between and after the transforms."""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType
from rooftile.ops._fft.lines import KernelLines, Signals, read, read_or_zero, write
from rooftile.ops._fft.roots import Parts, as_order, root, root_at
from rooftile.ops._fft.stages import untangled


def run(kernel: Any, points: int, x: Signals, out: Signals, part: DType, *others: Any) -> None:
    """Give so many points of each line a unit. Neighbouring units write neighbouring elements."""
    shape, across = out.cropped(points), out.side_by_side
    launcher = kernel.over((shape.transposed() if across else shape).shape)
    launcher(x.argument(), out.argument(), part, across, *others)


def _place(across: bool) -> tuple[tuple[int, ...], int]:
    """This unit's line and point."""
    *others, a, b = rt.position()
    return ((*others, b), a) if across else ((*others, a), b)


@rt.kernel(checked=False)
def copy_points(
    x: KernelLines, out: KernelLines, part: rt.Const[DType], across: rt.Const[bool]
) -> None:
    """Convert, crop or pad with zeros."""
    line, point = _place(across)
    write(out, (*line, point), read_or_zero(x, line, point, part))


def turn(x: Signals, sign: float) -> None:
    """Multiply each element of complex matrices by the root of its row times its column."""
    rank, order = len(x.shape), as_order(x.shape[-2] * x.length)
    axes = sorted(range(rank), key=lambda axis: -abs(x.strides[axis]))
    x, matrix = x.permuted(axes), (axes.index(rank - 2), axes.index(rank - 1))
    turn_points.over(x.shape)(x.argument(), x.part, matrix, order, sign)


@rt.kernel(checked=False)
def turn_points(
    x: KernelLines,
    part: rt.Const[DType],
    matrix: rt.Const[tuple[int, int]],
    order: Any,
    sign: float,
) -> None:
    index = rt.position()
    found = root(index[matrix[0]] * index[matrix[1]], order, part)
    write(x, index, read(x, index, part) * Parts(found.real, found.imag * part(sign)))


@rt.kernel(checked=False)
def multiply_points(
    x: KernelLines,
    out: KernelLines,
    part: rt.Const[DType],
    across: rt.Const[bool],
    factors: rt.Tensor,
    row: int,
    signs: tuple[float, float],
) -> None:
    """Multiply by a row of a table, and pad with zeros. `signs` conjugate before and after."""
    line, point = _place(across)
    value = Parts(part(0), part(0))
    if point < x.shape[-1]:
        value = read(x, (*line, point), part)
        value = Parts(value.real, value.imag * part(signs[0])) * root_at(factors[row], point)
    write(out, (*line, point), Parts(value.real, value.imag * part(signs[1])))


@rt.kernel(checked=False)
def fill_chirp(tables: rt.Tensor, top: int, padded: int, order: Any) -> None:
    """The chirp is root `j * j`. The next row has it at `j` and at `-j`, and zeros between."""
    at, length = rt.position(), int(order) >> 1
    distance = min(at, padded - at)
    found = root(_square(min(distance, length), order), order, tables.dtype)
    for part, value in enumerate((found.real, found.imag)):
        tables[top, part, at] = value
        tables[top + 1, part, at] = rt.where(distance < length, value, 0)


@rt.function
def _square(number: Any, modulus: Any) -> Any:
    if rt.f64 in rt.device_properties().dtypes and modulus.dtype is rt.i32:
        # The quotient is nearly right, so the remainder is small and its low bits are all of it.
        quotient = rt.i32(rt.f64(rt.i32(number)) ** 2 / rt.f64(modulus) - 0.5)
        return rt.i32(number) * rt.i32(number) - quotient * modulus
    total, doubled, bits = modulus.dtype(0), modulus.dtype(number), modulus.dtype(number)
    while bits > 0:
        total = (total + doubled * (bits & 1)) % modulus
        doubled, bits = 2 * doubled % modulus, bits >> 1
    return total


@rt.kernel(checked=False)
def untangle(
    x: KernelLines,
    out: KernelLines,
    part: rt.Const[DType],
    across: rt.Const[bool],
    roots: rt.Tensor,
) -> None:
    """From half the spectrum of a real line's pairs, its own."""
    (line, k), half = _place(across), x.shape[-1]
    a, b = read(x, (*line, k), part), read(x, (*line, half - k if k > 0 else 0), part)
    low, high = untangled(a, b, root_at(roots[0], k))
    write(out, (*line, half - k), high)
    write(out, (*line, k), low)


@rt.kernel(checked=False)
def tangle(
    x: KernelLines,
    out: KernelLines,
    part: rt.Const[DType],
    across: rt.Const[bool],
    roots: rt.Tensor,
) -> None:
    """From a real line's spectrum, twice that of its pairs, and one point more."""
    (line, k), half = _place(across), out.shape[-1] - 1
    a, b = [read_or_zero(x, line, at, part) for at in (k, half - k)]
    a, b = [Parts(each.real, rt.where(k > 0, each.imag, 0)) for each in (a, b)]
    turn = root_at(roots[0], k)
    low, high = untangled(a, b, Parts(-turn.real, turn.imag))
    write(out, (*line, half - k), high)
    write(out, (*line, k), low)


@rt.kernel(checked=False)
def fold(x: KernelLines, out: KernelLines, part: rt.Const[DType], across: rt.Const[bool]) -> None:
    """The first half of a real line's spectrum. The mean of the two halves has less error."""
    line, k = _place(across)
    a, b = read(x, (*line, k), part), read(x, (*line, x.shape[-1] - k if k > 0 else 0), part)
    write(out, (*line, k), a.mean_with_conjugate(b))


@rt.kernel(checked=False)
def mirror(x: KernelLines, out: KernelLines, part: rt.Const[DType], across: rt.Const[bool]) -> None:
    """From the first half of a real line's spectrum, all of it."""
    (line, k), length = _place(across), out.shape[-1]
    value = read_or_zero(x, line, min(k, length - k), part)
    imag = rt.where(2 * k < length, value.imag, -value.imag)
    write(out, (*line, k), Parts(value.real, rt.where((k > 0) & (2 * k != length), imag, 0)))
