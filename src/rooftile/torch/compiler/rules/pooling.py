"""Pooling: a reduction of a view that has an axis for each side of the window."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.rules.pointwise import greater
from rooftile.torch.compiler.rules.reductions import widened
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need
from rooftile.torch.compiler.rules.views import padded
from rooftile.torch.compiler.sizes import Extents, is_fixed
from rooftile.torch.compiler.terms import ElementTerm

_FEW_TAPS = 16  # up to here a window is unrolled, and fuses with what follows

Ints = Sequence[int]


class _Windows:
    def __init__(
        self, rank: int, counts: Extents, taps: Ints, step: Ints, padding: Ints, spacing: Ints
    ) -> None:
        given = [[x] if isinstance(x, int) else x for x in (taps, step or taps, padding, spacing)]
        need(all(map(is_fixed, given)), "its window varies from call to call")
        self.taps, self.step, self.padding, self.spacing = ([*x] * (rank // len(x)) for x in given)
        self.rank, self.counts = rank, counts[-rank:]

    def pooled(self, b: Lowerer, x: Lazy, how: str, fill: float, overhangs: bool) -> Lazy:
        """With `overhangs`, the last window may pass the padding by less than a step."""
        first = x.ndim - self.rank
        for at, width in enumerate(self.padding):
            x = padded(b, x, first + at, width, width + overhangs * (self.step[at] - 1), fill)
        b.share(x, range(x.ndim))
        sides = zip(self.counts, self.step, self.taps, self.spacing, strict=True)
        for axis, side in enumerate(sides, first):
            x = b.view(x, lambda view: view.windowed(axis, *side))  # noqa: B023
        x, shape = widened(b, x), x.shape[: -self.rank]
        if math.prod(self.taps) > _FEW_TAPS:
            return b.reshape(b.reduce(x, how, range(len(shape), x.ndim)), shape)
        taps = []
        for place in itertools.product(*map(range, self.taps)):
            tap = x
            for axis, at in enumerate(place, len(shape)):
                tap = b.slice(tap, axis, at, 1)
            taps.append(b.reshape(tap, shape))
        return b.map(
            lambda *terms: reduce(ElementTerm.__add__ if how == "sum" else greater, terms), *taps
        )


def _max_pool(
    rank: int,
    b: Lowerer,
    x: Lazy,
    taps: Ints,
    step: Ints = (),
    padding: Ints = (0,),
    spacing: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Lazy | None]:
    need(b.wants_only_first(), "the places of its maxima are used")
    need(x.dtype.is_float, "it is lowered only for floats")
    windows = _Windows(rank, b.result.shape, taps, step, padding, spacing)
    return [b.cast(windows.pooled(b, x, "max", -math.inf, ceil_mode), x.dtype), None]


def _average_pool(
    rank: int,
    b: Lowerer,
    x: Lazy,
    taps: Ints,
    step: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Lazy:
    need(x.dtype.is_float, "it is lowered only for floats")
    windows = _Windows(rank, b.result.shape, taps, step, padding, (1,))
    sums = windows.pooled(b, x, "sum", 0, ceil_mode)
    if divisor is not None or not (ceil_mode or (any(windows.padding) and not counts_padding)):
        counts = b.full((), divisor or math.prod(windows.taps), sums.dtype)
    else:
        extents = x.shape[-rank:]
        if counts_padding:
            extents = tuple(n + 2 * p for n, p in zip(extents, windows.padding, strict=True))
            windows.padding = [0] * rank
        counts = windows.pooled(b, b.full(extents, 1, sums.dtype), "sum", 0, ceil_mode)
    return b.map(lambda total, count: (total / count).to(x.dtype), sums, counts)


def _adaptive_pool(rank: int, b: Lowerer, x: Lazy, _: Any) -> Lazy:
    pairs = list(zip(x.shape[-rank:], b.result.shape[-rank:], strict=True))
    need(all(is_fixed(pair) and pair[0] % pair[1] == 0 for pair in pairs), "its windows differ")
    return _average_pool(rank, b, x, [given // wanted for given, wanted in pairs])


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, _rank))
