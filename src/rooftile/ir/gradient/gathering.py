"""The backward programs in which a unit sums the gradient of the elements at its own position.

For each shift in a stencil, it goes back through the unit that lies that far away. So there are no
atomics, and each gradient is written once. What was clamped or wrapped is left to the borders.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from rooftile.ir.analyses.polynomials import Polynomial
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.activity import Activity
from rooftile.ir.gradient.forward import Units
from rooftile.ir.gradient.parameters import Generated, NewParameters, gradient_type
from rooftile.ir.gradient.reverse import add_in_place
from rooftile.ir.gradient.scattering import Room, Scatter, there_and_back
from rooftile.ir.gradient.source import Node, SourceProgram
from rooftile.ir.gradient.stencils import Limit, Neighbour
from rooftile.ir.nodes import Buffer, Op, Slot
from rooftile.ir.types import bool_

Halo = tuple[int, ...]  # on each axis, the units past those of the source


class Element(NamedTuple):
    """One that a unit sums in a slot."""

    buffer: Buffer
    near: Neighbour
    total: Slot
    touched: Slot


def _all(b: Builder, tests: Iterable[Op]) -> Op:
    return reduce(lambda x, y: b.apply("and", x, y), tests, b.const(True, bool_))


def _within(units: Units, limits: Iterable[Limit]) -> Op:
    b, tests = units.b, []
    for axis, is_least, value in limits:
        pair = value.build(b, units.fixed), units.positions[axis]
        tests.append(b.apply("le", *pair[:: 1 if is_least else -1]))
    return _all(b, tests)


class _Gather(Scatter):
    def __init__(self, units: Units, parameters: NewParameters, plan: Gathering) -> None:
        super().__init__(units.b, parameters, plan.shared)
        self.units, self._near = units, plan.near
        self.elements: list[Element] = []
        for load, near in plan.near.items():
            if plan.is_summed(load.attr) and not self._element(load):
                total, touched = Slot(gradient_type(load.dtype).scalar), Slot(bool_.scalar)
                self.b.set(total, self.b.const(-0.0, total.type))
                self.b.set(touched, self.b.const(False, bool_))
                self.elements.append(Element(load.attr, near, total, touched))

    def _element(self, load: Op) -> Element | None:
        same = (
            x
            for x in self.elements
            if (x.buffer, x.near.rest) == (load.attr, self._near[load].rest)
        )
        return next(same, None)

    def add(self, load: Op, gradient: Op, offset: Callable[[], Op]) -> None:
        b = self.b
        if load not in self._near:
            super().add(load, gradient, offset)
            return
        element, within = self._element(load), _within(self.units, self._near[load].limits)
        at = None if element else offset()
        with b.inside(b.control("if", within).blocks[0]):
            if element:
                b.set(element.total, b.apply("add", b.get(element.total), gradient))
                b.set(element.touched, b.const(True, bool_))
            elif at:
                add_in_place(b, self.parameters.gradient(load.attr), at, gradient, load.site)

    def write(self, element: Element, positions: Sequence[Op], place: int) -> None:
        """The host says whether the gradient is blank, and then each unit has an element."""
        b, array = self.b, self.parameters.gradient(element.buffer)
        offset = element.near.rest.build(b, self.units.fixed)
        for position, step in zip(positions, element.near.steps, strict=True):
            offset = b.apply(
                "add", offset, b.apply("mul", position, step.build(b, self.units.fixed))
            )
        blank = b.apply("ne", self.parameters.own_int(b, ("blank", place)), b.index(0))
        with b.inside(b.control("if", b.apply("or", b.get(element.touched), blank)).blocks[0]):
            with b.inside(b.control("if", b.apply("not", blank)).blocks[0]):
                b.set(element.total, b.apply("add", b.load(array, offset), b.get(element.total)))
            b.store(array, offset, b.get(element.total))


class _Border(Scatter):
    """Scatters what is outside its limits on this axis, and inside those on the axes before."""

    def __init__(self, units: Units, parameters: NewParameters, plan: Gathering, axis: int) -> None:
        super().__init__(units.b, parameters, {load.attr for load in plan.near})
        self._units, self._near, self._axis = units, plan.near, axis

    def add(self, load: Op, gradient: Op, offset: Callable[[], Op]) -> None:
        b, limits, at = self.b, self._near[load].limits, offset()
        before = _within(self._units, (x for x in limits if x.axis < self._axis))
        inside = _within(self._units, (x for x in limits if x.axis == self._axis))
        with b.inside(b.control("if", b.apply("and", before, b.apply("not", inside))).blocks[0]):
            super().add(load, gradient, lambda: at)


@dataclass
class Gathering:
    """`near` has the loads whose gradients are gathered. The `rest` is done as in a scatter."""

    source: SourceProgram
    near: Mapping[Op, Neighbour]
    rest: Collection[Node]
    cleared: Collection[Buffer]
    shared: Collection[Buffer]
    apart: bool
    room: Room

    def is_summed(self, buffer: Buffer) -> bool:
        """Whether each unit has a few fixed elements of it."""
        rests = (near.rest for load, near in self.near.items() if load.attr is buffer)
        return all(self.source.nesting.is_fixed(atom) for rest in rests for atom in rest.atoms)

    def limits(self, axis: int, is_least: bool) -> list[Polynomial]:
        every = (limit for near in self.near.values() for limit in near.limits)
        return [value for *kind, value in every if kind == [axis, is_least]]

    def interior(self, halo: Halo) -> Generated:
        source, parameters = self.source, NewParameters(self.source, self.apart)
        b, centre = Builder(parameters.program), (0,) * len(halo)
        if halo[-1]:
            parameters.program.short_axis = 0
        own = Units(b)
        here = own.positions
        grid = [b.apply("sub", x, b.index(n)) for x, n in zip(own.grid, halo, strict=True)]
        sink = _Gather(Units(b, here, grid), parameters, self)
        for shifts in sorted({centre, *(near.shifts for near in self.near.values())}):
            starts: list[Node] = [load for load, near in self.near.items() if near.shifts == shifts]
            if shifts == centre:
                activity = Activity(source, [*starts, *self.rest], self.cleared)
            else:
                activity = Activity(source, starts, ())
            there = [b.apply("sub", x, b.index(n)) for x, n in zip(here, shifts, strict=True)]
            tests = []
            for x, extent, shift, after in zip(there, grid, shifts, halo, strict=True):
                if shift > 0:
                    tests.append(b.apply("le", b.index(0), x))
                if shift < after:
                    tests.append(b.apply("le", x, b.apply("sub", extent, b.index(1))))
            sink.units = Units(b, there, grid)
            with b.inside(b.control("if", _all(b, tests)).blocks[0]):
                there_and_back(activity, sink.units, parameters, sink, self.room, spilled=False)
        for element in sink.elements:
            sink.write(element, here, source.program.params.index(element.buffer))
        return parameters.finish()

    def border(self, axis: int) -> Generated:
        """Its first axis counts the positions before the limits on `axis`, and then those after."""
        parameters = NewParameters(self.source, self.apart)
        parameters.program.short_axis = 0
        b = Builder(parameters.program)
        own, gap = Units(b), parameters.own_int(b, "between")
        is_after = b.apply("le", parameters.own_int(b, "before"), own.positions[0])
        positions, grid = list(own.positions[1:]), list(own.grid[1:])
        positions.insert(
            axis, b.apply("add", own.positions[0], b.select(is_after, gap, b.index(0)))
        )
        grid.insert(axis, b.apply("add", own.grid[0], gap))
        units = Units(b, positions, grid)
        starts = [x for x, near in self.near.items() if any(y.axis == axis for y in near.limits)]
        sink = _Border(units, parameters, self, axis)
        there_and_back(Activity(self.source, starts, ()), units, parameters, sink, self.room, False)
        return parameters.finish()
