"""What both kernels mean by a head, a mask and a weight."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rooftile.ir.types import DType, find_dtype
from rooftile.language import api as rt
from rooftile.ops._arguments import unravel

HIDDEN = -math.inf  # the score of a key that a query does not see
_LOG2_E = math.log2(math.e)


def batch_index(flat: Any, out: rt.Tensor) -> tuple[Any, ...]:
    return tuple(unravel(flat, out.shape[:-2])) if out.ndim > 2 else ()


def head(x: rt.Tensor | None, index: tuple[Any, ...], out: rt.Tensor) -> Any:
    """The matrix of `x` for this one of `out`. An axis that is shorter is shared by neighbours."""
    if x is None:
        return None
    skipped = out.ndim - x.ndim
    axes = zip(index[skipped:], out.shape[skipped:], x.shape, strict=False)
    return x[tuple(i // (whole // own) for i, whole, own in axes)]


def bias(mask: Any, dtype: DType) -> Any:
    """A mask's elements as what is added to the scores."""
    if mask.dtype is rt.bool_:
        return rt.where(mask, dtype(0), dtype(HIDDEN))
    return mask.astype(dtype)


def biased(scores: Any, added: Any) -> Any:
    """A hidden key stays hidden even if its score is NaN or infinite."""
    return rt.where(added == HIDDEN, added, scores + added)


def greater(a: Any, b: Any) -> Any:
    """Cheaper than `rt.maximum`, since it drops a NaN in `a`. That NaN still reaches the sums."""
    return rt.where(a > b, a, b)


def lowest(dtype: DType) -> Any:
    """Where a running maximum starts. It is finite, so that HIDDEN less it is not NaN."""
    return dtype(float(np.finfo(dtype.dtype).min))


def score_unit(mask: Any) -> float:
    """What scores are held times. In base 2 a weight costs least, but a mask could overflow."""
    return _LOG2_E if mask is None or find_dtype(mask.dtype) is rt.bool_ else 1.0


def weight(distance: Any, unit: float) -> Any:
    """The exponential of a score less the maximum."""
    return rt.exp2(distance if unit == _LOG2_E else distance * _LOG2_E)


def reciprocal(total: Any) -> Any:
    """A query that sees no key has sums of zero, which stay so."""
    return 1 / rt.where(total == 0, 1, total)
