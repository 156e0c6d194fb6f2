"""Tensor maps: the descriptors from which the copy engine learns an array's layout."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from rooftile.backends.cuda import toolkit
from rooftile.backends.cuda.driver import Driver
from rooftile.errors import LaunchError
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer
from rooftile.runtime.symbolic.arrays import Ints, span_of

BYTES = 128  # a map's size, and its alignment
ENCODE = "cuTensorMapEncodeTiled"
SWIZZLE_128B, PROMOTE_128B = 3, 2  # as cuda.h numbers them

_SIGNATURE = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
_NO_INTERLEAVE = _FILL_WITH_ZEROS = 0
# On Blackwell, a small array with gaps gets a bit in its second word that makes copies fault now
# and then. NVIDIA's remedy is to clear it: see the known issues of driver 595.71.05.
_BLACKWELL, _SMALL_BYTES, _FAULTY_BIT = range(100, 130), 128 << 10, 1 << 21


class MapFields(NamedTuple):
    """What the driver is told, apart from the address. Axes come fastest first."""

    element: int
    extents: Ints
    strides: Ints  # in bytes, of all axes but the first
    box: tuple[int, ...]
    kept_bits: int  # of the map's second word


class MapTiling(NamedTuple):
    """Swizzled boxes of an array. The hardware takes its axes in `order`, the dense one first."""

    source: Buffer
    order: tuple[int, ...]
    box: tuple[int, ...]

    def fields(self, capability: int, start: int, shape: Ints, strides: Ints) -> MapFields:
        """For one view. `start` is as well aligned as its address."""
        dtype, steps = self.source.dtype, tuple(strides[axis] for axis in self.order[1:])
        if reason := matrix.bulk_refusal(start, shape, steps):
            raise LaunchError(
                f"{self.source.name} cannot be copied in bulk: {reason}. Pass a dense copy"
            )
        types = toolkit.bindings("driver").CUtensorMapDataType
        element = int(types[f"CU_TENSOR_MAP_DATA_TYPE_UINT{dtype.bits}"])
        small = (
            capability in _BLACKWELL and span_of(shape, strides, dtype.itemsize)[1] < _SMALL_BYTES
        )
        extents = tuple(shape[axis] for axis in self.order)
        return MapFields(element, extents, steps, self.box, ~_FAULTY_BIT if small else -1)


def encode(driver: Driver, address: int, fields: MapFields) -> bytes:
    """Not through the bindings, which would give the driver a place that is not aligned."""
    rank, room = len(fields.extents), ctypes.create_string_buffer(2 * BYTES)
    place = ctypes.addressof(room) + -ctypes.addressof(room) % BYTES
    status = _SIGNATURE(driver.address_of(ENCODE))(
        place,
        fields.element,
        rank,
        address,
        (c_uint64 * rank)(*fields.extents),
        (c_uint64 * rank)(*fields.strides),
        (c_uint32 * rank)(*fields.box),
        (c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        SWIZZLE_128B,
        PROMOTE_128B,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise driver.refusal(ENCODE, status)
    ctypes.c_int64.from_address(place + 8).value &= fields.kept_bits
    return ctypes.string_at(place, BYTES)
