"""What a tape knows of its regions' contents: who needs them, and whether the host changed them.

NumPy tells nobody of a write, so host memory is fingerprinted. A GPU's is written only by calls
that the tape sees, but it sees none once it has ended. So what is needed of it is copied at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rooftile.gradients.calls import COPIED_AT_ONCE, GRADIENT_DTYPES
from rooftile.gradients.fingerprints import MODULUS, fingerprint
from rooftile.gradients.regions import ArrayRegion
from rooftile.runtime import mirrors
from rooftile.runtime.device import Operand

_MUCH_LARGER = 4  # a region of so many times the bytes is not hashed again for a part of it


class SavedContents:
    """A region's contents at one time: the array itself, or a copy. None once they are lost."""

    __slots__ = ("in_place", "view")

    def __init__(self, view: Operand, in_place: bool) -> None:
        self.view: Operand | None = view
        self.in_place = in_place


class OutsideWrite:
    """A step that the tape cannot go back through. Some are only suspected, until `happened`."""

    __slots__ = ("cause", "cleared", "happened", "has_failed", "region", "view")

    def __init__(self, region: ArrayRegion, cause: str, happened: bool = True) -> None:
        self.region, self.cause, self.happened = region, cause, happened
        self.cleared = False  # whether it left only zeros, which need no way back
        self.has_failed = False  # whether it is a launch, whose writes may depend on anything
        self.view: Operand | None = None  # keeps the memory until the suspicion is settled


class _State:
    __slots__ = (
        *("checked_at", "dense", "doubt", "fingerprint", "gets_cleared", "is_made", "is_updated"),
        *("saved", "zeros_seen"),
    )

    def __init__(self) -> None:
        self.fingerprint: int | None = None
        self.checked_at = -1
        self.saved: SavedContents | None = None
        self.dense: Any = None  # a copy that has a gradient, for a broadcast
        self.doubt: OutsideWrite | None = None  # if it was read since its last check
        self.is_made = False  # whether a launch wrote it last
        self.is_updated = False  # whether that launch read it too
        self.gets_cleared = False  # whether the host has set it to zeros
        self.zeros_seen: list[OutsideWrite] = []  # when that would have changed nothing


_BY_THE_HOST = "was changed outside the tape's launches, as by NumPy"
_PERHAPS_CLEARED = "is set to zeros outside the tape's launches, and once held only zeros anyway"


