"""Reaches the memory of torch's tensors, and refuses those whose memory is not their whole truth.

Torch is never imported here: whoever has a tensor has imported it already. `tensor.numpy()` is not
used, since it forbids `resize_` for good, and reads freed storage and that of wrappers unchecked.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from rooftile.errors import LaunchError
from rooftile.ir.types import ARRAY_DTYPES, DType, find_dtype
from rooftile.runtime.settings import current

_AS_AN_OP = "call an op of rooftile.torch, or wrap the call with torch.library.custom_op"


class _Storage(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A buffer from an address on, which keeps its owner alive. One length serves for all."""

    __slots__ = ("owner",)


_at_address = _Storage.from_address


# Once a tensor has been seen: the classes that add nothing to their memory, and their `torch`.
PLAIN: dict[type, Any] = {}


def torch_of(obj: object) -> Any:
    """The torch module if `obj` is a tensor, and otherwise None."""
    if known := PLAIN.get(type(obj)):
        return known
    torch: Any = sys.modules.get("torch")
    if not isinstance(obj, getattr(torch, "Tensor", ())):
        return None
    if type(obj) is torch.Tensor or type(obj) is torch.nn.Parameter:
        PLAIN[type(obj)] = torch
    return torch


class _NumpyDtypes(dict[object, np.dtype[Any] | None]):
    def __missing__(self, given: object) -> np.dtype[Any] | None:
        dtype = find_dtype(given)
        return self.setdefault(given, None if dtype is None else dtype.dtype)


_NUMPY_DTYPES = _NumpyDtypes()


@cache
def torch_dtype(torch: Any, given: DType | np.dtype[Any]) -> Any:
    """NumPy takes microseconds to name one of its types."""
    return getattr(torch, (given.dtype if isinstance(given, DType) else given).name)


