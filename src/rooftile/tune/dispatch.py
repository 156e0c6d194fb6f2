"""The function that users call, and the launch lists that give its warm calls their config."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from inspect import Parameter, Signature
from itertools import combinations, count
from typing import TYPE_CHECKING, Any

from rooftile.errors import InvalidConfig, TuneError
from rooftile.runtime import forking
from rooftile.runtime.differentiating import recorder_for, unrecorded
from rooftile.runtime.lists.description import Undescribable
from rooftile.runtime.lists.recorder import Recorder
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.operands import is_array
from rooftile.runtime.overlap import overlap
from rooftile.runtime.settings import current, recorded_by, settings
from rooftile.runtime.symbolic.numbers import Size
from rooftile.tune.keys import arguments, guards
from rooftile.tune.keys.definition import Definition

if TYPE_CHECKING:
    from rooftile.tune.check.coverage import Watch
    from rooftile.tune.record import Record
    from rooftile.tune.search.choice import Chooser
    from rooftile.tune.search.results import Results

_MOST_LISTS = 1 << 16
_serials = count()

# cloudpickle sends the globals of this code with it, so each of them must pickle. `%autoreload`
# gives an old function the new one's code and attributes, but leaves it its old globals.
_SOURCE = """
def dispatch{signature}:
    if _rt_serial != {serial}:
        return _rt_self.explain.__globals__["_rt_self"]({everything})
    _rt_current = _rt_settings.current
    if {pinned}:
        if {incomplete} or _rt_current.observed:
            return _rt_dispatcher.pinned(({values}), {{{given}}})
        return _rt_function({pinned_arguments})
    _rt_entry = _rt_dispatcher.lists.replay(
        _rt_current.stamp, _rt_current.thread_limit, {values}{key}
    )
    if _rt_entry is _rt_MISS or (_rt_entry.watch and _rt_entry.watch(({values}))):
        return _rt_dispatcher.first(({values}), keep=True)
    try:
        if _rt_entry.observed:
            return _rt_dispatcher.run(({values}), _rt_entry.config)
        return _rt_function({arguments}**_rt_entry.config)
    except _rt_InvalidConfig:
        if not _rt_entry.can_start_again(({values})):
            raise
    return _rt_dispatcher.first(({values}), keep=False)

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


@dataclass(frozen=True, slots=True)
class _Entry:
    config: dict[str, Any]
    watch: Watch | None
    launches: int
    repeatable: bool  # whether it only overwrites its outputs
    observed: bool

    def can_start_again(self, values: tuple[Any, ...]) -> bool:
        """After the config refused a warm call, of which an earlier launch may have written."""
        found = [leaf for _, leaf, _ in arguments.leaves(values, "") if is_array(leaf)]
        arrays = [arguments.operand_of(array, "an argument") for array in found]
        aliased = any(overlap(a, b) for a, b in combinations(arrays, 2))
        return self.launches <= 1 or (self.repeatable and not aliased)


class _OwnKey:
    """What the `key` function gave, which counts by its value, whatever that is."""

    def __init__(self, key: Any) -> None:
        self.key = arguments.hashable(key)
        self.hash = hash(self.key)  # a list pins this, and so is found with no search

    def __eq__(self, other: object) -> bool:
        return type(other) is _OwnKey and other.key == self.key

    def __hash__(self) -> int:
        return self.hash


class Explained(Exception):
    def __init__(self, record: Record) -> None:
        self.record = record


_explaining = ContextVar("explaining", default=False)


@contextmanager
def explaining(wanted: bool = True) -> Iterator[None]:
    """Within it, an observed call of a tuned function raises `Explained`, and does not run."""
    token = _explaining.set(wanted)
    try:
        yield
    finally:
        _explaining.reset(token)


