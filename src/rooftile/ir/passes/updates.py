"""Under `over`, makes each unit's part count where several units update one element.

A store that follows a load of the same element stays as it is where the element is the unit's own.
Elsewhere `+=` and its like become atomics, and what no atomic can do fails a check. A unit that
reads the element again gets what its own atomic left, as if it had run alone from there on.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

from rooftile.ir.analyses.ownership import Ownership, Structure
from rooftile.ir.analyses.uniformity import Agreement, Uniformity, analyze
from rooftile.ir.builder import Builder
from rooftile.ir.messages import Message, Site
from rooftile.ir.nodes import Buffer, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.serial import left_by
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.types import UNSIGNED, bool_

_COMBINING = ("add", "sub", "mul", "and", "or", "xor", "min", "max")
_MAX_RESULTS = 16  # of updates that a unit remembers for one array, since each write tests them all
_SHARED = (
    "this writes an element of {} that it has read, and other units read that element too. Under "
    "`over` they run at once, so changes would be lost. Update it with one of += -= *= &= |= ^=, "
    "or with rt.atomic_add, rt.atomic_max and their like, which give the old element. Complex "
    "numbers have only += and -="
)


def _rewrites(structure: Structure) -> dict[Op, list[Op]]:
    """The stores that may undo another unit's update, each with the loads of its element so far."""
    loads: defaultdict[tuple[Buffer, Op], list[Op]] = defaultdict(list)
    found = {}
    for op in structure.program.body.walk():
        if op.kind not in ("load", "store") or op.attr.space != "global":
            continue
        unmasked = len(op.args) == 2 + (op.kind == "store")
        if unmasked and (not _width(op) or op.args[0] in structure.fixed):
            element = op.attr, structure.same(op.args[0])
            if op.kind == "load":
                loads[element].append(op)
            elif loads[element] or op.site in structure.program.updates:
                found[op] = loads[element][-8:]
    return found


def _width(access: Op) -> int:
    return (access.args[2] if access.kind == "store" else access).type.width


def _accesses(structure: Structure) -> dict[Buffer, list[Op]]:
    """For each array that is read and then written, the accesses that no two units may share."""
    accesses: dict[Buffer, dict[Op, None]] = {}
    for store, loads in _rewrites(structure).items():
        accesses.setdefault(store.attr, {}).update(dict.fromkeys(loads or [store]))
    for op in structure.program.body.walk():
        if op.kind == "atomic" and op.attr[0] in accesses:
            accesses[op.attr[0]][op] = None
    return {buffer: list(ops) for buffer, ops in accesses.items()}


