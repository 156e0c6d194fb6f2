"""Swizzled stages: shared matrices whose rows and columns both avoid bank conflicts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, shared
from rooftile.language.core.trace import active
from rooftile.language.core.values import to_index
from rooftile.language.flow.control import choose
from rooftile.tile.kernel.sources import Corner, Source, Strided, corner_of
from rooftile.tile.partition.boxes import Box, Int


@dataclass(frozen=True, eq=False, repr=False)
class Swizzled:
    """A matrix, or a ring of them. Its columns are cut into panels of 128 bytes a row."""

    _tensor: Tensor  # of the same shape. It checks indices, and its offset is the matrix's

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        """A ring's matrix, or a matrix's element."""
        if len(self.shape) == 3:
            if isinstance(index, tuple | slice):
                raise CompileError("index a ring by one int first, as in ring[slot][row, column]")
            return Swizzled(self._tensor[index])
        return self._flat[self._offset(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._flat[self._offset(index)] = value

    def __repr__(self) -> str:
        return f"a swizzled stage of {self.shape}"

    @property
    def _buffer(self) -> Buffer:
        return self._tensor._buffer

    @property
    def _flat(self) -> Tensor:
        return Tensor(self._buffer, (self._tensor.size,), (1,), 0, False)

    @property
    def _width(self) -> int:
        """The columns in a panel."""
        return matrix.ROW // self.dtype.itemsize

    def _unchecked(self) -> Swizzled:
        return replace(self, _tensor=self._tensor._unchecked())

    def _place(self, at: Any, rows: int = 1, columns: int = 1) -> tuple[Int, Int]:
        """The corner of a block, which is checked to lie inside."""
        if len(self.shape) != 2 or not isinstance(at, tuple) or len(at) != 2:
            raise CompileError(f"a place is (row, column) in one matrix, not {at!r} in {self}")
        for axis, size in enumerate((rows, columns)):
            for index in (at[axis], at[axis] + (size - 1))[: 1 + (size > 1)]:
                self._tensor._require(axis, index, self.shape[axis])
        return at[0], at[1]

    def _chunk(self, at: Any) -> Int:
        """The offset of 16 bytes, which are checked to be aligned."""
        offset = self._offset(at)
        check_aligned(self._tensor, at[1])
        return offset

    def _offset(self, at: Any, down: int = 0, across: int = 0) -> Int:
        """Of an element. The constant steps are added last, so that nearby ones share the rest."""
        (row, column), width = self._place(at), self._width
        row, column, panel = row + down % 8, column + across % width, self.shape[0] * width
        within = column % width ^ row % 8 * (matrix.CHUNK // self.dtype.itemsize)
        moving = column // width * panel + row * width + within
        return self._tensor._offset + moving + (across // width * panel + down // 8 * 8 * width)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Swizzled:
    """Uninitialised shared memory of `(rows, columns)`, or a ring of `(depth, rows, columns)`."""
    tensor = shared(shape, dtype)
    active().having(tensor.dtype)  # which refuses a complex type
    if tensor.ndim not in (2, 3) or not tensor.size:
        raise CompileError(f"a swizzled stage has 2 or 3 axes, none of them empty, not {shape}")
    *_, rows, columns = tensor.shape
    if rows % 8 or columns * tensor.dtype.itemsize % matrix.ROW or tensor.dtype is rt.bool_:
        raise CompileError(
            f"a swizzled stage holds numbers in a multiple of 8 rows, each a multiple of "
            f"{matrix.ROW} bytes long, not {rows} rows of {columns} {tensor.dtype}"
        )
    tensor._buffer.name, tensor._buffer.alignment = "a swizzled stage", matrix.PERIOD
    return Swizzled(tensor)


def check_aligned(tensor: Tensor, place: Int) -> None:
    """That so many elements make whole chunks. A GPU would lose its context otherwise."""
    if (trace := active()).checked and tensor._checked:
        b, at = trace.builder, to_index(place, "an offset")
        rest = b.apply("and", at, b.index(matrix.CHUNK // tensor.dtype.itemsize - 1))
        trace.check(
            b.apply("eq", rest, b.index(0)),
            *(f"misaligned address: {tensor._buffer.name} is read or written ", rest),
            f" elements past a multiple of {matrix.CHUNK} bytes. Align it, or use plain loads",
        )


def require_stage(given: Any, what: str) -> Swizzled:
    if not isinstance(given, Swizzled) or len(given.shape) != 2:
        raise CompileError(f"{what} takes one matrix of primitives.swizzled(...), not {given!r}")
    return given


class _WholeStage(Strided):
    """A stage as one tile, which a product's matrix instructions can read where it lies."""

    swizzled = True

    def __init__(self, source: SwizzledSource) -> None:
        self.tensor, self.axes, self.dtype = source.stage._tensor, source.axes, source.dtype
        self.contiguous = source.order[1]

    def locate(self, corner: Corner, step: Mapping[str, Int], axis: str) -> tuple[Int, Int]:
        return self.tensor._offset, 1 if axis == self.contiguous else self.tensor.shape[1]


@dataclass(eq=False)
class SwizzledSource(Source):
    """One step's box of an operand. The stage's columns run along the last of `order`."""

    stage: Swizzled
    axes: tuple[str, ...]
    order: tuple[str, str]
    box: Box
    padded = zero_filled = True
    memory = "shared"

    def __post_init__(self) -> None:
        self.dtype, self.corner = self.stage.dtype, corner_of(self.box)

    def for_tile(self, box: Box) -> Source:
        whole = all(box[axis] is self.box[axis] for axis in self.axes)
        return _WholeStage(self) if whole else self

    def read(
        self, corner: Corner, step: Mapping[str, Int], axis: str, width: int, mask: Any
    ) -> Any:
        at = {name: corner[name] - self.corner[name] + step.get(name, 0) for name in self.order}

        def element(i: int) -> Any:
            place = tuple(x + i if name == axis else x for name, x in at.items())
            on = mask[i] if getattr(mask, "shape", ()) else mask
            return choose(on, lambda: self.stage[place], lambda: self.dtype(0))

        return rt.vector([element(i) for i in range(width)]) if width else element(0)
