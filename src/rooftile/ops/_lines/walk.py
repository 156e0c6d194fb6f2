"""In a kernel: one unit's walk over its share of a line, as a `Spread` deals it out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.ops._arguments import unravel
from rooftile.ops._lines.exponents import is_finite
from rooftile.ops._lines.spread import Spread

State = tuple[Any, ...]  # of vectors
Step = Callable[[State, Any, Any], State]  # (state, place along the line, mask or None)
Merge = Callable[[State, State], State]

# Sums run in blocks of this many terms, and blocks of blocks, which rounds about as pairwise
# summation does.
_BLOCK = 16
_CACHE_LINE = 64


class Product(NamedTuple):
    """A term of a sum, which is fused into it."""

    left: Any
    right: Any


def ravel(index: Sequence[Any], extents: Sequence[Any]) -> Any:
    flat = 0
    for place, extent in zip(index, extents, strict=False):
        flat = flat * extent + place
    return flat


def lanes(width: int) -> Any:
    return rt.i32(rt.vector(range(width)))


def _add(a: State, b: State) -> State:
    return tuple(map(operator.add, a, b))


def _rounding_error(larger: Any, smaller: Any, total: Any) -> Any:
    return rt.where(is_finite(total), smaller - (total - larger), 0)


@rt.struct
class Walk:
    spread: Spread
    place: tuple[Any, ...]  # of the line, or of the first of those side by side
    chunk: Any
    start: Any
    stop: Any
    member: Any  # this unit's place in its team
    live: Any  # false for the spare teams of the last cube, which walk nothing
    mask: Any  # side by side: which of the lines exist

    def load(self, x: Any, at: Any, mask: Any) -> Any:
        line, index = self._find(x, at)
        return line.load(index, self.spread.width, mask)

    def store(self, x: Any, at: Any, values: Any, mask: Any) -> None:
        line, index = self._find(x, at)
        line.store(index, values, mask)

    def _find(self, x: Any, at: Any) -> tuple[Any, Any]:
        if self.spread.across:
            return x[self.place[:-1]].T, (at, self.place[-1])
        return x[self.place], at

    def load_common(self, x: Any, at: Any, mask: Any) -> Any:
        """From the one line `x`, which goes with all the others."""
        return x[at] if self.spread.across else x.load(at, self.spread.width, mask)

    def prefetch(self, x: Any, at: Any) -> None:
        if self.spread.prefetch:
            for offset in rt.unroll(range(0, self.spread.width, _CACHE_LINE // x.dtype.itemsize)):
                x._prefetch((*self.place[:-1], self.place[-1] + 1, at + offset))

    def get(self, x: Any) -> Any:
        """From an array with an element for each line."""
        place = self.place[-x.ndim :]
        return x.load(place, self.spread.width, self.mask) if self.spread.across else x[place]

    def put(self, x: Any, value: Any) -> None:
        place = self.place[-x.ndim :]
        if self.live and self.member == 0:
            if self.spread.across:
                x.store(place, value, self.mask)
            else:
                x[place] = value

    def for_each_line(self, number: Any) -> Any:
        """`number`, in the form that `get` and `gather` give."""
        return rt.vector(number, self.spread.width) if self.spread.across else number

    def or_else(self, values: Any, mask: Any, neutral: Any) -> Any:
        """`values`, with `neutral` past the end of the line."""
        return values if mask is None or self.spread.across else rt.where(mask, values, neutral)

    def by_plane(self) -> Walk:
        """The same share, which each plane walks whole. It has no barrier, so it suits a branch."""
        team = min(self.spread.team, rt.plane_dim())
        spread = replace(self.spread, team=team, streams=1)
        return replace(self, spread=spread, member=self.member % team)

    def narrowed(self) -> Walk:
        """The same share, a register at a time: a path that is seldom taken compiles sooner so."""
        if self.spread.across:
            return self
        width = min(self.spread.width, max(active().properties.vector_bytes // 4, 1))
        return replace(self, spread=replace(self.spread, width=width))

    def each(self, visit: Callable[[Any, Any], None]) -> None:
        """Call `visit(at, mask)` for each vector. Every walk gives a unit the same ones."""

        def step(state: State, at: Any, mask: Any) -> State:
            visit(at, mask)
            return state

        self.fold((), step)

    def fold(self, start: State, step: Step, merge: Merge | None = None, levels: int = 2) -> State:
        """The state after this unit's vectors, each stream's in order. `merge` adds up blocks."""
        width = 1 if self.spread.across else self.spread.width
        left, streams = (self.stop - self.start) % width, self.spread.streams
        whole = self.stop - left
        part = (whole - self.start) // (streams * width) * width

        def by_turns(state: State, at: Any, mask: Any) -> State:
            for stream in rt.unroll(range(streams)):
                state = step(state, at + stream * part, mask)
            return state

        end = self.start + part if streams > 1 else whole
        state = self._blocks(start, by_turns, merge, self.start, end, levels if merge else 0)
        if streams > 1:
            state = self._blocks(state, step, None, self.start + streams * part, whole, 0)
        if width > 1 and left > 0 and self.member == self.spread.team - 1:
            state = step(state, whole, lanes(width) < rt.i32(left))
        return state

    def _blocks(
        self, zero: State, step: Step, merge: Any, low: Any, high: Any, level: int
    ) -> State:
        width = 1 if self.spread.across else self.spread.width
        size = self.spread.team * width * max(1, _BLOCK**level // self.spread.streams)
        state = zero
        if level == 0:
            for at in range(low + self.member * width, high, size):
                state = step(state, at, self.mask)
        elif level == 2 and merge is _add and not self.spread.span:
            # A line that is never split may have any number of blocks. This is Kahan's sum of them.
            lost = zero
            for at in range(low, high, size):
                block = self._blocks(zero, step, merge, at, min(at + size, high), 1)
                if at == low:
                    state = block
                else:
                    block = _add(block, lost)
                    before, state = state, _add(state, block)
                    lost = tuple(map(_rounding_error, before, block, state))
        else:
            for at in range(low, high, size):
                block = self._blocks(zero, step, merge, at, min(at + size, high), level - 1)
                state = merge(state, block)
        return state

    def gather(self, state: State, merge: Merge) -> State:
        """Merge the states of a line's lanes and units, for them all. Every unit must call it."""
        if self.spread.across:
            return state
        for level in rt.unroll(range(1, self.spread.width.bit_length())):
            half = self.spread.width >> level
            state = merge(tuple(v[:half] for v in state), tuple(v[half:] for v in state))
        team, plane = self.spread.team, rt.plane_dim()
        for bit in rt.unroll(range(min(team, plane).bit_length() - 1)):
            state = merge(state, tuple(rt.plane_shuffle_xor(v, 1 << bit) for v in state))
        if team > plane:
            slots = tuple(rt.shared(self.spread.units // plane, v.dtype) for v in state)
            if rt.lane() == 0:
                for slot, v in zip(slots, state, strict=True):
                    slot[rt.plane_pos()] = v[0]
            rt.sync_cube()
            first = rt.plane_pos() - rt.plane_pos() % (team // plane)
            state = tuple(slot.load(first, 1) for slot in slots)
            for other in range(1, team // plane):
                state = merge(state, tuple(slot.load(first + other, 1) for slot in slots))
        return tuple(v[0] for v in state)

    def total(self, term: Any, combine: Any, identity: Any, rounds: bool = True) -> Any:
        """`term(at, mask)` over the whole team's share, combined. `identity` has its type."""
        return self.totals([term], combine, identity, rounds)[0]

    def totals(self, terms: Sequence[Any], combine: Any, identity: Any, rounds: bool) -> State:
        def merge(a: State, b: State) -> State:
            return tuple([combine(x, y) for x, y in zip(a, b, strict=True)])

        def include(total: Any, term: Any, mask: Any) -> Any:
            if isinstance(term, Product):
                x, y = [self.or_else(factor, mask, 0) for factor in term]
                return rt.fma(x, y, total)
            return combine(total, self.or_else(term, mask, identity))

        def step(state: State, at: Any, mask: Any) -> State:
            pairs = zip(state, [term(at, mask) for term in terms], strict=True)
            return tuple([include(total, term, mask) for total, term in pairs])

        start = (rt.vector(identity, self.spread.width),) * len(terms)
        of_blocks = (_add if combine is operator.add else merge) if rounds else None
        return self.gather(self.fold(start, step, of_blocks), merge)


@rt.function
def walk(shape: tuple[Any, ...], spread: Spread, split: bool = False, nth: int = 0) -> Walk:
    """This unit's `nth` walk, under `spread.launch(shape)`. With `split`, a team takes a chunk."""
    *counts, length = shape
    chunks = rt.cdiv(length, spread.span) if split else 1
    extents = [*counts, chunks]
    if spread.across:
        extents = [*counts[:-1], chunks, rt.cdiv(counts[-1], spread.width)]
    team, member, live = rt.cube_pos(), rt.unit_pos(), True
    if spread.team < spread.units or nth:
        team += nth * rt.cube_count()
        team = team * (spread.units // spread.team) + member // spread.team
        member, live = member % spread.team, team < math.prod(extents)
        team = rt.where(live, team, 0)
    *place, chunk = unravel(team, extents)
    mask = None
    if spread.across:
        place, chunk = [*place[:-1], chunk * spread.width], place[-1]
        if spread.width > 1:
            mask = lanes(spread.width) < rt.i32(min(counts[-1] - place[-1], spread.width))
    start = chunk * spread.span if split else 0
    stop = min(start + spread.span, length) if split else length
    return Walk(spread, tuple(place), chunk, start, rt.where(live, stop, start), member, live, mask)
