"""Plane operations. Each takes its op, the mask of the lanes that reach it together, and values."""

from __future__ import annotations

from typing import Any

import numpy as np

from rooftile.backends.sim.batch import LANE, along
from rooftile.ir.nodes import Op
from rooftile.ir.numerics import Values
from rooftile.ir.ops import OPS
from rooftile.ir.types import DType


def reduce(how: str, x: Values, axis: int) -> Values:
    function: Any = OPS[how].evaluate
    # With no initial value, a sum of negative zeros keeps its sign.
    return np.asarray(function.reduce(x, axis, x.dtype, keepdims=True, initial=None))


def _neutral(how: str, dtype: DType) -> Values:
    least, greatest = (-np.inf, np.inf) if dtype.is_float else dtype.bounds
    value = {"add": -0.0, "mul": 1, "min": greatest, "max": least, "and": -1, "or": 0}[how]
    return np.array(value).astype(dtype.dtype)


def plane_reduce(op: Op, lanes: Values, x: Values) -> Values:
    return reduce(op.attr, np.where(lanes, x, _neutral(op.attr, op.dtype)), LANE)


def plane_scan(op: Op, lanes: Values, x: Values) -> Values:
    sums = np.add.accumulate(np.where(lanes, x, _neutral("add", op.dtype)), LANE, x.dtype)
    if op.attr:
        return sums
    return np.concatenate([np.zeros_like(sums[:, :, :1]), sums[:, :, :-1]], LANE)


def plane_ballot(op: Op, lanes: Values, x: Values) -> Values:
    places = along(LANE, np.arange(lanes.shape[LANE], dtype=np.uint64))
    return reduce("or", (lanes & x).astype(np.uint64) << places, LANE)


def plane_shuffle(op: Op, lanes: Values, x: Values, source: Values) -> Values:
    return np.take_along_axis(x, source % x.shape[LANE], LANE)
