"""Digests of Rooftile's own source, so that stored code never outlives what made it."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from functools import cache

from rooftile import _lazy
from rooftile.runtime import system

_PACKAGE = os.path.dirname(_lazy.__file__)

CODE_GENERATORS = ("ir", "backends")  # these turn a program into machine code
# These make a program.
TRACERS = ("ir", "language", "tile", "ops", "runtime", "tune", "torch/compiler/kernels")

_unedited: dict[tuple[str, ...], tuple[int, bool]] = {}  # with the count of modules at that time


@cache
def _files(folder: str) -> list[str]:
    found: list[str] = []
    for parent, folders, names in os.walk(os.path.join(_PACKAGE, folder)):
        folders[:] = (name for name in folders if name != "__pycache__")
        found += (os.path.join(parent, name) for name in names if name.endswith(".py"))
    return sorted(found)


@cache
def _folder_digest(folder: str) -> bytes:
    total = hashlib.sha256()
    for path in _files(folder):
        with open(path, "rb", buffering=0) as file:
            text = file.read()
        total.update(os.fsencode(f"{path.removeprefix(_PACKAGE)} {len(text)} "))
        total.update(text)
    return total.digest()


def unedited(folders: tuple[str, ...]) -> bool:
    """Whether the files are what this process runs. That can end whenever it loads a module."""
    modules, same = _unedited.get(folders, (0, True))
    if same and modules != len(sys.modules):
        modules = len(sys.modules)
        try:
            changes = system.change_times([path for folder in folders for path in _files(folder)])
        except OSError:
            changes = [time.time()]
        now = time.time()
        same = not any(_lazy.IMPORTED_AT < change <= now for change in changes)
        _unedited[folders] = modules, same
    return same


@cache
def digest(folders: tuple[str, ...]) -> bytes | None:
    """None if the files were edited after Rooftile's import, or can't be read."""
    try:
        found = b"".join(map(_folder_digest, folders))
    except OSError:
        return None
    return found if all(map(_files, folders)) and unedited(folders) else None
