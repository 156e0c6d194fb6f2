"""Tells at run time whether a mask that is made from places, such as `j <= i`, is all of one value.

Most tiles lie inside the space and off the diagonal, so their loops can do without such masks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Int, is_tile, sizes_of
from rooftile.ir.types import bool_, i64

_FAR, _GREATEST_FACTOR = 1 << 40, 1 << 20  # so that no step from sound bounds wraps an i64
_MOST_STEPS = 4

Corner = Mapping[str, Int]


class _Bounds(NamedTuple):
    """Of a tile of ints, as i64s. They hold if `sound` is true."""

    low: Op
    high: Op
    sound: Op


class Certainty:
    """Of whole tiles, or of a `box`: the places from its first corner to its last."""

    def __init__(self, w: TileWriter, box: tuple[Corner, Corner] = ({}, {})) -> None:
        self.w, self._box = w, box
        self._known: dict[tuple[Op, bool], Op] = {}

    def of_selects(self, ops: Iterable[Op]) -> tuple[Op, dict[Op, Op]]:
        """A test, and for each select with a number on one side, what it gives if that passes."""
        tests, chosen = [], {}
        for op in ops:
            if op.kind == "select" and (op.args[1].kind == "splat") != (op.args[2].kind == "splat"):
                usual = op.args[2].kind == "splat"
                if (test := self.always(op.args[0], usual)).constant is not False:
                    tests.append(test)
                    chosen[op] = op.args[1 if usual else 2]
        return self.w.all(tests), chosen

    def always(self, mask: Op, value: bool) -> Op:
        """A scalar that is only true if every element of the mask has this value."""
        if (mask, value) not in self._known:
            self._known[mask, value] = self._always(mask, value)
        return self._known[mask, value]

    def _always(self, mask: Op, value: bool) -> Op:
        w, args = self.w, mask.args

        def either(*cases: tuple[tuple[Op, bool], ...]) -> Op:
            each = (w.all([self.always(*part) for part in case]) for case in cases)
            return w.apply("or", *each)

        if not is_tile(mask):
            return mask if value else w.apply("not", mask)
        on_masks = bool(args) and args[0].dtype is bool_
        match mask.kind:
            case "splat" | "tile_broadcast" | "tile_turn":
                return self.always(args[0], value)
            case "not":
                return self.always(args[0], not value)
            case "and" | "or":
                join = "and" if value == (mask.kind == "and") else "or"
                return w.apply(join, self.always(args[0], value), self.always(args[1], value))
            case "xor" | "ne" | "eq" if on_masks:
                differ = value != (mask.kind == "eq")
                return either(*(((args[0], x), (args[1], x != differ)) for x in (True, False)))
            case "select":
                return either(*(((args[0], x), (args[2 - x], value)) for x in (True, False)))
            case "lt" | "le" if (x := self._bounds(args[0])) and (y := self._bounds(args[1])):
                holds = w.apply(mask.kind, *((x.high, y.low) if value else (x.low, y.high)))
                return w.all([x.sound, y.sound, holds if value else w.apply("not", holds)])
        return w.const(False, bool_)

    def _bounds(self, op: Op, steps: int = _MOST_STEPS) -> _Bounds | None:
        w = self.w
        followed = op.dtype.kind == "i" and w.target.i64
        if not followed or (found := self._unwrapped(op, steps)) is None:
            return None
        least, most = (w.const(max(-_FAR, min(n, _FAR)), i64) for n in op.dtype.bounds)
        near = [w.apply("le", least, found.low), w.apply("le", found.high, most)]
        return found._replace(sound=w.all([found.sound, *near]))

    def _unwrapped(self, op: Op, steps: int) -> _Bounds | None:
        """Of what the op would give if its type held every int."""
        w, kind, true = self.w, op.kind, self.w.const(True, bool_)
        if not is_tile(op):
            return _Bounds(w.cast(op, i64), w.cast(op, i64), true)
        if kind == "tile_iota":
            [(axis, size)] = sizes_of(op).items()
            first, last = self._box[0].get(axis, 0), self._box[1].get(axis, size - 1)
            return _Bounds(w.cast(w.at(first), i64), w.cast(w.at(last), i64), true)
        if kind in ("splat", "tile_broadcast", "tile_turn", "cast"):
            return self._bounds(op.args[0], steps)
        by = (op.args[-1].constant or 0) if op.args else 0
        scales = kind in ("mul", "floordiv", "mod") and 0 < by <= _GREATEST_FACTOR
        if scales and kind == "mod":
            return _Bounds(w.const(0, i64), w.const(by - 1, i64), true)
        if not steps or not (scales or kind in ("add", "sub", "min", "max", "select")):
            return None
        x, y = (self._bounds(arg, steps - 1) for arg in op.args[-2:])
        if x is None or y is None:
            return None
        least, most = (y.high, y.low) if kind == "sub" else (y.low, y.high)
        lower, upper = ("min", "max") if kind == "select" else (kind, kind)
        low, high = w.apply(lower, x.low, least), w.apply(upper, x.high, most)
        return _Bounds(low, high, w.all([x.sound, y.sound]))
