"""What a back end provides.

A back end is a package under `rooftile.backends` with three functions. `spec` is what follows the
colon in a name such as `cuda:0`, or "".

- `open_device(spec) -> Device`, or a DeviceError that names the remedy.
- `find_devices() -> list[str]`: the names of the devices present, or none.
- `open_target(spec) -> Target`, which needs no such device.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rooftile.ir.nodes import Program
from rooftile.ir.types import DType
from rooftile.runtime.properties import Properties

if TYPE_CHECKING:
    from rooftile.ir.report.outcome import CodeOutcome


@dataclass(eq=False, slots=True)  # not frozen, which would slow each launch on GPU tensors
class DeviceView:
    """A strided view of memory that the host cannot address. It reads like a NumPy array."""

    device: Device
    memory: Any  # the back end's own handle, which keeps the allocation alive
    offset: int  # bytes from the start of `memory` to element (0, ..., 0)
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: np.dtype[Any]
    writeable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# What a launch passes for an array: host memory is always a NumPy view.
Operand: TypeAlias = "np.ndarray[Any, Any] | DeviceView"

# `run(grid, *args)`. The grid is a tuple of ints, none of them 0 (see `Program`). Each argument is
# an Operand that matches its Buffer, or a Python or NumPy number that its Scalar's type holds.
Executable: TypeAlias = Callable[..., None]


@dataclass(frozen=True)
class Listing:
    source: str
    assembly: str
    outcome: CodeOutcome | None = None  # for a kernel's report, unless it is that of any GPU


class Target(ABC):
    """A kind of hardware that code can be generated for."""

    properties: Properties

    @abstractmethod
    def listing(self, program: Program) -> Listing:
        """The code generated for `program`, which stays unchanged."""


class Device(ABC):
    """Something that runs kernels. The defaults suit one that works in host memory."""

    name: str
    on_host = True  # whether its operands are NumPy arrays
    simulated = False
    _target: Target

    @property
    def properties(self) -> Properties:
        return self._target.properties

    @property
    @abstractmethod
    def _identity(self) -> str:
        """Equal for devices whose timings carry over: the model, driver and thread count."""

    @abstractmethod
    def _load(self, program: Program) -> Executable:
        """Compile `program`, which stays unchanged, or fetch its code from the store."""

    @property
    def _launches_natively(self) -> bool:
        """Whether it has `_add_launches`. If not, a list calls each executable through Python."""
        return False

    def _add_launches(self, sheet: Any, launches: Sequence[Any], *, as_graph: bool) -> None:
        """Add to a list's worksheet a step that makes these `KernelLaunch`es, in order."""
        raise NotImplementedError

    def _prepared(
        self, run: Executable, grid: tuple[int, ...], values: Sequence[Any]
    ) -> Callable[[], None]:
        """One launch, to be repeated with the least work on the host."""
        return partial(run, grid, *values)

    def _expect_launches(self, count: int) -> None:  # noqa: B027 - only a queue cares
        """A list is about to call so many executables, whose work is best submitted together."""

    def _current_order(self) -> Hashable | None:
        """Work runs in order while this stays equal. None while it is captured for later."""
        return 0

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        """Dense, row-major and uninitialised."""
        return np.empty(shape, dtype.dtype)

    def _read(self, source: Operand) -> np.ndarray[Any, Any]:
        """A copy on the host, once earlier launches have ended. It raises their faults."""
        return np.array(source, order="C")

    def _write(self, target: Operand, values: np.ndarray[Any, Any]) -> None:
        """Copy in host values of the same shape and dtype, touching no other byte."""
        assert isinstance(target, np.ndarray)
        target[...] = values

    def synchronize(self) -> None:  # noqa: B027 - host launches end before they return
        """Wait for every launch, and raise the first fault among them."""

    def _wait(self) -> None:
        """As `synchronize`, but the faults of other threads' launches are left to them."""
        self.synchronize()

    def _time(self, work: Callable[[], object]) -> float:
        """The seconds that the launches of `work` take."""
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def __repr__(self) -> str:
        return self.name
