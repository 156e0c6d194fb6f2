"""The steps of a tape: it sees each launch, op and copy that its thread makes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from rooftile.errors import Error, LaunchError
from rooftile.gradients.calls import (
    ARRAYS,
    CallPlan,
    GradientError,
    RecordedCall,
    in_parts,
    is_float_array,
    mapped,
    needs_dense_copy,
)
from rooftile.gradients.contents import ContentsWatcher, OutsideWrite, SavedContents
from rooftile.gradients.kernel_calls import KernelCall
from rooftile.gradients.regions import ArrayRegion, RegionMap
from rooftile.gradients.transfers import SOURCE, HostCopy
from rooftile.ir.types import find_dtype
from rooftile.language.launch.kernel import Launcher
from rooftile.runtime import mirrors
from rooftile.runtime.array import Array
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import (
    Pinned,
    allocate,
    device_of,
    is_array,
    note_written,
    pinned_device,
    to_operand,
)
from rooftile.runtime.overlap import overlap


class TapeStep(NamedTuple):
    plan: CallPlan  # with every float active
    regions: dict[int, ArrayRegion]  # of the places that it touches
    saved: dict[int, SavedContents]
    numbers: Collection[int]  # the inputs that are 0-d arrays, and were passed as numbers


class TapeRecording:
    def __init__(self) -> None:
        self.steps: list[TapeStep | OutsideWrite] = []
        self.regions = RegionMap()
        self.watcher = ContentsWatcher(self.steps.append)
        self.is_paused = False

    def launch(self, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = KernelCall(launcher, args, kwargs)
        if 0 in call.grid:
            return
        if self.is_paused or call.floats.isdisjoint(call.stores):
            self._run_as_outside(call, "while the tape was paused" if self.is_paused else "as ints")
            return
        if call.odd:
            written = [call.values[place] for place in call.stores]
            call = KernelCall(launcher, *mapped((args, kwargs), lambda x: self._dense(x, written)))
        self.record(call)

    def op(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from rooftile.gradients import op_calls

        if self.is_paused:
            return op_calls.call_as_constant(op, args, kwargs)
        return op_calls.differentiate(op, args, kwargs, self.record, lambda x: self._dense(x, []))

    def record(self, call: RecordedCall) -> None:
        """Run a call, and note its step."""
        numbers = _numbers_of(call) if call.owners else {}
        try:
            plan = call.plan(call.floats.union(numbers) if numbers else call.floats)
        except Error:
            if numbers or not call.floats.isdisjoint(call.loads):
                raise
            self._run_as_outside(call, "which has no gradient")  # but it reads no float either
            return
        views = plan.views(call.values)
        if numbers:
            views = [numbers.get(place, view) for place, view in enumerate(views)]
        self._take(plan, views, partial(_run, call) if call.owners else call.run, tuple(numbers))

    def _take(
        self, plan: CallPlan, views: list[Any], run: Callable[[], object], numbers: Collection[int]
    ) -> None:
        watcher, region_of, way_back = self.watcher, self.regions.of, plan.way_back
        watcher.tick()
        regions = {at: region_of(views[at], plan.names[at], plan.name) for at in plan.touched}
        saved = {at: watcher.saved(regions[at], views[at]) for at in way_back.reads}
        for at in plan.unsaved:
            watcher.read(regions[at], views[at])
        self._write(way_back.writes, regions, views, run, way_back.replaced, plan.loaded)
        self.steps.append(TapeStep(plan, regions, saved, numbers))

    def _write(
        self,
        places: Collection[int],
        regions: dict[int, ArrayRegion],
        views: list[Any],
        run: Callable[[], object],
        replaced: Collection[int],
        loaded: Collection[int],
    ) -> None:
        watcher = self.watcher
        around = [watcher.about_to_write(regions[at], views[at], at in replaced) for at in places]
        try:
            run()
        except LaunchError:  # nothing has run
            raise
        except BaseException:
            for at in places:
                self.steps.append(step := OutsideWrite(regions[at], "a failed launch wrote"))
                step.has_failed = True
            raise
        finally:
            for at, larger in zip(places, around, strict=True):
                watcher.written(regions[at], views[at], larger, at in loaded)

    def _run_as_outside(self, call: RecordedCall, how: str) -> None:
        self.watcher.tick()
        values, names = call.values, call.names
        regions = {at: self.regions.of(values[at], names[at], call.name) for at in call.stores}
        self._write(call.stores, regions, values, partial(_run, call), (), ())
        cause = f"was written by {call.name}, {how}"
        self.steps += [OutsideWrite(region, cause) for region in regions.values()]

    def copy(
        self, source: Any, target: Operand, write: Callable[[], object] = lambda: None
    ) -> None:
        """`write` sets `target` from `source`, an array or a constant, unless that is done."""
        given = to_operand(source, "values") if is_array(source) and not self.is_paused else None
        views = [in_parts(target)]
        if given is not None and is_float_array(in_parts(given)) and is_float_array(views[0]):
            views.append(in_parts(self._copy_of(given) if overlap(given, target) else given))
        widens = given is not None and (given.dtype.kind == "c") < (target.dtype.kind == "c")
        way_back, names = HostCopy(len(views) > 1, widens), ("the target", "the source")
        self._take(
            CallPlan(way_back, "a copy", names, (SOURCE,), device_of(target)), views, write, ()
        )

    def _copy_of(self, view: Operand) -> Operand:
        device, dtype = device_of(view), find_dtype(view.dtype)
        assert dtype is not None
        made = allocate(device, view.shape, dtype)
        self.copy(view, made, partial(mirrors.copy, in_parts(view), in_parts(made), device))
        return made

    def _dense(self, x: Any, written: list[Operand]) -> Any:
        """An argument, or if its layout allows no gradient, a copy that all its readers share."""
        if not is_array(x) or isinstance(x, bytes):
            return x
        parts = in_parts(view := to_operand(x, "an argument"))
        if not (is_float_array(parts) and needs_dense_copy(parts)):
            return x
        if any(overlap(parts, other) for other in written):
            return x
        region = self.regions.of(parts, "the source", "a broadcast")
        self.watcher.tick()
        self.watcher.read(region, parts)
        if (state := self.watcher.states[region]).dense is None:
            state.dense = self._copy_of(view)
        device = pinned_device(x) or pinned_device(view)
        return Array(state.dense, device) if device else state.dense


def _numbers_of(call: RecordedCall) -> dict[int, Operand]:
    """The 0-d arrays that stand for numbers. It refuses arrays that a tape cannot watch."""
    numbers = {}
    for place, owner in call.owners.items():
        if not isinstance(value := call.values[place], ARRAYS):
            numbers[place] = to_operand(owner, call.names[place])
        elif type(value) is DeviceView and (not isinstance(owner, Pinned) or owner._lender):
            raise GradientError(
                f"{call.names[place]} of {call.name} is another library's array on a GPU, whose "
                "changes a tape cannot see. Copy it to an rt.Array, or use torch's autograd"
            )
    return numbers


def _run(call: RecordedCall) -> None:
    for place, owner in call.owners.items():
        if place in call.stores:
            note_written(owner)
    call.run()
