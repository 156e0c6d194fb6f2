"""What is known of ints and bools at each point of a program.

Each value has an interval. One that provably did not wrap around is also a linear sum of earlier
values, its atoms. Loop bounds, branches and checks add facts, each a sum that is not negative. An
inequality is proved by eliminating atoms from its negation, latest first, until it cannot hold.
For a vector, all of this holds element by element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from rooftile.ir.analyses.intervals import INTERVALS, Range, hull
from rooftile.ir.analyses.linear import ZERO, AffineSum
from rooftile.ir.analyses.spans import leaf_bounds, within
from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.ops import FITS
from rooftile.ir.types import bool_

# These bound the work for one question, which keeps the analysis linear in the program's size.
_MAX_TERMS = 8
_MAX_FACTS = 4  # the most recent ones, for each atom
_MAX_STEPS = 24
_MAX_GUESSES = 4

_COMPARISONS = ("lt", "le", "eq", "ne", "in_range")


class Ranges:
    """Ask about an op's operands while `walk` is at that op."""

    def __init__(
        self, program: Program, slots: dict[Slot, Range] | None = None, *, settled: bool = False
    ) -> None:
        """`settled` says that the conditions which can be proved have been, and so are gone."""
        self._program, self._settled = program, settled
        self._slots = {} if slots is None else slots  # what each slot is taken to stay within
        self._bounds: dict[Op, Range] = {}
        self._sums: dict[Op, AffineSum] = {}
        self._ranks: dict[Op, int] = {}
        self._leaves: dict[tuple[str, object], Op] = {}
        # By an atom, and by whether it is bounded from below.
        self._facts: defaultdict[tuple[Op, bool], list[AffineSum]] = defaultdict(list)
        self._undo: list[Callable[[], object]] = []

    def walk(self) -> Iterator[Op]:
        """Every op, after those that dominate it. The caller may put an equal op in its place."""
        stack = [self._visit(self._program.body)]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
            elif isinstance(item, Block):
                stack.append(self._visit(item))
            else:
                yield item

    def of(self, op: Op) -> Range:
        """The least and the greatest value that an int or a bool can have here."""
        total = self._sum(op)
        bounds = self._bounds[op]
        return bounds if op in total.terms else _meet(bounds, self._span(total))

    def constant(self, op: Op) -> int | None:
        """The one value that `op` can have here, where that is plain. Any type may be asked."""
        low, high = self._bounds.get(op, (0, 1))
        return low if low == high else None

    def at_most(self, x: Op, y: Op, gap: int = 0) -> bool:
        """Whether `x + gap <= y` is certain."""
        xs, ys = self.of(x), self.of(y)
        if xs[1] + gap <= ys[0] or xs[0] + gap > ys[1]:
            return xs[1] + gap <= ys[0]
        return self._proves(self._sums[y].plus(self._sums[x], -1).shifted(-gap))

    def not_negative(self, x: Op) -> bool:
        low, high = self.of(x)
        return low >= 0 or (high >= 0 and self._proves(self._sums[x]))

    def _visit(self, block: Block) -> Iterator[Op | Block]:
        for op in block.ops:
            yield op
            mark = len(self._undo)
            if op.kind == "if":
                # Past an `if` of which one side breaks, all that the other side learnt holds.
                first = not op.blocks[1].breaks
                self._assume(op.args[0], first)
                yield op.blocks[not first]
                self._forget(mark)
                self._assume(op.args[0], not first)
                yield op.blocks[first]
                if not op.blocks[not first].breaks:
                    self._forget(mark)
            elif op.blocks:
                if op.kind == "for":
                    self._define_counter(op)
                yield op.blocks[0]
                self._forget(mark)
            elif op.kind == "check":
                self._assume(op.args[0], True)
            elif op.type.dtype is bool_:
                truth = None if self._settled else self._truth(op)
                self._define_atom(op, (0, 1) if truth is None else (int(truth), int(truth)))
            elif op.type.dtype.kind in "iu":
                self._define_int(op)

    def _forget(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    # What values are.

    def _sum(self, op: Op) -> AffineSum:
        if op not in self._sums:
            self._define_leaf(op)
        return self._sums[op]

    def _define_atom(self, op: Op, bounds: Range) -> AffineSum:
        self._bounds[op], self._ranks[op] = bounds, len(self._ranks)
        total = self._sums[op] = AffineSum({op: 1})
        return total

    def _define_leaf(self, op: Op) -> None:
        if op.kind == "const":
            self._bounds[op], self._sums[op] = (int(op.attr),) * 2, ZERO.shifted(int(op.attr))
            return
        twin = self._leaves.setdefault((op.kind, op.attr), op)
        if twin is not op:
            self._bounds[op], self._sums[op] = leaf_bounds(self._program, op), self._sums[twin]
        elif op.kind in ("position", "cube"):
            grid = self._sum(Op("grid", op.type, attr=op.attr))
            below_grid = grid.plus(
                self._define_atom(op, leaf_bounds(self._program, op)), -1
            ).shifted(-1)
            self._facts[op, False].append(below_grid)  # true everywhere, so never forgotten
        else:
            self._define_atom(op, leaf_bounds(self._program, op))

    def _define_int(self, op: Op) -> None:
        bounds, total = self._slots.get(op.attr) if op.kind == "get" else None, None
        if op.kind in INTERVALS and op.args[0].dtype.kind != "f":
            bounds, total = INTERVALS[op.kind](*map(self.of, op.args)), self._linear(op)
        if bounds and total:
            bounds = _meet(bounds, self._span(total))
        least, greatest = op.dtype.bounds
        if bounds is None or bounds[0] < least or bounds[1] > greatest:
            self._define_atom(op, (least, greatest))
        elif total and len(total.terms) <= _MAX_TERMS:
            self._bounds[op], self._sums[op] = bounds, total
        else:
            self._relate(op, self._define_atom(op, bounds))

    def _linear(self, op: Op) -> AffineSum | None:
        """What `op` is if it does not wrap."""
        x, y = self._sums[op.args[0]], self._sums[op.args[-1]]
        match op.kind:
            case "add" | "sub":
                return x.plus(y, 1 if op.kind == "add" else -1)
            case "neg":
                return x.times(-1)
            case "mul" if not (x.terms and y.terms):
                return x.times(y.constant) if x.terms else y.times(x.constant)
            case "shl" if not y.terms and 0 <= y.constant < 64:
                return x.times(1 << y.constant)
            case "cast" | "bitcast" | "splat":
                return x
        return None

    def _relate(self, op: Op, atom: AffineSum) -> None:
        """Record how an atom compares with its operands."""
        if op.kind not in ("min", "max", "mod", "floordiv", "shr"):
            return
        x, y = (self._sums[arg] for arg in op.args)
        (x_low, _), (y_low, y_high) = map(self.of, op.args)
        if op.kind in ("min", "max"):
            for side in (x, y):
                self._learn(side.plus(atom, -1) if op.kind == "min" else atom.plus(side, -1))
        elif op.kind == "mod":
            if self.not_negative(op.args[1]):
                positive = y_low > 0 or self._proves(y.shifted(-1))
                self._learn(y.plus(atom, -1).shifted(-positive))
        elif y_low == y_high and y_low > 0 and (op.kind == "floordiv" or y_low < 64):
            divisor = y_low if op.kind == "floordiv" else 1 << y_low
            rest = x.plus(atom, -divisor)
            self._learn(rest)
            self._learn(rest.times(-1).shifted(divisor - 1))
        elif x_low >= 0 and y_low >= 0:
            self._learn(x.plus(atom, -1))

    def _define_counter(self, op: Op) -> None:
        starts, stops, steps = map(self.of, op.args)
        start, stop = self._sums[op.args[0]], self._sums[op.args[1]]
        if steps[0] < 0 < steps[1]:
            self._define_atom(op, hull(starts, stops))
            return
        sign = 1 if steps[1] > 0 else -1
        inside = (starts[0], stops[1] - 1) if sign > 0 else (stops[0] + 1, starts[1])
        bounds = _meet(hull(starts, stops), inside)
        if steps[0] == steps[1] and abs(steps[0]) > 1:
            # Counting in trips shows that whole steps fit: `k + 7 < 8 * n` in `range(0, 8 * n, 8)`.
            last_trip = (bounds[1] - bounds[0]) // abs(steps[0])
            trip = self._define_atom(Op("for", op.type), (0, last_trip))
            counter = self._sums[op] = start.plus(trip, steps[0])
            self._bounds[op] = bounds
        else:
            counter = self._define_atom(op, bounds)
            self._learn(counter.plus(start, -1).times(sign))
        self._learn(stop.plus(counter, -1).times(sign).shifted(-1))

    def _fits(self, op: Op) -> bool:
        """Whether an op that is not in the program would be sure not to wrap."""
        bounds, total = INTERVALS[op.kind](*map(self.of, op.args)), self._linear(op)
        if bounds and total:
            bounds = _meet(bounds, self._span(total))
        return bounds is not None and within(bounds, op.dtype.bounds)

    def _truth(self, op: Op) -> bool | None:
        if op.kind in ("and", "or", "not", "splat"):
            values = [self.of(arg) for arg in op.args]
            low, high = map(min if op.kind == "and" else max, values[0], values[-1])
            return bool(low) != (op.kind == "not") if low == high else None
        if op.kind in FITS:
            return self._fits(Op(FITS[op.kind], op.args[0].type, op.args)) or None
        if op.kind not in _COMPARISONS or not op.args[0].dtype.is_int:
            return None
        x, y = op.args
        if op.kind in ("eq", "ne"):
            if self.at_most(x, y, 1) or self.at_most(y, x, 1):
                return op.kind == "ne"
            return op.kind == "eq" if self.at_most(x, y) and self.at_most(y, x) else None
        if op.kind == "in_range":  # seldom always false, so that is not worth a search
            return True if self.not_negative(x) and self.at_most(x, y, 1) else None
        gap = op.kind == "lt"
        if self.at_most(x, y, gap):
            return True
        return False if self.at_most(y, x, 1 - gap) else None

    # What holds here.

    def _assume(self, condition: Op, truth: bool) -> None:
        pending = [(condition, truth)]
        while pending:
            op, truth = pending.pop()
            if self.of(op) != (0, 1):
                continue
            self._narrow(op, (int(truth), int(truth)))
            if op.kind == "not":
                pending.append((op.args[0], not truth))
            elif op.kind == ("and" if truth else "or"):
                pending += [(arg, truth) for arg in reversed(op.args)]
            elif op.kind in _COMPARISONS and op.args[0].dtype.is_int:
                self._assume_comparison(op.kind, truth, *op.args)

    def _assume_comparison(self, kind: str, truth: bool, x: Op, y: Op) -> None:
        if kind in ("eq", "ne"):
            equal = truth == (kind == "eq")
            for low, high in ((x, y), (y, x)):
                if equal or self.at_most(low, high):
                    self._assume_at_most(low, high, not equal)
        elif truth:
            self._assume_at_most(x, y, kind != "le")
            if kind == "in_range":
                self._narrow(x, (0, self.of(x)[1]))
                self._learn(self._sums[x])
        elif kind != "in_range" or self.not_negative(x):
            self._assume_at_most(y, x, kind == "le")

    def _assume_at_most(self, x: Op, y: Op, gap: int) -> None:
        xs, ys = self.of(x), self.of(y)
        self._narrow(x, (xs[0], ys[1] - gap))
        self._narrow(y, (xs[0] + gap, ys[1]))
        self._learn(self._sums[y].plus(self._sums[x], -1).shifted(-gap))

    def _narrow(self, op: Op, bounds: Range) -> None:
        self._undo.append(partial(self._bounds.__setitem__, op, self._bounds[op]))
        self._bounds[op] = _meet(self._bounds[op], bounds)

    def _learn(self, fact: AffineSum) -> None:
        """From here on, `fact` is not negative."""
        fact = fact.reduced()
        for atom, coefficient in fact.terms.items():
            if len(fact.terms) == 1:
                low, high = self._bounds[atom]
                self._narrow(
                    atom, (-fact.constant, high) if coefficient > 0 else (low, fact.constant)
                )
            else:
                facts = self._facts[atom, coefficient > 0]
                facts.append(fact)
                self._undo.append(facts.pop)

    def _span(self, total: AffineSum) -> Range:
        return total.span(self._bounds)

    def _proves(self, goal: AffineSum) -> bool:
        """Whether `goal` is certainly not negative."""
        claims = [goal.times(-1).shifted(-1)]  # were it negative, none of these would be
        if self._span(claims[0])[1] < 0:
            return True
        for _ in range(_MAX_STEPS):
            if not claims:
                break
            claim = claims.pop(0).reduced()
            if not claim.terms:
                continue
            atom = max(claim.terms, key=self._ranks.__getitem__)
            weight = claim.terms[atom]
            for fact in self._facts[atom, weight < 0][: -_MAX_FACTS - 1 : -1]:
                claims.append(claim.times(abs(fact.terms[atom])).plus(fact, abs(weight)))
                if self._span(claims[-1])[1] < 0:
                    return True
            at_best = AffineSum({atom: -1}, self._bounds[atom][weight > 0])
            claims.append(claim.plus(at_best, weight))
        return False


def slot_ranges(program: Program) -> dict[Slot, Range]:
    """Ranges that int slots stay within, such as the counters of `while` loops.

    The guess for a slot starts at what it is first set to, and widens until no `set` leaves it.
    """
    guesses: dict[Slot, Range] = {}
    if not any(op.kind == "get" and op.dtype.is_int for op in program.body.walk()):
        return guesses
    for _ in range(_MAX_GUESSES):
        ranges, settled = Ranges(program, guesses), True
        for op in ranges.walk():
            if op.kind == "set" and op.args[0].dtype.is_int:
                given = ranges.of(op.args[0])
                low, high = guesses.setdefault(op.attr, given)
                least, greatest = op.args[0].dtype.bounds
                if given[0] < low:
                    low, settled = 0 if given[0] >= 0 else least, False
                if given[1] > high:
                    high, settled = greatest, False
                guesses[op.attr] = low, high
        if settled:
            return guesses
    return {}


def _meet(x: Range, y: Range) -> Range:
    """The values in both. Where there are none the code cannot run, and any range will do."""
    low, high = max(x[0], y[0]), min(x[1], y[1])
    return (low, high) if low <= high else x
