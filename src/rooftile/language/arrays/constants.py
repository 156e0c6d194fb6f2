"""NumPy's own arrays, which a kernel makes at compile time, as with `np.zeros(3)`.

Each stays NumPy's, so that all of NumPy works on it, unless the kernel changes it at run time. The
kernel is then traced again, and the call that made it gives a small array.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import find_dtype
from rooftile.language.arrays.elements import elements_of
from rooftile.language.arrays.small import new_array
from rooftile.language.core.array_log import ArrayLog
from rooftile.language.core.rows import MAX_ELEMENTS
from rooftile.language.core.trace import active

Constant = np.ndarray[Any, Any]
_EVERY_CALL = "every call"  # for an array that was computed from others, as `2 * np.ones(3)` is


def is_small(x: Any) -> bool:
    """Whether `x` is one of NumPy's arrays that could be a value."""
    if type(x) is not np.ndarray:
        return False
    return x.ndim > 0 and 0 < x.size <= MAX_ELEMENTS and find_dtype(x.dtype) is not None


class ConstantArrays:
    """What the traces of one kernel have learned of the calls that make arrays."""

    def __init__(self) -> None:
        self.changed: set[Hashable] = set()  # the calls whose arrays change at run time
        self.outside: dict[int, Constant] = {}  # those that this trace has captured, by id
        self._made: dict[int, tuple[Constant, Hashable]] = {}  # in this trace, by id
        self._sure: set[Hashable] = set()
        self._suspected: set[Hashable] = set()

    def made(self, array: Constant) -> Any:
        frames = active().site().frames
        call = tuple((code.co_filename, code.co_firstlineno, at) for code, at in frames)
        if call in self.changed or _EVERY_CALL in self.changed:
            return new_array(elements_of(array))
        self._made[id(array)] = array, call
        return array

    def note_change(self, array: Constant, sure: bool) -> None:
        owner = array if array.base is None else array.base
        if is_small(owner):
            _, call = self._made.get(id(owner), (None, _EVERY_CALL))
            (self._sure if sure else self._suspected).add(call)

    def learn(self, wanted: bool) -> bool:
        """After a trace that failed. True if another may fare better."""
        new = self._sure - self.changed or self._suspected - self.changed
        self.changed |= new if wanted else set()
        self.outside, self._made, self._sure, self._suspected = {}, {}, set(), set()
        return wanted and bool(new)


def _constants() -> ConstantArrays:
    constants: ConstantArrays = active().helpers.constants
    return constants


def making(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call one of NumPy's functions that may make a new array."""
    result = function(*args, **options)
    given = (x for x in (*args, *options.values()) if isinstance(x, np.ndarray))
    if not is_small(result) or any(np.may_share_memory(x, result) for x in given):
        return result
    if function in (np.empty, np.empty_like):
        result[...] = 0  # or each trace would give another program
    return _constants().made(result)


def captured(array: Constant) -> None:
    """Note an array from outside the kernel, which the kernel may only read."""
    if id(array) not in (outside := _constants().outside):
        outside[id(array)] = array
        copied(array)


def _require_own(array: Constant) -> None:
    if any(np.may_share_memory(array, other) for other in _constants().outside.values()):
        raise CompileError(
            "a kernel cannot change an array from outside it. Pass it as an argument, or change a "
            ".copy() of it"
        )


def suspect(array: Constant) -> None:
    """Note a change in place, which is refused if run-time control flow began since it was made."""
    _require_own(array)
    if active().under_runtime_flow:
        _constants().note_change(array, sure=False)


def refuse_change(array: Constant) -> NoReturn:
    _constants().note_change(array, sure=True)
    _require_own(array)
    raise CompileError(
        "this array was made at compile time, and cannot change at run time. Change a copy from "
        f"np.array(...), or an rt.local if it has over {MAX_ELEMENTS} elements"
    )


def copied(array: Constant) -> object:
    """Note that a run-time array stands for this one, which therefore neither may change."""
    before = array.tobytes()

    def verify(is_written: bool) -> None:
        if is_written or array.tobytes() != before:
            refuse_change(array)

    ArrayLog.current().constants[token := object()] = verify
    return token
