"""What a graph's function holds in place of an array: its layout and views, but no elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rooftile.errors import LaunchError
from rooftile.graphs import copying, views
from rooftile.graphs.containers import leaves_of, mapped
from rooftile.graphs.refusals import RETURN_IT, refuse, refuse_reading, unwatched
from rooftile.ir.types import DType, find_dtype
from rooftile.runtime import registry, tensors
from rooftile.runtime.array import Array, shape_of
from rooftile.runtime.device import Device
from rooftile.runtime.outputs import DeviceArrays, Tensors
from rooftile.runtime.settings import current
from rooftile.runtime.symbolic.arrays import Disguised, Ints, StandIn, is_dense
from rooftile.runtime.symbolic.numbers import pinned, value_of


def _sizes(given: tuple[Any, ...]) -> Sequence[Any]:
    """Of `reshape(2, 3)` or `reshape((2, 3))`."""
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


def element_type(given: Any) -> np.dtype[Any]:
    if (dtype := find_dtype(given)) is None:
        raise LaunchError(f"unsupported dtype {given!r}")
    return dtype.dtype


def home_of(x: StandIn) -> Device:
    return x.block.device or registry.host_device()


class GraphArray(Disguised):
    """What the arrays of every library have in common."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 1000

    @property
    def _own(self) -> StandIn:
        if getattr(current.recorder, "allocate", None) != self._stand_in.block.allocate:
            refuse(f"an array is used outside the recording that it stood in. {RETURN_IT}")
        return self._stand_in

    def _unwrap(self) -> StandIn:
        if self._own.is_number:
            remedy = "Keep it in an array, as a slice, and index that in a kernel"
            refuse_reading("passing on a number that NumPy takes out of an array", remedy)
        return self._stand_in

    def _real_type(self) -> type:
        return type(self._stand_in.array)

    def _like(self, view: StandIn) -> Self:
        return type(self)(view)

    @property
    def shape(self) -> Ints:
        return self._stand_in.shape

    @property
    def ndim(self) -> int:
        return self._stand_in.ndim

    @property
    def nbytes(self) -> Any:
        return self._stand_in.nbytes

    @property
    def T(self) -> Self:
        return self._like(self._own.transpose(range(self.ndim)[::-1]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        return self._like(views.indexed(self._own, index))

    def __setitem__(self, index: Any, values: Any) -> None:
        target, recorder = views.indexed(self._unwrap(), index), current.recorder
        with unwatched():
            if isinstance(value_of(values), int | float | complex | np.generic):
                return copying.fill(target, values)
            if not isinstance(values, GraphArray):
                values = recorder.constant_array(values, target.dtype)
            if home_of(source := values._own) is home_of(target):
                return copying.assign(target, source)
            if home_of(source).simulated or home_of(target).simulated:
                return copying.assign(target, source)  # all of it is the host's memory
            recorder.call_python(operator.setitem, (self._like(target), ..., values), {})

    def _reshaped(self, given: Sequence[Any], *, may_copy: bool) -> Self:
        shape = views.whole_shape(x := self._own, given)
        if (view := views.reshaped(x, shape)) is None:
            if not may_copy:
                layout = f"shape {views.shown(x.shape)} with strides {views.shown(x.strides)}"
                raise LaunchError(f"{layout} has no view of shape {views.shown(shape)}")
            return self._copied()._reshaped(shape, may_copy=False)
        return self._like(view)

    def _copied(self, dtype: Any = None, *, keep_order: bool = False) -> Self:
        wanted = None if dtype is None else element_type(dtype)
        with unwatched():
            return self._like(copying.copy_of(self._own, wanted, keep_order=keep_order))

    def _is_dense(self) -> bool:
        return is_dense(self.shape, self._stand_in.strides, self._stand_in.itemsize)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._real_type(), name):
            refuse(
                f"an array has no `.{name}` here, since the host cannot see its elements: the body "
                "does not run at each call. Use a view, a kernel or an op, or do it outside"
            )
        raise AttributeError(f"{self._real_type().__name__!r} object has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, *_: Any, **__: Any) -> NoReturn:
        refuse_reading(f"np.{ufunc.__name__}")

    def __array_function__(self, function: Callable[..., Any], *_: Any) -> NoReturn:
        refuse_reading(f"np.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        refuse_reading(f"torch's {getattr(function, '__name__', function)}")

    def __repr__(self) -> str:
        return f"<an array in a graph: {self._stand_in.dtype}, shape {views.shown(self.shape)}>"


def _refusing(action: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse_reading(action)


for _name in "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split():
    for _form in ("", "r", "i"):
        setattr(GraphArray, f"__{_form}{_name}__", _refusing("arithmetic"))
for _names, _action in {
    "neg pos abs invert divmod rdivmod": "arithmetic",
    "lt le gt ge eq ne contains": "a comparison",
    "bool": "a test of its truth",
    "int float complex index round floor ceil trunc": "making a number of it",
    "array dlpack": "converting it",
    "reduce_ex copy deepcopy": "pickling or copying it",
}.items():
    for _name in _names.split():
        setattr(GraphArray, f"__{_name}__", _refusing(_action))


class _ArrayLike(GraphArray):
    """What NumPy's arrays share with ours."""

    __slots__ = ()

    @property
    def size(self) -> Any:
        return self._stand_in.size

    @property
    def strides(self) -> Ints:
        return self._stand_in.strides

    def transpose(self, *axes: Any) -> Self:
        if not axes or axes[0] is None:
            return self.T
        return self._like(views.permuted(self._own, _sizes(axes)))


class DeviceGraphArray(_ArrayLike):
    """For an `rt.Array`."""

    __slots__ = ()

    def _real_type(self) -> type:
        return Array

    @property
    def dtype(self) -> DType | None:
        return find_dtype(self._stand_in.dtype)

    @property
    def device(self) -> Device:
        device: Device = self._stand_in.kind.device  # type: ignore[attr-defined]
        return device

    def reshape(self, *shape: Any) -> Self:
        return self._reshaped(_sizes(shape), may_copy=False)


class NumpyGraphArray(_ArrayLike):
    __slots__ = ()

    def _real_type(self) -> type:
        x = self._stand_in
        return x.dtype.type if x.is_number else type(x.array) if x.is_whole else np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stand_in.dtype

    @property
    def itemsize(self) -> int:
        return self._stand_in.itemsize

    @property
    def mT(self) -> Self:
        return self.swapaxes(-2, -1)

    def __getitem__(self, index: Any) -> Self:
        view = super().__getitem__(index)
        if view.ndim or any(p is ... for p in (index if isinstance(index, tuple) else [index])):
            return view
        return self._like(view._copied()._own.as_number())  # a number, which no later write changes

    def reshape(self, *shape: Any, copy: bool | None = None) -> Self:
        return (self.copy() if copy else self)._reshaped(_sizes(shape), may_copy=copy is None)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        return self._like(views.swapped(self._own, axis1, axis2))

    def squeeze(self, axis: Any = None) -> Self:
        return self._like(views.without_axes(self._own, axis, strict=True))

    def ravel(self) -> Self:
        return (self if self._is_dense() else self.copy()).reshape(-1)

    def flatten(self) -> Self:
        return self.copy().reshape(-1)

    def copy(self) -> Self:
        return self._number_if_so(self._copied())

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        if not copy and element_type(dtype) == self.dtype:
            return self
        return self._number_if_so(self._copied(dtype, keep_order=True))

    def _number_if_so(self, copy: Self) -> Self:
        return self._like(copy._own.as_number()) if self._stand_in.is_number else copy

    def fill(self, value: Any) -> None:
        self[...] = value

    def _broadcast(self, shape: Any) -> Self:
        view = views.broadcast(self._own, shape_of(shape))
        view.writeable = False
        return self._like(view)


class FilledGraphArray(NDArrayOperatorsMixin, NumpyGraphArray):
    """From `np.ones` or its like. Until it has another use, NumPy may compute constants from it."""

    __slots__ = ("_value",)

    def __init__(self, stand_in: StandIn, value: Any) -> None:
        self._stand_in, self._value = stand_in, value

    @property
    def _own(self) -> StandIn:
        self._value = None
        return super()._own

    def _like(self, view: StandIn) -> Any:
        return NumpyGraphArray(view)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at":  # which writes even to a read-only array
            refuse_reading(f"np.{ufunc.__name__}.at")
        return _of_constants(getattr(ufunc, method), f"np.{ufunc.__name__}", (inputs, options))

    def __array_function__(self, function: Callable[..., Any], _: Any, *given: Any) -> Any:
        return _of_constants(function, f"np.{function.__name__}", given)


def _of_constants(function: Callable[..., Any], name: str, given: Any) -> Any:
    copies = []

    def on_host(x: Any) -> Any:
        if not isinstance(x, GraphArray):
            return x
        if not isinstance(x, FilledGraphArray) or x._value is None:
            refuse_reading(name)
        copies.append(np.full(mapped(pinned, x.shape), pinned(x._value), x.dtype))
        copies[-1].flags.writeable = False
        return copies[-1]

    args, kwargs = mapped(on_host, given)
    try:
        result = function(*args, **kwargs)
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        refuse_reading(name)
    if any(np.may_share_memory(x, copy) for x in leaves_of(result) for copy in copies):
        refuse_reading(name)
    return result


class TorchGraphArray(GraphArray):
    __slots__ = ()

    @property
    def _kind(self) -> Tensors:
        return cast(Tensors, self._stand_in.kind)

    def _real_type(self) -> type:
        kind: type = super()._real_type() if self._stand_in.is_whole else self._kind.torch.Tensor
        return kind

    @property
    def dtype(self) -> Any:
        return tensors.torch_dtype(self._kind.torch, self._stand_in.dtype)

    @property
    def device(self) -> Any:
        return self._kind.device

    @property
    def is_cuda(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return self._stand_in.size

    def element_size(self) -> int:
        return self._stand_in.itemsize

    def stride(self, dim: int | None = None) -> Any:
        steps = tuple(stride // self.element_size() for stride in self._stand_in.strides)
        return steps if dim is None else steps[dim]

    def is_contiguous(self) -> bool:
        return self._is_dense()

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else [index]
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
            raise LaunchError("a slice of a tensor must have a positive step")
        return super().__getitem__(index)

    def detach(self) -> Self:
        return self[...]

    @property
    def data(self) -> Self:
        return self.detach()

    def t(self) -> Self:
        return self.T

    def transpose(self, dim0: int, dim1: int) -> Self:
        return self._like(views.swapped(self._own, dim0, dim1))

    swapaxes = transpose

    def permute(self, *dims: Any) -> Self:
        return self._like(views.permuted(self._own, _sizes(dims)))

    def movedim(self, source: Any, destination: Any) -> Self:
        return self._like(views.moved(self._own, source, destination))

    def reshape(self, *shape: Any) -> Self:
        return self._reshaped(_sizes(shape), may_copy=True)

    def view(self, *shape: Any) -> Self:
        return self._reshaped(_sizes(shape), may_copy=False)

    def view_as(self, other: Any) -> Self:
        return self.view(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape = self.shape or (1,)
        start, end = views.axis_of(start_dim, len(shape)), views.axis_of(end_dim, len(shape)) + 1
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Self:
        at = views.axis_of(dim, self.ndim)
        return self.view(*self.shape[:at], *sizes, *self.shape[at + 1 :])

    def unsqueeze(self, dim: int) -> Self:
        return self._like(views.with_axes(self._own, dim))

    def squeeze(self, dim: Any = None) -> Self:
        return self._like(views.without_axes(self._own, dim, strict=False))

    def expand(self, *sizes: Any) -> Self:
        wanted = list(_sizes(sizes))
        for back in range(1, min(self.ndim, len(wanted)) + 1):
            wanted[-back] = self.shape[-back] if wanted[-back] < 0 else wanted[-back]
        return self._like(views.broadcast(self._own, shape_of(wanted)))

    def _along(self, dim: int, part: Any) -> Self:
        return self[(*[slice(None)] * views.axis_of(dim, self.ndim), part)]

    def select(self, dim: int, index: Any) -> Self:
        return self._along(dim, index)

    def narrow(self, dim: int, start: Any, length: Any) -> Self:
        extent = self.shape[dim]
        first = start + extent if start < 0 else start
        if not 0 <= first <= first + length <= extent:
            raise LaunchError(f"cannot take {length} of {extent} elements from {start} on")
        return self._along(dim, slice(first, first + length))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self._along(dim, at) for at in range(self.shape[dim]))

    def split(self, split_size: Any, dim: int = 0) -> tuple[Self, ...]:
        extent, sizes = self.shape[dim], split_size
        if not isinstance(sizes, tuple | list):
            sizes = [sizes] * max(1, -(-extent // sizes))
        elif sum(sizes) != extent:
            raise LaunchError(f"cannot split {extent} elements into {views.shown(sizes)}")
        starts = [sum(sizes[:at]) for at in range(len(sizes) + 1)]
        return tuple(self._along(dim, part) for part in map(slice, starts, starts[1:]))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        extent = self.shape[dim]
        return self.split(-(-extent // chunks) or [0] * chunks, dim)

    def contiguous(self) -> Self:
        return self if self._is_dense() else self._copied()

    def clone(self) -> Self:
        return self._copied(keep_order=True)

    def _is_on(self, device: Any) -> bool:
        return str(device) == str(self.device)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        if isinstance(device, self._kind.torch.dtype):
            device, dtype = None, device
        if device is not None and not self._is_on(device):
            refuse("`.to` can only change the dtype here. Move the tensor outside the graph")
        return self if dtype in (None, self.dtype) else self._copied(dtype, keep_order=True)

    def type_as(self, other: Any) -> Self:
        return self.to(other.device, other.dtype)

    def float(self) -> Self:
        return self.to(self._kind.torch.float32)

    def copy_(self, src: Any) -> Self:
        self[...] = src
        return self

    fill_ = copy_

    def zero_(self) -> Self:
        return self.fill_(0)

    def new_empty(self, *size: Any, dtype: Any = None) -> Self:
        x = self._own
        wanted = x.dtype if dtype is None else element_type(dtype)
        return self._like(x.block.allocate(x.kind, shape_of(_sizes(size)), wanted))

    def new_zeros(self, *size: Any, dtype: Any = None) -> Self:
        return self.new_empty(*size, dtype=dtype).zero_()


class ParameterGraphArray(TorchGraphArray):
    """For a captured tensor that requires grad. Its stand-in is that of a detached twin."""

    __slots__ = ("_type",)

    def __init__(self, stand_in: StandIn, real_type: type) -> None:
        self._stand_in, self._type = stand_in, real_type

    @property
    def _own(self) -> StandIn:
        if self._kind.torch.is_grad_enabled():
            refuse(
                "this tensor requires grad, and no gradient would be recorded. Pass it to the "
                "graph as an argument, or use its `.detach()` or `torch.no_grad()`"
            )
        return super()._own

    def _real_type(self) -> type:
        return self._type

    def _like(self, view: StandIn) -> Any:
        return TorchGraphArray(view)

    def detach(self) -> Any:
        return TorchGraphArray(self._stand_in)[...]


def disguised(x: Any) -> Any:
    """A stand-in as an array of its kind. Anything else is left as it is."""
    if type(x) is not StandIn:
        return x
    if isinstance(x.kind, Tensors):
        return TorchGraphArray(x)
    return DeviceGraphArray(x) if isinstance(x.kind, DeviceArrays) else NumpyGraphArray(x)
