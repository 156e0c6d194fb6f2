"""The store's SQLite file: its format, and opening it so that no state of it is fatal.

Each operation opens its own connection. That costs little beside a compilation, and leaves nothing
to go stale across a fork, between threads, or when the folder is deleted.
"""

from __future__ import annotations

import os
import sqlite3
import stat
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"Roof")

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS entries (
        kind TEXT NOT NULL, key TEXT NOT NULL, device TEXT NOT NULL, family TEXT NOT NULL,
        label TEXT NOT NULL, used INTEGER NOT NULL, checksum BLOB NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (kind, key))""",
    "CREATE INDEX IF NOT EXISTS by_family ON entries (kind, device, family)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
# Our statements are fixed, so a plain SQL error means that the schema is not the one we wrote.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

_warned: set[Path] = set()
# A child forked in mid-operation would inherit SQLite's record of a lock that nobody releases.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):

    def _renew_lock() -> None:
        global _lock
        _lock = threading.RLock()

    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )


class Unusable(Exception):
    """Why the store could not do what was asked."""


class Damaged(Unusable):
    """The file was ours, but can't be read any more."""


def is_writable(path: Path) -> bool:
    """Whether an existing store may change. Mode bits count even for root, who can ignore them."""
    try:
        return all(
            os.access(part, os.W_OK) and part.stat().st_mode & stat.S_IWUSR
            for part in (path, path.parent)
        )
    except OSError:
        return False


def _is_filled(path: Path) -> bool:
    """Read the header by hand: SQLite may write to a file that it opens, or beside it."""
    try:
        with path.open("rb") as file:
            header = file.read(100)
    except FileNotFoundError:
        return False
    if not header:
        return False
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise Damaged("it is not a SQLite file")
    # Setting auto_vacuum writes a first page before the schema exists, and so before it is signed.
    if not any(header[40:44] + header[60:64] + header[68:72]):
        return False
    if int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise Unusable("it is another program's database, and is left untouched")
    if (version := int.from_bytes(header[60:64])) > FORMAT_VERSION:
        raise Unusable(
            f"it has format {version}, from a newer Rooftile (this one reads format "
            f"{FORMAT_VERSION}), and is left untouched"
        )
    return True


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    # Once a store has failed, perhaps locked by a stopped process, don't wait for it every time.
    patience = 0.2 if path in _warned else 10.0
    address = f"{path.as_uri()}?mode={mode}"
    db = sqlite3.connect(address, timeout=patience, isolation_level=None, uri=True)
    db.text_factory = lambda text: text.decode(errors="replace")
    return db


def _run(path: Path, action: Callable[[sqlite3.Connection], T], write: bool) -> T | None:
    filled = _is_filled(path)
    if not filled and not write:
        return None
    writable = not filled or is_writable(path)
    if write and not writable:
        raise Unusable("it is read-only")
    if not filled:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Readers open for writing too, to roll back what a killed writer left.
    with closing(_connect(path, "rwc" if write else "rw" if writable else "ro")) as db:
        # The rollback journal survives a kill. Only a power cut needs fsync, and that damage is
        # caught like any other.
        db.execute("PRAGMA synchronous = OFF")
        if not filled:
            db.execute("PRAGMA auto_vacuum = FULL")  # so that eviction shrinks the file
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if db.execute("PRAGMA user_version").fetchone() == (0,):
            if not write:
                return None
            for statement in _SCHEMA:
                db.execute(statement)
        result = action(db)
        db.execute("COMMIT")
        return result


def transact(path: Path, action: Callable[[sqlite3.Connection], T], *, write: bool) -> T | None:
    """Run `action` in one transaction, or raise `Unusable`. Reading no store gives None."""
    try:
        with _lock:
            return _run(path, action, write)
    except sqlite3.Error as error:
        damaged = (getattr(error, "sqlite_errorcode", 0) & 0xFF) in _DAMAGE
        raise (Damaged if damaged else Unusable)(str(error)) from error
    except UnicodeDecodeError as error:
        raise Damaged("its schema is garbled") from error
    except OSError as error:
        raise Unusable(error.strerror or str(error)) from error


def attempt(path: Path, action: Callable[[sqlite3.Connection], T], *, write: bool) -> T | None:
    """`transact`, but a failure gives None and one warning, and a damaged store starts afresh."""
    try:
        return transact(path, action, write=write)
    except Unusable as problem:
        if not (isinstance(problem, Damaged) and is_writable(path)):
            warn_once(path, f"can't be used: {problem}. Work that it would save is repeated")
            return None
        with suppress(OSError):
            remove(path)
        warn_once(path, f"was damaged ({problem}), and starts afresh")
    with suppress(Unusable):
        return transact(path, action, write=write)
    return None


def remove(path: Path) -> None:
    with _lock:
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def warn_once(path: Path, what: str) -> None:
    with _lock:
        if path in _warned:
            return
        _warned.add(path)
    warnings.warn(
        f"Rooftile's store {path} {what}. ROOFTILE_CACHE_DIR chooses its folder.",
        RuntimeWarning,
        stacklevel=2,
    )
