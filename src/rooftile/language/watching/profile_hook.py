"""Borrows this thread's profile hook, and gives it back to whichever profiler had it.

`sys.setprofile(sys.getprofile())` would not do: the hook of cProfile, yappi or torch's profiler is
a C function, which only the thread's state holds.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from rooftile.runtime import forking

_POINTER = ctypes.c_void_p
_thread_state = ctypes.PYFUNCTYPE(_POINTER)(("PyThreadState_Get", ctypes.pythonapi))
_set_hook = ctypes.PYFUNCTYPE(None, _POINTER, _POINTER)(("PyEval_SetProfile", ctypes.pythonapi))
# The state begins with, among others: c_profilefunc, c_tracefunc, c_profileobj.
_Head = _POINTER * 24
_switching = forking.lock()  # without the GIL a switch stops every thread, so one goes at a time


def call_with_hook(hook: Callable[[FrameType, str, Any], None], function: Callable[[], Any]) -> Any:
    """A profiler sees nothing of the call, and each of its own calls still gets its return."""
    state = _Head.from_address(_thread_state())
    before, profiler = state[:], sys.getprofile()
    with _switching:
        _set_hook(None, None)  # unlike `sys.setprofile`, this is no event
        sys.setprofile(hook)
    at = state[:].index(id(hook))
    try:
        return function()
    finally:
        with _switching:
            _set_hook(before[at - 2], before[at])
        del profiler  # which kept `before[at]` alive
