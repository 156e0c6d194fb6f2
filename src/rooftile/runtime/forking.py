"""Keeps a fork from catching another thread half way through our work.

A child has only the thread that forked, so nobody would release what the others held. A fork
therefore waits for their imports and for every lock given to `hold_across_fork`. In the child, the
locks of `lock()` and of our cached properties are free.

`import rooftile` has every fork call `before`, and then `release` or `in_child`.
"""

from __future__ import annotations

import _imp
import functools
import importlib._bootstrap
import sys
import time
from _thread import RLock, get_ident
from weakref import WeakSet

# Imports that we may start. A program's own modules are not waited for, as they may never end.
_PACKAGES = {"rooftile", "numpy", "ml_dtypes", "llvmlite", "platformdirs", "wgpu", "cuda"}
_PATIENCE_SECONDS = 20  # the other thread may itself be waiting for the one that forks

_freed: WeakSet[RLock] = WeakSet()
_awaited: list[RLock] = []
_held: dict[int, list[RLock]] = {}  # by the thread that is forking, with the import lock


def lock() -> RLock:
    """A re-entrant lock that a child finds free. What it guards must be usable at any moment."""
    made = RLock()
    _freed.add(made)
    return made


def hold_across_fork(guard: RLock) -> RLock:
    """Make forks wait for a lock, as for one around a native library. Hold it only briefly."""
    _awaited.append(guard)
    _freed.add(guard)
    return guard


def _others_are_importing() -> bool:
    for name, reference in importlib._bootstrap._module_locks.copy().items():  # type: ignore[attr-defined]
        package, module_lock = name.partition(".")[0], reference()
        if package in _PACKAGES or package in sys.stdlib_module_names:
            if module_lock is not None and module_lock.owner != get_ident():
                return True
    return False


def before() -> None:
    """Takes all the locks or none, since their holders may need each other's."""
    release()  # a reloaded `rooftile` has registered us twice
    had_logging = "logging" in sys.modules
    _wait()
    if not had_logging and (guard := getattr(sys.modules.get("logging"), "_lock", None)):
        guard.acquire()  # it was imported too late to do so, but will release it after the fork


def _wait() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        _imp.acquire_lock()  # no import can start while we hold this
        held = _held[get_ident()] = []
        if not _others_are_importing():
            held.extend(guard for guard in _awaited if guard.acquire(timeout=0.05))
            if len(held) == len(_awaited):
                return
        release()
        time.sleep(0.002)


def release() -> None:
    if (held := _held.pop(get_ident(), None)) is not None:
        for guard in held:
            guard.release()
        _imp.release_lock()


def in_child() -> None:
    release()
    for guard in (*_freed, *_locks_of_cached_properties()):
        if guard.acquire(blocking=False):  # it is free, or this thread's own
            guard.release()
        else:
            guard._at_fork_reinit()  # type: ignore[attr-defined]


def _locks_of_cached_properties() -> list[RLock]:
    """Until Python 3.12, each has one lock for all instances."""
    if sys.version_info >= (3, 12):
        return []
    return [
        member.lock  # type: ignore[attr-defined]
        for name, module in list(sys.modules.items())
        if name.startswith("rooftile.") and module
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == name
        for member in vars(cls).values()
        if type(member) is functools.cached_property
    ]
