"""The left operand, copied into the form that a kernel on weights reads."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import computed_in, scratch, unravel
from rooftile.ops._quantization import scale_for, within
from rooftile.ops._weights.words import NIBBLE_OFFSET, level

BLOCK = 32  # activations that share a scale


@rt.struct
class ByteRows:
    """What `quantize(a, "int8")` gives, with zeros to fill out each row.

    To meet int4, each eight of a row are in two words: the even ones, and then the odd ones.
    """

    words: Any  # i32, [rows, length / 4]
    scales: Any  # [rows, length / BLOCK]
    starts: Any  # of each chunk's sum, to undo what is added to int4 weights. Or None

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.words.shape[0], 4 * self.words.shape[1]


@rt.function
def sum_of_floats(x: ByteRows, row: Any, w: Any, column: Any) -> Any:
    """An element of `x @ w`, slowly. It is for where a sum of ints overflowed as it was scaled."""
    total = rest = rt.f32(0)
    for k in rt.unroll(range(w.shape[0]), by=1):
        word, byte = (k // 8 * 2 + k % 2, k % 8 // 2) if w.scheme == "int4" else divmod(k, 4)
        left = rt.f32(level(x.words[row, word], "int8", byte)) * x.scales[row, k // BLOCK]
        total, rest = tile.carry(total, rest + left * w[k, column])
        if rt.isnan(total):
            break
    return total


def row_of(x: rt.Tensor, row: Any) -> Any:
    """With all axes but the last counted as one."""
    return x[tuple(unravel(row, x.shape[:-1]))]


@rt.kernel(checked=False)
def _copy(a: rt.Tensor, out: rt.Tensor, lanes: rt.Const[int], per_word: rt.Const[int]) -> None:
    row, at = rt.position()
    within = at % (lanes * per_word)
    source = at - within + within % lanes * per_word + within // lanes
    out[row, at] = out.dtype(row_of(a, row)[source]) if source < a.shape[-1] else out.dtype(0)


def float_rows(a: Any, multiple: int, lanes: int = 1, per_word: int = 1) -> Any:
    """A matrix of the type that `a` is computed in, with zeros up to a `multiple` in each row.

    A vector of so many `lanes` then has what meets one place of as many words of weights.
    """
    wide, length = computed_in(a.dtype), a.shape[-1]
    dense = a.dtype == wide.dtype and a.strides[-1] == wide.itemsize
    if dense and len(a.shape) == 2 and per_word == 1 and length % multiple == 0:
        return a
    out = scratch(a, (math.prod(a.shape[:-1]), rt.cdiv(length, multiple) * multiple), wide)
    _copy.over(out.shape)(a, out, lanes, per_word)
    return out


@rt.kernel(checked=False)
def _quantize(
    a: rt.Tensor,
    out: ByteRows,
    ragged: rt.Const[bool],
    nibbles: rt.Const[bool],
    chunk: rt.Const[int],
) -> None:
    row, block = rt.position()
    first = block * BLOCK
    inside = rt.i32(rt.vector(range(BLOCK))) < rt.i32(min(a.shape[-1] - first, BLOCK))
    x = rt.f32(row_of(a, row).load(first, BLOCK, mask=inside if ragged else None))
    out.scales[row, block] = scale = scale_for(abs(x).max(), 127)
    levels = rt.i32(rt.rint(within(x / scale, -127, 127)))
    if out.starts is not None:
        for i in rt.unroll(range(BLOCK // chunk)):
            total = rt.f32(levels[i * chunk : (i + 1) * chunk]).sum()  # exact, and stays narrow
            out.starts[row, block * (BLOCK // chunk) + i] = -NIBBLE_OFFSET * rt.i32(total)
    as_bytes = rt.i8(levels)
    if nibbles:
        as_bytes = rt.vector([as_bytes[i - i % 8 + i % 4 * 2 + i % 8 // 4] for i in range(BLOCK)])
    out.words.store((row, first // 4), rt.bitcast(as_bytes, rt.i32))


def byte_rows(a: Any, scheme: str, multiple: int = BLOCK, chunk: int = 0) -> ByteRows:
    """For weights of this scheme. With a `chunk`, also the starts that they need."""
    rows, length, nibbles = math.prod(a.shape[:-1]), a.shape[-1], scheme == "int4"
    multiple = max(multiple, BLOCK)
    blocks = rt.cdiv(length, multiple) * (multiple // BLOCK)
    out = ByteRows(
        scratch(a, (rows, blocks * (BLOCK // 4)), rt.i32),
        scratch(a, (rows, blocks), rt.f32),
        scratch(a, (rows, blocks * (BLOCK // chunk)), rt.i32) if nibbles and chunk else None,
    )
    _quantize.over((rows, blocks))(a, out, length % multiple != 0, nibbles, chunk)
    return out
