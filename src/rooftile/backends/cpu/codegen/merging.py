"""Lanes that run on from the end of one row into the next, for a short last axis such as RGB.

In a dense array, `row * stride + col` with `col` past the row's end is an element of a later row.
So such offsets stay as they are, and only other uses of the last two positions are corrected.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.interior import Interior
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import i32, i64

SCALE_BITS = 16  # a column under 256 is divided by one under 256 as a product with this many


class Merger:
    def __init__(self, program: Program) -> None:
        self.program, self.polynomials = program, Polynomials()
        self.row, self.column = (
            self.polynomials.atom(Op("position", i64.scalar, attr=program.over_rank - back))
            for back in (2, 1)
        )
        ops = program.body.walk()
        self.accesses = [x for x in ops if x.kind in ("load", "store") and x.attr.space == "global"]
        # The accesses that go along rows, with the distance between two rows.
        self.pitches = {op: pitch for op in self.accesses if (pitch := self._pitch(op))}

    def _pitch(self, op: Op) -> Polynomial | None:
        offset = self.polynomials.of(op.args[0])
        pitch = offset.factor(self.row)
        fixed = all(x.block is None and x.kind != "position" for x in pitch.atoms)
        return pitch if offset.factor(self.column).constant == 1 and pitch.terms and fixed else None

    def suggests_long_rows(self) -> bool:
        """Whether an index is computed from the column, as a stencil's is."""
        computed = {self.column}
        for op in self.program.body.walk():
            args = map(self.polynomials.atom, op.args)
            if OPS[op.kind].effect is Effect.PURE and not computed.isdisjoint(args):
                computed.add(op)
        for op in self.accesses:
            offset = self.polynomials.of(op.args[0])
            slope = offset.factor(self.column).constant
            if any(atom.block and atom in computed for atom in offset.atoms):
                return True
            if slope and (slope != 1 or offset.shift):
                return True
        return False

    def uses_positions(self) -> bool:
        """Whether the last two positions matter but in those offsets."""
        pending, seen = [], set[Op]()
        for op in self.program.body.walk():
            if op in self.pitches:
                pending += [*self._rest(op).atoms, *op.args[1:]]
            elif OPS[op.kind].effect is not Effect.PURE:
                pending += op.args
        while pending:
            if (op := self.polynomials.atom(pending.pop())) not in seen:
                seen.add(op)
                pending += op.args if OPS[op.kind].effect is Effect.PURE else ()
        return self.row in seen or self.column in seen

    def _rest(self, op: Op) -> Polynomial:
        offset = self.polynomials.of(op.args[0])
        return offset.split(lambda atom: atom in (self.row, self.column))[1]

    def density(self, interior: Interior) -> list[Op]:
        """The formulas that say that each of those arrays' rows follow one another."""
        b = interior.b
        length = b.leaf("grid", self.column.attr)
        pitches = (p.build(b, lambda x: b.leaf(x.kind, x.attr)) for p in self.pitches.values())
        return list(dict.fromkeys(b.apply("eq", pitch, length) for pitch in pitches))

    def correct(self) -> None:
        """Give every other use the true row and column. The column must stay under 256.

        No analysis of ranges may follow, as it would take the column to be inside the row.
        """

        def rule(b: Builder, op: Op) -> Op:
            if op.kind == "position" and op.attr >= self.row.attr:
                row, column = self._true_positions(b)
                return row if op.attr == self.row.attr else column
            if op in self.pitches:
                row, column = (b.leaf("position", x.attr) for x in (self.row, self.column))

                def value(x: Op) -> Op:
                    return x if x.block else b.leaf(x.kind, x.attr)

                start = b.apply("mul", row, self.pitches[op].build(b, value))
                start = b.apply("add", start, self._rest(op).build(b, value))
                op.args = (b.apply("add", start, column), *op.args[1:])
            return op

        rewrite(self.program, rule)
        remove_dead_code(self.program)

    def _true_positions(self, b: Builder) -> tuple[Op, Op]:
        row, column = (b.leaf("position", x.attr) for x in (self.row, self.column))
        column, length = b.cast(column, i32), b.cast(b.leaf("grid", column.attr), i32)
        scale = b.apply(
            "div_trunc", b.apply("add", length, b.const(2**SCALE_BITS - 1, i32)), length
        )
        rows = b.apply("shr_raw", b.apply("mul", column, scale), b.const(SCALE_BITS, i32))
        column = b.apply("sub", column, b.apply("mul", rows, length))
        return b.apply("add", row, b.cast(rows, i64)), b.cast(column, i64)
