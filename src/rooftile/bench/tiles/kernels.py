"""Tile kernels as a user writes them. The tutorials show the same text, which a test checks."""

import math

import rooftile as rt
from rooftile import tile
from rooftile.tile import Partitioning


@rt.kernel
def softmax(p: Partitioning, x: rt.Tensor, out: rt.Tensor) -> None:
    for cube in p:
        row = tile.view(x, "m", "n").at(cube).load()
        weights = rt.exp(row - row.max("n"))
        tile.view(out, "m", "n").at(cube).store(weights / weights.sum("n"))


@rt.kernel
def attention(
    p: Partitioning, q: rt.Tensor, k: rt.Tensor, v: rt.Tensor, out: rt.Tensor, scale: float
) -> None:
    keys, values = tile.view(k, "h", "j", "d"), tile.view(v, "h", "j", "e")
    for cube in p:
        queries = tile.view(q, "h", "i", "d").at(cube).load()
        top = tile.full(-math.inf, rt.f32, **cube.shape("h", "i"))
        total = tile.full(0, rt.f32, **cube.shape("h", "i"))
        mixed = tile.full(0, rt.f32, **cube.shape("h", "i", "e"))
        for step in cube:
            scores = tile.dot(queries, keys.at(step).load(), "d") * scale
            new_top = rt.maximum(top, scores.max("j"))
            weights, fade = rt.exp(scores - new_top), rt.exp(top - new_top)
            total = total * fade + weights.sum("j")
            mixed = mixed * fade + tile.dot(weights.astype(v.dtype), values.at(step).load(), "j")
            top = new_top
        tile.view(out, "h", "i", "e").at(cube).store(mixed / total)


@rt.kernel
def paged_attention(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    table: rt.Tensor,
    lengths: rt.Tensor,
    out: rt.Tensor,
    scale: float,
    page_size: rt.Const[int],
) -> None:
    for cube in p:
        s, h = cube.origin("s"), cube.origin("h")
        queries = tile.view(q, "s", "h", "i", "d").at(cube).load() * scale
        top = tile.full(-math.inf, rt.f32, **cube.shape("s", "h", "i"))
        total = tile.full(0, rt.f32, **cube.shape("s", "h", "i"))
        mixed = tile.full(0, rt.f32, **cube.shape("s", "h", "i", "e"))
        for step in cube.until(j=lengths[s]):
            j = step.indices("j")
            page, slot = tile.view(table[s], j // page_size).at(step).load(), j % page_size
            keys = tile.view(k[:, h], page, slot, "d").at(step).load()
            values = tile.view(v[:, h], page, slot, "e").at(step).load()
            scores = tile.dot(queries, keys, "d")
            new_top = rt.maximum(top, scores.max("j"))
            weights, fade = rt.exp(scores - new_top), rt.exp(top - new_top)
            total = total * fade + weights.sum("j")
            mixed = mixed * fade + tile.dot(weights.astype(v.dtype), values, "j")
            top = new_top
        tile.view(out, "s", "h", "i", "e").at(cube).store(mixed / total)


@rt.kernel
def grouped_matmul(
    p: Partitioning, x: rt.Tensor, w: rt.Tensor, starts: rt.Tensor, out: rt.Tensor
) -> None:
    for cube in p:
        g = cube.origin("g")
        tokens, weights = tile.view(x, "m", "k"), tile.view(w[g], "k", "n")
        for rows in cube.since(m=starts[g]).until(m=starts[g + 1]):
            total = tile.full(0, rt.f32, **rows.shape("m", "n"))
            for step in rows:
                total += tile.dot(tokens.at(step).load(), weights.at(step).load(), "k")
            tile.view(out, "m", "n").at(rows).store(total, combine="separate")
