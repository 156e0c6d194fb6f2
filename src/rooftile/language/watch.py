"""Notices changes to the Python objects that a kernel can reach.

It serves two rules. A launch must see a change to anything that tracing read (`guard`), and
nothing may change under run-time control flow (`Watch`).
"""

from __future__ import annotations

import array
import dis
import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from enum import Enum
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.messages import Site
from rooftile.language.constants import (
    attributes_of,
    in_library,
    is_frozen_dataclass,
    same_constant,
)

_INERT = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype, np.ufunc, Enum)
_DICT_VIEWS = (MappingProxyType, MappingView)
_MISSING = object()
MAX_ARRAY_BYTES = 1 << 20  # a larger array inside a captured object is watched by identity only


class _Read(NamedTuple):
    """A use of an outer name in bytecode, with the attributes and constant items taken from it."""

    source: str  # "global", "cell" or "module"
    name: str
    steps: tuple[tuple[str, Any], ...]
    stores: bool
    offset: int


@cache
def _reads(code: CodeType, cells: frozenset[str]) -> list[_Read]:
    found: dict[tuple[Any, ...], _Read] = {}
    listing = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(listing):
        kind, name = instruction.opname, instruction.argval
        if kind == "IMPORT_NAME":
            source = "module"
        elif kind.endswith("DEREF") and name in cells:
            source = "cell"
        elif kind.endswith(("GLOBAL", "GLOBALS", "LOAD_NAME")) and name.isidentifier():
            source = "global"
        else:
            continue
        stores = not kind.startswith(("LOAD", "IMPORT"))
        read = _Read(source, name, () if stores else _steps(listing, at + 1), stores, 0)
        found.setdefault(read, read._replace(offset=instruction.offset))
    nested = [c for c in code.co_consts if isinstance(c, CodeType)]
    return [*found.values(), *(r for c in nested for r in _reads(c, cells & {*c.co_freevars}))]


def _steps(listing: list[dis.Instruction], at: int) -> tuple[tuple[str, Any], ...]:
    steps = []
    while not listing[at].is_jump_target:
        if listing[at].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(("attribute", listing[at].argval))
        elif listing[at].opname == "LOAD_CONST" and listing[at + 1].opname == "BINARY_SUBSCR":
            if not isinstance(listing[at].argval, int | str):
                break
            steps.append(("item", listing[at].argval))
            at += 1
        else:
            break
        at += 1
    return tuple(steps)


def _follow(x: Any, how: str, key: Any) -> Any:
    if how == "attribute":
        try:
            return getattr(x, key)
        except Exception:  # the kernel never took this path, or it would have failed there
            return _MISSING
    if isinstance(x, Mapping):
        return x.get(key, _MISSING)
    inside = isinstance(x, list | tuple) and isinstance(key, int) and -len(x) <= key < len(x)
    return x[key] if inside else _MISSING


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _contents(x: Any) -> list[Any]:
    """All that a mutable object holds now."""
    if isinstance(x, type | ModuleType | FunctionType):
        return [part for item in vars(x).items() if item[0] != "__builtins__" for part in item]
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, list | set | deque):
        return list(x)
    if isinstance(x, np.ndarray | bytearray | array.array):
        return [np.asarray(x).tobytes()]
    if isinstance(x, Iterator):
        frame = getattr(x, "gi_frame", None)
        return [operator.length_hint(x), repr(x), frame and frame.f_lasti, *gc.get_referents(x)]
    attributes = attributes_of(x)
    writes = getattr(x, "_version", 0) if type(x).__module__.startswith("torch") else 0
    return [*attributes, *attributes.values(), writes]


