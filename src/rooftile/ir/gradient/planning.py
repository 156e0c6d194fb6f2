"""Chooses the programs that give one launch's gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from rooftile.ir.analyses.ownership import Ownership
from rooftile.ir.gradient.activity import Activity
from rooftile.ir.gradient.audit import audit, is_orderly, refuse_sure_races
from rooftile.ir.gradient.gathering import Gathering
from rooftile.ir.gradient.keeping import Keeper
from rooftile.ir.gradient.nesting import Size
from rooftile.ir.gradient.parameters import Generated
from rooftile.ir.gradient.scattering import Room, Scattered, scattered
from rooftile.ir.gradient.source import Node, SourceProgram
from rooftile.ir.gradient.stencils import Stencils
from rooftile.ir.gradient.steps import BackStep, Gathers
from rooftile.ir.nodes import Buffer, Program, Scalar

_Made = TypeVar("_Made")


@dataclass
class Route:
    """The way back from one launch. Arguments are given by their places."""

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    replaced: frozenset[int]
    reads: tuple[int, ...]
    changes: frozenset[int]
    audit: Generated | None = None
    steps: list[BackStep] = field(default_factory=list)
    fills: frozenset[int] = frozenset()  # the gradients that the steps can set whole
    # If the first step keeps values in loops: its keeper, and the same program with them spilled.
    keeper: Keeper | None = None
    spilled: Callable[[], Scattered] | None = None
    depths: list[int] | None = None  # how many frames each loop has, unless only a run can tell


class Differentiator:
    def __init__(self, program: Program, room: Room) -> None:
        self.source, self._room = SourceProgram(program), room
        self._stencils = Stencils(self.source)
        self._place = program.params.index
        self._made: dict[Hashable, object] = {}

    def _once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[return-value]

    def _starts(self, active: Collection[Buffer | Scalar]) -> list[Node]:
        source = self.source
        arrays = [x for x in active if isinstance(x, Buffer)]
        atomics = [op for x in arrays for op in source.writes[x] if op.kind == "atomic"]
        loads = [*(op for x in arrays for op in source.loads[x]), *atomics]
        numbers = (x for x in active if isinstance(x, Scalar))
        return [*numbers, *(op for op in loads if op not in source.in_hand)]

    def _activity(self, active: tuple[Buffer | Scalar, ...]) -> Activity:
        source = self.source
        activity = Activity(
            source, self._starts(active), [x for x in source.written if x in active]
        )
        activity.require_derivatives()
        return activity

    def _is_replaced(self, x: Buffer, grid: tuple[int, ...], size: Size) -> bool:
        source = self.source
        is_read = source.loads[x] or any(source.users[op] for op in source.writes[x])
        return x.dtype.is_float and not is_read and self._stencils.fills(x, grid, size)

    def route(
        self,
        places: Collection[int],
        overlapping: Collection[int],
        grid: tuple[int, ...],
        size: Size,
    ) -> Route:
        """For the gradients of these arguments, of which the `overlapping` ones share memory."""
        source, params, place = self.source, self.source.program.params, self._place
        replaced = {place(x) for x in source.written if self._is_replaced(x, grid, size)}
        active = tuple(params[k] for k in sorted(places) if k not in replaced)
        activity = self._once(active, partial(self._activity, active))
        proofs = source.ownership, Ownership(source.structure, size)
        arrays = (x for x in params if isinstance(x, Buffer))
        read = {x: ops for x in arrays if (ops := [op for op in source.loads[x] if op in activity])}
        alone = {x: ops for x, ops in read.items() if place(x) not in overlapping}
        owned = (x for x, ops in alone.items() if any(proof.owned(ops) for proof in proofs))
        shared, apart = frozenset(read.keys() - owned), len(alone) == len(read)

        key = active, shared, *alone
        scatter = partial(scattered, activity, shared, apart, self._room)
        generated, keeper = self._once(key, scatter)
        outputs = {*map(place, activity.outputs)} | replaced.intersection(places)
        reaching = {*read, *activity.outputs, *activity.active}
        route = Route(
            outputs=tuple(sorted(outputs)),
            inputs=tuple(place(x) for x in active if x in reaching),
            replaced=frozenset(outputs & replaced),
            reads=tuple(sorted(generated.places("contents", "copy"))),
            changes=frozenset(outputs.intersection(generated.written("gradient"))),
        )
        route.audit = self._audit(activity, route.reads, proofs, grid)
        if not generated.written("gradient"):
            return route
        if keeper.frames or source.rewritten.intersection(source.written):
            route.steps = [BackStep(generated, grid)]
        else:
            cleared = [x for x in source.written if x in active]
            plan = Gathering(source, {}, self._starts(active), cleared, shared, apart, self._room)
            given = plan, alone, self._stencils, generated.program, bool(route.changes)
            gathers = self._once(("gathers", key), partial(Gathers, *given))
            route.steps, whole = gathers.steps(grid, size)
            route.fills = frozenset(map(place, whole))
        if keeper.frames:
            route.keeper = keeper
            route.spilled = partial(self._once, ("spilled", key), partial(scatter, True))
            if not keeper.may_overflow:
                route.depths = [frames.needed(size) for frames in keeper.frames]
        return route

    def _audit(
        self,
        activity: Activity,
        reads: Collection[int],
        proofs: Sequence[Ownership],
        grid: tuple[int, ...],
    ) -> Generated | None:
        """Of the arrays that matter to the way back, and whose races no proof settles."""
        doubtful = tuple(
            x
            for x in self.source.written
            if x in activity.outputs or self._place(x) in reads
            if not any(is_orderly(x, activity, proof) for proof in proofs)
        )
        if not doubtful:
            return None
        for buffer in doubtful:
            refuse_sure_races(buffer, activity, self._stencils, grid)
        return self._once((activity, doubtful), partial(audit, activity, doubtful))
