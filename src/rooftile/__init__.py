"""Write a compute kernel once in Python; run it at the hardware's roofline."""

import os as _os
import sys as _sys
from importlib import import_module as _import
from typing import TYPE_CHECKING

from rooftile import _lazy
from rooftile.errors import (
    CompileError,
    DeviceError,
    Error,
    InvalidConfig,
    KernelError,
    LaunchError,
    TuneError,
)

if TYPE_CHECKING:
    from rooftile import ops as ops
    from rooftile import tile as tile
    from rooftile import tune as tune
    from rooftile.gradients.tape import Tape
    from rooftile.graphs import graph
    from rooftile.language.api import *  # noqa: F403
    from rooftile.runtime.array import Array, asarray, empty, zeros
    from rooftile.runtime.registry import device, devices, synchronize
    from rooftile.runtime.settings import settings
    from rooftile.tune import Work, autotune
    from rooftile.tune.profile import profile

# ruff: noqa: F405
__all__ = [
    "Array",
    "CompileError",
    "Const",
    "DeviceError",
    "Error",
    "InvalidConfig",
    "KernelError",
    "LaunchError",
    "Tape",
    "Tensor",
    "TuneError",
    "Work",
    "asarray",
    "atan2",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "autotune",
    "bf16",
    "bitcast",
    "bool_",
    "cdiv",
    "ceil",
    "check_index",
    "clz",
    "copysign",
    "cos",
    "cube_count",
    "cube_dim",
    "cube_pos",
    "device",
    "device_properties",
    "devices",
    "dot4",
    "empty",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f32",
    "f64",
    "floor",
    "fma",
    "function",
    "graph",
    "i8",
    "i16",
    "i32",
    "i64",
    "in_kernel",
    "isinf",
    "isnan",
    "kernel",
    "lane",
    "lgamma",
    "local",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "mul_hi",
    "plane_all",
    "plane_any",
    "plane_ballot",
    "plane_broadcast",
    "plane_dim",
    "plane_exclusive_sum",
    "plane_inclusive_sum",
    "plane_max",
    "plane_min",
    "plane_pos",
    "plane_prod",
    "plane_shuffle",
    "plane_shuffle_down",
    "plane_shuffle_up",
    "plane_shuffle_xor",
    "plane_sum",
    "popcount",
    "position",
    "prefetch",
    "profile",
    "rint",
    "rsqrt",
    "settings",
    "shared",
    "sin",
    "sqrt",
    "struct",
    "sync_cube",
    "sync_plane",
    "synchronize",
    "tan",
    "tanh",
    "trunc",
    "u8",
    "u16",
    "u32",
    "u64",
    "unit_pos",
    "unroll",
    "vector",
    "where",
    "zeros",
]

if not TYPE_CHECKING:
    _PARTS = {
        "runtime.array": "Array asarray empty zeros",
        "runtime.registry": "device devices synchronize",
        "runtime.settings": "settings",
        "gradients.tape": "Tape",
        "graphs": "graph",
        "tune": "Work autotune",
        "tune.profile": "profile",
    }
    _PARTS["language.api"] = " ".join({*__all__} - {*globals(), *" ".join(_PARTS.values()).split()})
    __getattr__, __dir__ = _lazy.loader(globals(), _PARTS, packages="ops tile tune")

    # These hooks must be in place before any part loads. Their modules load when they are called.
    if hasattr(_os, "register_at_fork"):
        _os.register_at_fork(
            before=lambda: _import("rooftile.runtime.forking").before(),
            after_in_parent=lambda: _import("rooftile.runtime.forking").release(),
            after_in_child=lambda: _import("rooftile.runtime.forking").in_child(),
        )

    # What we do once the program has imported one of these.
    _AFTER_IMPORT = {
        "threadpoolctl": lambda: _import("rooftile._thread_limits").register(),
        "torch._dynamo": lambda: _import("rooftile._dynamo").keep_out(),
    }

    class _ImportWatcher:
        def find_spec(self, name, path=None, target=None):
            step = _AFTER_IMPORT.get(name)
            return step and _import("rooftile._after_import").find_spec(self, name, path, step)

    _sys.meta_path.insert(0, _ImportWatcher())
    for _name in _AFTER_IMPORT:
        if _sys.modules.get(_name):
            _AFTER_IMPORT[_name]()
