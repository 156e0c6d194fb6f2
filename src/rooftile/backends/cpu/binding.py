"""LLVM itself, the lock to hold while using it, and the memory that llvmlite forgets to free."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rooftile.runtime import forking, room, system

if "llvmlite.binding" not in sys.modules:
    room.require(170 << 20, "loading the compiler's code", read_only=True)
    room.require(8 << 20, "loading the compiler")

import llvmlite
import llvmlite.binding as llvm

__all__ = ["in_given_order", "llvm", "lock", "pass_builder", "pass_manager"]

# LLVM's target machines serve one thread at a time, and a fork must not catch one in use.
lock = forking.hold_across_fork(threading.RLock())
forking.hold_across_fork(llvm.ffi.lib._lock._lock)  # held around each call, Numba's too

# A pass builder's 1.5 KB of callbacks outlive it. This is the word of it that points to them, in
# each build of llvmlite in which we have looked.
_CALLBACKS_WORD = {("0.50.0", "wheel", "linux", "x86_64"): 12}.get(
    (llvmlite.__version__, llvm.package_format, sys.platform, system.processor())
)


@contextmanager
def pass_builder(target: Any, options: Any) -> Iterator[Any]:
    with llvm.create_pass_builder(target, options) as builder:
        words = ctypes.cast(builder._ptr, ctypes.POINTER(ctypes.c_void_p))
        callbacks = words[_CALLBACKS_WORD] if _CALLBACKS_WORD else None
        yield builder
    if callbacks:
        ctypes.pythonapi.free(ctypes.c_void_p(callbacks))


@contextmanager
def in_given_order() -> Iterator[None]:
    """Machine code made in here is not reordered before it gets its registers.

    The switch is one for the process, so other users of LLVM, such as Numba, wait meanwhile.
    """
    with llvm.ffi.lib._lock._lock:
        try:
            llvm.set_option("", "-enable-misched=false")
            yield
        finally:
            llvm.set_option("", "-enable-misched=true")


@contextmanager
def pass_manager(builder: Any, names: Sequence[str] | None) -> Iterator[Any]:
    """With the passes of these names, or else with the builder's."""
    passes = llvm.create_new_module_pass_manager() if names else builder.getModulePassManager()
    try:
        for name in names or ():
            getattr(passes, f"add_{name}_pass")()
        yield passes
    finally:  # its own `close` finds another base's `_dispose`, which does nothing
        llvm.NewPassManager._dispose(passes)
        passes.detach()
