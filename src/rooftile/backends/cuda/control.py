"""Handlers for branches, loops and breaks.

Hardware may let a plane's lanes drift apart at any time, so asking it which lanes are running does
not tell which ones reach a plane operation together. Where that can be a part of the plane, the
variable `lanes` follows the program's structure: lanes vote wherever they part, and again where
they meet. A lane that breaks notes its scope in `leaving`, and then attends the vote at the end of
each op on its way out, so that those who stay learn that it has gone.
"""

from __future__ import annotations

from collections.abc import Callable

from rooftile.backends.cuda.expressions import elementwise, word_type
from rooftile.backends.cuda.writer import Handler, Writer
from rooftile.ir.analyses import uniformity
from rooftile.ir.nodes import Label, Op, Program

_PLANE_OPS = ("plane_reduce", "plane_scan", "plane_ballot", "plane_shuffle", "sync_plane")


def _voting_ops(program: Program) -> set[Op]:
    """The control ops at which lanes vote: none, if every plane operation has a whole plane."""
    plane_ops = [op for op in program.body.walk() if op.kind in _PLANE_OPS]
    control = uniformity.analyze(program).control if plane_ops else {}
    if all(control[op] < uniformity.Agreement.VARYING for op in plane_ops):
        return set()

    voting: set[Op] = set()
    labels: set[Label] = set()  # of the scopes that vote
    for op in program.body.walk():
        inside = (inner for block in op.blocks for inner in block.walk())
        if any(i.kind in _PLANE_OPS or (i.kind == "break" and i.attr in labels) for i in inside):
            voting.add(op)
            if op.kind == "scope":
                labels.add(op.attr)
    return voting


class Control:
    def __init__(self, program: Program) -> None:
        self.voting = _voting_ops(program)
        self._scopes: dict[Label, tuple[int, bool]] = {}  # its number, and whether lanes vote
        self._meetings: list[str] = []  # the C++ labels of the votes that lie ahead

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(("if", "for", "loop", "scope"), self._enter) | {"break": self._break}

    def _enter(self, w: Writer, op: Op) -> None:
        write: Callable[[Writer, Op], None] = getattr(self, f"_{op.kind}")
        if op not in self.voting:
            write(w, op)
            return
        entered, meeting = w.fresh("entered"), w.fresh("meeting")
        w.line(f"const Lanes {entered} = lanes;")
        self._meetings.append(meeting)
        with w.braces():
            write(w, op)
        w.line(f"{self._meetings.pop()}:")
        if op.kind == "scope":
            w.line(f"if (leaving == {self._scopes[op.attr][0]}) leaving = 0;")
        w.line(f"lanes = ballot({entered}, !leaving);")
        if self._meetings:
            w.line(f"if (leaving) goto {self._meetings[-1]};")

    def _if(self, w: Writer, op: Op) -> None:
        condition = w.name(op.args[0])
        if op in self.voting:
            w.line(f"lanes &= ballot(lanes, {condition}) ^ ({condition} ? 0 : (Lanes)-1);")
        with w.braces(f"if ({condition})"):
            w.block(op.blocks[0])
        if op.blocks[1].ops:
            with w.braces("else"):
                w.block(op.blocks[1])

    def _scope(self, w: Writer, op: Op) -> None:
        number = len(self._scopes) + 1
        self._scopes[op.attr] = number, op in self.voting
        with w.braces():
            w.block(op.blocks[0])
        if op not in self.voting:
            w.line(f"after{number}:;")

    def _break(self, w: Writer, op: Op) -> None:
        number, votes = self._scopes[op.attr]
        w.line(
            f"leaving = {number}; goto {self._meetings[-1]};" if votes else f"goto after{number};"
        )

    def _loop(self, w: Writer, op: Op) -> None:
        with w.braces("for (;;)"):
            w.begin_pass(op)
            w.block(op.blocks[0])

    def _for(self, w: Writer, op: Op) -> None:
        counter = w.values[op] = w.fresh()
        start, test, advance = _counting(w, op, counter)
        if op in self.voting:
            test = f"lanes = ballot(lanes, {test}), {test}"
        if op.attr:
            w.line(f"#pragma unroll {int(op.attr)}")
        with w.braces(f"for ({op.dtype.name} {counter} = {start}; {test}; {advance})"):
            w.begin_pass(op)
            w.block(op.blocks[0])


def _counting(w: Writer, op: Op, counter: str) -> tuple[str, str, str]:
    """A `for` loop's start, test and advance."""
    start, stop, step = map(w.name, op.args)
    constant = op.args[2].constant
    if constant in (1, -1):
        return start, f"{counter} {'<' if constant > 0 else '>'} {stop}", f"{counter} += {constant}"

    # A longer step may overflow as it passes `stop`, so these loops count down what is left.
    word, left = word_type(op.dtype), w.fresh("left")
    up = f"({start} < {stop} ? ({word}){stop} - ({word}){start} : 0)"
    down = f"({stop} < {start} ? ({word}){start} - ({word}){stop} : 0)"
    advance = f"{counter} = {elementwise('add', op.dtype, counter, step)}"
    if constant is None:
        size = w.fresh("size")
        w.line(f"const {word} {size} = {step} > 0 ? ({word}){step} : 0 - ({word}){step};")
        w.line(f"{word} {left} = {step} > 0 ? {up} : {down};")
        return start, f"{left} != 0", f"{left} -= {left} < {size} ? {left} : {size}, {advance}"
    w.line(f"{word} {left} = {up if constant > 0 else down};")
    w.line(f"if ({left}) {left} = ({left} - 1) / {abs(constant)}u + 1;")  # trips, for unrolling
    return start, f"{left} != 0", f"--{left}, {advance}"
