"""Notices that a trace drew from a random generator, by its state: most draw in C, unseen."""

from __future__ import annotations

import pickle
import random
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from rooftile.ir.messages import Site
from rooftile.language.core.trace import Trace

_IDLE_SECONDS = 0.02


def is_generator(x: Any) -> bool:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    classes = [getattr(numpy, name, ()) for name in ("RandomState", "Generator", "BitGenerator")]
    return isinstance(x, (random.Random, getattr(torch, "Generator", ()), *classes))


def _global_generators() -> Iterator[Any]:
    yield random.random.__self__  # type: ignore[attr-defined]
    if draw := getattr(sys.modules.get("numpy.random"), "random", None):  # slow to import
        yield draw.__self__
    torch = sys.modules.get("torch")
    if hasattr(torch, "default_generator"):
        yield torch.default_generator  # type: ignore[union-attr]
        yield from torch.cuda.default_generators  # type: ignore[union-attr]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))


class Draws:
    """The generators that a kernel may draw from, over its traces."""

    def __init__(self) -> None:
        self._generators = {id(g): g for g in _global_generators()}
        self._before: dict[int, Any] = {}
        self.suspects: list[Any] = []  # those that the last trace changed
        self.site = Site(())  # where one of them changed next

    def __contains__(self, generator: Any) -> bool:
        return id(generator) in self._generators

    def start(self) -> None:
        self._before = {key: _state(g) for key, g in self._generators.items()}
        self.site = Site(())

    def _changed(self, generators: Iterable[Any]) -> list[Any]:
        return [g for g in generators if _state(g) != self._before[id(g)]]

    def locate(self, trace: Trace, frame: FrameType) -> None:
        if not self.site.frames and self._changed(self.suspects):
            self.site = trace.site(frame)

    def recurred(self) -> bool:
        """Whether a generator changed in the trace that has just ended, and in the one before.

        One change proves nothing: the code may seed first, or keep what it drew in a cache.
        """
        earlier, self.suspects = self.suspects, self._changed(self._generators.values())
        again = [g for g in self.suspects if any(g is suspect for suspect in earlier)]
        return bool(again) and not self._drawn_elsewhere(again)

    def add(self, reached: Iterable[Any]) -> bool:
        """True if the last trace could have drawn from one of these unseen."""
        found = (*_global_generators(), *filter(is_generator, reached))
        new = {id(g): g for g in found if g not in self}
        self._generators.update(new)
        return bool(new)

    def _drawn_elsewhere(self, generators: list[Any]) -> bool:
        if threading.active_count() == 1:
            return False
        before = list(map(_state, generators))
        time.sleep(_IDLE_SECONDS)
        return all(_state(g) != state for g, state in zip(generators, before, strict=True))
