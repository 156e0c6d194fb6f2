"""Links with LLVM's JITLink, on Linux and macOS.

It fills writable pages, makes them executable instead, and clears the instruction cache for them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rooftile.backends.cpu.binding import llvm, lock
from rooftile.errors import DeviceError, InternalError
from rooftile.runtime import room

# LLVM frees a library's code, but keeps its records until the session that linked it ends.
_LIBRARIES_PER_SESSION = 64
_ROOM_BYTES = 2 << 20


class _Session:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # JITLink keeps an object's sections together, as the small code model needs.
        self.jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self.linked = self.loaded = 0

    def close_if_spent(self) -> None:
        if self.linked == _LIBRARIES_PER_SESSION and not self.loaded:
            self.jit.close()


_session: _Session | None = None
_dropped: deque[tuple[_Session, Any]] = deque()


def load(
    objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]
) -> tuple[dict[str, int], Callable[[], None]]:
    """The addresses of `exports`, and a function that unloads them."""
    global _session
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with lock:
        _unload_dropped()
        room.require(_ROOM_BYTES + 8 * sum(map(len, objects)), "loading a kernel")
        if _session is None or _session.linked == _LIBRARIES_PER_SESSION:
            _session = _Session()
        session = _session
        session.loaded += 1  # first, or a collection in between could find the session spent
        session.linked += 1
        try:
            tracker = builder.link(session.jit, f"rooftile{session.linked}")
        except RuntimeError as error:
            session.loaded -= 1
            _require_executable_memory()
            raise InternalError(f"generated code did not link: {error}") from None
        return {name: tracker[name] for name in exports}, partial(_drop, session, tracker)


def _require_executable_memory() -> None:
    try:
        llvm.check_jit_execution()
    except OSError as error:  # as under SELinux's `deny_execmem`
        raise DeviceError(
            f"the system forbids this process to run generated code: {error}"
        ) from None


def _drop(session: _Session, tracker: Any) -> None:
    """The collector calls this on any thread, which must not wait for another's compilation."""
    _dropped.append((session, tracker))
    if lock.acquire(blocking=False):
        try:
            _unload_dropped()
        finally:
            lock.release()


def _unload_dropped() -> None:
    while _dropped:
        session, tracker = _dropped.popleft()
        tracker.close()
        session.loaded -= 1
        session.close_if_spent()
