"""The functions of Python, NumPy and torch that need to know about stand-ins.

Each replacement gets the hooks and the function itself first. It gives NotImplemented for a call
that needs no care.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from rooftile.errors import LaunchError
from rooftile.graphs import copying, views
from rooftile.graphs.arrays import (
    FilledGraphArray,
    GraphArray,
    NumpyGraphArray,
    TorchGraphArray,
    disguised,
    element_type,
    home_of,
)
from rooftile.graphs.hooks import ObjectHooks
from rooftile.graphs.refusals import refuse, unwatched
from rooftile.ir.types import DTYPES, DType, f32, find_dtype
from rooftile.runtime import array, registry, tensors
from rooftile.runtime.outputs import NUMPY, DeviceArrays, Tensors
from rooftile.runtime.symbolic.arrays import ArrayKind
from rooftile.runtime.symbolic.numbers import (
    Real,
    Size,
    TypedNumber,
    computed,
    pinned,
    real,
    typed,
    value_of,
    whole,
)
from rooftile.runtime.symbolic.worksheet import Symbol

Replacement = Callable[..., Any]
_replacements: dict[int, Replacement] = {}
_of_torch: dict[str, Replacement] = {}
_FILLS = {"empty": None, "zeros": 0, "ones": 1}


def _replaces(*functions: Any) -> Callable[[Replacement], Replacement]:
    """A string names one of torch's."""

    def register(replacement: Replacement) -> Replacement:
        for f in functions:
            if isinstance(f, str):
                _of_torch[f] = replacement
            else:
                _replacements[id(f)] = replacement
        return replacement

    return register


def replacement(f: Any) -> Replacement | None:
    if id(f) in _replacements or isinstance(f, GraphArray | Symbol):
        return _replacements.get(id(f))
    name = f.__name__ if type(f) in (BuiltinFunctionType, FunctionType) else ""
    homes = [sys.modules.get(module) for module in ("torch", "torch.nn.functional")]
    is_torchs = name in _of_torch and any(f is getattr(home, name, None) for home in homes)
    return _of_torch[name] if is_torchs else None


