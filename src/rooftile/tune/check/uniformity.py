"""Asks a GPU whether an array holds one value, which is far quicker than reading it back."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rooftile.ir.types import u32
from rooftile.language import api as rt
from rooftile.runtime.device import DeviceView
from rooftile.runtime.observe import unobserved
from rooftile.runtime.operands import allocate, layout_of
from rooftile.tune.check.regions import read, write


@rt.kernel
def _find_change(words: rt.Tensor, found: rt.Tensor) -> None:
    i = rt.position()
    if words[i] != words[i % 2]:
        found[0] |= 1


def is_uniform(array: DeviceView) -> bool:
    """Whether it repeats its first 8 bytes. Also False if it is no dense run of 32-bit words."""
    flags, count = layout_of(array).flags, array.nbytes // 4
    if not (flags.c_contiguous or flags.f_contiguous) or array.nbytes % 4 or array.offset % 4:
        return False
    words = replace(array, shape=(count,), strides=(4,), dtype=u32.dtype)
    with unobserved():
        write(found := allocate(array.device, (1,), u32), np.zeros(1, np.uint32))
        _find_change.over(count)(words, found)
        return not read(found)[0]
