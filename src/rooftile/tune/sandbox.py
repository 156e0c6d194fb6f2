"""Lets a function run on the caller's own memory, and puts that memory back afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rooftile.errors import DeviceError, KernelError
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.observe import Launch, observe
from rooftile.runtime.operands import layout_of, overlap
from rooftile.tune.compare import Values, chunks, same_bits
from rooftile.tune.launches import unobserved
from rooftile.tune.problem import ArrayArgument


def is_fatal(error: BaseException | None) -> bool:
    """Whether the device can run nothing more."""
    return isinstance(error, DeviceError) and getattr(error, "fatal", False)


def is_writeable(operand: Operand) -> bool:
    writeable = operand.writeable if isinstance(operand, DeviceView) else operand.flags.writeable
    return writeable and 0 not in operand.shape


def read(operand: Operand) -> Values:
    """Its values on the host, with at least one axis. Host memory is not copied."""
    return np.atleast_1d(
        operand.device._read(operand) if isinstance(operand, DeviceView) else operand
    )


def copy_of(operand: Operand) -> Values:
    try:
        return read(operand) if isinstance(operand, DeviceView) else read(operand).copy(order="K")
    except MemoryError:
        reason = f"tuning has no room to copy an array of shape {operand.shape}"
        raise DeviceError(f"{reason}: tune on smaller arrays, or pass a config") from None


def same_view(a: Operand, b: Operand) -> bool:
    return layout_of(a).__array_interface__ == layout_of(b).__array_interface__ and overlap(a, b)


def _contains(outer: Operand, inner: Operand) -> bool:
    whole = layout_of(outer)
    (low, high), (start, end) = byte_bounds(whole), byte_bounds(layout_of(inner))
    if high - low == whole.nbytes and 0 not in whole.strides:  # it has no gaps
        return low <= start and end <= high and overlap(outer, inner)
    return same_view(outer, inner)


@dataclass(eq=False)
class Region:
    """Memory that the function may write, and what it held before."""

    name: str
    operand: Operand
    before: Values = field(init=False)
    written: bool = False  # by any run so far
    read_first: bool = False  # by a launch, before any had written it

    def __post_init__(self) -> None:
        self.before = copy_of(self.operand)

    def changed(self) -> bool:
        differs = not same_bits(read(self.operand), self.before)
        self.written |= differs
        return differs

    def write(self, values: Values) -> None:
        assert isinstance(self.operand, DeviceView)
        self.operand.device._write(self.operand, values.reshape(self.operand.shape))

    def restore(self) -> None:
        """Never writes an input, which another thread may be reading."""
        if isinstance(self.operand, DeviceView):
            if self.written or self.changed():
                self.write(self.before)
        elif self.written or self.changed():
            read(self.operand)[...] = self.before


def _checksum(region: Region) -> int:
    values = read(region.operand)
    return hash(tuple(hash(values[at].tobytes()) for at in chunks(values.shape)))


@dataclass
class Run:
    """What the launches of one run did."""

    fingerprints: list[str] = field(default_factory=list)
    # Written memory that no region covers: scratch, a fresh output, or something that lasts.
    others: list[Region] = field(default_factory=list)
    touched: set[Region] = field(default_factory=set)
    consumed: set[Region] = field(default_factory=set)  # the last launch to touch it only read it


class Sandbox:
    """Leaving its `with` block restores everything, unless `keep` was called."""

    def __init__(
        self,
        device: Device,
        arrays: Iterable[ArrayArgument],
        *,
        others: bool,
        held: Iterable[ArrayArgument] = (),
    ) -> None:
        """`others`: whether launches may write lasting memory that is not among `arrays`.

        `held` is more such memory, which host code may write unseen.
        """
        self.regions: list[Region] = []
        self.last = Run()
        self._device, self._watches_others, self._kept = device, others, False
        for array in arrays:
            known = any(same_view(array.operand, region.operand) for region in self.regions)
            if is_writeable(array.operand) and not known:
                self.regions.append(Region(array.path, array.operand))
        self._held: list[Region] = []
        for array in held:
            known = any(_contains(r.operand, array.operand) for r in (*self.regions, *self._held))
            if is_writeable(array.operand) and not known:
                self._held.append(Region(array.path, array.operand))

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._kept and not is_fatal(error):
            with suppress(KernelError):  # of a launch that was still running when we were stopped
                self._device.synchronize()
            self.restore([*self.regions, *self.last.others])
        self.regions, self._held, self.last = [], [], Run()  # a traceback may keep us alive

    def keep(self) -> None:
        self._kept = True

    def restore(self, regions: list[Region]) -> None:
        # Last saved, first restored: a later copy may hold what an earlier launch wrote.
        with unobserved():
            for region in reversed(regions):
                region.restore()

    def reset(self) -> None:
        """Restore what is known to have been written."""
        self.restore([region for region in self.regions if region.written])

    def run(self, call: Callable[[], Any], *, hidden: bool = True) -> Any:
        """Call once, saving what each launch is about to write. `settle` must follow."""
        self.last = Run()
        try:
            with observe(self._see, alone=hidden):
                result = call()
            if hidden:
                self._device.synchronize()
        finally:
            if not is_fatal(sys.exception()):
                self._note_host_writes()
        return result

    def _note_host_writes(self) -> None:
        seen = (*self.regions, *self.last.others)
        unseen = [h for h in self._held if not any(_contains(r.operand, h.operand) for r in seen)]
        with unobserved():
            self.last.others[:0] = [region for region in unseen if region.changed()]

    def _see(self, launch: Launch, run: Callable[[], None]) -> None:
        last = self.last
        last.fingerprints.append(launch.fingerprint)
        writes = [launch.args[n] for n in launch.writes if is_writeable(launch.args[n])]
        for operand in writes if self._watches_others else ():
            if not any(_contains(r.operand, operand) for r in (*self.regions, *last.others)):
                with unobserved():
                    last.others.append(Region(f"an array that {launch.name} writes", operand))
        for region in (*self.regions, *last.others):
            reads = any(overlap(launch.args[n], region.operand) for n in launch.reads)
            region.read_first |= reads and region not in last.touched
            if any(overlap(operand, region.operand) for operand in writes):
                region.written = True
                last.touched.add(region)
                last.consumed.discard(region)
            elif reads:
                last.consumed.add(region)
        run()

    def settle(self, call: Callable[[], Any]) -> None:
        """Sort out the other memory that the last run wrote, by running again.

        While we hold the first run's scratch, the second gets new memory. So what both write
        lasts, and becomes a region. What only the first wrote is scratch, or a table that the
        function fills once and keeps: restoring that would corrupt it.
        """
        first = self.last
        if not first.others:
            return
        self.restore(self.regions)
        # Host code shows only by changing them again. If it does not, a repeat does no harm.
        held = {region: _checksum(region) for region in first.others if region in self._held}
        written: list[Operand] = []
        fingerprints: list[str] = []

        def see(launch: Launch, run: Callable[[], None]) -> None:
            fingerprints.append(launch.fingerprint)
            written.extend(launch.args[n] for n in launch.writes)
            run()

        try:
            with observe(see, alone=True):
                call()
            self._device.synchronize()
        except Exception as error:  # most likely where the first run failed
            if is_fatal(error):
                raise
        written += [region.operand for region, was in held.items() if _checksum(region) != was]
        self.regions += [r for r in first.others if any(overlap(r.operand, w) for w in written)]
        self.last = Run([each for each in first.fingerprints if each in fingerprints])
