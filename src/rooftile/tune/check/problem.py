"""One call as the tuner sees it: its device, its arrays, and the keys that it falls on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from rooftile.ir.types import find_dtype
from rooftile.runtime import registry
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import device_of, is_array, layout_of, pinned_device
from rooftile.runtime.overlap import overlap
from rooftile.runtime.store.keys import unqualified
from rooftile.tune.check.regions import same_view
from rooftile.tune.effort import Effort
from rooftile.tune.keys.arguments import counts_by_value, is_number, leaves, operand_of
from rooftile.tune.keys.definition import Definition
from rooftile.tune.keys.naming import describe, digest
from rooftile.tune.keys.reach import arrays_in


@dataclass(frozen=True, eq=False)
class ArrayArgument:
    position: int
    parameter: str
    within: str  # such as "" or ".left[0]"
    operand: Operand

    @property
    def path(self) -> str:
        return self.parameter + self.within

    @property
    def place(self) -> str:
        """Its path as it is stored."""
        return digest(f"#{self.position}{self.within}")


@dataclass(frozen=True)
class Key:
    text: str
    kind: str  # the text, less the sizes
    sizes: tuple[int, ...]


class _Part(NamedTuple):
    """A piece of a key."""

    position: int
    label: str  # what follows the parameter's name
    shape: tuple[int, ...] | None = None
    layout: str = ""


def _layout(operand: Operand) -> str:
    flags = layout_of(operand).flags
    if flags.c_contiguous:
        return ""
    if flags.f_contiguous:
        return " column-major"
    steps = {0: "0", operand.dtype.itemsize: "1"}
    pairs = zip(operand.strides, operand.shape, strict=True)
    return f" strides({', '.join(steps.get(s, 'n') if n > 1 else '-' for s, n in pairs)})"


class TuningProblem:
    def __init__(self, definition: Definition, values: tuple[Any, ...]) -> None:
        self.values = values
        self.arrays: list[ArrayArgument] = []
        self.held: list[ArrayArgument] = []  # by plain objects: no part of the key
        self._names = [parameter.name for parameter in definition.parameters.arguments]
        self._portable = definition.id is not None
        self._own_key = (definition.key(*values),) if definition.key else None
        self._parts: list[_Part] = []
        self._numbers: list[str] = []
        self._pinned: list[Device] = []
        self._pinned_within: list[Device] = []
        for n, (argument, is_const) in enumerate(zip(values, definition.constants, strict=True)):
            if type(argument) is list and not is_const and all(map(is_number, argument)):
                self._parts.append(_Part(n, ": list", (len(argument),)))  # data, as an array is
            else:
                for leaf in leaves(argument, "", is_const):
                    self._add(n, *leaf, search=not definition.is_op)
        if pinned := self._pinned or ([] if self.arrays else self._pinned_within):
            self.device = pinned[0]
        else:
            self.device = device_of(self.arrays[0].operand) if self.arrays else registry.device()

    def _add(self, n: int, path: str, value: Any, constant: bool, *, search: bool) -> None:
        name = self._names[n]
        if is_array(value):
            operand = operand_of(value, name + path)
            self.arrays.append(ArrayArgument(n, name, path, operand))
            self._pinned += filter(None, [pinned_device(value) or pinned_device(operand)])
            dtype = find_dtype(operand.dtype) or operand.dtype
            self._parts.append(_Part(n, f"{path}: {dtype}", operand.shape, _layout(operand)))
            return
        if counts_by_value(value, constant):
            self._parts.append(_Part(n, f"{path}={describe(value)}"))
        else:
            self._parts.append(_Part(n, f"{path}: {type(value).__name__}"))
            self._numbers += [describe(value)] if is_number(value) else []
        for part, operand in arrays_in(value) if search else ():
            self.held.append(ArrayArgument(n, name, path + part.path, operand))
            self._pinned_within += filter(None, [pinned_device(operand)])

    def is_aliased(self, array: ArrayArgument) -> bool:
        return any(
            each is not array and overlap(each.operand, array.operand) for each in self.arrays
        )

    def name_of(self, operand: Operand) -> str:
        arrays = (*self.arrays, *self.held)
        return next((a.path for a in arrays if same_view(a.operand, operand)), "an array")

    @cached_property
    def _stored_parts(self) -> list[_Part]:
        """With a `name`, nothing in them depends on the names of parameters, classes or modules."""
        if not self._portable:
            return self._shown_parts()
        return [
            part._replace(label=f"#{part.position}{unqualified(part.label)}")
            for part in self._parts
            if part.label != ": NoneType"
        ]

    def _shown_parts(self) -> list[_Part]:
        return [
            part._replace(label=self._names[part.position] + part.label) for part in self._parts
        ]

    def key(self, effort: Effort, *, shown: bool = False) -> Key:
        texts, kinds, sizes = [], [], []
        for _, label, shape, layout in self._shown_parts() if shown else self._stored_parts:
            if shape is None:
                texts.append(label)
                kinds.append(label)
                continue
            kinds.append(f"{label}[{', '.join('·' * len(shape))}]{layout}")
            rounded = [effort._bucket(size) for size in shape]
            texts.append(f"{label}{rounded}{layout}")
            sizes += rounded
        if self._own_key is not None:
            (own,) = self._own_key
            text = unqualified(describe(own)) if self._portable and not shown else describe(own)
            texts = [*kinds, f"key={text}"]
            sizes = [int(v) for _, v, _ in leaves(own, "") if isinstance(v, Integral)]
        return Key(", ".join(texts), ", ".join(kinds), tuple(sizes))

    def keys(self, effort: Effort) -> list[Key]:
        """The keys that this call falls on, from the exact one to that of `effort`."""
        finer = (each for each in reversed(Effort) if each._covers(effort))
        return list(dict.fromkeys(map(self.key, finer)))

    @cached_property
    def exact(self) -> str:
        """Equal for two calls that should launch the very same kernels."""
        layouts = []
        for array in self.arrays:
            view = layout_of(array.operand)
            layouts.append(f"{view.shape} {view.strides} {address_of(view) % 16}")
        return digest(self.key(Effort.FULL).text, *layouts, *self._numbers)
