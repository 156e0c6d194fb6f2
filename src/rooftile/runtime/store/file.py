"""The store's SQLite file: its format, and opening it so that no state of it is fatal.

Each operation opens its own connection. That costs little beside a compilation, and leaves nothing
to go stale across a fork, between threads, or when the folder is deleted.
"""

from __future__ import annotations

import os
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import TypeVar
from urllib.parse import quote

from rooftile.runtime import forking
from rooftile.runtime.store.entry import COLUMNS, INSERT, Entry

try:
    import sqlite3
except ImportError:  # Python was built where SQLite's headers were missing
    HAS_SQLITE = False
else:
    HAS_SQLITE = True

T = TypeVar("T")

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"Roof")

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS entries (
        kind TEXT NOT NULL, key TEXT NOT NULL, device TEXT NOT NULL, family TEXT NOT NULL,
        label TEXT NOT NULL, used INTEGER NOT NULL, checksum BLOB NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (kind, key))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# In all, until the lock is seen to be free again: one call may use the store dozens of times.
_PATIENCE_SECONDS = 0.14
_UPKEEP_PATIENCE_SECONDS = 10.0

_NO_SQLITE = (
    "This Python was built without sqlite3, so Rooftile has no store: each process compiles and "
    "tunes again. Use a Python that has it."
)

_warned: set[Path | None] = set()
_waited: dict[Path, tuple[float, bool]] = {}  # seconds, and whether a write was among those waiting
# A child forked in mid-operation would inherit SQLite's record of a lock that nobody releases.
_lock = forking.hold_across_fork(threading.RLock())


class Unusable(Exception):
    """Why the store could not do what was asked."""


class Damaged(Unusable):
    """The file was ours, but can't be read any more."""


class Foreign(Damaged):
    """Nothing shows that the file was ever ours."""


class Locked(Unusable):
    """Another process holds the file's lock."""


def open_to_all(path: Path) -> Path | None:
    """The file or folder through which any user could change what the store holds."""
    if os.name != "posix":
        return None
    for file in dict.fromkeys((path, Path(os.path.realpath(path)))):
        owner = os.geteuid()  # of the part below
        for part in (file, *file.parents):
            try:
                status = part.stat()
            except OSError:
                continue
            # Nobody can replace our folder in a sticky one, such as /tmp. Anybody can plant a
            # journal beside the file, though.
            guards = status.st_mode & stat.S_ISVTX and owner in (0, os.geteuid())
            if status.st_mode & stat.S_IWOTH and (part in (file, file.parent) or not guards):
                return part
            owner = status.st_uid
    return None


