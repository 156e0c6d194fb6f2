"""`and`, `or`, `not`, `any`, `all`, and the comparisons that an operator method cannot catch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Set, ValuesView
from functools import partial, reduce
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.complexes import is_complex
from rooftile.language.core.trace import MAX_NESTED_ARMS, active
from rooftile.language.core.values import (
    InSlots,
    Value,
    convert,
    has_values,
    is_number,
    kind_of,
    loaded,
    plain_text,
)
from rooftile.language.flow.control import Branch, Exit, choose, leave_if
from rooftile.language.flow.loops import Range
from rooftile.language.flow.merging import Unset
from rooftile.language.watching.watch import Watch

Comparison = Callable[[Any, Any], Any]
Thunk = Callable[[], Any]


def not_(x: Any) -> Any:
    return truth(x) ^ True


def _first_that_holds(arms: Iterable[tuple[Any, Thunk]], uses: Any) -> Any:
    """A long chain of choices, as exits side by side. Some arm's test must be True."""
    trace = active()
    chosen = Exit(trace, lambda: Watch(lambda: uses))
    for test, value in arms:
        branch = Branch(None, test, (), lambda: value)  # noqa: B023
        if branch.then:
            chosen.take([value()])
        branch.switch(())
        branch.merge(())
        if not trace.alive:
            break
    [result] = chosen.close([None])
    if isinstance(result, Unset):
        raise result.error("this expression")
    return result


def choose_among(*parts: Thunk) -> Any:
    """`a if p else b if q else c`, given as p, a, q, b, c."""
    tests: list[Thunk] = [*parts[:-1:2], lambda: True]
    values = [*parts[1::2], parts[-1]]
    return _first_that_holds(((t(), v) for t, v in zip(tests, values, strict=True)), parts)


def _decisive_arms(outcome: bool, x: Any, rest: Sequence[Thunk]) -> Iterator[tuple[Any, Thunk]]:
    for following in rest:
        yield x if outcome else not_(x), partial(_decided, x, outcome)
        x = following()
    yield True, lambda: x


def and_(first: Any, *rest: Thunk) -> Any:
    if not rest:
        return first
    if len(rest) > MAX_NESTED_ARMS:
        return _first_that_holds(_decisive_arms(False, first, rest), rest)
    return choose(first, lambda: and_(rest[0](), *rest[1:]), lambda: _decided(first, False))


def or_(first: Any, *rest: Thunk) -> Any:
    if not rest:
        return first
    if len(rest) > MAX_NESTED_ARMS:
        return _first_that_holds(_decisive_arms(True, first, rest), rest)
    return choose(first, lambda: _decided(first, True), lambda: or_(rest[0](), *rest[1:]))


def _is_python_bool(x: Any) -> bool:
    return isinstance(x, bool) or (isinstance(x, Value) and x.weak and x.dtype.kind == "b")


def _decided(x: Any, outcome: bool) -> Any:
    """`x`, on a path where its truth is known."""
    return outcome if _is_python_bool(x) else x


def _short_circuit(decisive: bool, items: Iterable[Any]) -> Any:
    trace = active()
    if isinstance(items, tuple | list | Value):  # already evaluated, so no branch is needed
        return reduce(operator.or_ if decisive else operator.and_, map(truth, items), not decisive)
    decided = Exit(trace, lambda: None)
    for item in items:
        trace.count_iteration()
        leave_if(item if decisive else not_(item), decided, [decisive])
        if not trace.alive:
            break
    return decided.close([not decisive])[0]


any_of = partial(_short_circuit, True)
all_of = partial(_short_circuit, False)


def _at_run_time(x: Any) -> bool:
    return (
        has_values([x])
        or isinstance(x, InSlots)
        or (isinstance(x, tuple | list) and any(map(_at_run_time, x)))
    )


