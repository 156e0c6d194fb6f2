"""Finds what a trace could read, so that each launch can test it for changes."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from rooftile.errors import CompileError, Error
from rooftile.ir.messages import Site
from rooftile.language.core.trace import Trace
from rooftile.language.frontend.monitor import Monitor
from rooftile.language.rewriting.origins import Origin, origin_of
from rooftile.language.watching.bytecode import Read, consulted, fed_back, named_contents, reads
from rooftile.language.watching.draws import is_generator
from rooftile.language.watching.reach import MAX_ARRAY_BYTES, ObjectWalk, elements
from rooftile.runtime.operands import to_operand

_BY_TEXT = ("getattr", "attrgetter", "vars", "__dict__", "astuple", "asdict")  # reach any attribute
_FIND_MODULES = {"modules", "import_module"}


class _Everything(dict[str, Any]):
    def __contains__(self, _: object) -> bool:
        return True


class Dependencies:
    """What a finished trace could read. `roots` are the kernel's function and its constants.

    `before` is a walk from them that was made before the trace.
    """

    def __init__(self, roots: Sequence[Any], trace: Trace, before: ObjectWalk) -> None:
        self.roots, self.trace, self.before = roots, trace, before
        self.walk = self._walked(ObjectWalk(trace.ran))
        if self.walk.arrays:
            for name, array in self._walked(ObjectWalk(trace.ran, self._names)).arrays:
                self._hold_elements(array, name)

    def _walked(self, walk: ObjectWalk) -> ObjectWalk:
        for root in self.roots:
            walk.visit(root)
        for annotation in self.trace.annotations:  # no bytecode of the user's reads these
            for use in reads(annotation.__code__):
                if use.source == "global":
                    walk.resolve(annotation.__globals__, {}, use)
        monitor: Monitor | None = self.trace.monitor
        if monitor is None:
            return walk
        for found in monitor.objects:
            walk.visit(found)
        for read in monitor.settings.values():
            walk.hold_equal(read)
        # Code may be reached in ways that no walk sees, as through `importlib` or a registry.
        reached = {id(f.__code__) for f in walk.functions}
        for code, namespace in monitor.namespaces:
            if id(code) not in reached and "<locals>" not in code.co_qualname:
                for use in reads(code):
                    if use.source != "cell":
                        name, value = walk.resolve(namespace, {}, use)
                        if walk.names is None or name is None or name in walk.names:
                            walk.visit(value, name)
        for namespace, name in self._in_modules_found_by_name(walk):
            walk.visit(walk.resolve(namespace, {}, Read("global", name, (), False, 0))[1], name)
        return walk

    def _in_modules_found_by_name(self, walk: ObjectWalk) -> Iterator[tuple[dict[str, Any], str]]:
        """What code may have read from whichever of the user's modules `sys.modules` gave it."""
        if {id(sys.modules), id(importlib.import_module)}.isdisjoint(walk.seen):
            return
        own = [f for f in walk.functions if origin_of(f.__module__) is Origin.USER]
        names = {name for f in own for name in named_contents(f.__code__)}
        if names.isdisjoint(_FIND_MODULES):
            return
        by_text = not names.isdisjoint(_BY_TEXT)
        for module_name, module in sys.modules.copy().items():
            if type(module) is ModuleType and origin_of(module_name) is Origin.USER:
                for name, x in vars(module).copy().items():
                    if name in names or (by_text and (callable(x) or isinstance(x, int | float))):
                        yield vars(module), name

    @cached_property
    def _names(self) -> dict[str, tuple[CodeType, int]]:
        """Each variable and attribute whose contents the code that ran may use, and where."""
        names: dict[str, tuple[CodeType, int]] = {}
        users = {id(f.__code__) for f in self.walk.functions}
        by_text = False
        for code in sorted(self.trace.ran.values(), key=lambda code: id(code) in users):
            found = named_contents(code)
            names.update({name: (code, offset) for name, offset in found.items()})
            by_text |= id(code) in users and not found.keys().isdisjoint(_BY_TEXT)
        return _Everything(names) if by_text else names

    def site_of(self, name: str | None) -> Site:
        place = self._names.get(name or "")
        return Site((place,) if place else ())

    def hidden_state(self) -> Site | None:
        """Where the trace may have used state that it also advanced, and that no test can see."""
        monitor: Monitor | None = self.trace.monitor
        ran = [f.__code__ for f in self.walk.functions if id(f.__code__) in self.trace.ran]
        if monitor and monitor.installed:
            return monitor.installed
        changed = [name for name, unchanged in self.before.containers if not unchanged()]
        for code in ran + [code for code, _ in monitor.namespaces] if monitor else ran:
            uses = [consulted(code)[name] for name in changed if name in consulted(code)]
            if offsets := fed_back(code) or uses:
                return Site(((code, offsets[0]),))
        streams = [name for name, x in self.walk.streams if not is_generator(x)]
        return next((self.site_of(name) for name in [*streams, *self.walk.natives]), None)

    def _hold_elements(self, array: Any, name: str | None) -> None:
        def view() -> Any:
            if isinstance(array, np.ndarray):
                return array
            if getattr(array, "requires_grad", False):
                return to_operand(array.detach(), "")
            return (
                to_operand(array, "")
                if hasattr(array, "__dlpack__")
                else np.asarray(memoryview(array))
            )

        try:
            comparable = isinstance(view(), np.ndarray) and view().nbytes <= MAX_ARRAY_BYTES
        except (Error, TypeError, ValueError, BufferError):
            comparable = False
        if comparable:
            self.walk.hold_equal(lambda: elements(view()))
            self.walk.holds_elements = True
            return
        error = CompileError(
            f"{f'`{name}`' if name else 'a compile-time argument'} is or holds an array that is "
            "over 1 MiB or not in host memory, so a launch could not notice a change to it. Pass "
            "the array as an argument, or read it before the launch and pass the numbers"
        )
        self.trace.refusal = error, self.site_of(name)
        raise error
