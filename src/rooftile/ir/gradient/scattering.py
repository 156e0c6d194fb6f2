"""The backward program in which each unit updates the gradients of the elements that it read."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from rooftile.errors import CompileError
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.activity import Activity, refuse_atomic
from rooftile.ir.gradient.forward import Sweep, Units
from rooftile.ir.gradient.keeping import Keeper, trips
from rooftile.ir.gradient.parameters import Generated, NewParameters
from rooftile.ir.gradient.reverse import Reverser, Sink, add_in_place
from rooftile.ir.nodes import VOID, Block, Buffer, Op


class Room(NamedTuple):
    """A unit's local memory, in bytes."""

    for_frames: int
    most: int


class Scatter:
    """Updates in place: atomically, in the gradients of the arrays that units share."""

    def __init__(self, b: Builder, parameters: NewParameters, shared: Collection[Buffer]) -> None:
        self.b, self.parameters, self._shared = b, parameters, shared

    def add(self, load: Op, gradient: Op, offset: Callable[[], Op]) -> None:
        b, array, at = self.b, self.parameters.gradient(load.attr), offset()
        if load.attr in self._shared:
            b.effect(
                "atomic", at, gradient, type=gradient.type, attr=(array, "add"), site=load.site
            )
        else:
            add_in_place(b, array, at, gradient, load.site)


def there_and_back(
    activity: Activity,
    units: Units,
    parameters: NewParameters,
    sink: Sink,
    room: Room,
    spilled: bool,
) -> Keeper:
    """Build one unit's way forward and its way back.

    A unit whose frames turn out not to fit only says how many it needs. It is then the only kind
    that goes back in the `spilled` program.
    """
    b, source = units.b, activity.source
    keeper = Keeper(source.nesting, parameters, spilled=spilled)
    if spilled:
        first = parameters.own_int(b, "first unit")
        keeper.unit = b.apply("sub", units.flat_position(), first)
    way_back = Reverser(activity, units, parameters, keeper, sink).build()
    keeper.share(room.for_frames)
    keeper.start(b)
    sweep = Sweep(source, units, keeper)
    used = {arg for op in sweep.chosen for arg in op.args} | keeper.keys.keys()
    for op in source.nesting.ops:
        if op.kind == "atomic" and op in used:
            refuse_atomic(source, op)
    sweep.block(source.program.body)
    branch = Op("if", VOID, (b.apply("eq", b.index(0), b.index(0)),), blocks=(way_back, Block()))
    if keeper.may_overflow:
        depths = []
        for frames in keeper.frames:
            depths.append(b.get(frames.count) if frames.nest is None else b.index(1))
            for loop in frames.nest or ():
                depths[-1] = b.apply("mul", depths[-1], trips(b, *map(units.fixed, loop.args)))
        overflowed = keeper.overflowed(b, depths)
        branch.args = (overflowed if spilled else b.apply("not", overflowed),)
        if not spilled:
            most = parameters.own_array("depths", b.program.index)
            with b.inside(branch.blocks[1]):
                for k, depth in enumerate(depths):
                    b.effect("atomic", b.index(k), depth, type=depth.type, attr=(most, "max"))
    b.append(branch)
    return keeper


class Scattered(NamedTuple):
    generated: Generated
    keeper: Keeper


def scattered(
    activity: Activity, shared: Collection[Buffer], apart: bool, room: Room, spilled: bool = False
) -> Scattered:
    parameters = NewParameters(activity.source, apart)
    b = Builder(parameters.program)
    units, sink = Units(b), Scatter(b, parameters, shared)
    runs = b.apply("eq", b.index(0), b.index(0))
    if spilled:
        place = b.apply("sub", units.flat_position(), parameters.own_int(b, "first unit"))
        runs = b.apply("in_range", place, parameters.own_int(b, "units"))
    with b.inside(b.control("if", runs).blocks[0]):
        keeper = there_and_back(activity, units, parameters, sink, room, spilled)
    generated = parameters.finish()
    local = generated.program.allocations("local")
    if (size := sum(math.prod(x.shape) * x.dtype.itemsize for x in local)) > room.most:
        raise CompileError(
            f"the gradient of kernel {activity.source.program.name} needs {size:,} bytes of local "
            f"memory for each unit, but the device has {room.most:,}. Use smaller local arrays"
        )
    return Scattered(generated, keeper)
