"""A CPU's products with a `PanelMatrix`. Vectors run along its columns, so no sum is folded."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import Properties, computed_in
from rooftile.ops._exponents import is_finite
from rooftile.ops._weights import activations
from rooftile.ops._weights.activations import ByteRows
from rooftile.ops._weights.panels import PanelMatrix
from rooftile.ops._weights.words import add_products, as_bytes, multiply_add

_FEW_ROWS = 4  # up to here, weights go from memory straight to the registers
_TILE_ROWS = 6, 4, 2  # of a register tile. The shorter ones finish a block
_PLAIN_CHUNK = 64  # terms that a few rows add up before they join the total
_RUN_BYTES = 16 << 10  # of a panel as floats, which stay in the nearest cache
_LONG = 256  # additions to a total, after which it is carried
_MOST_ROWS, _MOST_PANELS = 192, 4  # of a cube
_CUBES_FOR_A_CORE = 4
_AHEAD = 512  # bytes
_LINE = 64

Vectors = tuple[Any, ...]


def multiply(
    a: Any, w: PanelMatrix, c: Any, bias: Any, as_bytes: bool, properties: Properties
) -> None:
    """`c` and `bias` are matrices. `a` has as many rows, but may have more axes."""
    rows, panels = c.shape[0], w.values.shape[0]
    wanted = _CUBES_FOR_A_CORE * properties.cores
    blocks = max(rt.cdiv(rows, _MOST_ROWS), min(rt.cdiv(wanted, panels), rt.cdiv(rows, 24)))
    if as_bytes or rows <= _FEW_ROWS:
        x = (
            activations.byte_rows(a, w.scheme or "", chunk=w.chunk)
            if as_bytes
            else activations.float_rows(a, w.chunk)
        )
        height, streams = _direct_tile(rows, w, as_bytes, properties)
        long = w.rows > _LONG * (w.chunk if w.scheme else _PLAIN_CHUNK)
        share = rt.cdiv(rows, blocks * height) * height
        cubes = rt.cdiv(panels, streams), rt.cdiv(rows, share)
        _direct[cubes, 1](x, w, c, bias, share, height, streams, long)
        return
    share = rt.cdiv(rows, blocks * _TILE_ROWS[0]) * _TILE_ROWS[0]
    # With few rows, one panel's run stays in the nearest cache.
    group = max(1, min(_MOST_PANELS, panels * blocks // wanted, rows // 12))
    cubes = rt.cdiv(panels, group), rt.cdiv(rows, share)
    long = w.rows > _LONG * _run(w)
    _staged[cubes, 1](activations.float_rows(a, w.chunk), w, c, bias, share, group, long)


def _direct_tile(
    rows: int, w: PanelMatrix, as_bytes: bool, properties: Properties
) -> tuple[int, int]:
    """Its rows and its panels."""
    vectors = rt.cdiv(w.width * _wide(w).itemsize, properties.vector_bytes)
    height = int(rows) if rows < _FEW_ROWS else _FEW_ROWS
    if vectors <= 2 and rows > 24:  # where padding costs little
        height = _TILE_ROWS[0]
    # A core reads several streams faster than one, but many cores need many cubes instead.
    sums = 8 if properties.cores <= 4 else 4
    streams = sums // (height * vectors)
    # Levels that become floats keep a core busy with fewer.
    return height, max(1, min(streams, 2 if w.scheme and not as_bytes else 3))


def _wide(w: PanelMatrix) -> Any:
    return rt.f32 if w.scheme else computed_in(w.values.dtype)


def _run(w: PanelMatrix) -> int:
    return max(128, _RUN_BYTES // (w.width * _wide(w).itemsize))


def _zeros(w: PanelMatrix, count: int) -> Vectors:
    return (rt.vector(_wide(w)(0), w.width),) * count


@rt.function
def _store(c: rt.Tensor, bias: Any, row: Any, first: Any, sums: rt.Tensor, width: int) -> None:
    """Of a panel's `sums`, those that `c` has a column for."""
    if first + width <= c.shape[1]:
        found = sums.load(0, width)
        if bias is not None:
            found += sums.dtype(bias.load((row, first), width))
        c.store((row, first), c.dtype(found))
    else:
        for i in rt.unroll(range(first, c.shape[1]), by=1):
            added = sums[i - first] if bias is None else sums[i - first] + sums.dtype(bias[row, i])
            c[row, i] = added


# A few rows, or bytes.


