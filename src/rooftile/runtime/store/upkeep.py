"""Listing, merging, pruning and clearing the store. These are asked for, so a failure is raised."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from rooftile.errors import Error
from rooftile.runtime import store
from rooftile.runtime.store import file as store_file
from rooftile.runtime.store.entry import COLUMNS, Entry

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")


def _transact(action: Callable[[Connection], T], *, write: bool) -> T | None:
    path = store.file_path()
    try:
        return store_file.transact(path, action, write=write, patient=True)
    except store_file.Damaged as problem:
        raise Error(
            f"the store {path} is damaged ({problem}): `rooftile cache clear` starts it afresh"
        ) from None
    except store_file.Unusable as problem:
        raise Error(f"the store {path} can't be used: {problem}") from None


def entries(kinds: Iterable[str] = store.KINDS) -> list[Entry]:
    """The intact entries of these kinds."""
    sql = f"SELECT {COLUMNS} FROM entries WHERE kind = ? ORDER BY rowid"
    rows = _transact(lambda db: [r for kind in kinds for r in db.execute(sql, [kind])], write=False)
    return [entry for entry in map(Entry._make, rows or ()) if entry.is_intact()]


def merge(incoming: Iterable[Entry]) -> None:
    """Add another store's entries. Keys name their device, so only like results are replaced."""
    intact = list(filter(Entry.is_intact, incoming))
    _transact(lambda db: store.insert(db, intact), write=True)


def require_writable() -> None:
    """Refuse now a store that would later drop the results."""
    store_file.attempt(store.file_path(), lambda db: None, write=False)  # renews a damaged one
    merge([])


def prune(*, unused_seconds: float | None = None, size: int | None = None) -> int:
    """Drop entries unused for so long, then shrink to `size` bytes. Gives how many went."""

    def drop(db: Connection) -> int:
        before = db.total_changes  # a migration's
        if unused_seconds is not None:
            db.execute("DELETE FROM entries WHERE used < ?", [time.time() - unused_seconds])
        if size is not None:
            store.evict(db, size)
        return db.total_changes - before

    return (_transact(drop, write=True) or 0) if store.file_path().exists() else 0


def clear() -> None:
    """Empty the store. Other processes may be using it, so the file stays unless it is damaged."""
    path = store.file_path()
    if not path.exists():
        return
    try:
        store_file.transact(
            path, lambda db: db.execute("DELETE FROM entries"), write=True, patient=True
        )
    except store_file.Unusable as problem:
        if not (isinstance(problem, store_file.Damaged) and store_file.is_writable(path)):
            raise Error(f"the store {path} can't be cleared: {problem}") from None
        try:
            store_file.discard(path, problem)
        except OSError as error:
            raise Error(f"the store {path} can't be cleared: {error.strerror}") from None
