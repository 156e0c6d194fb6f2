"""Writes the function that reads again, before each replay, what a graph's body has read.

def load(a0):                   # the arguments that are no arrays, numbers or containers
    v1 = c0[c1]                 # the global `layer`
    if not (type(v1) is c2): return None
    v2 = v1.wq
    return (None, v2)           # arrays and numbers, which the list then describes
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any


class Loader:
    def __init__(self) -> None:
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._conditions: set[str] = set()
        self._results = ["None"]  # so that they are true
        self._names: dict[int, str] = {}
        self._constants: dict[str, Any] = {"__name__": __name__}

    def parameter(self) -> str:
        self._parameters.append(name := f"a{len(self._parameters)}")
        return name

    def constant(self, x: Any) -> str:
        if id(x) not in self._names:
            self._names[id(x)] = name = f"c{len(self._names)}"
            self._constants[name] = x
        return self._names[id(x)]

    def attribute(self, owner: str, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        return f"getattr({owner}, {self.constant(name)})"

    def bind(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self._lines.append(f"if not ({condition}): return None")

    def require_error(self, expression: str, error: type[Exception]) -> None:
        caught = self.constant(error)
        self._lines += (f"try: {expression}", f"except {caught}: pass", "else: return None")

    def give_test(self, conditions: list[str]) -> int:
        """The same as `give`, for a function that tells whether they hold by then."""
        return self.give(f"lambda: {' and '.join(conditions)}")

    def give(self, name: str) -> int:
        """Its place among the results."""
        self._results.append(name)
        return len(self._results) - 1

    def function(self) -> Callable[..., tuple[Any, ...] | None]:
        lines = [*self._lines, f"return ({', '.join(self._results)},)"]
        source = "\n ".join([f"def load({', '.join(self._parameters)}):", *lines])
        exec(compile(source, f"{__file__}:load", "exec"), self._constants)
        load: Callable[..., tuple[Any, ...] | None] = self._constants.pop("load")
        return load
