"""The table of what each primitive does."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from rooftile.backends.sim import barriers, copies, matrices
from rooftile.backends.sim.flight import fence, queue
from rooftile.backends.sim.groups import Group, Wait
from rooftile.ir.matrix import GROUP
from rooftile.ir.nodes import Op

Action: TypeAlias = Callable[[Op, Group], Wait | None]


def _commit(kind: str) -> Action:
    return lambda op, group: queue(group, kind).commit(group.active)


def _wait(kind: str) -> Action:
    return lambda op, group: queue(group, kind).wait(group.active, op.attr)


def _by_plane_group(action: Action) -> Action:
    def together(op: Op, group: Group) -> Wait | None:
        matrices.require_together(op, group, GROUP)
        return action(op, group)

    return together


ACTIONS: dict[str, Action] = {
    "async_copy": copies.async_copy,
    "async_commit": _commit("async"),
    "async_wait": _wait("async"),
    "load_matrices": matrices.load_matrices,
    "mma": matrices.mma,
    "round_pair": matrices.round_pair,
    "barrier_init": copies.barrier_init,
    "barrier_arrive": copies.barrier_arrive,
    "barrier_wait": copies.barrier_wait,
    "bulk_copy": copies.bulk_copy,
    "fence_shared": lambda op, group: fence(group, "shared"),
    "sync_planes": barriers.sync_planes,
    "group_fence": _by_plane_group(lambda op, group: fence(group, "local")),
    "group_mma": _by_plane_group(matrices.group_mma),
    "group_commit": _by_plane_group(_commit("group")),
    "group_wait": _by_plane_group(_wait("group")),
    "set_registers": _by_plane_group(matrices.set_registers),
}
