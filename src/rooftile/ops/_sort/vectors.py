"""What a CPU's two sorting kernels do with a unit's vectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import rooftile as rt


def width() -> int:
    """The keys in a vector. Those of 64 bits take two registers."""
    return rt.device_properties().vector_bytes // 4


def lanes(dtype: Any) -> Any:
    return dtype(rt.vector(range(width())))


@rt.function
def bit_length(number: Any) -> Any:
    return 64 - int(rt.clz(rt.u64(number)))


@rt.function
def covering(start: Any, stop: Any, step: int = 0) -> Iterator[Any]:
    """Starts of vectors that cover a range. The last overlaps the one before, or what precedes."""
    step = step or width()
    for at in range(start, stop, step):
        yield min(at, stop - step)


def running_sum(vector: Any) -> Any:
    step = 1
    while step < len(vector):
        vector = vector + rt.vector([*[vector.dtype(0)] * step, *vector[:-step]])
        step *= 2
    return vector
