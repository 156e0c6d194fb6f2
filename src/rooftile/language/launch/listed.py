"""Makes a function of the library keep launch lists, so that it runs once for each kind of call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rooftile.errors import LaunchError
from rooftile.language.launch.arguments import Constant, Inline, Split, describe_constant
from rooftile.language.watching.constants import is_immutable
from rooftile.runtime.lists.description import ArgumentForm, Handling, Undescribable
from rooftile.runtime.lists.reading import ListRules, Match
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.settings import current

_F = TypeVar("_F", bound=Callable[..., Any])


def _is_described_by(signature: Constant, x: Any) -> bool:
    return bool(describe_constant(x, "", [], []) == signature)


class LaunchRules(ListRules):
    """What is no array, number or container is a compile-time value."""

    def handling_of(self, x: Any) -> Handling:
        if hasattr(type(x), "_launch"):
            return Handling(ArgumentForm.PARTS, operator.methodcaller("_launch"), Split)
        return super().handling_of(x)

    def match(self, x: Any) -> Match:
        if type(x) is str:
            return Match(x.__eq__, x)
        try:
            signature = describe_constant(x, "", [], [])
        except LaunchError as error:
            raise Undescribable(str(error)) from None
        lasting = not isinstance(signature, Inline) and is_immutable(x)
        return Match(functools.partial(_is_described_by, signature), x if lasting else None)


def listed(function: _F) -> _F:
    """`function` may only check its arguments, make views and new arrays, and launch."""
    lists = LaunchLists(LaunchRules())

    def unpacked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = lists.replay(current.stamp, current.thread_limit, args, kwargs)
        return lists.run(unpacked, args, kwargs) if result is MISS else result

    return cast(_F, call)
