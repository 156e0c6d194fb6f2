"""Lets tests see which planes execute which ops."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rooftile.backends.sim.batch import CUBE, ELEMENT, LANE
from rooftile.backends.sim.groups import Group, Step, Wait
from rooftile.ir.nodes import Op
from rooftile.ir.ops import OPS, Effect


class Executed(NamedTuple):
    op: Op
    planes: frozenset[int]  # those with an active unit, in any cube of the batch


class _Tracing(threading.local):
    events: list[Executed] | None = None


_tracing = _Tracing()


@contextmanager
def trace() -> Iterator[list[Executed]]:
    """Record the ops of this thread's launches, but for arithmetic, slots and control flow."""
    before, events = _tracing.events, list[Executed]()
    _tracing.events = events
    try:
        yield events
    finally:
        _tracing.events = before


def traced(op: Op, step: Step) -> Step:
    if OPS[op.kind].effect is Effect.PURE or op.kind in ("get", "set"):
        return step

    def recording(group: Group) -> Wait | None:
        wait = step(group)
        if wait is None and _tracing.events is not None:
            planes = np.broadcast_to(group.active, group.batch.shape).any((CUBE, LANE, ELEMENT))
            _tracing.events.append(Executed(op, frozenset(np.flatnonzero(planes).tolist())))
        return wait

    return recording
