"""The tutorials' kernels, each with its arguments and torch's way to the same result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from rooftile.bench.tiles import kernels
from rooftile.tile import Levels, Partitioning, Space

_CHANNELS = 64
_PAGE_SIZE = 16


class Calls(NamedTuple):
    """Both write to memory that they have already, where torch can."""

    ours: Callable[[], object]
    out: torch.Tensor
    theirs: Callable[[], torch.Tensor]


def softmax(rows: int, length: int, scale: int = 1) -> Calls:
    x, out, theirs = torch.randn(3, rows, length * scale)
    p = Partitioning(Space(m=rows, n=x.shape[1]), Levels.leaf(m=1, n=x.shape[1]).cubes("m"))
    return Calls(partial(kernels.softmax[p], x, out), out, lambda: torch.softmax(x, 1, out=theirs))


def attention(heads: int, tokens: int, scale: int = 1) -> Calls:
    q, k, v, out = torch.randn(4, heads, tokens, _CHANNELS)
    space = Space(h=heads, i=tokens, j=tokens, d=_CHANNELS, e=_CHANNELS)
    leaf = Levels.leaf(i=96 * scale, j=64, d=_CHANNELS, e=_CHANNELS)
    launch = kernels.attention[Partitioning(space, leaf.walk_every("j").cubes("i", "h"))]
    ours = partial(launch, q, k, v, out, _CHANNELS**-0.5)
    return Calls(ours, out, lambda: scaled_dot_product_attention(q[None], k[None], v[None])[0])


def paged_attention(lengths: Sequence[int], heads: int, scale: int = 1) -> Calls:
    """One new token in each sequence, with 8 query heads to each head of the cache."""
    count, most = len(lengths), -(-max(lengths) // _PAGE_SIZE)
    q, out = torch.randn(2, count, heads, 8, _CHANNELS)
    k, v = torch.randn(2, count * most, heads, _PAGE_SIZE, _CHANNELS)
    table = torch.randperm(count * most).reshape(count, most)
    space = Space(s=count, h=heads, i=8, j=most * _PAGE_SIZE, d=_CHANNELS, e=_CHANNELS)
    leaf = Levels.leaf(i=8, j=64 * scale, d=_CHANNELS, e=_CHANNELS)
    launch = kernels.paged_attention[Partitioning(space, leaf.walk_every("j").cubes("h", "s"))]

    def one(s: int) -> torch.Tensor:
        pages = table[s, : -(-lengths[s] // _PAGE_SIZE)]
        sides = (x.transpose(0, 1)[:, pages].flatten(1, 2)[None, :, : lengths[s]] for x in (k, v))
        return scaled_dot_product_attention(q[s, None], *sides)

    given = q, k, v, table, torch.tensor(lengths), out, _CHANNELS**-0.5, _PAGE_SIZE
    return Calls(partial(launch, *given), out, lambda: torch.cat([*map(one, range(count))]))


def grouped_matmul(sizes: Sequence[int], depth: int, width: int, scale: int = 1) -> Calls:
    starts = [0, *itertools.accumulate(sizes)]
    x, w = torch.randn(starts[-1], depth), torch.randn(len(sizes), depth, width)
    out, theirs = torch.empty(2, starts[-1], width)
    space = Space(g=len(sizes), m=starts[-1], n=width, k=depth)
    levels = Levels.leaf(m=192 * scale, n=128, k=256).walk_every("k").walk_every("m")
    launch = kernels.grouped_matmul[Partitioning(space, levels.cubes("n", "g"))]

    def loop() -> torch.Tensor:
        for g, (start, stop) in enumerate(itertools.pairwise(starts)):
            torch.mm(x[start:stop], w[g], out=theirs[start:stop])
        return theirs

    return Calls(partial(launch, x, w, torch.tensor(starts), out), out, loop)


# Each takes `scale`, which makes its tile that many times as large.
CASES: dict[str, Callable[..., Calls]] = {
    "softmax 1024x4096": partial(softmax, 1024, 4096),
    "attention 8x1024x64": partial(attention, 8, 1024),
    "paged attention, 8 sequences": partial(
        paged_attention, (1900, 260, 777, 1024, 35, 1500, 512, 1210), 4
    ),
    "grouped matmul, 8 groups": partial(
        grouped_matmul, (37, 410, 128, 9, 700, 255, 64, 445), 512, 1024
    ),
}
