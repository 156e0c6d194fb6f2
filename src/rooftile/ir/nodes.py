"""The parts of a program. `ops.py` says what each kind of op means."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from rooftile.ir.messages import Message, Site
from rooftile.ir.types import DType, Type, i64

Space = Literal["global", "shared", "local"]

# What each of these ops does to the buffers that its attr starts with.
TOUCHES = {
    "atomic": ("atomic",),
    "async_copy": ("store", "load"),
    "bulk_copy": ("store", "load", "load"),
    "load_matrices": ("load",),
    "group_mma": ("store", "load", "load"),
    "barrier_init": ("store",),
    "barrier_arrive": ("load",),
    "barrier_wait": ("load",),
}


@dataclass(eq=False)
class Buffer:
    """Memory: an array argument, a cube's shared array, or a unit's local array.

    An access names an offset from element (0, ..., 0), in steps of `step` bytes. Offsets into a
    global buffer may be negative, since strides may be. Global buffers may alias one another;
    shared and local ones alias nothing, and start uninitialised.
    """

    name: str  # the user's text, for messages only
    space: Space
    dtype: DType
    shape: tuple[int, ...] = ()  # shared and local: row-major and dense
    unit_strides: tuple[bool, ...] = ()  # global: for each axis, whether neighbours are adjacent
    alignment: int = 0  # bytes that divide the address, and each stride that is not a unit one

    @property
    def step(self) -> int:
        """Bytes per unit of offset: an element, or one byte where elements are misaligned."""
        return 1 if 0 < self.alignment < self.dtype.itemsize else self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.unit_strides if self.space == "global" else self.shape)


@dataclass(eq=False)
class Scalar:
    """A number argument."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class ConstantTable:
    """Constant data: 32-bit words."""

    data: bytes

    @property
    def words(self) -> np.ndarray[Any, np.dtype[np.uint32]]:
        return np.frombuffer(self.data, np.uint32)

    def __str__(self) -> str:
        return f"table_{hashlib.sha256(self.data).hexdigest()[:32]}"


@dataclass(eq=False)
class Slot:
    """A unit's mutable variable. It is visible in the whole program, and set before it is read."""

    type: Type


class Label:
    """Ties `break` ops to the `scope` that they leave."""

    __slots__ = ()


