"""A function of single elements, traced once: widened to whole tiles if it can be, or else kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.tiles import Application, Body, Team, is_tile
from rooftile.ir.types import Type, bool_
from rooftile.language.core.promotion import Kind
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, kind_of, to_op

_WIDENED = ("if", "scope", "break", "get", "set")
_LOOPING = ("for", "loop", "check")
_BY_UNIT = ("atomic", "plane_scan", "plane_shuffle", "plane_reduce", "plane_ballot")


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """What a function did to stand-ins for its elements, apart from the program."""

    params: list[Op]
    block: Block
    results: list[Op]
    weak: bool  # whether the first result is

    @staticmethod
    def of(function: Callable[..., Sequence[Any]], kinds: Sequence[Kind]) -> TracedFunction:
        b, block = active().builder, Block()
        with b.inside(block):
            params = [b.get(Slot(kind.dtype.scalar)) for kind in kinds]
            results = function(*(Value(op, k.weak) for op, k in zip(params, kinds, strict=True)))
            ops = [to_op(result) for result in results]
        del block.ops[: len(params)]
        probe = TracedFunction(params, block, ops, kind_of(results[0]).weak)
        probe._hoist(block, {*params, *block.walk()})
        return probe

    def _hoist(self, block: Block, inside: set[Op]) -> None:
        """Move out what is the same for every element, such as an element of another tile."""
        b, ops, block.ops = active().builder, block.ops, []
        for op in ops:
            movable = OPS[op.kind].effect is Effect.PURE or op.kind in (
                "tile_reduce",
                "tile_result",
            )
            if movable and not inside.intersection(op.args):
                inside.remove(b.append(op))
                continue
            if is_tile(op) or any(map(is_tile, op.args)):
                raise CompileError(
                    "a function of single elements cannot work on tiles. "
                    "Pass the tile as another operand, or compute with it before the call"
                )
            block.ops.append(op)
            for inner in op.blocks:
                self._hoist(inner, inside)

    @property
    def can_widen(self) -> bool:
        """Whether it only computes and branches."""
        ops = list(self.block.walk())
        own = {op.attr for op in ops if op.kind == "set"}
        scalar = not any(op.type.width for op in self.results)
        return scalar and all(_can_widen(op, own) for op in ops)

    @property
    def is_self_contained(self) -> bool:
        """Whether it only computes, branches, loops and checks, on variables of its own."""
        ops = list(self.block.walk())
        own = {op.attr for op in ops if op.kind == "set"}
        return all(op.kind in _LOOPING or _can_widen(op, own) for op in ops)

    def widened(self, arguments: Sequence[Op], width: int) -> list[Op]:
        """Its results on vectors or tiles of this width, with selects in place of branches."""
        b = active().builder
        widening = _Widening(b, width, dict(zip(self.params, arguments, strict=True)))
        widening.run(self.block, b.const(True, Type(bool_, width)))
        return [widening.value(result) for result in self.results]

    def without_branches(self) -> TracedFunction:
        with active().builder.inside(block := Block()):
            results = self.widened(self.params, 0)
        return TracedFunction(self.params, block, results, self.weak)

    def captured(self) -> list[Op]:
        """What it uses of the program, and the unit's place if that may matter to it."""
        trace, ops = active(), list(self.block.walk())
        inside, used = {*self.params, *ops}, [arg for op in ops for arg in op.args] + self.results
        by_unit = (
            op.kind in _BY_UNIT or (op.kind in ("load", "store") and op.attr.space == "local")
            for op in ops
        )
        if any(by_unit) and not trace.program.over_rank:
            used += [trace.builder.leaf("lane"), trace.builder.leaf("plane")]
        return [op for op in dict.fromkeys(used) if op not in inside and op.kind != "const"]

    def body(self, captured: Sequence[Op]) -> Body:
        return Body((*self.params, *captured), self.block, tuple(self.results))


def applied(
    probe: TracedFunction,
    operands: Sequence[Op],
    mask: Any,
    team: Team | None = None,
    vectors: tuple[str, TracedFunction] | None = None,
) -> Value:
    """The tile of a function that runs element by element, and gives 0 where `mask` is false."""
    trace, width = active(), operands[0].type.width
    captured = list(dict.fromkeys(probe.captured() + (vectors[1].captured() if vectors else [])))
    along, wide = (vectors[0], vectors[1].body(captured)) if vectors else (None, None)
    op = trace.builder.effect(
        "tile_apply",
        *(convert(mask, bool_, width), *operands, *captured),
        type=Type(probe.results[0].dtype, width),
        attr=Application(probe.body(captured), team, along, wide),
        site=trace.site(),
    )
    return Value(op, probe.weak)


def map_elements(
    function: Callable[..., Any], operands: Sequence[Any], real: Callable[[], Any]
) -> Value:
    """`function` on each element of tiles of one shape, and on numbers.

    One that loops or touches memory may raise or never end, so it skips what `real()` leaves out.
    """
    tiles = [x for x in operands if kind_of(x).width]

    def on_elements(*elements: Value) -> list[Any]:
        remaining = iter(elements)
        result = function(*(next(remaining) if kind_of(x).width else x for x in operands))
        if kind_of(result).width:
            raise CompileError("a function of single elements gives a number, not a vector")
        return [result]

    probe, ops = (
        TracedFunction.of(on_elements, [kind_of(x) for x in tiles]),
        [to_op(x) for x in tiles],
    )
    if probe.can_widen:
        return Value(probe.widened(ops, ops[0].type.width)[0], probe.weak)
    return applied(probe, ops, real())


def _can_widen(op: Op, own_slots: set[Slot]) -> bool:
    if op.type.width or any(arg.type.width for arg in op.args):
        return False
    if op.kind == "get":
        return op.attr in own_slots
    return op.kind in _WIDENED or OPS[op.kind].effect is Effect.PURE


class _Widening:
    def __init__(self, b: Builder, width: int, values: dict[Op, Op]) -> None:
        self.b = b
        self.width = width
        self.values = values
        self.slots: dict[Slot, Op] = {}
        self.left: dict[Label, Op] = {}  # the elements that have broken out to each label

    def value(self, op: Op) -> Op:
        return self.values.get(op) or (self.b.splat(op, self.width) if self.width else op)

    def run(self, block: Block, mask: Op) -> Op:
        """Emit the block for the elements of `mask`, and give those that reach its end."""
        b = self.b
        for op in block.ops:
            args = [self.value(arg) for arg in op.args]
            if op.kind == "get":
                self.values[op] = self.slots[op.attr]
            elif op.kind == "set":
                self.slots[op.attr] = b.select(mask, args[0], self.slots.get(op.attr, args[0]))
            elif op.kind == "if":
                sides = args[0], b.apply("not", args[0])
                pairs = zip(op.blocks, sides, strict=True)
                ends = [self.run(arm, b.apply("and", mask, side)) for arm, side in pairs]
                mask = b.apply("or", *ends)
            elif op.kind == "scope":
                self.left[op.attr] = b.const(False, mask.type)
                mask = b.apply("or", self.run(op.blocks[0], mask), self.left[op.attr])
            elif op.kind == "break":
                self.left[op.attr] = b.apply("or", self.left[op.attr], mask)
                mask = b.const(False, mask.type)
            elif OPS[op.kind].kinds:
                self.values[op] = b.apply(op.kind, *args)
            else:
                self.values[op] = b.pure(op.kind, Type(op.dtype, self.width), *args, attr=op.attr)
        return mask
