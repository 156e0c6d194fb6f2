"""What rewritten code calls in place of calling."""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from rooftile.graphs import builtins, purity
from rooftile.graphs.arrays import GraphArray, disguised
from rooftile.graphs.containers import contents_of, is_instance, is_record, leaves_of, mapped
from rooftile.graphs.hooks import Direct, Hooks, ObjectHooks
from rooftile.graphs.notes import GraphRecorder
from rooftile.graphs.refusals import refuse, refuse_reading, unwatched
from rooftile.graphs.rewriting import HOOKS, rewritten
from rooftile.language.launch.kernel import Launcher
from rooftile.language.launch.rules import LaunchRules
from rooftile.language.rewriting.origins import in_library
from rooftile.language.rewriting.twins import is_decorated, source_behind
from rooftile.language.watching.constants import MISSING, cell_value, is_generated, is_inline
from rooftile.runtime.operands import is_array
from rooftile.runtime.symbolic.numbers import pinned, value_of

_CALL_ARGUMENTS = (
    *(map, filter, sorted, min, max, iter, functools.reduce, operator.call, defaultdict),
    *(itertools.starmap, itertools.accumulate, itertools.groupby, itertools.filterfalse),
    *(itertools.takewhile, itertools.dropwhile),
    *(np.fromfunction, np.vectorize, np.frompyfunc, np.apply_along_axis),
)
_ITERATE = (*_CALL_ARGUMENTS, list, tuple, zip, enumerate, reversed, any, all, sum, itertools.chain)
_READ_ATTRIBUTES = ("copy", "dataclasses", "operator", "_operator")
_OF_OPS = ("rooftile.ops.", "rooftile.tune.library")


def _is_of_libraries(x: Any) -> bool:
    """Whether it holds no object of a user's class, whose special methods might be called."""
    contents = contents_of(x)
    parts = contents.parts if contents else ()
    return in_library(type(x).__module__) and all(map(_is_of_libraries, parts))


_CACHED = type(functools.cache(len))


def _is_among(f: Any, functions: tuple[Any, ...]) -> bool:
    return any(f is each for each in functions)


def _reads_attributes(f: Any, name: str) -> bool:
    """Whether a library's function looks inside the objects that it is given."""
    module = purity.module_of(f)
    is_mixin = type(f) is FunctionType and module.startswith("collections")  # as `UserDict.get` is
    return module in _READ_ATTRIBUTES or is_mixin or name == "str.format"


