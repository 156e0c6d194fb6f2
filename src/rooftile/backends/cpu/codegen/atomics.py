"""A plane's atomics. The pattern of its lanes' offsets decides how many updates reach memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from rooftile.backends.cpu.codegen import cooperation, memory, private_copies, queues, totals
from rooftile.backends.cpu.codegen.arithmetic import native_casts
from rooftile.backends.cpu.codegen.combining import locked, locking_function, masked, plainly
from rooftile.backends.cpu.codegen.frame import TaskFrame
from rooftile.backends.cpu.codegen.ledger import Update
from rooftile.backends.cpu.codegen.plane import Guess, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, sequence, type_name
from rooftile.errors import CompileError
from rooftile.ir.analyses.atomics import Postponement, regroups
from rooftile.ir.analyses.linear import as_sum
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.types import DType, bf16

_MAX_ROW = 16  # elements in one update
_UNROLLED_UPDATES = 16  # in all of a kernel's loops over lanes, though each takes two at least

# Given the address of element 0 and the tag of its memory. It gives what was found, or None.
Way = Callable[[Reg, str], Reg | None]


def atomic(plane: Plane, op: Op) -> Value | None:
    frame, (buffer, how) = plane.frame, op.attr
    if how == "replace" and plane.lanes > 1:
        return memory.replace_elements(plane, op)
    _refuse_unsupported(frame, op)
    if queue := next((q for q in frame.ledger.queues if q.length is buffer), None):
        frame.ways.setdefault(op, "queued")
        return queues.join(plane, queue)
    analysis, uniform = frame.ledger.analysis(plane.facts.program), plane.uniform(op.args[0])
    offsets = memory.offsets_of(plane, buffer, op.args[0])
    offsets = offsets if isinstance(offsets, Linear) else plane.vector(offsets)
    several = plane.lanes > 1 and buffer.space != "local"
    consecutive = several and isinstance(offsets, Linear) and offsets.stride == 1
    counts = how == "add" and op.dtype.is_int and op.args[1].dtype is op.dtype
    found = None
    if uniform and analysis.is_total(op) and totals.add(plane, op):
        way = "total"
    elif several and uniform and analysis.is_blind(op):
        way, (lanes, dtype) = "per plane", totals.combined_lanes(plane, op)
        _once(
            plane, buffer, _combined(op, dtype), uniform, frame.arithmetic.reduce(how, dtype, lanes)
        )
    elif several and uniform and counts:
        way, found = "per plane", _count(plane, op, uniform)
    elif (row := _rows(frame, analysis).get(op)) and (not consecutive or _overlaps(plane, row)):
        way = "vector" if consecutive else "row"
        if op is row[-1]:
            _row(plane, sorted(row, key=lambda member: as_sum(member.args[0]).constant))
    elif several and not consecutive and op not in analysis.used and len(op.args) == 2:
        way = "run" if _likely_run(plane, op) else "per unit"
        _row(plane, [op])
    else:
        way, found = (
            "vector" if consecutive else "per unit",
            _lanes(plane, op, offsets, consecutive),
        )
    frame.ways.setdefault(op, way)
    if found is None:
        return None
    found = plane.code.compare("ne", found, 0) if op.dtype.kind == "b" else found
    return found if found.width else Linear(found)


def _refuse_unsupported(frame: TaskFrame, op: Op) -> None:
    buffer, how = op.attr
    where = f"\n{op.site}" if op.site else ""
    if buffer.step != op.dtype.itemsize:
        raise CompileError(
            f"an atomic needs aligned elements, and those of `{buffer.name}` are not. "
            f"Pass a copy of the array.{where}"
        )
    convertible = op.dtype in {bf16, *native_casts(frame.machine)}
    if op.dtype.is_narrow_float and how not in ("exchange", "replace", "cas") and not convertible:
        raise CompileError(f"this CPU has no atomic {how} of {op.dtype}. Use an f32 array.{where}")


def _either(plane: Plane, buffer: Buffer, how: str, plain: Way, contended: Way) -> Reg | None:
    """Emit an update both ways, unless it is known whether other threads may be at the element."""
    frame, code, region = plane.frame, plane.code, plane.frame.region(buffer)
    if buffer.space != "global" or how == "replace":  # one thread runs a whole cube
        return plain(plane.own(region), region.tag)
    if (to := private_copies.destination(frame, buffer)) is None:
        return contended(region.address, region.tag)
    base = code.load(to.base, "ptr")
    found = code.choose(
        code.compare("ne", base, private_copies.NOWHERE),
        lambda: plain(base, to.tag),
        lambda: contended(region.address, to.tag),
    )
    return found if found.name else None


def _once(plane: Plane, buffer: Buffer, update: Update, offset: Reg, operand: Reg) -> Reg:
    frame, element = plane.frame, memory.stored_element(buffer)

    def way(perform: Callable[..., Reg]) -> Way:
        return lambda base, tag: perform(
            frame, update, frame.code.offset(base, offset, element), [operand], tag
        )

    found = _either(plane, buffer, update.how, way(plainly), way(locked))
    assert found
    return found


def _count(plane: Plane, op: Op, offset: Reg) -> Reg:
    """One add for the plane. Each lane gets what it would have found after those before it."""
    code, (steps, dtype) = plane.code, totals.combined_lanes(plane, op)
    running = cooperation.running_sum(plane, dtype, steps)
    found = _once(plane, op.attr[0], Update.of(op), offset, code.extract(running, plane.lanes - 1))
    return code.binary("add", code.splat(found, plane.lanes), code.binary("sub", running, steps))


def _operand(plane: Plane, op: Op) -> Linear | Reg:
    """Bools are bytes in memory."""
    value, code = plane[op], plane.code
    if op.dtype.kind != "b":
        return value if isinstance(value, Linear) else plane.vector(value)
    return code.resize(plane.vector(value), "i8")


def _lanes(plane: Plane, op: Op, offsets: Value, consecutive: bool) -> Reg | None:
    """One lane after another, or all at once where they are neighbours."""
    frame, code, update, buffer = plane.frame, plane.code, Update.of(op), op.attr[0]
    element, width = memory.stored_element(buffer), plane.lanes * (plane.lanes > 1)
    values = [_operand(plane, arg) for arg in op.args[1:]]
    results = code.alloca(type_name(element, width)) if op in plane.facts.used else None

    def in_turn(perform: Callable[..., Reg], base: Reg, tag: str) -> Reg | None:
        def apply(lane: Reg | int) -> None:
            at = code.offset(base, plane.lane_of(offsets, lane), element)
            old = perform(frame, update, at, [plane.lane_of(x, lane) for x in values], tag)
            if results:
                all_old = (
                    code.insert(code.load(results, element, width), old, lane) if width else old
                )
                code.store(all_old, results)

        plane.each_lane(apply, unrolled=perform is plainly)
        return results and code.load(results, element, width)

    def at_once(base: Reg, tag: str, first: Reg | int, *operands: Reg) -> Reg:
        at = code.offset(base, plane.lane_of(offsets, first), element)
        return plainly(frame, update, at, list(operands), tag)

    def some(base: Reg, tag: str, active: Reg) -> Reg | None:
        if plane.is_cut_short and len(values) == 1 and not results:
            plane.each_piece(plane.vector(values[0]), partial(at_once, base, tag))
            return None
        if op.dtype.bits < 32 or "avx" not in frame.machine.features:
            return in_turn(plainly, base, tag)
        at = code.offset(base, plane.lane_of(offsets, 0), element)
        return masked(frame, update, at, [plane.vector(x) for x in values], active, tag)

    def plain(base: Reg, tag: str) -> Reg | None:
        if not consecutive:
            return in_turn(plainly, base, tag)

        def every() -> Reg | None:
            old = at_once(base, tag, 0, *map(plane.vector, values))
            return results and old

        if not (active := plane.active()):
            return every()
        found = code.choose(code.all(active), every, lambda: some(base, tag, active))
        return results and found

    def contended(base: Reg, tag: str) -> Reg | None:
        if results or len(values) > 1:
            return in_turn(locked, base, tag)
        _lock_rows(plane, update, base, plane.vector(offsets), plane.vector(values[0]), 1, tag)
        return None

    return _either(plane, buffer, update.how, plain, contended)


def _rows(frame: TaskFrame, analysis: Postponement) -> dict[Op, list[Op]]:
    """For each atomic that updates a neighbour of another's element: all of those, in order."""
    if analysis.program in frame.ledger.rows:
        return frame.ledger.rows[analysis.program]
    found = frame.ledger.rows[analysis.program] = {}
    private = {op.attr[0] for op in analysis.atomics}
    private = {buffer for buffer in private if analysis.private_update(buffer)}
    for block in dict.fromkeys(op.block for op in analysis.atomics):
        assert block
        lines: dict[object, dict[int, Op]] = defaultdict(dict)
        exits = 0  # lanes may leave there, so no update may be put off past one
        for op in block.ops:
            nested = (inner for part in op.blocks for inner in part.walk())
            exits += any(inner.kind == "break" for inner in nested)
            if op.kind == "atomic" and op.attr[0] in private and not analysis.is_total(op):
                terms, place = as_sum(op.args[0])
                key = exits, op.attr, op.args[1].dtype, frozenset(terms.items())
                lines[key].setdefault(place, op)
        for line in lines.values():
            for place in sorted(line):
                run: list[Op] = []
                while place + len(run) in line and len(run) < _MAX_ROW:
                    run.append(line.pop(place + len(run)))
                row = [op for op in block.ops if op in run] if len(run) > 1 else []
                found.update(dict.fromkeys(row, row))
    return found


