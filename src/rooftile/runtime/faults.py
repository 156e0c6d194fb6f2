"""Works out whom a fault must reach, on a device that runs launches after they return.

Each launch is noted with the memory that it reads and writes. When the device next says which ones
failed, the notes are replayed: a failed launch spoils what it wrote, and so does one that read
spoiled memory. Reading spoiled memory raises, in every thread that has not had that fault yet.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, cast
from weakref import WeakSet

import numpy as np

from rooftile.errors import Error, KernelError
from rooftile.ir.messages import Message
from rooftile.ir.nodes import Program
from rooftile.runtime.addresses import array_at
from rooftile.runtime.overlap import overlap

# A view that keeps no memory alive: a weak reference to the allocation, or None for another
# library's memory; then the first element's address, the shape, the strides and the dtype.
Region: TypeAlias = tuple[Any, int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]


class Footprint(NamedTuple):
    """What a kernel touches. `reads` and `writes` count along `arrays`."""

    arrays: tuple[int, ...]  # positions among the arguments
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    messages: Sequence[Message] = ()

    @staticmethod
    def of(program: Program) -> Footprint:
        read, written = (program.buffers(kind, "atomic") for kind in ("load", "store"))
        used = [(i, p) for i, p in enumerate(program.params) if p in read or p in written]
        return Footprint(
            tuple(i for i, _ in used),
            tuple(n for n, (_, p) in enumerate(used) if p in read),
            tuple(n for n, (_, p) in enumerate(used) if p in written),
            program.messages,
        )


_FROM_HOST = Footprint((0,), (), (0,))


class _Caller(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()


caller = _Caller()

# A launch's number, its thread, its kernel, and the regions of that kernel's `arrays`.
Note: TypeAlias = tuple[int, threading.Thread, Footprint, list[Region]]


class SeveralLaunches(Protocol):
    """It may take the kernel's place in a note, with details of its own for the regions."""

    def notes(self, number: int, thread: threading.Thread, details: Any) -> Iterator[Note]: ...


def _one_by_one(notes: list[tuple[int, threading.Thread, Any, Any]]) -> Iterator[Note]:
    for number, thread, kernel, details in notes:
        if isinstance(kernel, Footprint):
            yield number, thread, kernel, details
        else:
            yield from cast(SeveralLaunches, kernel).notes(number, thread, details)


@dataclass(eq=False)
class _Fault:
    error: Callable[[], Error]  # each thread gets an exception of its own
    launcher: threading.Thread | None  # None: unknown, as for the replay of a graph
    raised: bool = False  # in any thread, if only as a note on another fault
    told: WeakSet[threading.Thread] = field(default_factory=WeakSet)


def details_lost() -> Error:
    return KernelError(
        "a launch failed after so many others that its details were lost. Call rt.synchronize() "
        "after it to see them"
    )


