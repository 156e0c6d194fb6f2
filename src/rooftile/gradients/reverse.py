"""Goes back over a tape's steps, from a loss to the sources.

Each stretch of memory has a *shadow* that holds the gradient of its present contents. A step reads
the shadows of its outputs and adds to those of its inputs. A shadow lasts only while some of it
may be other than zero, so a long run takes turns in a few arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rooftile.gradients.calls import GRADIENT_DTYPES, GradientError, WayBack
from rooftile.gradients.contents import OutsideWrite
from rooftile.gradients.recording import TapeRecording, TapeStep
from rooftile.gradients.regions import ArrayRegion, Stretch
from rooftile.gradients.transfers import add_from_host
from rooftile.ir.types import find_dtype
from rooftile.runtime import mirrors
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import allocate, as_strided

_ALIGNMENT = 16  # bytes. A gradient's view is as well aligned as its argument's

# From a gradient, and whether its memory is free to keep, to what the caller gets.
Delivery = Callable[[Operand, bool], Any]


def _touches(regions: Collection[ArrayRegion], region: ArrayRegion) -> bool:
    if region in regions:
        return True
    for other in region.neighbours:
        if other in regions and other.dtype == region.dtype:
            return True
    return False


def _remove(regions: set[ArrayRegion], region: ArrayRegion) -> None:
    regions.discard(region)
    if region.neighbours:
        regions.difference_update([other for other in region.neighbours if region.covers(other)])


class _Shadow:
    __slots__ = ("live", "low", "memory", "views")

    def __init__(self, memory: Operand, low: int) -> None:
        self.memory, self.low = memory, low
        self.live: set[ArrayRegion] = set()  # outside these it is zero
        self.views: dict[tuple[Any, ...], Operand] = {}


class Shadows:
    def __init__(self) -> None:
        self._shadows: dict[tuple[Stretch, np.dtype[Any]], _Shadow] = {}
        self._idle: dict[tuple[Device, np.dtype[Any], int], list[_Shadow]] = {}

    def is_live(self, region: ArrayRegion) -> bool:
        shadow = self._shadows.get((region.stretch, region.dtype))
        return shadow is not None and _touches(shadow.live, region)

    def of(self, region: ArrayRegion, may_be_blank: bool = False) -> tuple[Operand, bool]:
        """The gradient of a region, which now counts as live, and whether it is still to be set."""
        stretch, wide = region.stretch, GRADIENT_DTYPES[region.dtype]
        is_new = (shadow := self._shadows.get((stretch, region.dtype))) is None
        if shadow is None:
            shadow = self._shadows[stretch, region.dtype] = self._take(stretch, region.dtype)
        shadow.live.add(region)
        layout = region.address - shadow.low, region.shape, region.strides, region.dtype
        if (view := shadow.views.get(layout)) is None:
            scale = wide.itemsize // region.dtype.itemsize
            strides = [stride * scale for stride in region.strides]
            view = as_strided(shadow.memory, region.shape, strides, layout[0] * scale)
            shadow.views[layout] = view
        if is_new:
            is_all = region.is_dense and region.nbytes == stretch.high - stretch.low
            if is_all and may_be_blank:
                return view, True
            mirrors.zero(shadow.memory, stretch.device)
        return view, False

    def _take(self, stretch: Stretch, dtype: np.dtype[Any]) -> _Shadow:
        low = stretch.low - stretch.low % _ALIGNMENT
        count, wide = -(-(stretch.high - low) // dtype.itemsize), GRADIENT_DTYPES[dtype]
        if idle := self._idle.get((stretch.device, wide, count)):
            idle[-1].low = low
            return idle.pop()  # the last to be used, which a cache may still hold
        element = find_dtype(wide)
        assert element is not None
        return _Shadow(allocate(stretch.device, (count,), element), low)

    def clear(self, region: ArrayRegion) -> None:
        if not self.is_live(region):
            return
        stretch = region.stretch
        shadow = self._shadows[stretch, region.dtype]
        view, _ = self.of(region)
        _remove(shadow.live, region)
        if shadow.live:
            mirrors.zero(view, stretch.device)
        else:
            del self._shadows[stretch, region.dtype]
            memory = shadow.memory
            self._idle.setdefault((stretch.device, memory.dtype, memory.size), []).append(shadow)

    def trim(self) -> None:
        """Keep only a few idle shadows: of the sizes that were given back last."""
        while len(self._idle) > 8:
            del self._idle[next(iter(self._idle))]


class ReversePass:
    def __init__(
        self, recording: TapeRecording, loss: ArrayRegion, sources: Sequence[ArrayRegion]
    ) -> None:
        self._watcher, self._loss, self._sources = recording.watcher, loss, sources
        self._watcher.tick()
        for region in (loss, *loss.neighbours):
            self._watcher.check(region)
        self._steps = list(recording.steps)
        self._shadows = Shadows()

    def gradients(self, names: Sequence[str], deliveries: Sequence[Delivery]) -> list[Any]:
        starts = [self._start_of(source) for source in self._sources]
        waiting: dict[int, list[int]] = {}
        for index, (start, _) in enumerate(starts):
            waiting.setdefault(start, []).append(index)
        ways, shadows = self._narrowed(waiting), self._shadows
        seed, _ = shadows.of(self._loss)
        self._loss.stretch.device._write(seed, np.ones(seed.shape, seed.dtype))
        found: list[Any] = [None] * len(self._sources)
        first = min([*waiting, *ways], default=0)
        for at in range(len(self._steps), first - 1, -1):
            if at < len(self._steps):
                step = self._steps[at]
                if isinstance(step, TapeStep):
                    self._go_back(step, ways.get(at))
                elif step.cleared:
                    shadows.clear(step.region)
                elif at in ways and shadows.is_live(step.region):
                    self._pass(step)
            for index in waiting.get(at, ()):
                source, name = self._sources[index], names[index]
                if source.nbytes and not shadows.is_live(source):
                    raise GradientError(_UNREACHED.format(name=name))
                view, _ = shadows.of(source)
                if starts[index][1] and not np.count_nonzero(source.stretch.device._read(view)):
                    raise GradientError(_OVERWRITTEN.format(name=name))
                is_alone = sum(other.stretch is source.stretch for other in self._sources) == 1
                is_all = (
                    source.is_dense and source.nbytes == source.stretch.high - source.stretch.low
                )
                found[index] = deliveries[index](view, is_alone and is_all and at == first)
        return found

    def _start_of(self, source: ArrayRegion) -> tuple[int, bool]:
        """The step before which a source counts, and whether that step writes it without reading.

        A source that a step makes, before any reads it, counts from then on.
        """
        near = {source, *source.neighbours}
        for at, step in enumerate(self._steps):
            if isinstance(step, TapeStep) and not near.isdisjoint(step.regions.values()):
                places = [place for place, region in step.regions.items() if region in near]
                if any(place in step.plan.loaded or place in step.numbers for place in places):
                    return at, False
                made = [step.regions[x] for x in places if x in step.plan.way_back.replaced]
                return (at + 1, False) if any(x.covers(source) for x in made) else (at, True)
        return 0, False

    def _narrowed(self, waiting: dict[int, list[int]]) -> dict[int, WayBack | None]:
        """The steps that touch what depends on a source, each with its way back to only that."""
        active: set[ArrayRegion] = set()
        ways: dict[int, WayBack | None] = {}
        for at, step in enumerate(self._steps):
            if at in waiting:
                active.update(self._sources[index] for index in waiting[at])
            if isinstance(step, OutsideWrite):
                if step.cleared:
                    _remove(active, step.region)
                elif step.has_failed or _touches(active, step.region):
                    ways[at] = None
                    if step.has_failed:
                        active.add(step.region)
                continue
            whole, regions = step.plan.way_back, step.regions
            places = [place for place in whole.inputs if _touches(active, regions[place])]
            for place in whole.replaced:
                _remove(active, regions[place])
            if places:
                notes, key = step.plan.notes, tuple(places)
                if (way := notes.get(key)) is None:
                    way = notes[key] = whole.narrowed(places)
                ways[at] = way
                active.update([regions[place] for place in way.outputs])
        return ways

    def _go_back(self, step: TapeStep, way: WayBack | None) -> None:
        shadows, regions = self._shadows, step.regions
        if way and any(shadows.is_live(regions[place]) for place in way.outputs):
            contents = {place: self._contents(step, place) for place in way.reads}
            gradients = {place: shadows.of(regions[place])[0] for place in way.outputs}
            stretches = [regions[place].stretch for place in way.inputs]
            blank = []
            for place, stretch in zip(way.inputs, stretches, strict=True):
                if place in step.numbers:
                    gradients[place] = allocate(step.plan.device, (), way.number_dtype(place))
                    blank.append(place)
                elif place not in gradients:
                    gradients[place], is_blank = shadows.of(
                        regions[place], stretches.count(stretch) == 1
                    )
                    if is_blank:
                        blank.append(place)
            way.run(contents, gradients, blank)
            for place in step.numbers:
                if place in gradients:
                    add_from_host(
                        step.plan.device._read(gradients[place]), *shadows.of(regions[place], True)
                    )
            for place in way.outputs:
                if place not in way.inputs:  # its old contents lead to no source
                    shadows.clear(regions[place])
        for place in step.plan.way_back.replaced:
            if regions[place].dtype in GRADIENT_DTYPES:
                shadows.clear(regions[place])
        shadows.trim()

    def _contents(self, step: TapeStep, place: int) -> Operand:
        saved, region = step.saved[place], step.regions[place]
        if saved.in_place:
            self._watcher.check(region, None if region.life() is None else saved.view)
        if saved.view is None:
            raise GradientError(
                f"the gradient of {step.plan.name} needs what {step.plan.names[place]} held, but "
                "that was changed outside the tape's launches, as by NumPy. Write it with a kernel "
                "on the tape, or give the launch a copy"
            )
        return saved.view

    def _pass(self, step: OutsideWrite) -> None:
        if step.view is not None:
            self._watcher.check(step.region)
        if step.happened:
            raise GradientError(
                f"the loss depends on a source through {step.region}, which "
                f"{step.cause}. The gradient cannot follow that: make the change with a kernel "
                "that the tape records"
            )


_UNREACHED = (
    "the loss does not depend on {name} through the launches on this tape. Pass the very array "
    "that they were given, or a view of it. A value that NumPy computes or copies has no gradient"
)
_OVERWRITTEN = (
    "the gradient of {name} is zero, since it is of the contents from before the tape, and a "
    "launch wrote over those. Fill it before the tape starts"
)
