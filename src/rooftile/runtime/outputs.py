"""New arrays and views, of the kind that a caller passed."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooftile.ir.types import DType, find_dtype
from rooftile.runtime import tensors, torch_access
from rooftile.runtime.array import Array
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.operands import Pinned, allocate, as_strided, no_room, to_operand
from rooftile.runtime.symbolic.arrays import (
    ArrayKind,
    Disguised,
    Ints,
    MemoryBlock,
    StandIn,
    dense_strides,
)
from rooftile.runtime.symbolic.numbers import word_of
from rooftile.runtime.symbolic.worksheet import Step, Worksheet


def _element(dtype: np.dtype[Any]) -> DType:
    element = find_dtype(dtype)
    assert element is not None
    return element


class NumpyArrays:
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        try:
            return np.empty(shape, dtype)
        except (MemoryError, ValueError) as error:  # a ValueError: past the address space
            raise no_room("cpu", shape, _element(dtype)) from error

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
        return as_strided(to_operand(array, "an array"), shape, strides, offset)

    def add_allocation(
        self, sheet: Worksheet, block: MemoryBlock, shape: Ints, dtype: np.dtype[Any]
    ) -> bool:
        block.array = block.operand = sheet.call(np.empty, sheet.tuple_of(shape), dtype)
        sheet.add(Step.ADDRESS, block.address, block.array.number)
        return True


NUMPY = NumpyArrays()


@dataclass(frozen=True)
class DeviceArrays:
    device: Device

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return Array(allocate(self.device, shape, _element(dtype)), self.device)

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
        if isinstance(array, Array):
            return array._strided(shape, strides, offset)
        return Array(as_strided(to_operand(array, "an array"), shape, strides, offset), self.device)

    def add_allocation(
        self, sheet: Worksheet, block: MemoryBlock, shape: Ints, dtype: np.dtype[Any]
    ) -> bool:
        if self.device.on_host:
            NUMPY.add_allocation(sheet, block, shape, dtype)
        elif (new_view := getattr(self.device, "_new_view", None)) and 0 not in shape:
            layout = sheet.tuple_of(shape), sheet.tuple_of(dense_strides(shape, dtype.itemsize))
            block.operand = sheet.call(new_view, *layout, dtype, math.prod(shape) * dtype.itemsize)
            sheet.add(Step.ADDRESS, block.address, block.operand.number)
        else:
            return False
        block.array = sheet.call(Array, block.operand, self.device)
        return True


@dataclass(frozen=True)
class Tensors:
    torch: Any
    device: Any
    is_plain: bool  # whether a new one is sure to be a plain tensor

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        try:
            kind = tensors.torch_dtype(self.torch, dtype)
            return self.torch.empty(size=shape, dtype=kind, device=self.device)
        except RuntimeError as error:
            raise no_room(self.device, shape, _element(dtype)) from error

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
        size = array.element_size()
        steps = [stride // size for stride in strides]
        return array.as_strided(shape, steps, array.storage_offset() + offset // size)

    def add_allocation(
        self, sheet: Worksheet, block: MemoryBlock, shape: Ints, dtype: np.dtype[Any]
    ) -> bool:
        access = torch_access.found.get(id(self.torch))
        if not (self.is_plain and access) or 0 in shape:
            return False
        block.array = sheet.slot()
        head = block.array.number, block.address, access.address, access.type_code(dtype)
        sheet.add(
            Step.NEW_TENSOR,
            *head,
            *access.device_codes(self.device),
            *[word_of(sheet, extent) for extent in shape],
        )
        return True


@dataclass(frozen=True)
class CupyArrays:
    cupy: Any
    device: Any

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        try:
            with self.device:
                return self.cupy.empty(shape, dtype)
        except MemoryError as error:
            raise no_room(self.device, shape, _element(dtype)) from error

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
        return self.cupy.ndarray(shape, array.dtype, array.data + offset, strides)

    def add_allocation(
        self, sheet: Worksheet, block: MemoryBlock, shape: Ints, dtype: np.dtype[Any]
    ) -> bool:
        return False


def kind_of_array(array: Any, operand: Operand) -> ArrayKind:
    """An array of a library that we do not know counts as NumPy's, or on a GPU as ours."""
    if isinstance(array, np.ndarray):
        return NUMPY
    if isinstance(array, Pinned):
        return DeviceArrays(array._device)
    if torch := tensors.torch_of(array):
        return Tensors(torch, array.device, not tensors.is_watching(torch))
    cupy: Any = sys.modules.get("cupy")
    if cupy and issubclass(type(array), cupy.ndarray):
        return CupyArrays(cupy, array.device)
    return DeviceArrays(operand.device) if isinstance(operand, DeviceView) else NUMPY


def empty_like_kind(like: Any, shape: Ints, dtype: np.dtype[Any]) -> Any:
    """A new dense array of the kind and the device of `like`. For a stand-in, a stand-in."""
    if isinstance(like, Disguised):
        like = like._unwrap()
    if type(like) is StandIn:
        return like.block.allocate(like.kind, shape, dtype)
    return kind_of_array(like, to_operand(like, "like")).empty(shape, dtype)


def as_numpy_would(result: Any) -> Any:
    """A 0-d result of NumPy's kind becomes a number."""
    if type(result) is StandIn and result.kind is NUMPY and not result.shape:
        return result.as_number()
    return result[()] if type(result) is np.ndarray and not result.ndim else result


def transposed(result: Any, axes: tuple[int, ...]) -> Any:
    return (result.permute if hasattr(result, "permute") else result.transpose)(axes)
