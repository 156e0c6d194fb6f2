"""`@kernel`, and the three ways to launch one."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np

from rooftile.errors import CompileError, LaunchError
from rooftile.language.arrays import methods  # noqa: F401 - it gives values their operators
from rooftile.language.core.trace import tracing
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.frontend.functions import source_of
from rooftile.language.launch import sending
from rooftile.language.launch.binding import BoundLaunch, KernelDefinition
from rooftile.language.launch.places import (
    CUBES,
    MAX_OVER_RANK,
    OVER,
    OVER_INT,
    PLANNED,
    ROW_OF_CUBES,
    Place,
    sizes_of,
    three_sizes,
)
from rooftile.language.launch.request import Options
from rooftile.language.launch.rules import LaunchRules
from rooftile.language.launch.specialisation import fits_32_bits
from rooftile.language.rewriting.twins import PythonSource
from rooftile.runtime import registry
from rooftile.runtime.differentiating import recorder_for, unrecorded
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.settings import current

if TYPE_CHECKING:
    from rooftile.language.launch.compiled import Compiled

_NAMES = ("__module__", "__name__", "__qualname__", "__doc__")


class Launcher:
    """A kernel with its launch geometry. Call it with the kernel's arguments."""

    __slots__ = ("_kernel", "_place")

    def __init__(self, kernel: Kernel, place: Place) -> None:
        self._kernel, self._place = kernel, place

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        lists = self._kernel._lists
        if lists.replay(current.stamp, current.thread_limit, self._place, args, kwargs) is MISS:
            if recorder := recorder_for(args, kwargs):
                recorder.launch(self, args, kwargs)
            else:
                lists.run(self._kernel._launch, self._place, args, kwargs)

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """The code for these arguments, on their device or for a `target` such as "cpu:neon"."""
        from rooftile.language.launch.compiled import compiled_for

        with unrecorded():
            launch = BoundLaunch(self._kernel._definition(), self._place, args, kwargs)
        chosen = registry.target(target) if target else launch.device()._target
        small = fits_32_bits(launch.grid, 1024, launch.values)
        program = launch.trace(chosen.properties, small, stored=False).program
        return compiled_for(chosen, program, launch.grid, launch.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, (self._kernel, self._place)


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
        if earlier := vars(self).get("_defined"):
            earlier.parameters.replaced = True
        self._defined: KernelDefinition | None = None
        self._lists = LaunchLists(LaunchRules())
        self._kinds: LaunchLists | None = None  # of launches that need gradients

    def _definition(self) -> KernelDefinition:
        if self._defined is None or not self._defined.unchanged():
            self._defined = KernelDefinition(self._source, self._options, self._annotations)
        return self._defined

    def _launch(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        BoundLaunch(self._definition(), place, args, kwargs).run()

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
            return Launcher(self, (OVER_INT, shape))
        if isinstance(shape, tuple) and len(shape) <= MAX_OVER_RANK:
            for size in shape:
                if size.__class__ is not int or size < 0:
                    break
            else:
                return Launcher(self, (OVER, *shape))
        grid = sizes_of(shape, "the shape given to over()", 0, MAX_OVER_RANK)
        return Launcher(
            self, (OVER, *grid) if isinstance(shape, tuple | list) else (OVER_INT, *grid)
        )

    def __getitem__(self, geometry: Any) -> Launcher:
        """`k[cube_count, cube_dim]`, or `k[partitioning]`."""
        if geometry.__class__ is tuple and len(geometry) == 2:
            count, dim = geometry
            if count.__class__ is int and dim.__class__ is int and count >= 0:
                return Launcher(self, (ROW_OF_CUBES, dim, count))
            grid, dims = three_sizes(count, "a cube count", 0), three_sizes(dim, "a cube dim", 1)
            if isinstance(count, tuple | list):
                return Launcher(self, (CUBES, dims, *grid))
            return Launcher(self, (ROW_OF_CUBES, dims, grid[0]))
        if not (hasattr(geometry, "cube_count") and hasattr(geometry, "cube_dim")):
            raise LaunchError(
                f"launch with {self.__name__}[cube_count, cube_dim] or a partitioning, "
                f"not with {geometry!r}"
            )
        grid = geometry.cube_count()
        if hasattr(geometry, "_launch"):  # its signature, as an argument, decides its cube dim
            return Launcher(self, (PLANNED, (geometry, None), *grid))
        grid, dims = (
            three_sizes(grid, "a cube count", 0),
            three_sizes(geometry.cube_dim(1), "a cube dim", 1),
        )
        return Launcher(self, (PLANNED, (geometry, dims), *grid))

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
