"""Tells a candidate's own failure from an exception that says nothing about the candidate."""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from traceback import walk_tb
from types import FrameType

from rooftile.errors import DeviceError
from rooftile.runtime.store.keys import WITHHELD
from rooftile.runtime.system import free_memory

_SMALL_BYTES = 1 << 24  # not worth asking the system about
_NO_MEMORY = re.compile(r"out.of.memory|allocate memory", re.IGNORECASE)


class Interrupted(BaseException):
    """Carries a signal handler's exception past the code that catches a candidate's."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _chain(error: BaseException | None, ambient: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error is not ambient and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler is called with a signal's number, and the frame that it is called from."""
    held = list(frame.f_locals.values())
    held += [item for value in held if type(value) is tuple and len(value) < 8 for item in value]
    given_its_caller = frame.f_back is not None and any(value is frame.f_back for value in held)
    return given_its_caller and any(isinstance(value, int) for value in held)


def _came_from_a_handler(error: BaseException, past: int) -> bool:
    steps = islice(walk_tb(error.__traceback__), past, None)
    return any(_is_signal_handler(frame) for frame, _ in steps)


@contextmanager
def interruptible() -> Iterator[None]:
    """Around users' code: what a signal handler raises in there leaves as `Interrupted`."""
    ambient = sys.exception()
    try:
        yield
    except Exception as error:
        for link in _chain(error, ambient):
            if _came_from_a_handler(link, past=2 * (link is error)):  # our own frames
                raise Interrupted(link) from None
        raise


def is_fatal(error: BaseException | None) -> bool:
    """Whether the device can run nothing more."""
    return isinstance(error, DeviceError) and getattr(error, "fatal", False)


def is_shortage(error: BaseException | None) -> bool:
    """Whether memory ran out, which may not happen next time."""
    if isinstance(error, DeviceError | RuntimeError) and _NO_MEMORY.search(str(error)):
        return True  # ours, or torch's
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or (error is not None and is_shortage(error.__cause__))


def require_room(nbytes: int) -> None:
    """In a container an allocation succeeds, and the process is killed later. So ask first."""
    if nbytes > _SMALL_BYTES and nbytes > 0.8 * free_memory():
        raise MemoryError(f"no room for {nbytes:,} bytes")


def authors_words(error: BaseException) -> str:
    """The message, less each word that the raising code does not spell out, but small numbers."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)][-1:]
    texts = (c for frame in frames for c in frame.f_code.co_consts if isinstance(c, str))
    known = {word for text in texts for word in text.split()}
    words = str(error).split()
    return " ".join(w if w in known or re.fullmatch(r"\d{1,3}", w) else WITHHELD for w in words)
