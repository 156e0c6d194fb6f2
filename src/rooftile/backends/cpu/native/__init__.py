"""The native part of a launch. It is written in LLVM IR, since users have no C compiler.

It calls a kernel's two generated functions:

- `i64 tasks(ptr args)` counts the independent tasks.
- `i32 run(ptr args, i64 begin, i64 end, ptr scratch, ptr context)` runs some of them.

`args` is 8-byte words: the grid, then for a number its bits, and for an array its address, extents
and strides in bytes. `scratch` is the thread's own, and page-aligned. `context` holds a function
for `print`, one for a failed check, the address of an i32 that is set when the launch must end, and
the workspace.

| Module | Job |
|---|---|
| `call` | reads Python's arguments, and raises its exceptions |
| `batches` | does the same for the launches of a list |
| `dealing` | who runs which tasks |
| `pool` | the worker threads |
| `guests` | OpenMP's threads, in the workers' place |
| `stints` | calling a kernel's code, and interrupting it |
| `scratch` | the threads' memory |
| `workspace` | the memory that a launch's threads share, and two more generated functions |
| `system` | the calls to each operating system |
| `source` | all of those as one text |
| `interpreter`, `describing`, `tensors` | a second text, which replays launch lists |
| `layouts`, `notation` | the records, and the shorthand that the others are written in |
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rooftile.backends.cpu import host, jit, linker, openmp
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import layouts
from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.nodes import Buffer, Scalar
from rooftile.runtime import store
from rooftile.runtime.device import Executable
from rooftile.runtime.lists.actions import KernelLaunch
from rooftile.runtime.symbolic.arrays import Ints
from rooftile.runtime.symbolic.launches import ArrayStart, word_for
from rooftile.runtime.symbolic.numbers import Size, word_of
from rooftile.runtime.symbolic.worksheet import Step, Worksheet


def _place_workers() -> None:
    """Workers would otherwise inherit the one core that OpenMP has pinned their caller to."""
    mask, size = sum(1 << core for core in openmp.cores_before_binding()), layouts.AFFINITY_BYTES
    ctypes.memmove(_runtime()["affinity"], mask.to_bytes(size, "little"), size)


def _find_team(record: int, sign_in: int) -> int:
    """The processor-time clock of a thread of this thread's OpenMP team, or 0."""
    if (runtime := openmp.shared_runtime()) is None:
        return 0
    for name in layouts.OPENMP.keys() - {"size"}:
        address = ctypes.cast(runtime[name], ctypes.c_void_p).value
        _word(record + layouts.OPENMP[name]).value = address or 0
    return openmp.team_clock(runtime, sign_in) or 0


# The Python objects that the native code names.
_OBJECTS = {
    "ndarray": np.ndarray,
    "thread_count": host.thread_count,
    "place_workers": _place_workers,
    "find_team": _find_team,
    "LaunchError": LaunchError,
    "DeviceError": DeviceError,
    "None": None,
}

# From the address of a PyMethodDef, and the object that it gets as `self`.
new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)(
    ("PyCFunction_New", ctypes.pythonapi)
)


class LoadedCode:
    """A kernel's loaded functions, and the scratch memory that they need."""

    def __init__(self, library: linker.Library, scratch_bytes: int) -> None:
        self.library, self.scratch_bytes = library, scratch_bytes


