"""Views: tensors and functions, with axes named after a partitioning's."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rooftile.errors import CompileError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.tensor import Tensor
from rooftile.language.values import as_dtype
from rooftile.tile.boxes import Int
from rooftile.tile.level import Scope
from rooftile.tile.placement import split_axes
from rooftile.tile.regions import Region, block_shape, blocks, by_edge
from rooftile.tile.sources import (
    FunctionSource,
    Source,
    TensorSource,
    read_tile,
    restrict,
    write_tile,
)
from rooftile.tile.space import require_axes
from rooftile.tile.tiles import Tile, full

Combine = Literal["sum", "add", "separate"]
Through = Callable[[Tile, Region], Tile]

_WITHIN_CUBE = (Scope.PLANE_GROUP, Scope.PLANE, Scope.UNIT)


@dataclass(eq=False, repr=False)
class View:
    _source: Source
    _region: Region | None = None

    @property
    def axes(self) -> tuple[str, ...]:
        return self._source.axes

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    def at(self, region: Region) -> Self:
        """The part of this view that a region covers."""
        if not isinstance(region, Region):
            raise CompileError(f"at() takes a region of a partitioning, not {region!r}")
        if self._region is None:
            require_axes(self.axes, tuple(region._box), "the space")
            self._source.require(region._launch.root)
        return replace(self, _region=region)

    def load(self, fill: Any = 0) -> Tile:
        """The whole region as this unit's tile. Elements past the space's edge are `fill`."""
        return _load(self._source_for(self._bound), self._bound, self._shape(self._bound), fill)

    def store(
        self, value: Any, *, combine: Combine | None = None, through: Through | None = None
    ) -> None:
        """Write a tile, a number, another view or an accumulator over this region.

        `through(tile, region)` changes each tile on its way. Where several instances hold partial
        results, `combine` says what to do with them: "sum" adds those of one cube and stores the
        total; "add" adds each atomically to what is there; "separate" sums within each cube, for a
        view that gives each cube a place of its own (see `Region.share`).
        """
        if combine not in (None, "sum", "add", "separate"):
            raise CompileError(f'combine is "sum", "add" or "separate", not {combine!r}')
        region = self._bound
        if isinstance(value, View):
            if not {*value.axes} <= {*self.axes}:
                raise CompileError(f"a view of {value.axes} cannot be stored in one of {self.axes}")
            (value if value._region is region else value.at(region))._pour(self, combine, through)
        elif isinstance(value, Tile):
            if (
                partial_scopes(region, self.axes, region._scopes) & {*_WITHIN_CUBE}
                and combine != "add"
            ):
                raise CompileError(_PARTIAL + 'Pass combine="add", or use an accumulator')
            check_combine(region, self.axes, combine, region._scopes)
            _store_tile(self, through(value, region) if through else value, combine == "add")
        else:
            constant = FunctionSource(lambda *_: value, self.axes, self.dtype)
            View(constant, region)._pour(self, combine, through)

    def __repr__(self) -> str:
        return f"a view of {self.axes}"

    @property
    def _bound(self) -> Region:
        if self._region is None:
            raise CompileError("this view has no region yet. Call .at(region) first")
        return self._region

    def _source_for(self, region: Region) -> Source:
        return self._source.for_box(region._box, region._is_regular)

    def _shape(self, region: Region) -> dict[str, int]:
        return {axis: region._static_size(axis) for axis in self.axes}

    def _block_shape(self, region: Region) -> dict[str, int]:
        return block_shape(region, self.axes, self.dtype.itemsize)

    def _put(self, block: Region, tile: Tile, atomic: bool = False) -> None:
        shape = self._shape(block)
        if tile._sizes != shape:
            tile = Tile._elementwise(lambda _, x: x, full(0, self.dtype, **shape), tile)
            if tile._sizes != shape:
                raise CompileError(f"{tile} cannot be stored in a region of {shape}")
        write_tile(self._source, block._box, tile, atomic)

    @rt.function
    def _pour(self, target: View, combine: Combine | None, through: Through | None) -> None:
        """Copy this view to `target`, with the work dealt out by the levels below."""
        region = self._bound
        for block in blocks(region, target._block_shape(region)):
            if first_of_peers(region, target.axes):
                for box in by_edge(restrict(block._box, target.axes)):
                    part = replace(block, _box={**block._box, **box})
                    tile = read_tile(self._source_for(block), box, self._shape(part))
                    target._put(part, through(tile, part) if through else tile, combine == "add")


@rt.function
def _load(source: Source, region: Region, shape: dict[str, int], fill: Any) -> Tile:
    for box in by_edge(restrict(region._box, source.axes)):
        tile = read_tile(source, box, shape, fill)
    return tile


@rt.function
def _store_tile(target: View, tile: Tile, atomic: bool) -> None:
    region = target._bound
    if (region._spare_workers()[0] == 0) & (region._main_only or region._launch.is_main):
        for box in by_edge(restrict(region._box, target.axes)):
            target._put(replace(region, _box={**region._box, **box}), tile, atomic)


_PARTIAL = "several instances hold partial results for this tile, so a plain store would race. "


def partial_scopes(region: Region, axes: Collection[str], among: Collection[Scope]) -> set[Scope]:
    """The scopes whose instances split an axis other than `axes`. A launch's workers are cubes."""
    signature = region._launch.signature
    split = {s for s in among if any(a not in axes for a in split_axes(signature, s))}
    spanning = signature.levels._spanning
    return {Scope.CUBE if spanning and scope is spanning.scope else scope for scope in split}


