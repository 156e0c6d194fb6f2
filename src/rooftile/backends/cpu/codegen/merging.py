"""Two ways to fill planes when the last axis is short, as RGB and xyz are.

In a dense array, `row * stride + col` with `col` past the row's end is an element of a later row.
So where positions matter only in such offsets, lanes simply run on into the next rows. Otherwise
the axis becomes a loop inside each unit, and lanes lie along the axis before it.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.interior import Interior
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Scalar
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import clone
from rooftile.ir.types import i64


def fold_short_axis(original: Program) -> Program:
    """Each unit does the work of a whole row. The row's length becomes an unused parameter."""
    rank, body = original.over_rank - 1, clone(original).body
    params = [Scalar("columns", original.index), *original.params]
    program = original.but(params=params, body=Block(), over_rank=rank, short_axis=0)
    b = Builder(program)
    loop = b.control("for", b.index(0), b.index(original.short_axis), b.index(1))
    leaves = {"position": loop, "grid": loop.args[1]}
    with b.inside(loop.blocks[0]):
        for op in body.walk():
            op.args = tuple([leaves.get(x.kind, x) if x.attr == rank else x for x in op.args])
        for op in body.ops:
            b.append(op)
    return program


class Merger:
    def __init__(self, program: Program) -> None:
        self.program, self.polynomials = program, Polynomials()
        self.row, self.column = (
            self.polynomials.atom(Op("position", i64.scalar, attr=program.over_rank - back))
            for back in (2, 1)
        )
        ops = program.body.walk()
        accesses = (x for x in ops if x.kind in ("load", "store") and x.attr.space == "global")
        # The accesses that go along rows, with the distance between two rows.
        self.pitches = {op: pitch for op in accesses if (pitch := self._pitch(op))}

    def _pitch(self, op: Op) -> Polynomial | None:
        offset = self.polynomials.of(op.args[0])
        pitch = offset.factor(self.row)
        fixed = all(x.block is None and x.kind != "position" for x in pitch.atoms)
        fixed &= all(x.attr[1] == x.attr[0].ndim - 2 for x in pitch.atoms if x.kind == "stride")
        likely = [1] if pitch.constant is None else [self.program.short_axis or abs(pitch.constant)]
        along = offset.factor(self.column).constant == 1 and list(pitch.terms.values()) == likely
        stencil = offset.shift and not self.program.short_axis  # whose rows have margins
        return pitch if along and fixed and not stencil else None

    def can_merge(self) -> bool:
        """Whether the last two positions matter only in those offsets."""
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
        return bool(self.pitches) and seen.isdisjoint([self.row, self.column])

    def _rest(self, op: Op) -> Polynomial:
        offset = self.polynomials.of(op.args[0])
        return offset.split(lambda atom: atom in (self.row, self.column))[1]

    def density(self, interior: Interior) -> list[Op]:
        """The formulas that say that each of those arrays' rows follow one another."""
        b = interior.b
        length = b.leaf("grid", self.column.attr)
        pitches = (p.build(b, lambda x: b.leaf(x.kind, x.attr)) for p in self.pitches.values())
        return list(dict.fromkeys(b.apply("eq", pitch, length) for pitch in pitches))
