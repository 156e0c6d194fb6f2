"""Interval arithmetic on exact ints. The caller sees to results that wrap around."""

from __future__ import annotations

from collections.abc import Callable

Range = tuple[int, int]  # the least and the greatest value


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _mul(x: Range, y: Range) -> Range:
    corners = (x[0] * y[0], x[0] * y[1], x[1] * y[0], x[1] * y[1])
    return min(corners), max(corners)


def _abs(x: Range) -> Range:
    return max(x[0], -x[1], 0), max(-x[0], x[1])


def _floordiv(x: Range, y: Range) -> Range:
    if y[0] < 0:
        return -_abs(x)[1], _abs(x)[1]
    corners = [a // max(b, 1) for a in x for b in y] + [0] * (y[0] == 0)
    return min(corners), max(corners)


def _mod(x: Range, y: Range) -> Range:
    low, high = min(y[0] + 1, 0), max(y[1] - 1, 0)
    return low, min(high, x[1]) if x[0] >= 0 else high


def _and(x: Range, y: Range) -> Range | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


def _or(x: Range, y: Range) -> Range | None:
    return (0, (1 << max(x[1], y[1]).bit_length()) - 1) if min(x[0], y[0]) >= 0 else None


def _shl(x: Range, y: Range) -> Range | None:
    return _mul(x, (1 << y[0], 1 << y[1])) if y[0] >= 0 and y[1] < 64 else None


def _shr(x: Range, y: Range) -> Range:
    counts = (min(y[0], 64), min(y[1], 64)) if y[0] >= 0 else (0, 64)
    corners = [a >> count for a in x for count in counts]
    return min(corners), max(corners)


# From the ranges of an int op's operands to that of its result, or None where nothing follows.
INTERVALS: dict[str, Callable[..., Range | None]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "neg": lambda x: (-x[1], -x[0]),
    "mul": _mul,
    "abs": _abs,
    "min": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "max": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "floordiv": _floordiv,
    "mod": _mod,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shl,
    "shr": _shr,
    "popcount": lambda x: (0, 64),
    "clz": lambda x: (0, 64),
    "select": lambda condition, yes, no: hull(yes, no),
    **dict.fromkeys(("cast", "bitcast", "splat", "pack", "extract", "permute"), hull),
}
