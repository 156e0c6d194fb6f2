"""Walks the Python objects that code can reach, and notes how to tell that they have changed."""

from __future__ import annotations

import array
import builtins
import gc
import importlib.util
import operator
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.rewriting.twins import OWN_ATTRIBUTES, is_decorated, source_behind
from rooftile.language.watching.bytecode import Read, Step, reads
from rooftile.language.watching.constants import (
    MISSING,
    attributes_of,
    cell_value,
    is_frozen_dataclass,
    is_generated,
    same_constant,
)
from rooftile.language.watching.draws import is_generator
from rooftile.runtime.operands import is_array

MAX_ARRAY_BYTES = 1 << 20  # a larger array is too slow to compare at each launch

_INERT = frozenset({int, bool, float, complex, str, bytes, range, type(None), np.ufunc, object})
_INERT |= {type(object.__setattr__)}  # which a frozen dataclass's constructor calls
_WRAPPERS = (partial, property, staticmethod, classmethod, MappingProxyType, MappingView)
_OF_EVERY_ENUM = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")
_BOOKKEEPING = frozenset(  # what Python keeps in a class about the class
    "__dict__ __weakref__ __annotations__ __annotations_cache__ __annotate_func__ __annotate__ "
    "__dataclass_fields__ __dataclass_params__ __replace__ __orig_bases__ _abc_impl".split()
)
_OF_EVERY_NETWORK = ("_parameters", "_buffers", "_modules")  # torch serves these as attributes

Found = Iterable[tuple[str | None, Any]]  # objects, each with the name that code knows it by


class Path(NamedTuple):
    home: Any  # a namespace or a cell
    read: Read
    value: Any


def follow(x: Any, step: Step) -> Any:
    how, key = step
    try:
        if how == "attribute":
            return getattr(x, key)
        if how == "len":
            return len(x) if isinstance(x, np.ndarray | list | dict) else MISSING
        if isinstance(x, Mapping):
            return x.get(key, MISSING)
        return x[key] if isinstance(x, list | tuple | np.ndarray) else MISSING
    except Exception:  # the kernel never took this path, or it would have failed there
        return MISSING


def _reader(x: Any) -> Callable[[], list[Any]]:
    """A function that lists all that a mutable object holds. Each launch calls it."""
    if isinstance(x, type | ModuleType | dict):
        members = x if isinstance(x, dict) else vars(x)
        return lambda: [*members, *members.values()]
    if isinstance(x, list | set | deque):
        return lambda: list(x)
    if isinstance(x, Iterator):
        return partial(_progress, x)
    counts_writes = str(type(x).__module__).startswith("torch")

    def attributes() -> list[Any]:
        found = attributes_of(x)
        return [type(x), *found, *found.values(), counts_writes and getattr(x, "_version", 0)]

    return attributes


def _progress(x: Iterator[Any]) -> list[Any]:
    frame = getattr(x, "gi_frame", None)
    return [operator.length_hint(x), repr(x), frame and frame.f_lasti, *gc.get_referents(x)]


def _unchanged(read: Callable[[], list[Any]], before: list[Any]) -> bool:
    now = read()
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(same_constant, now, before))
    )


