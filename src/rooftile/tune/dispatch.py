"""The function that users call. It is generated, so that a warm call costs one look-up."""

from __future__ import annotations

import os
import random
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from inspect import Parameter, Signature
from itertools import combinations, count
from typing import TYPE_CHECKING, Any

import numpy as np

from rooftile.errors import InvalidConfig, TuneError
from rooftile.runtime import forking, observe
from rooftile.runtime.observe import observing
from rooftile.runtime.operands import is_array, overlap
from rooftile.runtime.settings import current
from rooftile.tune.keys import arguments
from rooftile.tune.keys.definition import Definition

if TYPE_CHECKING:
    from rooftile.tune.check.coverage import Watch
    from rooftile.tune.record import Record
    from rooftile.tune.search.choice import Chooser
    from rooftile.tune.search.results import Results

_MEMO_SIZE = 1 << 16
_serials = count()

# cloudpickle sends the globals of this code with it, so each of them must pickle. `%autoreload`
# gives an old function the new one's code and attributes, but leaves it its old globals.
_SOURCE = """
def dispatch{signature}:
    if _rt_serial != {serial}:
        return _rt_self.explain.__globals__["_rt_self"]({everything})
    if {pinned}:
        if {incomplete} or _rt_observe.observing.observers:
            return _rt_dispatcher.pinned(({values}), {{{given}}})
        return _rt_function({pinned_arguments})
    _rt_state = _rt_settings.current.__dict__
    _rt_variable = _rt_environment.read
    _rt_key = (
        _rt_state.get("tune_effort") or _rt_variable(_rt_environment.effort),
        _rt_state.get("cache_dir") or _rt_variable(_rt_environment.cache_dir),
        _rt_state["device"] if "device" in _rt_state else _rt_settings.current.device,
        _rt_state["threads"] if "threads" in _rt_state else _rt_settings.current.threads,
        _rt_Settings.thread_limit,
        {key}
    )
    _rt_entry = _rt_memo.get(_rt_key)
    if _rt_entry is None or (_rt_entry.watch and _rt_entry.watch(({values}))):
        return _rt_dispatcher.first(({values}), _rt_key)
    try:
        if _rt_observe.observing.observers:
            return _rt_dispatcher.run(({values}), _rt_entry.config)
        return _rt_function({arguments}**_rt_entry.config)
    except _rt_InvalidConfig:
        if not _rt_entry.can_start_again(({values})):
            raise
    return _rt_dispatcher.first(({values}), None)

def explain{signature}:
    return _rt_dispatcher.explain(({values}), {{{given}}})
"""


class _Source(str):
    """Stands in a Signature for a default, and prints as the name that holds it."""

    def __repr__(self) -> str:
        return self


class _Missing(Enum):
    UNSET = "unset"


_UNSET = _Missing.UNSET


class _Environment:
    """`os.environ.get` costs a microsecond. CPython's dict behind it sees the same changes free."""

    def __init__(self) -> None:
        environment: Any = os.environ
        try:
            self.read, encode = environment._data.get, environment.encodekey
        except AttributeError:
            self.read, encode = lambda name: os.environ.get(name), str
        self.effort, self.cache_dir = encode("ROOFTILE_TUNE_EFFORT"), encode("ROOFTILE_CACHE_DIR")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Environment, ()


@dataclass(frozen=True, slots=True)
class _Entry:
    config: dict[str, Any]
    watch: Watch | None
    launches: int
    repeatable: bool  # whether it only overwrites its outputs

    def can_start_again(self, values: tuple[Any, ...]) -> bool:
        """After the config refused a warm call, of which an earlier launch may have written."""
        found = [leaf for _, leaf, _ in arguments.leaves(values, "") if is_array(leaf)]
        arrays = [arguments.operand_of(array, "an argument") for array in found]
        aliased = any(overlap(a, b) for a, b in combinations(arrays, 2))
        return self.launches <= 1 or (self.repeatable and not aliased)


