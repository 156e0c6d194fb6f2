"""Finds the C functions with which a launch list reads and makes torch's tensors.

Its Python methods would take most of the time of a small op. All but two facts come from DLPack and
from torch's stable C interface. Those two, where a tensor keeps its C++ object and where that keeps
its dispatch keys, are checked against a real tensor. Whatever is not as expected leaves the work to
Python, which is slower and as right.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np

_STABLE = {
    "is_grad_enabled": "grad_mode_is_enabled",
    "storage_offset": "get_storage_offset",
    "storage_size": "get_storage_size",
    "empty": "empty_strided",
    "address": "get_data_ptr",
    "delete": "delete_tensor_object",
}
# The table's fields, and the words in each. `modes` are questions whose answers must be false.
FIELDS = dict.fromkeys(("read", "wrap", *_STABLE), 1) | {
    "keys_at": 1,
    "plain_keys": 4,
    "requires_grad": 1,
    "modes": 4,
}
_WRAP = "_Z16THPVariable_WrapRKN2at10TensorBaseE"
_WRAP_ON_WINDOWS = "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"
_BACKENDS = "CPU", "CUDA"
_OBJECT_WORDS = 22  # no build of torch has a smaller TensorImpl


class TorchAccess(NamedTuple):
    table: Any
    library: ctypes.CDLL
    held: tuple[object, ...]

    @property
    def address(self) -> int:
        return ctypes.addressof(self.table)

    def type_code(self, dtype: np.dtype[Any]) -> int:
        code: int = self.library[f"aoti_torch_dtype_{dtype.name}"]()
        return code

    def device_codes(self, device: Any) -> tuple[int, int]:
        return self.library[f"aoti_torch_device_type_{device.type}"](), device.index or 0


found: dict[int, TorchAccess | None] = {}  # by the id of the module


def find(torch: Any, tensor: Any) -> TorchAccess | None:
    if id(torch) not in found:
        try:
            access = _look(torch, tensor)
        except (AttributeError, OSError, ValueError):
            access = None
        found.setdefault(id(torch), access)
    return found[id(torch)]


def _dlpack_reader(torch: Any) -> int:
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
    )
    table = (ctypes.c_int64 * 6).from_address(address)  # a version, an older table, four functions
    return int(table[5]) if table[0] & 0xFFFFFFFF == 1 else 0


def _look(torch: Any, tensor: Any) -> TorchAccess | None:
    native, levels = torch._C, vars(torch.autograd.forward_ad)
    inner = ctypes.c_int64.from_address(id(tensor) + object.__basicsize__).value
    if inner != tensor._cdata or not (read := _dlpack_reader(torch)):
        return None
    words = list((ctypes.c_uint64 * _OBJECT_WORDS).from_address(inner))
    if words.count(own_keys := native._dispatch_keys(tensor).raw_repr()) != 1:
        return None

    def keys(*names: str) -> int:
        sets = [native.DispatchKeySet(getattr(native.DispatchKey, name)) for name in names]
        return int(np.bitwise_or.reduce([each.raw_repr() for each in sets]))

    if sys.platform == "win32":  # which looks for a name in no library but the one that is asked
        library, wrapper = ctypes.CDLL("torch_cpu"), ctypes.CDLL("torch_python")[_WRAP_ON_WINDOWS]
    else:
        wrapper = (library := ctypes.CDLL(native.__file__))[_WRAP]
    functions = [wrapper, *(library[f"aoti_torch_{name}"] for name in _STABLE.values())]
    wrap, *stable = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
    held = (
        sys.intern("requires_grad"),
        lambda: levels["_current_level"] >= 0,
        *(native._is_tracing, native._len_torch_dispatch_stack),
        native._is_torch_function_mode_enabled,
    )
    fields = [
        *(read, wrap, *stable, words.index(own_keys)),
        *(keys(on, f"Autocast{on}", "ADInplaceOrView", f"Autograd{on}") for on in _BACKENDS),
        *(keys(on, f"Autocast{on}") for on in _BACKENDS),  # under `inference_mode`
        *map(id, held),
    ]
    return TorchAccess((ctypes.c_uint64 * len(fields))(*fields), library, held)
