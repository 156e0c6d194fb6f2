"""A plane's control flow: real branches where its lanes agree, and masks where they may not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rooftile.backends.cpu.codegen import (
    atomics,
    cooperation,
    expressions,
    memory,
    queues,
    reports,
    stages,
    stragglers,
)
from rooftile.backends.cpu.codegen.plane import BreakTarget, Cell, Condition, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import VECTORIZED, Code, Reg, constant
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Block, Op

# In ops. A masked copy makes no copies of its own, so code grows with depth, not exponentially.
MAX_COPIED = 400  # a block this small also gets a copy with no mask
_MAX_UNROLLED = 64
_MAX_SPECULATED = 12  # a block this small costs less than the branch that would skip it
_MAX_UNBRANCHED = 3000  # machine instructions


def emit(plane: Plane, ops: Iterable[Op]) -> None:
    for op in plane.code.in_spans(ops):
        value = _EMITTERS.get(op.kind, expressions.pure)(plane, op)
        if value is not None:
            plane.values[op] = value
        if plane.code.unbranched > _MAX_UNBRANCHED:
            _split_block(plane.code)


def _split_block(code: Code) -> None:
    """A branch that LLVM must keep, since it schedules a block in quadratic time."""
    never = code.variable(constant(False, "i1"))
    with code.when(code.value(f"load volatile i1, {never}", "i1")):
        code.value(f"load volatile i1, {never}", "i1")


@contextmanager
def _rejoining(plane: Plane) -> Iterator[str]:
    """Code that lanes may drop out of. It ends at the given label, with the mask it began with."""
    mask, end = plane.mask, plane.code.label()
    plane.rejoins.append(end)
    yield end
    plane.code.enter(plane.rejoins.pop())
    plane.mask = mask


def _go_on_after(plane: Plane, op: Op) -> None:
    """Go on with the lanes that did not break out of `op`."""
    if escapes := plane.facts.escapes(op):
        plane.drop(escapes)
        if not plane.speculating:
            plane.skip_if_empty(plane.rejoins[-1])


def _scope(plane: Plane, op: Op) -> None:
    masked = op.attr in plane.facts.masked_scopes
    gone = plane.code.variable(plane.filled_mask(False)) if masked else None
    with _rejoining(plane) as end:
        plane.exits[op.attr] = BreakTarget(end, gone)
        emit(plane, op.blocks[0].ops)
    _go_on_after(plane, op)


def _break(plane: Plane, op: Op) -> None:
    code, exit = plane.code, plane.exits[op.attr]
    level = plane.facts.uniformity.partial[op]
    if exit.taken and level is Agreement.CUBE:
        code.store(constant(True, "i1"), exit.taken)
    elif exit.taken or level is Agreement.VARYING:
        assert exit.gone
        before = code.load(exit.gone, plane.mask_element, plane.lanes)
        code.store(code.binary("or", before, plane.mask or plane.filled_mask(True)), exit.gone)
    if not plane.speculating:
        code.jump(plane.rejoins[-1] if level is Agreement.VARYING else exit.label)


def branch(code: Code, condition: Reg, op: Op, emit_block: Callable[[Block], None]) -> None:
    otherwise, done = code.label(), code.label()
    code.require(condition, otherwise, False if op.attr else None)
    emit_block(op.blocks[0])
    code.jump(done, otherwise)
    emit_block(op.blocks[1])
    code.enter(done)


def _if(plane: Plane, op: Op) -> None:
    mask = plane.mask

    def emit_block(block: Block) -> None:
        emit(plane, block.ops)
        plane.mask = mask

    if agreed := plane.uniform(op.args[0]):
        branch(plane.code, agreed, op, emit_block)
        _go_on_after(plane, op)
        return
    condition = expressions.as_condition(plane, plane[op.args[0]])
    sides = [block for block in op.blocks if block.ops]
    if len(sides) == 1 and sides[0].breaks and not plane.speculating:
        _guarded_exit(plane, sides[0], condition, negated=sides[0] is op.blocks[1])
        return
    with _rejoining(plane) as end:
        _unanimous_cases(plane, op, condition, end)
        taken = plane.to_mask(condition.compute())
        _masked(plane, op.blocks[0], taken, rare=bool(op.attr))
        _masked(plane, op.blocks[1], plane.code.invert(taken))
    _go_on_after(plane, op)


def _guarded_exit(plane: Plane, block: Block, condition: Condition, negated: bool) -> None:
    """`if ...: break`, the test of every `while`. All the work is on the side where lanes leave."""
    code, mask, done = plane.code, plane.mask, plane.code.label()
    staying = code.variable(mask or plane.filled_mask(True))
    if nobody := condition.every if negated else condition.none:
        code.require(code.invert(nobody), done)
    leaving = plane.to_mask(condition.compute())
    leaving = code.invert(leaving) if negated else leaving
    with _rejoining(plane):
        plane.restrict(leaving)
        plane.speculating = len(block.ops) == 1  # a bare `break` is not worth a branch
        if not plane.speculating:
            plane.skip_if_empty(done, likely=True)
        emit(plane, block.ops)
        plane.speculating = False
    plane.restrict(code.invert(leaving))
    plane.skip_if_empty(plane.rejoins[-1])
    assert plane.mask
    code.store(plane.mask, staying)
    code.enter(done)
    plane.mask = code.load(staying, plane.mask_element, plane.lanes)


def _unanimous_cases(plane: Plane, op: Op, condition: Condition, end: str) -> None:
    """Where all lanes turn out to agree, skip an empty side, or run a side with no mask."""
    code = plane.code
    for side, agreed in enumerate((condition.every, condition.none)):
        block = op.blocks[side]
        summary = plane.facts.summaries[block]
        accesses = bool(summary.kinds & {"load", "store", "atomic"})
        copied = accesses and plane.mask is None and summary.size <= MAX_COPIED
        if copied and not agreed:
            bools = condition.compute()
            agreed = code.all(code.invert(bools) if side else bools)
        if agreed and (copied or not block.ops):
            with code.when(agreed):
                with _rejoining(plane):
                    emit(plane, block.ops)
                code.jump(end)


def _masked(plane: Plane, block: Block, mask: Reg, rare: bool = False) -> None:
    if not block.ops:
        return
    summary, was_speculating = plane.facts.summaries[block], plane.speculating
    with _rejoining(plane) as end:
        plane.restrict(mask)
        plane.speculating = summary.size <= _MAX_SPECULATED and summary.harmless
        if not plane.speculating:
            plane.skip_if_empty(end, likely=rare or None)
        emit(plane, block.ops)
    plane.speculating = was_speculating


def _passes(plane: Plane, op: Op) -> Callable[[], None]:
    """Call before a loop. What it gives emits the body, for the lanes that have not broken out."""
    code, mask = plane.code, plane.mask
    live = code.variable(mask or plane.filled_mask(True)) if plane.facts.escapes(op) else None

    def emit_body() -> None:
        if live:
            plane.mask = code.load(live, plane.mask_element, plane.lanes)
            if op.kind == "loop":
                stragglers.finish(plane, op, plane.rejoins[-1], lambda unit: _loop(unit, op))
        emit(plane, op.blocks[0].ops)
        if live and plane.mask:
            code.store(plane.mask, live)
        plane.mask = mask

    return emit_body


@contextmanager
def forever(plane: Plane) -> Iterator[None]:
    code, head = plane.code, plane.code.label()
    code.enter(head)
    yield
    reports.poll(plane.frame)
    code.jump(head, tag=code.declarations.loop(1))


def _loop(plane: Plane, op: Op) -> None:
    emit_body = _passes(plane, op)
    with forever(plane):
        emit_body()


@contextmanager
def counting(plane: Plane, op: Op, start: Reg, stop: Reg, step: Reg) -> Iterator[Reg]:
    """A uniform `for`. It never compares a counter that may have overflowed."""
    code, known, unroll = plane.code, op.args[2].constant, op.attr or _small_trip_count(plane, op)
    if known == 1:
        unroll = VECTORIZED if op in plane.facts.vector_loops and unroll == 1 else unroll
        with code.count(start, stop, 1, unroll) as counter:
            yield counter
        return
    head, done = code.label(), code.label()
    code.require(_before(code, start, stop, step), done)
    distance, stride = _remaining(code, start, stop, step)
    # LLVM unrolls best with a trip count, but a run-time step would cost a division.
    left = code.binary("sub", distance, 1)
    left_at = code.variable(code.binary("udiv", left, stride) if known else left)
    counter_at = code.variable(start)
    code.enter(head)
    counter, left = code.load(counter_at, start.element), code.load(left_at, start.element)
    yield counter
    stride = stride.like(1) if known else stride
    code.store(code.binary("add", counter, step), counter_at)
    code.store(code.binary("sub", left, stride), left_at)
    more = code.compare("uge", left, stride)
    code.do(f"br {more}, label %{head}, label %{done}{code.declarations.loop(unroll)}")
    code.start(done)


def _small_trip_count(plane: Plane, op: Op) -> int:
    """The passes of a loop that is worth unrolling whole, or 1."""
    bounds = [arg.constant for arg in op.args]
    summary = plane.facts.summaries[op.blocks[0]]
    if None in bounds or summary.kinds & {"for", "loop", "sync_cube"}:
        return 1
    trips = len(range(*bounds)[: _MAX_UNROLLED + 1])
    return trips if 0 < trips * summary.size <= _MAX_UNROLLED else 1


def _before(code: Code, counter: Reg, stop: Reg, step: Reg) -> Reg:
    rising = code.compare("sgt", step, 0)
    return code.select(
        rising, code.compare("slt", counter, stop), code.compare("sgt", counter, stop)
    )


def _remaining(code: Code, counter: Reg, stop: Reg, step: Reg) -> tuple[Reg, Reg]:
    """The distance to `stop` and the size of the step, both unsigned."""
    ahead, behind = code.binary("sub", stop, counter), code.binary("sub", counter, stop)
    distance = code.select(code.compare("sgt", step, 0), ahead, behind)
    return distance, code.intrinsic("abs", step, constant(False, "i1"))


def _for(plane: Plane, op: Op) -> None:
    start, stop, step = map(plane.uniform, op.args)
    stages.empty(plane, op)
    if start and stop and step and plane.facts.strides[op] == 0:
        emit_body = _passes(plane, op)
        with counting(plane, op, start, stop, step) as counter:
            plane.values[op] = Linear(counter)
            emit_body()
    else:
        cell = plane.cell(op.type, plane.facts.strides[op])
        plane.write(cell, plane[op.args[0]])
        with _rejoining(plane) as end:
            if stop and step:
                _full_passes(plane, op, cell, stop, step, end)
            _ragged_passes(plane, op, cell, end)
    _go_on_after(plane, op)


def _advance(plane: Plane, op: Op, cell: Cell) -> None:
    counter, step = plane.values[op], op.args[2]
    if isinstance(counter, Linear):
        plane.write(cell, Linear(plane.code.binary("add", counter.base, plane.first(step))))
    else:
        plane.write(cell, plane.code.binary("add", plane.vector(counter), plane.vector(step)))


def _full_passes(plane: Plane, op: Op, cell: Cell, stop: Reg, step: Reg, end: str) -> None:
    """Run a rising loop with no mask for as long as every lane's counter is in range."""
    code, summary = plane.code, plane.facts.summaries[op.blocks[0]]
    linear = isinstance(cell.stride, int) and 0 < cell.stride * plane.lanes < 1 << op.dtype.bits - 2
    if plane.mask or not linear or summary.escapes or summary.size > MAX_COPIED:
        return
    head, leftover, ragged = code.label(), code.label(), code.label()
    room = code.binary("sub", stop.like(op.dtype.bounds[1]), step)
    safe = code.binary("and", code.compare("sgt", step, 0), code.compare("sle", stop, room))
    code.require(safe, ragged, likely=True)
    code.enter(head)
    counter = plane.values[op] = plane.read(cell)
    inside = expressions.compare(plane, "lt", op.dtype, counter, Linear(stop))
    assert isinstance(inside, Condition) and inside.every and inside.none
    code.require(inside.every, leftover)
    emit(plane, op.blocks[0].ops)
    _advance(plane, op, cell)
    code.jump(head, leftover, code.declarations.loop(op.attr or 1))
    code.require(code.invert(inside.none), end)
    code.enter(ragged)