class _Memo(dict[Hashable, _Entry]):
    """When it is full, a new key displaces one at random: a cycle of shapes defeats any order."""

    def __init__(self) -> None:
        self._order: list[Hashable] = []
        self._efforts: set[str] = set()
        self._chance, self._lock = random.Random(0), forking.lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()

    def add(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            if key not in self and len(self._order) < _MEMO_SIZE:
                self._order.append(key)
            elif key not in self:
                place = self._chance.randrange(len(self._order))
                self.pop(self._order[place], None)
                self._order[place] = key
            self._efforts.add(current.tune_effort)
            self[key] = entry

    def renew(self, *, displaced: bool) -> None:
        """After a tuning, which may answer calls at other efforts that had to do with less."""
        with self._lock:
            if displaced or self._efforts - {current.tune_effort}:
                self.clear()
                self._order, self._efforts = [], set()


class Dispatcher:
    def __init__(self, definition: Definition, memo: _Memo | None = None) -> None:
        self.definition = definition
        self._memo = _Memo() if memo is None else memo

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.definition, self._memo)

    @cached_property
    def _results(self) -> Results:
        from rooftile.tune.search.results import Results

        return Results(self.definition)

    def _running(self, values: tuple[Any, ...]) -> AbstractContextManager[Any]:
        if not observing.observers:
            return nullcontext()
        from rooftile.tune.profile import call

        return call(self.definition.name, self.definition.work(values))

    def run(self, values: tuple[Any, ...], config: dict[str, Any]) -> Any:
        with self._running(values):
            return self.definition.invoke(config, *values)

    def pinned(self, values: tuple[Any, ...], given: dict[str, Any]) -> Any:
        config = {name: value for name, value in given.items() if value is not _UNSET}
        if missing := self.definition.parameters.missing(config):
            raise TuneError(
                f"this call of {self.definition.name} pins {', '.join(map(repr, config))} but not "
                f"{missing}: pass a whole config, or none of it"
            )
        return self.run(values, config)

    @contextmanager
    def _chooser(self, values: tuple[Any, ...], *, run: bool) -> Iterator[Chooser]:
        from rooftile.tune.search.choice import Chooser

        running = partial(self._running, values) if run else None
        chooser = Chooser(self.definition, self._results, values, running)
        try:
            yield chooser
        finally:
            if chooser.tuned or chooser.displaced:
                self._memo.renew(displaced=chooser.displaced)

    def first(self, values: tuple[Any, ...], key: Hashable) -> Any:
        with self._chooser(values, run=True) as chooser:
            choice = chooser.choose()
        if key is not None and chooser.lasting:
            repeatable = bool(choice.result and choice.result.repeatable)
            entry = _Entry(choice.config.values, chooser.watch, choice.launches, repeatable)
            self._memo.add(key, entry)
        return choice.returned

    def explain(self, values: tuple[Any, ...], given: dict[str, Any]) -> Record:
        if pinned := [name for name, value in given.items() if value is not _UNSET]:
            raise TuneError(f"a pinned call is not tuned: call explain without {pinned[0]!r}")
        with self._chooser(values, run=False) as chooser:
            return chooser.explain()

    def _key_source(self) -> str:
        definition = self.definition
        # A function that gives the configs may look at a size that is passed as a number.
        reader = "_rt_raw_with_ints" if definition.configs_function else "_rt_raw"
        parts = []
        for parameter, constant in zip(
            definition.parameters.arguments, definition.constants, strict=True
        ):
            x = parameter.name
            array = f"({x}.shape, {x}.strides, {x}.dtype) if _rt_type({x}) is _rt_ndarray"
            parts.append(f"{array} else {'_rt_exact' if constant else reader}({x})")
        if definition.key:
            passed = definition.parameters.forwarding_to(definition.key_function, "`key`")
            parts.append(f"_rt_hashable(_rt_own_key({', '.join(passed)}))")
        return ", ".join(parts)

    def build(self) -> Any:
        definition, parameters = self.definition, self.definition.parameters
        scope: dict[str, Any] = {
            "serial": (serial := next(_serials)),
            "dispatcher": self,
            "memo": self._memo,
            "function": definition.function,
            "own_key": definition.key_function,
            "settings": import_module("rooftile.runtime.settings"),
            "Settings": type(current),
            "observe": observe,
            "environment": _Environment(),
            "InvalidConfig": InvalidConfig,
            "unset": _UNSET,
            "type": type,
            "ndarray": np.ndarray,
            "raw": arguments.raw,
            "raw_with_ints": arguments.raw_with_ints,
            "exact": arguments.exact,
            "hashable": arguments.hashable,
        }
        declared = []
        for n, parameter in enumerate(parameters.all):
            default = _UNSET if parameter in parameters.tunable else parameter.default
            if default is not Parameter.empty:
                scope[f"default{n}"], default = default, _Source(f"_rt_default{n}")
            declared.append(parameter.replace(annotation=Parameter.empty, default=default))
        tunable = [parameter.name for parameter in parameters.tunable]
        rest = [parameters.rest.name] if parameters.open_ended and parameters.rest else []
        passed = "".join(f"{source}, " for source in parameters.forwarding())
        with_config = passed + "".join(f"{name}={name}, " for name in tunable)
        source = _SOURCE.format(
            signature=Signature(declared),
            serial=serial,
            pinned=" or ".join([f"{name} is not _rt_unset" for name in tunable] + rest) or False,
            incomplete=" or ".join(f"{name} is _rt_unset" for name in tunable) or True,
            values="".join(f"{parameter.name}, " for parameter in parameters.arguments),
            given=", ".join([f"{name!r}: {name}" for name in tunable] + [f"**{r}" for r in rest]),
            pinned_arguments=with_config,
            everything=with_config + "".join(f"**{name}" for name in rest),
            arguments=passed,
            key=self._key_source(),
        )
        scope = {f"_rt_{name}": value for name, value in scope.items()}
        scope["__name__"] = __name__
        exec(compile(source, f"{__file__}:{definition.name}", "exec"), scope)
        dispatch: Any = update_wrapper(scope["dispatch"], definition.function)
        scope["_rt_self"], dispatch.explain = dispatch, scope["explain"]
        dispatch.explain.__module__ = dispatch.__module__
        dispatch.explain.__qualname__ = f"{dispatch.__qualname__}.explain"
        dispatch.explain.__doc__ = "The record of this call's tuning. The arguments stay unchanged."
        return dispatch
