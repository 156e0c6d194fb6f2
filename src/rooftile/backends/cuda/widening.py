"""Gives each unit of an element-wise `over` program several elements.

With one small load in flight for each unit, a GPU cannot keep its memory busy. The compiler will
not overlap elements by itself, since arrays may alias; we may, since units are independent.
"""

from __future__ import annotations

from typing import NamedTuple

from rooftile.ir.analyses.atomics import Postponement
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Program, Scalar, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild
from rooftile.ir.types import Type

_MOST_OPS = 2048  # in the widened body. A longer one is bound by arithmetic, and slow to compile
_SLOW = ("for", "loop", "atomic", "print")  # with these, memory is not what units wait for
_PARTIAL = ("div_trunc", "rem_trunc", "shl_raw", "shr_raw")  # undefined for some second operands


class Groups(NamedTuple):
    """A unit's `width` elements: neighbours along the last axis, or far apart along the first."""

    width: int = 1
    axis: int = 0


def widen_over(program: Program, access_bytes: int) -> Groups:
    """Widen `program` if that pays.

    If the width is above 1, the axis's extent becomes a new last parameter, and along that axis the
    grid counts the groups.
    """
    axis = program.over_rank - 1
    slopes = _slopes(program, axis)
    wide = _wide_accesses(program, slopes, access_bytes)
    width = _width(program, wide or _loads(program), access_bytes)
    if width == 1:
        return Groups()
    if not wide:  # neighbouring units keep neighbouring elements, so that accesses still coalesce
        axis, slopes = 0, _slopes(program, 0)
    length = Scalar("length", program.index)
    body, program.body = program.body, Block()
    program.params.append(length)

    b = Builder(program)
    extent = b.leaf("arg", length)
    first = b.apply("mul", b.leaf("position", axis), b.index(width if wide else 1))
    step = b.index(1) if wide else b.leaf("grid", axis)
    distances = [b.apply("mul", step, b.index(i)) for i in range(width)]
    left = b.apply("sub", extent, first)
    elements = [_Element(b, axis, b.apply("add", first, far), extent) for far in distances]

    # A group with a check that fails takes the plain path, which then reports the very element.
    early = _known_early(body)
    whole = b.apply("lt", distances[-1], left)
    for op in (op for op in body.ops if op in early):
        if op.kind != "check":
            for element in elements:
                element.copy(op)
            continue
        condition = op.args[0]
        ends_suffice = condition.kind == "in_range" and [*map(slopes.get, condition.args)] == [1, 0]
        for element in (elements[0], elements[-1]) if ends_suffice else elements:
            whole = b.apply("and", whole, element.value(condition))

    branch = b.control("if", whole)
    with b.inside(branch.blocks[0]):
        ahead = _loads_ahead(body, early)
        for op in [*ahead, *(op for op in body.ops if op not in early and op not in ahead)]:
            if op in wide:
                _access_together(b, op, elements)
            else:
                for element in elements:
                    element.copy(op)
    with b.inside(branch.blocks[1]):
        stop = b.apply("add", first, b.apply("min", left, b.index(width))) if wide else extent
        loop = b.control("for", first, stop, step, attr=1)
        with b.inside(loop.blocks[0]):
            element = _Element(b, axis, loop, extent)
            for op in body.ops:
                element.copy(op)
    return Groups(width, axis)


def _slopes(program: Program, axis: int) -> dict[Op, int]:
    """For the values of which it is known: by how much, 0 or 1, neighbours on `axis` differ."""
    slopes: dict[Op, int] = {}
    for op in program.body.ops:
        for arg in (arg for arg in op.args if arg.block is None):
            slopes[arg] = int(arg.kind == "position" and arg.attr == axis)
        given = [slopes.get(arg) for arg in op.args]
        if OPS[op.kind].effect is Effect.PURE and set(given) == {0}:
            slopes[op] = 0
        elif (op.kind, given) in (("add", [1, 0]), ("add", [0, 1]), ("sub", [1, 0])):
            slopes[op] = 1
    return slopes


