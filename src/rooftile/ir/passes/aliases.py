"""Finds updates that are spelled with two arguments, as `a[0] = b[0] + v` is where a is b."""

from __future__ import annotations

from collections import defaultdict

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import clone, rewrite

_OF_AN_AXIS = ("extent", "stride")


def possible_aliases(program: Program) -> list[tuple[Buffer, Buffer]]:
    """Pairs of an array that is written, and another that was read at the same indices.

    Only indices that leave out a position count, so a kernel that maps elements has no such pair.
    """
    axes = frozenset(range(program.over_rank))
    forms: dict[object, int] = {}
    form: dict[Op, int] = {}  # equal for equal indices, in whichever array
    positions: dict[Op, frozenset[int]] = {}
    read: defaultdict[object, list[Buffer]] = defaultdict(list)
    pairs: dict[tuple[Buffer, Buffer], None] = {}
    for op in program.body.walk() if axes else ():
        for x in (*op.args, op):
            if x in form:
                continue
            computed = x.block is None or OPS[x.kind].effect is Effect.PURE
            attr = x.attr[1] if x.kind in _OF_AN_AXIS else x.attr
            key = (x.kind, attr, *map(form.get, x.args)) if computed or x.kind == "load" else x
            form[x] = forms.setdefault(key, len(forms))
            inputs = map(positions.__getitem__, x.args if computed or x.kind == "for" else ())
            own = axes if x.kind == "get" else frozenset([x.attr] if x.kind == "position" else [])
            positions[x] = own.union(*inputs)
        if op.kind in ("load", "store") and op.attr.space == "global":
            buffer, offset = op.attr, op.args[0]
            readers = read[form[offset], buffer.dtype, buffer.unit_strides, buffer.alignment]
            if op.kind == "load" and buffer not in readers:
                readers.append(buffer)
            elif op.kind == "store" and positions[offset] != axes:
                pairs.update({(buffer, other): None for other in readers if other is not buffer})
    return list(pairs)


def merged(original: Program, kept: Buffer, dropped: Buffer) -> Program:
    """The program for a launch that passes one array for both."""

    def rule(b: Builder, op: Op) -> Op:
        if op.kind in _OF_AN_AXIS and op.attr[0] is dropped:
            return b.leaf(op.kind, (kept, op.attr[1]))
        if op.kind in ("load", "store") and op.attr is dropped:
            op.attr = kept
        elif op.kind == "atomic" and op.attr[0] is dropped:
            op.attr = kept, op.attr[1]
        return op

    rewrite(program := clone(original), rule)
    return program
