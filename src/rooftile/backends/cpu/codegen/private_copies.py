"""Updates with plain stores: by the only thread or unit that can be there, or into copies.

The first thread to come updates the array itself, and the others' copies are merged into it at the
end. A small array of float sums has a copy for each group of tasks instead. Those are merged in
pairs, in a fixed order, so it gets the same bits on any threads.
"""

from __future__ import annotations

from functools import reduce

from rooftile.backends.cpu.codegen.combining import neutral, updated
from rooftile.backends.cpu.codegen.frame import SCRATCH, TaskFrame
from rooftile.backends.cpu.codegen.ledger import Destination, Update
from rooftile.backends.cpu.codegen.text import Reg, constant
from rooftile.backends.cpu.codegen.workspace import Workspace
from rooftile.ir.analyses.atomics import Postponement
from rooftile.ir.analyses.ownership import Ownership, Structure
from rooftile.ir.nodes import Buffer

CACHE_LINE = 64
NOWHERE = Reg("null", "ptr")  # in place of an address, where updates must be locked


def destination(frame: TaskFrame, buffer: Buffer) -> Destination | None:
    """None if the array's updates are always locked, since a unit may be waiting for one."""
    found = frame.ledger.destinations
    if buffer not in found:
        analysis = frame.ledger.analysis(frame.program)
        if any(op.attr[0] is buffer and analysis.may_wait(op) for op in analysis.atomics):
            return None
        counts = any(queue.counter.attr[0] is buffer for queue in frame.ledger.queues)
        owned = not counts and _is_owned(analysis, buffer)
        how = None if counts or owned else analysis.private_update(buffer)
        unseen = how and frame.program.updates_apart
        unseen = unseen and buffer not in frame.program.buffers("load", "store")
        tag = frame.code.declarations.region() if unseen else frame.region(buffer).tag
        base = frame.code.alloca("ptr", lasting=True)
        found[buffer] = Destination(len(found), how, base, tag, owned)
    return found[buffer]


def _is_owned(analysis: Postponement, buffer: Buffer) -> bool:
    program, own = analysis.program, [op for op in analysis.atomics if op.attr[0] is buffer]
    hopeful = program.over_rank and program.updates_apart and own
    return bool(hopeful) and Ownership(Structure(program), lambda leaf: None).owned(own)


def span(frame: TaskFrame, buffer: Buffer) -> tuple[Reg, Reg]:
    """The bytes from an array's element 0 to its lowest address, and from there to its end."""
    code, size = frame.code, buffer.dtype.itemsize
    low, length, empty = constant(0), constant(size), constant(False, "i1")
    for axis, unit in enumerate(buffer.unit_strides):
        last = code.binary("sub", frame.extent(buffer, axis), 1)
        reach = code.binary("mul", last, size if unit else frame.byte_stride(buffer, axis))
        low = code.binary("add", low, code.intrinsic("smin", reach, constant(0)))
        length = code.binary("add", length, code.intrinsic("abs", reach, constant(False, "i1")))
        empty = code.binary("or", empty, code.compare("slt", last, 0))
    return low, code.select(empty, constant(0), length)


def take_seat(frame: TaskFrame, workspace: Workspace) -> tuple[Reg, Reg]:
    """This thread's place among those of the launch, and whether it has only now come."""
    code, seats = frame.code, workspace.area("seats")
    frame.reserve(1)  # so that each thread's scratch has an address of its own
    me, place, head = (
        code.convert("ptrtoint", SCRATCH, "i64"),
        code.variable(constant(-1)),
        code.label(),
    )
    code.enter(head)
    code.store(seat := code.binary("add", code.load(place, "i64"), 1), place)
    swap = f"cmpxchg {code.offset(seats, seat, 'i64')}, i64 0, {me} monotonic monotonic"
    holder = code.value(f"extractvalue {code.value(swap, '{i64, i1}')}, 0", "i64")
    fresh = code.compare("eq", holder, 0)
    code.require(code.binary("or", fresh, code.compare("eq", holder, me)), head)
    return seat, fresh


def _start(frame: TaskFrame, workspace: Workspace, buffer: Buffer, copy: Reg) -> Reg:
    """The lowest address of a copy. Copy 0 is the array."""
    code, place = frame.code, frame.ledger.destinations[buffer].place
    before = code.binary("mul", code.binary("sub", copy, 1), workspace.read("pitch", place))
    own = code.offset(frame.region(buffer).address, workspace.read("low", place))
    return code.select(
        code.compare("eq", copy, 0), own, code.offset(workspace.area("copies", place), before)
    )


