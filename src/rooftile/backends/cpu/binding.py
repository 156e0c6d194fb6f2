"""LLVM itself, and the lock to hold while using it."""

from __future__ import annotations

import sys
import threading

from rooftile.backends.cpu import room
from rooftile.runtime import forking

if "llvmlite.binding" not in sys.modules:
    room.require(200 << 20, "loading the compiler")

import llvmlite.binding as llvm

__all__ = ["llvm", "lock"]

# LLVM's target machines serve one thread at a time, and a fork must not catch one in use.
lock = forking.hold_across_fork(threading.RLock())
forking.hold_across_fork(llvm.ffi.lib._lock._lock)  # held around each call, Numba's too
