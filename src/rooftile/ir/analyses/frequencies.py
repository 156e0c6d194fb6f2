"""How often a unit runs each op, as far as the program alone can tell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rooftile.ir.nodes import Block, Op

UNKNOWN_PASSES = 16  # of a loop whose length depends on data


class Frequency(NamedTuple):
    """`times`, multiplied by the passes of each of `loops`, whose bounds are a launch's sizes."""

    times: float = 1.0
    loops: tuple[Op, ...] = ()

    @property
    def guess(self) -> float:
        """For when the sizes are not known."""
        return self.times * float(UNKNOWN_PASSES ** len(self.loops))


def frequencies(
    block: Block,
    guess: Callable[[Op], float] = lambda loop: UNKNOWN_PASSES,
    outer: Frequency | None = None,
) -> Iterator[tuple[Op, Frequency]]:
    """Each op in here. Each side of a branch is taken to run half of the time.

    `guess` gives the passes of a loop that sizes do not decide.
    """
    times, loops = outer = outer or Frequency()
    for op in block.ops:
        yield op, outer
        inner = outer
        if op.kind == "if":
            inner = Frequency(times / 2, loops)
        elif op.kind == "for" and None not in (bounds := [arg.constant for arg in op.args]):
            inner = Frequency(times * max(0, -((bounds[0] - bounds[1]) // bounds[2])), loops)
        elif op.kind == "for" and op.args[2].constant == 1 and all(map(_is_size, op.args)):
            inner = Frequency(times, (*loops, op))
        elif op.kind in ("for", "loop"):
            inner = Frequency(times * guess(op), loops)
        for nested in op.blocks:
            yield from frequencies(nested, guess, inner)


def _is_size(op: Op) -> bool:
    return op.kind in ("const", "arg", "extent", "grid")
