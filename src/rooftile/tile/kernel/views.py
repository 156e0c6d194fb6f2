"""Views: tensors and functions, with axes named after a partitioning's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from rooftile.errors import CompileError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.values import as_dtype, is_number
from rooftile.tile.kernel.blocks import block_shape, blocks
from rooftile.tile.kernel.lowering import dealt_store
from rooftile.tile.kernel.partial_results import Audit
from rooftile.tile.kernel.presence import refuse_losses
from rooftile.tile.kernel.regions import Region, by_edge
from rooftile.tile.kernel.sharing import Combine, check_combine, first_below
from rooftile.tile.kernel.sources import (
    FunctionSource,
    Source,
    TensorSource,
    read_tile,
    restrict,
    write_tile,
)
from rooftile.tile.kernel.tiles import Tile, tile_of
from rooftile.tile.kernel.transfers import IndexedSource, load_tile, sizes_of_part, store_tile
from rooftile.tile.partition.space import require_axes

Through = Callable[[Tile, Region], Tile]


@dataclass(eq=False, repr=False)
class View:
    """Elements with named axes. `.at(region)` picks the part to load, store or multiply."""

    _source: Source
    _region: Region | None = None
    _home: Region | None = None  # all that a stage or an accumulator holds

    @property
    def axes(self) -> tuple[str, ...]:
        return self._source.axes

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    @property
    def vectors_along(self) -> str | None:
        """The axis along which neighbours are read as one vector, if there is one."""
        return self._source.contiguous

    def at(self, region: Region) -> Self:
        """The part of this view that a region covers."""
        if not isinstance(region, Region):
            raise CompileError(f"at() takes a region of a partitioning, not {region!r}")
        if self._region is None:
            require_axes(self._source.named, tuple(region._box), "the space")
            self._source.require(region._launch.root)
        if self._home and not region._lies_in(self._home):
            raise CompileError(
                f"{self} holds only the region that it was made for, and this one does not come "
                "from that. Use that region, or one from a loop over it"
            )
        return replace(self, _region=region)

    def load(self, fill: Any = None, *, mask: Any = None) -> Tile:
        """The whole region as a tile.

        Elements past the space's edge are `fill`. With none they are 0, and they and whatever is
        made from them take no part in a reduction or a `dot`. Those that `mask` turns off are not
        read, and are ordinary elements of value `fill`, or 0.
        """
        return load_tile(self._source_for(self._bound), self._bound, fill, mask)

    def store(
        self,
        value: Any,
        *,
        mask: Any = None,
        combine: Combine | None = None,
        through: Through | None = None,
    ) -> None:
        """Write a tile, a number, another view or an accumulator over this region.

        `mask` picks the elements of a tile or a number that are written.
        `through(tile, region)` changes each tile on its way. Where several instances hold partial
        results, `combine` says what to do with them: "sum" adds those of one cube and stores the
        total; "add" adds each atomically to what is there; "separate" sums within each cube, for a
        view that gives each cube a place of its own (see `Region.share`).
        """
        if combine not in (None, "sum", "add", "separate"):
            raise CompileError(f'combine is "sum", "add" or "separate", not {combine!r}')
        audit = Audit.current()
        with audit.storing(self.axes, combines=combine is not None):
            self._store(value, mask, combine, through and audit.through(through))

    def _store(
        self, value: Any, mask: Any, combine: Combine | None, through: Through | None
    ) -> None:
        if is_number(value) and (mask is not None or isinstance(self._source, IndexedSource)):
            value = tile_of(value, sizes_of_part(self._source, self._bound))
        if isinstance(value, Tile):
            value = _require_tile(through(value, self._bound)) if through else value
            self._store_tile(value, combine, mask)
            return
        if mask is not None:
            raise CompileError(f"mask= is for storing a tile or a number, not {value!r}")
        if is_number(value):
            number = value
            value = View(FunctionSource(lambda *_: number, self.axes, self.dtype))
        if not isinstance(value, View):
            raise CompileError(f"store takes a tile, a number or a view, not {value!r}")
        if not {*value.axes} <= {*self.axes}:
            raise CompileError(f"{value} cannot be stored in {self}")
        target, source = together(self, value)
        with dealt_store(target._bound._team(), copies=type(source) is View):
            source._copy_into(target, combine, through)

    def __repr__(self) -> str:
        return f"a view of {self.axes}"

    @property
    def _bound(self) -> Region:
        if self._region is None:
            raise CompileError("this view has no region yet. Call .at(region) first")
        return self._region

    def _source_for(self, region: Region) -> Source:
        home = self._home or region
        return self._source.for_box(region._box, lambda axis: region._is_regular(axis, home))

    def _shape(self, region: Region) -> dict[str, int]:
        return region.shape(*self.axes)

    def _block_shape(self, region: Region) -> dict[str, int]:
        return block_shape(region, self.axes, self.dtype.itemsize)

    def _check_store(self, combine: Combine | None, sums: bool = False) -> None:
        if (memory := self._source.memory) != "local":
            check_combine(self._bound, self.axes, combine, sums=sums, cubes=memory == "global")

    def _spread(self, tile: Tile, shape: dict[str, int]) -> Tile:
        """The tile, broadcast to a shape."""
        if not _require_tile(tile)._sizes.items() <= shape.items():
            raise CompileError(f"{tile!r} cannot be stored in a region of {shape}")
        return tile_of(tile._value, shape, tile._presence)

    @staticmethod
    def _require_elements(block: Region, tile: Tile) -> None:
        if tile._presence.losses().edges:
            refuse_losses(tile._presence.has_lost_some_of(block._place(tile)._presence))

    def _put(self, block: Region, tile: Tile, atomic: bool = False) -> None:
        shape = self._shape(block)
        fits = isinstance(tile, Tile) and tile._sizes == shape
        self._require_elements(block, shaped := tile if fits else self._spread(tile, shape))
        write_tile(self._source, block._box, shaped, atomic)

    @rt.function
    def _store_tile(self, tile: Tile, combine: Combine | None, mask: Any) -> None:
        region = self._bound
        # No level below deals a tile out, so every cube that comes here would write all of it.
        replace(self, _region=replace(region, _depth=len(region._levels)))._check_store(combine)
        if region._main_only or region._launch.is_main:
            store_tile(self._source_for(region), region, tile, mask, combine == "add")

    def _take(self, block: Region, first: Any, combine: Combine | None) -> Any:
        """Whether this instance writes the block, given whether it is the first that has it."""
        return first

    @rt.function
    def _copy_into(self, target: View, combine: Combine | None, through: Through | None) -> None:
        """Copy this view to `target`, with the work dealt out by the levels below."""
        region = self._bound
        target._check_store(combine)
        for block in blocks(region, target._block_shape(region)):
            if target._take(block, first_below(region, block, target.axes), combine):
                for box in by_edge(restrict(block._box, target.axes)):
                    part = replace(block, _box={**block._box, **box})
                    tile = read_tile(self._source_for(block), box, self._shape(part))
                    target._put(part, through(tile, part) if through else tile, combine == "add")


def together(first: View, *others: View) -> list[Any]:
    """The views at the innermost of their regions, which must lie within the rest."""
    regions = [first._bound, *(view._region for view in others if view._region)]
    inner = max(regions, key=lambda region: len(region._path))
    if not all(inner._lies_in(region) for region in regions):
        raise CompileError(
            "these views are at regions of different loops, so their elements do not line up. "
            "Take all of them .at() one region"
        )
    return [view.at(inner) for view in (first, *others)]


def _require_tile(given: Any) -> Tile:
    if not isinstance(given, Tile):
        raise CompileError(f"through= must give a tile, not {given!r}")
    return given


def view(
    source: Any,
    *axes: Any,
    dtype: Any = None,
    vectors_along: str | None = None,
    prefetch: Callable[..., None] | None = None,
    pack: Callable[[Tensor, Region], None] | None = None,
    locate: Callable[..., Any] | None = None,
) -> View:
    """Name the axes of a tensor, or of a function from coordinates to elements of `dtype`.

    In place of a name, an axis of a tensor may have a tile of indices, which gathers or scatters.
    A function is only called inside the space. With `vectors_along`, it is also called with
    `width=`, and then gives that many neighbours along that axis as a vector. `prefetch` takes
    coordinates that may soon be read, and `pack(stage, step)` fills a CPU's stage in its place.
    For `Reader.ASYNC`, `locate` takes the coordinates of 16 bytes along `vectors_along`, and gives
    a tensor, the index of those bytes in it, and whether they are there and not zeros.
    """
    names = [axis for axis in axes if not (isinstance(axis, Tile) and isinstance(source, Tensor))]
    if not axes or not all(isinstance(a, str) for a in names) or len({*names}) != len(names):
        raise CompileError(f"a view needs distinct axis names, not {axes}")
    if isinstance(source, Tensor):
        if dtype is not None or vectors_along or prefetch or pack or locate:
            raise CompileError(
                "dtype=, vectors_along=, prefetch=, pack= and locate= are for a view of a function"
            )
        return View((TensorSource if len(names) == len(axes) else IndexedSource)(source, axes))
    if not callable(source) or dtype is None:
        raise CompileError("tile.view takes a tensor, or a function together with dtype=")
    require_axes([vectors_along] if vectors_along else [], axes, "the view")
    if not all(given is None or callable(given) for given in (prefetch, pack)):
        raise CompileError(f"prefetch= and pack= take functions, not {prefetch!r} and {pack!r}")
    if pack and (len(axes) != 2 or not vectors_along):
        raise CompileError("pack= is for a view of two axes, and needs vectors_along=")
    if locate is not None and not (callable(locate) and vectors_along):
        raise CompileError(f"locate= takes a function, and needs vectors_along=, not {locate!r}")
    hooks = prefetch, pack, locate
    return View(FunctionSource(source, axes, as_dtype(dtype), vectors_along, *hooks))
