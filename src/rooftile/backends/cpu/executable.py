"""Turns a program into a function that launches it."""

from __future__ import annotations

import ctypes
import marshal
import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from rooftile.backends.cpu import jit, linker, native
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.messages import Message
from rooftile.ir.nodes import Program
from rooftile.ir.printer import fingerprint
from rooftile.runtime import store
from rooftile.runtime.device import Executable

_MARSHAL_VERSION = 4  # every Python that shares the store reads it
_LONG_OPS = 1000  # a task with fewer ops ends soon, unless it loops or its atomics group tasks

_loaded: WeakValueDictionary[str, native.LoadedCode] = WeakValueDictionary()


def load(program: Program) -> Executable:
    key = fingerprint(program)
    if (code := _loaded.get(key)) is None:
        stored = store.cached_code(f"{key} {jit.code_key(Machine.host())}", lambda: _build(program))
        code = _loaded[key] = link(*marshal.loads(stored))
    return bind(code, program)


def _build(program: Program) -> bytes:
    """The arguments of `link`."""
    from rooftile.backends.cpu import codegen

    machine = Machine.host()
    module = codegen.emit(program, machine)
    code, *pieces = (jit.compile_object(text, machine) for text in (module.text, *module.pieces))
    return marshal.dumps((code, module.scratch_bytes, pieces, module.exports), _MARSHAL_VERSION)


def link(
    code: bytes,
    scratch_bytes: int,
    pieces: Sequence[bytes] = (),
    exports: Sequence[str] = ("tasks", "run"),
) -> native.LoadedCode:
    return native.LoadedCode(linker.link([code, *pieces], exports, {}), scratch_bytes)


def bind(code: native.LoadedCode, program: Program) -> Executable:
    """Programs that differ only in their messages' texts and lines share code, but not this."""
    messages, params = program.messages, program.params

    def on_print(index: int, words: int) -> None:
        if sys.stdout is not None:
            # One write, so that the lines of different threads stay whole.
            sys.stdout.write(messages[index].text(_fields(messages[index], words)))

    def on_fault(index: int, words: int) -> None:
        raise messages[index].fault(_fields(messages[index], words))

    def to_bits(position: int, number: Any) -> int:
        with np.errstate(all="ignore"):
            return int.from_bytes(params[position].dtype.dtype.type(number).tobytes(), "little")

    kinds = program.census()
    may_run_long = sum(kinds.values()) > _LONG_OPS or not {"for", "loop", "atomic"}.isdisjoint(
        kinds
    )
    return native.entry(
        code, may_run_long, program.over_rank or 3, params, on_print, on_fault, to_bits
    )


def _fields(message: Message, address: int) -> Sequence[Any]:
    return message.decode((ctypes.c_uint64 * len(message.fields)).from_address(address)[:])
