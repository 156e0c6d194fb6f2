"""What rewritten code calls, under the name `_rt_`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.arithmetic import truth
from rooftile.language.control import Branch, Frame, choose
from rooftile.language.loops import Loop, Range
from rooftile.language.merging import UNSET, MergedList, Unset
from rooftile.language.python_builtins import any_of, callee
from rooftile.language.reporting import assert_
from rooftile.language.tensor import Tensor
from rooftile.language.trace import active
from rooftile.language.values import Value
from rooftile.language.vectors import pick
from rooftile.runtime.operands import is_array

__all__ = ["UNSET", "Branch", "Frame", "Loop", "assert_", "callee", "choose", "truth"]


def read(value: Any, name: str) -> Any:
    if isinstance(value, Unset):
        raise value.error(f"`{name}`")
    if isinstance(value, MergedList):
        value.verify(f"`{name}`")
    elif isinstance(value, Tensor):
        value._suggest_name(name)
    return value


def read_outer(value: Any, name: str) -> Any:
    """Read a global, a closure variable, or an attribute or item of one."""
    if not callable(value) and not isinstance(value, np.generic | bytes) and is_array(value):
        raise CompileError(f"`{name}` is an array from outside the kernel. Pass it as an argument")
    return read(value, name)


def rebind_global() -> None:
    if active().under_runtime_flow:
        raise CompileError(
            "a global cannot be assigned under run-time control flow, since that would happen "
            "once, at compile time. Store to a tensor"
        )


def not_(x: Any) -> Any:
    return operator.xor(x, True)


def and_(first: Any, *rest: Callable[[], Any]) -> Any:
    if not rest:
        return first
    return choose(first, lambda: and_(rest[0](), *rest[1:]), lambda: _decided(first, False))


def or_(first: Any, *rest: Callable[[], Any]) -> Any:
    if not rest:
        return first
    return choose(first, lambda: _decided(first, True), lambda: or_(rest[0](), *rest[1:]))


def _decided(x: Any, outcome: bool) -> Any:
    """`x`, on a path where its truth is known."""
    return outcome if isinstance(x, Value) and x.weak and x.dtype.kind == "b" else x


def _contains(x: Any, container: Any) -> Any:
    if isinstance(container, Range) or (isinstance(container, range) and isinstance(x, Value)):
        start, stop, step = container.start, container.stop, container.step
        between = (step > 0) & (start <= x) & (x < stop) | (step < 0) & (stop < x) & (x <= start)
        return truth(between & ((x - start) % step == 0))
    listed = isinstance(container, tuple | list | set | frozenset | dict | Value)
    if listed and (isinstance(x, Value) or any(isinstance(item, Value) for item in container)):
        return any_of(x == item for item in container)
    return x in container


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": _contains,
    "NotIn": lambda x, container: not_(_contains(x, container)),
}


def compare(left: Any, *links: tuple[str, Callable[[], Any]]) -> Any:
    (name, operand), *rest = links
    right = operand()
    result = _COMPARISONS[name](left, right)
    return and_(result, lambda: compare(right, *rest)) if rest else result


def divide(name: str, x: Any, y: Any) -> Any:
    """An operator that Python's numbers raise from, where a kernel's give IEEE values or 0."""
    try:
        result = getattr(operator, name)(x, y)
        if not isinstance(result, complex) or isinstance(x, complex) or isinstance(y, complex):
            return result
    except (ZeroDivisionError, OverflowError):
        if not (isinstance(x, int | float) and isinstance(y, int | float)):
            raise
        if isinstance(x + y, int) and name.endswith(("floordiv", "mod")):
            return 0
    return float(getattr(operator, name)(np.float64(x), np.float64(y)))


class _Table:
    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        runtime = isinstance(index, Value) and index.op.kind != "const"
        return pick(self.items, index) if runtime else self.items[index]


def indexable(x: Any) -> Any:
    """Let a run-time index pick from a tuple or list of numbers."""
    return _Table(x) if isinstance(x, tuple | list) else x


def counted(iterable: Iterable[Any]) -> Iterator[Any]:
    trace = active()
    for item in iterable:
        trace.count_iteration()
        yield item
