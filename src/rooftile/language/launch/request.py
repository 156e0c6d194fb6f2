"""What a trace is made from, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from rooftile.ir.nodes import FinishedProgram
from rooftile.language.launch.arguments import Constant, Signature, leaves
from rooftile.language.rewriting.twins import PythonSource
from rooftile.runtime.properties import Properties


class Options(NamedTuple):
    plane_dim: int | None
    checked: bool
    fast_math: bool
    narrow_weak: bool


class Geometry(NamedTuple):
    """The part of a launch's shape that the code depends on."""

    cube_dim: tuple[int, int, int] = (1, 1, 1)
    plane_dim: int = 1
    one_axis: bool = False
    over_shape: int | str | None = None  # as `Trace.over_shape`
    short_axis: int = 0  # as `Program.short_axis`
    short_rows: tuple[tuple[int, int], ...] = ()  # as `LaunchShape.short_rows`


class TraceRequest(NamedTuple):
    source: PythonSource
    options: Options
    geometry: Geometry
    signatures: Sequence[Signature]
    properties: Properties
    small: bool  # whether every offset and int argument fits 32 bits
    differentiating: Callable[..., Any] | None = None  # as `Trace.differentiating`

    def roots(self) -> list[Any]:
        """The kernel's function, and then its compile-time arguments."""
        found = (leaf for signature in self.signatures for leaf, _ in leaves(signature, ""))
        return [self.source.function, *(x.value for x in found if isinstance(x, Constant))]


class Traced(NamedTuple):
    program: FinishedProgram
    fresh: Callable[[], bool] | None  # whether all that tracing read is still the same
    reads_arrays: bool  # whether that includes the elements of an array
    varies: bool  # as `Sharing.varies`
    annotations: Sequence[FunctionType] = ()  # as `Trace.annotations`
