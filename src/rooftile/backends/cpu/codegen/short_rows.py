"""Units that each touch a few neighbouring elements, such as `p[i, 0]` to `p[i, 2]`.

They are moved together, and shuffles sort them into one vector for each column.
"""

from __future__ import annotations

from collections.abc import Iterable

from rooftile.backends.cpu.codegen.facts import ShortRow
from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, constant, type_name
from rooftile.ir.nodes import Buffer


def _address(plane: Plane, buffer: Buffer, offset: Reg) -> Reg:
    return plane.code.offset(plane.frame.region(buffer).address, offset, f"i{8 * buffer.step}")


def _loose(plane: Plane, buffer: Buffer) -> str:
    return f", align 1{plane.frame.region(buffer).tag}"


def load_every(plane: Plane, buffer: Buffer, line: Linear, like: Reg) -> Reg:
    """The elements at a short stride, in two halves that overlap, so that nothing past the last
    of them is read."""
    assert isinstance(line.stride, int)
    code, stride = plane.code, abs(line.stride)
    half, overlap = like.width // 2 * stride, stride - 1
    lowest = min(line.stride, 0) * (like.width - 1)
    starts = (code.binary("add", line.base, lowest + skipped) for skipped in (0, half - overlap))
    low, high = (
        code.load(_address(plane, buffer, start), like.element, half, _loose(plane, buffer))
        for start in starts
    )
    picks = [at + overlap * (at >= half) for at in range(0, 2 * half, stride)]
    return code.shuffle(low, high, picks if line.stride > 0 else picks[::-1])


def load(plane: Plane, row: ShortRow, element: str) -> list[Reg]:
    """Each column of the row. The first of its loads is about to run, and its check has passed.

    The others' checks have not, so it reads only between the array's lowest and highest elements.
    """
    code, first, lanes = plane.code, next(iter(row.columns)), plane.lanes
    buffer, offsets = first.attr, plane[first.args[0]]
    width = 1 << (row.length - 1).bit_length()
    lowest, highest = plane.frame.offset_range(buffer)
    last = code.binary("sub", highest, width - 1)
    starts: Value
    if isinstance(offsets, Linear) and not plane.mask:
        starts = Linear(code.binary("sub", offsets.base, row.columns[first]), offsets.stride)
        ends = starts.base, plane.lane_of(starts, lanes - 1)
        above = code.compare("sge", code.intrinsic("smin", *ends), lowest)
        inside = code.binary("and", above, code.compare("sle", code.intrinsic("smax", *ends), last))
    else:
        starts = code.binary("sub", plane.vector(offsets), row.columns[first])
        if active := plane.active():
            starts = code.select(active, starts, code.splat(lowest, lanes))
        room = code.binary("sub", code.splat(last, lanes), starts)
        margins = code.binary("or", code.binary("sub", starts, code.splat(lowest, lanes)), room)
        inside = code.all(code.compare("sge", margins, 0))
    columns = code.alloca(f"[{width * lanes} x {element}], align 64")

    def column(index: int) -> Reg:
        return code.offset(columns, index * lanes, element)

    def keep(vectors: list[Reg]) -> None:
        for index, vector in enumerate(vectors[: row.length]):
            code.store(vector, kept[index])

    def lane_by_lane() -> None:
        places = (_address(plane, buffer, at) for at in plane.each_offset(starts))
        keep(_columns(plane, places, element, width, _loose(plane, buffer)))

    def dense() -> None:
        assert isinstance(starts, Linear)
        like, length = constant(0, element, lanes), row.length
        lines = (Linear(code.binary("add", starts.base, k), length) for k in range(length))
        keep([load_every(plane, buffer, line, like) for line in lines])

    def whole() -> None:
        narrow = row.length * buffer.dtype.itemsize <= 8 and lanes >= 4
        if narrow and isinstance(starts, Linear) and isinstance(starts.stride, Reg):
            code.choose(code.compare("eq", starts.stride, row.length), dense, lane_by_lane)
        else:
            lane_by_lane()

    def at_the_ends() -> None:
        with code.count(constant(0), constant(row.length * lanes)) as at:
            start = plane.lane_of(starts, code.binary("urem", at, lanes))
            offset = code.binary("add", start, code.binary("udiv", at, lanes))
            offset = code.intrinsic("smax", code.intrinsic("smin", offset, highest), lowest)
            loaded = code.load(_address(plane, buffer, offset), element, 0, _loose(plane, buffer))
            code.store(loaded, code.offset(columns, at, element))
        keep([code.load(column(k), element, lanes, ", align 1") for k in range(row.length)])

    kept = [code.alloca(type_name(element, lanes)) for _ in range(row.length)]
    code.choose(inside, whole, at_the_ends)
    return [code.load(at, element, lanes) for at in kept]


