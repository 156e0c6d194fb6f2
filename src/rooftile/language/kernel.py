"""`@kernel`, and the three ways to launch one."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, overload

from rooftile.errors import CompileError, InvalidConfig, LaunchError
from rooftile.ir.nodes import Program
from rooftile.ir.printer import to_text
from rooftile.ir.types import i64
from rooftile.language import binder
from rooftile.language.arguments import Constant, leaves
from rooftile.language.functions import Source, undecorated
from rooftile.language.specialisation import Specialisation, fits_32_bits, launch_device
from rooftile.language.trace import tracing
from rooftile.language.tracer import Geometry, Options, trace_kernel
from rooftile.language.watch import guard
from rooftile.runtime import registry
from rooftile.runtime.properties import Properties

MAX_SPECIALISATIONS = 1024  # kept per kernel; the oldest is dropped first
MAX_OVER_RANK = 16


@dataclass(frozen=True)
class Compiled:
    """A kernel's code for one target."""

    ir: str
    source: str
    assembly: str


class UnfitCube(LaunchError, InvalidConfig):
    """Another config may ask for a cube that the device has, so the tuner skips this one."""


def _sizes(given: Any, what: str, least: int, most_axes: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise LaunchError(f"{what} must be an int or a tuple of ints, not {given!r}") from None
    if len(sizes) > most_axes or (sizes and min(sizes) < least):
        raise LaunchError(f"{what} takes up to {most_axes} sizes of at least {least}, not {given}")
    return sizes


def _three(given: Any, what: str, least: int) -> tuple[int, ...]:
    return (*_sizes(given, what, least, 3), 1, 1, 1)[:3]


class Launcher:
    """A kernel with its launch geometry. Call it with the kernel's arguments.

    `_shape` is what the code depends on: ("over", rank), or ("cubes", cube dim, one axis), or
    ("plan", the cube dim for one unit per plane) where a partitioning gives the geometry.
    """

    __slots__ = ("_grid", "_plan", "_shape", "_size")

    _kernel: ClassVar[Kernel]
    _bind: ClassVar[Callable[..., tuple[Any, list[Any]]]]
    __call__: Callable[..., None]

    def __init__(self, shape: Hashable, grid: tuple[int, ...], size: int, plan: Any = None) -> None:
        self._shape: Any = shape
        self._grid = grid
        self._size = size
        self._plan = plan

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """The code for these arguments, on their device or for a `target` such as "cpu:neon"."""
        key, values = self._bind(*([] if self._plan is None else [self._plan]), *args, **kwargs)
        chosen = registry.target(target) if target else launch_device(self._leaves(key))._target
        program = self._trace(key, chosen.properties, fits_32_bits(self._grid, 1024, values))
        listing = chosen.listing(program)
        return Compiled(to_text(program), listing.source, listing.assembly)

    def _refuse(self, extra: tuple[Any, ...], unknown: dict[str, Any]) -> None:
        given = f"no argument {next(iter(unknown))}" if unknown else f"{len(extra)} too many"
        kernel = self._kernel
        raise LaunchError(f"{kernel.__name__} takes ({', '.join(kernel._names)}): {given}")

    def _leaves(self, key: tuple[Any, ...]) -> list[tuple[Any, str]]:
        pairs = zip(key[2:], self._kernel._names, strict=True)
        return [leaf for signature, name in pairs for leaf in leaves(signature, name)]

    def _geometry(self, properties: Properties) -> Geometry:
        kind, detail, *one_axis = self._shape
        plane_dim = self._kernel._options.plane_dim or properties.plane_dim
        if kind == "plan":
            unit_cube = getattr(self._plan, "unit_cube", lambda: None)()
            plane_dim = unit_cube[0] if unit_cube else plane_dim
        if plane_dim not in properties.plane_dims:
            raise UnfitCube(
                f"{properties.model} has planes of {' or '.join(map(str, properties.plane_dims))} "
                f"units, not {plane_dim}. Ask for one of those"
            )
        if kind == "over":
            return Geometry(plane_dim=plane_dim, over_shape=detail)
        dims = _three(self._plan.cube_dim(plane_dim) if kind == "plan" else detail, "a cube dim", 1)
        if math.prod(dims) > properties.max_units:
            raise UnfitCube(
                f"a cube dim of {dims} is past the {properties.max_units} units that a cube of "
                f"{properties.model} has. Use more cubes, and smaller ones"
            )
        return Geometry((dims[0], dims[1], dims[2]), plane_dim, any(one_axis))

    def _trace(self, key: tuple[Any, ...], properties: Properties, small: bool) -> Program:
        kernel, geometry = self._kernel, self._geometry(properties)
        return trace_kernel(kernel._source, kernel._options, geometry, key[2:], properties, small)

    def _specialise(self, key: tuple[Any, ...], values: list[Any]) -> Specialisation:
        found = self._lookup(key, key, small=True)
        if not found.narrow or fits_32_bits(self._grid, found.units, values):
            return found
        if i64 not in found.device.properties.dtypes:
            raise LaunchError(
                f"{found.device} has no 64-bit ints, so sizes, offsets and int arguments must be "
                "under 2**31. Split the work"
            )
        return self._lookup((*key, "wide"), key, small=False)

    def _lookup(self, entry: Hashable, key: tuple[Any, ...], small: bool) -> Specialisation:
        table = self._kernel._table
        try:
            if table[entry].fresh():
                return table[entry]
        except Exception:  # as in the binder
            pass
        found = self._leaves(key)
        device = launch_device(found)
        program = self._trace(key, device.properties, small)
        constants = [leaf.value for leaf, _ in found if isinstance(leaf, Constant)]
        parameters = [pair for pair in found if not isinstance(pair[0], Constant)]
        fresh = guard([self._kernel._source.function, *constants])
        made = table[entry] = Specialisation(program, device, parameters, fresh)
        if len(table) > MAX_SPECIALISATIONS:
            table.pop(next(iter(table)), None)
        return made


class Kernel:
    """A function that every unit of a launch runs."""

    __name__: str

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._source = Source(undecorated(function), "kernel")
        self._options = options
        self._table: dict[Hashable, Specialisation] = {}
        functools.update_wrapper(self, function)

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(inspect.signature(self._source.function, follow_wrapped=False).parameters)

    @functools.cached_property
    def _launcher(self) -> type[Launcher]:
        bind, launch = binder.generate(self._source.function, self._table)
        members = {"__slots__": (), "_kernel": self, "_bind": bind, "__call__": launch}
        return type("Launcher", (Launcher,), members)

    @functools.cached_property
    def _planned_launcher(self) -> type[Launcher]:
        launch = self._launcher.__call__

        def call(launcher: Launcher, *args: Any, **kwargs: Any) -> None:
            launch(launcher, launcher._plan, *args, **kwargs)

        return type("Launcher", (self._launcher,), {"__slots__": (), "__call__": call})

    def over(self, shape: Any) -> Launcher:
        """Launch one independent unit for each element of `shape`."""
        if shape.__class__ is int and shape >= 0:
            return self._launcher(("over", "int"), (shape,), shape)
        grid = _sizes(shape, "the shape given to over()", 0, MAX_OVER_RANK)
        rank = len(grid) if isinstance(shape, tuple | list) else "int"
        return self._launcher(("over", rank), grid or (1,), math.prod(grid))

    def __getitem__(self, geometry: Any) -> Launcher:
        """`k[cube_count, cube_dim]`, or `k[partitioning]`."""
        if geometry.__class__ is tuple and len(geometry) == 2:
            count, dim = geometry
            if count.__class__ is int and dim.__class__ is int and count >= 0:
                return self._launcher(("cubes", dim, True), (count, 1, 1), count)
            grid = _three(count, "a cube count", 0)
            shape = "cubes", _three(dim, "a cube dim", 1), not isinstance(count, tuple | list)
            return self._launcher(shape, grid, math.prod(grid))
        if not (hasattr(geometry, "cube_count") and hasattr(geometry, "cube_dim")):
            raise LaunchError(
                f"launch with {self.__name__}[cube_count, cube_dim] or a partitioning, "
                f"not with {geometry!r}"
            )
        grid = geometry.cube_count()
        if hasattr(geometry, "_launch"):  # its signature, as an argument, decides its cube dim
            return self._planned_launcher(("plan", None), grid, math.prod(grid), geometry)
        grid, dim = _three(grid, "a cube count", 0), _three(geometry.cube_dim(1), "a cube dim", 1)
        return self._planned_launcher(("plan", dim), grid, math.prod(grid), geometry)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if tracing.trace:
            raise CompileError(f"{self.__name__} is a kernel. To call it here, use @rt.function")
        raise LaunchError(
            f"a kernel needs a launch geometry: call {self.__name__}.over(shape)(...) or "
            f"{self.__name__}[cube_count, cube_dim](...)"
        )

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *,
    plane_dim: int | None = None,
    checked: bool = True,
    fast_math: bool = False,
    narrow_weak: bool = False,
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    plane_dim: int | None = None,
    checked: bool = True,
    fast_math: bool = False,
    narrow_weak: bool = False,
) -> Any:
    """Make a kernel of a Python function, which says what one unit does."""
    if plane_dim is not None and (type(plane_dim) is not int or plane_dim < 1):
        raise CompileError(f"plane_dim must be a positive int, not {plane_dim!r}")
    options = Options(plane_dim, checked, fast_math, narrow_weak)
    return (
        functools.partial(Kernel, options=options)
        if function is None
        else Kernel(function, options)
    )
