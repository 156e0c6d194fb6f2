"""Moves what units do with a counter's slots out of a kernel, into a function that serves a queue.

There the slots are consecutive, so `out[slot] = v` is a vector store. See `queues.py`.
"""

from __future__ import annotations

from dataclasses import replace

from rooftile.backends.cpu.codegen import control, queues
from rooftile.backends.cpu.codegen.combining import locked
from rooftile.backends.cpu.codegen.frame import ARGS, CONTEXT, MemoryArea, TaskFrame
from rooftile.backends.cpu.codegen.grouping import lower_to_lanes
from rooftile.backends.cpu.codegen.ledger import SlotQueue, Update, UpdateLedger
from rooftile.backends.cpu.codegen.plane import Linear, Plane
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of
from rooftile.ir.analyses.atomics import Postponement, buffer_of
from rooftile.ir.analyses.linear import as_sum
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Buffer, Op, Program, Scalar
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone

MAX_QUEUES = 4
_MAX_COLUMNS = 12
_MAX_GATHERS = 4  # accesses that may have been vectors before their units were queued
_MAX_OPS = 200
_MAX_STEP = 1 << 16
_MOVABLE = ("load", "store", "check", "if", "for", "get", "set")


def queue_counters(original: Program) -> tuple[Program, list[SlotQueue]]:
    """The program with its counters replaced by queues, where no unit can tell."""
    ops = list(original.body.walk())
    used = {arg for op in ops for arg in op.args}
    plain = not any(op.type.width or op.kind.startswith(("plane", "sync")) for op in ops)
    hopeful = original.over_rank and original.updates_apart and plain
    if not (hopeful and any(op.kind == "atomic" and op in used for op in ops)):
        return original, []
    simplify(program := clone(original))
    made: list[SlotQueue] = []
    analysis = Postponement(program)
    for op in analysis.atomics:
        if len(made) < MAX_QUEUES and _counts(analysis, op):
            if _may_wait(analysis, op, users := _users(analysis, op)):
                made.append(_queue(analysis, op, users))
                analysis = Postponement(program)
    remove_dead_code(program)
    return program, made


def _counts(analysis: Postponement, op: Op) -> bool:
    step = op.args[1].constant if op.attr[1] == "add" and op.args[1].dtype is op.dtype else None
    fits = op.dtype.is_int and op.dtype.bits >= 32 and op.attr[0].step == op.dtype.itemsize
    shared = op in analysis.used and op.args[0] in analysis.fixed
    return fits and shared and not analysis.waits and step is not None and 0 < step <= _MAX_STEP


def _nest(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in block.walk())]


def _users(analysis: Postponement, counter: Op) -> list[Op]:
    """The ops after it in its block that use its slot, or memory or variables that those use."""
    assert counter.block
    users, values, touched = [], {counter}, set[object]()
    for op in counter.block.ops[counter.block.ops.index(counter) + 1 :]:
        nest = _nest(op)
        state = {
            buffer_of(inner) if inner.kind == "atomic" else inner.attr
            for inner in nest
            if inner.kind in ("get", "set", "store", "atomic", "load")
            and not analysis.is_constant(inner)
        }
        if touched & state or any(arg in values for inner in nest for arg in inner.args):
            users.append(op)
            values.add(op)
            touched |= state
    return users


def _may_wait(analysis: Postponement, counter: Op, users: list[Op]) -> bool:
    assert counter.block
    moved, block = {inner for op in users for inner in _nest(op)}, counter.block.ops
    passed = block[block.index(counter) : block.index(users[-1])]
    if len(moved) > _MAX_OPS or any(x.kind == "break" for op in passed for x in _nest(op)):
        return False
    if any(op.kind not in _MOVABLE and OPS[op.kind].effect is not Effect.PURE for op in moved):
        return False
    variables = {op.attr for op in moved if op.kind in ("get", "set")}
    staying = (op for op in analysis.program.body.walk() if op not in moved)
    if any(op.kind in ("get", "set") and op.attr in variables for op in staying):
        return False
    accesses = [op for op in moved if op.kind in ("load", "store")]
    updated = {op.attr[0] for op in analysis.atomics}
    if any(op.attr.space != "global" or op.attr in updated for op in accesses):
        return False
    if any(rival is not counter for rival in analysis.rivals(counter)):
        return False
    changing = [op for op in accesses if not analysis.is_constant(op)]
    for other in analysis.accesses:
        if other not in moved and other is not counter and analysis.may_follow(other, counter):
            if any(analysis.meet(other, op) for op in changing):
                return False
    if analysis.in_loop(counter) and not _keeps_order(analysis, changing, moved):
        return False
    slotted = {counter}
    for op in (inner for user in users for inner in _nest(user)):
        if not slotted.isdisjoint(op.args):
            slotted.add(op)
    gathers = sum(op.args[0] not in slotted for op in accesses)
    return gathers <= _MAX_GATHERS and len(_inputs(analysis, counter, users)) <= _MAX_COLUMNS


def _keeps_order(analysis: Postponement, accesses: list[Op], moved: set[Op]) -> bool:
    """Whether one unit's turns in the queue may run side by side, as lanes do."""
    for place, op in enumerate(accesses):
        if op.kind == "load" or any(x.kind == "for" and x in moved for x in analysis.enclosing(op)):
            return False
        for other in accesses[:place]:
            first, second = as_sum(op.args[0]), as_sum(other.args[0])
            strided = all(x.kind == "mul" and x.args[1].kind == "stride" for x in first.terms)
            columns = strided and first.terms == second.terms and first != second
            if analysis.meet(op, other) and not (columns and op.attr is other.attr):
                return False
    return True


