"""Reads and writes a small view of a tensor as a whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.types import DType, bool_
from rooftile.language.arrays.elements import (
    Elements,
    Shape,
    arranged,
    each,
    gathered,
    require_small,
)
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.aliasing import ArrayEvent
from rooftile.language.core.array_log import ArrayLog
from rooftile.language.core.complexes import ComplexValue
from rooftile.language.core.python_ints import ADDRESS
from rooftile.language.core.rows import Length
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, bits_of, convert, kind_of, known

Update = Callable[[Any, Any], Any]  # from the old element and an operand, the new element


def fixed_shape(tensor: Tensor) -> Shape | None:
    lengths = tensor._whole().lengths
    return None if None in lengths else tuple(n or 0 for n in lengths)


def shape_of(tensor: Tensor, like: Shape = ()) -> Shape:
    """Its shape as a value. An axis with no constant bounds takes its length from `like`."""
    lengths = tensor._whole().lengths
    lent = ((1,) * len(lengths) + like)[len(like) :]
    if any(n is None and other == 1 for n, other in zip(lengths, lent, strict=True)):
        raise CompileError(
            f"{tensor!r} has a shape that is only known at run time, so it is not a value. Work on "
            "its elements, or take a row with constant bounds, as in x[i, :3]"
        )
    shape = tuple(other if n is None else n for n, other in zip(lengths, lent, strict=True))
    require_small(shape)
    return shape


class Located(NamedTuple):
    offsets: list[Op]  # of each element, in row-major order
    shape: Shape
    checks: list[Op]  # that the view has this shape


def locate(tensor: Tensor, like: Shape = ()) -> Located:
    shape, whole, index = shape_of(tensor, like), tensor._whole(), active().weak_int
    lent = zip(whole.lengths, tensor.shape, shape, strict=True)
    needs = [Length(convert(n, index), count, True) for length, n, count in lent if length is None]
    log = ArrayLog.current()
    checks = [log.require(need, tensor._buffer.name) for need in (*whole.needs, *needs)]
    b, start = active().builder, convert(whole.offset, index)
    offsets = [start]
    for length, step in zip(shape, tensor._steps, strict=True):
        moves = [b.apply("mul", convert(step, index), b.index(k)) for k in range(length)]
        offsets = [b.apply("add", offset, move) for offset in offsets for move in moves]
    return Located(offsets, shape, checks)


def element_at(buffer: Buffer, offset: Op, dtype: DType) -> Tensor:
    paired = dtype if dtype.is_complex else None
    return Tensor(buffer, (), (), Value(offset, True, ADDRESS), _complex=paired)


def load(tensor: Tensor, place: Located) -> Elements:
    items = [element_at(tensor._buffer, offset, tensor.dtype)[()] for offset in place.offsets]
    if origin := tensor._whole().origin:
        log = ArrayLog.current()
        for item in items:
            for part in (item.real, item.imag) if isinstance(item, ComplexValue) else (item,):
                log.events[part.op] = ArrayEvent("read", origin)
                log.loads[part.op] = origin, place.checks
    return arranged(items, place.shape)


def read(tensor: Tensor, like: Shape = ()) -> Elements:
    return load(tensor, locate(tensor, like))


def gather(tensor: Tensor, index: tuple[Any, ...]) -> Elements:
    """A copy of what an index with arrays of ints picks, as in `points[corners, :3]`."""
    if any(part is None or part is ... for part in index):
        raise CompileError("an index that holds an array can hold only ints and slices beside it")
    axes = [axis for axis, part in enumerate(index) if not isinstance(part, slice)]

    def picked(*places: Any) -> Elements:
        plain = list(index)
        for axis, place in zip(axes, places, strict=True):
            plain[axis] = place if known(place) is None else known(place)
            if kind_of(place).dtype is bool_:
                raise CompileError("a mask would give a length that varies. Choose with np.where")
        return gathered(tensor[tuple(plain)])

    rows = each(picked, *(gathered(index[axis]) for axis in axes))
    items = arranged((x for row in rows.flat for x in row.flat), rows.shape + rows.flat[0].shape)
    require_small(items.shape)
    # NumPy puts the indices' axes in their place, or first if a slice parts them.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return np.moveaxis(items, range(rows.ndim), range(first, first + rows.ndim))


def change(element: Tensor, item: Any, update: Update | None) -> None:
    """An update is the one on a scalar, so it counts where units share the element."""
    element[()] = update(element[()], item) if update else item


def write(tensor: Tensor, items: Elements, update: Update | None = None) -> None:
    """`items` have the view's shape."""
    for offset, item in zip(locate(tensor, items.shape).offsets, items.flat, strict=True):
        change(element_at(tensor._buffer, offset, tensor.dtype), item, update)


def same_elements(a: Tensor, b: object) -> bool:
    """Whether two views are sure to be the same."""
    if not isinstance(b, Tensor) or a._buffer is not b._buffer or a.dtype is not b.dtype:
        return False
    layouts = [[*map(_identity, (x._offset, *x.shape, *x._steps))] for x in (a, b)]
    return layouts[0] == layouts[1]


def _identity(x: Any) -> object:
    return bits_of(x) if known(x) is None else known(x)
