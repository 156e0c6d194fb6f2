"""Loads objects into the process, and unloads those that nothing refers to."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence

if sys.platform == "win32":
    from rooftile.backends.cpu.coff import load
else:
    from rooftile.backends.cpu.jitlink import load


class Library:
    """Its addresses are valid for as long as it lives."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self.addresses = addresses


def link(objects: Sequence[bytes], exports: Iterable[str], imports: Mapping[str, int]) -> Library:
    addresses, unload = load(objects, list(exports), imports)
    library = Library(addresses)
    # Not at exit, when a daemon thread may still be running the code.
    weakref.finalize(library, unload).atexit = False
    return library
