"""Loads the interpreter of launch lists. It needs only Python's C interface, and no worker."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from string import Template
from typing import Any

import numpy as np

from rooftile.backends.cpu import jit, linker
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import layouts, new_builtin
from rooftile.runtime import dlpack, store
from rooftile.runtime.array import Array
from rooftile.runtime.device import DeviceView
from rooftile.runtime.lists.description import ArgumentForm
from rooftile.runtime.symbolic import worksheet

_OBJECTS = {
    "ndarray": np.ndarray,
    "NoneType": type(None),
    "None": None,
    "Array": Array,
    "DeviceView": DeviceView,
    "address_name": "address",
    "Exception": Exception,
    **{"PyDict_Type": dict, "PyFloat_Type": float, "PyLong_Type": int},
    **{"PyTuple_Type": tuple, "PyUnicode_Type": str},
}
_others: list[linker.Library] = []  # the steps of other back ends


def text() -> str:
    from rooftile.backends.cpu.native import describing, interpreter, notation, tensors

    constants: dict[str, object] = {
        **describing.CONSTANTS,
        **interpreter.CONSTANTS,
        **{form.name: form.value for form in ArgumentForm},
        **{f"{form.name}_FORM": form.value for form in ArgumentForm},
        **{step.name: step.value for step in worksheet.Step},
        "DLPACK_CPU": dlpack.CPU,
        "SLOT_ARGUMENT": worksheet.SLOT,
        "INT_ARGUMENT": worksheet.INT,
        "BYTES_START": bytes.__basicsize__ - 1,
        "REPLAY_BYTES": layouts.REPLAY["size"],
        "TENSOR_BYTES": layouts.TENSOR["size"],
    }
    whole = interpreter.TEXT + describing.TEXT + tensors.TEXT
    return notation.expand(Template(whole).substitute(constants))


def _link(
    key: str, make_text: Callable[[], str], exports: Sequence[str], *, optimize: bool
) -> linker.Library:
    machine = Machine.host()
    code = store.cached_code(
        f"{key} {optimize} {layouts.OF_PYTHON} {jit.code_key(machine)}",
        lambda: jit.compile_object(make_text(), machine, optimize=optimize),
    )
    library = linker.link([code], exports, {name: id(x) for name, x in _OBJECTS.items()})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # entries may outlive this module
    return library


@cache
def _library(optimize: bool) -> linker.Library:
    return _link("lists", text, ("method",), optimize=optimize)


def functions_of(
    source: str, records: Mapping[str, Sequence[str]], exports: Sequence[str]
) -> dict[str, int]:
    """Another back end's steps, in `notation`. Each field of its records is one word."""

    def expanded() -> str:
        from rooftile.backends.cpu.native import notation

        own = {name: {f: 8 * i for i, f in enumerate(fields)} for name, fields in records.items()}
        return notation.expand(source, layouts.RECORDS | own)

    _others.append(_link(f"steps {records} {source}", expanded, exports, optimize=True))
    return _others[-1].addresses


def entry(shelf: tuple[object, ...]) -> Callable[..., Any]:
    """The function `replay(*arguments)`: see `layouts.SHELF`.

    Optimising the interpreter takes longer than a CPU's first kernel does. It is done for a GPU,
    whose compiler is slower anyway, and which idles when the host is late.
    """
    replay: Callable[..., Any] = new_builtin(_library(bool(_others)).addresses["method"], shelf)
    return replay
