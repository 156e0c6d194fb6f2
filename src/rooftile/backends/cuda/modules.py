"""Loads kernels' code onto the device, and unloads that of kernels which nothing refers to."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rooftile.backends.cuda.driver import Context
from rooftile.backends.cuda.emitter import ENTRY, EmittedKernel
from rooftile.backends.cuda.reports import Reports

_SHARED_WITHOUT_OPT_IN = 48 << 10


class CudaModule(NamedTuple):
    handle: Any
    function: Any
    number: int  # among the reports, or 0 for a kernel that makes none


class Modules:
    """Its methods need the context to be current."""

    def __init__(self, context: Context, reports: Reports) -> None:
        self.context, self.reports = context, reports
        self._dropped: deque[CudaModule] = deque()

    def load(self, kernel: EmittedKernel, code: bytes) -> CudaModule:
        call, attributes = self.context.call, self.context.api.CUfunction_attribute
        handle = call("cuModuleLoadData", code)
        function = call("cuModuleGetFunction", handle, ENTRY.encode())
        if kernel.shared_bytes > _SHARED_WITHOUT_OPT_IN:
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
        reporting = any(parameter.source == "launch" for parameter in kernel.parameters)
        number = self.reports.register(kernel.program.messages) if reporting else 0
        return CudaModule(handle, function, number)

    def drop_with(self, owner: object, module: CudaModule) -> Callable[[], object]:
        """Gives a function that calls this off."""
        finalizer = weakref.finalize(owner, self._dropped.append, module)
        finalizer.atexit = False
        return finalizer.detach

    def take_dropped(self) -> list[CudaModule]:
        dropped = []
        with suppress(IndexError):
            while True:
                dropped.append(self._dropped.popleft())
        return dropped

    def unload(self, dropped: Sequence[CudaModule]) -> None:
        """Their launches must have ended, and their reports been read."""
        for module in dropped:
            self.context.call("cuModuleUnload", module.handle)
            self.reports.unregister(module.number)
