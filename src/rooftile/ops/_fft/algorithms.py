"""Brings any transform down to those that a cube can do. `sign` is 1, or -1 for an inverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import rooftile as rt
from rooftile.ops._arguments import DType
from rooftile.ops._fft import cpu_plans, lengths, on_units, roots, steps
from rooftile.ops._fft.lines import Signals
from rooftile.ops._fft.stages import (
    CHIRP,
    COMPLEX,
    OF_PAIRS,
    OF_REALS,
    RESPONSE,
    TO_PAIRS,
    TO_REALS,
    LineLengths,
)


class Fourier(NamedTuple):
    """Its arrays all hold floats of the type `part`. `x` is padded, if it is too short."""

    part: DType

    def complex(
        self, x: Signals, out: Signals, sign: float, scale: float, spent: bool = False
    ) -> None:
        """`out` may be `x` itself. `spent` says that `x` may be overwritten."""
        length = out.length
        phases = self._phases(x, length)
        if not phases and not self._splits(x, length):
            self._by_convolution(x, out, sign, scale)
            return
        if len(phases) != 1 and x.length < length:
            x, spent = self.copied(x, length), not x.is_real
        if phases:
            self._launch(x, out, phases, COMPLEX, sign, scale)
        else:
            self._as_matrix(x, out, sign, scale, spent)

    def of_real(self, x: Signals, out: Signals, length: int) -> None:
        """The spectrum of a line's pairs gives its own, once it is untangled."""
        part, half = self.part, length // 2
        if not lengths.is_paired(length):
            if self._takes_whole(x, length):
                self._launch(x, out, (length,), OF_REALS, 1.0, 1.0)
                return
            self.complex(x, whole := out.scratch(length, part), 1.0, 1.0)
            steps.run(steps.fold, half + 1, whole, out, part)
            return
        x = (self.copied(x, length) if x.length % 2 else x).paired()
        if self._takes_whole(x, half):
            self._launch(x, out, (half,), OF_PAIRS, 1.0, 1.0)
            return
        self.complex(x, out.cropped(half), 1.0, 0.5)
        turns = roots.roots_table(x.array, part, length, half // 2 + 1)
        steps.run(steps.untangle, half // 2 + 1, out.cropped(half), out, part, turns)

    def to_real(self, x: Signals, out: Signals) -> None:
        part, length, half = self.part, out.length, out.length // 2
        if not lengths.is_paired(length):
            if self._takes_whole(x, length):
                self._launch(x, out, (length,), TO_REALS, -1.0, 1 / length)
                return
            steps.run(steps.mirror, length, x, whole := out.scratch(length, part), part)
            self.complex(whole, out, -1.0, 1 / length, spent=True)
        elif self._takes_whole(x, half):
            self._launch(x, out.paired(), (half,), TO_PAIRS, -1.0, 1 / length)
        else:
            pairs = out.scratch(half + 1, part)
            turns = roots.roots_table(x.array, part, length, half // 2 + 1)
            steps.run(steps.tangle, half // 2 + 1, x, pairs, part, turns)
            self.complex(pairs.cropped(half), out.paired(), -1.0, 1 / length, spent=True)

    def copied(self, x: Signals, length: int) -> Signals:
        copy = x.scratch(length, self.part, x.is_real)
        steps.run(steps.copy_points, length, x, copy, self.part)
        return copy

    def _longest(self, x: Signals) -> int:
        if x.properties.serial_units:
            return cpu_plans.longest(x.properties)
        return on_units.longest(x.properties, self.part)

    def _fits(self, x: Signals, length: int) -> bool:
        return lengths.fits(length, self._longest(x))

    def _splits(self, x: Signals, length: int) -> bool:
        """Whether a length that one kernel does not take is better a matrix than a convolution."""
        if lengths.padded(length) == length:
            return True
        return lengths.is_better_split(length) and self._fits(x, lengths.primes(length)[-1])

    def _takes_whole(self, x: Signals, length: int) -> bool:
        """Whether a cube holds a line at once, and so can do the steps for a real one."""
        return self._phases(x, length, is_real=True) == (length,)

    def _phases(self, x: Signals, length: int, is_real: bool = False) -> tuple[int, ...]:
        """The lengths that one kernel takes this one as, or nothing."""
        if x.properties.serial_units:
            return cpu_plans.phases_for(x, length, is_real)
        return (length,) if self._fits(x, length) and not lengths.is_better_split(length) else ()

    def _launch(
        self, x: Signals, out: Signals, phases: Sequence[int], real: int, sign: float, scale: float
    ) -> None:
        lines, tables = self._tables(x, phases, real in (OF_PAIRS, TO_PAIRS))
        if x.properties.serial_units:
            cpu_plans.launch(x, out, lines, tables, real, sign, scale)
        else:
            on_units.launch(x, out, lines[0], tables, real, sign, scale)

    def _tables(
        self, x: Signals, phases: Sequence[int], paired: bool
    ) -> tuple[list[LineLengths], rt.Tensor]:
        """See `stages.transform`."""
        lines, rows = {}, 0
        for length in dict.fromkeys(phases):
            lines[length] = line = LineLengths(length, lengths.padded(length), rows)
            rows += 1 if line.padded == length else 3
        columns = max(line.padded for line in lines.values())
        tables = roots.empty_table(x.array, self.part, rows + paired, columns)
        for line in lines.values():
            roots.fill(tables, line.table, line.padded, line.padded)
            if line.padded != line.length:
                self._fill_chirp(tables, line.table + CHIRP, line.length, 1.0)
        if paired:
            roots.fill(tables, rows, 2 * phases[0], phases[0] // 2 + 1)
        return [lines[length] for length in phases], tables

    def _fill_chirp(self, tables: rt.Tensor, row: int, length: int, scale: float) -> None:
        """And in the next row, the conjugate of the spectrum of what it is convolved with."""
        padded = lengths.padded(length)
        steps.fill_chirp.over(padded)(tables, row, padded, roots.as_order(2 * length))
        response = Signals.of_row(tables, row + RESPONSE - CHIRP, padded)
        self.complex(response, response, 1.0, scale / padded)

    def _as_matrix(self, x: Signals, out: Signals, sign: float, scale: float, spent: bool) -> None:
        """Transform the columns, multiply each element by a root, and transform the rows."""
        length, part, limit = out.length, self.part, self._longest(x)
        if not x.properties.serial_units:
            limit //= on_units.lines_in_a_run(part)
        sides = [side for side in lengths.divisors(length)[1:-1] if self._fits(x, side)]
        sides = [side for side in sides if not lengths.is_better_split(side)]
        even = lengths.even_side(length, limit)
        rows = min(sides, key=lambda side: (side > limit, max(side / even, even / side * 1.01)))
        if x.side_by_side and not out.side_by_side:  # each step then has dense runs on both sides
            middle = out.scratch(length, part).split(length // rows).transposed()
        else:
            middle = (x if spent else x.scratch(length, part)).split(rows)
        columns = x.split(rows).transposed(), middle.transposed()
        if x.properties.serial_units:
            self.complex(*columns, sign, 1.0)
            steps.turn(middle, sign)
        else:
            (line,), tables = self._tables(x, (rows,), paired=False)
            on_units.launch(*columns, line, tables, COMPLEX, sign, 1.0, turned=True)
        self.complex(middle, out.split(length // rows).transposed(), sign, scale, spent=True)

    def _by_convolution(self, x: Signals, out: Signals, sign: float, scale: float) -> None:
        """As in `stages.transform`, with each step a launch."""
        length, part, padded = out.length, self.part, lengths.padded(out.length)
        tables, work = roots.empty_table(x.array, part, 2, padded), out.scratch(padded, part)
        self._fill_chirp(tables, 0, length, scale)
        steps.run(steps.multiply_points, padded, x, work, part, tables, 0, (sign, 1.0))
        self.complex(work, work, 1.0, 1.0)
        steps.run(steps.multiply_points, padded, work, work, part, tables, 1, (-1.0, 1.0))
        self.complex(work, work, 1.0, 1.0)
        steps.run(steps.multiply_points, length, work, out, part, tables, 0, (-1.0, sign))
