"""Handlers for barriers and plane operations."""

from __future__ import annotations

from rooftile.backends.cuda import prelude
from rooftile.backends.cuda.expressions import c_type, elementwise
from rooftile.backends.cuda.writer import Handler, Writer
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, bool_


def _combiner(kind: str, dtype: DType) -> str:
    name = c_type(dtype)
    return f"[]({name} a, {name} b) {{ return {elementwise(kind, dtype, 'a', 'b')}; }}"


def _reduce(w: Writer, op: Op) -> str:
    x = w.name(op.args[0])
    if op.dtype is bool_:
        return f"ballot(lanes, {x}) != 0" if op.attr == "or" else f"ballot(lanes, !{x}) == 0"
    w.require(prelude.PLANES)
    return f"plane_reduce(lanes, {x}, {_combiner(op.attr, op.dtype)})"


def _scan(w: Writer, op: Op) -> str:
    w.require(prelude.PLANES)
    inclusive = "true" if op.attr else "false"
    return f"plane_scan(lanes, {w.name(op.args[0])}, {inclusive}, {_combiner('add', op.dtype)})"


def _shuffle(w: Writer, op: Op) -> str:
    w.require(prelude.PLANES)
    return f"shuffle(lanes, {w.name(op.args[0])}, (int){w.name(op.args[1])})"


HANDLERS: dict[str, Handler] = {
    "plane_reduce": _reduce,
    "plane_scan": _scan,
    "plane_shuffle": _shuffle,
    "plane_ballot": lambda w, op: f"ballot(lanes, {w.name(op.args[0])})",
    "sync_plane": lambda w, op: w.line("sync_plane(lanes);"),
    "sync_cube": lambda w, op: w.line("__syncthreads();"),
}
