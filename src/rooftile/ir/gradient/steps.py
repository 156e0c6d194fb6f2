"""The launches that take gradients back through one, and whether those gather or scatter."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from rooftile.ir.gradient.gathering import Gathering, Halo
from rooftile.ir.gradient.nesting import Size
from rooftile.ir.gradient.parameters import Generated
from rooftile.ir.gradient.stencils import Neighbour, Stencils, layout_of, tiles, value_of
from rooftile.ir.nodes import Buffer, Op, Program

_MOST_SHIFTS = 125
# What these are taken to cost, beside any other op on floats.
_COSTS = {"atomic": 40} | dict.fromkeys("exp exp2 expm1 log log2 log1p pow sin cos tan".split(), 20)

Near = dict[Op, Neighbour]  # by the load


class BackStep(NamedTuple):
    generated: Generated
    grid: tuple[int, ...]
    numbers: Mapping[Hashable, int] = {}


class _Stage:
    """One gathering, with the programs that launches have asked of it."""

    def __init__(self, plan: Gathering) -> None:
        self.plan = plan
        self.interior: Callable[[Halo], Generated] = cache(plan.interior)
        self._border = cache(plan.border)

    def steps(self, grid: tuple[int, ...], size: Size) -> tuple[list[BackStep], list[Buffer]]:
        """With the arrays whose gradients they can set whole."""
        halo = tuple(self._past(axis, extent, size) for axis, extent in enumerate(grid))
        wide = tuple(n + more for n, more in zip(grid, halo, strict=True))
        steps = [BackStep(self.interior(halo), wide)]
        for axis, extent in enumerate(grid):
            least = max([0, *(value_of(x, size) for x in self.plan.limits(axis, True))])
            most = min([extent - 1, *(value_of(x, size) for x in self.plan.limits(axis, False))])
            between = max(0, most + 1 - least)
            if between < extent:
                own = extent - between, *grid[:axis], *grid[axis + 1 :]
                numbers: dict[Hashable, int] = {"before": least, "between": between}
                steps.append(BackStep(self._border(axis), own, numbers))
        arrays = filter(self.plan.is_summed, {load.attr for load in self.plan.near})
        return steps, [x for x in arrays if self._fills(x, wide, size)]

    def _past(self, axis: int, extent: int, size: Size) -> int:
        """The further units that it takes to have one at each element that a stencil reaches."""
        most = 0
        for load, near in self.plan.near.items():
            [(strides, scale)] = near.steps[axis].terms.items()
            layout = layout_of(load.attr, size)
            if strides:
                last = layout[strides[0].attr[1]][1] - 1
            else:  # the dense axis, with the two parts of a complex number
                last = sum(step * (length - 1) for step, length in layout if 0 < step <= 2)
            if last // scale >= extent:
                most = max(most, near.shifts[axis])
        return most

    def _fills(self, buffer: Buffer, grid: Sequence[int], size: Size) -> bool:
        nears = [near for load, near in self.plan.near.items() if load.attr is buffer]
        walks = [(value_of(step, size), n) for step, n in zip(nears[0].steps, grid, strict=True)]
        rests = {frozenset(near.rest.terms.items()): near.rest for near in nears}
        firsts = {value_of(rest, size) for rest in rests.values()}
        return len(firsts) == len(rests) and tiles(buffer, walks, firsts, size)


class Gathers:
    """Takes the place of a `scatter`, for a `plan` that gathers nothing yet.

    `read` has the loads of each array whose gradient overlaps no other. If the scatter `changes`
    the gradient of an output, that has to wait until the neighbours have read it.
    """

    def __init__(
        self,
        plan: Gathering,
        read: Mapping[Buffer, list[Op]],
        stencils: Stencils,
        scatter: Program,
        changes: bool,
    ) -> None:
        own: Near = {}
        shifted: Near = {}
        for buffer, loads in read.items():
            found = {op: near for op in loads if (near := stencils.neighbour(op))}
            nears = list(found.values())
            if plan.source.writes[buffer] or len(nears) < len(loads):
                continue
            if any(near.steps != nears[0].steps for near in nears):
                continue
            if not any(near.limits or any(near.shifts) for near in nears):
                own |= found
            elif buffer in plan.shared:
                shifted |= found

        def stage(near: Near, done: Collection[Op] = ()) -> _Stage:
            rest = [x for x in plan.rest if x not in near and x not in done]
            return _Stage(replace(plan, near=near, rest=rest))

        self._stages = [stage(own)]
        if 0 < len({near.shifts for near in shifted.values()}) <= _MOST_SHIFTS:
            alone = _Stage(replace(plan, near=shifted, rest=(), cleared=()))
            stages = [alone, stage(own, shifted)] if changes else [stage(shifted | own)]
            programs = map(partial(_plain_interior, scatter.over_rank), stages)
            if sum(map(_cost, programs)) <= _cost(scatter):
                self._stages = stages

    def steps(self, grid: tuple[int, ...], size: Size) -> tuple[list[BackStep], list[Buffer]]:
        """With the arrays whose gradients they can set whole."""
        parts = [stage.steps(grid, size) for stage in self._stages]
        return [x for steps, _ in parts for x in steps], [x for _, whole in parts for x in whole]


def _plain_interior(rank: int, stage: _Stage) -> Program:
    return stage.interior((0,) * rank).program


def _cost(program: Program) -> int:
    ops = (op for op in program.body.walk() if op.dtype.is_float or op.kind == "store")
    return sum(_COSTS.get(op.kind, 1) for op in ops)
