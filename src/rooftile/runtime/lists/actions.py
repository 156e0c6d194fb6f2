"""What a recording did, in the order in which a replay must do it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rooftile.runtime.device import Device, Executable
from rooftile.runtime.symbolic.arrays import Ints, MemoryBlock
from rooftile.runtime.symbolic.worksheet import ObjectSlot


@dataclass(eq=False, slots=True)
class NewArray:
    block: MemoryBlock
    shape: Ints
    dtype: np.dtype[Any]
    first_use: int = -1  # among the actions. Assembly finds these three
    last_use: int = -1
    is_object: bool = False  # whether Python code will see it, and may keep it


class KernelLaunch(NamedTuple):
    device: Device
    run: Executable
    grid: Ints
    values: list[Any]  # a BlockView for each array


class Built(NamedTuple):
    """The object that `function(*parts)` makes. Parts may be Built, BlockViews and Symbols."""

    function: Callable[..., Any] | None  # None makes a tuple
    parts: list[Any]


class PythonCall(NamedTuple):
    call: Built
    result: ObjectSlot
    steps: list[int]  # that take its result apart


Action: TypeAlias = KernelLaunch | PythonCall