def _row(plane: Plane, row: list[Op]) -> None:
    """Each lane updates its neighbouring elements at once."""
    frame, code, lanes, count = plane.frame, plane.code, plane.lanes, len(row)
    buffer, update = row[0].attr[0], Update.of(row[0])
    element, columns = memory.stored_element(buffer), [_operand(plane, op.args[1]) for op in row]
    if lanes == 1:
        rows = code.pack([plane.lane_of(column, 0) for column in columns])
    else:
        rows = _interleave(plane, [plane.vector(column) for column in columns])
    pitch, size = rows.width // lanes, f", align {rows.bits // 8}"
    offsets, given = plane.vector(row[0].args[0]), columns[0]
    same = given.base if count == 1 and isinstance(given, Linear) and not given.stride else None
    kept_rows = code.variable(rows)

    def values_of(lane: Reg | int) -> Reg:
        lane = lane if isinstance(lane, Reg) else constant(lane, "i32")
        return code.offset(kept_rows, code.binary("mul", lane, pitch), rows.element)

    def apply(at: Reg, lane: Reg | int, tag: str) -> None:
        done = 0
        while done < count:  # in vectors that the processor has
            width = 1 << (count - done).bit_length() - 1
            part = code.offset(values_of(lane), done, rows.element)
            part = same or code.load(part, rows.element, width * (width > 1), size)
            plainly(frame, update, code.offset(at, done, element), [part], tag)
            done += width

    def in_turn(base: Reg, tag: str) -> None:
        key, active = _unwidened(plane, row[0].args[0]), plane.active()
        places, step = plane.vector(key), min(lanes, _unrolled_lanes(plane))

        def address(place: Reg) -> Reg:
            return code.offset(base, code.resize(place, "i64", key.dtype.kind == "i"), element)

        if active:  # spare memory costs less than a branch for each lane
            spare = code.alloca(f"[{lanes * pitch} x {element}]")
            spares = code.offset(spare, sequence(range(0, lanes * pitch, pitch), "i64"), element)
            places = code.select(active, code.offset(base, offsets, element), spares)
        elif 2 * step >= lanes and lanes * places.bits > 64:
            for turn, place in enumerate(_by_words(code, places)):
                apply(address(place), turn, tag)
            return
        # Never from the keys' own array, where another thread may have changed one since its check.
        kept, kind = code.variable(places), places.element
        with code.count(constant(0, "i32"), constant(lanes, "i32"), step) as first:
            for lane in (code.binary("add", first, later) for later in range(step)):
                at = code.value(f"load volatile {kind}, {code.offset(kept, lane, kind)}", kind)
                apply(at if active else address(at), lane, tag)

    def plain(base: Reg, tag: str) -> None:
        if lanes == 1:
            apply(code.offset(base, code.extract(offsets, 0), element), 0, tag)
        elif _overlaps(plane, row):
            _update_overlapping(plane, row, base, tag)
        elif count == 1 and (guess := _likely_run(plane, row[0])):
            code.choose(
                guess.holds,
                lambda: _update_run(plane, row[0], guess, base, tag),
                lambda: in_turn(base, tag),
            )
        else:
            in_turn(base, tag)

    def contended(base: Reg, tag: str) -> None:
        _lock_rows(plane, update, base, offsets, rows, count, tag)

    _either(plane, buffer, update.how, plain, contended)


