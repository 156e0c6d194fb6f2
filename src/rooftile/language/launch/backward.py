"""The way back from one launch: it takes its outputs' gradients to its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from rooftile import _collector
from rooftile.errors import KernelError, LaunchError
from rooftile.ir.gradient.parameters import Generated, gradient_type
from rooftile.ir.gradient.planning import Route
from rooftile.ir.gradient.steps import BackStep
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.printer import fingerprint
from rooftile.ir.types import DType, i32
from rooftile.runtime import mirrors
from rooftile.runtime.device import Device, Executable, Operand
from rooftile.runtime.observe import Launch, run_observed
from rooftile.runtime.operands import allocate
from rooftile.runtime.settings import current

MAX_KEPT_BYTES = 512 << 20  # of the values that loops keep, for all the units that run at once
_NOWHERE = Route((), (), frozenset(), (), frozenset())


class ArraySizes(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @staticmethod
    def of(array: Operand) -> ArraySizes:
        return ArraySizes(array.shape, array.strides)


@dataclass
class Sketch:
    """A launch without its arrays. Its places go on past its values, with the `slices` of those."""

    params: Sequence[Any]
    grid: tuple[int, ...]
    sizes: list[Any]  # for each place, its ArraySizes or a number
    slices: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # place, axis and index
    same: dict[int, int] = field(default_factory=dict)  # an earlier place with the same elements
    overlaps: list[tuple[int, int]] = field(default_factory=list)  # in part
    writes: frozenset[int] = frozenset()

    def size(self, leaf: Op) -> int:
        if leaf.kind == "grid":
            return self.grid[int(leaf.attr)]
        if leaf.kind == "arg":
            number = self.sizes[self.params.index(leaf.attr)]
            return int(number) if math.isfinite(number) else 0
        return self.along(leaf.kind, self.params.index(leaf.attr[0]), leaf.attr[1])

    def along(self, kind: str, place: int, axis: Any) -> int:
        shape, strides = self.sizes[place]
        return int(shape[axis] if kind == "extent" else strides[axis] // self.params[place].step)


class Runner:
    """Launches generated programs, each compiled when it is first needed."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._loaded: dict[Program, Executable] = {}

    def launch(self, program: Program, grid: tuple[int, ...], args: list[Any]) -> None:
        if (run := self._loaded.get(program)) is None:
            with _collector.paused():
                run = self._loaded[program] = self.device._load(program)
        if not current.observed:
            run(grid, *args)
            return
        reads, writes = program.places("load", "atomic"), program.places("store", "atomic")
        known = program.name, fingerprint(program), self.device, grid, tuple(args), reads, writes
        run_observed(Launch(*known, program, run), partial(run, grid, *args))


