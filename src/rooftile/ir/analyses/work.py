"""Counts the flops and the bytes of a launch from its program, for the roofline.

Loop bounds and branches are worked out from the launch's sizes and numbers, for many units at once.
What depends on the arrays' contents is guessed, and the count then says that it is an estimate.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rooftile.ir import numerics
from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.frequencies import UNKNOWN_PASSES
from rooftile.ir.nodes import TOUCHES, Block, Buffer, Label, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import DType, f32

_MOST_UNITS = 1 << 18  # of a larger launch, a random sample stands for all
_LEAST_SAMPLES = 1 << 12  # each has one random pass of each loop
_PLACES = ("position", "cube", "plane", "lane")
_FLOPS = {"fma": 2} | dict.fromkeys(("add", "sub", "mul", "div", "sqrt", "min", "max"), 1)
_UNCOUNTED = {"mma", *TOUCHES} - {"atomic"}
_DATA, _VARIABLE = "loaded values", "variables"

Weight: TypeAlias = "float | numerics.Values"  # how often each of the sample's units gets here
Source: TypeAlias = "Op | tuple[str, int | None] | str"  # a loop, a place, or one of the two above


class ArrayExtents(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class CountedWork(NamedTuple):
    flops: float
    bytes: float  # each element that is read counts once, and so does each that is written
    dtype: DType  # the type of most of the flops
    exact: bool


def count_work(
    program: Program, grid: Sequence[int], arguments: Sequence[ArrayExtents | float]
) -> CountedWork | None:
    """`program` is lowered. None if it uses matrix instructions or asynchronous copies."""
    if any(op.kind in _UNCOUNTED for op in program.body.walk()):
        return None
    counter = _WorkCounter(program, grid, arguments)
    with np.errstate(all="ignore"):
        counter.block(program.body, 1.0)
    moved = sum(counter.bytes_of(*key) for key in counter.touched)
    dtype = max(counter.flops, key=counter.flops.__getitem__, default=f32)
    return CountedWork(round(sum(counter.flops.values())), round(moved), dtype, counter.exact)


class _WorkCounter:
    def __init__(
        self, program: Program, grid: Sequence[int], arguments: Sequence[ArrayExtents | float]
    ) -> None:
        self.grid, self.given = grid, dict(zip(program.params, arguments, strict=True))
        axes = "position" if program.over_rank else "cube"
        self.lengths: dict[Source, float] = {(axes, axis): n for axis, n in enumerate(grid)}
        self.shape = [*grid, 1 if program.over_rank else program.units]
        self.lengths["plane", None] = 1 if program.over_rank else program.planes
        self.lengths["lane", None] = (
            1 if program.over_rank else min(program.plane_dim, program.units)
        )
        self.plane_dim, self.units = program.plane_dim, math.prod(self.shape)
        self.samples = min(self.units * -(-_LEAST_SAMPLES // self.units), _MOST_UNITS)
        self.rng = np.random.default_rng(0)
        self.exact = True
        self.flops: dict[DType, float] = defaultdict(float)
        self.touched: dict[tuple[Buffer, bool], dict[Op, float]] = {}  # elements, by offset
        self.sources: dict[Op, frozenset[Source]] = {}
        self.values: dict[Op, numerics.Values] = {}
        self.left: dict[Label, Weight] = {}  # the units that have gone to the end of each scope
        self._places: list[numerics.Values] = []

    def block(self, block: Block, weight: Weight) -> Weight:
        """Count a block, and give the weight that reaches its end."""
        times = self.times(weight)
        for op in block.ops:
            self.sources[op] = self.find_sources(op)
            if op.blocks or op.kind == "break":
                weight = self.control(op, weight)
                times = self.times(weight)
            elif times:
                self.count(op, times)
        return weight

    def times(self, weight: Weight) -> float:
        return float(np.mean(weight)) * self.units

    def sources_of(self, op: Op) -> frozenset[Source]:
        if op.block is None:
            return frozenset([(op.kind, op.attr)] if op.kind in _PLACES else [])
        return self.sources[op]

    def find_sources(self, op: Op) -> frozenset[Source]:
        found = frozenset[Source]().union(*map(self.sources_of, op.args))
        if op.kind == "for":
            return found | {op}
        if op.kind == "load" and op.attr.space == "global":
            return found | {_DATA}
        return found if OPS[op.kind].effect is Effect.PURE else found | {_VARIABLE}

    def count(self, op: Op, times: float) -> None:
        width = (op.args[2] if op.kind == "store" else op).type.width or 1
        if op.kind in ACCESSES and buffer_of(op).space == "global":
            self.touch(op, times, width)
        if op.dtype.is_float and self.sources[op] - {_DATA}:  # the rest is the same for all units
            kind = op.attr[1] if op.kind == "atomic" else op.kind
            if op.kind in ("reduce", "plane_reduce", "plane_scan"):
                kind, width = "add", (op.args[0].type.width or 2) - 1
            if kind in _FLOPS:
                self.flops[op.dtype] += times * width * _FLOPS[kind]

    def touch(self, op: Op, times: float, width: int) -> None:
        offset, sources = op.args[0], self.sources_of(op.args[0])
        if _VARIABLE in sources or (_DATA in sources and len(sources) > 1):
            self.exact = False  # units may meet at an element any number of times
        else:
            times = min(times, math.prod(self.lengths.get(source, 1) for source in sources))
        for writes in {"load": [False], "store": [True]}.get(op.kind, [False, True]):
            seen = self.touched.setdefault((buffer_of(op), writes), {})
            seen[offset] = max(seen.get(offset, 0), times * width)

    def bytes_of(self, buffer: Buffer, writes: bool) -> float:
        array, counts = self.given[buffer], self.touched[buffer, writes].values()
        assert isinstance(array, ArrayExtents)
        size = math.prod(n for n, stride in zip(*array, strict=True) if stride or not n)
        if max(counts) > 1 and len(counts) > 1 and sum(counts) < size:
            self.exact = False  # they may overlap
        return min(sum(counts), size) * buffer.dtype.itemsize

    def control(self, op: Op, weight: Weight) -> Weight:
        if op.kind == "break":
            self.left[op.attr] = self.left.get(op.attr, 0.0) + weight
            return 0.0
        if op.kind == "scope":
            return self.block(op.blocks[0], weight) + self.left.pop(op.attr, 0.0)
        if op.kind == "if":
            taken = 0.0 if op.attr else self.steering(op.args[0], 0.5)
            yes, no = op.blocks
            return self.block(yes, weight * taken) + self.block(no, weight * (1 - taken))
        before, self.left = self.left, {}
        passes = self.passes(op)
        self.lengths[op] = float(np.max(passes))
        self.block(op.blocks[0], weight * passes)
        self.exact &= not self.left  # a unit that leaves early is counted to the end
        self.left = before
        return weight

    def passes(self, loop: Op) -> Weight:
        if loop.kind == "loop" or not all(map(self.is_known, loop.args)):
            self.exact = False
            self.sources[loop] |= {_VARIABLE}
            return UNKNOWN_PASSES
        start, stop, step = (self.steering(bound, 0) for bound in loop.args)
        passes = np.nan_to_num(np.maximum(np.ceil(np.divide(stop - start, step)), 0), posinf=0)
        chosen = np.floor(self.rng.random(self.samples) * passes)
        self.values[loop] = (start + step * chosen).astype(loop.dtype.dtype)
        return passes

    def is_known(self, op: Op) -> bool:
        return self.sources_of(op).isdisjoint((_DATA, _VARIABLE))

    def steering(self, op: Op, guess: float) -> Weight:
        """A branch's condition or a loop's bound."""
        sources, value = self.sources_of(op), self.evaluate(op) if self.is_known(op) else None
        if value is None:
            self.exact = False
            return guess
        if sources and (self.units > self.samples or any(isinstance(x, Op) for x in sources)):
            self.exact = False
        return value.astype(np.float64)

    def evaluate(self, wanted: Op) -> numerics.Values | None:
        pending = [wanted]
        while pending:
            if (op := pending[-1]) in self.values:
                pending.pop()
            elif missing := [arg for arg in op.args if arg not in self.values]:
                pending += missing
            elif (value := self.compute(op, [self.values[arg] for arg in op.args])) is None:
                return None
            else:
                self.values[op] = np.asarray(value).astype(op.dtype.dtype)
        return self.values[wanted]

    def compute(self, op: Op, args: list[numerics.Values]) -> object:
        if op.type.width or any(arg.type.width for arg in op.args):
            return None
        if meaning := OPS[op.kind].evaluate:
            return meaning(*args)
        match op.kind:
            case "select":
                return np.where(*args)
            case "cast":
                return numerics.cast(args[0], op.dtype)
            case "bitcast":
                return args[0].view(op.dtype.dtype)
            case "const":
                return op.attr
            case "arg":
                return self.given[op.attr]
            case "grid":
                return self.grid[op.attr]
            case "extent" | "stride":
                array, axis = self.given[op.attr[0]], op.attr[1]
                assert isinstance(array, ArrayExtents)
                stride = array.strides[axis] // op.attr[0].step
                return array.shape[axis] if op.kind == "extent" else stride
            case "position" | "cube":
                return self.places()[op.attr]
            case "plane" | "lane":
                return divmod(self.places()[-1], self.plane_dim)[op.kind == "lane"]
        return None

    def places(self) -> list[numerics.Values]:
        """Of the sample's units: their place along each axis of the grid, and then in the cube."""
        if not self._places and self.units > self.samples:
            self._places = [self.rng.integers(0, n, self.samples) for n in self.shape]
        elif not self._places:
            self._places = [*np.unravel_index(np.arange(self.samples) % self.units, self.shape)]
        return self._places