def _overlaps(plane: Plane, row: list[Op]) -> bool:
    """Whether each lane's row starts one past its neighbour's, as `x[i]` and `x[i + 1]` do."""
    whole = plane.mask is None and 1 < len(row) <= plane.lanes
    return whole and all(plane.facts.strides[op.args[0]] == 1 for op in row)


def _update_overlapping(plane: Plane, row: list[Op], base: Reg, tag: str) -> None:
    """The updates of each element meet in registers. A load would wait long for a shifted store."""
    frame, code, lanes, how = plane.frame, plane.code, plane.lanes, row[0].attr[1]
    sums = None
    for shift, op in enumerate(row):
        part, dtype = totals.combined_lanes(plane, op)
        picks = [at if 0 <= at < lanes else lanes for at in range(-shift, 2 * lanes - shift)]
        part = code.shuffle(part, totals.starting_value(how, op.args[1].dtype, dtype, lanes), picks)
        sums = frame.arithmetic.apply(how, dtype, sums, part) if sums else part
    assert sums
    update, first = _combined(row[0], dtype), plane.first(row[0].args[0])
    for run in (range(lanes, lanes + len(row) - 1), range(lanes)):  # the next plane loads the first
        at = code.offset(base, code.binary("add", first, run[0]), memory.stored_element(op.attr[0]))
        plainly(frame, update, at, [code.shuffle(sums, sums, run)], tag)


