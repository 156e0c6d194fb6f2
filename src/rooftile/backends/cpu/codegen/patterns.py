"""Finds the accesses that can move whole vectors although neighbouring units are not adjacent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rooftile.backends.cpu.codegen.facts import MAX_SHUFFLED, Facts, Irregular, ShortRow, Stage
from rooftile.backends.cpu.codegen.interior import Separation, leaves_outward
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.nodes import Block, Buffer, Op
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import i64

_MAX_STAGES = 12
_MAX_SPREAD = 16  # of the elements that one pass of a loop reads from a stage
_QUIET = frozenset(
    {"get", "set", "if", "for"} | {kind for kind, spec in OPS.items() if spec.effect is Effect.PURE}
)

# What else a short row's accesses may be moved past. After a fault, no store is promised.
_CROSSED = {"load": ("check", "scope", "break", "print"), "store": ("check",)}

Separations = dict[Separation, None]


def find_patterns(facts: Facts, separations: Separations | None, by_columns: bool = False) -> None:
    """Fill in `facts`. What that takes for granted is added to `separations`: with None, nothing
    is. With `by_columns`, the planes that follow one another may lie in one column."""
    accesses = [op for op in facts.program.body.walk() if _is_spread(facts, op)]
    if accesses and facts.program.index is i64:
        finder = _Finder(facts, separations)
        if "sync_cube" not in facts.summaries[facts.program.body].kinds:
            finder.stage(accesses, by_columns)
            finder.group([op for op in accesses if op not in facts.stages])
        finder.guess_strides([op for op in accesses if op.kind == "load"])


def _is_spread(facts: Facts, op: Op) -> bool:
    plain = len(op.args) == {"load": 2, "store": 3}.get(op.kind)
    if not plain or op.attr.space != "global" or op.attr.step != op.attr.dtype.itemsize:
        return False
    return facts.lanes >= 4 and facts.strides[op.args[0]] not in (0, 1) and not _is_vector(op)


def _is_vector(access: Op) -> bool:
    return bool(access.type.width or access.args[-1].type.width)


class _Finder:
    def __init__(self, facts: Facts, separations: Separations | None) -> None:
        self.facts, self.separations, self.polynomials = facts, separations, Polynomials()
        ops = list(facts.program.body.walk())
        self.order = {op: place for place, op in enumerate(ops)}
        self.owners = {block: op for op in ops for block in op.blocks}
        self.depends: dict[Op, frozenset[Op]] = {}  # on which loops' passes
        for op in ops:
            if OPS[op.kind].effect is Effect.PURE:
                self.depends[op] = frozenset[Op]().union(*map(self._loops_of, op.args))
            else:
                self.depends[op] = frozenset([op, *self._around(op)])

    def _around(self, op: Op) -> Iterator[Op]:
        """The loops that `op` stands in, innermost first."""
        while op.block in self.owners:
            op = self.owners[op.block]
            if op.kind in ("for", "loop"):
                yield op

    def _loops_of(self, op: Op) -> frozenset[Op]:
        return self.depends.get(op, frozenset())

    def _changes(self, part: Polynomial, loop: Op) -> bool:
        return any(loop in self._loops_of(atom) for atom in part.atoms)

    def _parts(self, op: Op) -> tuple[Polynomial, Polynomial, int]:
        """Of an offset: what differs between lanes, what does not, and a constant."""
        offset = self.polynomials.of(op.args[0])
        own, shared = offset.split(lambda atom: self.facts.strides[atom] != 0)
        return own, shared.split(lambda atom: True)[0], offset.shift

    def _assume(self, needed: list[Separation]) -> bool:
        if any(one.first is one.second and not one.or_identical for one in needed):
            return False
        needed = [one for one in needed if one.first is not one.second]
        if self.separations is not None:
            self.separations |= dict.fromkeys(needed)
        return self.separations is not None or not needed

    # Stages.

    def stage(self, accesses: list[Op], by_columns: bool) -> None:
        sharers: defaultdict[object, list[Op]] = defaultdict(list)
        for op in accesses:
            own, shared, _ = self._parts(op)
            loop = next(self._around(op), None)
            short = self.facts.strides[op.args[0]] in range(-MAX_SHUFFLED, MAX_SHUFFLED + 1)
            if loop and not short and not self._changes(own, loop) and self._rate(shared, loop):
                terms = frozenset(own.plus(shared).terms.items())
                sharers[op.attr, loop, terms, op.kind == "store" and op].append(op)
        for ops in list(sharers.values())[:_MAX_STAGES]:
            (own, shared, _), loop = self._parts(ops[0]), next(self._around(ops[0]))
            shifts = {op: self._parts(op)[2] for op in ops}
            stage = Stage(
                ops[0].attr, loop, shared, self._rate(shared, loop), shifts, emptied_by=loop
            )
            if ops[0].kind == "store":
                usable = self._may_put_off(ops[0], stage)
            elif usable := stage.spread <= _MAX_SPREAD and self._may_read_ahead(ops, loop):
                self._lengthen(stage, own, by_columns)
            if usable:
                self.facts.stages |= dict.fromkeys(ops, stage)

    def _rate(self, shared: Polynomial, loop: Op) -> int:
        """How far along its row a unit moves in a pass, if that is a small constant. Or 0."""
        if loop.kind != "for" or loop.args[2].constant not in (1, -1):
            return 0
        bounds = [arg.constant for arg in loop.args]
        if None not in bounds and not range(*bounds)[MAX_SHUFFLED:]:  # too few to transpose
            return 0
        steps, rest = shared.split(lambda atom: atom is loop or _is_cast_of(atom, loop))
        if len(steps.terms) != 1 or self._changes(rest, loop):
            return 0
        ((product, coefficient),) = steps.terms.items()
        short = len(product) == 1 and abs(coefficient) <= MAX_SHUFFLED
        return int(coefficient * loop.args[2].constant) if short else 0

    def _read_first(self, load: Op, store: Op) -> bool:
        """Whether each pass reads an element, were the arrays one, and only then writes it."""
        if (load.kind, store.kind) != ("load", "store") or self.order[load] > self.order[store]:
            return False
        together = next(self._around(load)) is next(self._around(store))
        return together and self.polynomials.distance(load, store) == 0

    def _may_read_ahead(self, loads: list[Op], loop: Op) -> bool:
        return self._assume(
            [
                Separation(load.attr, buffer, self._read_first(load, op))
                for op, buffer in _global_accesses(loop.blocks[0], "store", "atomic")
                for load in loads
            ]
        )

    def _lengthen(self, stage: Stage, own: Polynomial, by_columns: bool) -> None:
        """Keep a stage through the outer loops, and the rows of the launch, that read it again."""

        def untouched_in(block: Block) -> bool:
            written = _global_accesses(block, "store", "atomic")
            return self._assume([Separation(stage.buffer, other) for _, other in written])

        whole = own.plus(stage.shared)
        for outer in self._around(stage.loop):
            moves = any(
                outer in self._loops_of(atom) and not _is_cast_of(atom, stage.loop)
                for atom in whole.atoms
                if atom is not stage.loop
            )
            if moves or outer.kind == "loop" or not untouched_in(outer.blocks[0]):
                return
            stage.emptied_by = outer
        program = self.facts.program
        along = program.over_rank - 1
        by_column = all(
            atom is stage.loop
            or (atom.block is None and (atom.kind != "position" or atom.attr == along))
            for atom in whole.atoms
        )
        if by_columns and by_column and untouched_in(program.body):
            stage.emptied_by = None

    def _may_put_off(self, store: Op, stage: Stage) -> bool:
        loop, body = stage.loop, stage.loop.blocks[0]
        regular = stage.rate == loop.args[2].constant == 1 and store.block is body
        if not regular or any(map(self.facts.varies, loop.args)) or leaves_outward(loop):
            return False
        return self.facts.summaries[body].kinds <= _QUIET | {"load", "store"} and self._assume(
            [
                Separation(buffer, store.attr, self._read_first(op, store))
                for op, buffer in _global_accesses(body, "load", "store")
                if op is not store
            ]
        )

    # Short rows.

    def guess_strides(self, loads: list[Op]) -> None:
        """Along the second last of several axes of bytes, neighbours are most likely pixels."""
        for op in loads:
            buffer, (own, _, _) = op.attr, self._parts(op)
            factors = [atom.attr for atom in own.atoms if atom.kind == "stride"]
            pixels = buffer.ndim > 2 and buffer.dtype.itemsize == 1 and buffer.unit_strides[-1]
            strided = self.facts.strides[op.args[0]] is Irregular.DYNAMIC
            if pixels and strided and factors == [(buffer, buffer.ndim - 2)]:
                self.facts.likely_strides[op] = 3, 4

    def group(self, accesses: list[Op]) -> None:
        """A row's loads are all made when the first is, and its stores when the last is."""
        rows: defaultdict[object, dict[Op, int]] = defaultdict(dict)
        for op in accesses:
            own, shared, shift = self._parts(op)
            short = self.facts.strides[op.args[0]] in range(-MAX_SHUFFLED, MAX_SHUFFLED + 1)
            if op.args[0] not in self.facts.runs and not (short and op.kind == "load"):
                rows[op.block, op.attr, op.kind, frozenset(own.plus(shared).terms.items())][op] = (
                    shift
                )
        for shifts in rows.values():
            for row in _in_short_rows(shifts):
                if self._may_move_together(row):
                    self.facts.short_rows |= dict.fromkeys(row.columns, row)

    def _may_move_together(self, row: ShortRow) -> bool:
        first, *_, last = row.columns
        assert first.block
        ops, needed = first.block.ops, []
        for top in ops[ops.index(first) : ops.index(last)]:
            for op in (top, *(inner for block in top.blocks for inner in block.walk())):
                if op in row.columns or op.kind in _QUIET or op.kind == first.kind == "load":
                    continue
                if op.kind in ("load", "store") and not _is_vector(op):
                    later = first.kind == "load"  # the ones that are moved past `op`
                    moved = (x for x in row.columns if (self.order[x] > self.order[op]) == later)
                    apart = all(self.polynomials.distance(x, op) for x in moved)
                    needed += [Separation(op.attr, first.attr, apart)] * (op.attr.space == "global")
                elif op.kind == "atomic" and first.kind == "load":
                    needed += [Separation(op.attr[0], first.attr)] * (op.attr[0].space == "global")
                elif op.kind not in _CROSSED[first.kind]:
                    return False
        return self._assume(needed)


def _in_short_rows(shifts: dict[Op, int]) -> Iterator[ShortRow]:
    """A row of stores has each column once. One of loads may skip some, and fits 16 bytes."""
    first = next(iter(shifts))
    loads, left = first.kind == "load", sorted(set(shifts.values()))
    if not loads and len(left) < len(shifts):
        return
    longest = min(MAX_SHUFFLED, 16 // first.attr.dtype.itemsize) if loads else MAX_SHUFFLED
    while left:
        near = [
            x
            for k, x in enumerate(left[:longest])
            if x - left[0] in (range(longest) if loads else [k])
        ]
        if len(near) > 1:
            yield ShortRow({op: shift - near[0] for op, shift in shifts.items() if shift in near})
        left = left[len(near) :]


def _is_cast_of(atom: Op, loop: Op) -> bool:
    return atom.kind == "cast" and atom.args[0] is loop


def _global_accesses(block: Block, *kinds: str) -> Iterator[tuple[Op, Buffer]]:
    for op in block.walk():
        if op.kind in kinds:
            buffer = op.attr[0] if op.kind == "atomic" else op.attr
            if buffer.space == "global":
                yield op, buffer
