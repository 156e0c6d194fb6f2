"""The way back through a copy that the host makes. It may convert, broadcast or change device."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rooftile.gradients.calls import Slices
from rooftile.ir.types import DType
from rooftile.runtime.device import Operand
from rooftile.runtime.operands import as_strided, device_of
from rooftile.runtime.overlap import overlaps_itself
from rooftile.runtime.symbolic.arrays import span_of

TARGET, SOURCE = 0, 1


class HostCopy:
    """With no source, a constant is assigned. It `widens` if reals fill complex numbers."""

    outputs = replaced = writes = (TARGET,)
    reads = changes = ()

    def __init__(self, has_source: bool, widens: bool = False) -> None:
        self.inputs: Collection[int] = (SOURCE,) if has_source else ()
        self.slices: Slices = {}
        self.same: Mapping[int, int] = {}
        self._widens = widens

    def narrowed(self, active: Collection[int]) -> HostCopy:
        return self

    def number_dtype(self, place: int) -> DType:
        raise KeyError(place)

    def run(
        self,
        contents: Mapping[int, Operand],
        gradients: Mapping[int, Operand],
        blank: Collection[int] = (),
    ) -> None:
        given = device_of(gradients[TARGET])._read(gradients[TARGET])
        add_from_host(given[..., 0] if self._widens else given, gradients[SOURCE], SOURCE in blank)


def add_from_host(terms: np.ndarray[Any, Any], total: Operand, is_blank: bool) -> None:
    """`total` broadcasts to the shape of `terms`, and its elements may share memory."""
    if not total.size:
        return
    device, size = device_of(total), total.dtype.itemsize
    added = terms.ndim - len(total.shape)
    shape, strides = (1,) * added + total.shape, (0,) * added + total.strides
    axes = tuple([axis for axis, n in enumerate(shape) if n == 1 or not strides[axis]])
    terms = terms.sum(axes, keepdims=True) if axes else terms
    total = as_strided(total, terms.shape, strides)
    if overlaps_itself(total):  # as sliding windows do
        low, high = span_of(total.shape, strides, size)
        indices = np.indices(total.shape, sparse=True)
        places = sum(index * stride for index, stride in zip(indices, strides, strict=True)) - low
        terms = np.bincount(np.ravel(places // size), terms.ravel(), (high - low) // size)
        total = as_strided(total, terms.shape, (size,), low)
    device._write(
        total, np.asarray(terms if is_blank else device._read(total) + terms, total.dtype)
    )
