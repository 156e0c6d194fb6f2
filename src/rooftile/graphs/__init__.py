"""`rt.graph`: one launch list for all that a user's function launches.

The function runs for real while it is recorded. It is rewritten first, so that whatever it takes
from the rest of the program passes through hooks, and can be read again before each replay.

| Module | Job |
|---|---|
| `recording` | runs the function once, and keeps its list |
| `rewriting` | puts the hooks into its code |
| `hooks` | what that code calls in place of reading, assigning and iterating |
| `calls`, `builtins`, `purity` | the same for calls |
| `outside`, `loader` | what the function has read, and the code that reads it again |
| `notes` | the recorder, with the steps that call Python |
| `arrays`, `views`, `copying` | the arrays that the function sees |
| `unfollowed` | what kernels and tuned functions read, which no hook sees |
| `containers`, `refusals` | taking objects apart, and the errors |
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from rooftile.errors import CompileError
from rooftile.graphs.recording import GraphLists, record
from rooftile.runtime.lists.table import MISS
from rooftile.runtime.settings import current

_P = ParamSpec("_P")
_R = TypeVar("_R")


def graph(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Record the launches and ops that `function` makes, and replay them in one native call.

    It gives what `function` gives. The body runs only when no recording fits the arguments and
    what the body has read. Arrays in it are stand-ins, whose elements the host cannot see.
    """
    if not callable(function):
        raise CompileError(f"rt.graph takes a function, not {type(function).__name__}")
    lists = GraphLists()

    @functools.wraps(function, updated=())
    def replay(*args: Any, **kwargs: Any) -> Any:
        result = lists.replay(current.stamp, current.thread_limit, args, kwargs)
        return record(lists, function, args, kwargs) if result is MISS else result

    return cast(Callable[_P, _R], replay)
