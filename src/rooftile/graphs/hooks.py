"""What rewritten code calls in place of reading, assigning and iterating. See `rewriting`."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from rooftile.graphs.arrays import GraphArray
from rooftile.graphs.containers import (
    MUTABLE,
    is_instance,
    is_library_mapping,
    is_record,
    leaves_of,
    mapped,
)
from rooftile.graphs.notes import GraphRecorder
from rooftile.graphs.outside import GET, Access, has_state, is_users_namespace
from rooftile.graphs.purity import is_followed
from rooftile.graphs.refusals import RETURN_IT, refuse, refuse_change, unwatched
from rooftile.graphs.unfollowed import UnfollowedCode
from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.watching.constants import MISSING, attributes_of
from rooftile.runtime.symbolic.numbers import pinned, value_of
from rooftile.runtime.symbolic.worksheet import Step

# A body may keep a log with these. They take effect only while it is recorded.
_ADDING = frozenset("add append appendleft extend".split())
_OTHER_CHANGES = frozenset(
    "clear difference_update discard extendleft insert intersection_update move_to_end pop popitem "
    "popleft remove reverse rotate setdefault sort subtract update "
    "symmetric_difference_update".split()
)
_SET: dict[Access, Callable[..., None]] = {"attribute": setattr, "item": operator.setitem}
_DELETE: dict[Access, Callable[..., None]] = {"attribute": delattr, "item": operator.delitem}


class Direct(partial[Any]):
    """A function of the hooks' own, which takes its arguments as the body has them."""


