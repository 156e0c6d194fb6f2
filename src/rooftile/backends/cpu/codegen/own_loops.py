"""A unit's own loops, where units run one at a time."""

from __future__ import annotations

from functools import reduce
from itertools import pairwise

from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.unroll import copy_ops

_MAX_COPIED = 100  # ops in a loop
_ANY_ORDER = ("add", "min", "max", "and", "or", "xor")  # on ints


def _innermost(program: Program) -> list[Op]:
    return [
        op
        for op in program.body.walk()
        if op.kind == "for" and op.args[2].constant == 1 and op.dtype is program.index
        if not any(inner.kind in ("for", "loop") for inner in op.blocks[0].walk())
    ]


def check_ends_first(program: Program) -> None:
    """Where an index such as `k + 1` is in range at both ends of a loop, run a copy of the loop
    that does not check it."""
    polynomials = Polynomials()
    for loop in _innermost(program):
        body, outer = loop.blocks[0], loop.block
        inside = set(body.walk())
        shifts: dict[Op, Polynomial] = {}
        for op in body.ops:
            if op.kind == "check" and op.args[0].kind == "in_range":
                index, extent = op.args[0].args
                moving, shift = polynomials.of(index).split(lambda atom: atom is loop)  # noqa: B023
                if moving.terms == {(loop,): 1} and inside.isdisjoint([*shift.atoms, extent]):
                    shifts[op] = shift
        if not shifts or len(inside) > _MAX_COPIED or outer is None:
            continue
        at = outer.ops.index(loop)
        later, outer.ops = outer.ops[at + 1 :], outer.ops[:at]
        b = Builder(program)
        with b.inside(outer):
            tests = []
            for check, shift in shifts.items():
                first, end = (b.apply("add", bound, shift.build(b)) for bound in loop.args[:2])
                ends = b.index(0), first, end, check.args[0].args[1]
                tests += [b.apply("le", *pair) for pair in pairwise(ends)]
            safe = reduce(lambda x, y: b.apply("and", x, y), dict.fromkeys(tests))
            checked, unchecked = b.control("if", b.apply("not", safe), attr="rare").blocks
        checked.ops = copy_ops([loop], checked, {})
        body.ops = [op for op in body.ops if op not in shifts]
        unchecked.ops, loop.block = [loop], unchecked
        outer.ops += later


def vector_loops(program: Program) -> set[Op]:
    """The loops whose passes LLVM can run side by side, with the same result."""
    polynomials = Polynomials()
    return {loop for loop in _innermost(program) if _has_free_passes(loop, polynomials)}


def _is_total(update: Op, before: Op, ops: list[Op]) -> bool:
    """Whether a variable takes in an int, perhaps under a condition, and is not otherwise used."""
    chain = [update.args[0]]
    if chain[0].kind == "select" and before in chain[0].args[1:]:
        chain += [x for x in chain[0].args[1:] if x is not before]
    total = chain[-1]
    if not (total.dtype.is_int and total.kind in _ANY_ORDER and before in total.args):
        return False
    return sum(x is before or x in chain for user in ops for x in user.args) == 2 * len(chain)


def _has_free_passes(loop: Op, polynomials: Polynomials) -> bool:
    ops = loop.blocks[0].ops
    stores = [op for op in ops if op.kind == "store"]
    read = {op.attr: op for op in ops if op.kind == "get"}
    changing = {loop}
    for op in ops:
        if op.kind == "get" or not changing.isdisjoint(op.args):
            changing.add(op)
        if op.kind in ("load", "store"):
            moving = polynomials.of(op.args[0]).split(changing.__contains__)[0].terms
            if moving != {(loop,): 1} and (moving or op.kind == "store"):
                return False
            if any(x.attr is op.attr and polynomials.distance(x, op) != 0 for x in stores):
                return False
        elif op.kind == "set" and op.attr in read:
            if not _is_total(op, read[op.attr], ops):
                return False
        elif op.kind not in ("get", "set") and OPS[op.kind].effect is not Effect.PURE:
            return False
    return True