def if_it_takes(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented for arguments that the library's function has, and our replacement lacks."""
    try:
        return f(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return NotImplemented


def real_type(x: Any) -> type:
    return x._real_type() if isinstance(x, GraphArray) else type(value_of(x))


@_replaces(type)
def _type(hooks: ObjectHooks, _: Any, *args: Any) -> Any:
    return real_type(hooks.outside.original(args[0])) if len(args) == 1 else NotImplemented


@_replaces(isinstance)
def _isinstance(hooks: ObjectHooks, _: Any, x: Any, kinds: Any) -> bool:
    with unwatched():
        return (
            issubclass(real_type(x), kinds)
            if isinstance(x, GraphArray)
            else isinstance(value_of(hooks.outside.original(x)), kinds)
        )


@_replaces("is_tensor")
def _is_tensor(hooks: ObjectHooks, f: Any, x: Any) -> bool:
    return isinstance(x, TorchGraphArray) or bool(f(x))


@_replaces(getattr)
def _getattr(hooks: ObjectHooks, _: Any, x: Any, name: str, *default: Any) -> Any:
    try:
        return hooks.outside.whole(hooks.attribute(x, name))
    except AttributeError:
        if not default:
            raise
        return default[0]


@_replaces(hasattr)
def _hasattr(hooks: ObjectHooks, _: Any, x: Any, name: str) -> bool:
    if isinstance(x, GraphArray | Symbol):
        return hasattr(real_type(x), name)
    try:
        hooks.attribute(x, name)
    except AttributeError:
        return False
    return True


@_replaces(setattr)
def _setattr(hooks: ObjectHooks, _: Any, x: Any, name: str, value: Any) -> None:
    hooks.assign(x, "attribute", name, value)


@_replaces(dataclasses.replace)
def _replace(hooks: ObjectHooks, _: Any, x: Any, /, **changes: Any) -> Any:
    kept = [f.name for f in dataclasses.fields(x) if f.init and f.name not in changes]
    old = {name: hooks.outside.whole(hooks.attribute(x, name)) for name in kept}
    return hooks.call(type(x), **old, **changes)


@_replaces(len)
def _len(hooks: ObjectHooks, _: Any, x: Any) -> Any:
    if isinstance(x, GraphArray) and x.ndim:
        return x.shape[0]
    return hooks.call(method) if (method := hooks.method(x, "__len__")) else NotImplemented


def _plain(x: Any) -> Any:
    return x.number if type(x) is TypedNumber else x


@_replaces(int, operator.index)
def _int(hooks: ObjectHooks, f: Any, *args: Any, **_: Any) -> Any:
    if len(args) == 1 and type(x := _plain(args[0])) in (Size, Real):
        return whole(x) if type(x) is Size else computed(f, x)
    return NotImplemented


@_replaces(float)
def _float(hooks: ObjectHooks, _: Any, *args: Any) -> Any:
    return real(args[0]) if args and isinstance(args[0], Symbol) else NotImplemented


def _are_numbers(args: tuple[Any, ...]) -> bool:
    """Whether all are real numbers, and some vary."""
    numbers = all(isinstance(value_of(x), int | float | np.integer | np.floating) for x in args)
    return numbers and any(isinstance(x, Symbol) for x in args)


@_replaces(round, *[f for f in vars(math).values() if type(f) is BuiltinFunctionType])
def _math(hooks: ObjectHooks, f: Any, *args: Any, **kwargs: Any) -> Any:
    return computed(f, *args) if _are_numbers(args) and not kwargs else NotImplemented


@_replaces(*DTYPES, *(dtype.dtype.type for dtype in DTYPES))
def _cast(hooks: ObjectHooks, f: Any, *args: Any) -> Any:
    if len(args) != 1 or not _are_numbers(args) or not (dtype := find_dtype(f)):
        return NotImplemented
    exact = type(_plain(args[0])) is Size and dtype.is_int and dtype.holds(_plain(args[0]))
    return typed(args[0], dtype) if exact or dtype.is_float else f(pinned(args[0]))


@unwatched()
def _new(hooks: ObjectHooks, kind: ArrayKind, shape: Any, dtype: Any, value: Any) -> Any:
    made = disguised(hooks.recorder.allocate(kind, array.shape_of(shape), element_type(dtype)))
    if value is not None:
        made[...] = value
    is_filled = kind is NUMPY and value is not None and np.isscalar(value_of(value))
    return FilledGraphArray(made._own, value) if is_filled else made


@_replaces(array.empty, array.zeros)
def _rt_new(hooks: ObjectHooks, f: Any, shape: Any, dtype: Any = f32, device: Any = None) -> Any:
    with unwatched():
        kind = DeviceArrays(registry.device(device))
    return _new(hooks, kind, shape, dtype, _FILLS[f.__name__])


@_replaces(array.asarray)
def _asarray(
    hooks: ObjectHooks, f: Any, x: Any, device: Any = None, *, dtype: DType | None = None
) -> Any:
    if not isinstance(x, GraphArray):
        with unwatched():
            values = f(x, "cpu", dtype=dtype).numpy()
        made = _rt_new(hooks, array.empty, values.shape, values.dtype, device)
        made[...] = values
        return made
    own = x._unwrap()
    with unwatched():
        target = (
            own.block.device if device is None and own.block.device else registry.device(device)
        )
    wanted = own.dtype if dtype is None else element_type(dtype)
    if wanted == own.dtype and (target is home_of(own) or target is own.block.device):
        return (
            x if own.kind == DeviceArrays(target) else disguised(own.as_kind(DeviceArrays(target)))
        )
    if wanted == own.dtype and target.on_host and home_of(own).on_host:
        refuse(f"this would move an array to {target} with no copy. Do that outside the graph")
    made = _new(hooks, DeviceArrays(target), own.shape, wanted, None)
    made[...] = x
    return made


@_replaces(np.empty, np.zeros, np.ones)
def _np_new(hooks: ObjectHooks, f: Any, shape: Any, dtype: Any = None, **others: Any) -> Any:
    if others or not find_dtype(dtype := np.dtype(dtype)):
        return NotImplemented
    return _new(hooks, NUMPY, shape, dtype, _FILLS[f.__name__])


@_replaces(np.full)
def _np_full(hooks: ObjectHooks, _: Any, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if dtype is None:
        is_given = isinstance(fill_value, GraphArray)
        dtype = fill_value.dtype if is_given else np.asarray(value_of(fill_value)).dtype
    return _new(hooks, NUMPY, shape, np.dtype(dtype), fill_value)


@_replaces(
    *(np.empty_like, np.zeros_like, np.ones_like, np.full_like),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
)
def _like(
    hooks: ObjectHooks, f: Any, x: Any, *args: Any, dtype: Any = None, device: Any = None
) -> Any:
    is_numpys = f.__name__ in _of_torch and f is getattr(np, f.__name__)
    if not isinstance(x, NumpyGraphArray if is_numpys else TorchGraphArray):
        return NotImplemented
    if device is not None and not (isinstance(x, TorchGraphArray) and x._is_on(device)):
        return NotImplemented
    name, given = f.__name__.removesuffix("_like"), list(args)
    value = given.pop(0) if name == "full" else _FILLS[name]
    wanted = given[0] if given else dtype
    element = None if wanted is None else element_type(np.dtype(wanted) if is_numpys else wanted)
    made = disguised(copying.new_like(x._own, element, keep_order=True))
    if value is not None:
        made[...] = value
    return made


@_replaces("empty", "zeros", "ones", "full")
def _torch_new(
    hooks: ObjectHooks, f: Any, *size: Any, dtype: Any = None, device: Any = None
) -> Any:
    torch = sys.modules["torch"]
    shape, value = size if f.__name__ == "full" else (size, _FILLS[f.__name__])
    shape = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    with unwatched():
        example = (
            f((), value_of(value), dtype=dtype, device=device)
            if f.__name__ == "full"
            else f((), dtype=dtype, device=device)
        )
        watching, default = tensors.is_watching(torch), torch.get_default_dtype()
    hooks.recorder.lasts &= not watching
    hooks.recorder.require(
        lambda: torch.get_default_dtype() is default and not tensors.is_watching(torch)
    )
    kind = Tensors(torch, example.device, example.is_cpu and not watching)
    return _new(hooks, kind, shape, example.dtype, value)


@_replaces(
    *("reshape", "transpose", "permute", "squeeze", "unsqueeze", "flatten", "unflatten", "t"),
    *("movedim", "swapaxes", "split", "chunk", "unbind", "clone", "numel", "narrow", "select"),
)
def _torch_method(hooks: ObjectHooks, f: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    is_given = isinstance(x, TorchGraphArray)
    return if_it_takes(getattr(x, f.__name__), *args, **kwargs) if is_given else NotImplemented


@_replaces("dropout")
def _dropout(
    hooks: ObjectHooks, _: Any, x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    return NotImplemented if training and p else x


def _split(x: Any, parts: Any, axis: int = 0) -> list[Any]:
    extent = x.shape[axis]
    if not isinstance(parts, tuple | list):
        if extent % parts != 0:
            raise LaunchError(f"cannot split {extent} elements into {parts} equal parts")
        parts = [extent // parts * at for at in range(1, parts)]
    before = [slice(None)] * views.axis_of(axis, x.ndim)
    return [x[(*before, part)] for part in map(slice, [None, *parts], [*parts, None])]


def _contiguous(x: Any, dtype: Any = None) -> Any:
    dense = x if x._is_dense() else x.copy()
    return (dense if dtype is None else dense.astype(dtype, copy=False)).reshape(x.shape or 1)


_OF_NUMPY: dict[Any, Callable[..., Any]] = {
    np.reshape: lambda x, shape: x.reshape(shape),
    np.transpose: lambda x, axes=None: x.transpose(axes),
    np.swapaxes: NumpyGraphArray.swapaxes,
    np.squeeze: NumpyGraphArray.squeeze,
    np.ravel: NumpyGraphArray.ravel,
    np.copy: lambda x: x._copied(keep_order=True),
    np.copyto: lambda x, src: x.fill(src),
    np.broadcast_to: NumpyGraphArray._broadcast,
    np.moveaxis: lambda x, source, destination: x._like(views.moved(x._own, source, destination)),
    np.expand_dims: lambda x, axis: x._like(views.with_axes(x._own, axis)),
    np.ascontiguousarray: _contiguous,
    np.split: _split,
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
}


@_replaces(*_OF_NUMPY)
def _numpy_view(hooks: ObjectHooks, f: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    is_given = isinstance(x, NumpyGraphArray)
    return if_it_takes(_OF_NUMPY[f], x, *args, **kwargs) if is_given else NotImplemented
