"""The k greatest elements. A unit keeps a heap of a chunk's best, and passes narrow them down.

For a large k, a sort is faster.
"""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import (
    NUMBERS,
    Call,
    device_for,
    listed,
    overlap,
    scratch,
    streaming,
    unravel,
)
from rooftile.ops._reductions import reducers

Entry = tuple[Any, Any]  # a value and its index

_NARROWING = 4  # a pass keeps at most one in this many elements
_SORTED_SHARE = 48  # a sort is faster than a heap of over one in this many of a chunk


def above(a: Any, b: Any) -> Any:
    """Whether `a` comes strictly before `b`, from the greatest down. NaN comes first."""
    return ~(a <= b) & (b == b)


def _ranks_above(a: Entry, b: Entry) -> Any:
    return above(a[0], b[0]) | (~above(b[0], a[0]) & (a[1] < b[1]))


@rt.struct
class Heap:
    """The entry of the lowest rank is first. It lives in the output, so k has no limit."""

    values: Any
    indices: Any

    def get(self, at: Any) -> Entry:
        return reducers.ordered_in(self.values.dtype)(self.values[at]), self.indices[at]

    def set(self, at: Any, entry: Entry) -> None:
        self.values[at], self.indices[at] = entry

    def sink(self, entry: Entry, at: Any, size: Any) -> None:
        """Put `entry` in the hole `at`, or as far below it as it belongs."""
        while (child := 2 * at + 1) < size:
            if child + 1 < size and _ranks_above(self.get(child), self.get(child + 1)):
                child += 1
            lowest = self.get(child)
            if not _ranks_above(entry, lowest):
                break
            self.set(at, lowest)
            at = child
        self.set(at, entry)


@rt.kernel(checked=False)
def select(
    x: rt.Tensor,
    places: rt.Tensor,
    values: rt.Tensor,
    indices: rt.Tensor,
    k: int,
    width: rt.Const[int],
) -> None:
    """Write the k best of each chunk of each line, sorted. `places` are the indices of `x`."""
    chunks, dtype = values.shape[-1] // k, reducers.ordered_in(x.dtype)
    extents, task = (*x.shape[:-1], chunks), rt.cube_pos() * rt.cube_dim() + rt.unit_pos()
    if task >= math.prod(extents):
        return
    *place, chunk = unravel(task, extents)
    line, span = x[tuple(place)], x.shape[-1] // chunks
    start = chunk * span
    stop = len(line) if chunk == chunks - 1 else start + span
    share = (*place, slice(chunk * k, chunk * k + k))
    heap = Heap(values[share], indices[share])

    def entry(at: Any) -> Entry:
        return dtype(line[at]), indices.dtype(at) if places is None else places[(*place, at)]

    for at in range(k - 1, -1, -1):
        heap.sink(entry(start + at), at, k)
    least = heap.get(0)[0]
    for first in range(start + k, stop, width):
        # Soon hardly any element gets in, so most vectors are dismissed whole.
        if first + width > stop or above(dtype(line.load(first, width)), least).any():
            for at in range(first, min(first + width, stop)):
                if above(dtype(line[at]), least):
                    heap.sink(entry(at), 0, k)
                    least = heap.get(0)[0]
    for size in range(k - 1, 0, -1):
        last = heap.get(size)
        heap.set(size, heap.get(0))
        heap.sink(last, 0, size)


def configs_for(x: Any) -> list[dict[str, Any]]:
    properties = device_for(x).properties
    if properties.serial_units:
        return [{"units": 1, "width": properties.vector_bytes // 2, "span": 1 << 16}]
    return [{"units": 64, "width": 4, "span": span} for span in (128, 1024)]


@rt.autotune(
    configs=configs_for,
    work=lambda x, values, indices: streaming(1, x, values, indices),
    name="ops.topk",
    writes=("values", "indices"),
    ranked=True,
    sum_order=lambda _: None,  # entries have a total order
)
def tuned_topk(x: Any, values: Any, indices: Any, *, units: int, width: int, span: int) -> None:
    *counts, k = values.shape
    lines, places = math.prod(counts), None
    while (chunks := x.shape[-1] // max(span, _NARROWING * k)) > 1:
        best, best_places = (scratch(x, (*counts, chunks * k), a.dtype) for a in (values, indices))
        select[rt.cdiv(lines * chunks, units), units](x, places, best, best_places, k, width)
        x, places = best, best_places
    select[rt.cdiv(lines, units), units](x, places, values, indices, k, width)


def _is_large(k: int, lines: Any) -> bool:
    span = max(config["span"] for config in configs_for(lines))
    return bool((k - 2) * _SORTED_SHARE > min(lines.shape[-1], span))


@listed
def topk(x: Any, k: int, axis: int = -1, *, out: Any = None) -> tuple[Any, Any]:
    """The `k` greatest elements along `axis`, greatest first, and their indices.

    NaN is greater than any number, and equal elements keep their order.
    """
    call = Call("topk")
    source = call.input("x", x, NUMBERS)
    axis, k = call.axis(axis, len(source.shape)), call.integer("k", k)
    if not 0 <= k <= source.shape[axis]:
        raise call.error(f"k is {k}, but axis {axis} has {source.shape[axis]} elements")
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise call.error("out must be a pair of arrays, for the values and the indices")
    given, shape = out or (None, None), (*source.shape[:axis], k, *source.shape[axis + 1 :])
    values, best = call.output(given[0], shape, source.dtype, name="out[0]")
    indices, places = call.output(given[1], shape, call.widest(rt.i64), name="out[1]")
    if out and overlap(best, places):
        raise call.error("out[0] overlaps out[1]: pass separate memory")
    if 0 not in shape:
        lines = _axes.as_lines(call, axis, source, best, places)
        if _is_large(k, lines[0]):
            from rooftile.ops._sort import (
                tuned_sort,
            )  # a first call with a small k needs none of it

            tuned_sort(*lines, True)
        else:
            tuned_topk(*lines)
    return values, indices
