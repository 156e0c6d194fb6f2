"""What makes a function an op: its launch lists, `.explain` and `.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast

from rooftile.errors import TuneError
from rooftile.ir.types import find_dtype
from rooftile.language.launch.rules import LaunchRules
from rooftile.runtime import registry
from rooftile.runtime.array import Array
from rooftile.runtime.device import Device
from rooftile.runtime.differentiating import recorder_for, unrecorded
from rooftile.runtime.lists.description import WithAttributes
from rooftile.runtime.lists.planning import SpareMemory
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.observe import Launch, observe
from rooftile.runtime.operands import as_strided, is_array, to_operand
from rooftile.runtime.settings import current, settings
from rooftile.runtime.symbolic.arrays import span_of
from rooftile.tune.dispatch import Explained, explaining

if TYPE_CHECKING:
    from rooftile.language.launch.compiled import Compiled
    from rooftile.tune.record import Record

_P = ParamSpec("_P")
_R_co = TypeVar("_R_co", covariant=True)
_R = TypeVar("_R")

# All ops take turns in one block. If it were freed with each result, malloc would often give both
# back to the system, and the next call would wait for their pages.
_TEMPORARIES = SpareMemory(16 << 20)


class LibraryOp(Protocol[_P, _R_co]):
    __name__: str

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...

    def explain(self, *args: _P.args, **kwargs: _P.kwargs) -> Record: ...

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> list[Compiled]: ...


def listed(function: Callable[_P, _R]) -> LibraryOp[_P, _R]:
    """`function` may only check its arguments, make views and new arrays, and launch."""
    lists = LaunchLists(LaunchRules(), spares=_TEMPORARIES)

    def unpacked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = lists.replay(current.stamp, current.thread_limit, args, kwargs)
        if result is not MISS:
            return result
        if recorder := recorder_for(args, kwargs):
            return recorder.op(call, args, kwargs)
        return lists.run(unpacked, args, kwargs)

    return explained(call)


def explained(op: Callable[_P, _R]) -> LibraryOp[_P, _R]:
    """For an op that hands its work to a `listed` function."""

    def explain(*args: Any, **kwargs: Any) -> Record:
        """The record of this call's tuning. Nothing is written."""
        try:
            with unrecorded(), explaining(), observe(lambda launch, run: None, alone=True):
                op(*args, **kwargs)
        except Explained as found:
            return found.record
        raise TuneError(f"this call of {op.__name__} has nothing to tune")

    def compile(*args: Any, target: str | None = None, **kwargs: Any) -> list[Compiled]:
        """The kernels that this call would launch, on its device or for a `target`. None is run."""
        from rooftile.language.launch.compiled import compiled_for

        launches: list[Launch] = []
        device = registry.idle_device(target) if target else registry.device()
        with (
            unrecorded(),
            settings(device=device),
            observe(lambda launch, _: launches.append(launch), alone=True),
        ):
            if target:
                args = tuple(_placed(x, device) for x in args)
                kwargs = {key: _placed(x, device) for key, x in kwargs.items() if key != "device"}
            op(*args, **kwargs)
        return [compiled_for(e.device._target, e.program, e.grid, e.args) for e in launches]

    vars(op).update(explain=explain, compile=compile)
    return cast("LibraryOp[_P, _R]", op)


def _placed(x: Any, device: Device) -> Any:
    """An array of the same layout on that device, in memory that is never touched."""
    if hasattr(type(x), "_rooftile_struct"):
        return WithAttributes(type(x), [*vars(x)])(*(_placed(v, device) for v in vars(x).values()))
    if not is_array(x):
        return x
    like = to_operand(x, "an argument")
    size, dtype = like.dtype.itemsize, find_dtype(like.dtype)
    assert dtype is not None
    low, high = span_of(like.shape, like.strides, size) if like.size else (0, size)
    memory = device._allocate((-((low - high) // size),), dtype)
    return Array(as_strided(memory, like.shape, like.strides, -low), device)