def declared(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


class ObjectHooks:
    """One recording's way to the attributes and items of any object."""

    call: Callable[..., Any]

    def __init__(self, recorder: GraphRecorder, read_counts: set[Hashable]) -> None:
        self.recorder, self.outside = recorder, recorder.outside
        self.made: dict[int, Any] = {}  # the instances that the body has made
        self._counted: dict[Hashable, tuple[Any, Access, Any]] = {}
        self._used: set[Hashable] = set()
        self._added_to: dict[int, Any] = {}
        self._read_counts = read_counts  # the places that earlier recordings saw other code read
        self.unfollowed = UnfollowedCode()

    def is_outside(self, x: Any) -> bool:
        """One that no hook has seen, such as a class, is held by the list from now on."""
        if not self.outside.has(x):
            is_given = is_instance(x) and id(x) not in self.made and not is_record(x)
            is_namespace = is_users_namespace(x) and not isinstance(x, FunctionType)
            if not (is_namespace or (is_given and not isinstance(x, (*MUTABLE, tuple)))):
                return False
            self.outside.root(x)
        return True

    def method(self, x: Any, name: str) -> Any:
        """The special method, if that is Python code for the hooks to follow."""
        found = declared(type(x), name)
        return MethodType(self.attribute(type(x), name), x) if is_followed(found) else None

    def _read(self, owner: Any, access: Access, key: Any) -> Any:
        self._used.add(self.outside.place(owner, access, key))
        return self.outside.read(owner, access, key)

    def attribute(self, owner: Any, name: str) -> Any:
        owner = self.outside.original(owner)
        if isinstance(owner, super):
            start = owner.__self_class__.__mro__.index(owner.__thisclass__) + 1  # type: ignore[attr-defined]
            bases = [b for b in owner.__self_class__.__mro__[start:] if name in vars(b)]  # type: ignore[attr-defined]
            if bases and isinstance(found := vars(bases[0])[name], property):
                return self.call(found.fget, owner.__self__)  # type: ignore[attr-defined]
        member = declared(type(owner), name)
        if isinstance(member, property) and is_followed(member.fget):
            self.attribute(type(owner), name)
            return self.call(member.fget, self.outside.whole(owner))
        is_container = isinstance(owner, MUTABLE) or is_library_mapping(owner)
        if is_container and callable(member) and not is_followed(member):
            if self.outside.has(owner) or self.outside.is_lent(owner):
                return self._container_method(owner, name)
        if member is MISSING and origin_of(type(owner).__module__) is not Origin.LIBRARY:
            if (fallback := self.method(owner, "__getattr__")) and name not in attributes_of(owner):
                if is_users_namespace(fallback.__func__):
                    return self.call(fallback, name)
        if self.is_outside(owner):
            if isinstance(owner, tuple) and callable(member):
                return getattr(self.outside.whole(owner), name)
            return self._read(owner, "attribute", name)
        if is_users_namespace(type(owner)) and name not in attributes_of(owner):
            if isinstance(member, FunctionType):
                return MethodType(self.attribute(type(owner), name), owner)
            if isinstance(member, staticmethod | classmethod) or not hasattr(member, "__get__"):
                if member is not MISSING:
                    return self.attribute(type(owner), name)
        if not isinstance(owner, ModuleType | type):
            return getattr(owner, name)
        with unwatched():
            found = getattr(owner, name)
        return (
            self._read(self.outside.root(owner), "attribute", name) if has_state(found) else found
        )

    def _container_method(self, owner: Any, name: str) -> Any:
        if name == "update" and type(owner) is dict and self.outside.has(owner):
            return Direct(self._update, owner)
        if name in _OTHER_CHANGES or (name in _ADDING and not self.outside.has(owner)):
            refuse_change(owner)
        if name in _ADDING:
            return Direct(self._change, owner, name)
        if name == "get" and self.outside.has(owner):
            return Direct(self._get, owner)
        return getattr(self.outside.whole(owner), name)

    def _get(self, owner: Any, key: Any, default: Any = None) -> Any:
        return self.outside.whole(self.item(owner, key)) if self.within(key, owner) else default

    def _update(self, owner: Any, /, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self.assign(owner, "item", key, value)

    def _change(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(leaf, GraphArray) for leaf in leaves_of((args, kwargs))):
            refuse(f"`.{name}` would keep an array from one call only. {RETURN_IT}")
        args, kwargs = mapped(value_of, (args, kwargs))
        change = operator.methodcaller(name, *args, **kwargs)
        change(owner)
        self._added_to[id(owner)] = owner
        self.outside.note_change(owner, change)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, GraphArray):
            with unwatched():
                return owner[key]
        owner = self.outside.original(owner)
        if method := self.method(owner, "__getitem__"):
            return self.call(method, key)
        if isinstance(key, slice) or not self.outside.has(owner) or isinstance(owner, type):
            return self.outside.whole(owner)[key]
        return self._read(owner, "item", self._key(owner, key))

    def _key(self, owner: Any, key: Any) -> Any:
        return operator.index(key) if isinstance(owner, list | tuple) else mapped(pinned, key)

    def within(self, x: Any, owner: Any) -> bool:
        owner = self.outside.original(owner)
        if method := self.method(owner, "__contains__"):
            return bool(self.call(method, x))
        if self.outside.has(owner) and (isinstance(owner, dict | set) or is_library_mapping(owner)):
            return self.outside.holds(owner, mapped(pinned, x))
        return x in self.iterate(self.outside.whole(owner))

    def assign(self, owner: Any, access: Access, key: Any, value: Any) -> None:
        owner = self.outside.original(owner)
        if access == "item" and (method := self.method(owner, "__setitem__")):
            self.call(method, key, value)
        elif access == "attribute" and isinstance(found := declared(type(owner), key), property):
            self.call(found.fset or partial(setattr, owner, key), owner, value)
        elif self.is_outside(owner) and not (access == "item" and isinstance(key, slice)):
            if is_library_mapping(owner):
                refuse_change(owner)
            key = self._key(owner, key) if access == "item" else key
            with unwatched():
                self.recorder.repeat(_SET[access], owner, key, value)
            self.outside.assign(owner, access, key, value)
        elif self.outside.has(owner) or self.outside.is_lent(owner):
            refuse_change(owner)
        else:
            _SET[access](owner, key, value)

    def delete(self, owner: Any, access: Access, key: Any) -> None:
        if self.is_outside(self.outside.original(owner)):
            refuse("`del` changes an object that the body did not make. Do that outside the graph")
        _DELETE[access](owner, key)

    def count(self, owner: Any, access: Access, key: Any) -> None:
        """`+= 1`. It counts recordings, unless the body or what it calls has another use for the
        number, or that is an object's attribute, such as the length of a cache."""
        owner, now = self.outside.original(owner), None
        is_state = access == "attribute" and is_instance(owner)
        if self.is_outside(owner) and not is_state and not isinstance(key, slice):
            key = self._key(owner, key) if access == "item" else key
            with unwatched(), suppress(Exception):
                now = GET[access](owner, key)
        if type(now) is not int or self.outside.place(owner, access, key) in self._read_counts:
            before = (self.item if access == "item" else self.attribute)(owner, key)
            return self.assign(
                owner, access, key, self.update("add", self.outside.whole(before), 1)
            )
        counted = self.outside.read(owner, access, key, varies=True) + 1
        with unwatched():
            _SET[access](owner, key, now + 1)
        self.outside.assign(owner, access, key, counted)
        self._counted[self.outside.place(owner, access, key)] = owner, access, key

    def _drop_if_read_unseen(self) -> None:
        """The next recording repeats such a count where it stands, as it does any assignment."""
        code, counted = self.unfollowed, self._counted.items()
        read = {place for place, (owner, _, key) in counted if code.may_read(owner, key)}
        self._read_counts |= read
        if read or any(code.may_look_into(x, _ADDING) for x in self._added_to.values()):
            self.recorder.lasts = False

    def repeat_counts(self) -> None:
        self._drop_if_read_unseen()
        for place, (owner, access, key) in self._counted.items():
            if place in self._used or self.outside.is_copied(owner):
                self.recorder.repeat(
                    _SET[access], owner, key, self.outside.read(owner, access, key)
                )

    def iterate(self, x: Any) -> Any:
        if self.outside.is_iterator(x):
            refuse(
                "this takes items from an iterator, or a view of a dict, that the body did not "
                "make. Pass them in"
            )
        if method := self.method(x, "__iter__"):
            return self.iterate(self.call(method))
        return x

    def update(self, name: str, left: Any, right: Any) -> Any:
        """`+=` and its like."""
        if method := self.method(left, f"__i{name}__"):
            if (result := self.call(method, right)) is not NotImplemented:
                return result
        elif hasattr(type(left), f"__i{name}__"):
            return getattr(operator, f"__i{name}__")(left, right)
        return self.operate(name, left, right)

    def unary(self, name: str, x: Any) -> Any:
        method = self.method(x, f"__{name}__")
        return self.call(method) if method else getattr(operator, name)(x)

    def operate(self, name: str, left: Any, right: Any) -> Any:
        for x, other, special in ((left, right, f"__{name}__"), (right, left, f"__r{name}__")):
            if (method := self.method(x, special)) is not None:
                if (result := self.call(method, other)) is not NotImplemented:
                    return result
        return getattr(operator, f"__{name}__")(left, right)

    def same(self, a: Any, b: Any) -> bool:
        if a is not b and isinstance(a, GraphArray) and isinstance(b, GraphArray):
            x, y = a._own, b._own
            if x.is_whole and y.is_whole and x.block.given and y.block.given:
                test = operator.is_ if x.array is y.array else operator.is_not
                self.recorder.sheet.call(test, x.block.array, y.block.array, step=Step.TEST)
            return x.is_whole and y.is_whole and x.array is y.array
        return self.outside.original(a) is self.outside.original(b)


class _Updated:
    """The old value of a place, left of `+=`. On the right are an operator's name and operand."""

    def __init__(self, hooks: Hooks, value: Any) -> None:
        self._hooks, self._value = hooks, value

    def __iadd__(self, change: tuple[str, Any]) -> Any:
        return self._hooks.update(change[0], self._value, change[1])


class _Places:
    """What is assigned to or deleted in place of a variable, an attribute or an item."""

    def __init__(self, hooks: Hooks, access: str, owner: Any) -> None:
        self._hooks, self._access, self._owner = hooks, access, owner

    def __getitem__(self, key: Any) -> _Updated:
        given = (key,) if self._access == "variable" else (self._owner, key)
        return _Updated(self._hooks, self._hooks.whole(getattr(self._hooks, self._access)(*given)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._hooks.objects.assign(*self._hooks.located(self._access, self._owner, key), value)

    def __delitem__(self, key: Any) -> None:
        self._hooks.objects.delete(*self._hooks.located(self._access, self._owner, key))


class Hooks:
    """For one function, whose globals and cells it knows."""

    def __init__(self, objects: ObjectHooks, function: FunctionType) -> None:
        self.objects, self._globals = objects, function.__globals__
        self._cells = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self.call, self.whole = objects.call, objects.outside.whole
        self.attribute, self.item, self.iterate = objects.attribute, objects.item, objects.iterate
        self.operate, self.same, self.within = objects.operate, objects.same, objects.within
        self.update, self.unary = objects.update, objects.unary

    def located(self, access: Any, owner: Any, key: Any) -> tuple[Any, Access, Any]:
        if access != "variable":
            return owner, access, key
        if key in self._cells:
            return self._cells[key], "attribute", "cell_contents"
        return self.objects.outside.root(self._globals), "item", key

    def variable(self, name: str) -> Any:
        cell: CellType | None = self._cells.get(name)
        if cell is not None:
            with suppress(ValueError):
                return self.attribute(cell, "cell_contents")
        elif name in self._globals and in_library(self._globals.get("__name__")):
            if not has_state(found := self._globals[name]):
                return found
        if cell is None:
            for home in (self._globals, vars(builtins)):
                if name in home and home is not self._globals and callable(home[name]):
                    return home[name]
                if name in self.objects.outside.root(home) or self.within(name, home):
                    return self.item(home, name)
        raise NameError(f"name {name!r} is not defined")

    def places(self, access: str, owner: Any) -> _Places:
        return _Places(self, access, owner)

    def count(self, access: str, owner: Any, key: Any) -> None:
        self.objects.count(*self.located(access, owner, key))

    def caller(self, function: Any) -> Callable[..., Any]:
        return Direct(self.call, function)

    def first(self, subject: Any, _: Any) -> Any:
        return subject

    def compared(self, x: Any) -> Any:
        """For an operand of `==` or `!=`. This is the one object whose own test is native."""
        if isinstance(x, SimpleNamespace) and self.objects.outside.has(x):
            refuse("a comparison would read a SimpleNamespace unseen. Name its attributes")
        return x

    def unread(self, x: Any, keyword: str) -> Any:
        """For a statement that would read an object with no hook."""
        is_lock = keyword == "with" and type(x).__module__ == "_thread"
        if is_lock or (self.objects.outside.has(x) and is_instance(x) and not is_record(x)):
            refuse(f"`{keyword}` cannot take an object from outside the graph. Move it out too")
        return x

    def module(self, name: str, level: int, *members: str) -> ModuleType:
        with unwatched():
            return __import__(name, self._globals, None, members, level)

    def refuse(self, problem: str) -> NoReturn:
        refuse(problem)
