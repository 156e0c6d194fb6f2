"""In a kernel: powers of two that keep a computation in f32 or f64 inside the range of its type.

Multiplying by one is exact, so a result differs from the plain one only where that left the range.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops._arguments import DType

# No sum of finite numbers overflows once each is multiplied by this. What then underflows is far
# below the rounding of a sum that needed it.
SHRINK = 2.0**-64


def is_finite(v: Any) -> Any:
    return abs(v) < math.inf


def shrunk(plain: Any, spare: Any) -> Any:
    """A sum times `SHRINK`. `spare` is that where `plain` has overflowed, and else anything."""
    return rt.where(is_finite(plain), plain * SHRINK, spare)


def mended(plain: Any, spare: Any) -> Any:
    return rt.where(is_finite(plain), plain, spare * (1 / SHRINK))


def least_normal(dtype: DType) -> float:
    return float(np.finfo(dtype.dtype).smallest_normal)


def greatest_exponent(dtype: DType) -> int:
    """That of the greatest power of two whose reciprocal is normal too."""
    return -int(np.finfo(dtype.dtype).minexp)


def layout(dtype: DType) -> tuple[DType, int, int]:
    """The int type of the same size, the bits of the fraction, and the bias of the exponent."""
    whole = rt.i64 if dtype is rt.f64 else rt.i32
    return whole, int(np.finfo(dtype.dtype).nmant), greatest_exponent(dtype) + 1


def exponent_of(v: Any) -> Any:
    """floor(log2(|v|)) as an i32. It is one past the normal range for any other number."""
    whole, digits, bias = layout(v.dtype)
    return ((rt.bitcast(v, whole) >> digits).astype(rt.i32) & (2 * bias + 1)) - bias


def fraction_of(v: Any) -> Any:
    """A normal number over its power of two, which leaves a magnitude in [1, 2)."""
    whole, digits, bias = layout(v.dtype)
    return rt.bitcast(rt.bitcast(v, whole) & ~((2 * bias + 1) << digits) | bias << digits, v.dtype)


def split(v: Any) -> tuple[Any, Any]:
    """The fraction and the exponent of any number. Zero, inf and NaN are their own fraction."""
    digits = layout(v.dtype)[1]
    small = abs(v) < least_normal(v.dtype)
    normal = rt.where(small, v * 2.0**digits, v)
    usual = (normal != 0) & is_finite(normal)
    exponent = exponent_of(normal)
    exponent = rt.where(small, exponent - digits, exponent)
    return rt.where(usual, fraction_of(normal), normal), rt.where(usual, exponent, 0)


def clamped(exponent: Any, limit: int) -> Any:
    return rt.minimum(rt.maximum(exponent, -limit), limit)


def power_of_two(exponent: Any, dtype: DType) -> Any:
    """For an exponent within `greatest_exponent` of zero."""
    whole, digits, bias = layout(dtype)
    return rt.bitcast((exponent.astype(whole) + bias) << digits, dtype)


def scaled(v: Any, exponent: Any) -> Any:
    """`v * 2**exponent` for any exponent, if `v` is within 2**±100."""
    limit = greatest_exponent(v.dtype)
    exponent = clamped(exponent, 2 * limit)
    half = exponent >> 1
    return v * power_of_two(half, v.dtype) * power_of_two(exponent - half, v.dtype)
