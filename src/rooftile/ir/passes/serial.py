"""Turns the atomics that a device lacks into plain loads and stores."""

from __future__ import annotations

from contextlib import ExitStack

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.types import UNSIGNED, f32


def _replaces(op: Op) -> bool:
    return op.kind == "atomic" and op.attr[1] == "replace"


def without_replacements(program: Program) -> Program:
    if any(map(_replaces, program.body.walk())):
        program = clone(program)
        rewrite(program, lambda b, op: _plain_update(b, op) if _replaces(op) else op)
    return program


def avoid_missing_atomics(program: Program, most_bits: int) -> None:
    """Run all of an `over` program's units in one, if it needs an atomic that the device lacks.

    No device has atomics of misaligned elements, and this one none of over `most_bits`.
    """
    atomics = [op.attr[0] for op in program.body.walk() if op.kind == "atomic"]
    missing = any(
        buffer.space == "global"
        and (buffer.dtype.bits > most_bits or buffer.step < buffer.dtype.itemsize)
        for buffer in atomics
    )
    if not (program.over_rank and missing):
        return
    rewrite(program, lambda b, op: _plain_update(b, op) if op.kind == "atomic" else op)
    body, program.body = program.body, Block()
    b, axes = Builder(program), range(program.over_rank)
    with ExitStack() as nest:
        for axis in axes:
            first = b.control("if", b.apply("eq", b.leaf("position", axis), b.index(0)))
            nest.enter_context(b.inside(first.blocks[0]))
        counters = []
        for axis in axes:
            counters.append(b.control("for", b.index(0), b.leaf("grid", axis), b.index(1)))
            nest.enter_context(b.inside(counters[-1].blocks[0]))
        for op in body.walk():
            op.args = tuple(counters[x.attr] if x.kind == "position" else x for x in op.args)
        for op in body.ops:
            b.append(op)


def _plain_update(b: Builder, op: Op) -> Op:
    (buffer, how), new = op.attr, op.args[-1]
    old = b.load(buffer, op.args[0], site=op.site)
    if how == "cas":
        found, expected = (b.bitcast(x, UNSIGNED[op.dtype.bits]) for x in (old, op.args[1]))
        new = b.select(b.apply("eq", found, expected), new, old)
    else:
        new = left_by(b, how, old, new)
    b.store(buffer, op.args[0], new, site=op.site)
    return old


def left_by(b: Builder, how: str, old: Op, operand: Op) -> Op:
    """The element that an atomic other than "cas" leaves, where it found `old`."""
    if how in ("exchange", "replace"):
        return operand
    dtype = f32 if operand.dtype.is_narrow_float else operand.dtype
    return b.cast(b.apply(how, b.cast(old, dtype), b.cast(operand, dtype)), old.dtype)
