"""Where a view's elements come from, and how a box of them becomes a tile and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, known, to_index
from rooftile.language.flow.control import choose
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.tiles import Tile
from rooftile.tile.kernel.vectors import Place, pieces, tabulate, vectors_of
from rooftile.tile.partition.boxes import Box, Int

Corner = Mapping[str, Int]  # coordinates in the space


class Source(ABC):
    """An element is named by a corner and a small step from it, so that addresses share a base."""

    axes: tuple[str, ...]
    dtype: DType
    contiguous: str | None = None  # the axis along which vectors are cheap
    padded = False  # whether a leaf that overhangs may be read whole
    memory = "global"  # or "shared" or "local": which instances reach the same elements
    zero_filled = False  # whether all that overhangs is there, as zeros
    pack: Callable[..., None] | None = None  # a quicker way for one unit to fill a stage

    @property
    def named(self) -> tuple[str, ...]:
        """The axes that a region gives."""
        return self.axes

    @abstractmethod
    def read(
        self, corner: Corner, step: Mapping[str, Int], axis: str, width: int, mask: Any
    ) -> Any:
        """`width` elements along `axis`, or a scalar for 0. Masked-off ones are 0, untouched."""

    def require_writable(self, adds: bool) -> None:
        raise CompileError("this view cannot be written to. Store to a view of a tensor")

    def prefetch(self, corner: Corner, step: Mapping[str, Int]) -> None:  # noqa: B027 - a hint
        """Start to fetch the cache line of an element, which may lie outside the space."""

    def for_box(self, box: Box, regular: Callable[[str], bool]) -> Source:
        """The source to read this box from. `regular(axis)`: the partitioning's levels cut it."""
        return self

    def for_tile(self, box: Box) -> Source:
        """The source to load this box from as one tile, with zeros for its padding."""
        return self

    def require(self, space: Box) -> None:  # noqa: B027 - only tensors have a shape to check
        """Fail the launch unless the source covers the space. Accesses are then unchecked."""


class Strided(Source):
    """Elements at offsets in a tensor's memory."""

    tensor: Tensor
    swizzled = False  # whether it is one whole swizzled stage, whose offsets are swizzled later

    @abstractmethod
    def locate(self, corner: Corner, step: Mapping[str, Int], axis: str) -> tuple[Int, Int]:
        """The element's offset, and the distance to its neighbour along `axis`."""

    def require_writable(self, adds: bool) -> None:
        if adds:
            raise CompileError('combine="add" needs a view of a tensor')

    def _operands(self, corner: Corner, step: Mapping[str, Int], axis: str) -> list[Any]:
        return [to_index(x, "an offset") for x in self.locate(corner, step, axis)]

    def read(
        self, corner: Corner, step: Mapping[str, Int], axis: str, width: int, mask: Any
    ) -> Any:
        trace = active()
        offset, stride = self._operands(corner, step, axis)
        on = None if mask is True else convert(mask, rt.bool_, width)
        return Value(
            trace.builder.load(self.tensor._buffer, offset, width, stride, on, trace.site())
        )

    def write(self, corner: Corner, step: Place, axis: str, value: Any, mask: Any) -> None:
        trace, width = active(), len(value) if getattr(value, "shape", ()) else 0
        offset, stride = self._operands(corner, step, axis)
        on = None if mask is True else convert(mask, rt.bool_, width)
        op = convert(value, self.dtype, width)
        trace.builder.store(self.tensor._buffer, offset, op, stride, on, trace.site())

    def add(self, corner: Corner, step: Place, value: Any) -> None:
        """Atomically add to one element."""
        trace, offset = active(), self._operands(corner, step, "")[0]
        op, how = convert(value, self.dtype), (self.tensor._buffer, "add")
        trace.builder.effect("atomic", offset, op, type=op.type, attr=how, site=trace.site())


class TensorSource(Strided):
    def __init__(self, tensor: Tensor, axes: tuple[str, ...]) -> None:
        if len(axes) != tensor.ndim:
            raise CompileError(f"{tensor} has {tensor.ndim} axes, but the view names {axes}")
        self.tensor, self.axes, self.dtype = tensor, axes, tensor.dtype
        active("tile.view").having(tensor.dtype)
        self.memory = tensor._buffer.space
        self.extents = dict(zip(axes, tensor.shape, strict=True))
        self.steps = dict(zip(axes, tensor._steps, strict=True))
        unit = self.dtype.itemsize // tensor._buffer.step
        adjacent = [axis for axis, step in self.steps.items() if known(step) == unit]
        self.contiguous = adjacent[-1] if adjacent else None

    def locate(self, corner: Corner, step: Mapping[str, Int], axis: str) -> tuple[Int, Int]:
        offset = self.tensor._offset
        for part in (step, corner):  # the steps first: they don't change in an inner loop
            offset = sum((part.get(name, 0) * self.steps[name] for name in self.axes), offset)
        return offset, self.steps.get(axis, 0)

    def prefetch(self, corner: Corner, step: Mapping[str, Int]) -> None:
        offset = self._operands(corner, step, "")[0]
        active().builder.effect("prefetch", offset, attr=self.tensor._buffer)

    def require_writable(self, adds: bool) -> None:
        dtype = self.dtype
        if adds and not (dtype.is_int or (dtype.is_float and dtype.bits > 8)):
            raise CompileError(f'combine="add" does not work on {dtype}. Use a wider tensor')
        if adds and self.tensor._buffer.step != dtype.itemsize:
            raise CompileError(f"atomics need aligned elements, and {self.tensor} has none")

    def require(self, space: Box) -> None:
        trace = active()
        for axis, extent in self.extents.items():
            if trace.checked and self.tensor._checked:
                has, needs = (to_index(n, "an extent") for n in (extent, space[axis].end))
                trace.check(
                    trace.builder.apply("le", needs, has),
                    *(
                        f"{self.tensor} has ",
                        has,
                        f" elements along {axis!r}, and the space ",
                        needs,
                    ),
                    error=KernelIndexError,
                )


