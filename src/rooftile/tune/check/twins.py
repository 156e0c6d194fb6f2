"""New memory in the place of arrays, with the same strides, alignment and overlaps."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rooftile.ir.types import find_dtype, u8
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import Pinned, allocate, as_strided, layout_of, to_operand
from rooftile.runtime.tensors import torch_of
from rooftile.tune.check.regions import can_change, same_view

_PAGE = 4096
_ALIGNMENT = 256


@dataclass(eq=False)
class Twin:
    array: Any  # the caller's: a plain NumPy array or tensor, an Array or a DeviceView
    original: Operand
    operand: Operand | None = None  # writeable. None: nothing can write it, so it is not copied
    storage: Any = None  # torch's, with the offset into it
    offset: int = 0

    def view(self) -> Any:
        """A new array of the caller's kind."""
        array, operand = self.array, self.operand
        if operand is None:
            return array
        if torch_of(array):
            place = self.offset // array.element_size(), array.shape, array.stride()
            return array.new_empty(0).set_(self.storage, *place)
        if isinstance(operand, DeviceView):
            operand = replace(operand, writeable=can_change(self.original))
        else:
            operand = operand[...]
            operand.flags.writeable = can_change(self.original)
        return type(array)(operand, array._device) if isinstance(array, Pinned) else operand


def _bounds(twin: Twin) -> tuple[int, int]:
    return byte_bounds(layout_of(twin.original))


def _address_space(operand: Operand) -> Hashable:
    if isinstance(operand, np.ndarray):
        return None
    return id(operand.device if hasattr(operand.memory, "address") else operand.memory)


def blocks_of(twins: Sequence[Twin]) -> Iterator[list[Twin]]:
    """The runs of arrays whose addresses overlap, where one of them can be written."""
    spaces: dict[Hashable, list[list[Twin]]] = {}
    ends: dict[Hashable, int] = {}
    for twin in sorted((t for t in twins if 0 not in t.original.shape), key=_bounds):
        space, (low, high) = _address_space(twin.original), _bounds(twin)
        if low >= ends.get(space, 0):
            spaces.setdefault(space, []).append([])
        spaces[space][-1].append(twin)
        ends[space] = max(high, ends.get(space, 0))
    for blocks in spaces.values():
        yield from (block for block in blocks if any(can_change(t.original) for t in block))


def bytes_needed(block: list[Twin]) -> int:
    """Only the pages that hold an element are ever touched."""
    span = max(_bounds(twin)[1] for twin in block) - _bounds(block[0])[0]
    return min(span, sum(math.prod(twin.original.shape) * _PAGE for twin in block))


def _is_whole_allocation(block: list[Twin]) -> bool:
    """Whether these are all one dense view, laid out as a new array of a device would be."""
    first = block[0].original
    dense = layout_of(first).flags.c_contiguous and _bounds(block[0])[0] % _ALIGNMENT == 0
    return dense and all(same_view(first, t.original) and not torch_of(t.array) for t in block)


def place(block: list[Twin]) -> None:
    """Give each an operand, whose elements are not set."""
    first, low = block[0].original, _bounds(block[0])[0]
    if isinstance(first, DeviceView) and _is_whole_allocation(block):
        dense = allocate(first.device, first.shape, find_dtype(first.dtype) or u8)
        for twin in block:
            twin.operand = as_strided(dense, first.shape, first.strides)
        return
    size = max(_bounds(twin)[1] for twin in block) - low + _PAGE
    size += -size % 16
    memory: Operand
    storage = None
    if tensors := [twin.array for twin in block if torch_of(twin.array)]:
        flat = tensors[0].new_empty(size, dtype=torch_of(tensors[0]).uint8)
        memory, storage = to_operand(flat, "a copy"), flat.untyped_storage()
    elif isinstance(first, DeviceView):
        limit = first.device.properties.max_array_bytes or math.inf
        memory = allocate(first.device, (int(min(size, limit)),), u8)
    else:
        memory = np.empty(size, np.uint8)
    shift = (low - address_of(layout_of(memory))) % _PAGE - low
    for twin in block:
        old = twin.original
        twin.storage, twin.offset = storage, address_of(layout_of(old)) + shift
        if isinstance(memory, DeviceView):
            layout = {"shape": old.shape, "strides": old.strides, "dtype": old.dtype}
            twin.operand = replace(memory, offset=memory.offset + twin.offset, **layout)  # type: ignore[arg-type]
        else:
            twin.operand = np.ndarray(old.shape, old.dtype, memory, twin.offset, old.strides)
