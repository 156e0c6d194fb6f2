"""Chooses the programs that give one launch's gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from rooftile.ir.analyses.ownership import Ownership
from rooftile.ir.gradient.activity import Activity
from rooftile.ir.gradient.audit import audit, is_orderly, refuse_sure_races
from rooftile.ir.gradient.gathering import Gathering, Halo
from rooftile.ir.gradient.keeping import Keeper
from rooftile.ir.gradient.nesting import Size
from rooftile.ir.gradient.parameters import Generated
from rooftile.ir.gradient.scattering import Room, Scattered, scattered
from rooftile.ir.gradient.source import Node, Original
from rooftile.ir.gradient.stencils import Neighbour, Stencils, layout_of, tiles, value_of
from rooftile.ir.nodes import Buffer, Op, Program, Scalar

_Made = TypeVar("_Made")
_MOST_SHIFTS = 125
_ATOMIC_OPS = 40  # what an atomic is taken to cost, beside an op of any other kind
_COSTLY = {"exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "sin", "cos", "tan", "tanh"}


class BackStep(NamedTuple):
    generated: Generated
    grid: tuple[int, ...]
    numbers: Mapping[Hashable, int] = {}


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
        self.source, self._room = Original(program), room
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

    def route(
        self,
        places: Collection[int],
        overlapping: Collection[int],
        grid: tuple[int, ...],
        size: Size,
    ) -> Route:
        """For the gradients of these arguments, of which the `overlapping` ones share memory."""
        source, params, place = self.source, self.source.program.params, self._place
        replaced = [
            x
            for x in source.written
            if not source.loads[x] and x.dtype.is_float and self._stencils.fills(x, grid, size)
        ]
        active = tuple(params[k] for k in sorted(places) if params[k] not in replaced)
        activity = self._once(active, partial(self._activity, active))
        sized = Ownership(source.structure, size)
        read = {
            x: loads
            for x in params
            if isinstance(x, Buffer) and (loads := [op for op in source.loads[x] if op in activity])
        }
        shared = frozenset(
            x
            for x, loads in read.items()
            if place(x) in overlapping or not (source.ownership.owned(loads) or sized.owned(loads))
        )
        apart = not any(place(x) in overlapping for x in read)
        scatter = partial(scattered, activity, shared, apart, self._room)
        generated, keeper = self._once((active, shared, apart), scatter)
        written = generated.program.buffers("store", "atomic")
        pairs = zip(generated.program.params, generated.passed, strict=True)
        outputs = {*map(place, activity.outputs)} | ({*places} & {*map(place, replaced)})
        changed = {x.place for param, x in pairs if x.role == "gradient" and param in written}
        route = Route(
            tuple(sorted(outputs)),
            tuple(
                place(x)
                for x in active
                if x in read or x in activity.outputs or x in activity.active
            ),
            frozenset(outputs & {*map(place, replaced)}),
            tuple(sorted(generated.places("contents", "copy"))),
            frozenset(outputs & changed),
        )
        doubtful = tuple(
            x
            for x in source.written
            if x in activity.outputs or place(x) in route.reads
            if not (is_orderly(x, activity, source.ownership) or is_orderly(x, activity, sized))
        )
        for buffer in doubtful:
            refuse_sure_races(buffer, activity, self._stencils, grid)
        if doubtful:
            route.audit = self._once(
                ("audit", active, doubtful), partial(audit, activity, doubtful)
            )
        if not written:
            return route
        route.steps = [BackStep(generated, grid)]
        if keeper.frames:
            route.keeper = keeper
            route.spilled = partial(
                self._once, ("spilled", active, shared, apart), partial(scatter, True)
            )
            if not keeper.may_overflow:
                route.depths = [frames.needed(size) for frames in keeper.frames]
        elif not source.reread.union(source.rewritten).intersection(source.written):
            alone = {x: loads for x, loads in read.items() if place(x) not in overlapping}
            cleared = [x for x in source.written if x in active]
            plan = Gathering(source, {}, self._starts(active), cleared, shared, apart, self._room)
            self._gather(route, plan, alone, (active, shared, apart), grid, size)
        return route

    def _gather(
        self,
        route: Route,
        plan: Gathering,
        read: Mapping[Buffer, list[Op]],
        key: Hashable,
        grid: tuple[int, ...],
        size: Size,
    ) -> None:
        """Take the steps that gather, if there are any and they cost less."""
        own: dict[Op, Neighbour] = {}  # which the unit itself reads
        stencil: dict[Op, Neighbour] = {}
        for buffer, loads in read.items():
            found = {op: near for op in loads if (near := self._stencils.neighbour(op))}
            nears = list(found.values())
            if self.source.writes[buffer] or len(nears) < len(loads):
                continue
            if not any(near.limits or any(near.shifts) for near in nears):
                own |= found if all(near.steps == nears[0].steps for near in nears) else {}
            elif buffer in plan.shared and all(near.steps == nears[0].steps for near in nears):
                stencil |= found
        if len({near.shifts for near in stencil.values()}) > _MOST_SHIFTS:
            stencil = {}
        for chosen in (stencil, {}) if stencil else ({},):
            # Neighbours read the gradients of the outputs, so those must change in a later launch.
            later = bool(chosen and route.changes)
            taken = chosen if later else chosen | own
            rest = [x for x in plan.rest if x not in taken]
            first = replace(plan, near=taken, rest=() if later else rest)
            first.cleared = () if later else plan.cleared
            halo, variant = _halo(chosen, grid, size), (key, bool(chosen))
            interior = self._once((variant, *halo), partial(first.interior, halo))
            wide = tuple(n + more for n, more in zip(grid, halo, strict=True))
            steps = [BackStep(interior, wide)]
            fills = _filled(first, wide, size)
            if later:
                second, none = (
                    replace(plan, near=own, rest=[x for x in rest if x not in own]),
                    _halo({}, grid, size),
                )
                steps.append(
                    BackStep(self._once((variant, "later"), partial(second.interior, none)), grid)
                )
                fills += _filled(second, grid, size)
            costs = [_cost(step.generated.program) for step in (*steps, *route.steps)]
            if chosen and sum(costs[:-1]) > costs[-1]:
                continue
            steps[1:1] = self._borders(first, variant, grid, size)
            route.steps, route.fills = steps, frozenset(map(self._place, fills))
            return

    def _borders(
        self, plan: Gathering, key: Hashable, grid: tuple[int, ...], size: Size
    ) -> list[BackStep]:
        steps = []
        for axis, extent in enumerate(grid):
            least = max([0, *(value_of(x, size) for x in plan.limits(axis, True))])
            most = min([extent - 1, *(value_of(x, size) for x in plan.limits(axis, False))])
            between = max(0, most + 1 - least)
            if between < extent:
                generated = self._once((key, "border", axis), partial(plan.border, axis))
                own = extent - between, *grid[:axis], *grid[axis + 1 :]
                steps.append(BackStep(generated, own, {"before": least, "between": between}))
        return steps


def _halo(near: Mapping[Op, Neighbour], grid: Sequence[int], size: Size) -> Halo:
    """The units that it takes to have one at each element that a stencil reaches."""

    def past(load: Op, axis: int) -> int:
        [(atoms, scale)] = near[load].steps[axis].terms.items()
        layout = layout_of(load.attr, size)
        if atoms:
            last = layout[atoms[0].attr[1]][1] - 1
        else:  # the dense axis, with the two parts of a complex number
            last = sum(step * (length - 1) for step, length in layout if 0 < step <= 2)
        return near[load].shifts[axis] if last // scale >= grid[axis] else 0

    return [max([0, *(past(load, axis) for load in near)]) for axis in range(len(grid))]


def _filled(plan: Gathering, grid: Sequence[int], size: Size) -> list[Buffer]:
    found = []
    for buffer in filter(plan.is_summed, {load.attr for load in plan.near}):
        nears = [near for load, near in plan.near.items() if load.attr is buffer]
        walks = [(value_of(step, size), n) for step, n in zip(nears[0].steps, grid, strict=True)]
        rests = {frozenset(near.rest.terms.items()): near.rest for near in nears}
        firsts = {value_of(rest, size) for rest in rests.values()}
        if len(firsts) == len(rests) and tiles(buffer, walks, firsts, size):
            found.append(buffer)
    return found


def _cost(program: Program) -> int:
    weights = dict.fromkeys(_COSTLY, 20) | {"atomic": _ATOMIC_OPS}
    ops = (op for op in program.body.walk() if op.dtype.is_float or op.kind == "store")
    return sum(weights.get(op.kind, 1) for op in ops)
