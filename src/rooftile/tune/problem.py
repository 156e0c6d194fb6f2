"""One call as the tuner sees it: its device, its arrays, and the keys that it falls on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from rooftile.ir.types import find_dtype
from rooftile.runtime import registry
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import device_of, is_array, layout_of, pinned_device
from rooftile.tune.arguments import counts_by_value, held_arrays, is_number, leaves, operand_of
from rooftile.tune.effort import Effort
from rooftile.tune.naming import describe, digest


@dataclass(frozen=True, eq=False)
class ArrayArgument:
    parameter: str
    path: str  # such as "out" or "pair.left[0]"
    operand: Operand


@dataclass(frozen=True)
class Key:
    text: str
    kind: str  # the text, less the sizes
    sizes: tuple[int, ...]


def _layout(operand: Operand) -> str:
    flags = layout_of(operand).flags
    if flags.c_contiguous:
        return ""
    if flags.f_contiguous:
        return " column-major"
    steps = {0: "0", operand.dtype.itemsize: "1"}
    pairs = zip(operand.strides, operand.shape, strict=True)
    return f" strides({', '.join(steps.get(s, 'n') if n > 1 else '-' for s, n in pairs)})"


class Problem:
    def __init__(
        self, arguments: Iterable[tuple[str, Any, bool]], own_key: tuple[Any] | None
    ) -> None:
        """`arguments`: name, value, and whether it is a Const. `own_key` replaces the sizes."""
        self.arrays: list[ArrayArgument] = []
        self.held: list[ArrayArgument] = []  # by plain objects: no part of the key
        self._own_key = own_key
        self._parts: list[tuple[str, tuple[int, ...] | None, str]] = []
        self._numbers: list[str] = []
        pinned: list[Device] = []
        for name, argument, is_const in arguments:
            if type(argument) is list and not is_const and all(map(is_number, argument)):
                self._parts.append((f"{name}: list", (len(argument),), ""))  # data, as an array is
                continue
            for path, value, constant in leaves(argument, name, is_const):
                if is_array(value):
                    operand = operand_of(value, path)
                    self.arrays.append(ArrayArgument(name, path, operand))
                    pinned += filter(None, [pinned_device(value) or pinned_device(operand)])
                    dtype = find_dtype(operand.dtype) or operand.dtype
                    self._parts.append((f"{path}: {dtype}", operand.shape, _layout(operand)))
                elif counts_by_value(value, constant):
                    self._parts.append((f"{path}={describe(value)}", None, ""))
                else:
                    self._parts.append((f"{path}: {type(value).__name__}", None, ""))
                    self._numbers += [describe(value)] if is_number(value) else []
                for where, array in held_arrays(value, path):
                    self.held.append(ArrayArgument(name, where, operand_of(array, where)))
        if pinned:
            self.device = pinned[0]
        else:
            self.device = device_of(self.arrays[0].operand) if self.arrays else registry.device()

    def key(self, effort: Effort) -> Key:
        texts, kinds, sizes = [], [], []
        for label, shape, layout in self._parts:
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
            texts = [*kinds, f"key={describe(own)}"]
            sizes = [int(v) for _, v, _ in leaves(own, "") if isinstance(v, Integral)]
        return Key(", ".join(texts), ", ".join(kinds), tuple(sizes))

    def keys(self, effort: Effort) -> list[Key]:
        """The keys that this call falls on, from the exact one to that of `effort`."""
        finer = (each for each in reversed(Effort) if each._covers(effort))
        return list(dict.fromkeys(map(self.key, finer)))

    def exact(self) -> str:
        """Equal for two calls that should launch the very same kernels."""
        layouts = []
        for array in self.arrays:
            view = layout_of(array.operand)
            layouts.append(f"{view.shape} {view.strides} {view.ctypes.data % 16}")
        return digest(self.key(Effort.FULL).text, *layouts, *self._numbers)
