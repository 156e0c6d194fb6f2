"""The code around the tasks of a kernel whose atomics update arguments.

`prepare` decides where each array's updates go, `run` opens and closes each group of tasks, and
`finish` hands in what was put off. `native/workspace.py` calls them.
"""

from __future__ import annotations

from collections.abc import Callable

from rooftile.backends.cpu.codegen import contention, private_copies, queues, totals
from rooftile.backends.cpu.codegen.frame import ARGS, TaskFrame
from rooftile.backends.cpu.codegen.private_copies import CACHE_LINE
from rooftile.backends.cpu.codegen.text import Code, Reg, constant
from rooftile.backends.cpu.codegen.workspace import WORKSPACE_PARAMETER, Workspace
from rooftile.ir.nodes import Buffer

ORDERED_BYTES = 4096  # an array of float sums up to this size has a copy for each group
_MAX_GROUPS = 512
_MIN_GROUPS = 8  # if there are the tasks

CountTasks = Callable[[TaskFrame], Reg]


def run_groups(
    frame: TaskFrame, begin: Reg, end: Reg, run_tasks: Callable[[TaskFrame, Reg, Reg], None]
) -> None:
    """What a group starts with depends on the kernel's code, so it is emitted after that."""
    code, ledger, workspace = frame.code, frame.ledger, Workspace(frame)
    starting, opening, running = code.label(), code.label(), code.label()
    group_at, following_at = code.variable(begin), code.variable(end)
    code.jump(starting, running)
    group, following = code.load(group_at, "i64"), code.load(following_at, "i64")
    first, last = (code.binary("mul", x, workspace.read("group_size")) for x in (group, following))
    run_tasks(frame, first, code.intrinsic("smin", last, workspace.read("tasks")))
    for place, total in enumerate(ledger.totals.values()):
        part = code.binary("add", code.binary("mul", group, len(ledger.totals)), place)
        part = code.offset(workspace.area("parts"), code.binary("mul", part, totals.PART_BYTES))
        totals.hand_in(frame, total, part)
    code.store(following, group_at)
    done = code.label()
    code.require(code.compare("slt", following, end), done)
    code.jump(opening, starting)

    seat, fresh = constant(0), constant(False, "i1")
    if any(destination.how for destination in ledger.destinations.values()):
        seat, fresh = private_copies.take_seat(frame, workspace)
    for queue in ledger.queues:
        queues.clear(frame, queue)
    code.enter(opening)
    group = code.load(group_at, "i64")
    if _has_groups(frame):
        code.store(code.binary("add", group, 1), following_at)
    for total in ledger.totals.values():
        totals.clear(frame, total)
    fresh = code.binary("and", fresh, code.compare("eq", group, begin))
    for buffer in ledger.destinations:
        private_copies.choose(frame, workspace, buffer, group, seat, fresh)
    code.jump(running, done)
    for queue in ledger.queues:
        queues.drain(frame, queue)


def _ordered(frame: TaskFrame) -> list[Buffer]:
    """The destinations whose bits depend on the order of their updates."""
    pairs = frame.ledger.destinations.items()
    return [buffer for buffer, to in pairs if to.how == "add" and buffer.dtype.is_float]


def _has_groups(frame: TaskFrame) -> bool:
    return bool(frame.ledger.totals or _ordered(frame))


def _ceil_div(code: Code, a: Reg, b: Reg) -> Reg:
    return code.binary("udiv", code.binary("add", a, code.binary("sub", b, 1)), b)


def _lines(code: Code, size: Reg) -> Reg:
    return code.binary("and", code.binary("add", size, CACHE_LINE - 1), -CACHE_LINE)


def groups(frame: TaskFrame, tasks: Reg) -> tuple[Reg, Reg]:
    """How many tasks make a group, and how many groups there are. Only sizes decide."""
    if not _has_groups(frame):
        return constant(1), tasks
    code, most = frame.code, constant(_MAX_GROUPS)
    for buffer in _ordered(frame):
        length = private_copies.span(frame, buffer)[1]
        fitting = contention.affordable_copies(frame, length)
        fewer = code.intrinsic("umin", most, code.intrinsic("umax", fitting, constant(_MIN_GROUPS)))
        most = code.select(code.compare("ule", length, ORDERED_BYTES), fewer, most)
    size = code.intrinsic("umax", _ceil_div(code, tasks, most), constant(1))
    return size, _ceil_div(code, tasks, size)


