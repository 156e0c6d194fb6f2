"""NumPy's rules for 1-D operands and batches, as views with the axes that the kernel takes."""

from __future__ import annotations

from typing import Any

from rooftile.ops._arguments import ArrayView, Call

_NARROW = 4  # a result with no more columns than this is computed transposed

Axes = list[tuple[int, ...]]  # for each axis: its extent, then each operand's stride


def views(call: Call, given: tuple[Any, ...], swap: bool | None) -> list[Any]:
    """Both factors, the result, the bias and any more like it, with a few batch axes and two more.

    With `swap` they are those of the transposed product; None takes whichever is faster.
    """
    lhs, rhs, target, *added = given
    has_m, has_n, shape = len(lhs.shape) > 1, len(rhs.shape) > 1, target.shape
    k = lhs.shape[-1], lhs.strides[-1], rhs.strides[-1 - has_n]
    rank = len(shape) - has_m - has_n
    a, b = broadcast_strides(lhs, rank + 2), broadcast_strides(rhs, rank + 2)
    a = (*a[:rank], *a[rank : rank + has_m], *[0] * has_n)
    b = (*b[:rank], *[0] * has_m, *b[rank + 1 : rank + 1 + has_n])
    others = [broadcast_strides(x, len(shape)) for x in added]
    axes: Axes = list(zip(shape, a, b, target.strides, *others, strict=True))
    absent = (1, *[0] * len(given))
    n = axes.pop() if has_n else absent
    m = axes.pop() if has_m else absent
    batches = _merged(axes)
    same_b = batches and not swap and not batches[-1][2]
    if same_b and len(taller := _merged([batches[-1], m])) == 1:
        batches, m = batches[:-1], taller[0]
    order = list(range(1, len(given) + 1))
    by_columns = m[3] == target.dtype.itemsize != n[3] and m[0] > _NARROW
    if (by_columns or (n[0] <= _NARROW and m[0] > n[0])) if swap is None else swap:
        m, n, order = n, m, [2, 1, *order[2:]]
    lasts = (m, k), (k, n), *[(m, n)] * (len(given) - 2)
    return [
        along(call, given[side - 1], [*batches, *last], side)
        for side, last in zip(order, lasts, strict=True)
    ]


def along(call: Call, x: ArrayView | None, axes: Axes, side: int) -> Any:
    """A launch's view of `x`, whose strides are at this place in each axis."""
    shape, strides = (tuple([axis[i] for axis in axes]) for i in (0, side))
    return None if x is None else call.view(x, shape, strides)


def broadcast_strides(x: ArrayView | None, rank: int) -> tuple[int, ...]:
    """The strides of `x` when it is broadcast to this many axes."""
    own = [] if x is None else [s if n > 1 else 0 for n, s in zip(x.shape, x.strides, strict=True)]
    return (*[0] * (rank - len(own)), *own)


def _merged(axes: Axes) -> Axes:
    """Without axes of length 1, and with neighbours joined where every operand allows it."""
    merged: Axes = []
    for axis in (axis for axis in axes if axis[0] != 1):
        if merged and merged[-1][1:] == tuple(axis[0] * stride for stride in axis[1:]):
            merged[-1] = (merged[-1][0] * axis[0], *axis[1:])
        else:
            merged.append(axis)
    return merged
