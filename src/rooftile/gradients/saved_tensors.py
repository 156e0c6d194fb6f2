"""Keeps the contents that a launch's node in torch's graph will need.

A large tensor stays in place, and is copied only when a launch is about to write it. Torch warns
nobody before its own in-place ops, so those lose the contents, which its count of writes reveals.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from rooftile.gradients.calls import COPIED_AT_ONCE, GradientError, in_parts
from rooftile.gradients.fingerprints import fingerprint
from rooftile.runtime import mirrors, tensors
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import as_strided, device_of, layout_of, to_operand
from rooftile.runtime.overlap import overlap
from rooftile.runtime.symbolic.arrays import span_of

_reach = lru_cache(maxsize=1024)(span_of)


def first_byte(view: Operand) -> int:
    return address_of(view if type(view) is np.ndarray else layout_of(view))


def _span(view: Operand) -> tuple[int, int]:
    (low, high), first = _reach(view.shape, view.strides, view.dtype.itemsize), first_byte(view)
    return first + low, first + high


class SavedArray:
    """A copy, or the part of a tensor that `storage` watches. `view` is None once it is lost."""

    __slots__ = ("__weakref__", "storage", "view")

    def __init__(self, view: Operand, storage: WatchedStorage | None = None) -> None:
        self.view: Operand | None = view
        self.storage = storage

    def contents(self) -> Operand | None:
        if self.storage:
            self.storage.catch_up()
        return self.view


class WatchedStorage:
    """A tensor's memory, of which some parts are saved in place."""

    __slots__ = (
        "__weakref__",
        "_address",
        "_high",
        "_low",
        "_nbytes",
        "_parts",
        "_storage",
        "_tensor",
        "_version",
    )

    def __init__(self, tensor: Any, storage: Any) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version  # they share the count
        self._storage, self._address, self._nbytes = storage, storage.data_ptr(), storage.nbytes()
        self._parts: dict[Hashable, weakref.ref[SavedArray]] = {}
        self._low, self._high = 1 << 64, 0  # around all of those
        key = storage._cdata
        tensors.watched[key] = weakref.ref(self, _Forget(key))

    def counts_writes_to(self, tensor: Any) -> bool:
        """An alias from `.data` has a count of its own."""
        return bool(tensor._version == self._tensor._version)

    def save(self, view: Operand) -> SavedArray:
        self.catch_up()
        key = first_byte(view), view.shape, view.strides, view.dtype
        if (known := self._parts.get(key)) and (saved := known()):
            return saved
        saved, (low, high) = SavedArray(view, self), _span(view)
        self._parts[key] = weakref.ref(saved)
        self._low, self._high = min(self._low, low), max(self._high, high)
        return saved

    def catch_up(self) -> None:
        """With what torch has done."""
        address, nbytes = self._storage.data_ptr(), self._storage.nbytes()
        is_changed = self._tensor._version != self._version or nbytes < self._nbytes
        self._nbytes = nbytes
        if not is_changed and address == self._address:
            return
        parts, self._parts, self._low, self._high = self._parts, {}, 1 << 64, 0
        moved, self._address, self._version = (
            address - self._address,
            address,
            self._tensor._version,
        )
        for saved in filter(None, [known() for known in parts.values()]):
            old, saved.view, saved.storage = saved.view, None, None
            if old is not None and not is_changed:  # it has only moved, as to shared memory
                with torch.no_grad():
                    whole = in_parts(to_operand(self._tensor, "a saved tensor"))
                offset = first_byte(old) + moved - first_byte(whole)
                if old.dtype == whole.dtype:
                    view = as_strided(whole, old.shape, old.strides, offset)
                    saved.view = mirrors.copy_of(view, device_of(view))

    def about_to_write(self, view: Operand) -> None:
        """Copy what is saved of it. `counted` must follow, once the write has been counted."""
        self.catch_up()
        low, high = _span(view)
        if high <= self._low or self._high <= low:
            return
        for key, known in list(self._parts.items()):
            if (saved := known()) is None or saved.view is None:
                self._parts.pop(key, None)
            elif overlap(saved.view, view):
                saved.view = mirrors.copy_of(saved.view, device_of(view))
                saved.storage = None
                self._parts.pop(key, None)

    def counted(self) -> None:
        self._version = self._tensor._version

    def about_to_write_all(self, tensor: Any) -> None:
        self.about_to_write(to_operand(tensor, "a tensor"))


class _Forget:
    def __init__(self, key: int) -> None:
        self._key = key

    def __call__(self, gone: object) -> None:
        if tensors.watched.get(self._key) is gone:
            del tensors.watched[self._key]


_copies: weakref.WeakValueDictionary[Hashable, SavedArray] = weakref.WeakValueDictionary()


def save(view: Operand, tensor: Any, device: Device, at_once: bool) -> SavedArray:
    """`view` is all or part of `tensor`, or with None, of an array that counts no writes."""
    if not (at_once or tensor is None or tensor.is_inference()):
        storage = tensor.untyped_storage()
        if storage.nbytes() > COPIED_AT_ONCE:
            watched = tensors.watcher_of(storage) or WatchedStorage(tensor, storage)
            if watched.counts_writes_to(tensor):
                return watched.save(view)
    if not isinstance(view, np.ndarray):
        return SavedArray(mirrors.copy_of(view, device))
    key = address_of(view), view.shape, view.strides, view.dtype, fingerprint(view)
    if (saved := _copies.get(key)) is None:
        saved = _copies[key] = SavedArray(mirrors.copy_of(view, device))
    return saved


# Under saved-tensor hooks, torch keeps the tensors, and we cannot copy them later.


def has_hooks() -> bool:
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(False) is not None
    try:  # torch 2.7 tells only by refusing to disable them
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
            return False
    except RuntimeError:
        return True


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


_clones: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def shared_clone(tensor: torch.Tensor, view: Operand) -> torch.Tensor:
    """A clone, in the memory of an earlier one if that is alive and has the same contents."""
    if not isinstance(view, np.ndarray):
        return tensor.clone()
    key = address_of(view), view.shape, view.strides, view.dtype, fingerprint(view)
    if (storage := _clones.get(key)) is not None:
        strides = torch.empty_like(tensor, device="meta").stride()
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides)
    made = tensor.clone()
    _clones[key] = made.untyped_storage()
    return made


def laid_out(tensor: torch.Tensor, layout: ArrayLayout, device: Device) -> Operand:
    """What a hook gave back, with the strides that the launch had."""
    view = in_parts(to_operand(tensor, "a saved tensor"))
    if (view.shape, view.dtype) != (layout.shape, layout.dtype):
        raise GradientError(
            f"a saved-tensor hook gave back {tensor.dtype} of shape {tuple(tensor.shape)}, which "
            "is not the type and the shape that it was given"
        )
    if view.strides == layout.strides:
        return view
    made = mirrors.blank_like(layout, device)  # type: ignore[arg-type]
    mirrors.copy(view, made, device)
    return made
