"""The interior of a launch under `over`: the units for which clamps, wraps and checks do nothing.

A copy of the body assumes that. What it assumes is tested once, from the launch's sizes, and each
unit that fails the test runs the copy that assumes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rooftile.backends.cpu.codegen.counts import narrow_counts
from rooftile.backends.cpu.codegen.extremes import ExtremeFinder, Extremes
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Buffer, Label, Op, Program
from rooftile.ir.ops import FITS, OPS, Effect
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.proofs import apply_ranges
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.unroll import unroll_loops
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.types import bool_, i64

_MAX_UNROLLED = 300  # ops
_MAX_BORDER = 64  # a comparison with a greater constant is not about the start of an axis
_DATA, _LAUNCH = "loaded values", "the launch's sizes and numbers alone"


class Separation(NamedTuple):
    """Two arrays share no memory."""

    first: Buffer
    second: Buffer
    or_identical: bool = False  # they may also be the very same elements


@dataclass
class Interior:
    """Its formulas are ops of `b`, which stand in no program that runs."""

    program: Program
    b: Builder
    first: Op  # along the axis with the border
    end: Op
    needs: dict[Op, None] = field(default_factory=dict)
    separations: dict[Separation, None] = field(default_factory=dict)
    periods: list[Op] = field(default_factory=list)  # what the position on that axis is divided by
    bordered: bool = False
    thin: bool = True  # whether the border's width is a constant


def find_interior(original: Program, axis: int, unrolls: Callable[[Op, int], bool]) -> Interior:
    """With a border along `axis`, and the loops unrolled that `unrolls(loop, trips)` asks for.

    The program must still have its `floordiv`, its `mod` and its tests for overflow.
    """
    b, program = Builder(Program("formulas")), clone(original)
    interior = Interior(program, b, b.index(0), b.leaf("grid", axis))
    if program.short_rows:
        _assume_short_rows(interior)
    _Borders(interior, axis).assume()
    spans = {}
    if interior.bordered:
        simplify(program)
        interior.first = b.apply("min", interior.first, b.leaf("grid", axis))
        interior.end = b.apply("max", interior.end, interior.first)
        spans[axis] = interior.first, b.apply("sub", interior.end, b.index(1))
    if _count_from_zero(interior):
        simplify(program)
    while True:
        _Checks(interior, spans).assume(program.body, set())
        remove_dead_code(program)
        if not unroll_loops(program, _MAX_UNROLLED, unrolls):
            break
        simplify(program)
        if any(op.kind == "check" for op in program.body.walk()) and apply_ranges(program):
            simplify(program)
    _assume_positive_divisors(interior, axis)
    interior.needs |= dict.fromkeys(narrow_counts(program, b))
    return interior


def _assume_short_rows(interior: Interior) -> None:
    program, formulas = interior.program, interior.b

    def rule(b: Builder, op: Op) -> Op:
        buffer, axis = op.attr if op.kind == "extent" else (None, 0)
        if buffer not in program.short_rows or axis != buffer.ndim - 1:
            return op
        length = program.short_rows[buffer]
        extent = formulas.leaf("extent", op.attr)
        interior.needs[formulas.apply("eq", extent, formulas.index(length))] = None
        return b.index(length)

    rewrite(program, rule)
    simplify(program)


def _count_from_zero(interior: Interior) -> bool:
    """Make `range(x - 2, x + 3)` a loop that all units go through together. Says if any was."""
    finder, polynomials = ExtremeFinder(interior.b, loose=True), Polynomials()
    lengths: dict[Op, Polynomial] = {}
    for loop in interior.program.body.walk():
        if loop.kind != "for" or not loop.dtype is interior.program.index is i64:
            continue
        start, stop = map(finder.of, loop.args[:2])
        length = polynomials.of(loop.args[1]).plus(polynomials.of(loop.args[0]), -1)
        shared = all(x.block is None and x.kind != "position" for x in length.atoms)
        if shared and start and stop and start.sources:
            lengths[loop] = length
            interior.needs |= dict.fromkeys(start.needs + stop.needs)
    starts = {loop: loop.args[0] for loop in lengths}

    def rule(b: Builder, op: Op) -> Op:
        op.args = tuple([b.apply("add", starts[x], x) if x in starts else x for x in op.args])
        if op in lengths:
            starts[op] = op.args[0]
            op.args = b.index(0), lengths[op].build(b), op.args[2]
        return op

    if lengths:
        rewrite(interior.program, rule)
    return bool(lengths)


def _assume_positive_divisors(interior: Interior, axis: int) -> None:
    """Those that all units share. A clamp tells the ranges so."""
    finder, divisions = ExtremeFinder(interior.b, axis), set[Op]()
    for op in interior.program.body.walk():
        if op.kind in ("floordiv", "mod") and op.dtype.kind == "i" and op.args[1].constant is None:
            if (needs := finder.proof(Op("cast", bool_.scalar, op.args[1:]))) is not None:
                interior.needs |= dict.fromkeys(needs)
                divisions.add(op)
                dividend, divisor = map(finder.of, op.args)
                if dividend and dividend.slope and divisor:
                    interior.periods.append(divisor.low)

    def rule(b: Builder, op: Op) -> Op:
        if op not in divisions:
            return op
        return b.apply(op.kind, op.args[0], b.apply("max", op.args[1], b.const(1, op.type)))

    if divisions:
        rewrite(interior.program, rule)


class _Borders:
    """Takes an index such as `x + dx` to be past a small constant, and short of a size."""

    def __init__(self, interior: Interior, axis: int) -> None:
        self.interior, self.b = interior, interior.b
        self.finder, self.polynomials = ExtremeFinder(interior.b, axis), Polynomials()
        self.constants = Builder(Program("constants"))

    def assume(self) -> None:
        equals: dict[Op, Op] = {}
        for op in self.interior.program.body.walk():
            op.args = tuple([equals.get(arg, arg) for arg in op.args])
            if op.kind == "select" and op.args[0].constant is not None:
                equals[op] = op.args[2 - op.args[0].constant]
            elif equal := self._in_interior(op):
                equals[op] = equal

    def _in_interior(self, op: Op) -> Op | None:
        if op.kind not in ("min", "max", "mod", "abs", "lt", "le", "eq", "ne"):
            return None
        args = (*op.args, self.constants.const(0, op.type)) if op.kind == "abs" else op.args
        for side, (index, limit) in enumerate((args, args[::-1])):
            x, y = self.finder.of(index), self.finder.of(limit)
            if x and y and not y.sources and x.slope > 0 and x.slope.bit_count() == 1:
                return self._settle(op, side, index, limit, x, y)
        return None

    def _settle(
        self, op: Op, side: int, index: Op, limit: Op, x: Extremes, y: Extremes
    ) -> Op | None:
        """`index` is the operand at `side`."""
        at_start = limit.constant is not None and abs(limit.constant) <= _MAX_BORDER
        plain = x.low.constant == x.high.constant == 0
        at_end = self._is_size(limit) and not (plain and limit.block is None)
        fixed = all(
            end.constant is not None and abs(end.constant) <= _MAX_BORDER for end in (x.low, x.high)
        )
        if op.kind == "mod":
            if side or plain or not (at_end and fixed):
                return None
            self._keep_above(x, y._replace(high=self.b.index(0)), 0)
            self._keep_below(x, y, 1)
            return index
        if not (at_start or at_end) or op.kind == ("min" if at_start else "max"):
            return None
        if op.kind == "abs" and not fixed:
            return None
        self.interior.thin &= fixed
        keep = self._keep_above if at_start else self._keep_below
        if op.kind in ("min", "max", "abs"):
            keep(x, y, 0)
            return index
        truth = op.kind == "ne" if op.kind in ("eq", "ne") else at_start == bool(side)
        keep(x, y, int(truth != (op.kind in ("le", "eq"))))
        return self.constants.const(truth, op.dtype)

    def _is_size(self, op: Op) -> bool:
        """Whether `op` is one size, less any margins."""
        op = op.args[0] if op.kind == "cast" else op
        terms = self.polynomials.of(op).terms
        added = [product for product, coefficient in terms.items() if product and coefficient > 0]
        if len(added) != 1 or len(added[0]) != 1:
            return False
        size = added[0][0]
        return (size.args[0] if size.kind == "cast" else size).block is None

    def _keep_above(self, x: Extremes, y: Extremes, gap: int) -> None:
        b, interior = self.b, self.interior
        room = b.apply("add", b.apply("sub", y.high, x.low), b.index(gap + x.slope - 1))
        interior.first = b.apply("max", interior.first, self._divided(room, x, y))

    def _keep_below(self, x: Extremes, y: Extremes, gap: int) -> None:
        b, interior = self.b, self.interior
        room = b.apply("add", b.apply("sub", y.low, x.high), b.index(x.slope - gap))
        interior.end = b.apply("min", interior.end, self._divided(room, x, y))

    def _divided(self, room: Op, x: Extremes, y: Extremes) -> Op:
        self.interior.bordered = True
        self.interior.needs |= dict.fromkeys(x.needs + y.needs)
        return self.b.apply("shr_raw", room, self.b.index(x.slope.bit_length() - 1))


class _Checks:
    """Drops the checks that the launch's sizes settle.

    A check that only some units reach may rightly fail for the others, as that of `x[i - 1]` does
    after `if has_left[i]`. So under a guard only a bare position, counter or constant is assumed,
    and only if the guard does not speak of it.
    """

    def __init__(self, interior: Interior, spans: dict[int, tuple[Op, Op]]) -> None:
        self.interior, self.finder = interior, ExtremeFinder(interior.b, spans=spans)
        self.loose_finder = ExtremeFinder(interior.b, spans=spans, loose=True)
        self.index_sums = _index_sums(interior.program)
        self.subjects: dict[Op, frozenset[object]] = {}
        for op in interior.program.body.walk():
            if OPS[op.kind].effect is Effect.PURE:
                self.subjects[op] = frozenset[object]().union(*map(self._subjects, op.args))

    def _subjects(self, op: Op) -> frozenset[object]:
        if op.block is None:
            return frozenset([op.attr] if op.kind == "position" else [])
        return self.subjects.get(op, frozenset([op if op.kind == "for" else _DATA]))

    def assume(self, block: Block, guards: set[object]) -> None:
        kept, guards = [], set(guards)
        for op in block.ops:
            if op.kind == "check" and (needs := self._proof(op.args[0], guards)) is not None:
                self.interior.needs |= dict.fromkeys(needs)
                continue
            kept.append(op)
            leaves = bool(op.blocks) and leaves_outward(op)
            exits = self._tested_in(op) if leaves else set()
            inner = guards | self._tested(op) if op.kind == "if" else guards
            if leaves and op.kind in ("for", "loop"):
                inner = guards | exits | {op}
            for nested in op.blocks:
                self.assume(nested, inner)
            guards |= exits
        block.ops = kept

    def _tested(self, branch: Op) -> frozenset[object]:
        return self._subjects(branch.args[0]) or frozenset([_LAUNCH])

    def _tested_in(self, op: Op) -> set[object]:
        nested = (inner for block in op.blocks for inner in block.walk())
        branches = (x for x in (op, *nested) if x.kind == "if" and leaves_outward(x))
        return {_DATA, *(subject for branch in branches for subject in self._tested(branch))}

    def _proof(self, test: Op, guards: set[object]) -> tuple[Op, ...] | None:
        if test.kind in FITS:  # an index is far from overflowing, but a seed or a hash may not be
            indexes = (FITS[test.kind], frozenset(test.args)) in self.index_sums
            return self.loose_finder.proof(test) if indexes else None
        if guards:
            bare = test.kind == "in_range" and test.args[0].kind in ("position", "for", "const")
            about = self._subjects(test)
            if _LAUNCH in guards or guards & about or not (bare or test.kind == "cast"):
                return None
        needs = self.finder.proof(test)
        return None if needs is None or any(need.constant is False for need in needs) else needs


def _index_sums(program: Program) -> set[tuple[str, frozenset[Op]]]:
    """The kind and the operands of each sum and product that grows an offset."""
    ops = list(program.body.walk())
    found = {op.args[0] for op in ops if op.kind in ("load", "store", "atomic")}
    for op in reversed(ops):
        if op in found and op.kind in ("add", "sub", "mul", "min", "max", "cast"):
            found.update(op.args)
    return {(op.kind, frozenset(op.args)) for op in found}


def leaves_outward(op: Op) -> list[Label]:
    """The scopes around `op` that a `break` in it leaves."""
    ops = [op, *(inner for block in op.blocks for inner in block.walk())]
    own = {inner.attr for inner in ops if inner.kind == "scope"}
    return list(dict.fromkeys(x.attr for x in ops if x.kind == "break" and x.attr not in own))
