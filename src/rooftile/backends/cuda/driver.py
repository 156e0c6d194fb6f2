"""NVIDIA's driver: starting it, calling it within a device's context, and its errors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from rooftile.backends.cuda import toolkit
from rooftile.errors import DeviceError

_INTERFACE = 12000
_SPAWN = "CUDA does not survive a fork: start worker processes with multiprocessing's spawn method"
_NO_DRIVER = (
    "no NVIDIA driver was found: install release 580 or later, or give this container access to "
    "the GPU"
)
_UPGRADE = "upgrade the NVIDIA driver to release 580 or later"
_REMEDIES = {
    "NO_DEVICE": "no NVIDIA GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "STUB_LIBRARY": _NO_DRIVER,
    "NOT_INITIALIZED": _SPAWN,
    "SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ: restart the machine",
    "CALL_REQUIRES_NEWER_DRIVER": _UPGRADE,
    "INVALID_IMAGE": _UPGRADE,
    "NO_BINARY_FOR_GPU": _UPGRADE,
    "DEVICE_UNAVAILABLE": "another process has the GPU to itself: end it, or use another GPU",
    "OUT_OF_MEMORY": "the GPU is out of memory: drop arrays, or call torch.cuda.empty_cache()",
    "STREAM_CAPTURE_IMPLICIT": "a graph is being captured: make its stream the current one",
    "LAUNCH_OUT_OF_RESOURCES": "use fewer units in a cube, or smaller local arrays",
}
# After one of these every call fails, until the process ends.
_STICKY = frozenset(
    {"ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE"}
    | {"INVALID_PC", "HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"}
    | {"ECC_UNCORRECTABLE", "CONTAINED", "TENSOR_MEMORY_LEAK", "EXTERNAL_DEVICE"}
)
_RESTART = (
    "a kernel has ruined this process's CUDA context, so restart the process. To find the cause, "
    'run the kernel with its checks on, or on the device "sim:h100"'
)


class DriverError(DeviceError):
    """A call that the driver refused. `fatal` tells whether the context is lost."""

    code = ""
    fatal = False


def _error(function: str, status: Any) -> DriverError:
    code = status.name.removeprefix("CUDA_ERROR_")
    remedy = _RESTART if code in _STICKY else _REMEDIES.get(code)
    made = DriverError(f"{function} failed with {status.name}{f': {remedy}' if remedy else ''}")
    made.code, made.fatal = code, code in _STICKY
    return made


class Driver:
    def __init__(self) -> None:
        self.api = toolkit.bindings("driver")
        self.forked = False  # whether this is the child of the process that started the driver
        self.ruined = False  # whether a fatal error has been raised
        self._addresses: dict[str, int] = {}
        try:
            self.version: int = self.call("cuDriverGetVersion")
        except RuntimeError:  # how the bindings say that a library is missing
            raise DeviceError(_NO_DRIVER) from None
        needed = self.api.CUDA_VERSION // 1000  # a cubin loads on any driver of its major release
        if 0 < self.version // 1000 < needed:
            found = f"{self.version // 1000}.{self.version % 1000 // 10}"
            raise DeviceError(f"the driver is for CUDA {found}, and {needed} is needed: {_UPGRADE}")
        self.call("cuInit", 0)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

    def call(self, function: str, *args: Any) -> Any:
        """What `function` gives after its status: None, one value or a tuple."""
        if self.forked:
            raise DeviceError(_SPAWN)
        result = getattr(self.api, function)(*args)
        if result[0]:
            raise self.refusal(function, result[0])
        return result[1:] if len(result) > 2 else result[1] if len(result) == 2 else None

    def address_of(self, function: str) -> int:
        """For calls that go round the bindings. Its parameters are those of CUDA 12 and 13."""
        if function not in self._addresses:
            found, _ = self.call("cuGetProcAddress", function.encode(), _INTERFACE, 0)
            self._addresses[function] = int(found)
        return self._addresses[function]

    def refusal(self, function: str, status: int) -> DriverError:
        made = _error(function, self.api.CUresult(status))
        self.ruined |= made.fatal
        return made


class Context:
    """A device's primary context, which torch and CuPy use too.

    It is current only within `with`, so the caller's own current device stays as it was.
    """

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self.api, self.call = driver.api, driver.call
        self._device = self.call("cuDeviceGet", index)

    @cached_property
    def handle(self) -> Any:
        """Taken on first use, since a context costs much memory on a GPU that is only listed."""
        return self.call("cuDevicePrimaryCtxRetain", self._device)

    def is_active(self) -> bool:
        """Whether anything in this process has used the device."""
        return bool(self.call("cuDevicePrimaryCtxGetState", self._device)[1])

    def is_current(self) -> bool:
        return int(self.call("cuCtxGetCurrent")) == int(self.handle)

    def __enter__(self) -> None:
        self.call("cuCtxPushCurrent", self.handle)

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()  # its status can only repeat a sticky error

    def model(self) -> str:
        name: bytes = self.call("cuDeviceGetName", 256, self._device)
        return name.partition(b"\0")[0].decode(errors="replace")

    def memory_bytes(self) -> int:
        return int(self.call("cuDeviceTotalMem", self._device))

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", which, self._device))

    def new_event(self, *, timed: bool = False) -> Any:
        flags = 0 if timed else self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        with self:
            return self.call("cuEventCreate", flags)

    @contextmanager
    def event(self, *, timed: bool = False) -> Iterator[Any]:
        """The driver keeps a destroyed event for as long as a stream waits for it."""
        event = self.new_event(timed=timed)
        try:
            yield event
        finally:
            self.api.cuEventDestroy(event)

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """Allow calls that no graph should replay, which would otherwise end its capture."""
        relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            self.api.cuThreadExchangeStreamCaptureMode(previous)
