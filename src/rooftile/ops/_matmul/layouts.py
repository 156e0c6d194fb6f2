"""NumPy's rules for 1-D operands and batches, as views with the axes that the kernel takes."""

from __future__ import annotations

_NARROW = 4  # a result with no more columns than this is computed transposed

Ints = tuple[int, ...]
Layout = tuple[Ints, Ints]  # a shape and its strides
Axes = list[Ints]  # for each axis: its extent, then each operand's stride


def views(
    lhs: Layout, rhs: Layout, target: Layout, bias: Layout, itemsize: int, swap: bool | None
) -> tuple[tuple[int, Ints, Ints], ...]:
    """The kernel's four arrays: which of these each is a view of, its shape and its strides.

    They have the same few batch axes, then two more. With `swap` they are those of the transposed
    product; None takes whichever is faster. `itemsize` is the result's.
    """
    has_m, has_n, shape = len(lhs[0]) > 1, len(rhs[0]) > 1, target[0]
    k = lhs[0][-1], lhs[1][-1], rhs[1][-1 - has_n]
    rank = len(shape) - has_m - has_n
    a, b = _broadcast(lhs, rank + 2), _broadcast(rhs, rank + 2)
    a = (*a[:rank], *a[rank : rank + has_m], *[0] * has_n)
    b = (*b[:rank], *[0] * has_m, *b[rank + 1 : rank + 1 + has_n])
    axes: Axes = list(zip(shape, a, b, target[1], _broadcast(bias, len(shape)), strict=True))
    n = axes.pop() if has_n else (1, 0, 0, 0, 0)
    m = axes.pop() if has_m else (1, 0, 0, 0, 0)
    batches = _merged(axes)
    same_b = batches and not swap and not batches[-1][2]
    if same_b and len(taller := _merged([batches[-1], m])) == 1:
        batches, m = batches[:-1], taller[0]
    order = [1, 2, 3, 4]
    by_columns = m[3] == itemsize != n[3] and m[0] > _NARROW
    if (by_columns or (n[0] <= _NARROW and m[0] > n[0])) if swap is None else swap:
        m, n, order = n, m, [2, 1, 3, 4]
    found = []
    for side, last in zip(order, ((m, k), (k, n), (m, n), (m, n)), strict=True):
        own = [*batches, *last]
        found.append((side - 1, tuple(x[0] for x in own), tuple(x[side] for x in own)))
    return tuple(found)


def _broadcast(x: Layout, rank: int) -> Ints:
    """The strides of `x` when it is broadcast to this many axes."""
    own = [stride if n > 1 else 0 for n, stride in zip(*x, strict=True)]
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