def _like_sequences(x: Any, y: Any) -> bool:
    """Whether these are two tuples or two lists that only run time can compare."""
    alike = any(isinstance(x, cls) and isinstance(y, cls) for cls in (tuple, list))
    return alike and (_at_run_time(x) or _at_run_time(y))


def _equal(x: Any, y: Any) -> Any:
    if _like_sequences(x, y):
        return len(x) == len(y) and all_of(list(map(_equal, x, y)))
    return plain_text(x) == plain_text(y)


def _unequal(x: Any, y: Any) -> Any:
    return not_(_equal(x, y)) if _like_sequences(x, y) else plain_text(x) != plain_text(y)


def _ordered(how: Comparison, x: Sequence[Any], y: Sequence[Any]) -> Any:
    if not _like_sequences(x, y):
        return how(plain_text(x), plain_text(y))
    result = how(len(x), len(y))
    for a, b in reversed(list(zip(x, y, strict=False))):  # the first pair that differs decides
        same = truth(_equal(a, b))
        result = same & result | not_(same) & truth(_ordered(how, a, b))
    return result


def _identical(x: Any, y: Any) -> Any:
    if x is y:
        return True
    if _is_python_bool(x) and _is_python_bool(y):
        return x == y
    numbers = is_number(x) and is_number(y) and _at_run_time((x, y))
    complexes = is_complex(x) and is_complex(y) and _at_run_time((x, y))
    if complexes or (numbers and kind_of(x) == kind_of(y)):
        raise CompileError("`is` cannot compare run-time numbers. Use ==")
    tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
    alike = x._buffer is y._buffer if tensors else isinstance(x, type(y)) or isinstance(y, type(x))
    alike |= not tensors and all(isinstance(a, Tensor | InSlots | np.ndarray) for a in (x, y))
    if alike and active().chosen.keys() & {id(x), id(y)}:
        raise CompileError(
            "`is` cannot tell which object run-time control flow chose. Keep the condition in a "
            "variable, and test that"
        )
    if tensors and x._buffer is not y._buffer:
        if x._buffer.space == y._buffer.space == "global":
            raise CompileError(
                "a kernel cannot tell whether two arguments are one array. Test that before the "
                "launch, and pass the answer"
            )
    return False


def _contains(x: Any, container: Any) -> Any:
    x = loaded(x)
    if isinstance(container, Range) or (isinstance(container, range) and isinstance(x, Value)):
        start, stop, step = container.start, container.stop, container.step
        between = (step > 0) & (start <= x) & (x < stop) | (step < 0) & (stop < x) & (x <= start)
        if isinstance(x, Value) and x.dtype.is_int:  # a narrow int would wrap in the subtraction
            x = Value(convert(x, active().weak_int), True)
        return truth(between & ((x - start) % step == 0))
    is_array = isinstance(container, Tensor | InSlots)
    if is_array or (isinstance(container, np.ndarray) and _at_run_time(x)):
        return truth((container == x).any())
    listed = isinstance(container, tuple | list | Set | dict | ValuesView | Value)
    if listed and _at_run_time([x, *container]):
        return any_of([_equal(x, item) for item in container])
    return plain_text(x) in plain_text(container)


_COMPARISONS: dict[str, Comparison] = {
    "Eq": _equal,
    "NotEq": _unequal,
    "Lt": partial(_ordered, operator.lt),
    "LtE": partial(_ordered, operator.le),
    "Gt": partial(_ordered, operator.gt),
    "GtE": partial(_ordered, operator.ge),
    "Is": _identical,
    "IsNot": lambda x, y: not_(_identical(x, y)),
    "In": _contains,
    "NotIn": lambda x, container: not_(_contains(x, container)),
}


def chain(left: Any, name: str, right: Any, *rest: Any) -> Any:
    """A comparison. `rest` has each further operator's name, and a function for its operand."""
    result = _COMPARISONS[name](left, right)
    return and_(result, lambda: chain(right, rest[0], rest[1](), *rest[2:])) if rest else result