def choose(
    frame: TaskFrame, workspace: Workspace, buffer: Buffer, group: Reg, seat: Reg, fresh: Reg
) -> None:
    """Point a group's updates of an array at the copy that takes them, and clear a new copy."""
    code, (place, how, base, tag, _) = frame.code, frame.ledger.destinations[buffer]
    plain = workspace.allows("plain", place)
    if how is None:
        code.store(code.select(plain, frame.region(buffer).address, NOWHERE), base)
        return
    by_group, by_thread = (workspace.allows(name, place) for name in ("by_group", "by_thread"))
    copy = code.select(by_group, group, code.select(by_thread, seat, constant(0)))
    start = _start(frame, workspace, buffer, copy)
    first = code.offset(start, code.binary("sub", constant(0), workspace.read("low", place)))
    # Opaque, or LLVM tests the flags that decided it, and keeps them all in registers.
    first = code.opaque(code.convert("ptrtoint", code.select(plain, first, NOWHERE), "i64"))
    code.store(code.convert("inttoptr", first, "ptr"), base)
    new = code.binary("and", code.compare("ne", copy, 0), code.binary("or", by_group, fresh))
    end = code.select(new, workspace.read("bytes", place), constant(0))
    line = neutral(how, buffer.dtype, CACHE_LINE // buffer.dtype.itemsize)
    with code.count(constant(0), end, CACHE_LINE) as at:  # volatile, or LLVM calls the C library
        code.do(f"store volatile {line}, {code.offset(start, at)}{tag}")


def merge(frame: TaskFrame, workspace: Workspace, buffer: Buffer) -> None:
    code, (place, how, *_) = frame.code, frame.ledger.destinations[buffer]
    if how is None:
        return
    count = code.variable(
        code.select(workspace.allows("by_group", place), workspace.read("groups"), constant(0))
    )
    with code.when(workspace.allows("by_thread", place)):
        seats = workspace.area("seats")
        with code.count(constant(0), workspace.read("threads")) as seat:
            taken = code.compare("ne", code.load(code.offset(seats, seat, "i64"), "i64"), 0)
            code.store(
                code.binary("add", code.load(count, "i64"), code.resize(taken, "i64")), count
            )
    # Copy k goes into the copy that lacks its lowest bit, after those that go into k itself.
    copies = code.load(count, "i64")
    with code.count(constant(1), copies) as step:
        copy = code.binary("sub", copies, step)
        parent = code.binary("and", copy, code.binary("sub", copy, 1))
        _merge_two(frame, workspace, buffer, parent, copy)


def _merge_two(
    frame: TaskFrame, workspace: Workspace, buffer: Buffer, into: Reg, copy: Reg
) -> None:
    code, (place, how, *_), dtype = frame.code, frame.ledger.destinations[buffer], buffer.dtype
    assert how
    target, source = (_start(frame, workspace, buffer, index) for index in (into, copy))
    length, update = workspace.read("bytes", place), Update(how, dtype, dtype)
    extents = (frame.extent(buffer, axis) for axis in range(buffer.ndim))
    size = reduce(lambda a, b: code.binary("mul", a, b), extents, constant(dtype.itemsize))
    # The gaps between a view's elements may be another thread's to write.
    whole = code.binary("or", code.compare("eq", size, length), code.compare("ne", into, 0))
    vector_bytes = frame.machine.vector_bytes
    middle = code.select(whole, code.binary("and", length, -vector_bytes), constant(0))
    for begin, end, step in ((constant(0), middle, vector_bytes), (middle, length, dtype.itemsize)):
        width, aligned = (
            step // dtype.itemsize * (step == vector_bytes),
            f", align {dtype.itemsize}",
        )
        nothing = neutral(how, dtype, width)
        with code.count(begin, end, step) as at:
            given = code.load(code.offset(source, at), nothing.element, width, aligned)
            changes = code.compare("ne", code.as_int(given), code.as_int(nothing))
            with code.when(constant(True, "i1") if width else changes):
                old = code.load(code.offset(target, at), nothing.element, width, aligned)
                new = code.select(changes, updated(frame, update, old, [given]), old)
                code.store(new, code.offset(target, at), aligned)