class Dispatcher:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._rules = guards.ChoiceRules()
        self.lists = LaunchLists(self._rules, _MOST_LISTS)
        self._rehearsed = LaunchLists(self._rules, _MOST_LISTS)  # for calls that need gradients
        self._lock = forking.lock()
        self._efforts: set[str] = set()  # at which choices have been made
        self._stand = [True]  # emptied once those no longer do
        self._test: tuple[Callable[[], bool], Callable[[], object]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.definition,)

    @cached_property
    def _results(self) -> Results:
        from rooftile.tune.search.results import Results

        return Results(self.definition)

    def _running(self, values: tuple[Any, ...]) -> AbstractContextManager[Any]:
        if not current.observed:
            return nullcontext()
        from rooftile.tune.profile import call

        return call(self.definition.name, self.definition.work(values))

    def _explain_if_asked(self, values: tuple[Any, ...]) -> None:
        if _explaining.get():
            with explaining(False):
                raise Explained(self.explain(values, {}))

    def run(self, values: tuple[Any, ...], config: dict[str, Any]) -> Any:
        self._explain_if_asked(values)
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
    def _chooser(self, values: tuple[Any, ...], *, run: bool, **options: Any) -> Iterator[Chooser]:
        from rooftile.tune.auto.choice import chooser_for

        running = partial(self._running, values) if run else None
        chooser = chooser_for(self.definition, self._results, values, running, **options)
        try:
            yield chooser
        finally:
            if chooser.tuned or chooser.displaced:
                self._renew(displaced=chooser.displaced)

    def _renew(self, *, displaced: bool) -> None:
        """After a tuning, which may answer calls at other efforts that had to do with less."""
        with self._lock:
            if displaced or self._efforts - {current.tune_effort}:
                self._stand.clear()
                self._stand, self._efforts, self._test = [True], set(), None

    def _require_choices(self, recorder: Recorder) -> None:
        """The list lasts for as long as the choices made so far do."""
        with self._lock:
            self._efforts.add(current.tune_effort)
            if self._test is None or not self._test[0]():
                same_environment, stand = guards.environment_test(), self._stand
                self._test = same_environment, lambda: stand and same_environment()
            recorder.require(self._test[1])

    def first(self, values: tuple[Any, ...], *, keep: bool) -> Any:
        """Without `keep`, the choice is for this call alone."""
        if recorder := current.recorder:
            return self._record(recorder, values)
        if recorder_for(values, {}):
            return self.run(values, self._config_for_gradients(values))
        self._explain_if_asked(values)
        with self._chooser(values, run=True) as chooser:
            recorder = self._read(values) if keep else None  # before the call changes them
            choice = chooser.choose()
        if recorder and chooser.lasting:
            repeatable = bool(choice.result and choice.result.repeatable)
            config, launches = choice.config.values, choice.launches
            self._require_choices(recorder)
            chooser.guard(recorder)
            self.lists.keep(
                recorder, _Entry(config, chooser.watch, launches, repeatable, current.observed)
            )
        return choice.returned

    def _config_for_gradients(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """Chosen on copies, so that a tape or autograd sees one run, and none that is undone."""
        # At `auto`, a ranked function is tuned by its real calls, and never keeps one waiting.
        is_auto = self.definition.ranked and current.tune_effort == "auto"
        with unrecorded(), settings(tune_effort="off") if is_auto else nullcontext():
            stamps, key = (current.stamp, current.thread_limit), self._own_key(values)
            entry = self._rehearsed.replay(*stamps, *values, *key)
            if entry is not MISS and not (entry.watch and entry.watch(values)):
                return entry.config  # type: ignore[no-any-return]
            with self._chooser(values, run=False) as chooser:
                recorder, choice = self._read(values), chooser.choose()
                chooser.arm(choice.config, choice.result)
            if recorder and chooser.lasting:
                self._require_choices(recorder)
                self._rehearsed.keep(
                    recorder, _Entry(choice.config.values, chooser.watch, 0, False, False)
                )
            return choice.config.values

    def _own_key(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return (key := _OwnKey(own(*values)), key.hash) if (own := self.definition.key) else ()

    def _read(self, values: tuple[Any, ...]) -> Recorder | None:
        """A recording that holds only the guards for the key of this call."""
        definition, recorder = self.definition, Recorder(self._rules)
        own_key = self._own_key(values)
        try:
            with self._lock:
                constants = [*guards.constant_leaves(definition, values), *own_key]
                self._rules.constants = set(map(id, constants))
                stand_ins = self.lists.read(recorder, (*values, *own_key))
        except Undescribable:
            return None
        guards.guard_constants(definition, tuple(stand_ins))
        if own_key:
            stand_ins[-1].pin()
        if definition.configs_function:  # it may look at a size that is passed as a number
            _ = [x.pin() for x in stand_ins if type(x) is Size]
        return recorder

    def _record(self, recorder: Recorder, stand_ins: tuple[Any, ...]) -> Any:
        """An op's own tuned function, whose launches belong to the list that is being recorded."""
        definition, start = self.definition, len(recorder.actions)
        recorder.may_start_again = False

        def invoke(config: dict[str, Any], *_: Any) -> Any:
            recorder.forget_since(start)  # what a config did before it turned out not to fit
            with recorded_by(recorder):
                return definition.invoke(config, *stand_ins)

        values = recorder.launch_arguments(stand_ins)
        choosing = self._chooser(values, run=True, invoke=invoke, recorder=recorder)
        with recorded_by(None), choosing as chooser:
            choice = chooser.choose()
        guards.guard_key(definition, stand_ins, chooser.finest_effort(choice))
        if definition.configs_function and recorder.reading.has_symbols:
            definition.configs_function(*stand_ins)
        recorder.lasts &= chooser.lasting
        self._require_choices(recorder)
        chooser.guard(recorder)
        if watch := chooser.watch:  # an op's looks only at the clock
            recorder.require(lambda: not watch(()))
        return choice.returned

    def explain(self, values: tuple[Any, ...], given: dict[str, Any]) -> Record:
        if pinned := [name for name, value in given.items() if value is not _UNSET]:
            raise TuneError(f"a pinned call is not tuned: call explain without {pinned[0]!r}")
        with unrecorded(), self._chooser(values, run=False) as chooser:
            return chooser.explain()

    def _key_source(self) -> str:
        definition = self.definition
        if not definition.key:
            return ""
        passed = definition.parameters.forwarding_to(definition.key_function, "`key`")
        return f"(_rt_key := _rt_OwnKey(_rt_own_key({', '.join(passed)}))), _rt_key.hash"

    def build(self) -> Any:
        definition, parameters = self.definition, self.definition.parameters
        scope: dict[str, Any] = {
            "serial": (serial := next(_serials)),
            "dispatcher": self,
            "function": definition.function,
            "own_key": definition.key_function,
            "OwnKey": _OwnKey,
            "settings": import_module("rooftile.runtime.settings"),
            "InvalidConfig": InvalidConfig,
            "MISS": MISS,
            "unset": _UNSET,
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
