"""Holds Python's collector off while Rooftile imports or compiles.

Both make many objects that live until they end, and each collection would look at them all again,
and now and then at the whole heap. That took an eighth of a first call.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pausing = False


@contextmanager
def paused() -> Iterator[None]:
    """Where threads overlap, the collector goes on when the first of them is done."""
    global _pausing
    if not gc.isenabled():
        yield
        return
    try:
        _pausing = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _pausing
    if _pausing:
        _pausing = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that paused it may not be in the child
    os.register_at_fork(after_in_child=_resume)
