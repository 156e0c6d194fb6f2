"""Applies one atomic for many units, as if they took turns in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rooftile.ir.numerics import Values, cast
from rooftile.ir.ops import OPS
from rooftile.ir.types import find_dtype

_CROWD = 32  # more units than this on one element are quicker as one running total


def apply(how: str, data: Values, at: Values, operands: list[Values]) -> Values:
    """Update `data[at]`, and give what each unit found there."""
    if how in ("exchange", "cas"):
        raw = np.dtype(f"u{data.itemsize}")
        return _swap(data.view(raw), at, *[x.view(raw) for x in operands[::-1]]).view(data.dtype)
    function: Any = OPS[how].evaluate
    (values,), old = operands, np.empty(len(at), data.dtype)
    if values.dtype != data.dtype:
        function = partial(_in_type_of_value, function)
    order = np.argsort(at, kind="stable")
    places, starts, counts = np.unique(at[order], return_index=True, return_counts=True)
    crowded = (counts > _CROWD) & (values.dtype == data.dtype)
    for place, start, count in zip(places[crowded], starts[crowded], counts[crowded], strict=True):
        units = order[start : start + count]
        terms = np.concatenate([data[place : place + 1], values[units]])
        totals = function.accumulate(terms, dtype=data.dtype)
        old[units], data[place] = totals[:-1], totals[-1]
    for turn in range(counts.max(where=~crowded, initial=0)):
        waiting = ~crowded & (counts > turn)
        units = order[starts[waiting] + turn]
        old[units] = data[at[units]]
        data[at[units]] = function(old[units], values[units])
    return old


def _in_type_of_value(function: Callable[..., Values], old: Values, value: Values) -> Values:
    own, wide = find_dtype(old.dtype), find_dtype(value.dtype)
    assert own and wide
    return cast(function(cast(old, wide), value), own)


def _swap(data: Values, at: Values, values: Values, expected: Values | None = None) -> Values:
    places = at.tolist()
    held = dict(zip(places, data[at].tolist(), strict=True))
    wanted = [None] * len(places) if expected is None else expected.tolist()
    old = []
    for place, value, want in zip(places, values.tolist(), wanted, strict=True):
        old.append(held[place])
        if want is None or want == held[place]:
            held[place] = value
    data[list(held)] = np.array(list(held.values()), data.dtype)
    return np.array(old, data.dtype)
