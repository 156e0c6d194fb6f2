"""Runs a function for real, on stand-ins, and notes what it allocates and launches."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rooftile.runtime.array import Array
from rooftile.runtime.device import Device, DeviceView, Executable, Operand
from rooftile.runtime.lists.actions import (
    Action,
    Built,
    KernelLaunch,
    NewArray,
    PythonCall,
)
from rooftile.runtime.lists.countdown import Countdown
from rooftile.runtime.lists.description import WithAttributes
from rooftile.runtime.lists.reading import ListRules, Reading
from rooftile.runtime.operands import note_written, operand_in_this_call, pinned_device, to_operand
from rooftile.runtime.symbolic.arrays import (
    ArrayKind,
    Ints,
    MemoryBlock,
    StandIn,
    dense_strides,
)
from rooftile.runtime.symbolic.launches import BlockView
from rooftile.runtime.symbolic.numbers import pinned, value_of
from rooftile.runtime.symbolic.worksheet import ObjectSlot, Step, Symbol, Worksheet

Test = Callable[[], object]


def passes(test: Test) -> bool:
    try:
        return bool(test())
    except Exception:  # what it looked at is gone
        return False


class Recorder:
    def __init__(self, rules: ListRules) -> None:
        self.rules, self.sheet = rules, Worksheet()
        self.reading = Reading(rules, self.sheet, self.allocate)
        self.described = 0, 0  # the words and the slots that the arguments fill
        self.tests: dict[Test, None] = {}  # of Python's state
        self.countdowns: Counter[Countdown] = Counter()  # what a replay takes off each
        self.actions: list[Action] = []
        self.allocations: dict[MemoryBlock, NewArray] = {}
        self.written: dict[MemoryBlock, None] = {}  # those of the caller's tensors
        self.lasts = True  # whether later calls may repeat it
        self.had_a_turn = False  # whether the tuner has used this call already
        self.may_start_again = True  # whether an error so far has cost little, and changed nothing
        self._adopted: dict[int, Any] = {}

    def read_arguments(self, roots: Sequence[Any]) -> list[Any]:
        read = [self.reading.read(root, (at,)) for at, root in enumerate(roots)]
        self.described = len(self.sheet.words), self.sheet.slots
        self.reading.add_matches()
        return read

    def read_item(self, items: ObjectSlot, index: int, x: Any, place: Hashable) -> Any:
        """Stand-ins for `x`, which a replay finds in the tuple that the slot holds."""
        sheet = self.sheet
        word, slot = len(sheet.words), sheet.slots
        read = self.reading.read(x, (place,))
        sheet.add(Step.DESCRIBE, items.number, index, word, len(sheet.words), slot, sheet.slots)
        self.reading.add_matches()
        return read

    def adopt(self, x: Any) -> Any:
        """Stand-ins for an object that the list keeps, and looks at again in each replay."""
        if id(x) not in self._adopted:
            items = self.sheet.call(tuple, (x,))
            self._adopted[id(x)] = self.read_item(items, 0, x, ("kept", len(self._adopted)))
        return self._adopted[id(x)]

    def require(self, test: Test) -> None:
        """The list applies only while `test()` is true."""
        self.tests[test] = None

    def require_trace(self, fresh: Test, *, reads_arrays: bool) -> None:
        """The same, for the test that a kernel's trace would still come out as it did."""
        self.require(fresh)

    def allocate(self, kind: ArrayKind, shape: Ints, dtype: np.dtype[Any]) -> StandIn:
        array = kind.empty(tuple(map(value_of, shape)), dtype)
        operand = to_operand(array, "a new array")
        if 0 in shape:
            shape, strides = tuple(map(pinned, shape)), operand.strides
        else:
            strides = dense_strides(shape, dtype.itemsize)
        device = pinned_device(array) or pinned_device(operand)
        block = MemoryBlock(kind, device, self.allocate, self.sheet.word(0, varies=True))
        if isinstance(operand, DeviceView):
            block.misalignment = operand.offset % 16
        self.allocations[block] = NewArray(block, shape, dtype)
        return StandIn(block, array, operand, shape, strides, True)

    def launch(
        self, device: Device, run: Executable, grid: Ints, values: list[Any], writes: Sequence[int]
    ) -> tuple[tuple[int, ...], list[Operand | Any]]:
        """Note a launch, and give its grid and values in this call."""
        noted, now = list(values), list(values)
        for at, x in enumerate(values):
            if type(x) is StandIn:
                noted[at], now[at] = BlockView.of(x), operand_in_this_call(x)
                if x.block.counts_writes and at in writes and x.block not in self.written:
                    self.written[x.block] = None
                    note_written(x.array)
            elif isinstance(x, Symbol):
                now[at] = x.value
        self.actions.append(KernelLaunch(device, run, grid, noted))
        return tuple(map(value_of, grid)), now

    def launch_arguments(self, x: Any) -> Any:
        """`x` with real numbers and operands in place of its stand-ins, as the tuner takes it."""
        if type(x) is StandIn:
            operand, device = operand_in_this_call(x), x.block.device
            return Array(operand, device) if device and device.simulated else operand
        if (container := Recorder.container(self, x)) is None:
            return value_of(x)
        function, items = container
        parts = tuple([self.launch_arguments(item) for item in items])
        return function(*parts) if function else parts

    def forget_since(self, count: int) -> None:
        """Drop the later actions, whose effects have been undone or will be overwritten."""
        del self.actions[count:]

    def note_call(self, call: Built) -> PythonCall:
        self.actions.append(action := PythonCall(call, self.sheet.slot(), []))
        return action

    def built(self, x: Any, done: dict[int, Any] | None = None) -> tuple[Any, Any]:
        """How a replay makes `x` for Python code, and what it is in this call."""
        done = {} if done is None else done
        if isinstance(x, Symbol):
            return x, x.value
        if given := self.reading.rebuilt.get(id(x)):
            return given[0], given[1]
        if id(x) in done:
            return done[id(x)][0], done[id(x)][1]
        if type(x) is StandIn:
            done[id(x)] = BlockView.of(x), array_in_this_call(x), x
        elif (container := self.container(x)) is None:
            return self.kept(x), x
        else:
            function, items = container
            pairs = [self.built(item, done) for item in items]
            parts, now = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            done[id(x)] = Built(function, parts), function(*now) if function else tuple(now), x
        return done[id(x)][0], done[id(x)][1]

    def container(self, x: Any) -> tuple[Callable[..., Any] | None, Sequence[Any]] | None:
        """The function that makes an object like `x`, and its arguments. None for a constant."""
        if type(x) is tuple:
            return None, x
        if hasattr(type(x), "_rooftile_struct"):
            names = [field.name for field in dataclasses.fields(x)]
            return WithAttributes(type(x), names), [getattr(x, name) for name in names]
        return None

    def kept(self, x: Any) -> Any:
        """What a replay passes for an object that holds no stand-in."""
        return x

    def finish(self) -> None:
        """Called once the result has been built, and before the list is."""


def array_in_this_call(x: StandIn) -> Any:
    """As the caller's kind of array."""
    if x.is_whole:
        return x.array
    layout = tuple(map(value_of, x.shape)), tuple(map(value_of, x.strides)), value_of(x.offset)
    view = x.kind.view(x.array, *layout)
    return view[()] if x.is_number else view
