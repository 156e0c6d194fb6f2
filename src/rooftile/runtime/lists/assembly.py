"""Turns a finished recording into a launch list.

A list is a tuple: its code, as bytes, and then its constants. The code is words:

| Part | Words |
|---|---|
| Header | how many words and slots the arguments fill, and how many of each there are in all |
| Bounds | the least value of each word, and then the greatest |
| Values | each word as it was in the recording. Those of constants stay so |
| Steps | guards, allocations, launches and the result, in that order |
"""

from __future__ import annotations

import itertools
import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rooftile.runtime.device import Device
from rooftile.runtime.lists import planning
from rooftile.runtime.lists.actions import Action, Built, KernelLaunch, NewArray
from rooftile.runtime.lists.recorder import Recorder, Test
from rooftile.runtime.operands import note_written, to_operand, view_of
from rooftile.runtime.outputs import Tensors
from rooftile.runtime.symbolic.arrays import MemoryBlock
from rooftile.runtime.symbolic.launches import BlockView
from rooftile.runtime.symbolic.numbers import word_of
from rooftile.runtime.symbolic.worksheet import ObjectSlot, Step
from rooftile.runtime.tensors import write_counter


class LaunchList(NamedTuple):
    native: tuple[Any, ...]  # the interpreter reads this field
    words: int
    slots: int
    tests: frozenset[Test]

    def described_bounds(self) -> tuple[list[int], list[int]]:
        """The least and the greatest values of the words that describe the arguments."""
        code = memoryview(self.native[0]).cast("q")
        count, bounds = code[0], code[4:]
        return bounds[:count].tolist(), bounds[self.words :][:count].tolist()


def assemble(recorder: Recorder, result: Any, spares: planning.SpareMemory) -> LaunchList:
    """`result` is from `Recorder.built`."""
    _Assembler(recorder, spares).add_steps(result)
    sheet = recorder.sheet
    sizes = len(sheet.words), sheet.slots
    words = [*recorder.described, *sizes, *sheet.least, *sheet.greatest, *sheet.words]
    words += sheet.guards + sheet.steps
    native = array("q", words).tobytes(), *sheet.constants[1:], recorder.reading.held
    tests = *recorder.tests, *(countdown.goes_on for countdown in recorder.countdowns)
    return LaunchList(native, *sizes, frozenset(tests))


class _Run(NamedTuple):
    """Neighbouring launches on one device, or with no device calls of Python."""

    device: Device | None
    is_native: bool
    places: list[int]


def _runs_of(actions: Sequence[Action]) -> list[_Run]:
    devices = [action.device if type(action) is KernelLaunch else None for action in actions]
    return [
        _Run(device, bool(device and device._launches_natively), list(places))
        for device, places in itertools.groupby(range(len(actions)), devices.__getitem__)
    ]


