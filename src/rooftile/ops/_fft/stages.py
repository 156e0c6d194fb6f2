"""The transform of lines that lie in a cube's own memory, by Stockham's algorithm.

Each stage takes one factor of the length, and moves the points from one *slot* of that memory to
another, so that they end in their natural order. The factors are found at run time, so one kernel
serves every length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

import rooftile as rt
from rooftile.ops._fft.butterflies import butterfly, even_points, odd_points
from rooftile.ops._fft.roots import Parts, root_at

# The rows of a length's tables. Only a padded length has the second and the third.
ROOTS, CHIRP, RESPONSE = range(3)

# What is done for a real line, besides its transform: from or to its pairs, or its single points.
COMPLEX, OF_PAIRS, OF_REALS, TO_PAIRS, TO_REALS = range(5)


Slots = tuple[int, int]


class LineSpace(Protocol):
    """A cube's memory, and this unit's share of the work in it. A slot is its first point."""

    def get(self, slot: int, point: int) -> Parts:
        """That point of each line that this unit works on."""

    def put(self, slot: int, point: int, value: Parts) -> None: ...

    def zero(self) -> Parts: ...

    def index(self, number: int) -> int:
        """A `u32`, in the type of its slots and points."""

    def points(self, count: int) -> Iterable[int]:
        """This unit's share of `range(count)`."""

    def butterflies(self, count: int, span: int) -> Iterable[tuple[int, int]]:
        """The same, each with the multiple of `span` that is at or below it."""

    def parts(self, count: int, parts: int, span: int) -> Iterable[tuple[int, int, int]]:
        """The same, for each of `range(parts)`."""

    def wait(self) -> None:
        """For the rest of the cube."""

    def fetch(self, done: int, count: int) -> None:
        """A hint that the stages have been through `done` points, and now take `count` more."""


@rt.struct
class LineLengths:
    length: int
    padded: int  # see `lengths.padded`
    table: int  # the first row of its tables


@rt.function
def transform(
    space: LineSpace, tables: rt.Tensor, line: LineLengths, real: int, slots: Slots
) -> Slots:
    """Transform the lines in `slots[0]`, which have zeros up to their padded length.

    Gives the slots again, with that of the result first. An inverse is the conjugate of the
    transform of the conjugates, which the caller takes. For the pairs of a real line, the
    last row of `tables` has the roots of its whole length.
    """
    (source, spare), length = slots, line.length
    if real == TO_PAIRS:
        _untangle(space, tables[-1], source, length, inverse=True)
    elif real == TO_REALS:
        _mirror(space, source, length)

    # Bluestein's algorithm: between two products with a chirp, a transform is a convolution.
    rounds, done = 1 if line.padded == length else 3, 0
    for number in rt.unroll(range(rounds), by=1):
        if rounds > 1:
            factors = tables[line.table + (RESPONSE if number == 1 else CHIRP)]
            sign = tables.dtype(1 if number == 0 else -1)
            for k in space.points(line.padded if number == 1 else length):
                value = space.get(source, k)
                space.put(source, k, Parts(value.real, value.imag * sign) * root_at(factors, k))
            space.wait()
        if number < 2:
            roots = tables[line.table + ROOTS]
            source, spare, done = _stages(space, roots, line.padded, source, spare, done)

    if real == OF_PAIRS:
        _untangle(space, tables[-1], source, length, inverse=False)
    elif real == OF_REALS and rounds > 1:
        _fold(space, source, length)
    return source, spare


@rt.function
def _mirror(space: LineSpace, slot: int, length: int) -> None:
    """From the first half of a real line's spectrum, all of it."""
    for k in space.points((length >> 1) + 1):
        value, image = space.get(slot, k), _wrapped(length - k, length)
        value = Parts(value.real, space.zero().imag) if k == image else value.conjugate()
        space.put(slot, image, value)
    space.wait()


@rt.function
def _fold(space: LineSpace, slot: int, length: int) -> None:
    """A convolution rounds the halves of a real line's spectrum apart, so their mean is nearer."""
    for k in space.points((length >> 1) + 1):
        image = space.get(slot, _wrapped(length - k, length))
        space.put(slot, k, space.get(slot, k).mean_with_conjugate(image))
    space.wait()


def untangled(a: Parts, b: Parts, turn: Parts) -> tuple[Parts, Parts]:
    """Points `k` and `half - k` of twice a real line's spectrum, from those of its pairs' spectrum.

    `turn` is root `k`. On conjugates, the same formula goes the other way.
    """
    total = Parts(a.real + b.real, a.imag - b.imag)
    low, high = total.crossed(Parts(a.real - b.real, a.imag + b.imag) * turn)
    return low, high.conjugate()


@rt.function
def _untangle(space: LineSpace, roots: rt.Tensor, slot: int, half: int, inverse: bool) -> None:
    """The real line's spectrum has a point more than that of its pairs, which is real."""
    for k in space.points(1):
        first, zero = space.get(slot, k), space.zero()
        if inverse:
            last = space.get(slot, half)
            space.put(slot, k, Parts(first.real + last.real, last.real - first.real))
            space.put(slot, half, zero)  # which may be a convolution's padding
        else:
            space.put(slot, k, Parts(first.real + first.imag, zero.imag))
            space.put(slot, half, Parts(first.real - first.imag, zero.imag))
    for before in space.points(half >> 1):
        k = before + 1
        a, b = space.get(slot, k), space.get(slot, half - k)
        a, b = (a, b) if inverse else (a.scaled(0.5), b.scaled(0.5))  # later, it could overflow
        low, high = untangled(a, b, root_at(roots, k))
        space.put(slot, half - k, high)
        space.put(slot, k, low)
    space.wait()