class Block:
    """A region: ops that run in order. A `break` can only be its last."""

    __slots__ = ("open", "ops")

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.open = False  # while building: whether new ops may use this block's values

    def walk(self) -> Iterator[Op]:
        """Every op in here, each before the ops nested in it."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            if op.blocks:
                for inner in op.blocks[::-1]:
                    pending += inner.ops[::-1]

    @property
    def breaks(self) -> bool:
        return bool(self.ops) and self.ops[-1].kind == "break"


VOID = Type(DType("void", "v", "V1"))


class Op:
    """An operation, and the immutable value that it gives.

    A value is visible to later ops of its block and to what they nest. Leaves (constants,
    arguments, positions) stand in no block, and are visible everywhere.
    """

    __slots__ = ("args", "attr", "block", "blocks", "kind", "site", "type")

    def __init__(
        self,
        kind: str,
        type: Type = VOID,
        args: tuple[Op, ...] = (),
        attr: Any = None,
        blocks: tuple[Block, ...] = (),
        site: Site | None = None,
    ) -> None:
        self.kind = kind
        self.type = type
        self.args = args
        self.attr = attr
        self.blocks = blocks
        self.site = site  # set on ops that touch memory or cooperate, and on traced f64s
        self.block: Block | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def constant(self) -> Any:
        """The Python number that this scalar, or every element of this vector, is. Or None."""
        op = self.args[0] if self.kind == "splat" else self
        return op.attr if op.kind == "const" else None

    def __repr__(self) -> str:
        return f"<{self.kind} {self.type}{'' if self.attr is None else f' {self.attr}'}>"


@dataclass(eq=False)
class Program:
    """One specialisation of a kernel: what each unit runs.

    A launch passes a grid, then one value per parameter. The grid is three cube counts, or under
    `over` the `over_rank` extents, with one independent unit per element; the back end then groups
    units as it likes, and `cube_dim` means nothing. A cube's units are numbered with axis 0
    fastest, and each `plane_dim` of them in a row are a plane. The last plane may be partial.
    """

    name: str
    params: list[Buffer | Scalar] = field(default_factory=list)
    body: Block = field(default_factory=Block)
    cube_dim: tuple[int, int, int] = (1, 1, 1)
    plane_dim: int = 1
    plane_dim_asked: bool = False  # whether the kernel named it, so that it holds under `over` too
    over_rank: int = 0
    short_axis: int = 0  # the last extent under `over`, if every launch has that one
    # Under `over`: the last extents that launches are expected to have. Others only run slower.
    short_rows: dict[Buffer, int] = field(default_factory=dict)
    # Under `over`: the axes on which a unit loops over several positions, and over how many.
    strips: dict[int, int] = field(default_factory=dict)
    index: DType = i64  # the type of positions, extents, strides and offsets
    fast_math: bool = False
    updates: set[Site | None] = field(default_factory=set)  # the stores of `+=` and its like
    updates_apart: bool = False  # known with atomics: no array that is written overlaps another
    # Arguments whose accesses no barrier could order. A launch refuses them if they overlap.
    unordered: dict[tuple[Buffer, Buffer], Site | None] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)  # no pass reorders or changes these

    @property
    def units(self) -> int:
        return self.cube_dim[0] * self.cube_dim[1] * self.cube_dim[2]

    @property
    def planes(self) -> int:
        return -(-self.units // self.plane_dim)

    def settings(self) -> dict[str, Any]:
        """Every field but the body."""
        return {f.name: getattr(self, f.name) for f in fields(Program) if f.name != "body"}

    def but(self, **changes: Any) -> Program:
        """A shallow copy, with other values for these fields."""
        given: dict[str, Any] = {**self.settings(), "body": self.body, **changes}
        return Program(**given)

    def accesses(self) -> tuple[tuple[str, Buffer], ...]:
        """Each kind of access that is made to each buffer, in order of first use."""
        found: list[tuple[str, Buffer]] = []
        for op in self.body.walk():
            if type(op.attr) is Buffer:
                found.append((op.kind, op.attr))
            elif op.kind in TOUCHES:
                found += zip(TOUCHES[op.kind], op.attr, strict=False)
        return tuple(dict.fromkeys(found))

    def census(self) -> dict[str, int]:
        """How many ops there are of each kind."""
        return dict(Counter([op.kind for op in self.body.walk()]))

    def buffers(self, *kinds: str) -> list[Buffer]:
        """The buffers that ops of these kinds touch, in order of first use."""
        return list(dict.fromkeys(buffer for kind, buffer in self.accesses() if kind in kinds))

    def places(self, *kinds: str) -> tuple[int, ...]:
        """Among the parameters, those of the arrays that ops of these kinds touch."""
        return tuple(self.params.index(b) for b in self.buffers(*kinds) if b.space == "global")

    def allocations(self, space: Space) -> list[Buffer]:
        """The shared or the local buffers in use."""
        return [b for b in self.buffers("load", "store", "atomic", "prefetch") if b.space == space]


class Outline(NamedTuple):
    """What it takes to find and to launch a program's code."""

    fingerprint: str
    accesses: tuple[tuple[str, Buffer], ...]
    census: dict[str, int]


class FinishedProgram(Program):
    """One that no longer changes. `make_body` is called only if its outline is not enough."""

    def __init__(
        self, settings: dict[str, Any], outline: Outline, make_body: Callable[[], Block]
    ) -> None:
        vars(self).update(settings)
        self.outline, self._make_body = outline, make_body

    @property
    def body(self) -> Block:  # type: ignore[override]
        # If threads race here, all get the first one's.
        return vars(self).get("body") or vars(self).setdefault("body", self._make_body())  # type: ignore[no-any-return]

    def accesses(self) -> tuple[tuple[str, Buffer], ...]:
        return self.outline.accesses

    def census(self) -> dict[str, int]:
        return self.outline.census
