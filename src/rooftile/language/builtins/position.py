"""Where a unit stands in its launch."""

from __future__ import annotations

import math
from typing import Any

from rooftile.errors import CompileError
from rooftile.language.core.trace import Trace, active, tracing
from rooftile.language.core.values import Value, static_int
from rooftile.runtime.properties import Properties


def cooperating(name: str) -> Trace:
    """The trace, for a builtin that needs cubes and planes."""
    trace = active(f"rt.{name}")
    if trace.program.over_rank:
        raise CompileError(
            f"rt.{name} cannot be used under .over(), where units are independent. "
            "Use rt.position(), or launch with kernel[cube_count, cube_dim]"
        )
    return trace


def _leaf(trace: Trace, kind: str, axis: int | None = None) -> Any:
    return Value(trace.builder.leaf(kind, axis), True)


def _axis(axis: Any) -> int:
    if (number := static_int(axis, "an axis")) not in (0, 1, 2):
        raise CompileError(f"an axis is 0, 1 or 2, not {number}")
    return number


def position() -> Any:
    """This unit's element under `over`: an int for an int shape, else a tuple."""
    trace = active("rt.position")
    if not trace.program.over_rank:
        raise CompileError(
            "rt.position() needs a launch by .over(shape). "
            "Under kernel[cube_count, cube_dim], use rt.cube_pos() and rt.unit_pos()"
        )
    places = tuple(_leaf(trace, "position", axis) for axis in range(trace.program.over_rank))
    return places[0] if trace.over_shape == "int" else places[: trace.over_shape]


def lane() -> Any:
    """This unit's place in its plane."""
    trace = cooperating("lane")
    alone = 1 in (trace.program.plane_dim, trace.program.units)
    return Value(trace.builder.index(0), True) if alone else _leaf(trace, "lane")


def plane_pos() -> Any:
    """This plane's place in its cube."""
    trace = cooperating("plane_pos")
    alone = trace.program.planes == 1
    return Value(trace.builder.index(0), True) if alone else _leaf(trace, "plane")


def plane_dim() -> int:
    """The units in a plane, at compile time."""
    return cooperating("plane_dim").program.plane_dim


def cube_dim(axis: int | None = None) -> int:
    """The units in a cube, or along one of its axes, at compile time."""
    program = cooperating("cube_dim").program
    return program.units if axis is None else program.cube_dim[_axis(axis)]


def unit_pos(axis: int | None = None) -> Any:
    """This unit's place in its cube: flat, or along one axis."""
    program = cooperating("unit_pos").program
    dims, width = program.cube_dim, program.plane_dim
    if axis is None:
        return plane_pos() * width + lane()
    axis = _axis(axis)
    below, slowest = math.prod(dims[:axis]), math.prod(dims[axis + 1 :]) == 1
    # Where rows are whole planes, keep the lane apart, so that back ends see what is uniform.
    if below % width == 0:
        place = plane_pos() // (below // width)
    elif below == 1 and dims[axis] % width == 0 and not slowest:
        return plane_pos() % (dims[axis] // width) * width + lane()
    else:
        place = unit_pos() // below
    return place if slowest else place % dims[axis]


def cube_count(axis: int | None = None) -> Any:
    """The cubes in the launch, or along one axis."""
    trace = cooperating("cube_count")
    if axis is None:
        return cube_count(0) * cube_count(1) * cube_count(2)
    return _leaf(trace, "grid", _axis(axis))


def cube_pos(axis: int | None = None) -> Any:
    """This cube's place in the launch: flat, or along one axis."""
    trace = cooperating("cube_pos")
    if axis is not None:
        return _leaf(trace, "cube", _axis(axis))
    if trace.one_axis:
        return cube_pos(0)
    return (cube_pos(2) * cube_count(1) + cube_pos(1)) * cube_count(0) + cube_pos(0)


def in_kernel() -> bool:
    """Whether a kernel is being compiled, for a function that serves the host too."""
    return tracing.trace is not None


def device_properties() -> Properties:
    """The properties of the device that this kernel is being compiled for."""
    return active("rt.device_properties").properties
