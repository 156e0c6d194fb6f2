"""The cost model for updates: how many threads to use, and which arrays get private copies.

It is generated code, which a launch runs on its own sizes. Costs are in cycles.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.text import Reg, constant
from rooftile.ir.analyses.atomics import ACCESSES
from rooftile.ir.analyses.frequencies import UNKNOWN_PASSES, frequencies
from rooftile.ir.nodes import Buffer, Op

SMALL_BYTES = 64 << 10  # threads would fight over the lines of such an array
MAX_COPIED_BYTES = 256 << 20  # in all of a launch's copies
PLAIN = 2.0  # an update
LOCKED = 25.0  # one that is locked,
CONTENDED = 60.0  # and its share of the time in which other threads can only wait
COPIED_BYTE = 0.3  # clearing a byte of a copy, and merging it
_WORK_PER_COPIED_BYTE = 12  # beside this much, copies that threads do not need cost little
_OP = 0.4  # any other instruction
_REGISTER_LANES = 8
_ENDLESS = 1000

Terms = dict[tuple[Op, ...], float]  # a sum, by the loops whose passes multiply each term


@dataclass(frozen=True)
class Teamwork:
    threads: Reg
    copies_large: Reg  # whether each thread gets a copy of the arrays that are not small


def choose(frame: TaskFrame, threads: Reg, sizes: dict[Buffer, Reg]) -> Teamwork:
    """`sizes` are the bytes that a copy of each destination would take."""
    code, destinations = frame.code, frame.ledger.destinations
    zero, most = constant(0, "double"), code.convert("sitofp", threads, "double")

    def total(*values: Reg) -> Reg:
        return reduce(lambda a, b: code.binary("fadd", a, b), values)

    def times(value: Reg, factor: float) -> Reg:
        return code.binary("fmul", value, value.like(factor))

    cycles, updates = _count(frame)
    work, waiting, locking, avoidable, copied = _evaluate(frame, cycles), zero, zero, zero, zero
    for buffer, size in sizes.items():
        count, small = _evaluate(frame, updates[buffer]), code.compare("ule", size, SMALL_BYTES)
        if destinations[buffer].how:
            length = code.convert("uitofp", size, "double")
            avoidable = total(avoidable, code.select(small, zero, times(count, LOCKED)))
            copied = total(copied, code.select(small, zero, length))
        elif not destinations[buffer].owned:
            locking = total(locking, times(count, LOCKED))
            waiting = total(waiting, code.select(small, times(count, CONTENDED), zero))
    shared, merging = total(work, locking), times(copied, COPIED_BYTE)
    when_locked = total(code.binary("fdiv", total(shared, avoidable), most), waiting)
    # With t threads: shared / t + (t - 1) * merging + waiting.
    best = code.intrinsic("sqrt", code.binary("fdiv", shared, merging))
    room = total(code.binary("fdiv", zero.like(MAX_COPIED_BYTES), copied), zero.like(1))
    for limit in (most, room):
        best = code.select(code.compare("olt", best, limit), best, limit)
    best = code.select(code.compare("ogt", best, 1), code.intrinsic("rint", best), zero.like(1))
    others = code.binary("fmul", total(best, zero.like(-1)), merging)
    when_copied = total(code.binary("fdiv", shared, best), others, waiting)
    copies = code.compare("olt", when_copied, when_locked)
    alone = code.compare("ole", work, code.select(copies, when_copied, when_locked))
    team = code.select(copies, code.convert("fptosi", best, "i64"), threads)
    return Teamwork(code.select(alone, constant(1), team), copies)


def affordable_copies(frame: TaskFrame, size: Reg) -> Reg:
    """How many copies of `size` bytes cost little beside the launch's work."""
    code, work = frame.code, _evaluate(frame, _count(frame)[0])
    cost = code.convert("uitofp", code.binary("or", size, 1), "double")
    count = code.binary("fdiv", work, code.binary("fmul", cost, cost.like(_WORK_PER_COPIED_BYTE)))
    return code.convert("fptosi", code.intrinsic("minnum", count, count.like(2**31)), "i64")


def _count(frame: TaskFrame) -> tuple[Terms, dict[Buffer, Terms]]:
    """For one unit: its cycles where updates are plain, and the updates of each array."""
    facts, analysis = frame.facts, frame.ledger.analysis(frame.program)

    def passes(loop: Op) -> float:
        """A loop of unknown length that updates nothing may be all of the work."""
        if frame.program.strips:  # their loop is the only one
            return max(frame.program.strips.values())
        atomics = (op for op in loop.blocks[0].walk() if op.kind == "atomic")
        return _ENDLESS if all(map(analysis.may_wait, atomics)) else UNKNOWN_PASSES

    cycles: Terms = defaultdict(float)
    updates: dict[Buffer, Terms] = defaultdict(lambda: defaultdict(float))
    for op, (times, loops) in frequencies(frame.program.body, passes):
        accesses = op.kind in ACCESSES
        varies = facts.varies(op.args[0] if accesses else op)
        if op.kind == "atomic" and op.attr[0].space == "global" and not analysis.is_total(op):
            updates[op.attr[0]][loops] += times / (1 if varies else facts.lanes)
        sharing = min(facts.lanes, _REGISTER_LANES) if varies else facts.lanes
        if accesses and facts.strides[op.args[0]] not in (0, 1):
            cycles[loops] += times * PLAIN
        else:
            cycles[loops] += times * (PLAIN if op.kind == "atomic" else _OP) / sharing
    return cycles, updates


def _evaluate(frame: TaskFrame, terms: Terms) -> Reg:
    """For all of the launch's units."""
    code, program = frame.code, frame.program

    def product(start: Reg, sizes: Iterable[Reg]) -> Reg:
        factors = (code.convert("sitofp", size, "double") for size in sizes)
        return reduce(lambda a, b: code.binary("fmul", a, b), factors, start)

    def passes(loop: Op) -> Reg:
        start, stop = map(frame.leaf, loop.args[:2])
        return code.intrinsic("smax", code.binary("sub", stop, start), stop.like(0))

    result, units = constant(0, "double"), 1 if program.over_rank else program.units
    for loops, times in terms.items():
        term = product(result.like(min(times * units, 1e100)), map(passes, loops))
        result = code.binary("fadd", result, term)
    return product(result, map(frame.units_along, range(program.over_rank or 3)))
