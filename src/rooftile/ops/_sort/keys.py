"""The order of a sort, as signed ints: kernels compare the keys of elements.

Equal elements have equal keys: both zeros, and all NaNs. No float is compared, so a device that
takes denormals for zero sorts them right. `flip` is 0, or -1 to turn the order round.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops._arguments import DType

_SIGNED = {16: rt.i16, 32: rt.i32, 64: rt.i64}


def key_type(dtype: DType) -> DType:
    return rt.i64 if dtype.bits == 64 else rt.i32


def key_of(element: Any, flip: Any) -> Any:
    """The key of a number, or of each in a vector. It fits a signed int of the element's size."""
    dtype = element.dtype
    wide, greatest = key_type(dtype), 2 ** (dtype.bits - 1) - 1
    if dtype.is_float:
        bits = wide(rt.bitcast(element, _SIGNED[dtype.bits]))
        infinity = int(np.array(np.inf, dtype.dtype).view(f"i{dtype.itemsize}"))
        size = bits & greatest
        key = rt.where(size > infinity, infinity + 1, rt.where(bits < 0, -size, size))
    elif dtype.kind == "u":
        key = wide(element) + (-greatest - 1)
    else:
        key = wide(element)
    return key ^ wide(flip)


def element_of(key: Any, dtype: DType, flip: Any) -> Any:
    """An element with this key. Of the zeros and of the NaNs, it is one without a sign."""
    key, least = key ^ key.dtype(flip), -(2 ** (dtype.bits - 1))
    if dtype.is_float:
        return rt.bitcast(_SIGNED[dtype.bits](rt.where(key < 0, least - key, key)), dtype)
    return dtype(key ^ least if dtype.kind == "u" else key)


def same_bits(a: Any, b: Any) -> Any:
    if not a.dtype.is_float:
        return a == b
    return rt.bitcast(a, _SIGNED[a.dtype.bits]) == rt.bitcast(b, _SIGNED[b.dtype.bits])


def unsigned(key: Any) -> Any:
    return rt.bitcast(key, rt.u64 if key.dtype.bits == 64 else rt.u32)


def has_values(dtype: DType) -> bool:
    """Whether `value_of` serves the keys of this type."""
    return dtype in (rt.f32, rt.f64)


def value_of(key: Any) -> Any:
    """A float that rises with a float's key: the element, or about its negative if flipped."""
    bits = key.dtype.bits
    return rt.bitcast(
        key ^ (key >> bits - 1 & 2 ** (bits - 1) - 1), rt.f64 if bits == 64 else rt.f32
    )
