"""What cuda.h demands of the arguments of cuTensorMapEncodeTiled, for maps with no interleave."""

import re
from ctypes import c_uint32, c_uint64
from types import SimpleNamespace

from cuda.bindings import driver as api


def checked(kind, rank, address, extents, strides, box, steps, interleave, swizzle, l2, fill):
    """The map that these arguments describe. Axes come fastest first."""
    name = api.CUtensorMapDataType(kind).name
    itemsize = int(re.search(r"\d+", name)[0]) // 8
    span = int((re.findall(r"\d+", api.CUtensorMapSwizzle(swizzle).name) or [0])[0])
    assert 1 <= rank <= 5 and interleave == 0 and l2 in range(4)
    assert fill == 0 or "FLOAT" in name
    extents = list((c_uint64 * rank).from_address(extents))
    strides = list((c_uint64 * (rank - 1)).from_address(strides)) if rank > 1 else []
    box, steps = (list((c_uint32 * rank).from_address(given)) for given in (box, steps))
    assert address and address % 16 == 0
    assert all(0 < extent <= 2**32 for extent in extents)
    assert all(stride % 16 == 0 and stride < 2**40 for stride in strides)
    assert all(0 < extent <= 256 for extent in box) and all(0 < step <= 8 for step in steps)
    assert box[0] * itemsize % 16 == 0 and (not span or box[0] * itemsize <= span)
    return SimpleNamespace(
        address=address, itemsize=itemsize, extents=extents, strides=strides, box=box, swizzle=span
    )
