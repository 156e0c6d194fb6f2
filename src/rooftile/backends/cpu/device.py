"""The CPU as a target and as a device. LLVM loads only once it is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from rooftile.backends.cpu import host
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.nodes import Program
from rooftile.runtime.device import Device, Executable, Listing, Target
from rooftile.runtime.properties import Properties


class CpuTarget(Target):
    def __init__(self, machine: Machine | None) -> None:
        """With no machine, this computer's own."""
        self._machine = machine

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return _properties(self._machine, host.thread_count())

    def listing(self, program: Program) -> Listing:
        from rooftile.backends.cpu import codegen, jit

        machine = self._machine or Machine.host()
        module = codegen.emit(program, machine)
        parts = [jit.listing(text, machine) for text in (module.text, *module.pieces)]
        source, assembly = "".join(p.source for p in parts), "".join(p.assembly for p in parts)
        return Listing(source, assembly, module.outcome())


class CpuDevice(Device):
    name = "cpu"
    _target = CpuTarget(None)

    @property
    def properties(self) -> Properties:
        return _properties(None, host.thread_count())

    @property
    def _identity(self) -> str:
        return _identity(host.thread_count())

    def _load(self, program: Program) -> Executable:
        from rooftile.backends.cpu import executable

        return executable.load(program)

    @property
    def _launches_natively(self) -> bool:
        return True

    def _add_launches(self, sheet: Any, launches: Sequence[Any], *, as_graph: bool) -> None:
        from rooftile.backends.cpu import native

        native.add_launches(sheet, launches)

    def _list_functions(
        self, text: str, records: Mapping[str, Sequence[str]], exports: Sequence[str]
    ) -> dict[str, int]:
        from rooftile.backends.cpu import lists

        return lists.functions_of(text, records, exports)

    def _list_interpreter(self) -> Callable[[tuple[object, ...]], Callable[..., Any]]:
        from rooftile.backends.cpu import lists

        return lists.entry


@cache
def _properties(named: Machine | None, threads: int) -> Properties:
    machine = named or Machine.host()
    return Properties(
        model=named.cpu if named else host.model(),
        cores=threads,
        plane_dim=machine.vector_bytes // 4,
        plane_dims=(1, 2, 4, 8, 16, 32, 64),
        vector_bytes=machine.vector_bytes,
        vector_registers=machine.vector_registers,
        shared_bytes=16 << 20,  # both live on the heap; a matmul packs its panels in this one
        local_bytes=2 << 20,
        max_units=1024,
        max_cube_count=(2**31 - 1, 2**31 - 1, 2**31 - 1),
        fma=machine.has_fma,
        cache_bytes=host.TYPICAL_CACHES if named else host.cache_bytes(),
    )


@cache
def _identity(threads: int) -> str:
    machine = Machine.host()
    vectors = f"{8 * machine.vector_bytes}-bit vectors"
    return f"{host.model()} ({machine.cpu}, {vectors}), {threads} thread{'s' * (threads > 1)}"
