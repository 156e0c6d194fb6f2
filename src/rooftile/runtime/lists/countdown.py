"""Lets Python have a turn, once lists have been replayed often enough."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

NEVER = 1 << 62


class Countdown:
    """Each replay of a list that has it takes something off. At 0, no such list applies."""

    def __init__(self, note_list: Callable[[int], None]) -> None:
        """`note_list` is told the length of each such list, which a turn would record again."""
        self.note_list = note_list
        self._left = np.array([NEVER], np.int64)
        self.address: int = self._left.ctypes.data
        self._start = NEVER
        self._ended = False

    @property
    def has_run_out(self) -> bool:
        return bool(self._left[0] <= 0)

    def restart(self, count: int) -> int:
        """Gives how much was taken off since the last start."""
        taken, self._start = self._start - int(self._left[0]), count
        self._left[0] = count
        return taken

    def end(self) -> int:
        """Its lists never apply again, and are dropped."""
        self._ended = True
        return self.restart(0)

    def goes_on(self) -> bool:
        return not self._ended
