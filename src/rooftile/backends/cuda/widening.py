"""Gives each unit of an element-wise `over` program several neighbours along the last axis.

With one small load in flight for each unit, a GPU cannot keep its memory busy. The compiler will
not overlap elements by itself, since arrays may alias; we may, since units are independent.
"""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Program, Scalar, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild
from rooftile.ir.types import Type

_MOST_OPS = 2048  # in the widened body. A longer one is bound by arithmetic, and slow to compile


def widen_over(program: Program, access_bytes: int) -> int:
    """Widen `program` if that pays, and give the number of elements for each unit.

    If it is above 1, the last extent becomes a new last parameter, and the grid counts the groups.
    """
    slopes = _slopes(program)
    width = _width(program, slopes, access_bytes)
    if width == 1:
        return 1
    last, length = program.over_rank - 1, Scalar("length", program.index)
    body, program.body = program.body, Block()
    program.params.append(length)

    b = Builder(program)
    extent = b.leaf("arg", length)
    first = b.apply("mul", b.leaf("position", last), b.index(width))
    left = b.apply("sub", extent, first)
    elements = [_Element(b, last, b.apply("add", first, b.index(i)), extent) for i in range(width)]

    # A group with a check that fails takes the plain path, which then reports the very element.
    early = _known_early(body)
    whole = b.apply("le", b.index(width), left)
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
        for op in (op for op in body.ops if op not in early):
            _copy_together(b, op, elements, slopes)
    with b.inside(branch.blocks[1]):
        stop = b.apply("add", first, b.apply("min", left, b.index(width)))
        loop = b.control("for", first, stop, b.index(1), attr=1)
        with b.inside(loop.blocks[0]):
            element = _Element(b, last, loop, extent)
            for op in body.ops:
                element.copy(op)
    return width


def _slopes(program: Program) -> dict[Op, int]:
    """For the values of which it is known: by how much, 0 or 1, neighbours differ."""
    slopes: dict[Op, int] = {}
    for op in program.body.ops:
        for arg in (arg for arg in op.args if arg.block is None):
            slopes[arg] = int(arg.kind == "position" and arg.attr == program.over_rank - 1)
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


def _width(program: Program, slopes: dict[Op, int], access_bytes: int) -> int:
    ops = list(program.body.walk())
    if program.allocations("local") or any(op.type.width or op.kind == "for" for op in ops):
        return 1
    wide = [op for op in program.body.ops if _is_contiguous(op, slopes)]
    stores = [op for op in ops if op.kind == "store"]
    # Split into scalars, these stores would no longer coalesce across the plane.
    if not stores or any(op not in wide or op.attr.alignment < access_bytes for op in stores):
        return 1
    width: int = access_bytes // max(op.attr.dtype.itemsize for op in wide)
    while width > 1 and width * len(ops) > _MOST_OPS:
        width //= 2
    return width


def _known_early(body: Block) -> set[Op]:
    """The pure ops and the checks that depend on no memory, and are safe before any check."""
    early: set[Op] = set()
    for op in body.ops:
        pure = OPS[op.kind].effect is Effect.PURE and op.kind not in ("div_trunc", "rem_trunc")
        needed = op.args if pure else op.args[:1]
        if (pure or op.kind == "check") and all(a.block is None or a in early for a in needed):
            early.add(op)
    return early


def _copy_together(b: Builder, op: Op, elements: list[_Element], slopes: dict[Op, int]) -> None:
    if not _is_contiguous(op, slopes):
        for element in elements:
            element.copy(op)
        return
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
