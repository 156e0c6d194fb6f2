"""A sandbox on copies of the arguments, so that the caller's objects see nothing of a tuning."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

from rooftile.errors import KernelError, TuneError
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.observe import unobserved
from rooftile.runtime.operands import is_array
from rooftile.runtime.overlap import overlap
from rooftile.tune.check import twins
from rooftile.tune.check.copies import Copies
from rooftile.tune.check.problem import TuningProblem
from rooftile.tune.check.regions import (
    ArraySpan,
    can_change,
    checksum,
    contains,
    copy_of,
    read,
    same_view,
    stays_on_device,
    write,
)
from rooftile.tune.check.sandbox import Function, Sandbox, restore
from rooftile.tune.check.snapshot import Snapshot
from rooftile.tune.failures import is_fatal, require_room
from rooftile.tune.keys.definition import Definition
from rooftile.tune.keys.naming import is_own_namespace, named_values
from rooftile.tune.keys.reach import arrays_in, namespaces_in, parts_of, variables_of


class Disturbed(Exception):
    """Another thread wrote the caller's arrays, from which each run's copies were filled."""


class Rehearsal(Sandbox):
    def __init__(self, definition: Definition, problem: TuningProblem, *, detached: bool) -> None:
        """`detached`: keep a second copy to start each run from, and not the caller's memory."""
        super().__init__(problem.device, others=not definition.is_op)
        kept = _not_to_copy(definition, problem)
        self._copies = Copies(problem.values, kept)
        self._only_read = {
            array: checksum(array.operand)
            for array in ([] if definition.is_op else problem.arrays)
            if id(problem.values[array.position]) in kept and can_change(array.operand)
        }
        self._stateful = False  # whether a run has changed the arguments' objects
        self.has_objects = self._copies.has_objects
        # A bound method's object is no argument, and a module or a class can have no copy.
        function = definition.function
        owners = (function.__self__,) if isinstance(function, MethodType) else ()
        namespaces = [] if definition.is_op else namespaces_in((*owners, *problem.values))
        namespaces = [each for each in namespaces if is_own_namespace(each, function)]
        self._owner = Snapshot(owners, namespaces) if owners or namespaces else None
        self._sums: dict[ArraySpan, int] = {}
        blocks = list(twins.blocks_of(self._copies.twins))
        named = [] if definition.is_op else _named_arrays(definition, problem, namespaces)
        # What is written is held once more, as the trusted answer.
        outputs = [sum(twin.original.nbytes for twin in block) for block in blocks]
        expected = sum(outputs) if definition.is_op else max(outputs, default=0)
        require_room(
            sum(map(twins.bytes_needed, blocks)) + expected + sum(each.nbytes for each in named)
        )
        for block in blocks:
            twins.place(block)
        for twin in self._copies.twins:
            if twin.operand is not None:
                self._add(twin.operand, twin.original, problem, detached)
        self._named = [ArraySpan.saving("a global array", operand) for operand in named]
        self._copies.renew()

    def _add(
        self, operand: Operand, original: Operand, problem: TuningProblem, detached: bool
    ) -> None:
        if any(same_view(operand, region.operand) for region in self.regions[-64:]):
            return
        on_device = isinstance(original, DeviceView)
        borrowed = not detached and (not on_device or stays_on_device(original))
        before = copy_of(original) if not borrowed else original if on_device else read(original)
        region = ArraySpan(problem.name_of(original), operand, before, original)
        if borrowed:
            self._sums[region] = checksum(before)
        write(operand, before)
        self.regions.append(region)

    @property
    def values(self) -> tuple[Any, ...]:
        return self._copies.values

    @property
    def updates_state(self) -> bool:
        """Whether runs change anything but the regions, so that each needs a `reset`."""
        return self._stateful or bool(self._shared or self._owner)

    def run(self, function: Function, *, hidden: bool = True) -> Any:
        if not self._stateful:
            self._copies.remember()
        try:
            return super().run(function)
        finally:
            self._stateful = self._stateful or self._copies.changed()

    def new_arrays(self) -> dict[str, Any]:
        """Those that the last run left in the arguments' objects, as `self.w = self.w - g` does."""
        return {
            f"the arguments{part.path}": part.value
            for part, operand in (arrays_in(self.values) if self._stateful else ())
            if can_change(operand) and not any(overlap(operand, r.operand) for r in self.regions)
        }

    def reset(self) -> None:
        """Restore what is known to have been written."""
        self._restore([region for region in self.regions if region.written])

    def restore_all(self) -> None:
        self._restore(self.regions)

    def _restore(self, regions: list[ArraySpan]) -> None:
        restore([*regions, *self._shared])
        if self._owner:
            self._owner.restore()
        if self._stateful:
            self._copies.renew()

    def restore_globals(self) -> None:
        lasting = [region for region in self.regions if region.original is None]
        restore([*lasting, *self._shared, *self.last.others])
        if self._owner:
            self._owner.restore()

    def is_disturbed(self) -> bool:
        return any(checksum(region.before) != was for region, was in self._sums.items())

    def check_unwritten(self) -> None:
        for array, was in self._only_read.items():
            if checksum(array.operand) != was:
                raise TuneError(
                    f"{array.path} has changed while candidates ran on it, so its values may be "
                    "lost. If the function writes it, name it in `writes`"
                )

    def release(self) -> None:
        super().release()
        self._sums, self._only_read = {}, {}
        del self._copies


@contextmanager
def rehearsing(
    definition: Definition, problem: TuningProblem, *, detached: bool = False
) -> Iterator[Rehearsal]:
    """Raises NoCopy or a shortage if it can't begin, and Disturbed if its checks are void."""
    with unobserved():
        rehearsal = Rehearsal(definition, problem, detached=detached)
    failure: BaseException | None = None
    try:
        yield rehearsal
    except BaseException as error:
        failure = error
        raise
    finally:
        fatal, interrupted = is_fatal(failure), not isinstance(failure, Exception | None)
        del failure
        try:
            if not fatal:
                with suppress(KernelError):  # of a launch that was running when we were stopped
                    problem.device.synchronize()
                rehearsal.restore_globals()
                if not interrupted:
                    rehearsal.check_unwritten()
                    if rehearsal.is_disturbed():
                        raise Disturbed
        finally:
            rehearsal.release()


def _not_to_copy(definition: Definition, problem: TuningProblem) -> set[int]:
    """A clock must see what candidates do to it, and what is only read needs no copy."""
    kept = set() if definition.is_op else {id(part.value) for part in parts_of(definition.clock)}
    if definition.writes is None:
        return kept
    arrays, values = problem.arrays + problem.held, problem.values
    written = [array for array in arrays if array.parameter in definition.writes]
    copied = {
        array.position
        for array in arrays
        if array in written or any(overlap(array.operand, each.operand) for each in written)
    }
    kept |= {id(value) for value in values if definition.is_op or is_array(value)}
    return kept - {id(values[n]) for n in copied}


def _named_arrays(
    definition: Definition, problem: TuningProblem, namespaces: list[Any]
) -> list[Operand]:
    """The host arrays that the function reaches through globals, closures and classes."""
    classes = dict.fromkeys(type(part.value) for part in parts_of(problem.values))
    clock = {id(part.value) for part in parts_of(definition.clock)}
    found: list[Operand] = []
    named = [*named_values(definition.function, classes), *map(variables_of, namespaces)]
    for part, operand in arrays_in(named, growing=True):
        if can_change(operand) and not isinstance(operand, DeviceView):
            if id(part.value) not in clock and not any(contains(f, operand) for f in found):
                found.append(operand)
    return found