def elements(x: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.tobytes()


class ObjectWalk:
    """`ran` holds the ids of the code that has run. Without it, installed packages are left out.

    With `names`, the walk follows only the variables and attributes that are named there.
    """

    def __init__(self, ran: Container[int] | None = None, names: Container[str] | None = None):
        self.ran, self.names = ran, names
        self.package = ""  # an installed package to enter all the same
        self.seen: dict[int, Any] = {}
        self.held: list[Callable[[], bool]] = []  # whether a mutable object is unchanged
        self.containers: list[tuple[str | None, Callable[[], bool]]] = []  # some of `held`, named
        self.paths: list[Path] = []
        self.holds_elements = False  # whether a path, or one of `held`, reads an array's elements
        self.computes = False  # whether a path may lead through a user's property or its like
        self.functions: list[FunctionType] = []
        self.arrays: list[tuple[str | None, Any]] = []  # those whose elements are not held
        self.streams: list[tuple[str | None, Any]] = []  # iterators and random generators
        self.natives: list[str | None] = []  # the names of functions in unknown native code

    def hold(self, read: Callable[[], list[Any]]) -> list[Any]:
        now = read()
        self.held.append(partial(_unchanged, read, now))
        return now

    def hold_items(self, x: Any) -> list[Any]:
        if type(x) in (dict, list, set) and not x:  # as most are, and this test is native
            self.held.append(partial(operator.not_, x))
            return []
        return self.hold(_reader(x))

    def hold_equal(self, read: Callable[[], Any]) -> None:
        before = read()
        self.held.append(lambda: read() == before)

    def visit(self, root: Any, name: str | None = None) -> None:
        pending, names = [(name, root)], self.names
        while pending:
            name, x = pending.pop()
            if type(x) not in _INERT and id(x) not in self.seen:
                self.seen[id(x)] = x
                for label, part in self.reach(x, name):
                    if label is None or names is None or label in names:
                        pending.append((label or name, part))

    def enters(self, module: Any) -> bool:
        origin = origin_of(module)
        if origin is Origin.INSTALLED:
            return self.ran is not None or module.partition(".")[0] == self.package
        return origin is Origin.USER

    def reach(self, x: Any, name: str | None) -> Found:
        cls = type(x)
        if cls is FunctionType:
            return self.function(x)
        if issubclass(cls, tuple | frozenset):
            return _unnamed([*x, cls])
        if origin_of(cls.__module__) is Origin.OURS and not issubclass(cls, list | Enum):
            if hasattr(cls, "__dlpack__"):
                self.arrays.append((name, x))
            return ()
        if issubclass(cls, np.void):  # a record, which is a view
            return self.array(x, name)
        if cls is np.flatiter:
            return [(None, x.base)]
        if issubclass(cls, np.generic | np.dtype) or x is sys.modules or x is os.environ:
            return ()  # a trace notes which variables of the environment it reads
        if self.ran is not None and _is_unknown_native(x):
            self.natives.append(name)
        if issubclass(cls, MethodType | BuiltinFunctionType):
            return _unnamed([x.__self__, getattr(x, "__func__", None)])
        if issubclass(cls, _WRAPPERS):
            return _unnamed(gc.get_referents(x))
        if issubclass(cls, ModuleType | type):
            return self.namespace(x)
        if issubclass(cls, ContextVar):
            return _unnamed(self.hold(lambda: [x.get(MISSING)]))
        if issubclass(cls, weakref.ref):
            return [(None, x())]
        if issubclass(cls, np.ndarray | bytearray | array.array):
            own = self.attributes(vars(x)) if getattr(x, "__dict__", None) else ()  # a mask, say
            return [*self.array(x, name), *own]
        if is_generator(x) or issubclass(cls, Iterator):
            self.streams.append((name, x))
            if issubclass(cls, Iterator):
                self.hold(_reader(x))
            return [(None, cls)]
        return self.instance(x, name)

    def instance(self, x: Any, name: str | None) -> Found:
        cls = type(x)
        found: list[tuple[str | None, Any]] = [(None, cls)]
        if issubclass(cls, dict | list | set | deque):
            found += _unnamed(self.hold_items(x))
            self.containers.append((name, self.held[-1]))
            if not getattr(x, "__dict__", None):
                return found
            return [*found, *self.attributes(vars(x))]
        attributes = attributes_of(x)
        if not callable(x) and is_array(x):
            self.arrays.append((name, x))
        if issubclass(cls, Enum):
            if attributes.keys() - _OF_EVERY_ENUM:
                self.hold(_reader(x))
            return [*found, *[item for item in attributes.items() if item[0] != "__objclass__"]]
        if not is_frozen_dataclass(x):
            self.hold(_reader(x))
        if self.names is not None:
            for table in _OF_EVERY_NETWORK:
                if isinstance(attributes.get(table), dict):
                    attributes.update(attributes.pop(table))
        if self.ran is not None and origin_of(cls.__module__) is Origin.INSTALLED:
            if not attributes:  # a compiled class, such as the one that keeps a DataFrame's blocks
                found += _unnamed(gc.get_referents(x))
        return [*found, *attributes.items()]

    def attributes(self, namespace: dict[str, Any]) -> Found:
        self.hold_items(namespace)
        return list(namespace.items())

    def array(self, x: Any, name: str | None) -> Found:
        def view() -> np.ndarray[Any, Any]:  # not kept, or a bytearray could not grow
            return np.asarray(x)

        if view().nbytes > MAX_ARRAY_BYTES:
            self.arrays.append((name, x))
            self.hold_equal(lambda: (view().shape, view().dtype))
            return ()
        self.hold_equal(lambda: elements(view()))
        self.holds_elements = True
        self.containers.append((name, self.held[-1]))
        return _unnamed(view().flat) if view().dtype == object else ()

    def namespace(self, x: Any) -> Found:
        module = x.__name__ if isinstance(x, ModuleType) else x.__module__
        if not self.enters(module):
            return ()
        members = dict(vars(x))
        if isinstance(x, ModuleType):
            if origin_of(module) is Origin.INSTALLED and self.ran is not None:
                self.hold(lambda: [*map(vars(x).get, members)])  # it may import more of itself
            else:
                self.hold(_reader(x))
            return [
                (name, member)
                for name, member in members.items()
                if not name.startswith("__")
                and (not isinstance(member, ModuleType) or member.__name__.startswith(module + "."))
            ]
        if issubclass(x, Enum):  # its members never change, so most need no test
            members = {n: m for n, m in members.items() if _is_users_method(m) or type(m) is x}
            if any(map(_is_users_method, members.values())):
                self.hold(_reader(x))
        else:
            self.hold(_reader(x))
        named = [
            (None if name.startswith("__") else name, m)  # Python calls a special method unnamed
            for name, m in members.items()
            # Of the methods that `dataclass` writes, only one runs the user's code.
            if name not in _BOOKKEEPING and (name == "__init__" or not is_generated(m))
        ]
        return [*named, *_unnamed([*x.__bases__, type(x)])]

    def function(self, f: FunctionType) -> Found:
        if is_decorated(f):
            original = [(None, source_behind(f).function)]
            if in_library(f.__module__):
                return original
            self.functions.append(f)
            has_own = vars(f).keys() - OWN_ATTRIBUTES
            return [*original, *(self.attributes(vars(f)) if has_own else ())]
        code, module = f.__code__, f.__globals__.get("__name__")
        if in_library(module):
            return _unnamed(map(cell_value, f.__closure__ or ()))
        only_if_run = self.names is not None or origin_of(module) is Origin.INSTALLED
        if not self.enters(module) or (only_if_run and self.ran and id(code) not in self.ran):
            return ()
        self.functions.append(f)
        defaults = _unnamed([*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()])
        attributes = self.attributes(vars(f)) if vars(f) else ()
        cells = dict(zip(code.co_freevars, f.__closure__ or (), strict=True))
        return [
            *defaults,
            *attributes,
            *(self.resolve(f.__globals__, cells, r) for r in reads(code)),
        ]

    def resolve(
        self, namespace: dict[str, Any], cells: dict[str, Any], read: Read
    ) -> tuple[str | None, Any]:
        """Record the read, cut to the steps that give a lasting value, and give that value."""
        name: str | None = read.name
        if read.source == "cell":
            home = cells[read.name]
            root = partial(cell_value, home)
        else:
            home = namespace
            if read.source == "module":
                home, name = sys.modules, None
                read = read._replace(name=_absolute(read.name, namespace))
            elif read.name not in home and _is_added_builtin(read.name):
                self.paths.append(Path(home, read._replace(steps=()), MISSING))
                home = vars(builtins)
            root = partial(home.get, read.name, MISSING)
        if read.stores:
            self.hold(lambda: [root()])
        start = value = root()
        taken = 0
        for step in read.steps:
            self.computes |= not in_library(_module_of(value))
            following = follow(value, step)
            is_method = isinstance(following, MethodType | BuiltinFunctionType)
            if following is MISSING or not same_constant(following, follow(value, step)):
                break
            if is_method and following.__self__ is value and not isinstance(value, ModuleType):
                break
            self.holds_elements |= isinstance(value, np.ndarray) and step[0] == "item"
            value, taken = following, taken + 1
            name = step[1] if step[0] == "attribute" else name
        fixed = isinstance(start, ModuleType) and in_library(start.__name__) and callable(value)
        fixed = fixed and (type(value) is not FunctionType or in_library(value.__module__))
        kept = read._replace(steps=() if fixed else read.steps[:taken])
        self.paths.append(Path(home, kept, start if fixed else value))
        return name, value


def _is_unknown_native(x: Any) -> bool:
    if type(x).__module__ == "ctypes":
        return True
    module = getattr(x, "__module__", None) if callable(x) and not isinstance(x, type) else None
    return origin_of(module) is Origin.INSTALLED


def _is_added_builtin(name: str) -> bool:
    """Whether the program has put this name among the builtins."""
    found = vars(builtins).get(name, len)
    return not (callable(found) and in_library(getattr(found, "__module__", None)))


def _module_of(x: Any) -> Any:
    """Whose code may run when an attribute or an item is taken from `x`."""
    is_dynamic = isinstance(x, ModuleType) and "__getattr__" in vars(x)
    return x.__name__ if is_dynamic else type(x).__module__


def _is_users_method(member: Any) -> bool:
    inner = getattr(member, "fget", None) or getattr(member, "__func__", None) or member
    inner = getattr(inner, "func", inner)
    return type(inner) is FunctionType and not in_library(inner.__module__)


def _absolute(module: str, namespace: dict[str, Any]) -> str:
    try:
        return importlib.util.resolve_name(module, namespace.get("__package__"))
    except ImportError:
        return module


def _unnamed(items: Iterable[Any]) -> list[tuple[str | None, Any]]:
    return [(None, item) for item in items]