@rt.kernel(plane_dim=1, checked=False)
def _direct(
    x: Any,
    w: PanelMatrix,
    c: rt.Tensor,
    bias: rt.Tensor,
    share: int,
    height: rt.Const[int],
    streams: rt.Const[int],
    long: rt.Const[bool],
) -> None:
    """A cube has `share` rows. Its panels lie far apart, and the next cube's follow them."""
    wanted = [rt.cube_pos(0) + i * rt.cube_count(0) for i in range(streams)]
    panels = [min(panel, len(w.values) - 1) for panel in wanted]
    chunk = w.chunk if w.scheme else _PLAIN_CHUNK
    add_chunk = _add_byte_chunk if isinstance(x, ByteRows) else _add_float_chunk
    sums = rt.local((streams, height, w.width), _wide(w))
    start = rt.cube_pos(1) * share
    stop = min(start + share, len(c))
    for first in range(start, stop, height):
        rows = [min(first + i, stop - 1) for i in range(height)]
        totals = earlier = _zeros(w, streams * height)
        for index in rt.unroll(range(rt.cdiv(w.rows, chunk)), by=1):
            totals = add_chunk(x, rows, w, panels, index, totals)
            if long and index % _LONG == _LONG - 1:
                earlier, totals = zip(*map(tile.carry, earlier, totals), strict=True)
        for i, (total, before) in enumerate(zip(totals, earlier, strict=True)):
            sums.store((*divmod(i, height), 0), before + total if long else total)
        for stream in rt.unroll(range(streams), by=1):
            column = (rt.cube_pos(0) + stream * rt.cube_count(0)) * w.width
            for row in rt.unroll(range(first, min(first + height, stop)), by=1):
                own = sums[stream, row - first]
                if isinstance(x, ByteRows) and not is_finite(own.load(0, w.width)).all():
                    for i in rt.unroll(range(min(w.width, c.shape[1] - column)), by=1):
                        if not is_finite(own[i]):
                            own[i] = activations.sum_of_floats(x, row, w, column + i)
                _store(c, bias, row, column, own, w.width)


