"""Keeps text that is made from a run-time value away from whatever would read its characters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rooftile.language.core.trace import active
from rooftile.language.core.values import FIELD_MARK

PROBLEM = "text made from a run-time value can only go to `print` or `assert`. Use the number"

# These only carry text along, or make more of it.
_CARRIERS = frozenset(map(id, (print, str, repr, format, tuple, list, zip, enumerate, reversed)))
_CARRYING_METHODS = ("join", "format", "append", "extend", "insert", "items", "values", "copy")


def _holds(x: Any, depth: int = 4) -> bool:
    if isinstance(x, str):
        return FIELD_MARK in x
    is_collection = isinstance(x, tuple | list | set | frozenset | dict)
    return is_collection and depth > 0 and any(_holds(part, depth - 1) for part in x)


def require_plain(*items: Any) -> None:
    """Of a dict it looks at the keys, since its values are only carried."""
    trace = active()
    if trace.formatted and _holds(items):
        trace.refuse(PROBLEM)


def only_carries(function: Any) -> bool:
    if isinstance(getattr(function, "__self__", None), str | list | dict):
        return function.__name__ in _CARRYING_METHODS
    is_error = isinstance(function, type) and issubclass(function, BaseException)
    return is_error or id(function) in _CARRIERS


def call_with_plain(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if active().formatted:
        require_plain(getattr(function, "__self__", None), *args, *options.values())
    return function(*args, **options)
