"""The least and the greatest value of an int over a whole launch, as formulas of its sizes.

A formula is a pure op on leaves, in 64 bits. It is exact where its `needs` hold, and no ints in it
have then wrapped. Extremes are given only where some unit is likely to reach them: a test that
fails for no good reason would send the whole launch to the slow copy of its body.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from rooftile.ir.analyses.spans import SIZE_LIMIT
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op
from rooftile.ir.ops import FITS
from rooftile.ir.types import i64, u64

_MAX_DEPTH = 32
_MAX_FACTOR = 1 << 30
_MAX_MAGNITUDE = 1 << 61


class Extremes(NamedTuple):
    """The value is `slope * position`, plus something from `low` to `high`."""

    low: Op
    high: Op
    magnitude: int  # which neither that sum nor its parts exceed
    slope: int = 0
    sources: frozenset[object] = frozenset()  # the counters and the axes that it changes with
    needs: tuple[Op, ...] = ()


class ExtremeFinder:
    """Along `axis`, if there is one, values keep a slope. `spans` holds the first and the last
    position on any axis that is not run from end to end. With `loose`, any bounds will do."""

    def __init__(
        self,
        b: Builder,
        axis: int | None = None,
        spans: dict[int, tuple[Op, Op]] | None = None,
        loose: bool = False,
    ) -> None:
        self._b, self._axis, self._spans, self._loose = b, axis, spans or {}, loose
        self._known: dict[Op, Extremes | None] = {}

    def of(self, op: Op, depth: int = _MAX_DEPTH) -> Extremes | None:
        if op not in self._known:
            usable = depth and op.dtype.is_int and op.dtype is not u64 and not op.type.width
            found = self._find(op, depth - 1) if usable else None
            small = found and found.magnitude < _MAX_MAGNITUDE
            self._known[op] = self._unwrapped(op, found) if found and small else None
        return self._known[op]

    def proof(self, test: Op) -> tuple[Op, ...] | None:
        """What must hold for a bool to be true in every unit."""
        b = self._b
        if test.kind == "and":
            left, right = map(self.proof, test.args)
            return None if left is None or right is None else left + right
        if test.kind in FITS:
            result = self.of(Op(FITS[test.kind], test.args[0].type, test.args))
            return result and result.needs
        if test.kind == "cast":  # that a divisor is not 0
            divisor = self.of(test.args[0])
            usable = divisor and not divisor.sources
            return (
                (*divisor.needs, b.apply("lt", b.index(0), divisor.low))
                if divisor and usable
                else None
            )
        if test.kind not in ("lt", "le", "in_range"):
            return None
        x, y = map(self.of, test.args)
        if not x or not y or x.slope or y.slope or (x.sources and y.sources):
            return None
        below = b.apply("le" if test.kind == "le" else "lt", x.high, y.low)
        above = (b.apply("le", b.index(0), x.low),) * (test.kind == "in_range")
        return *x.needs, *y.needs, below, *above

    def last_position(self, axis: int) -> Op:
        return self._b.apply("sub", self._b.leaf("grid", axis), self._b.index(1))

    def _unwrapped(self, op: Op, x: Extremes) -> Extremes:
        b, (least, greatest) = self._b, op.dtype.bounds
        if op.dtype is i64 or op.kind in ("const", "arg"):
            return x
        low, high = x.low, x.high
        if x.slope and self._axis is not None:
            reach = b.apply("mul", self.last_position(self._axis), b.index(x.slope))
            high = b.apply("add", high, reach) if x.slope > 0 else high
            low = b.apply("add", low, reach) if x.slope < 0 else low
        fits = b.apply("le", b.index(least), low), b.apply("le", high, b.index(greatest))
        return x._replace(needs=x.needs + fits)

    def _find(self, op: Op, depth: int) -> Extremes | None:
        if not op.args:
            return self._leaf(op)
        if op.kind == "mod":
            return self._remainder(op, depth)
        if op.kind not in ("add", "sub", "neg", "mul", "min", "max", "floordiv", "cast", "for"):
            return None
        found = [self.of(arg, depth) for arg in op.args]
        args = [arg for arg in found if arg]
        if len(args) < len(found):
            return None
        if op.kind in ("cast", "neg"):
            return args[0] if op.kind == "cast" else self._scaled(args[0], -1)
        x, y = args[:2]
        result = self._counter(op, *args) if op.kind == "for" else self._binary(op.kind, x, y)
        return result and result._replace(
            sources=result.sources | x.sources | y.sources,
            needs=tuple(dict.fromkeys((*x.needs, *y.needs, *result.needs))),
        )

    def _leaf(self, op: Op) -> Extremes | None:
        b = self._b
        if op.kind == "position":
            sources = frozenset([op.attr])
            if op.attr == self._axis:
                return Extremes(b.index(0), b.index(0), SIZE_LIMIT, 1, sources)
            first, last = self._spans.get(op.attr) or (b.index(0), self.last_position(op.attr))
            return Extremes(first, last, SIZE_LIMIT, 0, sources)
        if op.kind not in ("const", "arg", "extent", "grid"):
            return None
        value = b.cast(b.leaf(op.kind, op.attr, op.dtype), i64)
        if op.kind == "const":
            return Extremes(value, value, abs(op.attr))
        wide = op.kind == "arg" and op.dtype is i64
        exact = Extremes(value, value, 1 << 63 if wide else min(SIZE_LIMIT, 1 << op.dtype.bits))
        return self._limited(exact, SIZE_LIMIT)

    def _limited(self, x: Extremes, most: int) -> Extremes:
        if x.magnitude <= most:
            return x
        b = self._b
        needs = b.apply("le", b.index(-most), x.low), b.apply("le", x.high, b.index(most))
        return x._replace(magnitude=most, needs=x.needs + needs)

    def _scaled(self, x: Extremes, factor: int) -> Extremes:
        if not x.slope and x.magnitude * abs(factor) >= _MAX_MAGNITUDE:
            x = self._limited(x, _MAX_FACTOR)
        ends = [self._b.apply("mul", end, self._b.index(factor)) for end in (x.low, x.high)]
        low, high = ends if factor >= 0 else ends[::-1]
        return Extremes(low, high, x.magnitude * abs(factor), x.slope * factor, x.sources, x.needs)

    def _binary(self, kind: str, x: Extremes, y: Extremes) -> Extremes | None:
        b = self._b
        if x.sources & y.sources and not self._loose:  # as in `i - j` for a `j` in `range(i)`
            return None
        if kind in ("add", "sub"):
            y = y if kind == "add" else self._scaled(y, -1)
            low, high = b.apply("add", x.low, y.low), b.apply("add", x.high, y.high)
            return Extremes(low, high, x.magnitude + y.magnitude, x.slope + y.slope, needs=y.needs)
        if kind == "mul" and not y.sources and y.low.constant is not None:
            return self._scaled(x, y.low.constant)
        if x.slope or y.slope:
            return None
        if kind in ("min", "max"):
            low, high = b.apply(kind, x.low, y.low), b.apply(kind, x.high, y.high)
            return Extremes(low, high, max(x.magnitude, y.magnitude))
        if kind == "floordiv":
            divisor = b.apply("max", y.low, b.index(1))
            low, high = (self._floor_quotient(end, divisor) for end in (x.low, x.high))
            needs = (b.apply("eq", divisor, y.low),)
            return None if y.sources else Extremes(low, high, x.magnitude, needs=needs)
        x, y = self._limited(x, _MAX_FACTOR), self._limited(y, _MAX_FACTOR)
        corners = [b.apply("mul", p, q) for p in (x.low, x.high) for q in (y.low, y.high)]
        low, high = (self._fold(how, corners) for how in ("min", "max"))
        return Extremes(low, high, x.magnitude * y.magnitude, needs=x.needs + y.needs)

    def _fold(self, kind: str, values: list[Op]) -> Op:
        return reduce(lambda x, y: self._b.apply(kind, x, y), dict.fromkeys(values))

    def _floor_quotient(self, x: Op, divisor: Op) -> Op:
        b = self._b
        sign = b.apply("shr_raw", x, b.index(63))
        return b.apply("xor", b.apply("div_trunc", b.apply("xor", x, sign), divisor), sign)

    def _remainder(self, op: Op, depth: int) -> Extremes | None:
        """By a size, whatever is divided. A constant may well exceed what it divides."""
        b, divisor = self._b, self.of(op.args[1], depth)
        if not divisor or divisor.sources or (op.args[1].constant is not None and not self._loose):
            return None
        high = b.apply("sub", divisor.high, b.index(1))
        needs = *divisor.needs, b.apply("le", b.index(0), high)
        return Extremes(b.index(0), high, divisor.magnitude, 0, frozenset([op]), needs)

    def _counter(self, op: Op, start: Extremes, stop: Extremes, by: Extremes) -> Extremes | None:
        b, step = self._b, op.args[2].constant
        if step is None and start.sources and not (start.slope or stop.sources or by.sources):
            # Units deal a range out among themselves, as in `range(i, n, units)`.
            last = b.apply("max", start.low, b.apply("sub", stop.high, b.index(1)))
            magnitude = max(start.magnitude, stop.magnitude) + 1
            needs = *by.needs, b.apply("lt", b.index(0), by.low)
            return Extremes(start.low, last, magnitude, 0, frozenset([op]), needs)
        if not step or start.slope != stop.slope or abs(step) > _MAX_FACTOR:
            return None
        sign = 1 if step > 0 else -1
        first, end = (start.low, stop.high) if step > 0 else (start.high, stop.low)
        last = b.apply("sub", end, b.index(sign))
        if abs(step) > 1:
            if start.sources:
                return None
            distance = b.apply("mul", b.apply("sub", last, first), b.index(sign))
            steps = self._floor_quotient(distance, b.index(abs(step)))
            last = b.apply("add", first, b.apply("mul", steps, b.index(step)))
        # A loop that never runs asks no more than its first pass would.
        last = b.apply("max" if step > 0 else "min", first, last)
        low, high = (first, last)[::sign]
        magnitude = max(start.magnitude, stop.magnitude) + abs(step)
        return Extremes(low, high, magnitude, start.slope, frozenset([op]))