class _Assembler:
    def __init__(self, recorder: Recorder, spares: planning.SpareMemory) -> None:
        self._recorder, self._sheet, self._spares = recorder, recorder.sheet, spares
        self._committed = False
        self._made: dict[int, object] = {}

    def add_steps(self, result: Any) -> None:
        recorder, sheet, actions = self._recorder, self._sheet, self._recorder.actions
        runs = _runs_of(actions)
        for run in runs:
            for at in run.places:
                action = actions[at]
                parts = action.values if isinstance(action, KernelLaunch) else [action.call]
                self._note_uses(parts, at, as_object=not run.is_native)
        self._note_uses([result], len(actions), as_object=True)
        used = [each for each in recorder.allocations.values() if each.first_use >= 0]

        sheet.steps = []
        for test in recorder.tests:
            sheet.call(test, step=Step.TEST)
        for countdown, count in recorder.countdowns.items():
            sheet.constant(countdown)
            sheet.add(Step.COUNT, countdown.address, count)
            countdown.note_list(len(actions))
        first_of = {at: run.places[0] for run in runs if run.is_native for at in run.places}
        pieces = self._place_all(used, first_of)
        # Where Python runs between launches, an array lives only from its first use to its last.
        starting, ending = defaultdict(list), defaultdict(list)
        first_python = next((run.places[0] for run in runs if not run.is_native), len(actions))
        for each in used:
            if each.is_object and each.first_use <= first_python:
                self._allocate(each)
            elif each.is_object:
                starting[first_of.get(each.first_use, each.first_use)].append(each)
            ending[each.last_use].append(each.block)
        sheet.add(Step.COMMIT)
        self._committed = True
        self._note_writes()

        for device, is_native, places in runs:
            if device and not is_native and len(places) > 1:
                sheet.call(device._expect_launches, len(places))
            for at in places:
                for each in starting.get(at, ()):
                    self._allocate(each)
                if not is_native:
                    self._run_in_python(actions[at], ending[at])
            if device and is_native:
                launches = [actions[at] for at in places]
                device._add_launches(sheet, launches, as_graph=recorder.rules.as_graph)
        for each in starting.get(len(actions), ()):
            self._allocate(each)
        for give, piece in pieces:
            sheet.call(give, piece)
        sheet.add(Step.RETURN, sheet.argument(self._object(result)))

    def _note_uses(self, parts: list[Any], at: int, *, as_object: bool) -> None:
        for part in parts:
            if type(part) is Built:
                self._note_uses(part.parts, at, as_object=True)
            elif type(part) is BlockView and (used := self._recorder.allocations.get(part.block)):
                used.first_use = at if used.first_use < 0 else used.first_use
                used.last_use, used.is_object = at, used.is_object or as_object

    def _place_all(
        self, used: list[NewArray], first_of: dict[int, int]
    ) -> list[tuple[Callable[..., None], ObjectSlot]]:
        """Gives each piece of memory, after the function that takes it back."""
        groups: defaultdict[Device | None, list[NewArray]] = defaultdict(list)
        for each in sorted(used, key=operator.attrgetter("first_use")):
            gpu = device if (device := each.block.device) and not device.on_host else None
            # A GPU follows a fault through a temporary only within one step.
            each.is_object |= bool(gpu) and first_of.get(each.first_use) != first_of.get(
                each.last_use
            )
            if not each.is_object:
                groups[gpu].append(each)
        give, give_on = self._spares.give, self._spares.give_on
        return [(give_on if gpu else give, self._place(groups[gpu], gpu)) for gpu in groups]

    def _place(self, temporaries: list[NewArray], gpu: Device | None) -> ObjectSlot:
        sheet = self._sheet
        offsets, size = planning.offsets(temporaries, planning.GPU_LINE if gpu else planning.LINE)
        if gpu:
            memory = sheet.call(self._spares.take_on, gpu, temporaries[0].block.kind, size)
        else:
            memory = sheet.call(self._spares.take, size)
        sheet.add(Step.ADDRESS, start := sheet.word(0, varies=True), memory.number)
        for each, offset in zip(temporaries, offsets, strict=True):
            sheet.add(Step.ADD, each.block.address, start, word_of(sheet, offset))
            each.block.within = memory
        return memory

    def _allocate(self, new: NewArray) -> None:
        """Before the commit, a failure leads to the Python path, which says what went wrong."""
        sheet, block, kind = self._sheet, new.block, new.block.kind
        if not self._committed and kind.add_allocation(sheet, block, new.shape, new.dtype):
            return
        block.array = sheet.call(kind.empty, sheet.tuple_of(new.shape), new.dtype)
        if block.device is None or block.device.on_host or block.device._launches_natively:
            sheet.add(Step.ADDRESS, block.address, self._operand(block).number)

    def _note_writes(self) -> None:
        own = []
        for block in self._recorder.written:
            if isinstance(block.kind, Tensors):
                own.append(block.array)
                count = write_counter(block.kind.torch._C)
            else:
                self._sheet.call(note_written, block.array)
        if own:
            self._sheet.call(count, self._sheet.tuple_of(own))

    def _run_in_python(self, action: Action, finished: list[MemoryBlock]) -> None:
        sheet = self._sheet
        spent: list[ObjectSlot] = []
        if isinstance(action, KernelLaunch):
            values = [self._launch_value(x, spent) for x in action.values]
            sheet.call(action.run, sheet.tuple_of(action.grid), *values)
        else:
            first = sheet.slots
            arguments = [sheet.argument(self._object(x)) for x in action.call.parts]
            function = sheet.argument(action.call.function)
            sheet.add(Step.CALL, action.result.number, function, *arguments)
            sheet.steps += action.steps
            spent = [ObjectSlot(number) for number in range(first, sheet.slots)]
            self._made.clear()
        for slot in (*spent, *(s for block in finished for s in (block.array, block.operand))):
            if slot is not None:
                sheet.add(Step.DROP, slot.number)

    def _operand(self, block: MemoryBlock) -> ObjectSlot:
        if block.operand is None:
            block.operand = self._sheet.call(to_operand, block.array, "an array")
        return block.operand

    def _layout(self, view: BlockView) -> tuple[object, ...]:
        return self._sheet.tuple_of(view.shape), self._sheet.tuple_of(view.strides), view.offset

    def _launch_value(self, x: Any, spent: list[ObjectSlot]) -> object:
        if type(x) is not BlockView:
            return x
        if x.is_whole:
            return self._operand(x.block)
        spent.append(
            self._sheet.call(view_of, self._operand(x.block), *self._layout(x), x.as_parts)
        )
        return spent[-1]

    def _object(self, x: Any) -> object:
        """As an argument of a step. What was one object in the recording is one in a replay."""
        if type(x) not in (Built, BlockView):
            return x
        if id(x) not in self._made:
            self._made[id(x)] = self._array(x) if type(x) is BlockView else self._container(x)
        return self._made[id(x)]

    def _container(self, x: Built) -> object:
        parts = [self._object(part) for part in x.parts]
        return self._sheet.call(x.function, *parts) if x.function else self._sheet.tuple_of(parts)

    def _array(self, x: BlockView) -> object:
        if x.is_whole:
            return x.block.array
        view = self._sheet.call(x.kind.view, x.block.array, *self._layout(x))
        return self._sheet.call(operator.getitem, view, ()) if x.is_number else view
