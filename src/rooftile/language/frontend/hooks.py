"""What rewritten code calls, under the name `_rt_`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.arrays import constants
from rooftile.language.arrays.tables import ConstantIndexer
from rooftile.language.builtins import conditions
from rooftile.language.builtins.conditions import and_, choose_among, not_, or_
from rooftile.language.builtins.reporting import assert_
from rooftile.language.builtins.run_time_text import require_plain
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.builtins.vectors import pick
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.python_ints import require_divisor
from rooftile.language.core.trace import active
from rooftile.language.core.values import Paired, Value, loaded, plain_text
from rooftile.language.flow.control import Branch, Frame, choose
from rooftile.language.flow.loops import Loop
from rooftile.language.flow.merging import UNSET, MergedList, Unset
from rooftile.language.frontend.declared import annotated
from rooftile.language.frontend.pace import looped_to_the_end, to_the_end
from rooftile.language.frontend.python_builtins import callee
from rooftile.language.watching.reach import MAX_ARRAY_BYTES
from rooftile.runtime.operands import is_array

__all__ = [
    "UNSET",
    "Branch",
    "Frame",
    "Loop",
    "and_",
    "annotated",
    "assert_",
    "callee",
    "choose",
    "choose_among",
    "looped_to_the_end",
    "not_",
    "or_",
    "to_the_end",
    "truth",
]


def read(value: Any, name: str) -> Any:
    if isinstance(value, Unset):
        raise value.error(f"`{name}`")
    if isinstance(value, MergedList):
        value.verify()
    elif isinstance(value, Tensor):
        value._suggest_name(name)
    elif hasattr(type(value), "__next__") and id(value) in active().overrun:
        raise CompileError(
            f"`{name}` is an iterator that a run-time `break` left, so how far it got is not known "
            "at compile time. Loop over indices instead"
        )
    return value


def read_outer(value: Any, name: str) -> Any:
    """Read a global, a closure variable, or an attribute or item of one."""
    if constants.is_small(value):  # each launch compares its elements, as it does a number
        constants.captured(value)
    elif not callable(value) and not isinstance(value, np.generic | bytes) and is_array(value):
        raise CompileError(f"`{name}` is an array from outside the kernel. Pass it as an argument")
    return read(value, name)


def rebind_outer() -> None:
    if active().under_runtime_flow:
        raise CompileError(
            "a variable from outside the kernel cannot be assigned under run-time control flow, "
            "since that would happen once, at compile time. Store to a tensor"
        )


def refuse(problem: str) -> None:
    raise CompileError(problem)


def chain(left: Any, name: str, right: Any, *rest: Any) -> Any:
    if name not in ("Is", "IsNot"):
        require_plain(left, right)
    return conditions.chain(left, name, right, *rest)


def subject(x: Any) -> Any:
    """What a `match` tests. Patterns test identity and class, which no operator sees."""
    if isinstance(x, Value | Paired):
        raise CompileError("`match` cannot test a run-time value. Use `if` and `elif`")
    for item in x if isinstance(x, tuple | list) else ():
        subject(item)
    return plain_text(x)


def divide(name: str, x: Any, y: Any) -> Any:
    """An operator that Python's numbers raise from, where a kernel's floats give IEEE values."""
    if name[0] == "i":
        updated(x)
    try:
        result = getattr(operator, name)(x, y)
        if not isinstance(result, complex) or isinstance(x, complex) or isinstance(y, complex):
            return result
    except (ZeroDivisionError, OverflowError):
        if not (isinstance(x, int | float) and isinstance(y, int | float)):
            raise
        if isinstance(x, int) and isinstance(y, int):
            require_divisor(x if name.endswith("pow") else y)  # a fault only if a unit gets here
            if name.endswith(("floordiv", "mod")):
                return 0
    return float(getattr(operator, name)(np.float64(x), np.float64(y)))


class _Table:
    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        runtime = isinstance(index := loaded(index), Value) and index.op.kind != "const"
        return pick(self.items, index) if runtime else self.items[index]


class _Lookup:
    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        self.mapping = mapping

    def __getitem__(self, key: Any) -> Any:
        require_plain(self.mapping, key)
        return self.mapping[key]


def indexable(x: Any) -> Any:
    """Let a run-time index pick from a tuple or list of numbers."""
    if isinstance(x, MergedList):
        x.verify()
    elif isinstance(x, np.ndarray) and x.nbytes > MAX_ARRAY_BYTES:
        raise CompileError("this array is too large to be a constant. Pass it as an argument")
    elif type(x) is np.ndarray:
        return ConstantIndexer(x)
    elif isinstance(x, dict):
        return _Lookup(x)
    return _Table(x) if isinstance(x, tuple | list) else plain_text(x)


def assignable(x: Any) -> Any:
    """What an item is assigned to."""
    return ConstantIndexer(x) if type(x) is np.ndarray else x


def updated(x: Any) -> None:
    """Called with a variable's value before `+=` and its like."""
    if type(x) is np.ndarray:
        constants.suspect(x)


def counted(iterable: Iterable[Any]) -> Iterator[Any]:
    trace = active()
    for item in plain_text(iterable):
        trace.count_iteration()
        yield item
