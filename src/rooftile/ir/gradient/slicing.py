"""Makes an argument of each slice, such as `u[t]` and `u[t + 1]`, that a kernel picks by a number.

A step through a history of states then reads and writes different arrays, so it needs no copy of
the history, and its gradient touches only those slices.
"""

from __future__ import annotations

from typing import NamedTuple

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.ownership import Structure
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.nesting import Nesting
from rooftile.ir.gradient.source import reached
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.rewriting import rewrite

_MAX_SLICES = 8


class SliceOf(NamedTuple):
    whole: Buffer
    axis: int
    at: Polynomial  # of arguments and sizes


def split_slices(program: Program) -> dict[Buffer, SliceOf]:
    """Appends the slices to the parameters. Their array stays one, which nothing touches."""
    accesses: dict[Buffer, list[Op]] = {}
    for op in program.body.walk():
        if op.kind in ACCESSES and buffer_of(op).space == "global":
            accesses.setdefault(buffer_of(op), []).append(op)
    polynomials, nesting, strided = Polynomials(), Nesting(program), Structure(program).strided
    slices: dict[Buffer, SliceOf] = {}
    moved: dict[Op, tuple[Buffer, Polynomial]] = {}
    for whole, ops in accesses.items():
        offsets = [polynomials.of(op.args[0]) for op in ops]
        if any(x.block and x in strided for offset in offsets for x in offset.atoms):
            continue
        for axis in range(whole.ndim if whole.ndim > 1 else 0):
            stride = polynomials.atom(Op("stride", program.index.scalar, attr=(whole, axis)))
            indices = [offset.factor(stride) for offset in offsets]
            distinct = [at for k, at in enumerate(indices) if at not in indices[:k]]
            atoms = [atom for at in distinct[: _MAX_SLICES + 1] for atom in at.atoms]
            if len(distinct) > _MAX_SLICES or not all(map(nesting.is_fixed, atoms)):
                continue
            if not any(op.kind == "arg" for op in reached(atoms, lambda op: op.args)):
                continue
            units = whole.unit_strides[:axis] + whole.unit_strides[axis + 1 :]
            parts = [
                Buffer(whole.name, "global", whole.dtype, (), units, whole.alignment)
                for _ in distinct
            ]
            slices |= {x: SliceOf(whole, axis, at) for x, at in zip(parts, distinct, strict=True)}
            for op, offset, at in zip(ops, offsets, indices, strict=True):
                moved[op] = parts[distinct.index(at)], offset.split({stride}.__contains__)[1]
            break
    program.params += slices
    if moved:
        _move(program, slices, moved)
    return slices


def _move(
    program: Program, slices: dict[Buffer, SliceOf], moved: dict[Op, tuple[Buffer, Polynomial]]
) -> None:
    def rule(b: Builder, op: Op) -> Op:
        if op not in moved:
            return op
        part, offset = moved[op]
        whole, gone, _ = slices[part]

        def own(atom: Op) -> Op:
            if atom.kind == "stride" and atom.attr[0] is whole:
                return b.leaf("stride", (part, atom.attr[1] - (atom.attr[1] > gone)))
            return atom if atom.block else b.leaf(atom.kind, atom.attr, atom.dtype)

        op.args = offset.build(b, own), *op.args[1:]
        op.attr = (part, op.attr[1]) if op.kind == "atomic" else part
        return op

    rewrite(program, rule)
