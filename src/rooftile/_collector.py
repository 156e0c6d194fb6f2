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
def paused(*, lasting: bool = False) -> Iterator[None]:
    """Where threads overlap, the collector goes on when the first of them is done.

    If what is made is `lasting`, as a module is, it goes straight to the oldest generation.
    """
    global _pausing
    if not gc.isenabled():
        yield
        return
    try:
        _pausing = True
        gc.disable()
        yield
        if lasting and not gc.get_freeze_count():  # or this would thaw what the program has frozen
            gc.freeze()
            gc.unfreeze()
    finally:
        _resume()


def _resume() -> None:
    global _pausing
    if _pausing:
        _pausing = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that paused it may not be in the child
    os.register_at_fork(after_in_child=_resume)
