"""Settings: per thread within `with settings(...)`, or else from `ROOFTILE_<NAME>`."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from rooftile.errors import LaunchError

EFFORTS = ("off", "frozen", "auto", "minimal", "balanced", "extensive", "full")


def _device(value: Any) -> str:
    name = getattr(value, "name", value)
    if not isinstance(name, str):
        raise ValueError("a device or its name")
    return name


def _threads(value: Any) -> int:
    if not str(value).strip().isdecimal() or not 1 <= int(value) <= 1024:
        raise ValueError("a whole number from 1 to 1024")
    return int(value)


def _cache_dir(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return os.path.abspath(os.path.expanduser(value))


def _effort(value: Any) -> str:
    name = str(value.name if isinstance(value, Enum) else value).strip().lower()
    if name not in EFFORTS:
        raise ValueError(f"one of {', '.join(EFFORTS)}")
    return name


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "device": (_device, "cpu"),
    "threads": (_threads, None),
    "cache_dir": (_cache_dir, None),
    "tune_effort": (_effort, "auto"),
    "log": (_flag, False),
}
# Every launch reads these, and the environment is too slow for that: each thread reads it once.
_READ_ONCE = ("device", "threads")


def _parse(name: str, value: Any, label: str) -> Any:
    try:
        return _SETTINGS[name][0](value)
    except ValueError as wanted:
        raise LaunchError(f"{label} is {value!r}, but must be {wanted}") from None


class _FromEnvironment:
    """A setting that its thread has not set. A `__getattr__` would slow the reading of them all."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, state: object, owner: type) -> Any:
        if state is None:
            return self
        name, variable = self._name, f"ROOFTILE_{self._name.upper()}"
        text = os.environ.get(variable)
        value = _parse(name, text, variable) if text else _SETTINGS[name][1]
        if name in _READ_ONCE:
            setattr(state, name, value)
        return value


def _setting() -> Any:
    return _FromEnvironment()


class _Stamp:
    """A number that is the same whenever all that a launch list takes for granted is."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._counter = itertools.count()

    def __get__(self, state: Any, owner: type) -> Any:
        if state is None:
            return self
        own = vars(state)
        chosen = state.device, state.threads, own.get("tune_effort"), own.get("cache_dir")
        key = *chosen, state.observed, state.recorder is None, state.tape is None, os.getpid()
        state.stamp = self._numbers.setdefault(key, next(self._counter))
        return state.stamp


class _Current(threading.local):
    """This thread's settings."""

    device: str = _setting()
    threads: int | None = _setting()  # None: every core that the process may use
    cache_dir: str | None = _setting()  # None: the user's cache folder
    tune_effort: str = _setting()
    log: bool = _setting()
    thread_limit: int | None = None  # threadpoolctl's. It is set on the class, for all threads.
    observed: bool = False  # whether launches pass through observers
    recorder: Any = None  # the `lists.recorder.Recorder` that notes this thread's launches
    tape: Any = None  # the `gradients.recording.TapeRecording` that this thread's launches go to
    stamp: int = _Stamp()  # type: ignore[assignment]

    def __reduce__(self) -> str:
        return "current"

    def change(self, name: str, value: object) -> None:
        setattr(self, name, value)
        vars(self).pop("stamp", None)


current = _Current()

if hasattr(os, "register_at_fork"):  # the child may have other cores
    os.register_at_fork(after_in_child=lambda: vars(current).pop("stamp", None))


class recorded_by:
    """Within it, this thread's launches go to another recorder, or with None to none."""

    def __init__(self, recorder: object) -> None:
        self._other = recorder

    def __enter__(self) -> None:
        self._other, wanted = current.recorder, self._other
        current.change("recorder", wanted)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


@contextmanager
def settings(**changes: Any) -> Iterator[None]:
    """Change settings for this thread, until the `with` block ends."""
    if unknown := sorted(changes.keys() - _SETTINGS.keys()):
        raise LaunchError(f"unknown setting {unknown[0]!r}: there are {', '.join(_SETTINGS)}")
    parsed = {name: _parse(name, value, f"the setting {name}") for name, value in changes.items()}
    state = vars(current)
    before = {name: state[name] for name in parsed if name in state}
    state.update(parsed)
    state.pop("stamp", None)
    try:
        yield
    finally:
        for name in parsed:
            del state[name]
        state.update(before)
        state.pop("stamp", None)


def log(event: str) -> None:
    """Report compiling, measuring and the like on stderr, if the `log` setting is on."""
    if current.log:
        print(f"rooftile: {event}", file=sys.stderr)
