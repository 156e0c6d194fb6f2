"""The function that users call. It is generated, so that a warm call costs one look-up."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial, update_wrapper
from inspect import Parameter, Signature
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from rooftile.errors import InvalidConfig, TuneError
from rooftile.runtime.observe import observing
from rooftile.runtime.operands import is_array, overlap
from rooftile.runtime.settings import current
from rooftile.tune import arguments
from rooftile.tune.definition import Definition

if TYPE_CHECKING:
    from rooftile.tune.choice import Choice
    from rooftile.tune.record import Record
    from rooftile.tune.results import Results

_MEMO_SIZE = 4096
_UNSET = object()

_SOURCE = """
def dispatch{signature}:
    if {pinned}:
        if {incomplete} or _rt_observing.observers:
            return _rt_dispatcher.pinned(({values}), {{{given}}})
        return _rt_function({pinned_arguments})
    _rt_state = _rt_current.__dict__
    _rt_key = (
        _rt_state.get("tune_effort") or _rt_environment(_rt_EFFORT),
        _rt_state.get("cache_dir") or _rt_environment(_rt_CACHE_DIR),
        _rt_current.device,
        _rt_current.threads,
        {key}
    )
    _rt_entry = _rt_memo.get(_rt_key)
    if _rt_entry is None:
        return _rt_dispatcher.first(({values}), _rt_key)
    try:
        if _rt_observing.observers:
            return _rt_dispatcher.run(({values}), _rt_entry[0])
        return _rt_function({arguments}**_rt_entry[0])
    except _rt_InvalidConfig:
        if not _rt_dispatcher.can_start_again(({values}), *_rt_entry[1:]):
            raise
    return _rt_dispatcher.first(({values}), None)

def explain{signature}:
    return _rt_dispatcher.explain(({values}), {{{given}}})
"""


class _Source(str):
    """Stands in a Signature for a default, and prints as the name that holds it."""

    def __repr__(self) -> str:
        return self


def _environment_reader() -> tuple[Callable[[Any], Any], Callable[[str], Any]]:
    """A function that reads a variable, and one that spells a name for it.

    `os.environ.get` costs a microsecond. CPython's dict behind it sees the same changes for free.
    """
    environment: Any = os.environ
    try:
        return environment._data.get, environment.encodekey
    except AttributeError:
        return lambda name: os.environ.get(name), str


class Dispatcher:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        # A config, its launches, and whether it only overwrites its outputs.
        self._memo: dict[Hashable, tuple[dict[str, Any], int, bool]] = {}

    @cached_property
    def _results(self) -> Results:
        from rooftile.tune.results import Results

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

    def _choose(self, values: tuple[Any, ...], *, run: bool) -> Choice:
        from rooftile.tune.choice import Chooser

        running = partial(self._running, values) if run else None
        choice = Chooser(self.definition, self._results, values, running).choose()
        if choice.tuned:  # the new result may answer calls that had to make do with less
            self._memo.clear()
        return choice

    def first(self, values: tuple[Any, ...], key: Hashable) -> Any:
        choice = self._choose(values, run=True)
        if key is not None and choice.lasting:
            if len(self._memo) >= _MEMO_SIZE:
                self._memo.clear()
            self._memo[key] = choice.config.values, choice.launches, choice.repeatable
        return choice.returned

    def can_start_again(self, values: tuple[Any, ...], launches: int, repeatable: bool) -> bool:
        """After a config refused a warm call, of which an earlier launch may have written."""
        found = [leaf for _, leaf, _ in arguments.leaves(values, "") if is_array(leaf)]
        arrays = [arguments.operand_of(array, "an argument") for array in found]
        aliased = any(overlap(a, b) for a, b in combinations(arrays, 2))
        return launches <= 1 or (repeatable and not aliased)

    def explain(self, values: tuple[Any, ...], given: dict[str, Any]) -> Record:
        if pinned := [name for name, value in given.items() if value is not _UNSET]:
            raise TuneError(f"a pinned call is not tuned: call explain without {pinned[0]!r}")
        return self._choose(values, run=False).record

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
        read_variable, encode = _environment_reader()
        scope: dict[str, Any] = {
            "dispatcher": self,
            "memo": self._memo,
            "function": definition.function,
            "own_key": definition.key_function,
            "current": current,
            "observing": observing,
            "environment": read_variable,
            "EFFORT": encode("ROOFTILE_TUNE_EFFORT"),
            "CACHE_DIR": encode("ROOFTILE_CACHE_DIR"),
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
        source = _SOURCE.format(
            signature=Signature(declared),
            pinned=" or ".join([f"{name} is not _rt_unset" for name in tunable] + rest) or False,
            incomplete=" or ".join(f"{name} is _rt_unset" for name in tunable) or True,
            values="".join(f"{parameter.name}, " for parameter in parameters.arguments),
            given=", ".join([f"{name!r}: {name}" for name in tunable] + [f"**{r}" for r in rest]),
            pinned_arguments=passed + ", ".join(f"{name}={name}" for name in tunable),
            arguments=passed,
            key=self._key_source(),
        )
        scope = {f"_rt_{name}": value for name, value in scope.items()}
        scope["__name__"] = __name__
        exec(compile(source, f"<dispatch of {definition.name}>", "exec"), scope)
        dispatch: Any = update_wrapper(scope["dispatch"], definition.function)
        dispatch.explain = scope["explain"]
        dispatch.explain.__qualname__ = f"{definition.name}.explain"
        dispatch.explain.__doc__ = "The record of this call's tuning. The arrays stay unchanged."
        return dispatch