class Backward:
    """Arguments are given by their places among the launch's values, and then its `slices`.

    `reads` are those whose contents before the launch `run` needs. The `outputs` have gradients
    after it, and the `inputs` get gradients from it. Nothing is left of the old contents of the
    outputs that are `replaced`, and `run` `changes` the gradients of some outputs.
    """

    def __init__(
        self,
        sketch: Sketch,
        active: Collection[int],
        find_route: Callable[[Sketch, frozenset[int]], Route],
        runner: Runner,
    ) -> None:
        self._sketch, self._find_route, self._runner = sketch, find_route, runner
        sliced = [place for place, (whole, _, _) in sketch.slices.items() if whole in active]
        places = frozenset([sketch.same.get(place, place) for place in (*active, *sliced)])
        self._route = route = _NOWHERE if 0 in sketch.grid else find_route(sketch, places)
        self.reads, self.outputs, self.inputs = route.reads, route.outputs, route.inputs
        self.replaced, self.changes = route.replaced, route.changes
        self.slices, self.same, self.writes = sketch.slices, sketch.same, sketch.writes
        for place in (
            *self.inputs,
            *self.outputs,
            *(route.audit.places("marks") if route.audit else ()),
        ):
            if isinstance(x := sketch.params[place], Buffer) and x.step != x.dtype.itemsize:
                raise LaunchError(f"{x.name} is not aligned, so it has no gradient. Pass a copy")

    def narrowed(self, active: Collection[int]) -> Backward:
        """The same, for only some of the places that were active."""
        return Backward(self._sketch, active, self._find_route, self._runner)

    def number_dtype(self, place: int) -> DType:
        return gradient_type(self._sketch.params[place].dtype)

    def audit(self, values: Sequence[Any]) -> None:
        """Raise if the launch, with these values, would have a race."""
        if generated := self._route.audit:
            self._launch(BackStep(generated, self._sketch.grid), dict(enumerate(values)), {}, {})

    def run(
        self,
        contents: Mapping[int, Operand],
        gradients: Mapping[int, Operand],
        blank: Collection[int] = (),
    ) -> None:
        """Add to the inputs' gradients, or set those that are `blank`.

        A gradient has its argument's shape and strides in elements. An output's is of its new
        contents, and ends as that of the old ones if it is an input too.
        """
        route = self._route
        own: dict[Hashable, Any] = {}
        for place in blank:
            if place in route.fills:
                own["blank", place] = 1
            else:
                mirrors.zero(gradients[place], self._runner.device)
        if route.keeper:
            self._run_loops(contents, gradients)
        else:
            for step in route.steps:
                self._launch(step, contents, gradients, own)

    def _run_loops(self, contents: Mapping[int, Operand], gradients: Mapping[int, Operand]) -> None:
        route, device = self._route, self._runner.device
        assert route.keeper and route.spilled
        [step], depths = route.steps, route.depths
        room = [frames.capacity for frames in route.keeper.frames]
        if depths is None:
            most = allocate(device, (len(room),), step.generated.program.index)
            mirrors.zero(most, device)
            self._launch(step, contents, gradients, {"depths": most})
            depths = device._read(most).tolist()
        if any(map(int.__gt__, depths, room)):
            self._run_spilled(depths, contents, gradients)
        elif route.depths is not None:
            self._launch(step, contents, gradients, {})

    def _run_spilled(
        self, depths: list[int], contents: Mapping[int, Operand], gradients: Mapping[int, Operand]
    ) -> None:
        """As many units at a time as there is room for."""
        assert self._route.spilled
        generated, keeper = self._route.spilled()
        device, grid = self._runner.device, self._sketch.grid
        own: dict[Hashable, Any] = {}
        rows: dict[DType, int] = {}
        for frames, depth in zip(keeper.frames, depths, strict=True):
            for dtype, column in frames.columns.items():
                own["first row", keeper.number(frames), dtype] = first = rows.get(dtype, 0)
                rows[dtype] = first + max(depth, frames.capacity) * len(column.keys)
        each = sum(dtype.itemsize * count for dtype, count in rows.items())
        limit = min(MAX_KEPT_BYTES, device.properties.max_array_bytes or MAX_KEPT_BYTES)
        if each > limit:
            longest = max(zip(depths, keeper.frames, strict=True), key=lambda x: x[0] * x[1].bytes)
            raise KernelError(
                f"{generated.program.name} would keep {each:,} bytes for one unit, from "
                f"{longest[0]:,} passes of a loop, and the limit is {limit:,}. Split the loop over "
                f"several launches\n{longest[1].site or ''}"
            )
        units = own["units"] = min(limit // each, math.prod(grid))
        own |= {("spill", x): allocate(device, (count * units,), x) for x, count in rows.items()}
        for own["first unit"] in range(0, math.prod(grid), units):
            self._launch(BackStep(generated, grid), contents, gradients, own)

    def _launch(
        self,
        step: BackStep,
        contents: Mapping[int, Operand],
        gradients: Mapping[int, Operand],
        own: Mapping[Hashable, Any],
    ) -> None:
        generated: Generated = step.generated
        sketch, device, args = self._sketch, self._runner.device, list[Any]()
        for role, place, detail in generated.passed:
            if role == "gradient":
                args.append(gradients[place])
            elif role == "contents":
                args.append(contents[place])
            elif role == "number":
                args.append(sketch.sizes[place])
            elif role == "own":
                args.append(own[detail] if detail in own else step.numbers.get(detail, 0))
            elif role == "copy":
                args.append(mirrors.copy_of(contents[place], device))
            elif role == "marks":
                args.append(mirrors.blank_like(contents[place], device, i32))
                mirrors.zero(args[-1], device)
            else:
                args.append(sketch.along(role, place, detail))
        self._runner.launch(generated.program, step.grid, args)
