"""Blocks: the pieces of a region that one unit works on at a time, each in its registers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.tile.kernel.masking import only_if
from rooftile.tile.kernel.regions import Region, Turn, cut_box, largest_divisor, nest, unravel
from rooftile.tile.partition.boxes import Box, Int, cdiv


@rt.function
def blocks(region: Region, shape: dict[str, int], reducing: str | None = None) -> Iterator[Region]:
    """This unit's blocks of the region, each of `shape`, which divides the leaf.

    Of the other axes only `reducing` is gone through, and a block spans its innermost walks.
    """
    if not _is_last(region, shape, reducing):
        for inner in region._next([*shape, reducing] if reducing else shape):
            yield from blocks(inner, shape, reducing)
        return
    worker, workers = region._spare_workers()
    counts = {axis: region._static_size(axis) // size for axis, size in shape.items()}
    total = math.prod(counts.values())
    for _ in only_if(region._main_only or region._launch.is_main):
        for (turn,) in nest([(0, cdiv(total, workers), 1)]):
            index = turn * workers + worker
            block = block_at(region, shape, counts, index, Turn(None, turn, cdiv(total, workers)))
            if (total % workers == 0 or index < total) & reaches_in(block._box, shape):
                yield block


def _is_last(region: Region, axes: Collection[str], reducing: str | None) -> bool:
    combed = reducing and region._box[reducing].comb
    others_only = (lv.scope is None and not {*lv.axes} & {*axes} for lv in region._below)
    return all(others_only) and not (combed and region._below)


def reaches_in(box: Box, axes: Collection[str]) -> Any:
    inside: Any = True
    for axis in axes:
        if box[axis].ragged and not box[axis].occupied:
            inside = inside & (box[axis].length > 0)
    return inside


def block_at(
    region: Region, shape: dict[str, int], counts: dict[str, int], index: Int, turn: Turn
) -> Region:
    offsets = {axis: place * shape[axis] for axis, place in unravel(index, counts).items()}
    return replace(
        region,
        _box=cut_box(region._box, shape, offsets),
        _depth=len(region._levels),
        _turns=(*region._turns, turn),
        _main_only=True,
    )


def block_shape(region: Region, axes: Sequence[str], itemsize: int) -> dict[str, int]:
    """The part of a leaf that one unit keeps in registers: all of it, where that fits."""
    properties = active().properties
    leaf = dict(region._levels._leaf)
    cut_below = {axis for level in region._below for axis in level.axes}
    sizes = {a: leaf.get(a, 1) if a in cut_below else region._static_size(a) for a in axes}
    scopes = region._scopes | {level.scope for level in region._below if level.scope}
    workers = replace(region, _scopes=scopes)._spare_workers()[1]
    *leading, last = axes
    lanes = max(1, properties.vector_bytes // max(itemsize, 4))
    vectors = math.prod(sizes[axis] for axis in leading) * cdiv(sizes[last], lanes)
    if workers == 1 and vectors < properties.vector_registers:
        return sizes
    total = math.prod(sizes.values())
    width = largest_divisor(sizes[last], min(lanes * (2 if workers == 1 else 1), total // workers))
    shape = dict.fromkeys(leading, 1) | {last: width}
    if leading:
        shape[leading[-1]] = largest_divisor(sizes[leading[-1]], min(4, total // width // workers))
    return shape
