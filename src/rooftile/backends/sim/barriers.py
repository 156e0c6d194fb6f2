"""Barriers, and the report of one that only some units reach."""

from __future__ import annotations

import numpy as np

from rooftile.backends.sim.batch import LANE, PLANE, along, quote
from rooftile.backends.sim.groups import Group, Steps, Wait
from rooftile.errors import KernelError
from rooftile.ir.nodes import Op
from rooftile.ir.numerics import Values


def sync_plane(op: Op, group: Group) -> None:
    planes = _arriving(op, group, (LANE,))
    group.batch.order(planes[..., 0] & np.eye(group.batch.planes, dtype=bool))


def sync_cube(op: Op, group: Group) -> Wait | None:
    batch = group.batch
    cubes = _arriving(op, group, (PLANE, LANE))
    if group.units is batch.present:
        batch.order(cubes[..., 0])
        return None
    return _meet(op, group, np.ones(batch.planes, bool))


def sync_planes(op: Op, group: Group) -> Wait | None:
    _arriving(op, group, (LANE,))
    return _meet(op, group, np.isin(np.arange(group.batch.planes), op.attr))


def _meet(op: Op, group: Group, planes: Values) -> Wait | None:
    """Where the batch has been split, these planes of a cube may come in several groups."""
    batch = group.batch
    arrived, released = batch.state.setdefault(op, np.zeros((2, *batch.shape), bool))
    arrived |= group.active & ~released
    awaited = batch.present & along(PLANE, planes)
    complete = (arrived | ~awaited).all(axis=(PLANE, LANE), keepdims=True)
    if complete.any():
        batch.order(complete[..., 0] & planes & planes[:, None])
        batch.signals += 1
        released |= arrived & complete
        arrived &= ~complete
    if (waiting := group.active & ~released).any():
        return Wait(waiting, f"at a divergent barrier, which the rest never reach\n{quote(op)}")
    released &= ~group.active
    return None


def _arriving(op: Op, group: Group, axes: tuple[int, ...]) -> Values:
    """The planes or cubes that reach a barrier. A parked unit of theirs has passed it by."""
    arriving = np.asarray(group.active.any(axis=axes, keepdims=True))
    for target, parked in sorted(group.parked.items()):
        if (missing := parked & arriving).any():
            batch = group.batch
            cube = batch.first_cube(missing)
            here = group.active & missing.any(axis=axes, keepdims=True)
            raise KernelError(
                f"divergent barrier in {batch.name_cube(cube)}: this `{op.kind}` is reached by "
                f"{batch.name_units(here, cube)}\n{quote(op)}\n"
                f"but not by {batch.name_units(missing, cube)}{_fate(group.code, target, op)}\n"
                f"Every unit of the {op.kind.removeprefix('sync_')} must reach the same barrier: "
                "move it out of the branch, and leave no loop or kernel before it."
            )
    return arriving


def _fate(code: Steps, at: int, barrier: Op) -> str:
    """Where units go from a step, as far as no condition decides it."""
    returned = True
    while at < len(code.ops):
        if (op := code.ops[at]) is not None:
            if op.kind == barrier.kind:
                return f", whose next barrier is\n{quote(op)}"
            if op.blocks:
                return "."
            returned = False
        at = code.jumps.get(at, at + 1)
    return ", which returned." if returned else "."