def _unchanged(read: Callable[[], list[Any]], before: list[Any]) -> bool:
    now = read()
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(same_constant, now, before))
    )


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}
        self.held: list[Callable[[], bool]] = []  # whether a mutable object is unchanged
        self.paths: list[tuple[Any, _Read, Any]] = []  # a namespace or cell, a read, its value

    def hold(self, read: Callable[[], list[Any]]) -> list[Any]:
        now = read()
        self.held.append(partial(_unchanged, read, now))
        return now

    def visit(self, root: Any) -> None:
        pending = [root]
        while pending:
            x = pending.pop()
            if not isinstance(x, _INERT) and id(x) not in self.seen:
                self.seen[id(x)] = x
                pending.extend(self.reach(x))

    def reach(self, x: Any) -> Iterable[Any]:
        if isinstance(x, FunctionType):
            return self.function(x)
        if isinstance(x, tuple | frozenset):
            return [*x, type(x)]
        if isinstance(x, MethodType | BuiltinFunctionType):
            return [x.__self__, getattr(x, "__func__", None)]
        if isinstance(x, (partial, property, staticmethod, classmethod, *_DICT_VIEWS)):
            return gc.get_referents(x)
        if isinstance(x, ModuleType | type):
            if in_library(x.__name__ if isinstance(x, ModuleType) else x.__module__):
                return []
            members = [m for m in self.hold(partial(_contents, x)) if not isinstance(m, ModuleType)]
            return [*members, *getattr(x, "__bases__", ())]
        if type(x).__module__.partition(".")[0] == "rooftile" and not isinstance(x, list):
            return []
        if isinstance(x, np.ndarray) and x.nbytes > MAX_ARRAY_BYTES:
            return []
        if is_frozen_dataclass(x):
            return [*_contents(x), type(x)]
        contents = self.hold(partial(_contents, x))
        return [] if isinstance(x, Iterator) else [*contents, type(x)]

    def function(self, f: FunctionType) -> list[Any]:
        if in_library(f.__globals__.get("__name__")):
            return [_cell_value(cell) for cell in f.__closure__ or ()]
        reads = _reads(f.__code__, frozenset(f.__code__.co_freevars))
        defaults = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
        attributes = self.hold(partial(_contents, f)) if vars(f) else []
        return [*defaults, *attributes, *(self.resolve(f, read) for read in reads)]

    def resolve(self, f: FunctionType, read: _Read) -> Any:
        """Record the read, cut to the steps that give a lasting value, and give that value."""
        if read.source == "cell" and f.__closure__:
            home: Any = f.__closure__[f.__code__.co_freevars.index(read.name)]
            root = partial(_cell_value, home)
        else:
            home = sys.modules if read.source == "module" else f.__globals__
            root = partial(home.get, read.name, _MISSING)
        if read.stores:
            self.hold(lambda: [root()])
        start = value = root()
        taken = 0
        for how, key in read.steps:
            step = _follow(value, how, key)
            bound = isinstance(step, MethodType | BuiltinFunctionType) and step.__self__ is value
            if step is _MISSING or not same_constant(step, _follow(value, how, key)):
                break
            if bound and not isinstance(value, ModuleType):
                break
            value, taken = step, taken + 1
        fixed = isinstance(start, ModuleType) and in_library(start.__name__) and callable(value)
        kept = read._replace(steps=() if fixed else read.steps[:taken])
        self.paths.append((home, kept, start if fixed else value))
        return value


def guard(roots: Iterable[Any]) -> Callable[[], bool]:
    """A quick test that nothing reachable from `roots` has changed. It may raise if it has."""
    walk = _Walk()
    for root in roots:
        walk.visit(root)
    names: dict[str, Any] = {"same": same_constant, "missing": _MISSING}

    def name(x: Any) -> str:
        names[f"v{id(x)}"] = x
        return f"v{id(x)}"

    tests = []
    for home, read, value in walk.paths:
        if read.source == "cell" and value is _MISSING:
            continue
        text = f"{name(home)}.cell_contents"
        if read.source != "cell":
            text = f"{name(home)}.get({read.name!r}, missing)"
        text += "".join(f".{k}" if how == "attribute" else f"[{k!r}]" for how, k in read.steps)
        tests.append(f"((now := {text}) is {name(value)} or same(now, {name(value)}))")
    tests += [f"{name(test)}()" for test in walk.held]
    fresh: Callable[[], bool] = eval(f"lambda: {' and '.join(dict.fromkeys(tests)) or True}", names)
    return fresh


class Mutation(CompileError):
    """`place` is where the changed object was used, which the traceback cannot show."""

    place: Site | None = None


class Watch:
    """The mutable objects that a statement can reach as it starts.

    `uses` is a lambda that names what the statement uses, each at the place most likely to change
    it. `values` are the variables that it assigns.
    """

    def __init__(self, uses: Any = None, values: Iterable[Any] = ()) -> None:
        walk, uses = _Walk(), uses or (lambda: ())
        self.tests: list[tuple[Callable[[], bool], _Read | None]] = []
        self.code = uses.__code__
        ours = in_library(uses.__globals__.get("__name__"))
        for read in _reads(self.code, frozenset(self.code.co_freevars)):
            if read.source == "cell" or not ours:
                walk.visit(walk.resolve(uses, read))
                self.tests += [
                    (test, None if ours else read) for test in walk.held[len(self.tests) :]
                ]
        for value in values:
            walk.visit(value)
        self.tests += [(test, None) for test in walk.held[len(self.tests) :]]

    def verify(self) -> None:
        for unchanged, read in self.tests:
            if not unchanged():
                what = f"`{read.name}`, or an object that it reaches," if read else "an object"
                error = Mutation(
                    f"{what} was changed under run-time control flow, where the change would "
                    "happen once, at compile time. Use a plain variable or rt.local, or loop with "
                    "rt.unroll"
                )
                error.place = read and Site(((self.code, read.offset),))
                raise error
