"""WGSL for control flow. Its `break` leaves one loop only, so longer jumps go by flags."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rooftile.backends.text import FunctionText
from rooftile.backends.wgpu.expressions import literal
from rooftile.ir.nodes import Block, Label, Op
from rooftile.ir.types import UNSIGNED


@dataclass
class _Frame:
    """A WGSL loop that is being written, or the function itself."""

    finish: str | None  # the statement that skips the rest of its body, if one may be used
    exits: dict[Label, str] = field(default_factory=dict)  # the statement that leaves each scope
    passing: dict[Label, None] = field(default_factory=dict)  # outer scopes left from inside


class ControlWriter(FunctionText, ABC):
    def __init__(self) -> None:
        super().__init__()
        self._frames = [_Frame("return;")]
        self._flags: dict[Label, str] = {}

    @abstractmethod
    def name(self, op: Op) -> str:
        """The WGSL for a value."""

    @abstractmethod
    def steering(self, op: Op) -> list[str]:
        """The WGSL for the condition of a branch, or for the bounds of a loop."""

    @abstractmethod
    def statement(self, op: Op) -> None:
        """Write an op that is not a control op."""

    @abstractmethod
    def begin_pass(self, loop: Op) -> None:
        """Write what starts each pass through a loop."""

    def block(self, block: Block, tail: bool, ending: Label | None = None) -> None:
        """`tail`: nothing follows in the innermost frame. `ending`: the last loop's own scope."""
        for op in block.ops:
            last = op is block.ops[-1]
            if op.kind == "if":
                self._branch(op, tail and last)
            elif op.kind in ("for", "loop"):
                self._loop(op, ending if last else None)
            elif op.kind == "scope":
                self._scope(op, tail and last)
            elif op.kind == "break":
                self.line(self._jump(op.attr, raise_flag=True))
            else:
                self.statement(op)

    def _branch(self, op: Op, tail: bool) -> None:
        with self.braces(f"if {self.steering(op)[0]}"):
            self.block(op.blocks[0], tail)
        if op.blocks[1].ops:
            with self.braces("else"):
                self.block(op.blocks[1], tail)

    def _scope(self, op: Op, tail: bool) -> None:
        body, label, start = op.blocks[0], op.attr, len(self.lines)
        if tail and (finish := self._frames[-1].finish):
            self._frames[-1].exits[label] = finish
            self.block(body, True)
        elif _ends_with_its_loop(op):
            self.block(body, False, label)
        else:
            with self._frame("loop", _Frame("break;", {label: "break;"})):
                self.block(body, True)
                if not body.breaks:
                    self.line("break;")
        if label in self._flags:
            self.line(f"var {self._flags[label]} = false;", before=start)

    def _loop(self, op: Op, ending: Label | None) -> None:
        # By WGSL's rules, units that part at a `continue` do not meet again in the next pass.
        waits = any(inner.kind == "sync_cube" for inner in op.blocks[0].walk())
        frame = _Frame(None if waits else "continue;", {ending: "break;"} if ending else {})
        with self._frame(self._counting(op) if op.kind == "for" else "loop", frame):
            self.begin_pass(op)
            self.block(op.blocks[0], True)

    def _counting(self, op: Op) -> str:
        """The heading of a `for`, whose counter must not wrap around past its end."""
        i, (start, stop, step) = self.name(op), self.steering(op)
        end, stride, bits = op.args[1].constant, op.args[2].constant, UNSIGNED[op.dtype.bits]
        if stride is None:
            going = f"select(({i} > {stop}), ({i} < {stop}), ({step} > 0))"
            left = f"bitcast<{bits}>(select({i} - {stop}, {stop} - {i}, ({step} > 0)))"
            size = f"bitcast<{bits}>(abs({step}))"
        else:
            low, high = (i, stop) if stride > 0 else (stop, i)
            going, left = f"{low} < {high}", f"bitcast<{bits}>({high} - {low})"
            size = literal(abs(stride), bits)
        following = f"{i} + {step}"
        if not (stride in (1, -1) or (stride and end is not None and op.dtype.holds(end + stride))):
            following = f"select({stop}, {following}, ({left} > {size}))"
        return f"for (var {i} = {start}; {going}; {i} = {following})"

    @contextmanager
    def _frame(self, heading: str, frame: _Frame) -> Iterator[None]:
        self._frames.append(frame)
        with self.braces(heading):
            yield
        self._frames.pop()
        for label in frame.passing:
            self.line(f"if {self._flags[label]} {{ {self._jump(label, raise_flag=False)} }}")

    def _jump(self, label: Label, raise_flag: bool) -> str:
        frame = self._frames[-1]
        if direct := frame.exits.get(label) or self._frames[0].exits.get(label):
            return direct
        flag = self._flags.setdefault(label, f"leave{len(self._flags)}")
        frame.passing[label] = None
        return f"{flag} = true; break;" if raise_flag else "break;"


def _ends_with_its_loop(scope: Op) -> bool:
    """Whether a scope's last op is a loop, and every break that leaves the scope is in there."""
    ops = scope.blocks[0].ops
    if not ops or ops[-1].kind not in ("for", "loop"):
        return False
    earlier = (inner for op in ops[:-1] for block in op.blocks for inner in block.walk())
    return not any(op.kind == "break" and op.attr is scope.attr for op in earlier)
