"""Stages of bytes in pairs: a CPU multiplies two pairs of i16s, and adds both products, at once.

A pair is an i32 whose halves are neighbours along the walked axis. Pairs are counted from the
start of their step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rooftile.language import api as rt
from rooftile.language.core.arithmetic import binary
from rooftile.tile.kernel.sources import Corner, FunctionSource, Source
from rooftile.tile.partition.boxes import Box, Int, Span, cdiv


def in_pairs(span: Span, start: Int) -> Span:
    """A span that begins an even distance after `start`. Its last pair may be half empty."""
    assert span.size is not None
    first, size, even = (span.origin - start) // 2, cdiv(span.size, 2), span.grain % 2 == 0
    end = first + (cdiv(span.length, 2) if span.ragged else size)
    return Span(first, end, size, span.ragged, span.grain // 2 if even else 1)


def pairs_of(source: Source, axis: str, span: Span) -> Source:
    """The pairs in this span of a source of bytes, with a zero after an odd last one."""
    along = source.contiguous

    def corner_at(place: tuple[Int, ...]) -> dict[str, Int]:
        corner = dict(zip(source.axes, place, strict=True))
        return corner | {axis: span.origin + 2 * corner[axis]}

    @rt.function
    def pair(*place: Int, width: int = 0) -> Any:
        corner, count = corner_at(place), 2 * width if width and along == axis else 2
        whole = (not span.ragged and span.grain % 2 == 0) or corner[axis] + count <= span.end
        if width and along == axis:
            if whole:
                both = source.read(corner, {}, axis, count, True)
            else:
                both = source.read(corner, {}, axis, count, rt.vector(range(count)) < count - 1)
            even, odd = rt.i32(both[::2]), rt.i32(both[1::2])
        else:
            even = rt.i32(source.read(corner, {}, along or axis, width, True))
            odd = even * 0
            if whole:
                odd = rt.i32(source.read(corner, {axis: 1}, along or axis, width, True))
        return even & 0xFFFF | odd << 16

    def fetch(*place: Int) -> None:
        source.prefetch(corner_at(place), {})

    return FunctionSource(pair, source.axes, rt.i32, along, fetch)


def add_pair_products(x: Any, y: Any, total: Any) -> Any:
    return total + binary("dot2", x, y)


@dataclass(eq=False)
class PairedStage(Source):
    """A stage of pairs, read as the i16s that it holds."""

    pairs: Source
    axis: str
    step: Span
    memory = "shared"

    def __post_init__(self) -> None:
        self.axes, self.dtype = self.pairs.axes, rt.i16

    def read(
        self, corner: Corner, step: Mapping[str, Int], axis: str, width: int, mask: Any
    ) -> Any:
        elements = FunctionSource(self._element, self.axes, self.dtype)
        return elements.read(corner, step, axis, width, mask)

    def _element(self, *place: Int) -> Any:
        corner = dict(zip(self.axes, place, strict=True))
        offset = corner[self.axis] - self.step.origin
        pair = self.pairs.read(corner | {self.axis: offset // 2}, {}, self.axis, 0, True)
        return rt.i16(pair >> rt.i32(offset % 2 * 16))

    def whole_pairs(self, box: Box, regular: Callable[[str], bool]) -> Source | None:
        """The pairs, unless the box may start or end inside one."""
        size = box[self.axis].size
        if size is None or not regular(self.axis) or (size % 2 and size != self.step.size):
            return None
        halved = {**box, self.axis: in_pairs(box[self.axis], self.step.origin)}
        return self.pairs.for_box(halved, regular)
