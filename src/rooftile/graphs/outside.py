"""All that a graph's body takes from the rest of the program, and the guards for it.

| What is read | The body gets | A replay needs |
|---|---|---|
| an array | a stand-in | an array of the same kind, by the same path |
| an int or a float | itself, or a symbol once it has changed | the same, or one of its type |
| an object, a container, a function | itself, to read on from | one of its type |
| anything else | itself | the same value |

So a list holds none of the user's arrays or objects. Where the body needs a whole container, as to
loop over it, it gets a copy with all of the items read.
"""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, MappingView
from functools import partial
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from rooftile.graphs.arrays import ParameterGraphArray, disguised
from rooftile.graphs.containers import (
    MUTABLE,
    contents_of,
    is_instance,
    is_library_mapping,
    is_record,
)
from rooftile.graphs.loader import Loader
from rooftile.graphs.refusals import refuse, refuse_change, unwatched
from rooftile.language.rewriting.origins import in_library
from rooftile.language.rewriting.twins import is_decorated
from rooftile.language.watching.constants import attributes_of, is_inline, same_constant
from rooftile.runtime import tensors
from rooftile.runtime.lists.description import ArgumentForm, Undescribable, handling_of
from rooftile.runtime.lists.recorder import Recorder
from rooftile.runtime.symbolic.numbers import bits_of
from rooftile.runtime.symbolic.worksheet import CONSTANT, ObjectSlot, Step

MOST_ITEMS = 10_000  # of a container that is read whole

Access = Literal["attribute", "item"]
GET: dict[Access, Callable[[Any, Any], Any]] = {"attribute": getattr, "item": operator.getitem}


class _Known(NamedTuple):
    value: Any
    name: str  # in the loader
    path: tuple[Hashable, ...]  # the same in each recording
    is_constant: bool = False


class _Read(NamedTuple):
    again: Callable[[], Any]
    value: Any
    condition: str  # in the loader: that the place still holds what was loaded


def is_users_namespace(x: Any) -> bool:
    """Whether it is a module, a class or a function whose attributes may change."""
    if isinstance(x, FunctionType):
        return not in_library(x.__globals__.get("__name__"))
    if isinstance(x, ModuleType):
        return not in_library(x.__name__)
    return isinstance(x, type) and not in_library(x.__module__)


def has_state(x: Any) -> bool:
    """Whether it is read by path, one attribute or item at a time."""
    if isinstance(x, (*MUTABLE, CellType, partial)) or contents_of(x) or is_library_mapping(x):
        return True
    return not isinstance(x, FunctionType | ModuleType) and is_instance(x)