def _inputs(analysis: Postponement, counter: Op, users: list[Op]) -> list[Op]:
    """The values that differ between units, and that the users take from before them."""
    inside = [inner for op in users for inner in _nest(op)]
    own = {counter, *inside}
    needed = dict.fromkeys(arg for op in inside for arg in op.args if arg not in own)
    return [op for op in needed if op.block or op not in analysis.fixed]


def _queue(analysis: Postponement, counter: Op, users: list[Op]) -> SlotQueue:
    program, block, index = analysis.program, counter.block, analysis.program.index
    assert block
    inputs = _inputs(analysis, counter, users)
    length, target = (Buffer(counter.attr[0].name, "shared", index, (1,)) for _ in range(2))
    columns = [Buffer("queue", "shared", op.dtype, (queues.CAPACITY,)) for op in inputs]

    rest = program.but(body=Block(), params=list(program.params))
    b, wide = Builder(rest), max(counter.dtype, index, key=lambda dtype: dtype.bits)
    place, first_slot = b.leaf("position", rest.over_rank - 1), Scalar("slot", wide)
    steps = b.apply("mul", b.cast(place, wide), b.const(counter.args[1].constant, wide))
    slot = b.apply("add", b.leaf("arg", first_slot, wide), steps)  # `serve` keeps it from wrapping
    values = {op: b.load(column, place) for op, column in zip(inputs, columns, strict=True)}
    values[counter] = b.cast(slot, counter.dtype)
    last, staying = block.ops.index(users[-1]), set(block.ops) - {counter, *users}
    before, after = [op for op in block.ops[:last] if op in staying], block.ops[last + 1 :]
    for op in (inner for user in users for inner in _nest(user)):
        if op.kind == "cast" and op.args[0] is counter and op.dtype is wide:
            values[op] = slot
        op.args = tuple(values.get(arg, arg) for arg in op.args)
    for op in users:
        b.append(op)

    block.ops, b = before, Builder(program)
    with b.inside(block):
        joining = b.index(0), b.index(1)
        first = b.effect(
            "atomic", *joining, type=index.scalar, attr=(length, "add"), site=counter.site
        )
        b.store(target, b.index(0), counter.args[0])
        for op, column in zip(inputs, columns, strict=True):
            b.store(column, first, op)
    block.ops += after
    return SlotQueue(counter, length, target, columns, rest, first_slot)


def serve(caller: TaskFrame, queue: SlotQueue) -> None:
    """Define the function that takes a queue's slots from the counter, and runs its units."""
    machine, counter = caller.machine, queue.counter
    asked = replace(queue.rest, plane_dim=caller.facts.lanes, plane_dim_asked=True)
    facts = lower_to_lanes(asked, machine).edge
    program, lanes = facts.program, facts.lanes
    frame = TaskFrame(facts, machine, caller.code.declarations, UpdateLedger())
    code, length, memory = frame.code, Reg("%length", "i64"), Reg("%queue", "ptr")
    tag, index, step = (
        code.declarations.region(),
        element_of(program.index),
        counter.args[1].constant,
    )
    for buffer, start in queues.layout(queue)[0].items():
        with code.prologue():
            frame.placed[buffer] = MemoryArea(code.offset(memory, start), tag)
    done, stretch, element = code.label(), code.label(), element_of(counter.dtype)
    code.require(code.compare("sgt", length, 0), done)
    offset = code.load(frame.placed[queue.target].address, index)
    at = code.offset(frame.region(counter.attr[0]).address, offset, element)
    taken = code.resize(code.binary("mul", length, step), element)
    first = locked(frame, Update.of(counter), at, [taken])
    served = code.variable(constant(0))

    code.enter(stretch)  # of slots between which the counter does not wrap round
    begin = code.load(served, "i64")
    passed = code.binary("mul", begin, step)
    slot = code.binary("add", first, code.resize(passed, element))
    room = code.resize(code.binary("sub", slot.like(counter.dtype.bounds[1]), slot), "i64")
    fitting = code.intrinsic("umin", code.binary("udiv", room, step), length)
    end = code.intrinsic("umin", code.binary("add", code.binary("add", begin, fitting), 1), length)
    wide = element_of(queue.first_slot.dtype)
    slot = code.resize(slot, wide, counter.dtype.kind == "i")
    base = Linear(code.binary("sub", slot, code.resize(passed, wide)))
    leaves = {arg for op in program.body.walk() for arg in op.args if arg.attr is queue.first_slot}
    middle = code.binary("add", begin, code.binary("and", code.binary("sub", end, begin), -lanes))
    for low, high in ((begin, middle), (middle, end))[: 1 + (lanes > 1)]:
        with code.count(low, high, lanes) as place:
            along = Linear(code.resize(place, index), int(lanes > 1))
            plane = Plane(frame, {("position", program.over_rank - 1): along})
            plane.values.update(dict.fromkeys(leaves, base))
            if high is end:
                plane.keep_first(code.binary("sub", end, place))
            control.emit(plane, program.body.ops)
    code.store(end, served)
    code.require(code.compare("eq", end, length), stretch)
    code.enter(done)
    code.do("ret i32 0")
    code.start(frame.failed)
    code.do("ret i32 1")
    name = queues.symbol(caller, queue)
    signature = f"internal i32 {name}({ARGS}, {length}, {memory}, {CONTEXT}) noinline"
    code.declarations.intrinsics[name] = code.function(signature)
    caller.ways.update(frame.ways)
    caller.ledger.served.append(facts)
