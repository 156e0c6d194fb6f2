"""A kernel's launch, for a recorder.

Python works out once what launches of one kind have in common. A launch list with no launch in it
then tells a call's kind, and takes its arguments apart.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import combinations
from typing import Any, cast

import numpy as np

from rooftile.errors import LaunchError
from rooftile.gradients.calls import (
    ARRAYS,
    CallPlan,
    WayBack,
    in_parts,
    is_float_array,
    needs_dense_copy,
)
from rooftile.language.launch.backward import Backward
from rooftile.language.launch.binding import BoundLaunch
from rooftile.language.launch.kernel import Launcher
from rooftile.language.launch.rules import LaunchRules
from rooftile.runtime import tensors
from rooftile.runtime.differentiating import unrecorded
from rooftile.runtime.lists.description import Undescribable
from rooftile.runtime.lists.recorder import Recorder
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.operands import is_array, operand_in_this_call, to_operand
from rooftile.runtime.overlap import overlap, same_elements
from rooftile.runtime.settings import current, recorded_by
from rooftile.runtime.symbolic.arrays import StandIn
from rooftile.runtime.symbolic.numbers import pinned, value_of

_MOST_PLANS = 4096  # of one kind, which differ in their numbers, such as a step's


class _KindRules(LaunchRules):
    sizes_vary = False


class _Kind:
    """Launches with one code, grid and layout of each array, whose arrays overlap alike."""

    def __init__(self, launch: BoundLaunch, given: list[Any]) -> None:
        """`given` has the caller's own object for each value."""
        self.code = code = launch.specialisation()
        self.grid: tuple[int, ...] = tuple(map(pinned, launch.grid))
        code.check(self.grid, launch.values)
        values = [
            operand_in_this_call(x) if type(x) is StandIn else value_of(x) for x in launch.values
        ]
        arrays = [at for at, x in enumerate(values) if isinstance(x, ARRAYS)]
        self.numbers = [at for at in range(len(values)) if at not in arrays]
        self.owned = [at for at, x in enumerate(given) if _is_owner(x, at in arrays)]
        self.readers = [(at, read) for at in arrays if (read := _reader(given[at], values[at]))]
        self.floats = frozenset([at for at in arrays if is_float_array(values[at])])
        self.odd = [at for at in self.floats - {*code.writes} if needs_dense_copy(values[at])]
        pairs = [(launch.values[a], launch.values[b]) for a, b in combinations(arrays, 2)]
        # Where arrays overlap in part, their distance decides whether their slices do.
        is_settled = all(not overlap(*pair) or same_elements(*pair) for pair in pairs)
        self.plans: dict[Hashable, CallPlan] | None = {} if is_settled else None


def _is_owner(given: Any, is_an_array: bool) -> bool:
    """Whether it is other than its value: an array that is not NumPy's, or stands for a number."""
    return type(given) is not np.ndarray if is_an_array else is_array(given)


def _reader(given: Any, value: Any) -> Callable[[Any], Any] | None:
    """From an array like `given` to its value in a launch. None if that is the array itself."""
    if type(given) is np.ndarray:
        return in_parts if given.dtype.kind == "c" else None
    if type(given) in tensors.PLAIN and type(value) is np.ndarray and value.size:
        return tensors.viewer(value.shape, value.strides, value.dtype)
    return lambda x: in_parts(to_operand(x, "an argument"))


def _describe(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The kind of a launch, and the caller's object for each of its values."""
    kernel = launcher._kernel
    if kernel._kinds is None:
        kernel._kinds = LaunchLists(_KindRules())
    lists, definition = kernel._kinds, kernel._definition()
    recorder = Recorder(lists.rules)
    try:
        stand_ins = lists.read(recorder, (launcher._place, args, kwargs))
        with recorded_by(recorder):
            launch = BoundLaunch(definition, *stand_ins)
            kind = _Kind(
                launch, [x.array if type(x) is StandIn else value_of(x) for x in launch.values]
            )
    except (Undescribable, LaunchError, TypeError):
        if not recorder.may_start_again:
            raise
        launch = BoundLaunch(definition, launcher._place, args, kwargs)
        owners = dict(launch.owners)
        given = [owners.get(at, x) for at, x in enumerate(launch.values)]
        return _Kind(launch, given), given, launch.values
    recorder.require(definition.unchanged)
    if kind.code.fresh:
        recorder.require(kind.code.fresh)
    return lists.keep(recorder, (kind, tuple(map(_whole, launch.values)), None))


def _whole(value: Any) -> Any:
    """The stand-in for the caller's own array, of which `value` may be the parts."""
    if type(value) is not StandIn or value.is_whole:
        return value
    operand = value.operand
    return StandIn(value.block, value.array, operand, operand.shape, operand.strides, True)


class KernelCall:
    """Make it while torch's gradients are off."""

    __slots__ = (
        *("_bind", "_kind", "device", "floats", "grid", "loads", "name", "names", "odd"),
        *("owners", "stores", "values"),
    )

    def __init__(self, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        lists, found = launcher._kernel._kinds, MISS
        if lists is not None:
            found = lists.replay(current.stamp, current.thread_limit, launcher._place, args, kwargs)
        described: Any = _describe(launcher, args, kwargs) if found is MISS else found
        kind, given, values = described
        if values is None:
            values = list(given)
            for at, read in kind.readers:
                values[at] = read(values[at])
        code = kind.code
        self._kind: _Kind = kind
        self._bind = launcher, args, kwargs
        self.values: list[Any] = values
        self.owners = {at: given[at] for at in kind.owned}
        self.name, self.device, self.grid = code.name, code.device, kind.grid
        self.names: Sequence[str] = code.names
        self.loads: Collection[int] = code.reads
        self.stores: Collection[int] = code.writes
        self.floats: frozenset[int] = kind.floats
        self.odd: Collection[int] = kind.odd  # those that are read, and need a dense copy

    def plan(self, active: frozenset[int]) -> CallPlan:
        kind, values = self._kind, self.values
        if (derivative := kind.code.derivative) is None or not derivative.is_fresh():
            launcher, args, kwargs = self._bind
            with unrecorded():
                launch = BoundLaunch(launcher._kernel._definition(), launcher._place, args, kwargs)
            return self._plan_of(launch.backward(active))
        # As keys, 0.0 and -0.0 are equal.
        key = derivative, active, *[values[at] or str(values[at]) for at in kind.numbers]
        if kind.plans is not None and (plan := kind.plans.get(key)):
            cast(Backward, plan.way_back).audit(plan.views(values))
            return plan
        plan = self._plan_of(derivative.backward(active, kind.grid, values))
        if kind.plans is not None:
            if len(kind.plans) >= _MOST_PLANS:
                kind.plans.clear()
            kind.plans[key] = plan
        return plan

    def _plan_of(self, way_back: WayBack) -> CallPlan:
        return CallPlan(way_back, self.name, self.names, self.loads, self.device)

    def run(self) -> None:
        if 0 not in self.grid:
            self._kind.code.run(self.grid, self.values, [])
