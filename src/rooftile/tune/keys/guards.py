"""Makes the key of a call into the guards of a launch list."""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from rooftile.ir.types import DType
from rooftile.runtime.lists.reading import ListRules, Match
from rooftile.runtime.operands import is_array
from rooftile.runtime.symbolic.arrays import StandIn, is_dense
from rooftile.runtime.symbolic.numbers import pinned
from rooftile.tune.effort import Effort
from rooftile.tune.keys import arguments
from rooftile.tune.keys.definition import Definition


def _has_key(read: Callable[[Any], object], key: object, x: Any) -> bool:
    return read(x) == key


class ChoiceRules(ListRules):
    """For the list of a tuned function, which gives only the config. Each shape is tried anew."""

    numbers_vary = True
    sizes_vary = False

    def __init__(self) -> None:
        super().__init__()
        self.constants: set[int] = set()  # the ids of the objects that count by value in this call

    def check_array(self, x: Any) -> None:
        """Unlike a kernel, a host function may take a NumPy array of any dtype."""

    def match(self, x: Any) -> Match | None:
        read = arguments.exact if id(x) in self.constants else arguments.raw
        if (key := read(x)) is type(x):
            return None
        lasting = isinstance(x, str | Enum | type | np.dtype | DType)
        lasting |= type(x) is FunctionType and not x.__closure__
        return Match(partial(_has_key, read, key), x if lasting else None)


def constant_leaves(definition: Definition, values: tuple[Any, ...]) -> list[Any]:
    pairs = zip(values, definition.constants, strict=False)
    found = (leaf for value, constant in pairs for leaf in arguments.leaves(value, "", constant))
    return [leaf for _, leaf, constant in found if constant and not is_array(leaf)]


def guard_constants(definition: Definition, values: tuple[Any, ...]) -> None:
    for leaf in constant_leaves(definition, values):
        pinned(leaf)


def guard_key(definition: Definition, values: tuple[Any, ...], effort: Effort) -> None:
    """Whatever the stored key takes from the stand-ins among `values`, and what configs do."""
    for value, is_const in zip(values, definition.constants, strict=True):
        for _, leaf, constant in arguments.leaves(value, "", is_const):
            if type(leaf) is StandIn:
                _guard_layout(leaf)
                for extent in leaf.shape:
                    if type(extent) is not int:
                        pinned(effort._bucket(extent))
            elif constant:
                pinned(leaf)


def _guard_layout(x: StandIn) -> None:
    """The same questions as `problem._layout` asks."""
    shape, strides, size = x.shape, x.strides, x.itemsize
    if not is_dense(shape, strides, size) and not is_dense(shape[::-1], strides[::-1], size):
        _ = [
            n > 1 and stride in (0, size) and stride == 0
            for n, stride in zip(shape, strides, strict=True)
        ]


def environment_test() -> Callable[[], bool]:
    """Whether the two variables that tuning reads at each call are still as they are now.

    `os.environ.get` costs a microsecond. CPython's dict behind it sees the same changes free.
    """
    environment: Any = os.environ
    read = getattr(environment, "_data", environment).get  # a test may have put a dict there
    encode = getattr(environment, "encodekey", str)
    effort, folder = encode("ROOFTILE_TUNE_EFFORT"), encode("ROOFTILE_CACHE_DIR")
    effort_now, folder_now = read(effort), read(folder)
    return lambda: read(effort) == effort_now and read(folder) == folder_now
