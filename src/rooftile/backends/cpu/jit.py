"""From LLVM IR to an object, or to a listing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from rooftile.backends.cpu.binding import in_given_order, llvm, lock, pass_builder, pass_manager
from rooftile.backends.cpu.machine import SCHEDULED, VECTOR_LOOP, Machine
from rooftile.errors import InternalError
from rooftile.runtime import room
from rooftile.runtime.device import Listing

# At least half as much again as LLVM was seen to take, on each of ten kinds of kernel.
_ROOM_BYTES = 6 << 20
_ROOM_PER_LINE = 3500
_ROOM_PER_CHARACTER = 16

_FEW_PASSES = "sroa simplify_cfg instruction_combine loop_rotate loop_unroll simplify_cfg".split()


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


@contextmanager
def _module(text: str, machine: Machine, optimize: bool) -> Iterator[Any]:
    with lock, _context(text) as context:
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
                _optimize(module, target, text)
            # ARM's scheduler starts loads early, and spills a block of sums to make room for them.
            keeps_order = text.startswith(SCHEDULED) and "neon" in machine.features
            with in_given_order() if keeps_order else nullcontext():
                yield module


def _context(text: str) -> Any:
    """A context keeps every type and constant that it has seen, so each module gets its own."""
    size = _ROOM_BYTES + _ROOM_PER_LINE * text.count("\n") + _ROOM_PER_CHARACTER * len(text)
    room.require(size, "compiling this kernel")
    return llvm.create_context()


def _optimize(module: Any, target: Any, text: str) -> None:
    """LLVM's O2, less its vectorisers and unroller: the code generator has made those choices.

    Code that is scheduled as well runs as fast after a few passes, which take a fifth of the time.
    """
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.slp_vectorization = options.loop_unrolling = False
        options.loop_vectorization = options.loop_interleaving = VECTOR_LOOP in text
        with pass_builder(target, options) as builder:
            few = _FEW_PASSES if text.startswith(SCHEDULED) else None
            with pass_manager(builder, few) as passes:
                passes.run(module, builder)


@cache
def _target_machine(machine: Machine, optimize: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for the native code's few lines of assembly
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu,
        features=machine.feature_string,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",  # a constant is then one operand, and costs no register for its address
    )
