"""Who else holds a tile: the instances that differ only along axes that a view lacks."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, Literal

from rooftile.errors import CompileError
from rooftile.tile.kernel.regions import Region
from rooftile.tile.partition.boxes import Int
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.placement import split_axes

Combine = Literal["sum", "add", "separate"]


def spans_cubes(level: Level) -> bool:
    return level.scope is Scope.CUBE or level._launch_planes is not None


def splitting(region: Region, axes: Collection[str]) -> dict[Level, list[str]]:
    """The distributed levels that split an axis other than `axes`, each with those axes."""
    signature = region._launch.signature
    return {
        level: split
        for scope, level in signature.levels._distributed.items()
        if (split := [axis for axis in split_axes(signature, scope) if axis not in axes])
    }


def check_combine(
    region: Region, axes: Collection[str], combine: Combine | None, *, sums: bool, cubes: bool
) -> None:
    """Refuse a store that several instances would make to the same elements.

    `sums`: the value is an accumulator, which can add up its cube's parts. `cubes`: other cubes
    can reach the target.
    """
    signature = region._launch.signature
    for scope, level in signature.levels._distributed.items():
        split = split_axes(signature, scope)
        if not spans_cubes(level):
            if not sums and scope not in region._scopes:
                continue  # further in, where it only deals out the work
            allowed = ["sum", "add", "separate"] if sums and not level._in_turns else ["add"]
        elif cubes and level not in region._below:
            allowed = ["add", "separate"]
        else:
            continue
        whole = spans_cubes(level) and scope not in region._scopes  # as under `p.over`
        racing = [axis for axis in split if whole or axis not in axes]
        if racing and combine not in allowed:
            advice = " or ".join(f'combine="{how}"' for how in allowed[:2])
            raise CompileError(
                f"{level} splits {racing[0]!r}, so several instances hold partial results for "
                f"this tile of {tuple(axes)}, and a plain store would race. Pass {advice}"
                + (", or use an accumulator" if allowed == ["add"] and not sums else "")
            )


def check_whole_sum(home: Region, summed: Collection[str], combine: Combine | None) -> None:
    """Refuse to let one instance's sum for one tile of an axis overwrite that for the last."""
    launch = home._launch
    cubes = launch.signature.levels._distributed.get(Scope.CUBE)
    runs = [
        cut.axis
        for cut in (cubes._cuts if cubes else ())
        if cut.across
        and not cut.hands_on
        and (launch.root[cut.axis].size or math.inf) > cut.across * cut.tile
    ]
    walked = [turn.axis for turn in home._turns if turn.of != 1 and combine != "separate"]
    if combine != "add" and (again := [axis for axis in (*runs, *walked) if axis in summed]):
        raise CompileError(
            f"this accumulator is made anew for each tile of {again[0]!r}, which it sums over, so "
            f"each store would overwrite the last. Walk {again[0]!r} below the accumulator's "
            'region, or pass combine="add"'
        )


def peers(region: Region, axes: Collection[str], below: bool = False) -> list[tuple[Int, int, int]]:
    """Each way in which a cube's units split an axis other than `axes`, or only those `below`.

    It is this unit's index, the count, and the distance between such units in the cube.
    """
    instance, found = region._launch.instance, []
    for level, split in splitting(region, axes).items():
        if spans_cubes(level) or (below and level.scope in region._scopes):
            continue
        mixed = level._strip and len({axis in axes for axis in level.axes[-2:]}) > 1
        if level._in_turns or mixed:
            raise CompileError(
                f"{level} splits {split[0]!r} in an order in which no unit can stand for the "
                f"others that hold its tile of {tuple(axes)}. Use plain units() or planes() "
                'there, or store an accumulator with combine="add"'
            )
        by_lane = level.scope is Scope.UNIT
        worker, stride = (instance.lane, 1) if by_lane else (instance.plane, level.group_size)
        for cut in reversed(level._cuts):
            count = cut.across or cut.count or 1
            if cut.axis not in axes and count > 1:
                distance = stride if by_lane else stride * instance.plane_dim
                found.append((worker // stride % count, count, distance))
            stride *= count
    return found


def first_of_peers(region: Region, axes: Collection[str], below: bool = False) -> Any:
    first: Any = True
    for index, _, _ in peers(region, axes, below):
        first = first & (index == 0)
    return first


def first_below(region: Region, block: Region, axes: Collection[str]) -> Any:
    """Whether this instance is the first of all those that come from `region` to this block."""
    first = first_of_peers(region, axes, below=True)
    for level, split in splitting(region, axes).items():
        if spans_cubes(level) and level in region._below:
            first = first & (block._share(split)[0] == 0)
    return first