def check_combine(
    region: Region, axes: Collection[str], combine: Combine | None, among: Collection[Scope]
) -> None:
    split = partial_scopes(region, axes, among)
    if Scope.CUBE in split and combine not in ("add", "separate"):
        raise CompileError(_PARTIAL + 'Across cubes, pass combine="add" or combine="separate"')
    if split and combine is None:
        raise CompileError(_PARTIAL + 'Pass combine="sum" or combine="add"')


def peers(region: Region, axes: Collection[str]) -> list[tuple[Int, int, int]]:
    """Each way in which a cube's units split an axis other than `axes`.

    It is this unit's index, the count, and the distance between such units in the cube.
    """
    instance, found = region._launch.instance, []
    for level in region._levels:
        if level.scope not in _WITHIN_CUBE or level._launch_planes or level._in_turns:
            continue
        by_lane = level.scope is Scope.UNIT
        worker, stride = (instance.lane, 1) if by_lane else (instance.plane, level.group_size)
        for cut in reversed(level._cuts):
            count = cut.across or cut.count or 1
            if cut.axis not in axes and count > 1:
                distance = stride if by_lane else stride * instance.plane_dim
                found.append((worker // stride % count, count, distance))
            stride *= count
    return found


def first_of_peers(region: Region, axes: Collection[str]) -> Any:
    first: Any = True
    for index, _, _ in peers(region, axes):
        first = first & (index == 0)
    return first


def view(source: Any, *axes: str, dtype: Any = None, vectors_along: str | None = None) -> View:
    """Name the axes of a tensor, or of a function from coordinates to elements of `dtype`.

    A function is only called inside the space. With `vectors_along`, it is also called with
    `width=`, and then gives that many neighbours along that axis as a vector.
    """
    if not axes or len({*axes}) != len(axes) or not all(isinstance(a, str) for a in axes):
        raise CompileError(f"a view needs distinct axis names, not {axes}")
    if isinstance(source, Tensor):
        return View(TensorSource(source, axes))
    if not callable(source) or dtype is None:
        raise CompileError("tile.view takes a tensor, or a function together with dtype=")
    require_axes([vectors_along] if vectors_along else [], axes, "the view")
    return View(FunctionSource(source, axes, as_dtype(dtype), vectors_along))
