"""Stable sorts. Short lines are sorted where they lie, and others as dense rows."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import (
    NUMBERS,
    Call,
    device_for,
    dtype_of,
    listed,
    overlap,
    restrided,
    scratch,
    shown,
    streaming,
)
from rooftile.ops._sort.in_cubes import fits, sort_in_cubes
from rooftile.ops._sort.on_cores import sort_on_cores, sort_side_by_side, suits_network
from rooftile.ops._sort.ranking import rank_elements

_STRIP = 16  # elements of a line that a copy takes before it turns to the next line


@rt.kernel(checked=False)
def copy_strips(source: rt.Tensor, target: rt.Tensor) -> None:
    """In an order that uses whole cache lines, also where lines lie side by side."""
    *batch, strip, row, within = rt.position()
    if (at := strip * _STRIP + within) < target.shape[-1]:
        target[(*batch, row, at)] = source[(*batch, row, at)]


def _copy(source: Any, target: Any) -> None:
    """The start of each line, as far as `target` reaches."""
    *batch, rows, length = target.shape
    copy_strips.over((*batch, rt.cdiv(length, _STRIP), rows, _STRIP))(source, target)


def _is_rows(lines: Any) -> bool:
    return len(lines.shape) == 2 and lines.strides[1] == lines.dtype.itemsize


def _as_rows(lines: Any) -> Any:
    """Dense lines, or None, with one axis for all that are not the last."""
    if lines is None or len(lines.shape) == 2:
        return lines
    return restrided(lines, (math.prod(lines.shape[:-1]), lines.shape[-1]), lines.strides[-2:])


def configs_for(x: Any) -> list[dict[str, int]]:
    properties = device_for(x).properties
    if properties.serial_units:
        return [{"short": 3, "units": 1, "items": 1}]
    tiles = [(256, 8), (256, 16), (128, 8), (64, 8)]
    return [
        {"short": 128, "units": units, "items": items}
        for units, items in tiles
        if fits(properties, dtype_of(x), units, items)
    ]


@rt.autotune(
    configs=configs_for,
    work=lambda x, values, indices: streaming(0, x, values, indices),
    name="ops.sort",
    writes=("values", "indices"),
    ranked=True,
    sum_order=lambda _: None,  # a stable sort has one result
)
def tuned_sort(
    x: Any, values: Any, indices: Any, descending: bool, *, short: int, units: int, items: int
) -> None:
    """One result may be None. Two may be shorter than `x`, and get the start of each line."""
    flip, length = -int(descending), x.shape[-1]
    wanted, any_layout = (indices if values is None else values).shape[-1], length <= short
    on_cores = device_for(x).properties.serial_units
    if on_cores and indices is None and suits_network(x):  # which takes any strides
        sort_side_by_side(x, values, flip)
        return

    def staged(out: Any) -> Any:
        direct = out is None or (wanted == length and (any_layout or _is_rows(out)))
        return out if direct else scratch(x, x.shape, out.dtype)

    whole = staged(values), staged(indices)
    if any_layout:
        rank_elements.over(x.shape)(x, *whole, flip)
    else:
        if not _is_rows(x):
            _copy(x, x := scratch(x, x.shape, x.dtype))
        rows, sorted_rows, places = (_as_rows(lines) for lines in (x, *whole))
        if on_cores:
            sort_on_cores(rows, sorted_rows, places, wanted, flip)
        else:
            sort_in_cubes(rows, sorted_rows, places, flip, units, items)
    for found, out in zip(whole, (values, indices), strict=True):
        if found is not out:
            _copy(found, out)


def _direction(call: Call, descending: Any) -> bool:
    if not isinstance(descending, bool | rt.bool_.dtype.type):
        raise call.error(f"descending must be True or False, not {shown(descending)}")
    return bool(descending)


@listed
def sort(x: Any, axis: int = -1, *, descending: bool = False, out: Any = None) -> Any:
    """The elements in order along `axis`. NaN is greatest, and equal elements keep their order."""
    call = Call("sort")
    source = call.input("x", x, NUMBERS)
    axis, descending = call.axis(axis, len(source.shape)), _direction(call, descending)
    result, target = call.output(out, source.shape, source.dtype, in_place="x")
    if 0 not in source.shape:
        lines, values = _axes.as_lines(call, axis, source, target)
        if out is not None and overlap(source, target):
            _copy(lines, lines := scratch(lines, lines.shape, lines.dtype))
        tuned_sort(lines, values, None, descending)
    return result


@listed
def argsort(x: Any, axis: int = -1, *, descending: bool = False, out: Any = None) -> Any:
    """The indices along `axis` of the elements in the order that `sort` gives them."""
    call = Call("argsort")
    source = call.input("x", x, NUMBERS)
    axis, descending = call.axis(axis, len(source.shape)), _direction(call, descending)
    result, target = call.output(out, source.shape, call.widest(rt.i64))
    if 0 not in source.shape:
        lines, indices = _axes.as_lines(call, axis, source, target)
        tuned_sort(lines, None, indices, descending)
    return result
