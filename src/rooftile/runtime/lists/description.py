"""A call's arguments as words. The native interpreter writes the very same ones.

Each object gives the address of its type, and then:

| Form | Words | Slots |
|---|---|---|
| NOTHING | | |
| FLAG | 0 or 1 | |
| INT | whether it is 2**63 or more, and its low 64 bits | |
| FLOAT | its bits as a double | |
| TUPLE, DICT | its length, and then each item, or each key and value | |
| PARTS | those of the tuple or dict that a function takes from it | itself |
| NDARRAY, ARRAY, TENSOR, FOREIGN | `array_words` | itself, and what keeps its memory alive |
| OTHER | | itself, which a step of the list matches |
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import fields
from enum import IntEnum
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np

from rooftile.ir.types import find_dtype
from rooftile.runtime import dlpack, tensors, torch_access
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import DeviceView
from rooftile.runtime.operands import WRITEABLE, Pinned, is_array, to_operand

MOST_WORDS = 1 << 16  # in the description of a call
ALIGNED = 0x100  # NumPy's flag


class ArgumentForm(IntEnum):
    OTHER = 0
    NOTHING = 1
    FLAG = 2
    INT = 3
    FLOAT = 4
    TUPLE = 5
    DICT = 6
    PARTS = 7
    NDARRAY = 8
    ARRAY = 9
    TENSOR = 10
    FOREIGN = 11


class Handling(NamedTuple):
    """How the objects of one type are described. The interpreter reads the first two."""

    form: int
    helper: Any = None  # for PARTS, the function. For TENSOR, the address of torch's table
    rebuild: Callable[[Any, Any], Any] | None = None  # from the object, and its new parts


class Undescribable(Exception):
    """No list can serve this call, so it takes the Python path."""


class WithAttributes:
    """Makes an object from its attributes' values, and runs no Python code of its class."""

    def __init__(self, cls: type, names: list[str]) -> None:
        makers = (vars(base).get("__new__") for base in cls.__mro__)
        self._new = next(new for new in makers if isinstance(new, BuiltinFunctionType))
        self._cls, self._names = cls, names

    def __call__(self, *values: Any) -> Any:
        made = self._new(self._cls)
        for name, value in zip(self._names, values, strict=True):
            object.__setattr__(made, name, value)
        return made


def _named(names: list[str], x: Any) -> dict[str, Any]:
    return {name: getattr(x, name) for name in names}


def handling_of(x: Any) -> Handling:
    cls = type(x)
    if x is None:
        return Handling(ArgumentForm.NOTHING)
    if cls in (bool, np.bool_):
        return Handling(ArgumentForm.FLAG)
    dtype = find_dtype(x.dtype) if isinstance(x, np.generic) else None
    if cls is int or (dtype and dtype.is_int):
        return Handling(ArgumentForm.INT)
    if cls is float or (dtype and dtype.is_float):
        return Handling(ArgumentForm.FLOAT)
    if cls is complex or dtype:
        return Handling(ArgumentForm.PARTS, operator.attrgetter("real", "imag"))
    if cls is tuple or (
        isinstance(x, tuple) and hasattr(cls, "_make") and not hasattr(x, "__dict__")
    ):
        return Handling(
            ArgumentForm.TUPLE, None, lambda like, items: tuple.__new__(type(like), items)
        )
    if isinstance(x, tuple) and cls.__module__ == "torch":  # a `torch.Size`, which holds only ints
        return Handling(ArgumentForm.TUPLE, None, lambda like, items: tuple(items))
    if cls is list:
        return Handling(ArgumentForm.PARTS, tuple, lambda like, items: list(items))
    if cls is dict:
        return Handling(ArgumentForm.DICT)
    if hasattr(cls, "_rooftile_struct"):
        slotted = not hasattr(x, "__dict__")
        parts = partial(_named, [field.name for field in fields(x)]) if slotted else vars
        return Handling(
            ArgumentForm.PARTS, parts, lambda _, new: WithAttributes(cls, [*new])(*new.values())
        )
    if cls is np.ndarray:
        return Handling(ArgumentForm.NDARRAY)
    if isinstance(x, Pinned):
        return Handling(ArgumentForm.ARRAY)
    if (torch := tensors.torch_of(x)) and cls in tensors.PLAIN:
        if access := torch_access.find(torch, x):
            return Handling(ArgumentForm.TENSOR, access.address)
    return Handling(
        ArgumentForm.FOREIGN if is_array(x) and cls is not bytes else ArgumentForm.OTHER
    )


def array_words(x: Any) -> tuple[Any, ...]:
    """An array's operand, and then its words. Those end with its address, extents and strides."""
    operand = np.asarray(x) if isinstance(x, np.ndarray) else to_operand(x, "an argument")
    dtype, sizes = operand.dtype, (*operand.shape, *operand.strides)
    rank = len(sizes) // 2
    if isinstance(operand, DeviceView):
        memory, offset = operand.memory, operand.offset
        address = getattr(memory, "address", 0) + offset
    else:
        address = address_of(operand)
    if torch := tensors.PLAIN.get(type(x)):
        on_a_gpu = isinstance(operand, DeviceView)
        place = address % 16 | x.get_device() + 1 << 8 if on_a_gpu else address % dtype.itemsize
        head = tensors.is_watching(torch), dlpack.type_word(dtype), place
        return operand, *head, rank, address, *sizes
    if isinstance(operand, DeviceView):
        identity = 0 if hasattr(memory, "address") else id(memory)
        kind = id(operand.device), operand.writeable, _lends(x), id(dtype.type), offset % 16
        return operand, *kind, rank, identity, address, *sizes
    flags = operand.flags.num & (WRITEABLE | ALIGNED)
    words = id(dtype.type), dtype.itemsize << 8 | ord(dtype.byteorder), flags, rank, address, *sizes
    return (
        (operand, id(x._device), _lends(x), *words) if isinstance(x, Pinned) else (operand, *words)
    )


def _lends(x: Any) -> bool:
    return isinstance(x, Pinned) and x._lender is not None