def _ragged_passes(plane: Plane, op: Op, cell: Cell, end: str) -> None:
    code, head = plane.code, plane.code.label()
    stop, step = plane.vector(op.args[1]), plane.vector(op.args[2])
    plane.restrict(plane.to_mask(_before(code, plane.vector(plane.read(cell)), stop, step)))
    assert plane.mask
    live = code.variable(plane.mask)
    code.enter(head)
    plane.mask = code.load(live, plane.mask_element, plane.lanes)
    plane.drop(plane.facts.escapes(op))
    plane.skip_if_empty(end)
    mask, counter = plane.mask, plane.read(cell)
    plane.values[op] = counter
    stragglers.finish(plane, op, end, lambda unit: _remaining_passes(unit, op))
    emit(plane, op.blocks[0].ops)
    if op.args[2].constant == 1:  # a lane that is on is short of its stop, so this cannot wrap
        more = code.compare("ne", code.binary("add", plane.vector(counter), 1), stop)
    else:
        more = code.compare("ugt", *_remaining(code, plane.vector(counter), stop, step))
    code.store(code.binary("and", mask, plane.to_mask(more)), live)
    _advance(plane, op, cell)
    code.jump(head, tag=code.declarations.loop(1))


def _remaining_passes(unit: Plane, op: Op) -> None:
    with counting(unit, op, unit.first(op), *map(unit.first, op.args[1:])) as counter:
        unit.values[op] = Linear(counter)
        emit(unit, op.blocks[0].ops)


def _set(plane: Plane, op: Op) -> None:
    plane.write(plane.slot(op.attr), plane[op.args[0]], plane.facts.is_partial(op))


_EMITTERS: dict[str, Callable[[Plane, Op], Value | None]] = {
    "get": lambda plane, op: plane.read(plane.slot(op.attr)),
    "set": _set,
    "load": memory.load,
    "store": lambda plane, op: None if queues.append(plane, op) else memory.store(plane, op),
    "prefetch": memory.prefetch,
    "atomic": atomics.atomic,
    "plane_reduce": cooperation.reduce,
    "plane_scan": cooperation.scan,
    "plane_ballot": cooperation.ballot,
    "plane_shuffle": cooperation.shuffle,
    # Lanes are in lockstep, and `cubes.py` takes the barriers of a cube with several planes.
    "sync_plane": lambda plane, op: None,
    "sync_cube": lambda plane, op: None,
    "check": reports.check,
    "print": reports.print_,
    "if": _if,
    "for": _for,
    "loop": _loop,
    "scope": _scope,
    "break": _break,
}