def _combined(op: Op, dtype: DType) -> Update:
    """The update by operands that were combined in `dtype`."""
    return Update(op.attr[1], op.dtype, dtype if op.dtype.is_float else op.dtype)


def _likely_run(plane: Plane, op: Op) -> Guess | None:
    """Where the lanes mostly update one element or neighbours, as in `out[i // 2] += v`."""
    guess = plane[op.args[0]]
    if not (isinstance(guess, Guess) and regroups(op)):
        return None
    return guess if guess.line.stride in ((0,) if plane.mask else (0, 1)) else None


def _update_run(plane: Plane, op: Op, guess: Guess, base: Reg, tag: str) -> None:
    """The lanes that share an element are combined first."""
    frame, code, how = plane.frame, plane.code, op.attr[1]
    parts, dtype = totals.combined_lanes(plane, op)
    width = plane.lanes // guess.repeats if guess.line.stride else 1
    while parts.width > width > 1:
        pairs = (code.shuffle(parts, parts, range(side, parts.width, 2)) for side in range(2))
        parts = frame.arithmetic.apply(how, dtype, *pairs)
    if width == 1:
        parts = frame.arithmetic.reduce(how, dtype, parts)
    at = code.offset(base, guess.line.base, memory.stored_element(op.attr[0]))
    plainly(frame, _combined(op, dtype), at, [parts], tag)


def _by_words(code: Code, ints: Reg) -> Iterator[Reg]:
    """Each element. They leave the vector 64 bits at a time, which costs less than one by one."""
    count = ints.width * ints.bits // 64
    words = code.value(f"bitcast {ints} to <{count} x i64>", "i64", count)
    for place in range(count):
        word = code.opaque(code.extract(words, place))
        for shift in range(0, 64, ints.bits):
            yield code.resize(code.binary("lshr", word, shift), ints.element)


def _unwidened(plane: Plane, offset: Op) -> Op:
    """The key that an offset was widened from. More of those fit a register."""
    key = offset.args[0] if offset.kind == "cast" else offset
    narrower = key.dtype.is_int and key.dtype.bits < offset.dtype.bits
    return key if narrower and key in plane.values else offset


def _lock_rows(
    plane: Plane, update: Update, base: Reg, offsets: Reg, rows: Reg, count: int, tag: str
) -> None:
    """Each lane that is on updates `count` elements with locks. One function does all of those."""
    frame, code, active = plane.frame, plane.code, plane.active()
    name = "@lock_{}_{}_{}".format(*update)
    if name not in code.declarations.intrinsics:
        own = TaskFrame(frame.facts, frame.machine, code.declarations, frame.ledger)
        code.declarations.intrinsics[name] = locking_function(own, name, update)
    on = code.resize(code.bitmask(active), "i64") if active else constant((1 << plane.lanes) - 1)
    kept = code.variable(code.resize(offsets, "i64", True)), code.variable(rows)
    given = base, *kept, on, constant(count), constant(rows.width // plane.lanes)
    code.do(f"call preserve_mostcc void {name}({', '.join(map(str, given))}){tag}")


def _unrolled_lanes(plane: Plane) -> int:
    atomics = len(plane.frame.ledger.analysis(plane.facts.program).atomics) or 1
    return max(2, _UNROLLED_UPDATES >> (atomics - 1).bit_length())


def _interleave(plane: Plane, columns: list[Reg]) -> Reg:
    """One vector with each lane's values side by side, padded to a power of two."""
    code = plane.code
    count = 1 << (len(columns) - 1).bit_length()
    parts = columns + columns[-1:] * (count - len(columns))
    while len(parts) > 1:
        half, width = len(parts) // 2, parts[0].width
        picks = [side * width + place for place in range(width) for side in range(2)]
        parts = [code.shuffle(parts[i], parts[i + half], picks) for i in range(half)]
    return parts[0]