class Updates:
    """The arrays that a program reads and then writes, and which of them its units share."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes: list[Op] = []  # the leaves on which it depends whether units share an array
        self.combined: list[Buffer] = []  # the arrays that `+=` and atomics change
        self._doubtful: dict[Buffer, list[Op]] = {}
        self.atomic = [buffer for buffer in program.buffers("atomic") if buffer.space == "global"]
        stored = set(program.buffers("store")) if program.over_rank else set()
        if not any(buffer in stored for buffer in program.buffers("load")):
            return
        marked = (
            op.attr
            for op in program.body.walk()
            if op.kind == "store" and op.site in program.updates
        )
        self.combined = [
            buffer
            for buffer in dict.fromkeys([*marked, *program.buffers("atomic")])
            if buffer.space == "global" and program.updates
        ]
        if self._find_doubtful(program):  # most are plain to see, with no need to simplify
            self._find_doubtful(_simplified(program))

    @property
    def neighbours(self) -> list[tuple[Buffer, Buffer]]:
        """The pairs of arrays in use of which one is written, if some launch may have atomics."""
        if not (self.atomic or self.combined or self._doubtful):
            return []
        written = self.program.buffers("store", "atomic")
        used = [b for b in self.program.buffers("load", "store", "atomic") if b.space == "global"]
        return [(a, b) for a, b in combinations(used, 2) if a in written or b in written]

    def _find_doubtful(self, program: Program) -> bool:
        sizes: dict[tuple[str, object], Op] = {}

        def unknown(leaf: Op) -> None:
            sizes[leaf.kind, leaf.attr] = leaf

        self._structure = Structure(program)
        self._doubtful = {
            buffer: ops
            for buffer, ops in _accesses(self._structure).items()
            if not Ownership(self._structure, lambda leaf: None).owned(ops)
        }
        asking = Ownership(self._structure, unknown)
        for ops in self._doubtful.values():
            for op in ops:
                asking.owned([op])
        grid = [Op("grid", program.index.scalar, attr=axis) for axis in range(program.over_rank)]
        for leaf in grid * bool(self._doubtful):
            unknown(leaf)
        self.sizes = list(sizes.values())
        return bool(self._doubtful)

    def shared(self, sizes: tuple[int, ...]) -> frozenset[Buffer]:
        """The arrays that units may share on a launch, given its value for each of `sizes`."""
        given = {(leaf.kind, leaf.attr): n for leaf, n in zip(self.sizes, sizes, strict=True)}
        ownership = Ownership(self._structure, lambda leaf: given.get((leaf.kind, leaf.attr)))
        return frozenset(b for b, ops in self._doubtful.items() if not ownership.owned(ops))

    def sharing(self, shared: Collection[Buffer], aliased: bool, apart: bool = False) -> Program:
        """The program for a launch whose units share these arrays.

        They are `aliased` if one may overlap another array that is written. The updates are
        `apart` if no two `neighbours` overlap.
        """
        if not shared:
            return self.program.but(updates_apart=True) if apart else self.program
        program = _simplified(self.program)
        program.updates_apart = apart
        program.messages = list(program.messages)
        rewrite(program, _Sharing(program, shared, aliased).rule)
        remove_dead_code(program)
        return program


def _simplified(original: Program) -> Program:
    simplify(program := clone(original))
    return program


@dataclass(frozen=True)
class _Combination:
    """A store of `how(load, operand)`, which one atomic can do."""

    load: Op
    how: str
    place: int  # of the operand, among those of the op that combines
    keeps_nan: bool = True  # not Python's `max(old, new)` or `min`, which pass a new NaN by


@dataclass(frozen=True)
class _Seen:
    """Slots for an element as a unit last saw it, if it has not written that element since."""

    valid: Slot
    offset: Slot
    value: Slot

    @classmethod
    def none_yet(cls, b: Builder, buffer: Buffer) -> _Seen:
        slots = [Slot(dtype.scalar) for dtype in (bool_, b.program.index, buffer.dtype)]
        for slot in slots:
            b.set(slot, b.const(0, slot.type))
        return cls(*slots)

    def keep(self, b: Builder, offset: Op, value: Op) -> None:
        b.set(self.valid, b.const(True, bool_))
        b.set(self.offset, offset)
        b.set(self.value, value)

    def is_at(self, b: Builder, offset: Op) -> Op:
        return b.apply("and", b.get(self.valid), b.apply("eq", b.get(self.offset), offset))

    def forget(self, b: Builder, write: Op | None) -> None:
        """If `write` may reach the element. None stands for a write to anywhere."""
        kept = b.const(False, bool_)
        if write and not (write.kind == "store" and _width(write)):
            elsewhere = b.apply("ne", b.get(self.offset), write.args[0])
            kept = b.apply("and", b.get(self.valid), elsewhere)
        b.set(self.valid, kept)


class _Sharing:
    def __init__(self, program: Program, shared: Collection[Buffer], aliased: bool) -> None:
        self.program = program
        self.aliased = aliased
        self.structure = structure = Structure(program)
        self.uses = Counter(arg for op in program.body.walk() for arg in op.args)
        self.order = {op: place for place, op in enumerate(program.body.walk())}
        self.along: list[Uniformity] = [analyze(program, along=a) for a in range(program.over_rank)]
        self.atomics: dict[Op, _Combination] = {}
        self.refused: dict[Op, dict[int, int]] = {}  # if it has more units than these, by axis
        self.exchanged: set[Op] = set()
        self.watched: set[Op] = set()  # loads, and the stores that must find what they read
        self.replaced: dict[Op, bool] = {}  # watched at less cost; with whether it uses the loads
        self.last_reads: dict[Buffer, _Seen] = {}
        self.results: dict[Op, _Seen] = {}  # for atomics, and the loads of their elements after
        self.results_in: defaultdict[Buffer, list[_Seen]] = defaultdict(list)
        rewrites = {op: loads for op, loads in _rewrites(structure).items() if op.attr in shared}
        self.written: dict[tuple[Buffer, Op], int] = {}
        taken: set[Op] = set()
        for store, loads in rewrites.items():
            loads = [load for load in loads if load not in taken]
            self._plan(store, loads)
            self.written[store.attr, structure.same(store.args[0])] = self.order[store]
            if store in self.atomics:
                taken.add(self.atomics[store].load)
        self._make_slots(taken)

    def _plan(self, store: Op, loads: list[Op]) -> None:
        marked, of_vectors = store.site in self.program.updates, any(map(_width, [store, *loads]))
        combination = None if of_vectors else self._combination(store, loads)
        if combination and (marked or not self._read_by_all([combination.load])):
            self.atomics[store] = combination
            loads = [load for load in loads if load is not combination.load]
        elif marked and store.args[2].constant is not None:  # as `&= 0` leaves it
            self.exchanged.add(store)
        if axes := self._read_by_all(loads):
            self.refused[store] = dict.fromkeys(axes, 1)
            return
        if limits := self._limits(store, loads):
            self.refused[store] = limits
        if of_vectors or not loads:
            return
        if any(levels.values[store.args[0]] is Agreement.CUBE for levels in self.along):
            self.watched.update([store, *loads])
        elif not combination and store.attr.step == store.attr.dtype.itemsize:
            self.watched.update([store, *loads])
            self.replaced[store] = _may_use(store.args[2], loads)

    def _read_by_all(self, loads: list[Op]) -> list[int]:
        """The axes along which every unit makes one of these loads, of the same element."""
        return [
            axis
            for axis, levels in enumerate(self.along)
            if any(
                max(levels.control[op], levels.values[op.args[0]]) is Agreement.CUBE for op in loads
            )
        ]

    def _limits(self, store: Op, loads: list[Op]) -> dict[int, int]:
        """How many units along an axis are apart, where the index is as `i // 2` or `i % 8` is."""
        limits = {}
        for axis, levels in enumerate(self.along):
            if any(
                max(levels.control[op], levels.control[store]) is Agreement.CUBE for op in loads
            ):
                if most := _period(store.args[0], levels):
                    limits[axis] = most
        return limits

    def _combination(self, store: Op, loads: list[Op]) -> _Combination | None:
        value = store.args[2]
        written = self.written.get((store.attr, self.structure.same(store.args[0])), -1)

        def fresh_load(op: Op, uses: int = 1) -> Op | None:
            if op.kind == "cast" and self.uses[op] == uses:
                op, uses = op.args[0], 1
            return (
                op if op in loads and self.uses[op] == uses and self.order[op] > written else None
            )

        if load := fresh_load(value):  # as `+= 0` leaves it
            return _Combination(load, "", 0) if load is value else None
        value = value.args[0] if value.kind == "cast" and self.uses[value] == 1 else value
        if self.uses[value] > 1:
            return None
        if value.kind == "select" and value.args[0].kind == "lt" and self.uses[value.args[0]] == 1:
            test, new, old = value.args
            if {*test.args} == {new, old} and (load := fresh_load(old, 2)) and new.dtype.is_float:
                return _Combination(load, "max" if test.args[0] is old else "min", 1, False)
        for place in (1, 0) if value.kind in _COMBINING else ():
            if (load := fresh_load(value.args[1 - place])) and (place or value.kind != "sub"):
                return _Combination(load, value.kind, place)
        return None

    def _make_slots(self, taken: set[Op]) -> None:
        body, b = self.program.body, Builder(self.program)
        ops, body.ops = body.ops, []
        updates: defaultdict[tuple[Buffer, Op], list[Op]] = defaultdict(list)
        latest: dict[Buffer, list[Op]] = {}  # for a load that may spell their element another way
        for op in self.order:
            if op in self.watched and op.attr not in self.last_reads:
                self.last_reads[op.attr] = _Seen.none_yet(b, op.attr)
            if op in self.atomics:
                latest[op.attr] = updates[op.attr, self.structure.same(op.args[0])]
                latest[op.attr].append(op)
            elif op.kind == "load" and op not in taken and not _width(op):
                element = op.attr, self.structure.same(op.args[0])
                if earlier := updates.get(element) or latest.get(op.attr):
                    if not (result := self.results.get(earlier[0])):
                        kept = self.results_in[op.attr]
                        is_full = len(kept) == _MAX_RESULTS
                        kept.append(
                            result := kept.pop(0) if is_full else _Seen.none_yet(b, op.attr)
                        )
                    self.results.update(dict.fromkeys([*earlier, op], result))
        body.ops += ops

    def rule(self, b: Builder, op: Op) -> Op | None:
        if op.kind == "load":
            return self._load(b, op) if op in self.watched or op in self.results else op
        if op.kind not in ("store", "atomic"):
            return op
        if op in self.refused:
            limits = self.refused[op].items()
            alone = (b.apply("le", b.leaf("grid", axis), b.index(most)) for axis, most in limits)
            self._check(b, op, reduce(lambda x, y: b.apply("and", x, y), alone))
        written = op.attr[0] if op.kind == "atomic" else op.attr
        for buffer, results in self.results_in.items():
            if buffer is written or (self.aliased and written.space == "global"):
                for result in results:
                    result.forget(b, op if buffer is written else None)
        replaced = op in self.atomics or op in self.exchanged or op in self.watched
        old = self._atomic(b, op) if replaced else None
        if last := self.last_reads.get(written):
            if old and op in self.watched:
                stale = b.apply("ne", _bits(b, old), _bits(b, b.get(last.value)))
                if self.replaced.get(op) is False:  # units may all set a mark that they found unset
                    differs = b.apply("ne", _bits(b, old), _bits(b, op.args[2]))
                    stale = b.apply("and", stale, differs)
                lost = b.apply("and", last.is_at(b, op.args[0]), stale)
                self._check(b, op, b.apply("not", lost))
            last.forget(b, op)
        return None if old else op

    def _load(self, b: Builder, load: Op) -> Op:
        offset = load.args[0]
        if result := self.results.get(load):
            found = Slot(load.type)
            b.set(found, b.get(result.value))
            with b.inside(b.control("if", result.is_at(b, offset)).blocks[1]):
                b.set(found, b.load(load.attr, offset, site=load.site))
            value = b.get(found)
        else:
            value = b.load(load.attr, offset, site=load.site)
        if load in self.watched:
            self.last_reads[load.attr].keep(b, offset, value)
        return value

    def _atomic(self, b: Builder, store: Op) -> Op:
        buffer, how, operand = store.attr, "exchange", store.args[2]
        how = "replace" if store in self.replaced else how
        if combination := self.atomics.get(store):
            how, operand = _operands(b, combination, store)
        attr, type = (buffer, how), buffer.dtype.scalar
        old = b.effect("atomic", store.args[0], operand, type=type, attr=attr, site=store.site)
        if result := self.results.get(store):
            result.keep(b, store.args[0], left_by(b, how, old, operand))
        return old

    def _check(self, b: Builder, store: Op, condition: Op) -> None:
        b.effect("check", condition, attr=len(self.program.messages))
        text = _SHARED.format(store.attr.name)
        self.program.messages.append(Message((text,), store.site or Site(())))


def _period(offset: Op, levels: Uniformity) -> int:
    """The first position, if one is known, at which `offset` is what it is at position 0."""
    pending, seen, periods = [offset], {offset}, []
    while pending:
        if levels.values[op := pending.pop()] is Agreement.CUBE:
            continue
        if op.block is None or OPS[op.kind].effect is not Effect.PURE:
            return 0
        n = op.args[-1].constant if op.args[0].kind == "position" else None
        if n and n > 0 and (op.kind == "shr" or (op.kind == "floordiv" and n > 1)):
            periods.append(1)
        elif n and n > 0 and op.kind in ("mod", "and"):
            periods.append(n if op.kind == "mod" else (n + 1) & ~n)
        else:
            pending += (fresh := set(op.args) - seen)
            seen |= fresh
    return periods[0] if len(periods) == 1 else 0


def _may_use(value: Op, loads: list[Op]) -> bool:
    pending, seen = [value], {value}
    while pending:
        if (op := pending.pop()).kind == "get" or op in loads:
            return True
        pending += (fresh := set(op.args) - seen)
        seen |= fresh
    return False


def _operands(b: Builder, combination: _Combination, store: Op) -> tuple[str, Op]:
    """The atomic's kind and operand."""
    how, dtype, value = combination.how, store.attr.dtype, store.args[2]
    if not how:
        return "mul" if dtype.is_float else "or", b.const(dtype.is_float, dtype)
    operand = (value.args[0] if value.kind == "cast" else value).args[combination.place]
    if not combination.keeps_nan:
        neutral = b.const(-math.inf if how == "max" else math.inf, operand.type)
        operand = b.select(b.apply("ne", operand, operand), neutral, operand)
    if how == "sub":
        how, operand = "add", b.apply("neg", operand)
    if dtype.is_int and operand.dtype.is_int and how not in ("min", "max"):
        operand = b.cast(operand, dtype)  # only its low bits reach the element
    return how, operand


def _bits(b: Builder, value: Op) -> Op:
    return b.bitcast(value, UNSIGNED[value.dtype.bits]) if value.dtype.is_float else value
