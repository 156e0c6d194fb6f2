"""Computes one vector of a tile, from what is held and from memory. Chains of ops fuse here."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.looping.demand import limits_of
from rooftile.ir.passes.tiles.looping.storage import Place, Registers, Scratch
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.rewriting import rebuild
from rooftile.ir.tiles import Addressing, Int, sizes_of
from rooftile.ir.types import Type, bool_, i32

Storage = Registers | Scratch


@dataclass
class Visit:
    """One body of a loop nest: what is sure of the places in it, and what it has computed."""

    axis: str  # that vectors run along
    inside: Collection[str] = ()  # the axes along which no limit leaves anything out
    bounds: Mapping[str, Int] = field(default_factory=dict)  # that loops keep other axes below
    known: dict[tuple[object, ...], Op] = field(default_factory=dict)
    chosen: Mapping[Op, Op] = field(default_factory=dict)  # what some selects are sure to give

    def note(self, op: Op, place: Place, vector: Op) -> None:
        self.known[op, vector.type.width, *[place[axis] for axis in sizes_of(op)]] = vector


class Elements:
    def __init__(self, w: TileWriter) -> None:
        self.w = w
        self.held: dict[Op, Storage] = {}
        self.spilled: dict[Op, Scratch] = {}  # copies of registers, for the current op's loops
        self.copies: dict[Op, Scratch] = {}  # that the current loops write as they go

    def piece(self, op: Op, place: Place, width: int, visit: Visit) -> Op:
        """`width` elements along the visit's axis, or one for 0. `op` may be a scalar."""
        sizes = sizes_of(op)
        if width and visit.axis not in sizes:
            return self.w.splat(self.piece(op, place, 0, visit), width)
        if not sizes:
            return op
        key = op, width, *[place[axis] for axis in sizes]
        if (vector := visit.known.get(key)) is None:
            vector = visit.known[key] = self._compute(op, place, width, visit)
            if op in self.copies:
                self.copies[op].write(self.w, place, visit.axis, vector)
        return vector

    def _compute(self, op: Op, place: Place, width: int, visit: Visit) -> Op:
        w = self.w
        if storage := self.spilled.get(op) or self.held.get(op):
            return storage.read(w, place, visit.axis, width)
        match op.kind:
            case "select" if op in visit.chosen:
                return self.piece(visit.chosen[op], place, width, visit)
            case "splat" | "tile_broadcast":
                return self.piece(op.args[0], place, width, visit)
            case "tile_iota":
                [axis] = sizes_of(op)
                return self._counting(place[axis], width)
            case "tile_slice":
                return self._slice(op, place, width, visit)
            case "tile_load":
                return self._load(op, place, width, visit)
        args = tuple([self.piece(arg, place, width, visit) for arg in op.args])
        if width and all(arg.kind == "splat" for arg in args):
            scalars = tuple([arg.args[0] for arg in args])
            return w.splat(rebuild(w, Op(op.kind, op.dtype.scalar, scalars, op.attr)), width)
        return rebuild(w, Op(op.kind, Type(op.dtype, width), args, op.attr))

    def _counting(self, first: Int, width: int) -> Op:
        w = self.w
        if not width:
            return w.narrow(first)
        if isinstance(first, int):
            return w.pack([w.const(first + i, i32) for i in range(width)])
        start, further = first, 0
        if first.kind == "add" and first.args[1].constant is not None:  # neighbours share a splat
            start, further = first.args[0], first.args[1].constant
        return w.apply("add", w.splat(w.narrow(start), width), self._counting(further, width))

    def _slice(self, op: Op, place: Place, width: int, visit: Visit) -> Op:
        w, taken, axis = self.w, dict(op.attr), visit.axis
        source = {
            name: at if isinstance(at, int) else w.plus(at.start, w.times(place[name], at.step))
            for name, at in taken.items()
        }
        if not width or taken[axis].step == 1:
            return self.piece(op.args[0], source, width, visit)
        steps = (w.plus(source[axis], i * taken[axis].step) for i in range(width))
        return w.pack([self.piece(op.args[0], source | {axis: at}, 0, visit) for at in steps])

    def masks(
        self, limits: Mapping[str, Int], place: Place, width: int, visit: Visit
    ) -> tuple[Op, Op | None]:
        """Whether a vector's row lies within the limits, and which of its elements do."""
        w, rows, run = self.w, [], None
        for axis, limit in limits.items():
            if axis in visit.inside or visit.bounds.get(axis) == limit:
                continue
            at = place[axis]
            if axis != visit.axis or not width:
                rows.append(w.less(at, limit))
            elif isinstance(at, int) and isinstance(limit, int):
                run = w.pack([w.const(at + i < limit, bool_) for i in range(width)])
            else:
                left = w.apply("sub", w.narrow(limit), w.narrow(at))
                run = w.apply("lt", self._counting(0, width), w.splat(left, width))
        return w.all(rows), None if run is None or run.constant is True else run

    def mask(self, limits: Mapping[str, Int], place: Place, width: int, visit: Visit) -> Op | None:
        """The two of `masks` as one, or None if it leaves nothing out."""
        return self._joined(*self.masks(limits, place, width, visit), width)

    def _joined(self, row: Op, run: Op | None, width: int) -> Op | None:
        if row.constant is True:
            return run
        row = self.w.splat(row, width) if width else row
        return row if run is None else self.w.apply("and", run, row)

    def _locate(
        self, op: Op, place: Place, width: int, visit: Visit
    ) -> tuple[Int, Op | None, Op, Op | None]:
        """A vector's offset, any further offsets of its elements, and its two masks."""
        w, given = self.w, Addressing.of(op)
        row, run = self.masks(limits_of(op), place, width, visit)
        mask, offsets = (self.piece(x, place, width, visit) for x in (given.mask, given.offsets))
        if width and mask.kind != "splat":
            run = mask if run is None else w.apply("and", run, mask)
        else:
            row = w.apply("and", row, mask.args[0] if width else mask)
        scattered = offsets if width and offsets.kind != "splat" else None
        shared = 0 if scattered else offsets.args[0] if width else offsets
        steps = (w.times(place[axis], stride) for axis, stride in given.strides.items())
        return w.plus(given.start, shared, *steps), scattered, row, run

    def _each(self, op: Op, start: Int, scattered: Op | None, axis: str, index: int) -> Op:
        w, stride = self.w, Addressing.of(op).strides[axis]
        own = w.extract(scattered, index) if scattered else 0
        return w.at(w.plus(start, own, w.times(index, stride)))

    def _load(self, op: Op, place: Place, width: int, visit: Visit) -> Op:
        w, given, buffer = self.w, Addressing.of(op), op.attr.buffer
        start, scattered, row, run = self._locate(op, place, width, visit)
        mask = self._joined(row, run, width)
        if scattered:
            offsets = [self._each(op, start, scattered, visit.axis, i) for i in range(width)]
            masks = [mask and w.extract(mask, i) for i in range(width)]
            pairs = zip(offsets, masks, strict=True)
            vector = w.pack([w.load(buffer, at, mask=on, site=op.site) for at, on in pairs])
        else:
            stride = given.strides[visit.axis] if width else None
            vector = w.load(buffer, w.at(start), width, stride, mask, op.site)
        if mask is None or str(given.value.constant) in ("0", "0.0", "False"):
            return vector
        return w.select(mask, vector, self.piece(given.value, place, width, visit))

    def store(self, op: Op, value: Op, place: Place, width: int, visit: Visit) -> None:
        """Write one vector of a `tile_store`, whose tile is `value`."""
        w, buffer = self.w, op.attr.buffer
        vector = self.piece(value, place, width, visit)
        start, scattered, row, run = self._locate(op, place, width, visit)
        limit = limits_of(op).get(visit.axis)
        if run and limit is not None and w.target.serial:  # a masked store is dear even when empty
            row = w.all([row, w.less(place[visit.axis], limit)])
        with w.when(row):
            if not (scattered or op.attr.adds):
                stride = Addressing.of(op).strides[visit.axis] if width else None
                w.store(buffer, w.at(start), vector, stride, run, op.site)
                return
            for i in range(width or 1):
                offset = self._each(op, start, scattered, visit.axis, i)
                element = w.extract(vector, i) if width else vector
                with w.when(w.extract(run, i) if run else w.const(True, bool_)):
                    if op.attr.adds:
                        how = buffer, "add"
                        w.effect(
                            "atomic", offset, element, type=element.type, attr=how, site=op.site
                        )
                    else:
                        w.store(buffer, offset, element, site=op.site)