class Loan:
    """A tensor whose memory Arrays share, and where that memory was when they took it."""

    __slots__ = ("_address", "_nbytes", "_storage", "native", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor = (
            tensor.detach()
        )  # it shares the storage and the count of writes, not the shape
        self.native = torch_of(tensor)._C
        self._storage = storage = tensor.untyped_storage()
        # On a GPU, each use must also ask for the current stream.
        self._address, self._nbytes = storage.data_ptr() if tensor.is_cpu else -1, storage.nbytes()

    def is_as_it_was(self) -> bool:
        """Whether the memory is still there, and nothing may be tracing."""
        storage, native = self._storage, self.native
        return not (
            storage.data_ptr() != self._address
            or storage.nbytes() != self._nbytes
            or native._is_tracing()
            or native._len_torch_dispatch_stack()
            or native._is_torch_function_mode_enabled()
        )


# By the address of a storage's C++ object: a weak reference to its `gradients.WatchedStorage`,
# if a backward pass will read some of it in place.
watched: dict[int, Callable[[], Any]] = {}


def watcher_of(storage: Any) -> Any:
    known = watched.get(storage._cdata)
    return known and known()


@cache
def write_counter(native: Any) -> Callable[[tuple[Any, ...]], None]:
    """What to call with the tensors that a launch is about to write. `native` is `torch._C`."""
    increment = native._increment_version  # its public wrapper takes three times as long

    def count_writes(tensors: tuple[Any, ...]) -> None:
        if not watched:
            return increment(tensors)  # type: ignore[no-any-return]
        pairs = [(x, found) for x in tensors if (found := watcher_of(x.untyped_storage()))]
        for tensor, watcher in pairs:
            watcher.about_to_write_all(tensor)
        increment(tensors)
        for _, watcher in pairs:
            watcher.counted()

    return count_writes


def is_watching(torch: Any) -> bool:
    """Whether torch may be tracing, or be in a mode that changes what tensors mean."""
    native = torch._C
    return bool(
        torch.autograd.forward_ad._current_level >= 0
        or native._is_tracing()
        or native._len_torch_dispatch_stack()
        or native._is_torch_function_mode_enabled()
    )


def host_view(torch: Any, tensor: Any, name: str) -> np.ndarray[Any, Any] | None:
    """Check a tensor, and give its memory if it is on the CPU.

    The view is good until torch next runs, as `resize_` and `share_memory_` move storage.
    """
    if (
        type(tensor) not in PLAIN
        or (tensor.requires_grad and torch.is_grad_enabled())
        or is_watching(torch)
    ) and (reason := _unseen_by_torch(torch, tensor, name)):
        raise LaunchError(f"argument '{name}' {reason}")
    dtype = _NUMPY_DTYPES[tensor.dtype]
    try:
        shape, storage = (*tensor.shape,), tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:  # it is sparse, nested or a wrapper
        dtype = None
    if dtype is None or tensor.is_neg() or (dtype.kind == "c" and tensor.is_conj()):
        raise LaunchError(f"argument '{name}' {_unreachable(torch, tensor, name)}")
    size, strides = dtype.itemsize, None
    start = tensor.storage_offset() * size
    if tensor.is_contiguous():  # as every empty tensor is
        span = tensor.nbytes
    else:
        strides, span = [], size
        for axis, step in enumerate(tensor.stride()):
            strides.append(step := step * size)
            span += step * (shape[axis] - 1)
    if not (address and start + span <= storage.nbytes()):
        if span or tensor.is_meta or torch._is_functional_tensor(tensor):
            raise LaunchError(f"argument '{name}' {_unreachable(torch, tensor, name)}")
        return np.empty(shape, dtype) if tensor.is_cpu else None
    if not tensor.is_cpu:
        return None
    memory = _at_address(address)
    memory.owner = storage
    return np.ndarray(shape, dtype, memory, start, strides)


def viewer(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> Callable[[Any], np.ndarray[Any, Any]]:
    """`host_view`, for tensors that are known to pass its checks, and to have this layout."""

    def view(tensor: Any) -> np.ndarray[Any, Any]:
        memory = _at_address(tensor.data_ptr())
        memory.owner = tensor.untyped_storage()
        return np.ndarray(shape, dtype, memory, 0, strides)

    return view


def _unseen_by_torch(torch: Any, tensor: Any, name: str) -> str | None:
    """Why torch would go wrong, if it did not see what is done with this tensor."""
    if torch._C._is_tracing():
        return f"is being traced by torch.jit.trace, which would not record this call: {_AS_AN_OP}"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if proxies and proxies.get_proxy_mode():
        return f"is being traced by make_fx or export, which would not record it: {_AS_AN_OP}"
    if _is_transformed(torch, tensor) or tensor.is_nested:
        return _unreachable(torch, tensor, name)
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            f"is a {kind.__name__}, whose values only torch can read: pass a plain tensor, "
            f"{_AS_AN_OP}"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        remedy = f"pass {name}.detach(), or call under torch.no_grad()"
        if current.tape is not None:
            return f"requires grad, but an rt.Tape is recording, and torch would not be: {remedy}"
        return f"requires grad, and no gradient would be recorded here: {remedy}"
    forward = torch.autograd.forward_ad
    if tensor.layout is torch.strided and forward.unpack_dual(tensor).tangent is not None:
        remedy = f"call an op of rooftile.torch, or pass {name}.detach()"
        return f"has a forward-mode tangent, which would be dropped: {remedy}"
    return None


def _is_transformed(torch: Any, tensor: Any) -> bool:
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return bool(wrapped or torch._is_functional_tensor(tensor))


def _unreachable(torch: Any, tensor: Any, name: str) -> str:
    if torch._C._functorch.is_gradtrackingtensor(tensor):
        return (
            "is being differentiated by torch.func, which would not see this call: make it in the "
            "`forward` of a torch.autograd.Function that has a `setup_context`"
        )
    if _is_transformed(torch, tensor):
        return f"is inside a transform of torch.func, and has no memory of its own: {_AS_AN_OP}"
    if tensor.is_nested:
        return f"is a nested tensor: pass {name}.to_padded_tensor(0), or each of {name}.unbind()"
    if tensor.layout is not torch.strided:
        return f"is a sparse or blocked tensor ({tensor.layout}): pass {name}.to_dense()"
    if tensor.is_meta:
        return "is a meta tensor, which has no data: pass one that is on the CPU or a GPU"
    if tensor.is_quantized:
        return f"is a quantized tensor: pass {name}.dequantize() or {name}.int_repr()"
    if _NUMPY_DTYPES[tensor.dtype] is None:
        known = ", ".join(map(str, ARRAY_DTYPES))
        return f"has the unsupported dtype {tensor.dtype}: convert it to one of {known}"
    if tensor.is_neg():
        return f"is a lazily negated view: pass {name}.resolve_neg()"
    if tensor.is_conj():
        return f"is a lazily conjugated view: pass {name}.resolve_conj()"
    if tensor._is_zerotensor():
        return f"is a tensor of zeros that has no memory: pass {name}.clone()"
    return (
        "is a tensor whose storage has been freed or is too short for it: give it room with "
        "untyped_storage().resize_(), and fill it"
    )


def forbid_resizing(tensor: Any) -> None:
    """For a tensor whose memory is handed to code that will not ask where it is again."""
    torch = torch_of(tensor)
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