@rt.struct
class FourierStage:
    space: LineSpace
    roots: rt.Tensor
    source: int
    target: int
    span: int  # the product of the earlier stages' radices
    done: int  # the points that they have been through

    def run(self, radix: int, rest: int) -> None:
        """`rest` is the product of the later stages' radices."""
        space, span, count = self.space, self.span, self.span * rest
        for at, base in space.butterflies(count, span):
            first = at + (radix - 1) * base
            for k, value in self._butterfly(radix, at, count):
                turned = value * root_at(self.roots, k * base) if k else value
                space.put(self.target + k * span, first, turned)

    def run_last(self, radix: int) -> None:
        """Its roots are all 1."""
        for at in self.space.points(self.span):
            for k, value in self._butterfly(radix, at, self.span):
                self.space.put(self.target + k * self.span, at, value)

    def _butterfly(self, radix: int, at: int, count: int) -> Iterator[tuple[int, Parts]]:
        def points() -> list[Parts]:
            return [self.space.get(self.source + j * count, at) for j in range(radix)]

        self.space.fetch(self.done + at * radix, radix)
        if radix < 8 or 2 * radix < rt.device_properties().vector_registers:
            yield from enumerate(butterfly(points()))
        else:  # reading them twice costs less than spilling them
            yield from zip(range(0, radix, 2), even_points(points()), strict=True)
            yield from zip(range(1, radix, 2), odd_points(points()), strict=True)

    def run_odd(self, radix: int, rest: int) -> None:
        """For any odd radix, which is known only at run time."""
        space, roots, source, span = self.space, self.roots, self.source, self.span
        count, half = span * rest, radix >> 1
        length = count * radix
        for at, _, part in space.parts(count, half, span):
            low, high = at + (part + 1) * count, at + length - (part + 1) * count
            a, b = space.get(source, low), space.get(source, high)
            space.put(source, low, a + b)
            space.put(source, high, a - b)
        space.wait()
        for at, base, part in space.parts(count, (half >> 1) + 1, span):
            space.fetch(self.done + at * radix + 4 * part, 4)
            ks = 2 * part, min(2 * part + 1, half)  # two at once, to keep the adders busy
            steps = tuple([k * count for k in ks])
            cosines, sines = (space.get(source, at),) * len(ks), (space.zero(),) * len(ks)
            powers = steps
            offset = count
            while 2 * offset < length:
                a, b = space.get(source + at, offset), space.get(source + at, length - offset)
                found = [root_at(roots, power) for power in powers]
                cosines = tuple([c.plus(a, w.real) for c, w in zip(cosines, found, strict=True)])
                sines = tuple([s.plus(b, w.imag) for s, w in zip(sines, found, strict=True)])
                powers = tuple(
                    [_wrapped(p + s, length) for p, s in zip(powers, steps, strict=True)]
                )
                offset += count
            first = self.target + at + (radix - 1) * base
            for k, c, s in zip(ks, cosines, sines, strict=True):
                upper, lower = c.crossed(s)  # the roots have the sines' negatives
                mirrored = _wrapped(radix - k, radix)
                space.put(first, mirrored * span, upper * root_at(roots, mirrored * base))
                space.put(first, k * span, lower * root_at(roots, k * base))


@rt.function
def _wrapped(number: int, period: int) -> int:
    wrapped: int = rt.where(number < period, number, number - period)
    return wrapped


@rt.function
def _stages(
    space: LineSpace, roots: rt.Tensor, length: int, source: int, spare: int, done: int
) -> tuple[int, int, int]:
    """Odd radices come first, so that a last stage of 2, 4 or 8 needs no roots."""
    span, rest = rt.u32(1), rt.u32(length)
    while rest > 1:
        stage = FourierStage(space, roots, source, spare, space.index(span), done)
        radix = _radix(rest)
        span, rest = span * radix, rest // radix
        if radix & 1 == 0 and rest == 1:
            if radix == 8:
                stage.run_last(8)
            elif radix == 4:
                stage.run_last(4)
            else:
                stage.run_last(2)
        elif radix == 8:
            stage.run(8, space.index(rest))
        elif radix == 3:
            stage.run(3, space.index(rest))
        elif radix == 5:
            stage.run(5, space.index(rest))
        elif radix == 7:
            stage.run(7, space.index(rest))
        else:
            stage.run_odd(space.index(radix), space.index(rest))
        space.wait()
        source, spare, done = spare, source, done + int(length)
    return source, spare, done


@rt.function
def _radix(rest: int) -> int:
    if rest & (rest - 1) == 0:
        return min(rest, 8)
    radix: int = rt.u32(3 if rest % 3 == 0 else 5)
    while rest % radix != 0:
        radix += 2
    return radix
