"""Products with a `Quantized` as it is stored. Vectors run along the sum, on any device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from operator import mul
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import Properties
from rooftile.ops._exponents import is_finite
from rooftile.ops._quantization import Quantized
from rooftile.ops._weights import activations
from rooftile.ops._weights.activations import ByteRows
from rooftile.ops._weights.words import (
    NIBBLE_OFFSET,
    PER_WORD,
    add_products,
    as_bytes,
    level,
    multiply_add,
)

_TILE_ROWS = 4
_SHARERS, _GROUPS = 32, 4  # on a GPU: units that share a sum, and such groups in a cube
_LONG = 256  # additions to a total, after which it is carried
_AHEAD = 1024  # bytes

Vectors = tuple[Any, ...]


def fits(q: Quantized, as_bytes: bool, properties: Properties) -> bool:
    """Whether a step, which is one vector of words, has whole blocks or lies in one.

    A GPU would read a row's last, short step byte by byte, in much more code than all the rest.
    """
    lanes, per_word = properties.vector_bytes // 4, PER_WORD.get(q.scheme, 4)
    if not properties.serial_units and q.length % (lanes * per_word):
        return False
    least = per_word if as_bytes or q.scheme == "int4" else lanes
    whole = q.block % (lanes * per_word) == 0 or (lanes * per_word) % q.block == 0
    return q.transposed and ((whole and q.block >= least) or q.block >= q.length)


def multiply(
    a: Any, q: Quantized, c: Any, bias: Any, as_bytes: bool, properties: Properties
) -> None:
    """`c` and `bias` are matrices. `a` has as many rows, but may have more axes."""
    (rows, columns), lanes = c.shape, properties.vector_bytes // 4
    terms = lanes * PER_WORD.get(q.scheme, 4)
    if as_bytes:
        x = activations.byte_rows(a, q.scheme, terms)
    else:
        x = activations.float_rows(a, terms, *((lanes, 8) if q.scheme == "int4" else ()))
    height = int(rows) if rows < _TILE_ROWS else _TILE_ROWS
    serial = properties.serial_units
    sharers, groups = (1, 1) if serial else (_SHARERS, _GROUPS)
    # Where a row's words are shuffled, or there is one row, more columns repay their registers.
    wide = height == 1 or (as_bytes and q.scheme == "int4") or properties.vector_registers >= 32
    width = 4 if serial and wide else 2
    share = height * (16 if serial else 1)
    cubes = rt.cdiv(columns, width * groups) * rt.cdiv(rows, share)
    span = terms if q.block >= q.length else min(q.block, terms)
    how = (height, width), share, span, q.length % terms != 0, q.length > _LONG * terms * sharers
    _KERNELS[serial][cubes, (sharers, groups)](x, q, c, bias, *how)


def _product(
    x: Any,
    q: Quantized,
    c: rt.Tensor,
    bias: rt.Tensor,
    shape: rt.Const[tuple[int, int]],
    share: rt.Const[int],
    span: rt.Const[int],
    ragged: rt.Const[bool],
    long: rt.Const[bool],
) -> None:
    """A cube has `share` rows. A unit has a tile of `shape`, and each `span` terms have a scale."""
    (height, width), sharers, groups = shape, rt.cube_dim(0), rt.cube_dim(1)
    lanes = rt.device_properties().vector_bytes // 4
    terms = lanes * PER_WORD.get(q.scheme, 4)
    across = rt.cdiv(c.shape[1], width * groups)
    down, group = divmod(rt.cube_pos(0), across)
    # A tile's columns lie far apart, and the next tile's follow on from them in memory.
    column, apart = group * groups + rt.unit_pos(1), across * groups
    columns = [min(column + j * apart, c.shape[1] - 1) for j in range(width)]
    add_step = _add_bytes if isinstance(x, ByteRows) else _add_floats
    parts = rt.shared((groups, height * width, sharers), rt.f32)[rt.unit_pos(1)]
    for first in range(down * share, min((down + 1) * share, len(c)), height):
        rows = [min(first + i, len(c) - 1) for i in range(height)]
        totals = earlier = (rt.vector(rt.f32(0), lanes),) * (height * width)
        whole = q.length // terms
        for step in rt.unroll(range(rt.unit_pos(0), whole, sharers), by=1):
            totals = add_step(x, rows, _Step(q, columns, step * terms, terms, span, False), totals)
            if long and step // sharers % _LONG == _LONG - 1:
                earlier, totals = zip(*map(tile.carry, earlier, totals), strict=True)
        if ragged and rt.unit_pos(0) == 0:
            totals = add_step(x, rows, _Step(q, columns, whole * terms, terms, span, True), totals)
        for i, (total, before) in enumerate(zip(totals, earlier, strict=True)):
            parts[i, rt.unit_pos(0)] = (before + total if long else total).sum()
        if sharers > 1:
            rt.sync_cube()
        overall, place = rt.f32(0), (first, height, column, apart)
        for at, found in _results(parts, c, *place):
            c[at] = found if bias is None else found + rt.f32(bias[at])
            overall += found
        if isinstance(x, ByteRows) and not is_finite(overall):
            for at, found in _results(parts, c, *place):
                if not is_finite(found):
                    again = activations.sum_of_floats(x, at[0], q, at[1])
                    c[at] = again if bias is None else again + rt.f32(bias[at])


@rt.function
def _results(
    parts: rt.Tensor, c: rt.Tensor, first: Any, height: int, column: Any, apart: Any
) -> Iterator[tuple[Any, Any]]:
    """This unit's share of a tile's sums, each after its index in `c`."""
    sharers = rt.cube_dim(0)
    for i in rt.unroll(range(rt.unit_pos(0), len(parts), sharers), by=1):
        at = first + i % height, column + i // height * apart
        if at[0] < len(c) and at[1] < c.shape[1]:
            yield at, parts.load((i, 0), sharers).sum()


@rt.struct
class _Step:
    """The weights of a tile's columns, from term `start` on."""

    q: Quantized
    columns: Any
    start: Any
    terms: rt.Const[int]
    span: rt.Const[int]
    last: rt.Const[bool]  # whether it may pass the end

    def stored(self, column: Any, at: Any, count: int) -> Any:
        values = self.q.values[column]
        if not self.last:
            return values.load(at, count)
        left = rt.i32(max(0, min(len(values) - at, count)))
        return values.load(at, count, mask=rt.i32(rt.vector(range(count))) < left)

    def words(self, column: Any) -> Any:
        per_byte = PER_WORD[self.q.scheme] // 4
        return rt.bitcast(
            self.stored(column, self.start // per_byte, self.terms // per_byte), rt.i32
        )

    def floats(self, column: Any, lanes: int) -> Iterator[Any]:
        """Vectors of levels, in the order that `activations.float_rows` gives their partners."""
        if self.q.scheme == "int4":
            words = self.words(column)
            yield from (rt.f32(level(words, "int4", i)) for i in range(PER_WORD["int4"]))
            return
        count = lanes * (1 + (self.q.scheme == "fp8"))  # which is converted in 16-bit lanes
        for at in rt.unroll(range(0, self.terms, count)):
            wide = rt.f32(self.stored(column, self.start + at, count))
            yield from (wide[i : i + lanes] for i in range(0, count, lanes))

    def fetch_ahead(self, column: Any) -> None:
        rt.prefetch(self.q.values, (column, self.start // (1 + (self.q.scheme == "int4")) + _AHEAD))

    def scales(self, column: Any) -> list[Any]:
        """One for each span."""
        line = self.q.scales[column]
        places = [self.start // self.q.block + i for i in range(self.terms // self.span)]
        return [line[rt.minimum(at, len(line) - 1) if self.last else at] for at in places]


def _spread(values: list[Any], lanes: int) -> Any:
    """Each value for its run of the lanes. Loads that fill a vector cost less than shuffles."""
    spread = values[0]
    for i, value in enumerate(values[1:], 1):
        spread = rt.where(rt.vector(range(lanes)) < i * lanes // len(values), spread, value)
    return spread


def _add_floats(x: rt.Tensor, rows: list[Any], step: _Step, totals: Vectors) -> Vectors:
    """The columns take turns, so that no multiply-add waits for the one before it."""
    lanes, count = len(totals[0]), step.terms // len(totals[0])
    # Each lane of int4 lies in one block for the whole step. A vector of bytes lies in one block.
    in_lanes = step.q.scheme == "int4"
    run = count if in_lanes else step.span // lanes
    sums: Vectors = ()
    for column in step.columns:
        step.fetch_ahead(column)
    for i, weights in enumerate(zip(*[step.floats(c, lanes) for c in step.columns], strict=True)):
        given = [x.load((row, step.start + i * lanes), lanes) for row in rows]
        left, right = zip(*itertools.product(weights, given), strict=True)
        sums = tuple(map(multiply_add, left, right, sums) if i % run else map(mul, left, right))
        if (i + 1) % run == 0:
            scales = [step.scales(column) for column in step.columns]
            scales = [_spread(s, lanes) if in_lanes else s[i // run] for s in scales]
            totals = tuple(map(multiply_add, sums, [s for s in scales for _ in rows], totals))
    return totals


def _add_bytes(x: ByteRows, rows: list[Any], step: _Step, totals: Vectors) -> Vectors:
    scheme, lanes, given = step.q.scheme, len(totals[0]), []
    found: list[Any] = []
    for row in rows:
        words = x.words.load((row, step.start // 4), step.terms // 4)
        parts, start = [words], 0
        if scheme == "int4":
            parts = [words[::2], words[1::2]]
            start = -add_products([0x01010101 * NIBBLE_OFFSET] * 2, parts, 0)
        first, count = step.start // activations.BLOCK, rt.cdiv(step.terms, activations.BLOCK)
        scales = [x.scales[row, first + i] for i in range(count)]
        given.append((parts, start, _spread(scales, lanes)))
    for column in step.columns:
        step.fetch_ahead(column)
        weights, scales = as_bytes(step.words(column), scheme), _spread(step.scales(column), lanes)
        for parts, start, factors in given:
            sums = rt.f32(add_products(weights, parts, start))
            found.append(multiply_add(sums * scales, factors, totals[len(found)]))
    return tuple(found)


# By whether one unit fills a core. Shapes are checked on the host.
_KERNELS = {
    serial: rt.kernel(plane_dim=1 if serial else None, checked=False)(_product)
    for serial in (True, False)
}
