"""Deep copies of a call's arguments, for candidates to run on.

`pickle` copies the objects, in memory. It is kept from the arrays, which get twins, and from what
is stateless, which is shared.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Collection, Sequence
from operator import getitem
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from rooftile.language.watching.constants import attributes_of
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import DeviceView
from rooftile.runtime.operands import Pinned, is_array, layout_of
from rooftile.runtime.overlap import overlap
from rooftile.runtime.tensors import torch_of
from rooftile.tune.check.twins import Twin
from rooftile.tune.failures import interruptible, is_shortage
from rooftile.tune.keys.reach import PLAIN, has_own_attributes, is_stateless, readable_operand

_CONTAINERS = (tuple, list, dict)


class NoCopy(Exception):
    """Why the arguments can't be copied."""


class _Shared:
    def __init__(self, value: Any) -> None:
        self.value = value


def _is_bare_array(value: Any) -> bool:
    """Whether it is nothing but a view of memory."""
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if torch := torch_of(value):
        plain = type(value) is torch.Tensor and not value.requires_grad
        return plain and value.grad is None and not vars(value)
    return isinstance(value, Pinned | DeviceView)


def _tensor(kind: Any, bare: Any, requires_grad: bool, grad: Any) -> Any:
    tensor = torch_of(bare).Tensor._make_subclass(kind, bare, requires_grad)
    tensor.grad = grad
    return tensor


def _view_as(array: np.ndarray[Any, Any], kind: Any) -> Any:
    return array.view(kind)


def _function(like: FunctionType, cells: Any, defaults: Any, keywords: Any) -> FunctionType:
    made = FunctionType(like.__code__, like.__globals__, like.__name__, defaults, cells)
    made.__kwdefaults__, made.__qualname__ = keywords, like.__qualname__
    made.__module__ = like.__module__
    return made


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


class _Writer(pickle.Pickler):
    def __init__(self, value: Any, shared: Collection[int]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.outside: list[Any] = []  # what the pickle refers to: twins, and shared values
        self.foreign: list[Any] = []  # arrays of other kinds, which copy themselves
        self.has_objects = False
        self.instances: dict[int, Any] = {}
        self._shared, self._numbers = shared, dict[int, tuple[int, Any]]()
        self.dump(value)
        self.clear_memo()
        self.data = self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in PLAIN:
            return None
        if id(value) not in self._numbers:
            if type(value) is _Shared:
                outside = value.value
            elif id(value) in self._shared or is_stateless(value):
                outside = value
            elif _is_bare_array(value) and (operand := readable_operand(value)) is not None:
                outside = Twin(value, operand)
            else:
                self.has_objects |= type(value) not in _CONTAINERS
                return None
            self._numbers[id(value)] = len(self.outside), value
            self.outside.append(outside)
        return self._numbers[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if torch_of(value) and readable_operand(value) is not None:
            grad = value.grad if value.is_leaf else None
            made = _tensor, (kind, value.detach().data, value.requires_grad, grad)
            return *made, vars(value), None, None, _set_attributes
        if isinstance(value, np.ndarray) and kind is not np.ndarray and not value.dtype.hasobject:
            own = None if isinstance(value, np.memmap) else getattr(value, "__dict__", None)
            return _view_as, (np.asarray(value), kind), own, None, None, _set_attributes
        if isinstance(value, np.void):
            return getitem, (np.asarray(value), ())
        if kind is memoryview:
            return memoryview, (np.asarray(value),)
        if kind is FunctionType:
            held = _Shared(value), value.__closure__, value.__defaults__, value.__kwdefaults__
            return _function, held, vars(value), None, None, _set_attributes
        if kind is CellType:
            return CellType, (), (value.cell_contents,), None, None, _fill_cell
        if kind is MethodType:
            return MethodType, (value.__func__, value.__self__)
        if kind is BuiltinFunctionType:
            return getattr, (value.__self__, value.__name__)
        if kind is MappingProxyType:
            return MappingProxyType, (dict(value),)
        if hasattr(kind, "__del__"):  # a copy would release what the original still uses
            raise TypeError(f"a {kind.__name__} holds a resource")
        if is_array(value) and not any(map(is_array, attributes_of(value).values())):
            self.foreign.append(value)
        if has_own_attributes(value) and attributes_of(value):
            self.instances[id(value)] = value
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, outside: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside

    def persistent_load(self, number: int) -> Any:
        return self._outside[number]


class Copies:
    """`values` holds the copies, once the twins have been placed and `renew` has been called."""

    def __init__(self, values: tuple[Any, ...], shared: Collection[int]) -> None:
        """`shared`: the ids of objects that are not to be copied."""
        self._shared = shared
        try:
            with interruptible():
                written = _Writer(values, shared)
        except Exception as error:
            if is_shortage(error):
                raise
            raise NoCopy(str(error)) from None
        self._data, self._outside = written.data, written.outside
        self.has_objects, self._originals = written.has_objects, written.instances
        self.twins = [each for each in self._outside if type(each) is Twin]
        for array in written.foreign:
            operand = readable_operand(array)
            if operand is not None and any(overlap(operand, t.original) for t in self.twins):
                raise NoCopy(f"a {type(array).__name__} shares memory with another array")
        self.values: tuple[Any, ...] = ()
        self._state: object = None

    def renew(self) -> None:
        """Fresh objects. The twins' elements stay as they are."""
        outside = [each.view() if type(each) is Twin else each for each in self._outside]
        try:
            with interruptible():
                self.values = _Reader(self._data, outside).load()
                if self._originals:  # a singleton, or an entry of a registry, unpickles as itself
                    made = _Writer(self.values, self._shared).instances
                    for same in (made[n] for n in made.keys() & self._originals.keys()):
                        raise TypeError(f"the copy of a {type(same).__name__} is the same object")
                    self._originals = {}
        except Exception as error:
            if is_shortage(error):
                raise
            raise NoCopy(str(error)) from None
        self._state = None

    def remember(self) -> None:
        self._state = self._state or self._describe()

    def changed(self) -> bool:
        """Since `remember`, and apart from the twins' elements."""
        return self._describe() != self._state

    def _describe(self) -> object:
        try:
            with interruptible():
                written = _Writer(self.values, self._shared)
        except Exception:
            return object()
        layouts = (layout_of(each.original) for each in written.outside if type(each) is Twin)
        return written.data, [(address_of(each), each.shape) for each in layouts]