def _columns(plane: Plane, places: Iterable[Reg], element: str, width: int, tag: str) -> list[Reg]:
    code, bits = plane.code, Reg("", element).bits
    if width * bits <= 32:
        rows = code.pack([code.load(at, f"i{width * bits}", 0, tag) for at in places])
        return [code.resize(code.binary("lshr", rows, k * bits), element) for k in range(width)]
    loaded = [code.load(at, element, width, tag) for at in places]
    group = min(max(8 * plane.frame.machine.vector_bytes // bits, width), plane.lanes)
    parts = [
        code.transposed(
            [code.join(loaded[first + k : first + group : width]) for k in range(width)]
        )
        for first in range(0, plane.lanes, group)
    ]
    return [code.join(column) for column in zip(*parts, strict=True)]


def store(plane: Plane, buffer: Buffer, starts: Value, columns: list[Reg]) -> None:
    code, lanes, length, tag = plane.code, plane.lanes, len(columns), _loose(plane, buffer)
    starts, element = (
        starts if isinstance(starts, Linear) else plane.vector(starts),
        columns[0].element,
    )

    def dense() -> None:
        assert isinstance(starts, Linear)
        for index, part in enumerate(_interleaved(plane, columns)):
            at = code.binary("add", starts.base, index * part.width)
            code.store(part, _address(plane, buffer, at), tag)

    def lane_by_lane() -> None:
        kept = code.alloca(f"[{length * lanes} x {element}], align 64")
        for index, column in enumerate(columns):
            code.store(column, code.offset(kept, index * lanes, element), ", align 1")

        def copy(lane: Reg | int) -> None:
            source = code.offset(kept, lane, element)
            target = _address(plane, buffer, plane.lane_of(starts, lane))
            for index in range(length):
                item = code.load(code.offset(source, index * lanes, element), element)
                code.store(item, code.offset(target, index, element), tag)

        plane.each_lane(copy)

    if plane.mask or not isinstance(starts, Linear):
        lane_by_lane()
    elif isinstance(starts.stride, Reg):
        code.choose(code.compare("eq", starts.stride, length), dense, lane_by_lane)
    else:
        (dense if starts.stride == length else lane_by_lane)()


def _interleaved(plane: Plane, columns: list[Reg]) -> list[Reg]:
    """The rows, end to end, in vectors of one width."""
    code, lanes, length, machine = plane.code, plane.lanes, len(columns), plane.frame.machine
    if length != 3 or not machine.is_x86 or columns[0].bits == 8:  # LLVM knows these shuffles
        padded = columns + [columns[0]._replace(name="poison")] * (length == 3)
        left, right = code.join(padded[: len(padded) // 2]), code.join(padded[len(padded) // 2 :])
        picks = [at % length * lanes + at // length for at in range(length * lanes)]
        return [code.shuffle(left, right, picks)]
    # One permutation of each column puts every element where it lies in its vector: blends follow.
    width, parts = min(lanes, 8 * machine.vector_bytes // max(columns[0].bits, 32)), []
    for first in range(0, lanes, width):
        orders = (
            sorted(((3 * lane + k) % width, lane) for lane in range(first, first + width))
            for k in range(3)
        )
        x, y, z = (
            code.shuffle(column, column, [lane for _, lane in order])
            for column, order in zip(columns, orders, strict=True)
        )
        for start in range(0, 3 * width, width):
            second, third = (
                [at + width * ((start + at) % 3 == k) for at in range(width)] for k in (1, 2)
            )
            parts.append(code.shuffle(code.shuffle(x, y, second), z, third))
    return parts
