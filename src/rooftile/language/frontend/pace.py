"""Refuses a compile-time loop as soon as it is plain that it will pass a limit.

Tracing up to the limit would take seconds. These are for loops that nothing leaves early.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from rooftile.language.core.trace import MAX_UNROLL, active

_SAMPLE_OPS = 5_000  # a loop that has made this many, the same number in each pass, has a pace
_SAMPLE_PASSES = 4
_SIZED: tuple[type, ...]
_SIZED = (range, tuple, list, type(iter(range(0))), type(iter(())), type(iter([])))


def to_the_end(iterable: Any) -> Any:
    if type(iterable) in (itertools.count, itertools.cycle):
        active().limit_iterations(MAX_UNROLL + 1)
    if type(iterable) not in _SIZED or operator.length_hint(iterable) <= _SAMPLE_PASSES:
        return iterable
    active().limit_iterations(operator.length_hint(iterable))
    return _paced(iter(iterable))


def looped_to_the_end(iterable: Any) -> Any:
    """A `for` statement over a plain `range` is a run-time loop."""
    return iterable if type(iterable) is range else to_the_end(iterable)


def _paced(items: Iterator[Any]) -> Iterator[Any]:
    trace = active()
    pace, passes = 0, 0
    for item in items:
        before = trace.builder.count
        yield item
        made = trace.builder.count - before
        pace, passes = made, passes + 1 if made == pace else 1
        if passes >= _SAMPLE_PASSES and pace * passes >= _SAMPLE_OPS:
            trace.limit_size(pace * operator.length_hint(items))
