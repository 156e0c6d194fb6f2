"""Fails a process that ends with a fault which nobody has been given."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from rooftile.errors import DeviceError, Error
from rooftile.runtime import system

_STATUS = 1
_AFTER_ALL_OTHERS = -1000  # as a priority of multiprocessing's


def check_at_exit(device: str, unraised: Callable[[], Sequence[Error]]) -> None:
    """`unraised` waits for the device, and gives its faults that were never raised."""

    def check(fail: Callable[[], None]) -> None:
        try:
            errors = unraised()
        except DeviceError as error:
            errors = [error]
        if errors:
            more = f"\nOther launches that failed: {len(errors) - 1:,}" * (len(errors) > 1)
            with suppress(OSError, ValueError):  # stderr is closed
                kind = type(errors[0]).__name__
                print(f"{kind} on {device}, at exit: {errors[0]}{more}", file=sys.stderr)
            fail()

    workers = sys.modules.get("multiprocessing")
    if workers and workers.parent_process() and workers.get_start_method(True) != "spawn":
        from multiprocessing.util import Finalize  # a forked worker skips the usual exit

        Finalize(None, check, (_fail_now,), exitpriority=_AFTER_ALL_OTHERS)
    else:
        atexit.register(check, _fail_last)


def _fail_last() -> None:
    """An exit handler cannot set the status, and leaving now would lose what files still buffer.

    So the system is asked to leave with ours, once Python has shut down.
    """
    if not system.exit_last(_STATUS):
        _fail_now()


def _fail_now() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(_STATUS)