def entry(
    code: LoadedCode,
    may_run_long: bool,
    grid_rank: int,
    params: Sequence[Buffer | Scalar],
    on_print: Callable[[int, int], None],
    on_fault: Callable[[int, int], None],
    to_bits: Callable[[int, Any], int],
) -> Executable:
    """A builtin function that launches `code`, and keeps it loaded.

    The first two callbacks get a message's index and the address of its words, and what they raise
    ends the launch. `to_bits` converts the argument at a position to its narrow float type.
    """
    kinds = [_kind(param) for param in params]
    callbacks = {"on_print": on_print, "on_fault": on_fault, "to_bits": to_bits}
    fields = {
        **code.library.addresses,
        "scratch_bytes": code.scratch_bytes,
        "may_run_long": may_run_long,
        **{name: id(callback) for name, callback in callbacks.items()},
        "grid_rank": grid_rank,
        "params": len(kinds),
        "words": grid_rank + sum(1 + 2 * max(kind, 0) for kind in kinds),
    }
    record = np.array([0] * (layouts.KERNEL["kinds"] // 8) + kinds, np.int64)
    for name, value in fields.items():
        record[layouts.KERNEL[name] // 8] = value
    run: Executable = new_builtin(_runtime()["method"], (record, params, callbacks, code))
    return run


def add_launches(sheet: Worksheet, launches: Sequence[KernelLaunch]) -> None:
    """One step for them all, as `batches` reads it."""
    fields = [_runtime()["launch_batch"], host.thread_count()]
    for launch in launches:
        fields += _launch_fields(sheet, launch.run, launch.grid, launch.values)
    sheet.add(Step.LAUNCH, *fields)


def _launch_fields(sheet: Worksheet, run: Any, grid: Ints, values: list[Any]) -> list[int]:
    """For a function from `entry`."""
    record, params = run.__self__[:2]
    words, sizes = list(grid), list(grid)  # the sizes are what its duration depends on
    for param, value in zip(params, values, strict=True):
        if isinstance(param, Buffer):
            words += (ArrayStart(value.block, value.offset), *value.shape, *value.strides)
            sizes += value.shape
        else:
            words.append(word_for(value, param.dtype))
            sizes += words[-1:] if not param.dtype.is_float else ()
    first = sheet.fixed_words([word if type(word) is int else 0 for word in words])
    sums: list[int] = []
    for at, word in enumerate(words, first):
        if type(word) is ArrayStart:
            sums += (at, word.block.address, word_of(sheet, word.offset))
        elif type(word) is Size:
            sums += (at, word.in_word(), sheet.word_with(0))
    varying = {size.word for size in sizes if type(size) is Size}
    fixed = hash(tuple([size for size in sizes if type(size) is int]))
    sheet.constant(run)  # which keeps the code loaded
    length = 5 + len(varying) + len(sums)
    return [length, record.ctypes.data, first, fixed, len(varying), *varying, *sums]


def _kind(param: Buffer | Scalar) -> int:
    if isinstance(param, Buffer):
        return param.ndim
    if param.dtype.is_float:
        return {32: layouts.F32, 64: layouts.F64}.get(param.dtype.bits, layouts.NARROW_FLOAT)
    return layouts.INT if param.dtype.is_int else layouts.BOOL


def _compile(machine: Machine) -> bytes:
    """It is mostly calls and atomics: optimising would delay a first launch and gain little."""
    from rooftile.backends.cpu.native import source

    return jit.compile_object(source.text(machine), machine, optimize=False)


# What a forked child sets to 0, since it has only the thread that forked.
_OF_OTHER_THREADS = ("workers", "taken", "sleep_bans", "spares_locked", "updating", "main_place")
_linked: dict[str, linker.Library] = {}


def _runtime() -> dict[str, int]:
    """The addresses of the process's one copy of the native code."""
    if not _linked:
        machine = Machine.host()
        code = store.cached_code(
            f"native {layouts.ARRAY} {jit.code_key(machine)}", lambda: _compile(machine)
        )
        imports = {name: id(value) for name, value in _OBJECTS.items()}
        functions = "method", "launch_batch", "set_up", "forget_team"
        exports = (*functions, "main_thread", "affinity", *_OF_OTHER_THREADS)
        library = linker.link([code], exports, imports)
        addresses = library.addresses
        if failure := ctypes.PYFUNCTYPE(ctypes.c_int)(addresses["set_up"])():
            raise DeviceError(f"the cpu device could not start: {os.strerror(failure)}")
        _word(addresses["main_thread"]).value = threading.main_thread().ident or 0
        _linked.setdefault("runtime", library)  # if threads raced here, all use the first
    return _linked["runtime"].addresses


def _word(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def _after_fork() -> None:
    if _linked:
        addresses = _runtime()
        for name in _OF_OTHER_THREADS:
            _word(addresses[name]).value = 0
        _word(addresses["main_thread"]).value = threading.get_ident()
        ctypes.PYFUNCTYPE(None)(addresses["forget_team"])()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
