"""Indexes NumPy's own arrays, which are constants, with run-time values."""

from __future__ import annotations

from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.arrays import constants
from rooftile.language.arrays.elements import arranged, at_run_time, on_device, require_small
from rooftile.language.arrays.merging import as_small
from rooftile.language.arrays.small import SmallArray, new_array
from rooftile.language.builtins.vectors import checked_index, pick
from rooftile.language.core.values import Value, as_dtype, known, loaded


def _element_of_constant(array: np.ndarray[Any, Any], index: Any) -> Any:
    """A large one is a table, from which run-time ints pick an element or a short row."""
    if constants.is_small(array):
        return as_small(array)[index]
    parts = [loaded(part) for part in (index if isinstance(index, tuple) else (index,))]
    if len(parts) > array.ndim or not all(isinstance(p, Value | int | np.integer) for p in parts):
        raise CompileError("a constant array of this size takes only ints beside a run-time index")
    flat: Any = 0
    for part, length in zip(parts, array.shape, strict=False):
        is_known = known(part) is not None
        place = range(length)[part] if is_known else Value(checked_index(part, length), True)
        flat = flat * length + place
    rows = array.reshape(-1, *array.shape[len(parts) :])
    require_small(rows.shape[1:])
    dtype = on_device(as_dtype(array.dtype)).dtype
    columns = rows.reshape(len(rows), -1).T.astype(dtype)
    result = new_array(arranged([pick(list(column), flat) for column in columns], rows.shape[1:]))
    if isinstance(result, SmallArray):
        result._storage.note("copy", constants.copied(array))
    return result


class ConstantIndexer:
    """Takes the place of one of NumPy's own arrays where rewritten code indexes it."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> Any:
        return _element_of_constant(self.array, index) if _is_unknown(index) else self.array[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.array.dtype != object and (_is_unknown(index) or _is_unknown(value)):
            constants.refuse_change(self.array)
        constants.suspect(self.array)
        self.array[index] = value


def _is_unknown(x: Any) -> bool:
    if isinstance(x, tuple | list):
        return any(map(_is_unknown, x))
    return at_run_time(x) and known(x) is None
