"""Tiles in a program: their type, and what their ops carry. `ops.py` lists the ops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rooftile.ir.builder import Builder
from rooftile.ir.messages import Site
from rooftile.ir.nodes import VOID, Block, Buffer, Label, Op, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild
from rooftile.ir.types import DType, Type, bool_, i32

Sizes = Mapping[str, int]
Int = int | Op  # an index, which is a Python int wherever it is known
Chunk = tuple[int, int]  # the start and the width of a vector in a row. Width 0 is a scalar


class Shape(int):
    """The width of a tile's type: a count of elements that also names their axes, in no order."""

    sizes: dict[str, int]

    def __new__(cls, sizes: Sizes) -> Shape:
        shape = super().__new__(cls, math.prod(sizes.values()))
        shape.sizes = dict(sorted(sizes.items()))
        return shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self.sizes == other.sizes

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self.sizes.items()))

    def __repr__(self) -> str:
        return f"({', '.join(f'{axis}={size}' for axis, size in self.sizes.items())})"

    def __format__(self, spec: str) -> str:
        return repr(self)


def tile_type(dtype: DType, sizes: Sizes) -> Type:
    """With no axes, a scalar."""
    return Type(dtype, Shape(sizes)) if sizes else dtype.scalar


def is_tile(op: Op) -> bool:
    return type(op.type.width) is Shape


def sizes_of(op: Op) -> dict[str, int]:
    width = op.type.width
    return width.sizes if type(width) is Shape else {}


def without(sizes: Sizes, axis: str) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if name != axis}


def chunks(size: int, lanes: int, start: int = 0) -> list[Chunk]:
    """The vectors of a row: as many whole ones as fit, and then powers of two."""
    found = []
    while start < size:
        width = min(lanes, 1 << (size - start).bit_length() - 1)
        found.append((start, 0 if width == 1 else width))
        start += width
    return found


def broadcast(b: Builder, op: Op, sizes: Sizes) -> Op:
    """A tile or a scalar, repeated along the axes that it lacks."""
    type = tile_type(op.dtype, sizes)
    if op.type == type:
        return op
    while op.kind in ("splat", "tile_broadcast"):
        op = op.args[0]
    return b.pure("tile_broadcast" if is_tile(op) else "splat", type, op)


def iota(b: Builder, axis: str, size: int) -> Op:
    return b.pure("tile_iota", tile_type(i32, {axis: size}))


def below(b: Builder, places: Op, limit: Op, sizes: Sizes) -> Op:
    """The mask of `places < limit`, as a tile of these sizes."""
    return broadcast(b, b.apply("lt", places, broadcast(b, limit, sizes_of(places))), sizes)


def real_limits(limits: Mapping[str, Op], sizes: Sizes) -> dict[str, Int]:
    """Those that may leave something out."""
    known = {axis: op if op.constant is None else op.constant for axis, op in limits.items()}
    return {axis: n for axis, n in known.items() if isinstance(n, Op) or n < sizes[axis]}


@dataclass(frozen=True)
class Team:
    """The units that hold one region: a unit, or all the units of some neighbouring planes."""

    planes: int = 1
    whole_planes: bool = False
    working: range = range(1)  # the cube's planes, less its fillers
    group: int = 1  # planes in a plane group, if the levels below have those
    plane_cuts: tuple[tuple[str, int], ...] = ()  # how they deal each axis to planes or groups
    unit_cuts: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, eq=False)
class DealtStore:
    """The ops that store a view, a number or an accumulator, of which each unit does a part."""

    ops: Sequence[Op]
    team: Team
    copies: bool  # whether it is no accumulator


@dataclass(frozen=True)
class Transfer:
    """Of a `tile_load` or a `tile_store`."""

    buffer: Buffer
    axes: tuple[str, ...]  # slowest first
    team: Team | None = None  # None: each unit makes its own
    adds: bool = False  # whether a store adds atomically
    swizzled: bool = False  # whether it loads a whole swizzled stage, with zeros past its limits


class Addressing(NamedTuple):
    """The operands of a `tile_load` or a `tile_store`.

    An element lies at `start`, plus its `offsets`, plus its place times `strides`. It is not
    touched if `mask` turns it off or if it lies past `limits`. `offsets` and `mask` may be scalars.
    """

    value: Op  # what is stored, or the scalar that stands for what is not loaded
    offsets: Op
    mask: Op
    start: Op
    owner: Op  # differs between the units that have memories of their own
    strides: dict[str, Op]
    limits: dict[str, Op]

    @staticmethod
    def of(op: Op) -> Addressing:
        axes, (value, offsets, mask, start, owner, *rest) = op.attr.axes, op.args
        strides, limits = (dict(zip(axes, rest[at:], strict=False)) for at in (0, len(axes)))
        return Addressing(value, offsets, mask, start, owner, strides, limits)

    @staticmethod
    def plain(b: Builder, value: Op, start: Op, strides: Mapping[str, Op]) -> Addressing:
        zero = b.index(0)
        return Addressing(value, zero, b.const(True, bool_), start, zero, dict(strides), {})

    def emit(self, b: Builder, kind: str, how: Transfer, sizes: Sizes, site: Site | None) -> Op:
        limits = [self.limits.get(axis) or b.const(sizes[axis], i32) for axis in how.axes]
        operands = *self[:5], *(self.strides[axis] for axis in how.axes), *limits
        type = tile_type(how.buffer.dtype, sizes) if kind == "tile_load" else VOID
        return b.effect(kind, *operands, type=type, attr=how, site=site)