class Ledger:
    """One device's faults. Callers hold that device's lock."""

    def __init__(self) -> None:
        self.notes: list[Note] = []  # of the launches that may yet turn out to matter, in order
        self.spoiled: dict[int, list[tuple[Region, _Fault]]] = {}  # by the allocation's `id`
        self._owed: list[_Fault] = []  # those that their launchers have not had

    def overwritten(self, region: Region) -> None:
        """Note a copy from the host."""
        if self.notes or self.spoiled:
            self.notes.append((0, caller.thread, _FROM_HOST, [region]))

    def settle(self, failed: Mapping[int, Callable[[], Error]], count: int | None = None) -> None:
        """Replay all notes or the first `count`, given the errors of the launches that failed."""
        notes, errors = self.notes[:count], dict(failed)
        del self.notes[:count]
        if not (errors or self.spoiled):
            return
        for number, thread, kernel, regions in _one_by_one(notes):
            faults = [f for i in kernel.reads for f in self._on(regions[i]) if thread not in f.told]
            if error := errors.pop(number, None):
                faults.append(_Fault(error, thread))
                self._owed.append(faults[-1])
            for i in kernel.writes:
                self._write(regions[i], faults[0] if faults else None, kernel is _FROM_HOST)
        self._owed += [_Fault(error, None) for error in errors.values()]
        self._forget()

    def raise_for_read(self, region: Region) -> None:
        """Raise what spoiled `region`, or else a fault of this thread's that nobody has had."""
        if self._owed or self.spoiled:
            me = caller.thread
            own = [f for f in self._owed if f.launcher in (me, None) and not f.raised]
            self._raise([f for f in self._on(region) if me not in f.told], own)

    def raise_own(self) -> None:
        self._raise([], [f for f in self._owed if f.launcher in (caller.thread, None)])

    def raise_any(self) -> None:
        """Raise this thread's first fault, or else one that no thread has had."""
        own = [f for f in self._owed if f.launcher is caller.thread]
        self._raise([], own + [f for f in self._owed if not (f.raised or f in own)])

    def unraised(self) -> list[Error]:
        return [fault.error() for fault in self._owed if not fault.raised]

    def _raise(self, read: list[_Fault], others: list[_Fault]) -> None:
        """One exception stands for all. What the `others` spoiled still raises when it is read."""
        if not (faults := dict.fromkeys(read + others)):
            return
        first, me = next(iter(faults)), caller.thread
        for fault in (first, *read):
            fault.told.add(me)
        for fault in faults:
            fault.raised = True
        self._owed = [f for f in self._owed if not (f in faults and f.launcher in (me, None))]
        self._forget()
        error = first.error()
        if len(faults) > 1:
            error.add_note(f"Other launches that failed: {len(faults) - 1:,}")
        raise error

    def _on(self, region: Region) -> Iterator[_Fault]:
        if region[0] is None:  # it may be memory of ours that was exported
            near = list(self.spoiled.values())
        else:
            near = [self.spoiled.get(id(owner), []) for owner in (region[0], None)]
        return (f for group in near for other, f in group if _overlap(region, other))

    def _write(self, region: Region, fault: _Fault | None, every_element: bool) -> None:
        """A launch may skip elements, so it mends only what someone knows to be spoiled."""
        before = self.spoiled.pop(id(region[0]), [])
        kept = [
            (other, f)
            for other, f in before
            if not ((every_element or f.raised) and _covers(region, other))
        ]
        if fault and not any(other[1:] == region[1:] for other, _ in kept):
            kept.append((region, fault))
        if kept:
            self.spoiled[id(region[0])] = kept

    def _forget(self) -> None:
        """Another library's memory may be reused unseen, so its fault is raised only once."""
        self._owed = [
            f for f in self._owed if not f.raised or (f.launcher and f.launcher.is_alive())
        ]
        kept = defaultdict(list)
        for key, group in self.spoiled.items():
            for region, fault in group:
                if not fault.raised if region[0] is None else region[0]() is not None:
                    kept[key].append((region, fault))
        self.spoiled = dict(kept)


def _bounds(region: Region) -> tuple[int, int]:
    _, address, shape, strides, dtype = region
    if 0 in shape:
        return address, address
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
    return (
        address + sum(min(0, reach) for reach in reaches),
        address + sum(max(0, reach) for reach in reaches) + dtype.itemsize,
    )


def _overlap(a: Region, b: Region) -> bool:
    (a_start, a_stop), (b_start, b_stop) = _bounds(a), _bounds(b)
    if max(a_start, b_start) >= min(a_stop, b_stop):
        return False
    return a[1:] == b[1:] or overlap(_view(a), _view(b))


def _view(region: Region) -> np.ndarray[Any, Any]:
    """For address arithmetic only. It is moved, since NumPy takes address 0 for no memory."""
    _, address, shape, strides, dtype = region
    return array_at(address + (1 << 62), np.empty(0, dtype), shape, strides, False)


def _covers(outer: Region, inner: Region) -> bool:
    if outer[1:] == inner[1:]:
        return True
    (start, stop), (inner_start, inner_stop) = _bounds(outer), _bounds(inner)
    dense = math.prod(outer[2]) * outer[4].itemsize == stop - start
    return dense and start <= inner_start and inner_stop <= stop
