"""`tile.staged`: a walk whose steps come with their stages, plain or swizzled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rooftile.errors import CompileError
from rooftile.language import api as rt
from rooftile.language.core.values import static_int
from rooftile.tile.kernel.masking import only_if
from rooftile.tile.kernel.regions import Region, nest
from rooftile.tile.kernel.stages import Reader, StagedWalk, fill_rings, per_view
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.roles import LoadSpecialization


@rt.function
def staged(
    region: Region,
    *views: View,
    depth: int = 1,
    readers: Reader | Sequence[Reader] = Reader.CYCLIC,
    loads: LoadSpecialization | None = None,
    dtype: Any = None,
    dense: str | Sequence[str | None] | None = None,
    steps: Any = None,
) -> Iterator[tuple[Region, tuple[View, ...]]]:
    """Walk the region's next level, giving each step with the views' stages for it.

    While the main planes work on one step, `depth - 1` later ones are loaded. Fillers load every
    view, unless `loads` says otherwise. A stage holds `dtype`, by default the view's own. It is
    contiguous along the `dense` axis, by default the last one that is not walked. With `steps`, the
    walk ends after that many.
    """
    if static_int(depth, "depth") < 1:
        raise CompileError(f"a ring has at least one stage, not {depth}")
    if not isinstance(region, Region) or not all(type(view) is View for view in views):
        raise CompileError("tile.staged takes a region, and then views made by tile.view")
    walk, bound = StagedWalk(region, steps), [view.at(region) for view in views]
    each = [Reader(reader) for reader in per_view(readers, len(views), "readers")]
    if any(reader.swizzles for reader in each):
        from rooftile.tile.primitives import pipeline

        yield from pipeline.staged(walk, bound, each, depth, loads, dtype)
        return
    rings = walk.rings(bound, depth, readers, loads, dtype, dense)
    filled = [ring for ring in rings if ring]
    ahead, shared = depth - 1 if filled else 0, bool(filled) and rt.cube_dim() > 1
    for (number,) in nest([(0, walk.total + ahead, 1)]):
        if shared:  # first and not last, since the body may leave the loop and the ring be reused
            rt.sync_cube()
        if ahead == 0 or number < walk.total:
            fill_rings(filled, walk.step(number), number % depth)
        if shared and ahead == 0:
            rt.sync_cube()
        if ahead == 0 or number >= ahead:
            for _ in only_if(region._main_only or region._launch.is_main):
                step = replace(walk.step(number - ahead), _main_only=True)
                slot = (number - ahead) % depth
                stages = [
                    ring.filled(step, slot) if ring else view.at(step)
                    for ring, view in zip(rings, bound, strict=True)
                ]
                yield step, tuple(stages)