class Outside:
    """A copy that the body holds in place of an outside container is *lent*: it may not change."""

    def __init__(self, recorder: Recorder, *, grad: bool) -> None:
        self._grad = grad  # whether the caller has torch's gradients on
        self._recorder, self._sheet, self._loader = recorder, recorder.sheet, Loader()
        self._known: dict[int, _Known] = {}  # by id, as are most of these
        self._arrays: dict[int, tuple[_Known, Any]] = {}  # each with its stand-in
        self._parameters: dict[int, _Known] = {}  # by the stand-in
        self._values: dict[Hashable, Any] = {}  # by place: what has been read or assigned
        self._copies: dict[int, Any] = {}  # by the original
        self._originals: dict[int, Any] = {}  # by the copy
        self._lent: dict[int, tuple[Any, list[Any]]] = {}  # a copy, and what it should hold
        self._changed: set[int] = set()  # containers that only the recording adds to
        self._iterators: set[int] = set()
        self._unassigned: dict[Hashable, _Read] = {}  # by place: what has only been read
        self._read_late: set[Hashable] = set()  # places read once a tuned function has run
        self.tuned_has_run = False

    def enter(self, arguments: Any) -> Any:
        """The arguments as the body sees them. The recorder has just read them."""
        others = self._recorder.reading.others
        self._function = self._sheet.constant(None)
        slots = [self._sheet.argument(slot) for slot, _ in others]
        self._results = self._sheet.slot()
        self._sheet.add(Step.TEST, self._results.number, 4 * self._function + CONSTANT, *slots)
        seen = {
            id(x): self.capture(x, self._loader.parameter(), ("argument", at))
            for at, (_, x) in enumerate(others)
        }

        def given(x: Any) -> Any:
            if id(x) in seen:
                return self.whole(seen[id(x)])
            if (contents := contents_of(x)) is None:
                return disguised(x)
            return self._lend(contents.make(*map(given, contents.parts)))

        return given(arguments)

    def has(self, x: Any) -> bool:
        return id(x) in self._known

    def is_iterator(self, x: Any) -> bool:
        return id(x) in self._iterators

    def original(self, x: Any) -> Any:
        return self._originals.get(id(x), x)

    def root(self, x: Any) -> Any:
        """An object that the list holds, so that paths may start from it."""
        if id(x) not in self._known:
            self._known[id(x)] = _Known(x, self._loader.constant(x), (id(x),), True)
        return x

    def is_root(self, x: Any) -> bool:
        return self._known[id(x)].is_constant

    def name_of(self, x: Any) -> str:
        known = self._known.get(id(x))
        return known.name if known else self._loader.constant(x)

    def capture(self, x: Any, name: str, path: tuple[Hashable, ...], varies: bool = False) -> Any:
        """What the body gets for `x`, which the loader has under this name."""
        loader, form = self._loader, handling_of(x).form
        if form >= ArgumentForm.NDARRAY:
            return self._array(_Known(x, name, path))
        if form in (ArgumentForm.INT, ArgumentForm.FLOAT) and not abs(x) >= 2**63:
            bits = int(x) if form == ArgumentForm.INT else bits_of(float(x))
            if varies or self._recorder.rules.varied(path, [bits]):
                return self._recorder.read_item(self._results, loader.give(name), x, path)
        if known := self._known.get(id(x)):
            loader.require(f"{name} is {known.name}")
        elif type(x) is MethodType:
            loader.require(f"type({name}) is {loader.constant(MethodType)}")
            parts = [(getattr(x, part), f"{name}.{part}") for part in ("__func__", "__self__")]
            return MethodType(*[self.capture(p, loader.bind(source), path) for p, source in parts])
        elif has_state(x) or (is_inline(x) and not is_decorated(x) and is_users_namespace(x)):
            loader.require(f"type({name}) is {loader.constant(type(x))}")
            self._known[id(x)] = _Known(x, name, path)
        elif is_users_namespace(x):
            loader.require(f"{name} is {self.name_of(self.root(x))}")
        else:
            constant, same = loader.constant(x), loader.constant(same_constant)
            loader.require(f"{name} is {constant} or {same}({name}, {constant})")
            if isinstance(x, Iterator | MappingView):
                self._iterators.add(id(x))
        return x

    def _array(self, known: _Known) -> Any:
        x, name, path, _ = known
        if first := self._arrays.get(id(x)):
            self._loader.require(f"{name} is {first[0].name}")
            return first[1]
        # The body may detach it, or turn gradients off, but a replay reads it before all that.
        is_parameter = self._grad and tensors.torch_of(x) and x.requires_grad
        if is_parameter:
            self._loader.require(f"type({name}) is {self._loader.constant(type(x))}")
        index = self._loader.give(f"{name}.detach()" if is_parameter else name)
        try:
            with unwatched():
                given = x.detach() if is_parameter else x
                stand_in = self._recorder.read_item(self._results, index, given, path)
        except Undescribable as error:
            refuse(str(error).replace("argument 'an argument'", "this array"))
        made = ParameterGraphArray(stand_in, type(x)) if is_parameter else disguised(stand_in)
        if is_parameter:
            self._parameters[id(made)] = known
        self._arrays[id(x)] = known, made
        return made

    def _source(self, owner: Any, access: Access, key: Any) -> str:
        name = self._known[id(owner)].name
        if access == "attribute":
            return self._loader.attribute(name, key)
        return f"{name}[{self.name_of(key)}]"

    def place(self, owner: Any, access: Access, key: Any) -> Hashable:
        """The same for all the ways to one value, such as `x.a`, `vars(x)["a"]` and `type(x).a`."""
        if access == "item" and isinstance(owner, list) and key < 0:
            self.require(owner, "len({}) == {}", len(owner))
            key += len(owner)
        elif access == "attribute":
            with unwatched():
                own = getattr(owner, "__dict__", {}) if type(owner).__dictoffset__ else {}
            if type(own) is dict and (key in own or isinstance(owner, ModuleType)):
                return id(own), "item", key
            classes = (owner if isinstance(owner, type) else type(owner)).__mro__
            home = next((cls for cls in classes if key in vars(cls)), owner)
            if home is not owner and not hasattr(vars(home)[key], "__get__"):
                self.require(owner, "getattr({0}, {1}) is getattr({2}, {1})", key, home)
                return id(home), access, key
        return id(owner), access, key

    @unwatched()
    def read(self, owner: Any, access: Access, key: Any, *, varies: bool = False) -> Any:
        self._note_use(owner)
        if (place := self.place(owner, access, key)) not in self._values:
            source = self._source(owner, access, key)
            try:
                x = GET[access](owner, key)
            except (AttributeError, LookupError, ValueError) as error:
                self._loader.require_error(source, type(error))
                raise
            step = key if type(key) in (str, int) else None
            path = (*self._known[id(owner)].path, step)
            name = self._loader.bind(source)
            self._values[place] = self.capture(x, name, path, varies)
            again = partial(GET[access], owner, key)
            if again() is x:  # and so is not made by each read, as a method is
                self._unassigned[place] = _Read(again, x, f"{source} is {name}")
        if self.tuned_has_run:
            self._read_late.add(place)
        return self._values[place]

    def remembered(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call that gives the same object each time."""
        named = (f"{self.name_of(key)}: {self.name_of(x)}" for key, x in kwargs.items())
        parts = [*map(self.name_of, args), f"**{{{', '.join(named)}}}"]
        with unwatched():
            result = function(*args, **kwargs)
        name = self._loader.bind(f"{self.name_of(function)}({', '.join(parts)})")
        return self.capture(result, name, (id(function),))

    def require(self, x: Any, condition: str, *constants: Any) -> None:
        """The first `{}` in the condition is `x`."""
        self._loader.require(condition.format(self.name_of(x), *map(self.name_of, constants)))

    def require_itself(self, x: Any) -> None:
        self._loader.require(f"{self.name_of(x)} is {self._loader.constant(x)}")

    def holds(self, owner: Any, key: Any) -> bool:
        """`key in owner`, for a dict."""
        self._note_use(owner)
        if (id(owner), "item", key) in self._values:
            return True
        self.require(owner, "{1} in {0}" if key in owner else "{1} not in {0}", key)
        return key in owner

    def whole(self, x: Any) -> Any:
        """A container with all of its items read. Anything else is left as it is."""
        if id(x) not in self._known or isinstance(x, FunctionType | type):
            return x
        if id(x) in self._copies:
            if self._copies[id(x)] is None:
                refuse(f"a {type(x).__name__} holds itself")
            return self._copies[id(x)]
        self._note_use(x)
        self._copies[id(x)] = None
        self._copies[id(x)] = copy = self._copy(x)
        if copy is not x and not is_record(x):
            self._originals[id(self._lend(copy))] = x
        return copy

    @unwatched()
    def _copy(self, x: Any) -> Any:
        def read(access: Access, key: Any) -> Any:
            return self.whole(self.read(x, access, key))

        if type(x) is partial:
            return partial(
                read("attribute", "func"),
                *read("attribute", "args"),
                **read("attribute", "keywords"),
            )
        if isinstance(x, set):
            self.require(x, "{} == {}", frozenset(x))
            return set(x)
        if is_library_mapping(x):
            self.require(x, "tuple({}) == {}", tuple(x))
            return MappingProxyType({key: read("item", key) for key in x})
        if (contents := contents_of(x)) is None:
            return x
        if len(contents.parts) > MOST_ITEMS:
            refuse(
                f"this reads all of a {type(x).__name__} of {len(x):,} items, and each call would "
                "have to check them. Index it, or make an array of it"
            )
        if is_record(x):
            parts = [read("attribute", name) for name in attributes_of(x)]
        elif isinstance(x, dict):
            keys = contents.parts[: len(contents.parts) // 2]
            self.require(x, "tuple({}) == {}", tuple(keys))
            parts = [*keys, *(read("item", key) for key in keys)]
        else:
            self.require(x, "len({}) == {}", len(x))
            parts = [read("item", at) for at in range(len(x))]
        same = not isinstance(x, MUTABLE) and all(map(operator.is_, parts, contents.parts))
        return x if same else contents.make(*parts)

    def _lend(self, copy: Any) -> Any:
        if isinstance(copy, MUTABLE):
            self._lent[id(copy)] = copy, _held_by(copy)
        return copy

    def is_copied(self, x: Any) -> bool:
        return self._copies.get(id(x), x) is not x

    def is_lent(self, x: Any) -> bool:
        return id(x) in self._lent

    def assign(self, owner: Any, access: Access, key: Any, value: Any) -> None:
        """Note that the body has done so, and that each replay will."""
        self._values[place := self.place(owner, access, key)] = value
        self._unassigned.pop(place, None)
        if access == "item" and isinstance(
            copy := self._copies.get(id(owner)), list | dict | deque
        ):
            copy[key] = value
            self._lend(copy)

    def note_change(self, owner: Any, change: Callable[[Any], object]) -> None:
        """For one that only the recording makes, such as `append`."""
        self._changed.add(id(owner))
        for place in [p for p in self._values if p[0] == id(owner)]:  # type: ignore[index]
            del self._values[place]
            self._unassigned.pop(place, None)
        if (copy := self._copies.get(id(owner))) is not None:
            change(copy)
            self._note_use(owner)
            self._lend(copy)

    def _note_use(self, x: Any) -> None:
        if id(x) in self._changed:  # what it holds depends on how often the body has run
            self._recorder.lasts = False

    def loaded(self, x: Any) -> tuple[ObjectSlot | Any, Any] | None:
        """For an object from outside: where a replay has it, and what it is now."""
        known = self._known.get(id(self.original(x))) or self._parameters.get(id(x))
        if known is None:
            return None
        if known.is_constant:
            return known.value, known.value
        return self._result(self._loader.give(known.name)), known.value

    def _result(self, index: int) -> ObjectSlot:
        with self._sheet.adding_to(self._sheet.guards):
            return self._sheet.call(operator.getitem, self._results, index)

    def test_of_late_reads(self) -> tuple[ObjectSlot, bool] | None:
        """Whether tuned functions have left alone what the body reads after them, which a replay
        has read before them. It gives the function that tells a replay, and this call's answer."""
        late = [read for place, read in self._unassigned.items() if place in self._read_late]
        if not late:
            return None
        index = self._loader.give_test([read.condition for read in late])
        return self._result(index), all(read.again() is read.value for read in late)

    def finish(self) -> None:
        for copy, before in self._lent.values():
            if len(now := _held_by(copy)) != len(before) or not all(map(operator.is_, now, before)):
                refuse_change(copy)
        alike = defaultdict(list)
        for known in self._known.values():
            if not isinstance(known.value, tuple) and not is_record(known.value):
                alike[type(known.value)].append(known)
        for group in alike.values():  # objects that were not the same must not be
            if len(group) > 1 and not all(known.is_constant for known in group):
                ids = ", ".join(f"id({known.name})" for known in group)
                self._loader.require(f"len({{{ids}}}) == {len(group)}")
        self._sheet.constants[self._function] = self._loader.function()


def _held_by(x: Any) -> list[Any]:
    return [*x, *x.values()] if isinstance(x, dict) else list(x)
