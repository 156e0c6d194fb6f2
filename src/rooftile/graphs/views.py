"""NumPy's arithmetic of views, for stand-ins whose sizes may be symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rooftile.errors import KernelIndexError, LaunchError
from rooftile.graphs.refusals import refuse_reading
from rooftile.runtime.operands import is_array
from rooftile.runtime.symbolic.arrays import Ints, StandIn, dense_strides
from rooftile.runtime.symbolic.numbers import value_of, whole


def shown(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(value_of, sizes))


def _int(given: Any) -> Any:
    if is_array(given) or isinstance(given, list | tuple | bool | np.bool_):
        remedy = "Use ints, slices, None and ..., or gather in a kernel"
        refuse_reading("indexing with a list, a mask or an array", remedy)
    try:
        return whole(given)
    except TypeError:
        kind = type(value_of(given)).__name__
        raise KernelIndexError(f"an index is an int, a slice, None or ..., not {kind}") from None


def _bound(given: Any, extent: Any, least: int) -> Any:
    """`least` is 0, or -1 for a slice that steps backwards."""
    if (at := _int(given)) < 0:
        return at + extent if at + extent >= least else least
    return at if at <= extent + least else extent + least


def _sliced(part: slice, extent: Any) -> tuple[Any, Any, int]:
    """The first index, the count and the step."""
    step = 1 if part.step is None else operator.index(_int(part.step))
    if step == 0:
        raise LaunchError("a slice's step cannot be zero")
    least, ends = (0, (0, extent)) if step > 0 else (-1, (extent - 1, -1))
    start, stop = (
        default if given is None else _bound(given, extent, least)
        for given, default in zip((part.start, part.stop), ends, strict=True)
    )
    distance = stop - start if step > 0 else start - stop
    return (start, -(-distance // abs(step)), step) if distance > 0 else (0, 0, 1)


def indexed(x: StandIn, index: Any) -> StandIn:
    parts = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, part in enumerate(parts) if part is ...]
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or len(gaps) > 1:
        raise KernelIndexError(f"too many indices for shape {shown(x.shape)}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing
    shape, strides, offset = [], [], 0
    axes = zip(x.shape, x.strides, strict=True)
    for part in parts:
        extent, stride = (1, 0) if part is None else next(axes)
        if part is None or isinstance(part, slice):
            start, count, step = _sliced(part or slice(None), extent)
            shape.append(count)
            strides.append(stride * step)
        elif not 0 <= (start := at + extent if (at := _int(part)) < 0 else at) < extent:
            raise KernelIndexError(f"index {at} is out of range for shape {shown(x.shape)}")
        offset = offset + start * stride
    return x.view(shape, strides, offset)


def axis_of(given: Any, rank: int) -> int:
    if not -rank <= (axis := operator.index(given)) < rank:
        raise LaunchError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def permuted(x: StandIn, axes: Sequence[Any]) -> StandIn:
    order = [axis_of(axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise LaunchError(f"cannot transpose shape {shown(x.shape)} by {shown(axes)}")
    return x.transpose(order)


def swapped(x: StandIn, first: Any, second: Any) -> StandIn:
    order, first, second = list(range(x.ndim)), axis_of(first, x.ndim), axis_of(second, x.ndim)
    order[first], order[second] = second, first
    return x.transpose(order)


def moved(x: StandIn, source: Any, destination: Any) -> StandIn:
    sources, targets = (
        [axis_of(axis, x.ndim) for axis in (given if isinstance(given, tuple | list) else [given])]
        for given in (source, destination)
    )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return permuted(x, order)


def with_axes(x: StandIn, given: Any) -> StandIn:
    """With new axes of one element, at these places in the result."""
    axes = given if isinstance(given, tuple | list) else [given]
    new = {axis_of(axis, rank := x.ndim + len(axes)) for axis in axes}
    return indexed(x, tuple(None if at in new else slice(None) for at in range(rank)))


def without_axes(x: StandIn, given: Any, *, strict: bool) -> StandIn:
    """Without these axes, or with None any, where they have one element."""
    named = range(x.ndim) if given is None else given if isinstance(given, tuple) else [given]
    axes = {axis_of(axis, x.ndim) for axis in named}
    gone = {axis for axis in axes if x.shape[axis] == 1}
    if strict and given is not None and gone != axes:
        raise LaunchError(f"cannot squeeze axis {given} out of shape {shown(x.shape)}")
    return indexed(x, tuple(0 if at in gone else slice(None) for at in range(x.ndim)))


def whole_shape(x: StandIn, given: Sequence[Any]) -> Ints:
    """The shape that `reshape` is asked for, with its -1 worked out."""
    shape = [_int(extent) for extent in given]
    unknown = [at for at, extent in enumerate(shape) if extent < 0]
    known = math.prod(extent for at, extent in enumerate(shape) if at not in unknown)
    if len(unknown) == 1 and known != 0:
        shape[unknown[0]] = x.size // known
    if any(extent < 0 for extent in shape) or math.prod(shape) != x.size:
        raise LaunchError(f"cannot reshape {shown(x.shape)} to {shown(given)}")
    return tuple(shape)


def reshaped(x: StandIn, shape: Ints) -> StandIn | None:
    """None if the elements would have to be copied."""
    if 0 in shape:
        return x.view(shape, dense_strides(shape, x.itemsize))
    old = list(zip(x.shape, x.strides, strict=True))
    strides: list[Any] = []
    room, stride = 1, x.itemsize  # how many elements follow one another evenly, and how far apart
    for extent in shape[::-1]:
        while room != extent and room % extent != 0:
            count, step = old.pop()
            if room == 1:
                room, stride = count, step
            elif step == stride * room or count == 1:
                room = room * count
            else:
                return None
        strides.append(stride)
        room, stride = 1 if room == extent else room // extent, stride * extent
    return x.view(shape, strides[::-1])


def broadcast(x: StandIn, shape: Ints) -> StandIn:
    extra = len(shape) - x.ndim
    pairs = zip(x.shape[::-1], (*shape[::-1], *[1] * -extra), strict=False)
    if not all(n == wanted or n == 1 for n, wanted in pairs):
        raise LaunchError(f"cannot broadcast shape {shown(x.shape)} to {shown(shape)}")
    own = zip(x.shape[::-1], x.strides[::-1], shape[::-1], strict=False)
    strides = [stride if n == wanted else 0 for n, stride, wanted in own]
    return x.view(shape, [0] * extra + strides[::-1])
