"""Emits the ops that take an axis away, or run along one: reductions, products and running sums."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Op
from rooftile.ir.tiles import Body, Contraction, Fold, sizes_of, tile_type, without
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.core.arithmetic import common_kind
from rooftile.language.core.promotion import Kind
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, cast_op, convert, kind_of, known, to_op
from rooftile.tile.kernel.functions import TracedFunction
from rooftile.tile.kernel.masks import counting, edge_mask, mask_of, neutral, or_else, repeated
from rooftile.tile.kernel.presence import Edge

_COMBINED_BY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "max": rt.maximum,
    "min": rt.minimum,
}
_ON_BOOLS = {"max": "or", "min": "and"}


def summed_in(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else rt.f32 if dtype.is_float else rt.i32


def _limit(edge: Edge) -> Op:
    return cast_op(edge.high, rt.i32)


def _from_the_edge(value: Any, axis: str, edge: Edge, fill: Any) -> Op:
    """With `fill` before the edge's first element, since ops only know where their last one is."""
    sizes = sizes_of(to_op(value))
    if known(edge.low) != 0:
        value = or_else(edge_mask(edge._replace(high=sizes[axis]), axis, sizes), value, fill)
    return to_op(value)


def fold(value: Value, axis: str, edge: Edge, kind: str) -> Any:
    """By `add`, `max` or `min`."""
    trace, given = active(), common_kind(value).dtype
    dtype = summed_in(given) if kind == "add" or given.is_float else given
    identity = dtype(neutral(_COMBINED_BY[kind], dtype))
    how = Fold(axis, Body.of(_ON_BOOLS[kind] if dtype is rt.bool_ else kind, dtype))
    terms = _from_the_edge(dtype(value), axis, edge, identity)
    [result] = how.emit(trace.builder, _limit(edge), to_op(identity), terms, site=trace.site())
    return (dtype if kind == "add" else given)(Value(result))


def fold_by(
    function: Callable[..., Sequence[Any]],
    values: Sequence[Value],
    axis: str,
    edge: Edge,
    identities: Sequence[Any] | None,
    may_loop: bool = True,
) -> list[Value]:
    """`function` takes two partial results, each a tuple with a number for each value."""
    if identities is None:
        present = repeated(rt.bool_(True), sizes_of(to_op(values[0])))
        nothing = [0] * len(values) + [False]
        guarded = _of_those_present(function)  # which calls it on what is absent too
        return fold_by(guarded, [*values, present], axis, edge, nothing, may_loop=False)[:-1]
    trace, dtypes = active(), [value.dtype for value in values]

    def combine(*numbers: Value) -> list[Any]:
        results = function(numbers[: len(dtypes)], numbers[len(dtypes) :])
        return [Value(convert(x, dtype)) for x, dtype in zip(results, dtypes, strict=True)]

    probe = TracedFunction.of(combine, [Kind(dtype) for dtype in dtypes * 2])
    if probe.can_widen:
        probe = probe.without_branches()
    elif not (may_loop and probe.is_self_contained):
        raise CompileError(
            "a reduction's function may not touch memory, nor loop or check without an identity"
        )
    captured, starts = probe.captured(), [t(x) for t, x in zip(dtypes, identities, strict=True)]
    terms = [_from_the_edge(x, axis, edge, start) for x, start in zip(values, starts, strict=True)]
    operands = _limit(edge), *map(to_op, starts), *terms, *captured
    how = Fold(axis, probe.body(captured), len(values))
    return [Value(op) for op in how.emit(trace.builder, *operands, site=trace.site())]


def _of_those_present(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Of partial results that end in whether they have any element, and so need no identity."""

    def combine(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
        choices = zip(function(a[:-1], b[:-1]), a[:-1], b[:-1], strict=True)
        both = a[-1] & b[-1]
        chosen = [rt.where(both, x.dtype(z), rt.where(a[-1], x, y)) for z, x, y in choices]
        return [*chosen, a[-1] | b[-1]]

    return combine


def place_of(value: Value, axis: str, edge: Edge, choice: Callable[..., Any]) -> Value:
    """Of the first NaN, or else of the first element that `rt.maximum` or `rt.minimum` gives."""
    trace, dtype, sizes = active(), summed_in(common_kind(value).dtype), sizes_of(to_op(value))

    def beats(a: Any, b: Any) -> Any:
        return ~(a <= b if choice is rt.maximum else a >= b) & (b == b)

    def in_order(best: Any, place: Any, term: Any, at: Any) -> list[Any]:
        return [rt.where(beats(term, best), *pair) for pair in ((term, best), (at, place))]

    def in_any_order(best: Any, place: Any, term: Any, at: Any) -> list[Any]:
        second = beats(term, best) | (~beats(best, term) & (at < place))
        return [rt.where(second, *pair) for pair in ((term, best), (at, place))]

    kinds = [Kind(dtype), Kind(rt.i32)] * 2
    body, cheaper = (TracedFunction.of(f, kinds).body([]) for f in (in_any_order, in_order))
    starts = dtype(neutral(choice, dtype)), rt.i32(edge.low)
    tiles = dtype(value), repeated(counting(axis, sizes[axis]), sizes)
    terms = [_from_the_edge(x, axis, edge, start) for x, start in zip(tiles, starts, strict=True)]
    how, operands = Fold(axis, body, 2, in_order=cheaper), (*map(to_op, starts), *terms)
    return Value(how.emit(trace.builder, _limit(edge), *operands, site=trace.site())[1])


def running_sum(value: Value, axis: str, edge: Edge) -> Value:
    dtype = summed_in(common_kind(value).dtype)
    terms = _from_the_edge(dtype(value), axis, edge, dtype(0))
    return Value(active().builder.pure("tile_scan", terms.type, terms, attr=axis))


def product(a: Value, b: Value, axis: str, edges: Mapping[str, Edge], tf32: bool) -> Any:
    """It is 0 past the edges of the other axes, where it is not computed."""
    kinds = [kind_of(side)._replace(width=0) for side in (a, b)]
    numbers = kinds[0].dtype.is_narrow_float or common_kind(a).dtype is not rt.bool_
    narrow = kinds[0].dtype is kinds[1].dtype and numbers
    wide = common_kind(*(summed_in(kind.dtype)(0) for kind in kinds if not kind.weak), 0).dtype
    wide = summed_in(wide)
    dtype = kinds[0].dtype if narrow else wide
    sides = [_from_the_edge(dtype(side), axis, edges[axis], dtype(0)) for side in (a, b)]
    sizes = sizes_of(sides[0]) | sizes_of(sides[1])
    rest, builder = without(sizes, axis), active().builder
    limits = [_limit(edges[name]) for name in sizes]
    how = Contraction(axis, tuple(sizes), tf32)
    result = Value(builder.pure("tile_dot", tile_type(wide, rest), *sides, *limits, attr=how))
    return or_else(mask_of({name: edges[name] for name in rest}, rest), result, wide(0))