def prepare(frame: TaskFrame, count_tasks: CountTasks) -> str:
    code, ledger, workspace = frame.code, frame.ledger, Workspace(frame, WORKSPACE_PARAMETER)
    offered, room, tasks = Reg("%threads", "i64"), Reg("%bytes", "i64"), count_tasks(frame)
    group_size, count = groups(frame, tasks)
    threads = code.intrinsic("smax", code.intrinsic("smin", offered, count), constant(1))
    spans = {buffer: private_copies.span(frame, buffer) for buffer in ledger.updated}
    words: dict[int, Reg] = {}

    def put(destination: int = 0, /, **values: Reg) -> None:
        for name, value in values.items():
            words[workspace.word(name, destination)] = code.resize(value, "i64")

    if ledger.destinations:
        choice = contention.choose(frame, threads, {b: spans[b][1] for b in ledger.destinations})
        threads = choice.threads
    parts = _lines(code, constant(workspace.header_bytes))
    seats = code.binary("mul", count, len(ledger.totals) * totals.PART_BYTES)
    seats = code.binary("add", parts, _lines(code, seats))
    seat_bytes = _lines(code, code.binary("mul", threads, 8 * bool(ledger.destinations)))
    needed, alone = code.binary("add", seats, seat_bytes), code.compare("eq", threads, 1)
    exclusive = never = constant(False, "i1")
    for buffer, (place, how, _, _, owned) in ledger.destinations.items():
        low, length = spans[buffer]
        by_group = (
            code.compare("ule", length, ORDERED_BYTES) if buffer in _ordered(frame) else never
        )
        small = code.compare("ule", length, contention.SMALL_BYTES)
        copied = code.binary("or", small, choice.copies_large) if how else never
        by_thread = code.select(code.binary("or", by_group, alone), never, copied)
        plain = code.binary("or", alone, code.binary("or", by_group, by_thread))
        plain = constant(True, "i1") if owned else plain
        copies = code.select(by_group, count, code.select(by_thread, threads, constant(1)))
        put(place, plain=plain, by_group=by_group, by_thread=by_thread, low=low, bytes=length)
        put(place, pitch=(pitch := _lines(code, length)), copies=needed)
        needed = code.binary(
            "add", needed, code.binary("mul", code.binary("sub", copies, 1), pitch)
        )
        exclusive = code.binary("or", exclusive, plain)
    put(threads=threads, exclusive=exclusive, arrays=constant(len(spans)))
    put(tasks=tasks, group_size=group_size, groups=count, parts=parts, seats=seats)
    for place, (buffer, (low, length)) in enumerate(spans.items()):
        start = code.convert("ptrtoint", code.offset(frame.region(buffer).address, low), "i64")
        first = workspace.word("size") + 2 * place
        words[first], words[first + 1] = start, code.binary("add", start, length)
    with code.when(code.compare("ule", needed, room)):
        for word, value in words.items():
            code.store(value, code.offset(workspace.address, 8 * word))
        code.clear(code.offset(workspace.address, seats), seat_bytes)
    code.do(f"ret {needed}")
    # It runs once for a launch, so it is compiled in a hurry.
    parameters = f"{ARGS}, {offered}, {workspace.address}, {room}"
    return code.function(f"i64 @prepare({parameters}) noinline optnone")


def finish(frame: TaskFrame) -> str:
    code, ledger, workspace = frame.code, frame.ledger, Workspace(frame, WORKSPACE_PARAMETER)
    for buffer in ledger.destinations:
        private_copies.merge(frame, workspace, buffer)
    for place, total in enumerate(ledger.totals.values()):
        parts = code.offset(workspace.area("parts"), place * totals.PART_BYTES)
        pitch = len(ledger.totals) * totals.PART_BYTES
        totals.finish(frame, total, parts, workspace.read("groups"), pitch)
    code.do("ret void")
    return code.function(f"void @finish({ARGS}, {workspace.address})")
