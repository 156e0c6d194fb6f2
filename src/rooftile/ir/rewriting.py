"""What passes are made of: copying a program, and replacing its ops in place."""

from __future__ import annotations

from collections.abc import Callable

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.ops import OPS, Effect

# Given an op whose operands are up to date, a rule may build ops where it stood. It returns the op
# itself to keep it, another value to stand in its place, or None to drop one that gives no value.
Rule = Callable[[Builder, Op], Op | None]


def clone(program: Program) -> Program:
    """A copy for passes to change. It shares leaves, buffers, slots and labels: replace those."""
    copies: dict[Op, Op] = {}

    def copy(block: Block) -> Block:
        result = Block()
        for op in block.ops:
            args = tuple([copies.get(arg, arg) for arg in op.args])
            twin = copies[op] = Op(op.kind, op.type, args, op.attr, site=op.site)
            twin.block = result
            twin.blocks = tuple(map(copy, op.blocks))
            result.ops.append(twin)
        return result

    return program.but(params=list(program.params), body=copy(program.body))


def rebuild(b: Builder, op: Op) -> Op:
    """The rule that folds a pure op again, now that its operands may be simpler."""
    spec = OPS[op.kind]
    if spec.effect is not Effect.PURE:
        return op
    if spec.kinds:
        return b.apply(op.kind, *op.args)
    if op.kind in ("cast", "bitcast"):
        return (b.cast if op.kind == "cast" else b.bitcast)(op.args[0], op.dtype)
    return b.pure(op.kind, op.type, *op.args, attr=op.attr)


def rewrite(program: Program, rule: Rule, builder: Builder | None = None) -> None:
    """Apply `rule` to each op in order, and once to each leaf in use.

    The blocks of a kept op are rewritten after it. What a rule builds is not rewritten.
    """
    b = builder or Builder(program)
    replaced: dict[Op, Op] = {}

    def current(arg: Op) -> Op:
        if arg.block is not None:
            return replaced.get(arg, arg)
        if arg not in replaced:
            with b.inside(prologue):
                replaced[arg] = rule(b, b.leaf(arg.kind, arg.attr, arg.dtype)) or arg
        return replaced[arg]

    def visit(block: Block) -> None:
        ops, block.ops = block.ops, []
        with b.inside(block):
            for op in ops:
                op.args = tuple([current(arg) for arg in op.args])
                result = rule(b, op)
                if result is op:
                    b.append(op)
                    for inner in op.blocks:
                        visit(inner)
                elif result is not None:
                    replaced[op] = result

    prologue = Block()  # what the rule builds for leaves, which must be visible everywhere
    visit(program.body)
    for op in prologue.ops:
        op.block = program.body
    program.body.ops[:0] = prologue.ops
