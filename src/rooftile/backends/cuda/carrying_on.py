"""What a unit does after a failed check, in a kernel that has primitives.

It cannot end, as it would in other kernels. Matrix instructions are undefined once a unit of their
plane or group has, and a cube must outlast the copies into its memory. So it carries on in step
with the others, and is made harmless:

- It writes nothing more to global memory, and prints nothing.
- An access outside its array goes to a safe place. That depends on the address alone, so units that
  agreed on a value still do, and still take the same branches. A misaligned one is rounded down.
- Waits and loops run as usual, and so every barrier's phases still add up. Only one that goes on
  for long after the launch has failed is left, by all that must stay together. Such a unit is
  `stuck`, and touches no barrier again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rooftile.backends.cuda import report_layout as layout
from rooftile.backends.cuda.control import Control
from rooftile.backends.cuda.reporting import failing
from rooftile.backends.cuda.writer import Handler, Writer, may_wait
from rooftile.ir import matrix
from rooftile.ir.analyses import uniformity
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rewrite

_PATIENCE_NANOSECONDS = 20_000_000  # far more than a copy, or a step of a pipeline, takes
_LINGER_NANOSECONDS = 1_000_000
_FIRST_GROUP_BARRIER = 8  # a cube has 16 barriers, and 8 plane groups at most
_AWAIT_COPIES = 'asm volatile("cp.async.wait_all;" : : : "memory");'
_AWAIT_PRODUCTS = 'asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");'

_PRELUDE = f"""
DEVICE bool is_overdue(u64& since) {{
  const u64 now = nanoseconds();
  if (!since) since = now;
  return now - since > {_PATIENCE_NANOSECONDS};
}}
DEVICE void linger() {{
  for (const u64 start = nanoseconds(); nanoseconds() - start < {_LINGER_NANOSECONDS};) {{}}
}}
DEVICE bool any_at(u32 barrier, u32 units, bool x) {{
  u32 any;
  asm volatile("{{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; "
               "selp.u32 %0, 1, 0, p; }}" : "=r"(any) : "r"(barrier), "r"(units), "r"((u32)x));
  return any;
}}
"""

# The ops that several units must run together, from the smallest team to the largest.
_TEAMS = (
    ("mma", "load_matrices"),
    ("group_fence", "group_mma", "group_commit", "group_wait", "set_registers"),
    ("sync_planes",),
    ("sync_cube",),
)
_TEAM_OF = {kind: team for team, kinds in enumerate(_TEAMS) for kind in kinds}
# Which argument is the barrier's index, and which part of the attr its array.
_BARRIERS = dict.fromkeys(("barrier_init", "barrier_arrive", "barrier_wait"), (0, 0))
_BARRIERS["bulk_copy"] = 1, 2
# The same, of the offsets that must be whole chunks.
_CHUNKS = {"async_copy": ((0, 0), (1, 1)), "load_matrices": ((0, 0),), "bulk_copy": ((2, 1),)}


class _Nest(NamedTuple):
    """Loops that one team leaves together. It votes just before what it does together anyway."""

    voters: set[Op]
    ending: str  # the names of whether it has voted to leave, and of the count of its votes
    votes: str


def confine(program: Program) -> None:
    """Keep the accesses to shared and local arrays inside them."""

    def rule(b: Builder, op: Op) -> Op:
        args = list(op.args)
        for at, buffer, reach in _accesses(op):
            if buffer.space != "global":
                room = max(math.prod(buffer.shape) - reach + 1, 0)
                inside = b.apply("in_range", args[at], b.index(room))
                args[at] = b.select(inside, args[at], b.index(0))
        op.args = tuple(args)
        return op

    rewrite(program, rule)


def _accesses(op: Op) -> Iterator[tuple[int, Buffer, int]]:
    """An offset's place among the arguments, its array, and how many elements are reached."""
    if op.kind in ("load", "store"):
        yield 0, op.attr, (op if op.kind == "load" else op.args[2]).type.width or 1
    elif op.kind == "atomic":
        yield 0, op.attr[0], 1
    elif op.kind in ("async_copy", "load_matrices", "bulk_copy"):
        size = op.attr[4] * matrix.ROW if op.kind == "bulk_copy" else matrix.CHUNK
        yield 0, op.attr[0], size // op.attr[0].step
    elif op.kind == "group_mma":
        sums, lhs, rhs, _, operands, _ = op.attr
        sides = zip((lhs, rhs), (16 * matrix.GROUP, 2 * sums.shape[0]), operands, strict=True)
        for at, (stage, rows, operand) in enumerate(sides):
            if operand:
                yield at, stage, _operand_bytes(operand, rows, stage.step) // stage.step