def moved_sizes(op: Op) -> dict[str, int]:
    """Of the tile that a `tile_load` or a `tile_store` moves."""
    return sizes_of(op if op.kind == "tile_load" else op.args[0])


def dense_axis(op: Op) -> str | None:
    """The axis along which a load's or a store's elements are neighbours in memory."""
    buffer, sizes = op.attr.buffer, moved_sizes(op)
    unit = buffer.dtype.itemsize // buffer.step
    strides = Addressing.of(op).strides
    dense = [axis for axis in strides if strides[axis].constant == unit and sizes[axis] > 1]
    return dense[-1] if dense else None


@dataclass(frozen=True, eq=False)
class Body:
    """A function of scalars, traced apart from the program. It uses only its `params`."""

    params: tuple[Op, ...]
    block: Block
    results: tuple[Op, ...]

    @staticmethod
    def of(kind: str, dtype: DType) -> Body:
        """One binary op of the table."""
        params, block = (Op("get", dtype.scalar), Op("get", dtype.scalar)), Block()
        block.ops.append(Op(kind, dtype.scalar, params))
        return Body(params, block, (block.ops[0],))

    @property
    def has_effects(self) -> bool:
        """Whether it matters how many times it runs."""
        return any(op.kind in ("store", "atomic", "print") for op in self.block.walk())

    @property
    def only_computes(self) -> bool:
        """Whether it has no branch, loop or check, so that it works on vectors and tiles too."""
        return all(OPS[op.kind].effect is Effect.PURE for op in self.block.ops)

    def call(self, b: Builder, arguments: Sequence[Op], width: int = 0) -> list[Op]:
        """Copy it here. With a `width`, which needs a body of pure ops, on vectors or tiles."""
        values = dict(zip(self.params, arguments, strict=True))
        fresh: dict[Slot | Label, Slot | Label] = {}

        def value(op: Op) -> Op:
            found = values.get(op) or b.leaf(op.kind, op.attr, op.dtype)
            return b.splat(found, width) if width and not found.type.width else found

        def copy(block: Block) -> None:
            for op in block.ops:
                type, attr = Type(op.dtype, width) if width else op.type, op.attr
                if isinstance(attr, Slot | Label):
                    twin_of = Slot(attr.type) if isinstance(attr, Slot) else Label()
                    attr = fresh.setdefault(attr, twin_of)
                twin = Op(op.kind, type, tuple(map(value, op.args)), attr, site=op.site)
                if OPS[op.kind].effect is Effect.PURE:
                    values[op] = rebuild(b, twin)
                    continue
                values[op], twin.blocks = b.append(twin), tuple(Block() for _ in op.blocks)
                for inner, original in zip(twin.blocks, op.blocks, strict=True):
                    with b.inside(inner):
                        copy(original)

        copy(self.block)
        return [value(result) for result in self.results]


@dataclass(frozen=True, eq=False)
class Application:
    """Of a `tile_apply`: a function that runs element by element."""

    body: Body
    team: Team | None = None  # of the region that it is loaded at, if any
    along: str | None = None
    vectors: Body | None = None  # gives neighbours along that axis, from the first one's operands


@dataclass(frozen=True, eq=False)
class Fold:
    """Of a `tile_reduce`. The body takes two partial results, each of `count` values."""

    axis: str
    body: Body
    count: int = 1
    products: bool = False  # whether it sums the products of two tiles
    in_order: Body | None = None  # a cheaper body, for where the second lies further along the axis

    def operands(self, op: Op) -> tuple[Op, Sequence[Op], Sequence[Op], Sequence[Op]]:
        """The limit, the identities, the tiles, and the body's further arguments."""
        first = 1 + self.count
        last = first + self.count + self.products
        return op.args[0], op.args[1:first], op.args[first:last], op.args[last:]

    def emit(self, b: Builder, *operands: Op, site: Site | None = None) -> list[Op]:
        op = b.effect("tile_reduce", *operands, attr=self, site=site)
        _, identities, tiles, _ = self.operands(op)
        rest = without(sizes_of(tiles[0]), self.axis)
        types = [tile_type(identity.dtype, rest) for identity in identities]
        return [b.effect("tile_result", op, type=t, attr=i) for i, t in enumerate(types)]


@dataclass(frozen=True)
class Contraction:
    """Of a `tile_dot`, whose operands have one type. Its result may be wider."""

    summed: str
    axes: tuple[str, ...]  # of both operands
    tf32: bool = False  # whether matrix instructions may drop the low bits of an f32

    def limits(self, op: Op) -> dict[str, Op]:
        return dict(zip(self.axes, op.args[2:], strict=True))