class ContentsWatcher:
    """Each of a step's regions is `read` or `saved`, and then `about_to_write` and `written`."""

    def __init__(self, note: Callable[[OutsideWrite], None]) -> None:
        self._note = note
        self.states: defaultdict[ArrayRegion, _State] = defaultdict(_State)
        self._clock = 0

    def tick(self) -> None:
        """The user's code has run, so earlier checks no longer hold."""
        self._clock += 1

    def read(self, region: ArrayRegion, view: Operand) -> None:
        state = self.states[region]
        if not isinstance(view, np.ndarray):
            return
        if state.checked_at == self._clock and state.fingerprint is not None:
            return
        if state.fingerprint is None:
            for other, theirs in self._fingerprinted(region):
                if _is_much_larger(other, region):
                    self._suspect(other, theirs, other.on_host())
                else:
                    self.check(other)
            state.fingerprint, state.checked_at = fingerprint(view), self._clock
        elif state.is_made and state.saved and state.saved.in_place:
            self._suspect(region, state, view)  # the backward pass must check it in any case
        else:
            self.check(region, view)

    def saved(self, region: ArrayRegion, view: Operand) -> SavedContents:
        """As `read`, for contents that the backward pass needs."""
        state = self.states[region]
        # A sum, such as of forces, is likely to be cleared by the host.
        in_place = isinstance(view, np.ndarray) and not (
            region.allocated <= COPIED_AT_ONCE
            or (state.is_updated and region.nbytes == region.allocated)
        )
        if in_place and state.is_made and state.fingerprint is not None:
            self._suspect(region, state, view)
        else:
            self.read(region, view)
        if state.saved is None:
            kept = view[...] if in_place else mirrors.copy_of(view, region.stretch.device)  # type: ignore[index]
            state.saved = SavedContents(kept, in_place)
        return state.saved

    def about_to_write(self, region: ArrayRegion, view: Operand, replaces: bool) -> list[_State]:
        """Gives the much larger regions around it, which `written` must be told of."""
        state, around = self.states[region], []
        for other, theirs in self._fingerprinted(region):
            if _is_much_larger(other, region) and not (theirs.saved and theirs.saved.in_place):
                around.append(theirs)
            elif not (replaces and region.covers(other)) or theirs.saved or theirs.doubt:
                self.check(other)
        if state.fingerprint is not None:
            if around or not replaces or state.doubt or (state.saved and state.saved.in_place):
                self.check(region, view)
        elif around and isinstance(view, np.ndarray):
            state.fingerprint = fingerprint(view)
        for other in (region, *region.neighbours):
            if theirs := self.states.get(other):  # type: ignore[assignment]
                if (saved := theirs.saved) and saved.in_place and saved.view is not None:
                    alive = other.life() is not None
                    saved.view = (
                        mirrors.copy_of(saved.view, other.stretch.device) if alive else None
                    )
                    saved.in_place = False
                theirs.saved = theirs.dense = None
                if other.dtype != region.dtype and other.dtype in GRADIENT_DTYPES:
                    self._note(OutsideWrite(other, f"was written as {region.dtype} too"))
        for theirs in around:
            assert theirs.fingerprint is not None and state.fingerprint is not None
            theirs.fingerprint -= state.fingerprint
        return around

    def written(
        self, region: ArrayRegion, view: Operand, around: list[_State], updated: bool
    ) -> None:
        state = self.states[region]
        state.is_made, state.is_updated = True, updated
        if not isinstance(view, np.ndarray):
            return
        # Of ints, only what is saved can matter.
        state.fingerprint = fingerprint(view) if around or view.dtype in GRADIENT_DTYPES else None
        for other, theirs in self._fingerprinted(region):
            if theirs in around:
                theirs.fingerprint = (theirs.fingerprint + state.fingerprint) % MODULUS  # type: ignore[operator]
            elif region.covers(other) or (whole := other.on_host()) is None:
                theirs.fingerprint = None
            else:
                theirs.fingerprint = fingerprint(whole)

    def check(self, region: ArrayRegion, view: Operand | None = None) -> None:
        """Compare a region with its fingerprint, and note a step if it has changed."""
        state = self.states.get(region)
        if state is None or state.fingerprint is None or state.checked_at == self._clock:
            return
        state.checked_at, doubt, state.doubt = self._clock, state.doubt, None
        view = region.on_host() if view is None else view
        now = fingerprint(view) if isinstance(view, np.ndarray) else None
        if doubt:
            doubt.happened, doubt.view = now != state.fingerprint, None
        if now == state.fingerprint:
            if now == 0 and state.is_made:
                state.zeros_seen.append(OutsideWrite(region, _PERHAPS_CLEARED, state.gets_cleared))
                self._note(state.zeros_seen[-1])
            return
        if state.saved and state.saved.in_place:
            state.saved.view = None
        state.fingerprint, state.saved, state.dense, state.is_made = now, None, None, False
        self._note(step := OutsideWrite(region, _BY_THE_HOST))
        if now == 0 and not np.count_nonzero(view):  # type: ignore[arg-type]
            step.cleared = state.gets_cleared = True
            while state.zeros_seen:
                state.zeros_seen.pop().happened = True

    def _suspect(self, region: ArrayRegion, state: _State, view: Operand | None) -> None:
        if state.doubt is None and state.checked_at != self._clock:
            state.doubt = OutsideWrite(region, _BY_THE_HOST, happened=False)
            state.doubt.view = view
            self._note(state.doubt)

    def _fingerprinted(self, region: ArrayRegion) -> list[tuple[ArrayRegion, _State]]:
        """Among its neighbours."""
        if not region.neighbours:
            return []
        known = ((other, self.states.get(other)) for other in region.neighbours)
        return [(other, state) for other, state in known if state and state.fingerprint is not None]


def _is_much_larger(whole: ArrayRegion, part: ArrayRegion) -> bool:
    """If so, the part's fingerprint is also a term of the whole's."""
    alike = whole.dtype == part.dtype and (whole.address - part.address) % part.dtype.itemsize == 0
    return alike and whole.covers(part) and whole.nbytes > _MUCH_LARGER * part.nbytes
