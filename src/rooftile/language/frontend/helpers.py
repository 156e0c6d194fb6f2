"""Undecorated functions that a kernel calls.

Each first runs as it is, so that its loops and its lists are Python's own. One that then needs what
only rewritten code has, such as a run-time branch, is treated as an `@rt.function`, and the kernel
is traced again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from rooftile.language.arrays.constants import ConstantArrays
from rooftile.language.core.trace import active
from rooftile.language.rewriting.origins import Origin, origin_of
from rooftile.language.rewriting.source import nested_code
from rooftile.language.rewriting.twins import PythonSource, is_decorated, is_rewritten


class Helpers:
    def __init__(self, kernel: FunctionType) -> None:
        self._package = _package(kernel)
        self._called: dict[CodeType, FunctionType] = {}  # as they are, by rewritten code
        self._blamed: set[CodeType] = set()
        self.twins: set[int] = set()  # the ids of the code inside those that were rewritten
        self.constants = ConstantArrays()
        self._sources: dict[FunctionType, PythonSource | None] = {}

    def version_of(self, function: Any) -> Any:
        """What to call in place of any callable: itself, or one that runs its twin."""
        cls = type(function)
        if cls is MethodType:
            inner = self.version_of(function.__func__)
            return function if inner is function.__func__ else MethodType(inner, function.__self__)
        if cls is not FunctionType:
            method = next((vars(c)["__call__"] for c in cls.__mro__ if "__call__" in vars(c)), None)
            if type(method) is not FunctionType:
                return function
            inner = self.version_of(method)
            return function if inner is method else MethodType(inner, function)
        code, module = function.__code__, function.__globals__.get("__name__")
        is_users = origin_of(module) is Origin.USER or (
            origin_of(module) is Origin.INSTALLED and _package(function) == self._package
        )
        if not is_users or is_rewritten(code) or is_decorated(function):
            return function
        if code in self._blamed and (source := self._source(function)):
            active().note_run(code)
            twin = source.twin()
            self.twins.update(map(id, nested_code(twin.__code__)))
            return twin
        self._called[code] = function
        return function

    def _source(self, function: FunctionType) -> PythonSource | None:
        if function not in self._sources:
            source = PythonSource(function)
            self._sources[function] = source if source.can_be_rewritten() else None
        return self._sources[function]

    def could_rewrite(self, chain: Iterable[CodeType]) -> bool:
        """Whether this call chain would run through a new twin, if it were blamed."""
        new = set(chain) - self._blamed
        return any(code in self._called and self._source(self._called[code]) for code in new)

    def blame(self, chain: Sequence[CodeType]) -> bool:
        """Take the functions that an error came through. True if another trace may fare better."""
        hopeful = self.could_rewrite(chain)
        self._blamed.update(chain)
        return self.constants.learn(wanted=not hopeful) or hopeful


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]
