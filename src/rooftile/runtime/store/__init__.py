"""The store: compiled code, tuning results and ceilings, kept between processes.

It only ever saves work. Whatever goes wrong with it, a lookup misses and a write is dropped.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rooftile.runtime.observe import counters
from rooftile.runtime.settings import current, log
from rooftile.runtime.store import sources
from rooftile.runtime.store.entry import COLUMNS, INSERT, Entry

if TYPE_CHECKING:
    from sqlite3 import Connection

FILE_NAME = "store.sqlite"
KINDS = ("code", "tuning", "ceiling")
SIZE_LIMIT = 512 * 2**20
# Eviction needs only a rough time of last use, so most hits write nothing.
_TOUCH_SECONDS = 3600
_MOST_DEFERRED = 256
_EXIT_PATIENCE_SECONDS = 1.0

Revision = Callable[[dict[str, Any]], dict[str, Any] | None]  # None deletes the entry

# Entries that met a locked store. They go with the next write, or when the process ends.
_deferred: dict[Path, list[Entry]] = {}


@cache
def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("rooftile", appauthor=False)


def location() -> str:
    """The folder of this thread's store."""
    return current.cache_dir or _default_folder()


def file_path() -> Path:
    return Path(location(), FILE_NAME).absolute()


def cached_code(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, or else that of `build()`, which is then stored."""
    if (code := find_code(key)) is None:
        start = time.perf_counter()
        code = build()
        counters["compiled"] += 1
        log(f"compiled {key[:12]} in {(time.perf_counter() - start) * 1e3:.0f} ms")
        keep_code(key, code)
    return code


def find_code(key: str) -> bytes | None:
    if row_key := _code_key(key):
        for entry in _select("kind = 'code' AND key = ?", row_key):
            if entry.key == row_key:
                _touch(entry)
                return entry.value
    return None


def keep_code(key: str, code: bytes) -> None:
    if (row_key := _code_key(key)) and sources.unedited(sources.CODE_GENERATORS):
        _save("code", row_key, code, "", "", "")


def is_read_only() -> bool:
    from rooftile.runtime.store import file as store_file

    return os.path.exists(file_path()) and not store_file.is_writable(file_path())


def _code_key(key: str) -> str | None:
    """None if no code may be loaded or kept."""
    from rooftile.runtime.store import file as store_file

    if exposed := store_file.open_to_all(file_path()):
        store_file.warn_once(
            file_path(),
            f"keeps no code, since every user can write {exposed}. Run `chmod o-w` on that, and "
            "then `rooftile cache clear`",
        )
        return None
    generators = sources.digest(sources.CODE_GENERATORS)
    return hashlib.sha256(generators + _text(key).encode()).hexdigest() if generators else None


def get(kind: str, key: str) -> dict[str, Any] | None:
    key = _text(key)
    for entry in _select("kind = ? AND key = ?", kind, key):
        if (entry.kind, entry.key) == (kind, key):
            _touch(entry)
            return dict(json.loads(entry.value))
    return None


def put(
    kind: str, key: str, value: dict[str, Any], *, device: str, group: str = "", label: str = ""
) -> None:
    """File `value` under `key`, which must tell devices apart: `device` only serves listings."""
    _save(kind, key, json.dumps(value).encode(), device, group, label)


def starting_with(
    kind: str, prefix: str, limit: int, *, touch: bool = False
) -> dict[str, dict[str, Any]]:
    """The values whose keys start with `prefix`: up to `limit` of them, the newest first."""
    within = "kind = ? AND key >= ? AND key < ?"
    some = f"rowid IN (SELECT rowid FROM entries WHERE {within} LIMIT 256) ORDER BY rowid DESC"
    found = _select(f"{some} LIMIT {limit}", kind, prefix, f"{prefix}\x7f")
    for entry in found if touch else ():
        _touch(entry)
    return {e.key: json.loads(e.value) for e in found if e.key.startswith(prefix)}


def around(kind: str, key: str, count: int, ending: str) -> dict[str, dict[str, Any]]:
    """Of the `count` keys on either side of `key`, the values of those with this ending."""
    side = "rowid IN (SELECT rowid FROM entries WHERE kind = ?1 AND key {} ?2 ORDER BY {} LIMIT {})"
    sides = side.format("<", "key DESC", count), side.format(">=", "key", count)
    condition = f"({' OR '.join(sides)}) AND substr(key, length(key) - length(?3) + 1) = ?3"
    return {e.key: json.loads(e.value) for e in _select(condition, kind, key, ending)}


def revise(kind: str, revisions: Mapping[str, Revision]) -> None:
    """Change those of these values that are stored, in one transaction, or else in silence none."""
    from rooftile.runtime.store import file as store_file

    def change(db: Connection) -> None:
        for key, revision in revisions.items():
            place = "FROM entries WHERE kind = ? AND key = ?", (kind, _text(key))
            rows = db.execute(f"SELECT {COLUMNS} {place[0]}", place[1]).fetchall()
            for entry in filter(Entry.is_intact, map(Entry._make, rows)):
                if (value := revision(json.loads(entry.value))) is None:
                    db.execute(f"DELETE {place[0]}", place[1])
                else:
                    db.execute(INSERT, entry._replace(value=json.dumps(value).encode()).signed())

    with suppress(store_file.Unusable, OSError):
        if file_path().exists():
            store_file.transact(file_path(), change, write=True)


def insert(db: Connection, entries: Iterable[Entry]) -> None:
    """Add or replace entries, within the size limit."""
    db.executemany(INSERT, entries)
    if _size(db) > SIZE_LIMIT:
        evict(db, SIZE_LIMIT * 9 // 10)  # with room to spare, so that the next write is cheap


def evict(db: Connection, size: int) -> None:
    """Shrink to `size` bytes, least recently used first. Code goes first: it is quick to redo."""
    order = "SELECT rowid FROM entries ORDER BY kind != 'code', used, rowid"
    for row in db.execute(order).fetchall():
        if _size(db) <= size:
            break
        db.execute("DELETE FROM entries WHERE rowid = ?", row)


def _size(db: Connection) -> int:
    pages, free, page_size = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * page_size


def _text(text: str) -> str:
    """SQLite takes only valid Unicode, and names can come from undecodable paths."""
    return text.encode(errors="backslashreplace").decode()


def _select(condition: str, *values: str) -> list[Entry]:
    from rooftile.runtime.store import file as store_file

    path, sql = file_path(), f"SELECT {COLUMNS} FROM entries WHERE {condition}"
    rows = store_file.attempt(path, lambda db: db.execute(sql, values).fetchall(), write=False)
    intact = [entry for entry in map(Entry._make, rows or ()) if entry.is_intact()]
    if len(intact) < len(rows or ()):
        store_file.warn_once(path, "has a damaged entry, which is ignored")
    return intact


def _save(kind: str, key: str, value: bytes, device: str, group: str, label: str) -> None:
    names = (_text(key), _text(device), _text(group), _text(label))
    _write(file_path(), Entry(kind, *names, int(time.time()), b"", value).signed())


def _write(path: Path, *new: Entry) -> None:
    from rooftile.runtime.store import file as store_file

    entries = [*_deferred.pop(path, ()), *new]
    try:
        store_file.attempt(path, lambda db: insert(db, entries), write=True)
    except store_file.Locked:
        _deferred.setdefault(path, []).extend(entries[-_MOST_DEFERRED:])
        _write_at_exit(os.getpid())


@cache
def _write_at_exit(process: int) -> None:
    """Unlike `atexit`, this also serves a process that `multiprocessing` forked."""
    from multiprocessing.util import Finalize

    Finalize(None, _write_deferred, exitpriority=0)


def _write_deferred() -> None:
    from rooftile.runtime.store import file as store_file

    for path in _deferred.copy():
        deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
        while path in _deferred and time.monotonic() < deadline:
            store_file.renew_patience(path)
            _write(path)
        if _deferred.pop(path, None):
            store_file.warn_once(path, "is locked by another process, so new work was not kept")


def _touch(entry: Entry) -> None:
    from rooftile.runtime.store import file as store_file

    now = int(time.time())
    if now - entry.used < _TOUCH_SECONDS:
        return
    sql = "UPDATE entries SET used = ? WHERE kind = ? AND key = ?"
    with suppress(store_file.Unusable):  # a read-only store serves hits in silence
        store_file.transact(
            file_path(), lambda db: db.execute(sql, (now, entry.kind, entry.key)), write=True
        )
