"""The steps of a tape: it sees each launch, op and copy that its thread makes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from rooftile.errors import Error, LaunchError
from rooftile.gradients.calls import (
    ARRAYS,
    GradientError,
    KernelCall,
    RecordedCall,
    WayBack,
    in_parts,
    is_float_array,
    mapped,
    needs_dense_copy,
    with_slices,
)
from rooftile.gradients.contents import ContentsWatcher, OutsideWrite, SavedContents
from rooftile.gradients.regions import ArrayRegion, RegionMap
from rooftile.gradients.transfers import SOURCE, TARGET, HostCopy
from rooftile.ir.types import find_dtype
from rooftile.runtime import mirrors
from rooftile.runtime.array import Array
from rooftile.runtime.device import Device, DeviceView, Operand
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
    name: str
    device: Device
    way_back: WayBack  # with every float active
    regions: dict[int, ArrayRegion]  # of its reads, inputs and writes
    saved: dict[int, SavedContents]
    numbers: Collection[int]  # the inputs that are 0-d arrays, and were passed as numbers
    loaded: Collection[int]  # the places that it may read


class TapeRecording:
    def __init__(self) -> None:
        self.steps: list[TapeStep | OutsideWrite] = []
        self.regions = RegionMap()
        self.watcher = ContentsWatcher(self.steps.append)
        self.is_paused = False

    def launch(
        self, bind: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        call = KernelCall(bind(args, kwargs))
        values = call.values
        if 0 in call.grid:
            return
        if self.is_paused:
            return self._run_as_outside(call, "while the tape was paused")
        if not any(is_float_array(values[place]) for place in call.stores):
            return self._run_as_outside(call, "as ints")
        loaded = [values[place] for place in call.loads if is_float_array(values[place])]
        if any(map(needs_dense_copy, loaded)):
            written = [values[place] for place in call.stores]
            call = KernelCall(bind(*mapped((args, kwargs), lambda x: self._dense(x, written))))
        return self.record(call)

    def op(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from rooftile.gradients import op_calls

        if self.is_paused:
            return op_calls.call_as_constant(op, args, kwargs)
        return op_calls.differentiate(op, args, kwargs, self.record, lambda x: self._dense(x, []))

    def record(self, call: RecordedCall) -> None:
        """Run a call, and note its step."""
        values, numbers = call.values, dict[int, Operand]()
        for place, owner in call.owners.items():
            if not isinstance(value := values[place], ARRAYS):
                numbers[place] = to_operand(owner, call.names[place])
            elif type(value) is DeviceView and (not isinstance(owner, Pinned) or owner._lender):
                raise GradientError(
                    f"{call.names[place]} of {call.name} is another library's array on a GPU, "
                    "whose changes a tape cannot see. Copy it to an rt.Array, or use autograd"
                )
        floats = [place for place, value in enumerate(values) if is_float_array(value)]
        try:
            way_back = call.backward(frozenset([*floats, *numbers]))
        except Error:
            if numbers or not set(floats).isdisjoint(call.loads):
                raise
            return self._run_as_outside(call, "which has no gradient")  # it reads no float
        views = with_slices(values, way_back.slices) if way_back.slices else values
        if numbers:
            views = [numbers.get(place, view) for place, view in enumerate(views)]
        wholes = [*range(len(values)), *[whole for whole, _, _ in way_back.slices.values()]]
        names = [f"{call.names[whole]} of {call.name}" for whole in wholes]
        loaded = [place for place, whole in enumerate(wholes) if whole in call.loads]
        step = TapeStep(call.name, call.device, way_back, {}, {}, tuple(numbers), loaded)
        with self._taking(step, views, names):
            _tell_torch(call)
            call.run()
        return None

    @contextmanager
    def _taking(
        self, step: TapeStep, views: list[Any] | Mapping[int, Operand], names: list[str]
    ) -> Iterator[None]:
        """Fill in a step, whose writes are made within."""
        way_back, regions, watcher = step.way_back, step.regions, self.watcher
        watcher.tick()
        for place in (*way_back.reads, *way_back.inputs, *way_back.writes, *way_back.outputs):
            if place not in regions:
                regions[place] = self.regions.of(views[place])
        for place in way_back.reads:
            step.saved[place] = watcher.saved(regions[place], views[place], names[place])
        for place in way_back.inputs:
            if place not in step.saved:
                watcher.read(regions[place], views[place], names[place])
        writes = [(regions[at], views[at], names[at], at) for at in way_back.writes]
        with self._writing(writes, way_back.replaced, step.loaded):
            yield
        self.steps.append(step)

    @contextmanager
    def _writing(
        self,
        writes: list[tuple[ArrayRegion, Operand, str, int]],
        replaced: Collection[int],
        loaded: Collection[int],
    ) -> Iterator[None]:
        watcher = self.watcher
        around = [watcher.about_to_write(*write[:3], write[3] in replaced) for write in writes]
        try:
            yield
        except LaunchError:  # nothing has run
            raise
        except BaseException:
            self.steps += [
                OutsideWrite(x[0], "was written by a launch that failed") for x in writes
            ]
            raise
        finally:
            for (region, view, _, place), larger in zip(writes, around, strict=True):
                watcher.written(region, view, larger, place in loaded)

    def _run_as_outside(self, call: RecordedCall, how: str) -> None:
        self.watcher.tick()
        views = {at: call.values[at] for at in call.stores}
        writes = [
            (self.regions.of(view), view, f"{call.names[at]} of {call.name}", at)
            for at, view in views.items()
        ]
        with self._writing(writes, (), ()):
            _tell_torch(call)
            call.run()
        self.steps += [OutsideWrite(x[0], f"was written by {call.name}, {how}") for x in writes]

    @contextmanager
    def copying(self, source: Any, target: Operand) -> Iterator[None]:
        """Within it, the host sets `target` from `source`, which is an array or a constant."""
        given = to_operand(source, "values") if is_array(source) and not self.is_paused else None
        views = {TARGET: in_parts(target)}
        if given is not None and is_float_array(in_parts(given)) and is_float_array(views[TARGET]):
            views[SOURCE] = in_parts(self._copy_of(given) if overlap(given, target) else given)
        widens = given is not None and (given.dtype.kind == "c") < (target.dtype.kind == "c")
        way_back = HostCopy(SOURCE in views, widens)
        step = TapeStep("a copy", device_of(target), way_back, {}, {}, (), (SOURCE,))
        with self._taking(step, views, ["the target of a copy", "the source of a copy"]):
            yield

    def _copy_of(self, view: Operand) -> Operand:
        device, dtype = device_of(view), find_dtype(view.dtype)
        assert dtype is not None
        made = allocate(device, view.shape, dtype)
        with self.copying(view, made):
            mirrors.copy(in_parts(view), in_parts(made), device)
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
        region, name = self.regions.of(parts), "a broadcast or misaligned array"
        self.watcher.tick()
        self.watcher.read(region, parts, name)
        if (state := self.watcher.state(region, name)).dense is None:
            state.dense = self._copy_of(view)
        device = pinned_device(x) or pinned_device(view)
        return Array(state.dense, device) if device else state.dense


def _tell_torch(call: RecordedCall) -> None:
    for place, owner in call.owners.items():
        if place in call.stores:
            note_written(owner)
