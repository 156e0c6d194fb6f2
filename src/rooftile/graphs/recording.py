"""Runs a graph's function once, on stand-ins, and keeps the list of what it did."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

from rooftile.errors import CompileError, Error
from rooftile.graphs.calls import CallHooks
from rooftile.graphs.notes import GraphRecorder
from rooftile.graphs.refusals import GraphRefusal, raised_at, refusal
from rooftile.language.core.trace import tracing
from rooftile.language.watching.profile_hook import call_with_hook
from rooftile.runtime.differentiating import recorder_for
from rooftile.runtime.lists.description import ArgumentForm, Handling, Undescribable
from rooftile.runtime.lists.planning import SpareMemory
from rooftile.runtime.lists.reading import ListRules
from rooftile.runtime.lists.table import LaunchLists
from rooftile.runtime.settings import current, log, recorded_by

_CONSTANTS = (
    "An array that the body computes on the host is a constant, and so read-only. For one that "
    "launches may write, use rt.asarray, rt.zeros or rt.empty"
)


class _GraphRules(ListRules):
    numbers_vary = as_graph = True

    def handling_of(self, x: Any) -> Handling:
        if type(x) is slice:
            parts = operator.attrgetter("start", "stop", "step")
            return Handling(ArgumentForm.PARTS, parts, lambda _, items: slice(*items))
        return super().handling_of(x)

    def match(self, x: Any) -> None:
        """The loader guards those."""


class GraphLists(LaunchLists):
    def __init__(self) -> None:
        super().__init__(_GraphRules(), spares=SpareMemory(math.inf))
        self.read_counts: set[Hashable] = set()  # see `ObjectHooks.count`

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphLists, ()  # a graph that is sent to another process records again there


def record(
    lists: GraphLists, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if current.observed or current.recorder or tracing.trace or recorder_for(args, kwargs):
        return function(*args, **kwargs)  # a profile, the tuner or a tape must see each launch
    recorder = GraphRecorder(lists.rules)
    try:
        stand_ins = lists.read(recorder, (args, kwargs))
    except Undescribable as reason:
        log(f"a graph runs as a plain function, since {reason}")
        return function(*args, **kwargs)
    calls, outside = CallHooks(recorder, lists.read_counts), recorder.outside

    def run() -> Any:
        given, named = outside.enter(tuple(stand_ins))
        root = outside.capture(function, outside.name_of(function), ("function",))
        return calls.call(root, *given, **named)

    try:
        with recorded_by(recorder):
            result = call_with_hook(calls.watch, run)
            if recorder.refusal is None:
                calls.repeat_counts()
                return lists.keep(recorder, result)
    except Exception as error:
        wanted_a_real_array = isinstance(error, TypeError) and "GraphArray'" in str(error)
        if wanted_a_real_array and not recorder.refusal:  # as a hash or a buffer does
            problem = f"an array has no elements or identity on the host here ({error})"
            raise refusal(problem, raised_at(error.__traceback__)) from None
        if recorder.refusal is None:
            _locate(error, recorder)
            raise
    assert recorder.refusal is not None
    raise _with_function(recorder.refusal, function) from None


def _locate(error: Exception, recorder: GraphRecorder) -> None:
    if isinstance(error, Error) and not isinstance(error, CompileError) and len(error.args) == 1:
        hint = f". {_CONSTANTS}" * (recorder.has_constant_arrays and "read-only" in str(error))
        error.args = (f"{error}{hint}\n{raised_at(error.__traceback__)}".rstrip(),)


def _with_function(error: GraphRefusal, function: Any) -> GraphRefusal:
    """For a fault that is the whole body's, and so has no line yet."""
    if "\n" not in str(error) and (code := getattr(function, "__code__", None)):
        error.args = (f'{error}\n  File "{code.co_filename}", line {code.co_firstlineno}',)
    return error
