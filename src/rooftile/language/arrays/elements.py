"""The elements of any small array, as read at one moment.

They are run-time numbers of one type in a NumPy array of objects, so NumPy itself works out shapes,
broadcasting and indexing. Each operation on them is the one on scalars.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, complex64, f32, i32, u32
from rooftile.language.core.complexes import complex_of, is_complex, parts_of, to_complex
from rooftile.language.core.promotion import Kind, computable, promote
from rooftile.language.core.rows import MAX_ELEMENTS
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    InMemory,
    InSlots,
    Paired,
    Value,
    as_dtype,
    assigned,
    kind_of,
    loaded,
)

Elements: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Shape: TypeAlias = tuple[int, ...]

_NARROWER = {"i": i32, "u": u32, "f": f32, "c": complex64}
_DEEPEST = 8  # of the tuples and lists that are searched for run-time values


def is_array(x: Any) -> bool:
    """Whether `x` is an array with axes: a small one, a tensor or a constant."""
    return isinstance(x, InSlots | InMemory | np.ndarray) and bool(x.shape)


def is_array_like(x: Any) -> bool:
    return is_array(x) or isinstance(x, tuple | list | range)


def at_run_time(x: Any, depth: int = _DEEPEST) -> bool:
    """Whether `x` is, or holds, something that NumPy itself cannot compute on."""
    if isinstance(x, tuple | list):
        return depth > 0 and any(at_run_time(part, depth - 1) for part in x)
    return isinstance(x, Value | Paired | InSlots | InMemory)


def on_device(dtype: DType) -> DType:
    """A type that NumPy picks by default, or its 32-bit kin on a device that lacks it."""
    lacks = dtype.part.name in active().lacking and dtype.part.bits == 64
    return _NARROWER[dtype.kind] if lacks else dtype


def require_small(shape: Shape) -> None:
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise CompileError(
            f"an array that is a value has 1 to {MAX_ELEMENTS} elements, and this has shape "
            f"{shape}. Loop over the elements, and keep them in a tensor or an rt.local"
        )


def arranged(items: Iterable[Any], shape: Shape) -> Elements:
    return np.fromiter(items, object).reshape(shape)


def gathered(x: Any, like: Shape = ()) -> Elements:
    """The numbers in `x` as they are, weak ones included. `like` may lend a row its length."""
    if isinstance(x := loaded(x), InSlots | InMemory):
        return x._read(like)  # type: ignore[union-attr,no-any-return]
    if isinstance(x, np.ndarray):
        require_small(x.shape)
        dtype = on_device(as_dtype(x.dtype))
        return arranged((converted(item.item(), dtype) for item in x.flat), x.shape)
    if isinstance(x, Value) and x.shape:
        require_small(x.shape)
        return arranged((Value(item.op) for item in x), x.shape)
    if not isinstance(x, tuple | list | range):
        dtype_of(x)
        return arranged([x], ())
    require_small((len(x),))
    rows = [gathered(part) for part in x]
    if len({row.shape for row in rows}) > 1:
        raise CompileError(f"an array's rows must be alike, not {[row.shape for row in rows]}")
    require_small(shape := (len(rows), *rows[0].shape))
    return arranged((item for row in rows for item in row.flat), shape)


def dtype_of(x: Any) -> DType:
    """The type that a number has in an array."""
    kind = kind_of(parts_of(x)[0])
    part = kind.dtype
    if kind.weak and part.kind != "b":
        part = on_device(as_dtype(float if part.is_float else int))
    return complex_of(part) if is_complex(x) else part


def common_dtype(dtypes: Iterable[DType]) -> DType:
    distinct = list(dict.fromkeys(dtypes))
    if len(distinct) == 1:
        return distinct[0]
    part = reduce(promote, (computable(Kind(dtype.part)) for dtype in distinct)).dtype
    return complex_of(part) if any(dtype.is_complex for dtype in distinct) else part


def converted(x: Any, dtype: DType) -> Any:
    """A number as an element. NumPy casts its own numbers, but a Python number must fit."""
    return to_complex(x, dtype.part) if dtype.is_complex else Value(assigned(x, dtype))


def typed(items: Elements, dtype: DType | None = None) -> Elements:
    dtype = dtype or common_dtype(map(dtype_of, items.flat))
    return arranged((converted(item, dtype) for item in items.flat), items.shape)


def elements_of(x: Any, dtype: DType | None = None) -> Elements:
    """What `np.array(x, dtype)` would hold."""
    return typed(gathered(x), dtype)


def operands_of(*operands: Any, like: Shape = ()) -> list[Elements]:
    """As a ufunc takes them: a Python number stays weak, unless it is in a list."""
    sized = [x for x in operands if not (isinstance(x, InMemory) and x._lacks_length())]  # type: ignore[attr-defined]
    found = {id(x): _operand(x, ()) for x in sized}
    like = like or broadcast_shape(*(items.shape for items in found.values()))
    return [found[id(x)] if id(x) in found else _operand(x, like) for x in operands]


def _operand(x: Any, like: Shape) -> Elements:
    return elements_of(x) if isinstance(x, tuple | list | range) else gathered(x, like)


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " and ".join(map(str, shapes))
        raise CompileError(f"arrays of shapes {shown} cannot be broadcast together") from None


def each(function: Callable[..., Any], *operands: Elements) -> Elements:
    """`function` of the elements, which are broadcast."""
    require_small(shape := broadcast_shape(*(items.shape for items in operands)))
    columns = [(x if x.shape == shape else np.broadcast_to(x, shape)).flat for x in operands]
    return arranged([function(*numbers) for numbers in zip(*columns, strict=True)], shape)


def fitted(items: Elements, shape: Shape) -> Elements:
    """`items`, broadcast to be stored in an array of this shape."""
    extra = max(items.ndim - len(shape), 0)
    try:
        return np.broadcast_to(items.reshape(items.shape[extra:]), shape)
    except ValueError:
        raise CompileError(f"shape {items.shape} cannot be stored in shape {shape}") from None


def first_of(items: Elements) -> Any:
    return items.flat[0]
