"""Switches off the rules that shorten a tuning, so that benchmarks can show what each saves."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Disabled(threading.local):
    rules: frozenset[str] = frozenset()


disabled = _Disabled()


@contextmanager
def without(*rules: str) -> Iterator[None]:
    assert set(rules) <= {"bound", "patience", "neighbours", "budget"}
    before, disabled.rules = disabled.rules, frozenset(rules)
    try:
        yield
    finally:
        disabled.rules = before