@dataclass(eq=False)
class FunctionSource(Source):
    """`function(*coordinates)`. Along `contiguous`, it takes `width=` and gives a vector."""

    function: Callable[..., Any]
    axes: tuple[str, ...]
    dtype: DType
    contiguous: str | None = None
    fetch: Callable[..., None] | None = None  # prefetches what `function` would read
    pack: Callable[..., None] | None = None
    locate: Callable[..., Any] | None = None  # says where 16 bytes of it lie in an array

    def prefetch(self, corner: Corner, step: Mapping[str, Int]) -> None:
        if self.fetch:
            self.fetch(*(corner[name] + step.get(name, 0) for name in self.axes))

    def read(
        self, corner: Corner, step: Mapping[str, Int], axis: str, width: int, mask: Any
    ) -> Any:
        at = {name: corner[name] + step.get(name, 0) for name in self.axes}

        def whole() -> Any:
            return self.dtype(self.function(*at.values(), width=width))

        def element(i: Int) -> Any:
            place = [x + i if name == axis else x for name, x in at.items()]
            on = mask[i] if getattr(mask, "shape", ()) else mask
            return choose(on, lambda: self.dtype(self.function(*place)), lambda: self.dtype(0))

        if width and axis == self.contiguous and mask is True:
            return whole()
        if width and axis == self.contiguous and rt.cube_dim() == 1:
            inside = mask.all() if getattr(mask, "shape", ()) else mask
            return choose(inside, whole, lambda: _in_a_loop(element, width, self.dtype))
        return rt.vector([element(i) for i in range(width)]) if width else element(0)


@rt.function
def _in_a_loop(element: Callable[[Int], Any], width: int, dtype: DType) -> Any:
    """For a vector at an edge, which is seldom read, and would take long to compile unrolled."""
    elements = allocate("local", width, dtype)._unchecked()
    for i in Range(0, width, 1, unroll=1):
        elements[i] = element(i)
    return elements.load(0, width)


def corner_of(box: Box) -> Corner:
    return {axis: span.origin for axis, span in box.items()}


def inside_along(box: Box, axis: str, start: int, width: int) -> Any:
    """Which of `width` elements, from `start` in the box, lie in the space. True: all do."""
    span = box[axis]
    if not span.ragged:
        return True
    if not width:
        return start < span.length
    return rt.i32(rt.vector(range(start, start + width))) < rt.i32(span.length)


def _row_inside(box: Box, place: Place, last: str) -> Any:
    inside: Any = True
    for axis, at in place.items():
        if axis != last and box[axis].ragged:
            inside = inside & inside_along(box, axis, at, 0)
    return inside


def read_tile(source: Source, box: Box, shape: Mapping[str, int], fill: Any = 0) -> Tile:
    """The box as a tile with the axes of `shape`. What overhangs is `fill`."""
    last, corner = list(shape)[-1], corner_of(box)
    along = source.contiguous
    if along and along != last and shape.get(along, 1) > 1:
        turned = {axis: n for axis, n in shape.items() if axis != along} | {along: shape[along]}
        return read_tile(source, box, turned, fill).transpose(*shape)

    def piece(place: Place, width: int) -> Any:
        row, run = _row_inside(box, place, last), inside_along(box, last, place[last], width)
        mask = row if run is True else run & row
        value = source.read(corner, place, last, width, mask)
        plain = mask is True or (type(fill) is int and fill == 0)
        return value if plain else rt.where(mask, value, source.dtype(fill))

    return tabulate(shape, piece)


def fill_edge(tile: Tile, box: Box, fill: Any) -> Tile:
    """The tile of this box, with `fill` in place of what overhangs."""
    last = tile.axes[-1]

    def piece(place: Place, width: int) -> Any:
        mask = inside_along(box, last, place[last], width) & _row_inside(box, place, last)
        value = tile._piece(place, last, width)
        return value if mask is True else rt.where(mask, value, tile.dtype(fill))

    return tabulate(tile._sizes, piece)


def write_tile(source: Source, box: Box, tile: Tile, atomic: bool = False) -> None:
    """Write, or add, the part of the tile that lies in the space."""
    source.require_writable(atomic)
    assert isinstance(source, Strided)
    along, corner = source.contiguous, corner_of(box)
    tile = tile.astype(source.dtype)
    if along and tile._sizes.get(along, 1) > 1:
        tile = tile.transpose(*(axis for axis in tile.axes if axis != along), along)
    last = tile.axes[-1]

    def write(place: Place, width: int, vector: Any) -> None:
        if not atomic:
            mask = inside_along(box, last, place[last], width)
            source.write(corner, place, last, vector, mask)
            return
        for i, element in enumerate(vector if width else [vector], place[last]):
            _when(inside_along(box, last, i, 0), source.add, corner, place | {last: i}, element)

    for (place, width), vector in zip(pieces(tile._sizes), vectors_of(tile), strict=True):
        _when(_row_inside(box, place, last), write, place, width, vector)


@rt.function
def _when(condition: Any, action: Callable[..., None], *args: Any) -> None:
    if condition:
        action(*args)


def restrict(box: Box, axes: Sequence[str]) -> Box:
    return {axis: box[axis] for axis in axes}