def _is_contiguous(op: Op, slopes: dict[Op, int]) -> bool:
    """Whether `op` is an unmasked load or store of adjacent elements."""
    if (op.kind, len(op.args)) not in (("load", 2), ("store", 3)):
        return False
    return slopes.get(op.args[0]) == 1 and op.attr.step == op.attr.dtype.itemsize


def _wide_accesses(program: Program, slopes: dict[Op, int], access_bytes: int) -> list[Op]:
    """None, unless each store is one: split into scalars, it would no longer coalesce."""
    wide = [op for op in program.body.ops if _is_contiguous(op, slopes)]
    stores = [op for op in program.body.walk() if op.kind == "store"]
    fit = stores and all(op in wide and op.attr.alignment >= access_bytes for op in stores)
    return wide if fit else []


def _loads(program: Program) -> list[Op]:
    return [op for op in program.body.ops if op.kind == "load"]


def _width(program: Program, accesses: list[Op], access_bytes: int) -> int:
    ops, analysis = list(program.body.walk()), Postponement(program)
    totals = {op for op in analysis.atomics if analysis.is_total(op)}
    slow = any(op.type.width or (op.kind in _SLOW and op not in totals) for op in ops)
    if program.allocations("local") or slow:
        return 1
    sizes: list[int] = [op.attr.dtype.itemsize for op in accesses]
    width = access_bytes // max(sizes, default=access_bytes)
    while width > 1 and width * len(ops) > _MOST_OPS:
        width //= 2
    return width


def _known_early(body: Block) -> set[Op]:
    """The pure ops and the checks that depend on no memory, and are safe before any check."""
    early: set[Op] = set()
    for op in body.ops:
        partial = op.kind in _PARTIAL and op.args[1].constant is None
        pure = OPS[op.kind].effect is Effect.PURE and not partial
        needed = op.args if pure else op.args[:1]
        if (pure or op.kind == "check") and all(a.block is None or a in early for a in needed):
            early.add(op)
    return early


def _loads_ahead(body: Block, early: set[Op]) -> list[Op]:
    """The loads that can all be in flight before any arithmetic waits for one of them."""
    loads = []
    for op in (op for op in body.ops if op not in early):
        kinds = {op.kind, *(inner.kind for block in op.blocks for inner in block.walk())}
        if kinds & {"store", "check"}:
            break
        if op.kind == "load" and all(a.block is None or a in early for a in op.args):
            loads.append(op)
    return loads


def _access_together(b: Builder, op: Op, elements: list[_Element]) -> None:
    offset, width = elements[0].value(op.args[0]), len(elements)
    if op.kind == "store":
        values = tuple(element.value(op.args[2]) for element in elements)
        vector = b.append(Op("pack", Type(op.attr.dtype, width), values))
        b.store(op.attr, offset, vector, site=op.site)
    else:
        vector = b.load(op.attr, offset, width, site=op.site)
        for i, element in enumerate(elements):
            element.values[op] = b.extract(vector, i)


class _Element:
    """Copies ops for one element, which has its own values, slots and scopes."""

    def __init__(self, b: Builder, axis: int, position: Op, extent: Op) -> None:
        self.values: dict[Op, Op] = {}
        self._b = b
        self._leaves = {("position", axis): position, ("grid", axis): extent}
        self._own: dict[Slot | Label, Slot | Label] = {}

    def value(self, op: Op) -> Op:
        if op.block is not None:
            return self.values[op]
        return self._leaves.get((op.kind, op.attr), op)

    def copy(self, op: Op) -> None:
        b, attr = self._b, op.attr
        if isinstance(attr, Slot | Label):
            attr = self._own.setdefault(
                attr, Slot(attr.type) if isinstance(attr, Slot) else Label()
            )
        blocks = tuple(Block() for _ in op.blocks)
        twin = Op(op.kind, op.type, tuple(map(self.value, op.args)), attr, blocks, op.site)
        self.values[op] = rebuild(b, twin) if OPS[op.kind].effect is Effect.PURE else b.append(twin)
        for original, block in zip(op.blocks, blocks, strict=True):
            with b.inside(block):
                for inner in original.ops:
                    self.copy(inner)
