"""Whether a store may change what a load that is fused with it has yet to read."""

from __future__ import annotations

from rooftile.ir.nodes import TOUCHES, Buffer, Op
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Addressing, is_tile, moved_sizes
from rooftile.ir.types import bool_, i64

GLOBAL = "global"  # arguments may share memory, so all of them count as one
ANYTHING = "anything"  # after a barrier, other units may have written to any of it

Memory = object  # GLOBAL, ANYTHING, a shared or a local Buffer, or a Slot

_ORDERING = {"sync_cube", "sync_planes", "sync_plane", "loop"}
_ORDERING |= {"barrier_arrive", "barrier_wait", "async_wait", "fence_shared"}


def memory_of(buffer: Buffer) -> Memory:
    return GLOBAL if buffer.space == "global" else buffer


def written_by(op: Op) -> set[Memory]:
    """By this op, or by any inside it."""
    found: set[Memory] = set()
    for each in (op, *(inner for block in op.blocks for inner in block.walk())):
        if each.kind == "store":
            found.add(memory_of(each.attr))
        elif each.kind == "tile_store":
            found.add(memory_of(each.attr.buffer))
        elif each.kind == "set" and is_tile(each.args[0]):
            found.add(each.attr)
        elif each.kind in _ORDERING or each.kind in TOUCHES:
            found.add(ANYTHING)
        elif each.kind == "tile_apply" and each.attr.body.has_effects:
            found.add(ANYTHING)
    return found


def may_clash(w: TileWriter, load: Op, store: Op, in_step: bool) -> Op:
    """`in_step`: each element is read just before the one at its place in the tile is written."""
    source, target = load.attr.buffer, store.attr.buffer
    if memory_of(source) != memory_of(target):
        return w.const(False, bool_)
    read, written = Addressing.of(load), Addressing.of(store)
    if source.space != "global" or not w.target.serial or any(map(is_tile, (read[1], written[1]))):
        return w.const(True, bool_)
    (first, low, high), (its_first, its_low, its_high) = _bytes(w, load), _bytes(w, store)
    clash = w.all([w.apply("lt", low, its_high), w.apply("lt", its_low, high)])
    if not in_step or (source.step, source.dtype.bits) != (target.step, target.dtype.bits):
        return clash
    strides = (w.apply("eq", stride, written.strides[a]) for a, stride in read.strides.items())
    return w.all([clash, w.apply("not", w.all([w.apply("eq", first, its_first), *strides]))])


def _bytes(w: TileWriter, op: Op) -> tuple[Op, Op, Op]:
    """The address of a tile's first element, and the range that all of them lie in."""
    given, buffer, sizes = Addressing.of(op), op.attr.buffer, moved_sizes(op)

    def scaled(offset: Op, factor: int) -> Op:
        return w.apply("mul", w.cast(offset, i64), w.const(factor * buffer.step, i64))

    start = scaled(w.apply("add", given.start, given.offsets), 1)
    first = low = high = w.apply("add", w.leaf("address", buffer, i64), start)
    for axis, stride in given.strides.items():
        reach, zero = scaled(stride, sizes[axis] - 1), w.const(0, i64)
        low = w.apply("add", low, w.apply("min", reach, zero))
        high = w.apply("add", high, w.apply("max", reach, zero))
    return first, low, w.apply("add", high, w.const(buffer.dtype.itemsize, i64))