def _operand_bytes(operand: matrix.MatrixOperand, rows: int, itemsize: int) -> int:
    if not operand.transposed:
        return (rows - 1) * matrix.ROW + matrix.DEPTH
    panels, rest = divmod((rows - 1) * itemsize, matrix.ROW)
    steps = matrix.DEPTH // itemsize
    return panels * operand.panel_bytes + (steps - 1) * matrix.ROW + rest + itemsize


class CarryingWriter(Writer):
    """For a program that has been confined."""

    def write_body(self, control: Control) -> None:
        self.use_report()
        self.require(_PRELUDE)
        self.prologue.append("bool failed = false, stuck = false, has_copied = false;")
        self._control, self._levels = control, uniformity.analyze(self.program).blocks
        self._nests: list[_Nest] = []  # around what is being written, the outermost first
        self._loops: dict[Op, str] = {}  # those that can be left
        self._spans: set[Buffer] = set()
        self._wait_began = ""
        plain = self.handlers
        self.handlers = {
            **plain,
            **{kind: partial(_after_a_vote, plain[kind]) for kind in _TEAM_OF if kind in plain},
            **{kind: partial(_unless_stuck, plain[kind]) for kind in _BARRIERS},
            "check": _check,
            "print": partial(_unless_failed, plain["print"]),
            **{kind: partial(_loop, plain[kind]) for kind in ("loop", "for")},
        }
        self.handlers |= {kind: partial(_in_chunks, self.handlers[kind]) for kind in _CHUNKS}
        self.block(self.program.body)
        kinds = {op.kind for op in self.program.body.walk()}
        if "async_copy" in kinds:  # it may have left a loop before the wait
            self.line(f"if (stuck) {_AWAIT_COPIES}")
        if "bulk_copy" in kinds:  # whoever should wait for the copy may be stuck
            self.line(f"if (has_copied && {self.has_failed}) linger();")

    def address(self, buffer: Buffer, offset: Op, *, reads: int = 0) -> str:
        plain = super().address(buffer, offset)
        if buffer.space != "global":
            return plain
        if not reads:
            return f"(failed ? (char*)(report + {layout.TRASH}) : {plain})"
        least, end = self._span(buffer)
        at = f"(i64){self.name(offset)}"
        outside = f"({at} < {least} || {at} + {-(-reads // buffer.step)} > {end})"
        return f"(failed && {outside} ? (char*)(report + {layout.ZEROS}) : {plain})"

    def _span(self, buffer: Buffer) -> tuple[str, str]:
        """The names of the least offset in an array, and of the end of the greatest."""
        least, end = (f"{word}_{self.pointer(buffer)}" for word in ("least", "end"))
        if buffer not in self._spans:
            self._spans.add(buffer)
            self.prologue.append(
                f"i64 {least} = 0, {end} = {buffer.dtype.itemsize // buffer.step};"
            )
            empty = []
            for axis in range(buffer.ndim):
                extent, stride = (self.size(kind, buffer, axis) for kind in ("extent", "stride"))
                self.prologue.append(
                    f"({stride} < 0 ? {least} : {end}) += ({extent} - 1ll) * {stride};"
                )
                empty.append(f"if (!{extent}) {least} = 1, {end} = 0;")
            self.prologue += empty
        return least, end

    def wait_or_give_up(self) -> None:
        with self.braces(f"if ({self.has_failed} && is_overdue({self._wait_began}))"):
            self.line("failed = stuck = true;")
            self.line("break;")

    def begin_pass(self, loop: Op) -> None:
        if loop not in self._loops:
            return
        since, seen = (f"{word}_{self._loops[loop]}" for word in ("since", "seen"))
        inside, (_, ending, votes) = list(loop.blocks[0].walk()), self._nests[-1]
        waits = loop.kind == "loop" and any(map(may_wait, inside))
        self.line(f"stuck |= {self.has_failed if waits else 'failed'} && is_overdue({since});")
        together = self._levels[loop.blocks[0]] < uniformity.Agreement.VARYING
        alone = "ballot(lanes, stuck)" if together or loop in self._control.voting else "stuck"
        with self.braces(f"if ({ending} || ({votes} == {seen} && {alone}))"):
            if any(op.kind == "group_mma" for op in inside):
                self.line(f"if ({ending}) {_AWAIT_PRODUCTS}")
            self.line("failed = stuck = true;")
            self.line("break;")
        self.line(f"{seen} = {votes};")


