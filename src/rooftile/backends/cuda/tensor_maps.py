"""Tensor maps: the descriptors from which the copy engine learns an array's layout.

The driver demands an aligned place for one, and the bindings give it the inside of a Python object,
which is not. So this one function is called through its address.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from rooftile.backends.cuda import driver, toolkit

BYTES = 128  # a map's size, and its alignment

_FUNCTION, _SINCE = "cuTensorMapEncodeTiled", 12000
_SIGNATURE = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
_NO_INTERLEAVE = _FILL_WITH_ZEROS = 0
_BLACKWELL, _SMALL_BYTES, _FAULTY_BIT = range(100, 130), 128 << 10, 85


def encode(
    call: Callable[..., Any],
    element: str,
    address: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
) -> bytes:
    """Axes come fastest first, and `strides` are in bytes, for all axes but the first.

    `element` is the driver's name for a type, such as UINT16. `swizzle_bytes` is 0 for none.
    """
    api, rank = toolkit.bindings("driver"), len(extents)
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    room = ctypes.create_string_buffer(2 * BYTES)
    place = ctypes.addressof(room) + -ctypes.addressof(room) % BYTES
    status = _SIGNATURE(int(call("cuGetProcAddress", _FUNCTION.encode(), _SINCE, 0)[0]))(
        place,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address,
        (c_uint64 * rank)(*extents),
        (c_uint64 * rank)(*strides),
        (c_uint32 * rank)(*box),
        (c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise driver.error(_FUNCTION, api.CUresult(status))
    return ctypes.string_at(place, BYTES)


def mended(made: bytes, capability: int, span: int) -> bytes:
    """The map of an array that spans so many bytes, with NVIDIA's remedy for a driver's fault.

    On Blackwell, a small array with gaps gets a bit that makes copies fault now and then. See the
    known issues of driver 595.71.05.
    """
    if capability not in _BLACKWELL or span >= _SMALL_BYTES:
        return made
    return (int.from_bytes(made, "little") & ~(1 << _FAULTY_BIT)).to_bytes(BYTES, "little")