def _fetch_ahead(stored: rt.Tensor, panel: Any, at: Any, count: int, ahead: int = _AHEAD) -> None:
    size = stored.dtype.itemsize
    for offset in range(0, count * size, _LINE):
        rt.prefetch(stored, (panel, at + (ahead + offset) // size))


def _scales(w: PanelMatrix, panels: list[Any], index: Any, rows: list[Any]) -> list[Any]:
    """Of a chunk, for each of a tile's sums."""
    return [s for panel in panels for s in [w.scales_at(panel, index * w.chunk)] * len(rows)]


@rt.function
def _add_float_chunk(
    x: rt.Tensor, rows: list[Any], w: PanelMatrix, panels: list[Any], index: Any, totals: Vectors
) -> Vectors:
    steps = w.chunk // w.per_step if w.scheme else _PLAIN_CHUNK
    stop = (index + 1) * steps if w.scheme else min((index + 1) * steps, w.rows)
    sums = _zeros(w, len(totals))
    for step in rt.unroll(range(index * steps, stop), by=4 if w.per_step == 1 else 1):
        for panel in panels:
            _fetch_ahead(w.values, panel, step * w.width, w.width)
        for i, weights in enumerate(zip(*[w.floats(p, step) for p in panels], strict=True)):
            factors = [x[row, step * w.per_step + i] for row in rows]
            pairs = [(factor, weight) for weight in weights for factor in factors]
            sums = tuple([multiply_add(*pair, s) for pair, s in zip(pairs, sums, strict=True)])
    if w.scheme is None:
        return tuple([total + s for total, s in zip(totals, sums, strict=True)])
    return tuple(map(multiply_add, sums, _scales(w, panels, index, rows), totals))


def _add_byte_chunk(
    x: ByteRows, rows: list[Any], w: PanelMatrix, panels: list[Any], index: Any, totals: Vectors
) -> Vectors:
    assert w.scheme is not None
    steps, words = w.chunk // w.per_step, w.per_step // 4
    if len(panels) == 1:  # a core follows several streams faster by itself
        _fetch_ahead(w.values, panels[0], index * steps * w.width, steps * w.width)
    sums = [0 if x.starts is None else x.starts[row, index] for row in rows] * len(panels)
    for step in [index * steps + i for i in range(steps)]:
        weights = [as_bytes(w.step(panel, step), w.scheme) for panel in panels]
        for i, row in enumerate(rows):
            given = [x.words[row, step * words + j] for j in range(words)]
            sums[i :: len(rows)] = map(add_products, weights, repeat(given), sums[i :: len(rows)])
    factors = [x.scales[row, index * w.chunk // activations.BLOCK] for row in rows] * len(panels)
    scaled = [
        rt.f32(s) * scale for s, scale in zip(sums, _scales(w, panels, index, rows), strict=True)
    ]
    return tuple(map(multiply_add, scaled, factors, totals))


# Many rows of floats.


@rt.kernel(plane_dim=1, checked=False)
def _staged(
    x: rt.Tensor,
    w: PanelMatrix,
    c: rt.Tensor,
    bias: rt.Tensor,
    share: int,
    group: int,
    long: rt.Const[bool],
) -> None:
    """A cube has `share` rows and a `group` of panels. A run of those serves all the rows."""
    run, wide = _run(w), _wide(w)
    first_panel, first_row = rt.cube_pos(0) * group, rt.cube_pos(1) * share
    panels, rows = min(group, len(w.values) - first_panel), min(share, len(c) - first_row)
    totals = rt.local((_MOST_ROWS, _MOST_PANELS, 1 + long, w.width), wide)
    stages = rt.local((_MOST_PANELS, run * w.width), wide)
    # Each step of a tile asks for its share of the weights that come next, in 256ths of an element.
    pace = 256 * w.width // w.per_step // rt.cdiv(rows, _TILE_ROWS[0])
    for start in range(0, max(x.shape[1], 1), run):
        terms, last = min(run, x.shape[1] - start), start + run >= x.shape[1]
        following, at = (first_panel + group, 0) if last else (first_panel, start + run)
        for own in range(panels):
            _stage(w, first_panel + own, start, terms, stages[own])
            if w.scheme:
                for offset in range(0, run // w.block * w.width + 1, _LINE // 4):
                    rt.prefetch(w.scales, (following + own, at // w.block * w.width + offset))
        row, ahead = 0, 256 * (at // w.per_step * w.width)
        for height in _TILE_ROWS:
            while rows - row > height - 2:
                lines = [x[first_row + min(row + i, rows - 1), start:] for i in range(height)]
                held = totals[0 if x.shape[1] <= run else row :]
                for own in range(panels):
                    weights = stages[own]
                    if w.values.dtype is wide:
                        weights = w.values[first_panel + own, start * w.width :]
                    sums = _tile_sums(lines, weights, terms, w, following + own, ahead, pace)
                    _add(held[:, own], sums, start == 0, long)
                for i in rt.unroll(range(min(height, rows - row) if last else 0), by=1):
                    for own in rt.unroll(range(panels), by=1):
                        column = (first_panel + own) * w.width
                        _store(c, bias, first_row + row + i, column, held[i, own, 0], w.width)
                row, ahead = row + height, ahead + pace * terms


@rt.function
def _tile_sums(
    lines: list[Any],
    weights: Any,
    terms: Any,
    w: PanelMatrix,
    following: Any,
    ahead: Any,
    pace: Any,
) -> Vectors:
    """Meanwhile it fetches the panel `following`, from `ahead` on."""
    sums = _zeros(w, len(lines))
    for term in rt.unroll(range(terms), by=4 if len(lines) == _TILE_ROWS[0] else 1):
        _fetch_ahead(w.values, following, ahead >> 8, w.width // w.per_step, 0)
        ahead += pace
        vector = weights.load(term * w.width, w.width)
        pairs = zip(lines, sums, strict=True)  # each factor is loaded as it is needed
        sums = tuple([multiply_add(line[term], vector, total) for line, total in pairs])
    return sums


@rt.function
def _stage(w: PanelMatrix, panel: Any, start: Any, terms: Any, stage: rt.Tensor) -> None:
    """A run of the panel as floats, unless it has them already."""
    if w.values.dtype is not stage.dtype:
        for step in rt.unroll(range(terms // w.per_step), by=1):
            row = step * w.per_step
            scales = w.scales_at(panel, start + row) if w.scheme else 1
            for i, vector in enumerate(w.floats(panel, start // w.per_step + step)):
                stage.store((row + i) * w.width, vector * scales)


@rt.function
def _add(totals: rt.Tensor, sums: Vectors, first: Any, long: bool) -> None:
    """Beside each total of a long sum lies what rounding has left out of it."""
    width = len(sums[0])
    if first:
        for i, found in enumerate(sums):
            totals.store((i, 0, 0), found)
            if long:
                totals.store((i, 1, 0), rt.vector(totals.dtype(0), width))
        return
    for i, found in enumerate(sums):
        total = totals.load((i, 0, 0), width)
        if long:
            total, rest = tile.carry(total, found + totals.load((i, 1, 0), width))
            totals.store((i, 1, 0), rest)
        totals.store((i, 0, 0), total if long else total + found)
