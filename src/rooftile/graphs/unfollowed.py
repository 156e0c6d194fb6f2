"""What kernels and tuned functions read. No hook sees that, since they are not rewritten."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from rooftile.graphs.arrays import GraphArray
from rooftile.language.launch.kernel import Kernel, Launcher
from rooftile.language.watching.bytecode import reads
from rooftile.language.watching.constants import cell_value
from rooftile.language.watching.reach import Found, ObjectWalk, Path, follow


class _WalkIntoKernels(ObjectWalk):
    """It goes on into the user's function behind a kernel, a tuned function or a graph."""

    def reach(self, x: Any, name: str | None) -> Found:
        if type(x) is Launcher:
            return [(None, x._kernel)]
        wrapped = vars(x).get("__wrapped__") if issubclass(type(x), Kernel | FunctionType) else None
        return [*super().reach(x, name), (None, wrapped)]


class UnfollowedCode:
    def __init__(self) -> None:
        self._roots: list[Any] = []

    def note_call(self, f: Any, arguments: list[Any]) -> None:
        """Of a function of ours, which may be given one of the user's, as an epilogue is."""
        # An array leads to no code, and keeping it would keep each temporary's memory.
        owner = getattr(f, "__self__", None) if type(f) is MethodType else None
        roots = arguments if isinstance(owner, GraphArray) else (f, *arguments)
        self._roots += [x for x in roots if not isinstance(x, GraphArray)]

    @cached_property
    def _walk(self) -> ObjectWalk:
        walk = _WalkIntoKernels()
        walk.visit(tuple(self._roots))
        return walk

    def may_read(self, owner: Any, key: Any) -> bool:
        owner, walk = _home_of(owner), self._walk
        passed = (place for path in walk.paths for place in _places_on(path))
        as_a_whole = any(_home_of(x) is owner for x in walk.seen.values())
        return as_a_whole or any(x is owner and at == key for x, at in passed)

    def may_look_into(self, container: Any, adding: Collection[str]) -> bool:
        """Whether it does more with it than call one of the methods that add to it."""
        walk = self._walk
        if any(x is container for path in walk.paths for x, _ in _places_on(path)):
            return True
        ways = [path.read for path in walk.paths if path.value is container]
        uses = [
            read.steps[len(way.steps) :]
            for way in ways
            for f in walk.functions
            for read in reads(f.__code__)
            if read.name == way.name and read.steps[: len(way.steps)] == way.steps
        ]
        only_adds = bool(uses) and all(steps and steps[0][1] in adding for steps in uses)
        return id(container) in walk.seen and not only_adds


def _home_of(x: Any) -> Any:
    return vars(x) if type(x) is ModuleType else x


def _places_on(path: Path) -> Iterator[tuple[Any, Any]]:
    """Each object that it leads through, and the attribute or the key that it takes from that."""
    home, name = path.home, path.read.name
    yield home, "cell_contents" if isinstance(home, CellType) else name
    x = cell_value(home) if isinstance(home, CellType) else home.get(name)
    for step in path.read.steps:
        yield _home_of(x), step[1]
        x = follow(x, step)