class CallHooks(ObjectHooks):
    """A user's function is called as its twin: a rewritten copy with the same variables."""

    def __init__(self, recorder: GraphRecorder, read_counts: set[Hashable]) -> None:
        super().__init__(recorder, read_counts)
        self._twins: dict[FunctionType, FunctionType] = {}
        self._twin_codes: set[int] = set()  # with their comprehensions
        self._inner_codes: set[int] = set()  # of the functions that they define
        self._handed_codes: set[int] = set()  # of those that a library has been given

    def call(self, f: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(f) is Direct:
            return f(*args, **kwargs)
        if special := builtins.replacement(f):
            result = builtins.if_it_takes(special, self, f, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if type(f) is MethodType:
            return self.call(f.__func__, self.outside.whole(f.__self__), *args, **kwargs)
        if type(f) is partial:
            f = self.outside.whole(f)
            return self.call(f.func, *f.args, *args, **{**f.keywords, **kwargs})
        if is_decorated(f) and not purity.is_ours(f):
            f = source_behind(f).function
        if purity.is_followed(f):
            return self._twin(f)(*args, **kwargs)
        if type(f) is _CACHED:
            given = self._for_library((args, kwargs), pin=True)
            return self.outside.whole(self.outside.remembered(f, *given))
        if method := self.method(f, "__call__"):
            return self.call(method, *args, **kwargs)
        if purity.module_of(f) == "rooftile.graphs" and hasattr(f, "__wrapped__"):  # another graph
            return self.call(self.attribute(self.outside.root(f), "__wrapped__"), *args, **kwargs)
        if purity.is_ours(f):
            return self._call_ours(f, args, kwargs)
        if isinstance(f, type) and not in_library(f.__module__):
            return self._construct(f, args, kwargs)
        return self._call_native(f, args, kwargs)

    def _twin(self, f: FunctionType) -> FunctionType:
        if f not in self._twins:
            defaults: Any = f.__defaults__
            named: Any = f.__kwdefaults__
            if self.outside.has(f) or id(f.__code__) not in self._inner_codes:
                self._guard(self.outside.root(f))
                defaults, named = (
                    self.outside.whole(self.attribute(f, name)) if given else given
                    for name, given in (("__defaults__", defaults), ("__kwdefaults__", named))
                )
            with unwatched():
                code = rewritten(f)
            self._note_codes(code)
            cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
            cells[HOOKS] = CellType(Hooks(self, f))
            closure = tuple(cells[name] for name in code.co_freevars)
            self._twins[f] = twin = FunctionType(code, f.__globals__, None, defaults, closure)
            twin.__kwdefaults__ = named and dict(named)
        return self._twins[f]

    def _guard(self, f: FunctionType) -> None:
        outside = self.outside
        if not in_library(f.__module__) or not outside.is_root(f):
            outside.require(f, "{}.__code__ is {}", f.__code__)
        if outside.is_root(f):
            _ = [outside.root(cell) for cell in f.__closure__ or ()]
        else:
            outside.require(f, "{}.__globals__ is {}", outside.root(f.__globals__))
            outside.whole(outside.read(f, "attribute", "__closure__"))

    def _note_codes(self, code: CodeType) -> None:
        self._twin_codes.add(id(code))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                if inner.co_name.endswith(("comp>", "genexpr>")):
                    self._note_codes(inner)
                else:
                    self._inner_codes.add(id(inner))

    def _construct(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        set_up = self.attribute(cls, "__init__")
        plain = cls.__new__ is object.__new__
        if is_generated(set_up) and type(cls).__call__ is type.__call__ and plain:
            made = self._dataclass(cls, args, kwargs)
        elif type(cls).__call__ is not type.__call__ or not purity.is_followed(set_up):
            made = cls(*args, **kwargs)
        else:
            made = object.__new__(cls) if plain else self.call(cls.__new__, cls, *args, **kwargs)
            self.made[id(made)] = made
            self.call(set_up, made, *args, **kwargs)
        self.made[id(made)] = made
        return made

    def _dataclass(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its `__init__` has no source to rewrite, and would call the user's functions unseen."""
        with unwatched():
            given = inspect.signature(cls.__init__).bind(None, *args, **kwargs).arguments
        for field in dataclasses.fields(cls):
            factory = field.default_factory
            if field.init and field.name not in given and factory is not dataclasses.MISSING:
                kwargs = {**kwargs, field.name: self.call(factory)}
        made = object.__new__(cls)
        self.made[id(made)] = made
        own = getattr(made, "__dict__", {})
        if finish := self.method(made, "__post_init__"):
            own["__post_init__"] = Direct(self.call, finish)
        cls.__init__(made, *args, **kwargs)
        own.pop("__post_init__", None)
        return made

    @unwatched()
    def _call_ours(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = purity.module_of(f)
        self.unfollowed.note_call(f, leaves_of((args, kwargs)))
        if module == "rooftile.tune.dispatch" and not purity.is_ours(getattr(f, "__wrapped__", f)):
            given = mapped(self._constant_if_array, (args, kwargs))
            return self.recorder.call_python(f, *given)
        if module == "rooftile.graphs.arrays":
            if (result := builtins.if_it_takes(f, *args, **kwargs)) is NotImplemented:
                refuse(f"`.{f.__name__}` does not take these arguments here. Leave its options out")
            return result
        args, kwargs = self._for_library((args, kwargs))
        launches = type(f) is Launcher or module.startswith(_OF_OPS)
        # Being watched makes Python twice as slow, and here only the library's own code can run.
        with unwatched() if launches and _is_of_libraries((args, kwargs)) else nullcontext():
            result = f(*args, **kwargs)
        return mapped(disguised, result)

    def _constant_if_array(self, x: Any) -> Any:
        if isinstance(x, GraphArray):
            return x
        if is_array(x) and not isinstance(x, bytes):
            return self.recorder.constant_array(x)
        return x if self.outside.has(x) else self._for_library(x)

    def _for_library(self, x: Any, *, pin: bool = False, seen: tuple[int, ...] = ()) -> Any:
        """As a kernel or an op can take it. With `pin`, as a compile-time value."""
        if isinstance(x, GraphArray):
            x._unwrap()  # which refuses a number
            return x
        if contents := contents_of(x):
            pin = pin or (is_record(x) and not hasattr(type(x), "_rooftile_struct"))
            parts = [self._for_library(part, pin=pin, seen=seen) for part in contents.parts]
            return (
                x
                if all(a is b for a, b in zip(parts, contents.parts, strict=True))
                else contents.make(*parts)
            )
        if self.outside.has(x):
            if is_inline(x):
                self.outside.require(x, "{1}({0})", LaunchRules().match(x).fits)
            elif not self.outside.is_root(x):
                self.outside.require_itself(x)
        elif type(x) is MethodType:
            return MethodType(*self._for_library((x.__func__, x.__self__), pin=True, seen=seen))
        elif type(x) is partial:
            function, args, named = self._for_library(
                (x.func, x.args, x.keywords), pin=True, seen=seen
            )
            return partial(function, *args, **named)
        elif type(x) is FunctionType and id(x.__code__) in self._inner_codes and id(x) not in seen:
            return self._settled(x, (*seen, id(x)))
        elif is_array(x) and not isinstance(x, bytes) and not seen:
            return self.recorder.constant_array(x)
        return pinned(x) if pin else x

    def _settled(self, f: FunctionType, seen: tuple[int, ...]) -> FunctionType:
        """A function that the body has defined, with plain values in its cells and defaults."""

        def settled(x: Any) -> Any:
            return self._for_library(self.outside.whole(x), pin=True, seen=seen)

        cells = [
            cell
            if cell_value(cell) is MISSING
            else CellType(settled(self.attribute(cell, "cell_contents")))
            for cell in f.__closure__ or ()
        ]
        made = FunctionType(
            f.__code__, f.__globals__, f.__name__, settled(f.__defaults__), tuple(cells)
        )
        made.__kwdefaults__, made.__annotations__ = settled(f.__kwdefaults__), f.__annotations__
        made.__qualname__ = f.__qualname__
        return made

    def _call_native(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(f, "__qualname__", None) or getattr(f, "__name__", type(f).__name__)
        if purity.only_reports(f):
            with unwatched():
                return f(*mapped(value_of, args), **mapped(value_of, kwargs))
        given = leaves_of((args, kwargs))
        if callable(f) and not purity.is_pure(f) and not is_generated(f):
            if any(isinstance(x, GraphArray) for x in given):
                refuse_reading(name)
            refuse(
                f"{name} may give something else, or do something, at each call, and a graph's "
                "body does not run at each. Call it outside, and pass in its result"
            )
        stateful = [x for x in given if self.outside.has(x) and is_instance(x) and not is_record(x)]
        if stateful and _reads_attributes(f, name):
            refuse(f"{name} would read a {type(stateful[0]).__name__} unseen. Name its attributes")
        if _is_among(f, _CALL_ARGUMENTS) or name == "list.sort":
            args = (*map(self._as_callback, args[:1]), *args[1:])
            kwargs = {k: x if k == "dtype" else self._as_callback(x) for k, x in kwargs.items()}
            args = (
                (args[0], self._as_callback(args[1]))
                if f is itertools.accumulate and args[1:]
                else args
            )
        if _is_among(f, _ITERATE) or any(map(self.outside.is_iterator, given)):
            args = tuple(self._as_items(f, x) for x in args)
        for x in given:
            if purity.is_followed(handed := x.__func__ if type(x) is MethodType else x):
                self._handed_codes.add(id(handed.__code__))
        made = f(*args, **kwargs)
        if is_instance(made) and isinstance(f, type):
            self.made[id(made)] = made
        return made

    def _as_callback(self, x: Any) -> Any:
        is_callback = callable(x) and not self.method(x, "__iter__")
        return Direct(self.call, x) if is_callback else x

    def _as_items(self, f: Any, x: Any) -> Any:
        items = self.iterate(x)
        return list(items) if f is reversed and items is not x else items

    def watch(self, frame: FrameType, event: str, _: Any) -> None:
        """Special methods and callbacks run with no call in the text, and so would be unseen."""
        if event != "call" or id(code := frame.f_code) in self._twin_codes or not frame.f_back:
            return
        if not purity.is_followed_module(frame.f_globals.get("__name__")):
            return
        caller, name = frame.f_back.f_globals.get("__name__"), code.co_name
        if name == "__del__" or any(getattr(f, "__code__", None) is code for f in gc.callbacks):
            return  # the collector calls these at any moment, and the body has no part in it
        if code.co_filename == "<string>":  # of a dataclass, which reads only its own fields
            own = frame.f_locals.get("self")
            unseen = self.outside.has(own) and not is_record(own)
        else:
            by_us = id(frame.f_back.f_code) in self._twin_codes or in_library(caller)
            by_dataclass = frame.f_back.f_code.co_filename == "<string>"
            is_special = name.startswith("__")
            is_callback = id(code) in self._handed_codes or id(code) in self._inner_codes
            unseen = by_dataclass or is_callback or (by_us and is_special)
        is_context = caller == "contextlib" and code.co_flags & inspect.CO_GENERATOR
        if unseen or is_context or caller == "functools":
            refuse(
                f"Python calls {code.co_qualname} here, and the graph cannot see what it reads. "
                "Call it by name, or outside the graph"
            )
