"""Loads and stores a region's whole tile: of strided memory, of a function, or by indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Op
from rooftile.ir.tiles import Addressing, Shape, Sizes, Transfer
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.promotion import Kind
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    Value,
    cast_op,
    convert,
    is_number,
    kind_of,
    known,
    to_index,
    to_op,
)
from rooftile.tile.kernel.functions import TracedFunction, applied
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.masks import common, counting, edge_mask, mask_of, or_else, repeated
from rooftile.tile.kernel.presence import NUMBER, Presence, both, no, refuse_losses
from rooftile.tile.kernel.regions import Region
from rooftile.tile.kernel.sources import Corner, Source, Strided, TensorSource, corner_of
from rooftile.tile.kernel.tiles import Tile, joint_sizes, tile_of
from rooftile.tile.partition.boxes import Bool, Int


class IndexedSource(TensorSource):
    """A tensor, some of whose axes are picked by tiles of indices."""

    def __init__(self, tensor: Tensor, entries: Sequence[str | Tile]) -> None:
        names = [entry if isinstance(entry, str) else f"#{i}" for i, entry in enumerate(entries)]
        super().__init__(tensor, tuple(names))
        self.indices = {i: entry for i, entry in enumerate(entries) if isinstance(entry, Tile)}
        for tile in self.indices.values():
            if not tile.dtype.is_int:
                raise CompileError(f"a tile of indices holds ints, not {tile.dtype}. Cast it")
        self.extents = {name: self.extents[name] for name in entries if isinstance(name, str)}
        each = ((entry,) if isinstance(entry, str) else entry.axes for entry in entries)
        self.axes = tuple(dict.fromkeys(axis for axes in each for axis in axes))

    @property
    def named(self) -> tuple[str, ...]:
        return tuple(self.extents)

    def locate(self, corner: Corner, step: Mapping[str, Int], axis: str) -> tuple[Int, Int]:
        raise CompileError(
            "a view by indices can only load and store tiles. It cannot be staged, multiplied by "
            "an accumulator or copied as a view"
        )

    def offsets(self, sizes: Sizes, mask: Tile | None) -> Any:
        """Of the elements that the indices pick, which are checked where they are used."""
        total: Any = 0
        for axis, tile in self.indices.items():
            total = total + repeated(self._offsets_along(axis, tile, mask), sizes)
        return total

    def _offsets_along(self, axis: int, tile: Tile, mask: Tile | None) -> Any:
        trace, tensor, sizes = active(), self.tensor, tile._sizes
        if not (trace.checked and tensor._checked):
            return trace.weak_int(tile._value) * trace.weak_int(tensor._steps[axis])

        def offset(index: Value) -> list[Any]:
            tensor._require(axis, place := tensor._place(axis, index), tensor.shape[axis])
            return [trace.weak_int(place) * trace.weak_int(tensor._steps[axis])]

        used = mask_of(tile._presence.by_axis, sizes)
        if mask is not None:
            anywhere: Any = mask
            for other in (name for name in mask.axes if name not in sizes):
                anywhere = anywhere.max(other, partial=True)
            used = both(used, repeated(getattr(anywhere, "_value", anywhere), sizes))
        return applied(
            TracedFunction.of(offset, [kind_of(tile._value)]), [to_op(tile._value)], used
        )


@dataclass(frozen=True, eq=False)
class _Part:
    """The elements of a source that a load or a store touches."""

    source: Source
    region: Region
    sizes: dict[str, int]
    presence: Presence
    mask: Tile | None

    @staticmethod
    def of(source: Source, region: Region, mask: Any) -> _Part:
        named = {axis: region._static_size(axis) for axis in source.named}
        tiles = [region._place(tile_of(False, named))] if named else []
        tiles += source.indices.values() if isinstance(source, IndexedSource) else ()
        joint = joint_sizes(tiles)
        sizes = {axis: joint[axis] for axis in source.axes}
        if mask is not None:
            if not (isinstance(mask, Tile) or is_number(mask)) or _dtype(mask) is not rt.bool_:
                raise CompileError(f"a mask is a tile of bools, or one bool, not {mask!r}")
            mask = mask if isinstance(mask, Tile) else tile_of(mask, dict([*sizes.items()][:1]))
            if not mask._sizes.items() <= sizes.items():
                raise CompileError(f"{mask!r} cannot mask a region of {sizes}")
        for indices in tiles[bool(named) :]:
            indices._presence.require_intact()
        presence = common([tile._presence for tile in tiles], sizes).over(sizes)
        part = _Part(source, region, sizes, presence, mask)
        if mask is not None:
            part.require_elements_of(mask)
        return part

    def require_elements_of(self, tile: Tile, mask: Tile | None = None) -> None:
        """Refuse a tile that has lost some of the elements which are touched."""
        short = tile._presence.has_lost_some_of(self.presence)
        if mask is None or short is False:
            refuse_losses(short)
        else:
            self._require_unmasked(tile._presence.losses(), short)

    @rt.function
    def _require_unmasked(self, losses: Presence, short: Bool) -> None:
        if short:
            touched = both(self._wanted(), mask_of(self.presence.by_axis, self.sizes))
            lost: Any = tile_of(both(touched, no(mask_of(losses.by_axis, self.sizes))), self.sizes)
            for axis in self.sizes:
                lost = lost.max(axis)
            refuse_losses(lost)

    def _wanted(self) -> Bool:
        """The mask, less what the limits say. Its own padding is off."""
        edges = self.presence.by_axis
        masks = [
            edge_mask(edge._replace(high=self.sizes[axis]), axis, self.sizes)
            for axis, edge in edges.items()
        ]
        if self.mask is not None:
            own = self.mask._presence.by_axis
            masks += [repeated(self.mask._value, self.sizes), mask_of(own, self.sizes)]
        return both(*masks)

    def transfer(self, kind: str, value: Op, adds: bool = False) -> Op:
        trace, source, sizes = active(), self.source, self.sizes
        assert isinstance(source, Strided)
        b, buffer, corner = trace.builder, source.tensor._buffer, corner_of(self.region._box)
        if isinstance(source, IndexedSource):
            steps = {axis: source.steps.get(axis, 0) for axis in sizes}
            start = sum((corner[a] * steps[a] for a in source.named), source.tensor._offset)
            offsets = convert(source.offsets(sizes, self.mask), trace.weak_int, Shape(sizes))
        else:
            steps = {axis: source.locate(corner, {}, axis)[1] for axis in sizes}
            start, offsets = source.locate(corner, {}, "")[0], b.index(0)
        own = buffer.space == "local"
        given = Addressing(
            value,
            offsets,
            to_op(self._wanted()),
            to_index(start, "an offset"),
            to_op(rt.unit_pos()) if own else b.index(0),
            {axis: to_index(step, "a stride") for axis, step in steps.items()},
            {axis: cast_op(edge.high, rt.i32) for axis, edge in self.presence.by_axis.items()},
        )
        order = sorted(sizes, key=lambda axis: axis == source.contiguous)
        team = None if own else self.region._team()
        how = Transfer(buffer, tuple(order), team, adds, source.swizzled)
        return given.emit(b, kind, how, sizes, trace.site())

    def called(self, fill: Any) -> Any:
        """For a source that is read an element, or a vector, at a time."""
        source, sizes, corner = self.source, self.sizes, corner_of(self.region._box)
        along = source.contiguous or source.axes[-1]
        width = min(lanes(), 1 << sizes[along].bit_length() - 1) if source.contiguous else 0

        def reader(width: int) -> TracedFunction:
            def read(*steps: Value) -> list[Any]:
                at = (Value(cast_op(step, active().weak_int), True) for step in steps)
                return [source.read(corner, dict(zip(sizes, at, strict=True)), along, width, True)]

            return TracedFunction.of(read, [Kind(rt.i32)] * len(sizes))

        places = [to_op(repeated(counting(axis, size), sizes)) for axis, size in sizes.items()]
        mask = both(self._wanted(), mask_of(self.presence.by_axis, sizes))
        vectors = (along, reader(width)) if width > 1 else None
        value = applied(reader(0), places, mask, self.region._team(), vectors)
        return (
            value
            if known(fill) == 0 and type(fill) is int
            else or_else(mask, value, source.dtype(fill))
        )


def _dtype(x: Any) -> Any:
    return x.dtype if isinstance(x, Tile) else kind_of(x).dtype


def sizes_of_part(source: Source, region: Region) -> dict[str, int]:
    return _Part.of(source, region, None).sizes


def load_tile(source: Source, region: Region, fill: Any, mask: Any) -> Tile:
    if fill is not None and not (is_number(fill) and not kind_of(fill).width):
        raise CompileError(f"fill= is one number, not {fill!r}")
    padding = 0 if fill is None else fill
    if mask is None and type(padding) is int and padding == 0:
        source = source.for_tile(region._box)
    part = _Part.of(source, region, mask)
    if isinstance(source, Strided):
        value = Value(part.transfer("tile_load", cast_op(padding, source.dtype)))
    else:
        value = part.called(padding)
    edges = part.presence.by_axis
    if fill is not None:
        whole = Presence.whole(part.sizes).by_axis
        edges = {axis: whole[axis]._replace(split=edge.split) for axis, edge in edges.items()}
    return tile_of(value, part.sizes, NUMBER.with_edges(edges))


def store_tile(source: Source, region: Region, tile: Tile, mask: Any, adds: bool) -> None:
    source.require_writable(adds)
    part = _Part.of(source, region, mask)
    if not tile._sizes.items() <= part.sizes.items():
        raise CompileError(f"{tile!r} cannot be stored in a region of {part.sizes}")
    part.require_elements_of(tile, part.mask)
    cast = source.dtype(tile._value)
    part.transfer("tile_store", to_op(repeated(cast, part.sizes)), adds)