def _carrying(w: Writer) -> CarryingWriter:
    assert isinstance(w, CarryingWriter)
    return w


def _check(w: Writer, op: Op) -> None:
    with w.braces(f"if (__builtin_expect(!{w.name(op.args[0])} && !failed, 0))"):
        w.line("failed = true;")
        w.line(f"{failing(w, op)};")


def _unless_failed(write: Handler, w: Writer, op: Op) -> None:
    with w.braces("if (!failed)"):
        write(w, op)


def _unless_stuck(write: Handler, writer: Writer, op: Op) -> None:
    w, (index, array) = _carrying(writer), _BARRIERS[op.kind]
    w.line(f"stuck |= (u64){w.name(op.args[index])} >= {math.prod(op.attr[array].shape)};")
    with w.braces("if (!stuck)"):
        if op.kind == "barrier_wait":
            w._wait_began = w.fresh("began")
            w.line(f"u64 {w._wait_began} = 0;")
        write(w, op)
        w.line("has_copied = true;" * (op.kind == "bulk_copy"))


def _in_chunks(write: Handler, w: Writer, op: Op) -> str | list[str] | None:
    args = list(op.args)
    for at, array in _CHUNKS[op.kind]:
        given, chunk = args[at], matrix.CHUNK // op.attr[array].step
        args[at] = Op("and", given.type)
        w.values[args[at]] = w.define(given.dtype, f"{w.name(given)} & (failed ? -{chunk} : -1)")
    op.args = tuple(args)
    return write(w, op)


def _may_run_away(loop: Op, team: int) -> bool:
    """Whether a wrong value could keep it going.

    A count from arguments is trusted where votes would hold up a pipeline of plane groups.
    """
    seen, waiting = set(), list(loop.args)
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += op.args
    computed = (Effect.PURE, Effect.LEAF, Effect.CONTROL)
    read = any(OPS[op.kind].effect not in computed for op in seen)
    return loop.kind == "loop" or read or (not team and any(op.kind == "arg" for op in seen))


def _loop(write: Handler, writer: Writer, op: Op) -> None:
    """The largest team in it votes, unless it does so for an outer loop already."""
    w, inside = _carrying(writer), [each for each in op.blocks[0].walk() if each.kind in _TEAM_OF]
    largest, outer = max((_TEAM_OF[x.kind] for x in inside), default=0), w._nests
    if not _may_run_away(op, largest):
        write(w, op)
        return
    name = w._loops[op] = w.fresh("loop")
    with w.braces():
        if not (outer and outer[-1].voters.intersection(inside)):
            first_in = {x.block: x for x in reversed(inside) if _TEAM_OF[x.kind] == largest}
            w._nests = [*outer, _Nest(set(first_in.values()), f"ending_{name}", f"votes_{name}")]
            w.line(f"bool ending_{name} = {outer[-1].ending if outer else 'false'};")
            w.line(f"u32 votes_{name} = 0;")
        w.line(f"u64 since_{name} = 0;")
        w.line(f"u32 seen_{name} = {w._nests[-1].votes}{' - 1' * bool(inside)};")
        write(w, op)
    w._nests = outer


def _after_a_vote(write: Handler, writer: Writer, op: Op) -> str | list[str] | None:
    w = _carrying(writer)
    for nest in (nest for nest in w._nests if op in nest.voters):
        units = w.program.plane_dim * (len(op.attr) if op.kind == "sync_planes" else matrix.GROUP)
        vote = (
            "ballot((Lanes)-1, stuck) != 0",
            f"any_at({_FIRST_GROUP_BARRIER} + plane / {matrix.GROUP}, {units}, stuck)",
            f"any_at(1, {units}, stuck)",
            "__syncthreads_or(stuck) != 0",
        )[_TEAM_OF[op.kind]]
        w.line(f"{nest.ending} |= {vote}, ++{nest.votes};")
    return write(w, op)
