"""What the lowering of tiles builds with: a builder that knows indices, loops and its target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.tiles import Int, Shape, Sizes
from rooftile.ir.types import bool_, i32


@dataclass(frozen=True)
class TileTarget:
    """What a device has, as far as tiles care."""

    lanes: int  # elements in a unit's vector
    registers: int  # such vectors
    serial: bool  # whether a core runs a cube's units in turn
    fma: bool
    plane_ops: bool
    i64: bool
    shared_bytes: int
    matrix_instructions: tuple[str, ...]


class TileWriter(Builder):
    def __init__(self, program: Program, target: TileTarget) -> None:
        super().__init__(program)
        self.target = target
        self.wholes: dict[
            Shape, Sizes
        ] = {}  # for messages: the tile that a unit's own is a part of

    def at(self, x: Int) -> Op:
        """As an op of the index type."""
        return self.index(x) if isinstance(x, int) else self.cast(x, self.program.index)

    def narrow(self, x: Int) -> Op:
        return self.const(x, i32) if isinstance(x, int) else self.cast(x, i32)

    def plus(self, *terms: Int) -> Int:
        known, total = 0, None
        for term in map(_known, terms):
            if isinstance(term, int):
                known += term
            else:
                total = self.at(term) if total is None else self.apply("add", total, self.at(term))
        if total is None:
            return known
        return self.apply("add", total, self.index(known)) if known else total

    def times(self, x: Int, y: Int) -> Int:
        x, y = _known(x), _known(y)
        if isinstance(x, int) and isinstance(y, int):
            return x * y
        return 0 if 0 in (x, y) else self.apply("mul", self.at(x), self.at(y))

    def least(self, *terms: Int) -> Int:
        known = [term for term in terms if isinstance(term, int)]
        ops = [self.at(term) for term in dict.fromkeys(terms) if isinstance(term, Op)]
        if not ops:
            return min(known)
        ops += [self.index(min(known))] if known else []
        return reduce(lambda x, y: self.apply("min", x, y), ops)

    def rounded_down(self, x: Int, multiple: int) -> Int:
        if isinstance(x, int):
            return x - x % multiple
        return self.times(self.apply("floordiv", self.at(x), self.index(multiple)), multiple)

    def less(self, x: Int, y: Int) -> Op:
        if isinstance(x, int) and isinstance(y, int):
            return self.const(x < y, bool_)
        return self.apply("lt", self.at(x), self.at(y))

    def all(self, conditions: Iterable[Op]) -> Op:
        return reduce(lambda x, y: self.apply("and", x, y), conditions, self.const(True, bool_))

    def multiply_add(self, x: Op, y: Op, total: Op) -> Op:
        if self.target.fma and total.dtype.is_float:
            return self.apply("fma", x, y, total)
        return self.apply("add", total, self.apply("mul", x, y))

    def loop(
        self, start: Int, stop: Int, step: int = 1, unrolled: bool = False, repeat: int = 1
    ) -> Iterator[Int]:
        """The counter of a run-time loop, or each value if it is `unrolled` or has just one."""
        if isinstance(start, int) and isinstance(stop, int):
            if unrolled or len(range(start, stop, step)) <= 1:
                yield from range(start, stop, step)
                return
        loop = self.control("for", self.at(start), self.at(stop), self.index(step), attr=repeat)
        with self.inside(loop.blocks[0]):
            yield loop

    def branches(self, condition: Op) -> Iterator[bool]:
        """What the condition is, inside each side of an `if` that can be taken."""
        if condition.constant is not None:
            yield bool(condition.constant)
            return
        for taken, block in zip((True, False), self.control("if", condition).blocks, strict=True):
            with self.inside(block):
                yield taken

    @contextmanager
    def when(self, condition: Op) -> Iterator[None]:
        if condition.constant is True:
            yield
            return
        with self.inside(self.control("if", condition).blocks[0]):
            yield


def _known(x: Int) -> Int:
    return x.attr if isinstance(x, Op) and x.kind == "const" else x
