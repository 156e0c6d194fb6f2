"""Everything that calls LLVM: optimising, making objects, and loading them into the process."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from rooftile.backends.cpu.machine import Machine
from rooftile.errors import InternalError
from rooftile.runtime import forking
from rooftile.runtime.device import Listing

# LLVM's target machines serve one thread at a time, and a fork must not catch one in use.
_lock = forking.hold_across_fork(threading.RLock())

_library_numbers = itertools.count()


@cache
def code_key(machine: Machine) -> str:
    """What an object depends on, apart from its source."""
    return f"{machine.triple} {machine.cpu} {machine.feature_string} {llvm.llvm_version_info}"


def compile_object(text: str, machine: Machine, *, optimize: bool = True) -> bytes:
    with _module(text, machine, optimize) as module:
        return bytes(_target_machine(machine, optimize).emit_object(module))


def listing(text: str, machine: Machine) -> Listing:
    with _module(text, machine, True) as module:
        return Listing(str(module), _target_machine(machine, True).emit_assembly(module))


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Load an object, and give the addresses of its `exports`.

    It is never unloaded, since a daemon thread may still be running it while Python exits.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in (names := list(exports)):
        builder.export_symbol(name)
    with _lock:
        try:
            library = builder.link(_linker(), f"rooftile{next(_library_numbers)}")
        except RuntimeError as error:
            raise InternalError(f"generated code did not link: {error}") from None
        library.detach()
    return {name: library[name] for name in names}


@contextmanager
def _module(text: str, machine: Machine, optimize: bool) -> Iterator[Any]:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with _lock, llvm.create_context() as context:
        target = _target_machine(machine, optimize)
        heading = f'target triple = "{machine.triple}" target datalayout = "{target.target_data}" '
        try:
            module = llvm.parse_assembly(heading + text, context)
        except RuntimeError as error:
            raise InternalError(f"generated LLVM IR did not parse: {error}") from None
        with module:
            try:
                module.verify()  # LLVM's passes abort the process on what this finds
            except RuntimeError as error:
                raise InternalError(f"generated LLVM IR is not valid: {error}") from None
            if optimize:
                _optimize(module, target)
            yield module


def _optimize(module: Any, target: Any) -> None:
    """LLVM's O2, less its vectorisers and unroller: the code generator has made those choices."""
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_interleaving = options.loop_unrolling = False
        with (
            llvm.create_pass_builder(target, options) as builder,
            builder.getModulePassManager() as passes,
        ):
            passes.run(module, builder)


@cache
def _target_machine(machine: Machine, optimize: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu,
        features=machine.feature_string,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",  # a constant is then one operand, and costs no register for its address
    )


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together, as the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
