"""`@kernel`, and the three ways to launch one."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, SupportsIndex, overload

import numpy as np

from rooftile.errors import CompileError, InvalidConfig, LaunchError
from rooftile.ir.printer import to_text
from rooftile.ir.types import i64
from rooftile.language.core.trace import tracing
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.frontend.functions import source_of
from rooftile.language.launch import binder, sending
from rooftile.language.launch.arguments import Constant, as_it_is_now, leaves
from rooftile.language.launch.sharing import Sharing
from rooftile.language.launch.specialisation import Specialisation, fits_32_bits, launch_device
from rooftile.language.launch.tracer import Geometry, Options, Traced, trace_kernel
from rooftile.language.rewriting.twins import PythonSource
from rooftile.language.watching.constants import MISSING
from rooftile.runtime import forking, registry
from rooftile.runtime.properties import Properties

MAX_SPECIALISATIONS = 1024  # kept per kernel; the oldest is dropped first
MAX_OVER_RANK = 16
_NAMES = ("__module__", "__name__", "__qualname__", "__doc__")

_changing = forking.lock()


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
        self._kernel._refresh()
        key, values = self._bind(*([] if self._plan is None else [self._plan]), *args, **kwargs)
        chosen = registry.target(target) if target else launch_device(self._leaves(key))._target
        program, _ = self._trace(key, chosen.properties, fits_32_bits(self._grid, 1024, values))
        program = Sharing(program).variant(self._grid, values).program()
        listing = chosen.listing(program)
        return Compiled(to_text(program), listing.source, listing.assembly)

    def __reduce__(self) -> tuple[Any, ...]:
        return _launcher_of, (self._kernel, self._shape, self._grid, self._size, self._plan)

    def _launch_redefined(
        self, given: dict[str, Any], extra: tuple[Any, ...], unknown: dict[str, Any]
    ) -> None:
        """Launch with arguments that were bound to the parameters of the function's old code."""
        kernel = self._kernel
        by_position = list(given)[: kernel._bound[0].co_argcount]
        kernel._refresh()
        names = kernel._names
        if any(name in names and names.index(name) != i for i, name in enumerate(by_position)):
            raise LaunchError(
                f"the parameters of {kernel.__name__} changed places when its code was replaced. "
                f"It now takes ({', '.join(names)}): launch it again"
            )
        first = list(takewhile(lambda name: given[name] is not MISSING, by_position))
        rest = {name: x for name, x in given.items() if name not in first and x is not MISSING}
        kernel._launcher.__call__(self, *[given[name] for name in first], *extra, **rest, **unknown)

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
            if unit_cube and self._kernel._options.plane_dim not in (None, unit_cube[0]):
                raise UnfitCube(
                    f"{self._kernel.__name__} asks for plane_dim={plane_dim}, and its partitioning "
                    f"launches planes of {unit_cube[0]}. Make them agree, or drop the option"
                )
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

    def _trace(self, key: tuple[Any, ...], properties: Properties, small: bool) -> Traced:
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
        program, fresh = self._trace(key, device.properties, small)
        parameters = [pair for pair in found if not isinstance(pair[0], Constant)]
        made = Specialisation(program, device, parameters, fresh)
        with _changing:
            table[entry] = table[as_it_is_now(entry)] = made
            while len(table) > MAX_SPECIALISATIONS:
                del table[next(iter(table))]
        return made


class Kernel:
    """A function that every unit of a launch runs."""

    __name__: str

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        source = source_of(function, "kernel")
        names = {name: getattr(function, name) for name in _NAMES}
        self._define(source, options, Annotations(source.function), {**vars(function), **names})
        _follow_autoreload()

    def _define(
        self,
        source: PythonSource,
        options: Options,
        annotations: Annotations,
        names: dict[str, Any],
    ) -> None:
        vars(self).update(names, __wrapped__=source.function)
        self._source, self._options, self._annotations = source, options, annotations
        sending.equip(self, (source, options, annotations, names))
        self._table: dict[Hashable, Specialisation] = {}
        if "_launcher" in vars(self):
            self._generate(self._launcher)

    def _generate(self, launcher: type[Launcher]) -> None:
        """Give launchers, those that the user holds included, the function as it is now."""
        function, table = self._source.function, {}  # type: ignore[var-annotated]
        bind, launch = binder.generate(function, self._annotations, table)
        self._table, self._bound = table, (function.__code__, function.__defaults__)
        self._names = binder.parameter_names(function.__code__)
        launcher._bind, launcher.__call__ = bind, launch  # type: ignore[method-assign]

    def _refresh(self) -> None:
        function, (code, defaults) = self._source.function, self._bound
        if function.__code__ is not code or function.__defaults__ is not defaults:
            self._generate(self._launcher)

    @functools.cached_property
    def _launcher(self) -> type[Launcher]:
        with _changing:  # from 3.12, a cached property takes no lock
            if "_launcher" not in vars(self):
                launcher = type("Launcher", (Launcher,), {"__slots__": (), "_kernel": self})
                self._generate(launcher)
                vars(self)["_launcher"] = launcher
            made: type[Launcher] = vars(self)["_launcher"]
            return made

    @functools.cached_property
    def _planned_launcher(self) -> type[Launcher]:
        plain = self._launcher

        def call(launcher: Launcher, *args: Any, **kwargs: Any) -> None:
            plain.__call__(launcher, launcher._plan, *args, **kwargs)

        return type("Launcher", (plain,), {"__slots__": (), "__call__": call})

    def __setattr__(self, name: str, value: Any) -> None:
        is_the_functions = name in ("__code__", "__defaults__", "__kwdefaults__")
        object.__setattr__(self._source.function if is_the_functions else self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return sending.reduce(self, operator.index(protocol))

    def __deepcopy__(self, _: object = None) -> Kernel:
        return self  # as a function is

    __copy__ = __deepcopy__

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


def _are_kernels(old: object, new: object) -> bool:
    return isinstance(old, Kernel) and isinstance(new, Kernel)


def _update(old: Any, new: Any) -> None:
    old._define(*new._parcel.state)


def _follow_autoreload() -> None:
    """Have `%autoreload` update the kernels that a notebook has imported, as it does functions."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is not None and (_are_kernels, _update) not in rules:
        rules.append((_are_kernels, _update))


def _launcher_of(kernel: Kernel, shape: Any, grid: Any, size: int, plan: Any) -> Launcher:
    return (kernel._launcher if plan is None else kernel._planned_launcher)(shape, grid, size, plan)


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
    if isinstance(plane_dim, np.integer):
        plane_dim = int(plane_dim)
    if plane_dim is not None and (type(plane_dim) is not int or plane_dim < 1):
        raise CompileError(f"plane_dim must be a positive int, not {plane_dim!r}")
    flags = {"checked": checked, "fast_math": fast_math, "narrow_weak": narrow_weak}
    for name, flag in flags.items():
        if flag not in (True, False):
            raise CompileError(f"{name} must be True or False, not {flag!r}")
    checked, fast_math, narrow_weak = map(bool, flags.values())
    options = Options(plane_dim, checked, fast_math, narrow_weak)
    return (
        functools.partial(Kernel, options=options)
        if function is None
        else Kernel(function, options)
    )
