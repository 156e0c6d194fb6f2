"""Differentiates the launches of one specialisation of a kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from rooftile import _collector
from rooftile.errors import CompileError, LaunchError
from rooftile.ir.gradient.planning import Differentiator, Route
from rooftile.ir.gradient.preparing import scalar_form, separate_form
from rooftile.ir.gradient.scattering import Room
from rooftile.ir.gradient.slicing import SliceOf, split_slices
from rooftile.ir.gradient.stencils import value_of
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.aliases import merged
from rooftile.ir.rewriting import clone
from rooftile.language.frontend.derivatives import call_with_gradient
from rooftile.language.frontend.functions import gradients_given
from rooftile.language.launch.backward import ArraySizes, Backward, Runner, Sketch
from rooftile.language.launch.request import TraceRequest
from rooftile.language.launch.tracer import trace_kernel
from rooftile.runtime import forking
from rooftile.runtime.device import Device
from rooftile.runtime.operands import slice_of
from rooftile.runtime.overlap import overlap, same_elements

_MAX_ROUTES = 1024
# Of local memory, for what a unit's loops keep. Only a CPU runs few units at a time.
_FRAME_BYTES_ON_A_CPU, _FRAME_BYTES = 512 << 10, 1 << 10

_planning = forking.lock()


class _Form(NamedTuple):
    program: Program
    slices: dict[Buffer, SliceOf]
    used: list[int]  # the places of the arrays that it touches
    written: frozenset[int]


def _form(program: Program, slices: dict[Buffer, SliceOf]) -> _Form:
    used = sorted(program.places("load", "store", "atomic"))
    return _Form(program, slices, used, frozenset(program.places("store", "atomic")))


class Derivative:
    def __init__(self, request: TraceRequest, device: Device) -> None:
        if request.geometry.over_shape is None:
            function = request.source.function
            code = function.__code__
            raise CompileError(
                f"kernel {function.__name__} has no gradient: it is launched in cubes, whose units "
                "work together. Launch it with .over(shape), or give it arrays that need no "
                f'gradient\n  File "{code.co_filename}", line {code.co_firstlineno}'
            )
        self._gradients_given = gradients_given.count
        traced = trace_kernel(request._replace(differentiating=call_with_gradient))
        self._fresh = traced.fresh
        self._whole = _form(scalar_form(traced.program), {})
        sliced = clone(self._whole.program)
        self._sliced = _form(sliced, split_slices(sliced))
        properties = device.properties
        is_cpu = properties.serial_units and not device.simulated
        self._room = Room(_FRAME_BYTES_ON_A_CPU if is_cpu else _FRAME_BYTES, properties.local_bytes)
        self._runner = Runner(device)
        self._differentiators: dict[Hashable, Differentiator] = {}
        self._routes: dict[Hashable, Route] = {}
        self._asked: tuple[int, ...] = ()  # the places of the ints that routes have depended on

    def is_fresh(self) -> bool:
        return self._gradients_given == gradients_given.count and (not self._fresh or self._fresh())

    def backward(
        self, active: frozenset[int], grid: tuple[int, ...], given: Sequence[Any]
    ) -> Backward:
        form, values = self._sliced, list(given)
        params: list[Any] = form.program.params
        if any(not values[params.index(x.whole)].shape[x.axis] for x in form.slices.values()):
            form = self._whole
        sizes = [
            ArraySizes.of(x) if isinstance(p, Buffer) else x
            for p, x in zip(params, given, strict=False)
        ]
        sketch = Sketch(params, grid, sizes)
        for whole, axis, at in form.slices.values():
            array = values[place := params.index(whole)]
            index = min(max(value_of(at, sketch.size), 0), array.shape[axis] - 1)  # or it is unused
            sketch.slices[len(values)] = place, axis, index
            values.append(slice_of(array, axis, index))
            sizes.append(ArraySizes.of(values[-1]))
        self._find_overlaps(form, values, sketch, active)
        backward = Backward(sketch, active, lambda *args: self._route(form, *args), self._runner)
        backward.audit(values)
        return backward

    def _find_overlaps(
        self, form: _Form, values: list[Any], sketch: Sketch, active: frozenset[int]
    ) -> None:
        pairs = [x for x in combinations(form.used, 2) if overlap(values[x[0]], values[x[1]])]
        sketch.writes = form.written
        if not pairs:
            return
        near_writes = {x for pair in pairs if not form.written.isdisjoint(pair) for x in pair}
        for pair in pairs:
            if near_writes.isdisjoint(pair):
                sketch.overlaps.append(pair)
                continue
            wholes = [sketch.slices.get(place, (place,))[0] for place in pair]
            if not same_elements(*(values[place] for place in pair)):
                problem = "overlap in part"
            elif (wholes[0] in active) != (wholes[1] in active):
                problem = "are one array, but only one of them needs a gradient"
            else:
                sketch.same.setdefault(pair[1], pair[0])
                continue
            first, second = (sketch.params[place].name for place in pair)
            raise LaunchError(
                f"kernel {form.program.name} has no gradient here: it writes to {first} or "
                f"{second}, which {problem}. Pass a copy"
            )
        sketch.writes = frozenset(sketch.same.get(place, place) for place in form.written)

    def _route(self, form: _Form, sketch: Sketch, active: frozenset[int]) -> Route:
        same = tuple(sketch.same.items())
        overlapping = frozenset(x for xs in sketch.overlaps if active.issuperset(xs) for x in xs)
        layouts = tuple([x for x in sketch.sizes if type(x) is ArraySizes])
        common = form is self._whole, same, overlapping, active, sketch.grid, layouts
        asked = self._asked
        if route := self._routes.get((common, asked, *[sketch.sizes[place] for place in asked])):
            return route
        places = set(asked)

        def size(leaf: Op) -> int:
            if leaf.kind == "arg":
                places.add(sketch.params.index(leaf.attr))
            return sketch.size(leaf)

        with _planning, _collector.paused():
            if (differentiator := self._differentiators.get(common[:2])) is None:
                program, params = form.program, sketch.params
                for second, first in same:
                    program = merged(program, params[first], params[second])
                differentiator = Differentiator(separate_form(program), self._room)
                self._differentiators[common[:2]] = differentiator
            route = differentiator.route(active, overlapping, sketch.grid, size)
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._asked = asked = tuple(sorted(places))
            self._routes[common, asked, *[sketch.sizes[place] for place in asked]] = route
        return route
