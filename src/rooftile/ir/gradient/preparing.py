"""Brings a traced program to the form that is differentiated.

It has scalars only, and no masks. Each `+=` is one op, and a unit does not load what it knows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.ownership import Structure
from rooftile.ir.analyses.polynomials import Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.nesting import LOOPS, Nesting, is_pure
from rooftile.ir.nodes import Block, Buffer, Op, Program, Slot
from rooftile.ir.ops import FITS
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.slots import is_visible
from rooftile.ir.passes.unroll import unroll_loops
from rooftile.ir.passes.vectors import split_vectors
from rooftile.ir.rewriting import clone, rebuild, rewrite

_MOST_TRIPS, _MOST_UNROLLED = 16, 1200
_MOST_KNOWN = 64  # elements of an array that is written, since each write is compared with all


def scalar_form(traced: Program) -> Program:
    """The steps that hold however the arguments overlap."""
    program = clone(traced)
    program.fast_math = False  # or the copies of a comparison could disagree
    split_vectors(program)
    rewrite(program, _plainly)
    simplify(program)
    while unroll_loops(program, _MOST_UNROLLED, lambda _, trips: trips <= _MOST_TRIPS):
        simplify(program)
    if _promote_local_arrays(program):
        simplify(program)
    return program


def separate_form(original: Program) -> Program:
    """The steps for a program whose written arrays overlap no others."""
    program = clone(original)
    _reuse_elements(program, set(program.buffers("load")) - {*program.buffers("store", "atomic")})
    _join_updates(program)
    _reuse_elements(program, set(program.buffers("load")))
    simplify(program)
    if _count_in_closed_form(program):
        simplify(program)
    _hoist(program)
    return program


def _plainly(b: Builder, op: Op) -> Op | None:
    if op.kind in ("print", "prefetch") or (op.kind == "check" and op.args[0].kind in FITS):
        return None
    if op.kind not in ("load", "store") or len(op.args) < 3 + (op.kind == "store"):
        return op
    if op.kind == "load":
        b.set(slot := Slot(op.type), b.const(0, op.type))
    with b.inside(b.control("if", op.args[-1]).blocks[0]):
        access = b.append(Op(op.kind, op.type, op.args[:-1], op.attr, site=op.site))
        if op.kind == "store":
            return None
        b.set(slot, access)
    return b.get(slot)


def _promote_local_arrays(program: Program) -> bool:
    """Those with only constant indices become slots."""
    accesses = [op for op in program.body.walk() if op.kind in ACCESSES]
    indexed = {
        buffer_of(op) for op in accesses if op.kind == "atomic" or op.args[0].kind != "const"
    }
    slots = {
        (op.attr, op.args[0].attr): Slot(op.attr.dtype.scalar)
        for op in accesses
        if buffer_of(op).space == "local" and buffer_of(op) not in indexed
    }
    for op in accesses:
        if op.args[0].kind == "const" and (slot := slots.get((op.attr, op.args[0].attr))):
            op.kind, op.args, op.attr = "get" if op.kind == "load" else "set", op.args[2:], slot
    b, rest, program.body.ops = Builder(program), program.body.ops, []
    for slot in slots.values():
        b.set(slot, b.const(0, slot.type))
    program.body.ops += rest
    return bool(slots)


def _apart(polynomials: Polynomials, first: Op, second: Op) -> bool:
    """Whether the indices in two offsets differ by constants."""
    gap = polynomials.of(first).plus(polynomials.of(second), -1).terms
    return bool(gap) and all([x.kind for x in term] in ([], ["stride"]) for term in gap)


def _reuse_elements(program: Program, buffers: set[Buffer]) -> None:
    known: defaultdict[Buffer, dict[Op, Op]] = defaultdict(dict)  # the access, by its offset
    apart = partial(_apart, Polynomials())

    def rule(b: Builder, op: Op) -> Op:
        for inner in op.blocks[0].walk() if op.kind in LOOPS else ():
            if inner.kind in ("store", "atomic"):
                known.pop(buffer_of(inner), None)
        if op.kind not in ACCESSES or buffer_of(op) not in buffers:
            return rebuild(b, op)
        buffer, offset = buffer_of(op), op.args[0]
        if op.kind != "load":
            recent = list(known[buffer].items())[-_MOST_KNOWN:]
            known[buffer] = {at: access for at, access in recent if apart(at, offset)}
        elif (earlier := known[buffer].get(offset)) and is_visible(earlier):
            return earlier if earlier.kind == "load" else earlier.args[2]
        if op.kind != "atomic":
            known[buffer][offset] = op
        return op

    rewrite(program, rule)


def _join_updates(program: Program) -> None:
    """Make an atomic of each `x[k] += v`, unless the unit has another use for that element."""
    ops, same = list(program.body.walk()), Structure(program).same
    uses = Counter(arg for op in ops for arg in op.args)
    loads: defaultdict[tuple[Buffer, Op], set[Op]] = defaultdict(set)
    unwritten: defaultdict[Buffer, list[Op]] = defaultdict(list)  # loads that no write may have met
    apart = partial(_apart, Polynomials())
    updates: dict[Op, tuple[Op, Op, int]] = {}  # the load, the sum, and its other operand's place

    def alone(op: Op) -> Op:
        return op.args[0] if op.kind == "cast" and uses[op] == 1 else op

    for op in ops:
        if op.kind not in ACCESSES or buffer_of(op).space != "global":
            continue
        element = buffer_of(op), same(op.args[0])
        if op.kind == "load":
            loads[element].add(op)
            unwritten[op.attr].append(op)
            continue
        earlier = unwritten[element[0]]
        fresh = loads[element].intersection(earlier)
        earlier[:] = [x for x in earlier[-_MOST_KNOWN:] if apart(x.args[0], op.args[0])]
        if op.kind == "store" and (total := alone(op.args[2])).dtype.kind == op.attr.dtype.kind:
            for place in {"add": (1, 0), "sub": (1,)}.get(total.kind, ()):
                load = alone(total.args[1 - place])
                if load in fresh and load.block is op.block and uses[load] == uses[total] == 1:
                    updates[op] = load, total, place
    joined = {load for load, _, _ in updates.values()}
    updates = {op: x for op, x in updates.items() if loads[op.attr, same(op.args[0])] <= joined}

    def rule(b: Builder, op: Op) -> Op | None:
        if op not in updates:
            return op
        _, total, place = updates[op]
        added = b.apply("neg", total.args[place]) if total.kind == "sub" else total.args[place]
        kind = op.attr.dtype.scalar
        b.effect("atomic", op.args[0], added, type=kind, attr=(op.attr, "add"), site=op.site)
        return None

    rewrite(program, rule)
    simplify(program)


def _count_in_closed_form(program: Program) -> bool:
    """Give an int that grows by a constant in each pass as a formula, which need not be kept."""
    b, changed = Builder(program), False
    for loop in [op for op in program.body.walk() if op.kind in LOOPS]:
        body, home = loop.blocks[0], loop.block
        sets = Counter(op.attr for op in body.walk() if op.kind == "set")
        steps = {
            op.args[0].args[0]: op.args[0].args[1]
            for op in body.ops
            if op.kind == "set" and sets[op.attr] == 1 and _is_step(op, body)
        }
        if not (steps and home) or (loop.args and loop.args[2].constant != 1):
            continue
        if loop.kind == "loop":
            loop.kind, loop.type, loop.attr = "for", program.index.scalar, None
            loop.args = b.index(0), b.index(program.index.bounds[1]), b.index(1)
        for get, step in steps.items():
            start, at = Op("get", get.type, attr=get.attr), body.ops.index(get)
            start.block = home
            home.ops.insert(home.ops.index(loop), start)
            with b.inside(formula := Block()):
                passes = b.cast(b.apply("sub", loop, loop.args[0]), get.dtype)
                get.kind, get.args, get.attr = "add", (start, b.apply("mul", passes, step)), None
            for op in formula.ops:
                op.block = body
            body.ops[at:at] = formula.ops
        changed = True
    return changed


def _is_step(assignment: Op, body: Block) -> bool:
    total = assignment.args[0]
    if total.kind != "add" or not total.dtype.is_int or total.args[1].constant is None:
        return False
    old = total.args[0]
    return old.kind == "get" and old.attr is assignment.attr and old.block is body


def _hoist(program: Program) -> None:
    """Move fixed values to the start, and ints out of the loops that do not change them.

    A function that gives a gradient by hand reads the variables around it before it starts.
    """
    nesting, first = Nesting(program), list[Op]()
    before: defaultdict[Op, list[Op]] = defaultdict(list)
    inside = {op: set(nesting.around(op)) | {op} for op in nesting.ops}
    own: dict[Op, set[Slot]] = {}
    for op in nesting.ops:
        outer = None
        if op.kind == "by_hand":
            own[op] = {inner.attr for inner in op.blocks[0].walk() if inner.kind == "set"}
        elif nesting.is_fixed(op):
            first.append(op)
            inside[op] = set()
        elif op.kind == "get":
            outer = next((x for x in inside[op] if x in own and op.attr not in own[x]), None)
        elif is_pure(op) and not any(x.dtype.is_float for x in (op, *op.args)):
            needed = set[Op]().union(*(inside.get(arg, ()) for arg in op.args))
            outer = next((x for x in reversed(nesting.loops(op)) if x not in needed), None)
        if outer:
            before[outer].append(op)
            inside[op] = inside[outer] - {outer}
    moved = {*first, *(op for ops in before.values() for op in ops)}
    blocks: list[Block] = list(nesting.stretches)
    for block in blocks:
        stay = (op for op in block.ops if op not in moved)
        block.ops = first * (block is program.body) + [x for op in stay for x in (*before[op], op)]
        for op in block.ops:
            op.block = block