def is_writable(path: Path) -> bool:
    """Whether an existing store may change. Mode bits count even for root, who can ignore them."""
    # To Windows, a folder's read-only flag says only that it has an icon of its own.
    parts = (path, path.parent) if os.name == "posix" else (path,)
    try:
        return all(
            os.access(part, os.W_OK) and part.stat().st_mode & stat.S_IWUSR for part in parts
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
        raise Foreign("it is not a SQLite file")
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


def uri(path: PurePath) -> str:
    """Unlike `as_uri`, it keeps a network share's server in the path, as SQLite wants it."""
    name = path.as_posix()
    return f"file://{'/' * (not name.startswith('/'))}{quote(os.fsencode(name), safe='/:')}"


def _connect(address: str) -> sqlite3.Connection:
    db = sqlite3.connect(
        address, timeout=0, isolation_level=None, check_same_thread=False, uri=True
    )
    db.text_factory = lambda text: text.decode(errors="replace")
    return db


def _migrate(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    from rooftile.runtime.store.migration import migrated

    old = source.execute(f"SELECT {COLUMNS} FROM entries WHERE kind != 'code' ORDER BY rowid")
    entries = list(migrated(map(Entry._make, old)))
    target.execute("PRAGMA secure_delete = ON")  # format 1 held callers' text
    target.execute("DROP TABLE IF EXISTS entries")
    for statement in _SCHEMA:
        target.execute(statement)
    target.executemany(INSERT, entries)


@lru_cache(maxsize=4)
def _stand_in(path: Path, inode: int, changed: int) -> sqlite3.Connection:
    """A database in memory, which takes the place of a file of format 1 that can't be changed."""
    return _connect(":memory:")


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _run(
    path: Path, action: Callable[[sqlite3.Connection], T], write: bool, locking: bool = True
) -> T | None:
    filled = _is_filled(path)
    if not filled and not write:
        return None
    writable = locking and (not filled or is_writable(path))
    if write and not writable:
        raise Unusable("it is read-only")
    if not filled:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Readers open for writing too, to roll back what a killed writer left.
    mode = "rwc" if write else "rw" if writable else "ro" if locking else "ro&immutable=1"
    with closing(_connect(f"{uri(path)}?mode={mode}")) as db:
        # The rollback journal survives a kill. Only a power cut needs fsync, and that damage is
        # caught like any other.
        db.execute("PRAGMA synchronous = OFF")
        if not filled:
            db.execute("PRAGMA auto_vacuum = FULL")  # so that eviction shrinks the file
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        version = _version(db)
        if version == 1 and not write:
            return _read_format_1(path, db, action, writable)
        if version == 1:
            _migrate(db, db)
        elif version == 0:
            if not write:
                return None
            for statement in _SCHEMA:
                db.execute(statement)
        result = action(db)
        db.execute("COMMIT")
        return result


def _read_format_1(
    path: Path, db: sqlite3.Connection, action: Callable[[sqlite3.Connection], T], writable: bool
) -> T | None:
    status = path.stat()
    copy = _stand_in(path, status.st_ino, status.st_mtime_ns)
    if _version(copy) != FORMAT_VERSION:
        with copy:
            copy.execute("BEGIN")
            _migrate(db, copy)
        db.execute("COMMIT")
        if writable:
            with suppress(sqlite3.OperationalError):  # a lock or a full disk: it stays as it is
                _run(path, lambda _: None, write=True)
    return action(copy)


def _try(
    path: Path, action: Callable[[sqlite3.Connection], T], write: bool, locking: bool = True
) -> T | None:
    if not HAS_SQLITE:
        raise Unusable("this Python was built without sqlite3")
    try:
        with _lock:
            return _run(path, action, write, locking)
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        # Our statements are fixed, so a plain SQL error means that the schema is not our own.
        damage = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
        kind = Locked if code == sqlite3.SQLITE_BUSY else Damaged if code in damage else Unusable
        raise kind(str(error)) from error
    except UnicodeDecodeError as error:
        raise Damaged("its schema is garbled") from error
    except OSError as error:
        if error.errno is None:  # not the system's, but such as a signal handler's TimeoutError
            raise
        raise Unusable(error.strerror) from error


def renew_patience(path: Path) -> None:
    _waited.pop(path, None)


def transact(
    path: Path, action: Callable[[sqlite3.Connection], T], *, write: bool, patient: bool = False
) -> T | None:
    """Run `action` in one transaction, or raise `Unusable`. Reading no store gives None.

    `action` runs again if it meets a lock. Only upkeep, which a user asked for, is `patient`.
    """
    waited, writing = (0.0, False) if patient else _waited.get(path, (0.0, False))
    start = time.monotonic() - waited
    while True:
        try:
            result = _try(path, action, write)
        except Locked:
            if time.monotonic() - start < (
                _UPKEEP_PATIENCE_SECONDS if patient else _PATIENCE_SECONDS
            ):
                time.sleep(0.001)
                continue
            if not patient:
                _waited[path] = _PATIENCE_SECONDS, writing or write
            if write or patient:
                raise
            # A frozen service must still find its winners, and checksums catch a torn entry.
            with suppress(Unusable):
                return _try(path, action, write=False, locking=False)
            return None
        if write or not writing:
            renew_patience(path)
        return result


def attempt(path: Path, action: Callable[[sqlite3.Connection], T], *, write: bool) -> T | None:
    """`transact`, but a failure gives None and one warning, and a damaged store starts afresh.

    Only a write that meets a lock raises, since it can be made later.
    """
    try:
        return transact(path, action, write=write)
    except Locked:
        raise
    except Unusable as problem:
        if not (isinstance(problem, Damaged) and is_writable(path)):
            warn_once(path, f"can't be used: {problem}. Work that it would save is repeated")
            return None
        try:
            aside = discard(path, problem)
        except OSError as error:  # Windows, while another process has it open
            warn_once(path, f"is damaged ({problem}), and can't be removed: {error.strerror}")
            return None
        kept = f". The old file is now {aside}" if aside else ""
        warn_once(path, f"was damaged ({problem}), and starts afresh{kept}")
    with suppress(Unusable):
        return transact(path, action, write=write)
    return None


def discard(path: Path, problem: Damaged) -> str | None:
    """Delete a damaged store, or set aside a file that may be somebody's. Gives its new path."""
    companions = [path.with_name(path.name + suffix) for suffix in ("-journal", "-wal", "-shm")]
    with _lock:
        if not isinstance(problem, Foreign):
            for file in (*companions, path):
                file.unlink(missing_ok=True)
            return None
        handle, aside = tempfile.mkstemp(prefix=f"{path.name}.set-aside-", dir=path.parent)
        os.close(handle)
        try:
            for file in filter(Path.exists, (*companions, path)):
                file.replace(aside + file.name.removeprefix(path.name))
        except OSError:
            os.unlink(aside)
            raise
        return aside


def warn_once(path: Path, what: str) -> None:
    """Once for each store, or once in all if there can be none."""
    with _lock:
        if (about := path if HAS_SQLITE else None) in _warned:
            return
        _warned.add(about)
    text = f"Rooftile's store {path} {what}. ROOFTILE_CACHE_DIR chooses its folder."
    warnings.warn(text if HAS_SQLITE else _NO_SQLITE, RuntimeWarning, stacklevel=2)
