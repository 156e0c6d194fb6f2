"""Loads the interpreter of launch lists. It needs only Python's C interface, and no worker."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from string import Template
from typing import Any

import numpy as np

from rooftile.backends.cpu import jit, linker
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import layouts, new_builtin
from rooftile.runtime import store
from rooftile.runtime.lists.description import ArgumentForm
from rooftile.runtime.symbolic import worksheet

_OBJECTS = {
    "ndarray": np.ndarray,
    "NoneType": type(None),
    "None": None,
    "Exception": Exception,
    **{"PyDict_Type": dict, "PyFloat_Type": float, "PyLong_Type": int},
    **{"PyTuple_Type": tuple, "PyUnicode_Type": str},
}


def text() -> str:
    from rooftile.backends.cpu.native import describing, interpreter, notation, tensors

    constants: dict[str, object] = {
        **describing.CONSTANTS,
        **interpreter.CONSTANTS,
        **{form.name: form.value for form in ArgumentForm},
        **{f"{form.name}_FORM": form.value for form in ArgumentForm},
        **{step.name: step.value for step in worksheet.Step},
        "SLOT_ARGUMENT": worksheet.SLOT,
        "INT_ARGUMENT": worksheet.INT,
        "BYTES_START": bytes.__basicsize__ - 1,
        "REPLAY_BYTES": layouts.REPLAY["size"],
        "TENSOR_BYTES": layouts.TENSOR["size"],
    }
    whole = interpreter.TEXT + describing.TEXT + tensors.TEXT
    return notation.expand(Template(whole).substitute(constants))


@cache
def _library() -> linker.Library:
    machine = Machine.host()
    code = store.cached_code(
        f"lists {layouts.OF_PYTHON} {jit.code_key(machine)}",
        lambda: jit.compile_object(text(), machine, optimize=False),
    )
    library = linker.link([code], ("method",), {name: id(x) for name, x in _OBJECTS.items()})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # entries may outlive this module
    return library


def entry_maker() -> Callable[[tuple[object, ...]], Callable[..., Any]]:
    """Makes the function `replay(*arguments)` for a shelf: see `layouts.SHELF`."""
    return partial(new_builtin, _library().addresses["method"])
