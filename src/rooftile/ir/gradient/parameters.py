"""The parameters of a program that differentiation makes, and what the host passes for each."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Literal, NamedTuple

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.source import SourceProgram
from rooftile.ir.nodes import Block, Buffer, Op, Program, Scalar
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import DType, f32, i32
from rooftile.ir.verifier import verify

# Of an argument: its "contents" before the launch, a "copy" of those to write in, its "gradient",
# one of its arrays of "marks", its value as a "number", and an "extent" or a "stride".
# What is of no argument is the program's "own".
Role = Literal["contents", "copy", "gradient", "marks", "number", "extent", "stride", "own"]


class Passed(NamedTuple):
    role: Role
    place: int = 0  # among the source's parameters
    detail: Hashable = None  # an axis, which array of marks, or the name of what is its own


class Generated(NamedTuple):
    program: Program
    passed: tuple[Passed, ...]

    def places(self, *roles: Role) -> list[int]:
        return [each.place for each in self.passed if each.role in roles]

    def written(self, role: Role) -> list[int]:
        arrays = self.program.buffers("store", "atomic")
        pairs = zip(self.program.params, self.passed, strict=True)
        return [each.place for param, each in pairs if each.role == role and param in arrays]


def gradient_type(dtype: DType) -> DType:
    return f32 if dtype.is_narrow_float else dtype


class NewParameters:
    """Ops are built on the source's own parameters, and on the arrays that this adds."""

    def __init__(self, source: SourceProgram, apart: bool) -> None:
        """`apart`: whether no gradient overlaps another."""
        self._source = original = source.program
        self.program = original.but(params=[], body=Block(), updates=set(), short_rows={})
        self.program.name, self.program.updates_apart = f"{original.name}.gradient", apart
        self.program.messages = list(original.messages)
        self._made: dict[Hashable, Buffer | Scalar] = {}
        self._passed: dict[Buffer | Scalar, Passed] = {}
        self._likes: dict[Buffer, Buffer] = {}  # the argument whose layout an added array has

    def gradient(self, of: Buffer | Scalar) -> Buffer:
        dtype, name = gradient_type(of.dtype), f"the gradient of {of.name}"
        if isinstance(of, Buffer) and of.space == "local":
            made = self._made.setdefault(of, replace(of, name=name, dtype=dtype))
            assert isinstance(made, Buffer)
            return made
        return self._like(of, Passed("gradient", self._source.params.index(of)), name, dtype)

    def marks(self, of: Buffer, which: int) -> Buffer:
        return self._like(of, Passed("marks", self._source.params.index(of), which), of.name, i32)

    def _like(self, of: Buffer | Scalar, passed: Passed, name: str, dtype: DType) -> Buffer:
        made = self._array(passed, name, dtype, of.unit_strides if isinstance(of, Buffer) else ())
        if isinstance(of, Buffer):
            self._likes[made] = of
        return made

    def own_array(self, name: Hashable, dtype: DType) -> Buffer:
        return self._array(Passed("own", 0, name), "the values that a loop keeps", dtype, (True,))

    def _array(self, passed: Passed, name: str, dtype: DType, units: tuple[bool, ...]) -> Buffer:
        made = self._add(passed, Buffer(name, "global", dtype, (), units, dtype.itemsize))
        assert isinstance(made, Buffer)
        return made

    def own_int(self, b: Builder, name: Hashable) -> Op:
        return self._int(b, Passed("own", 0, name))

    def _int(self, b: Builder, passed: Passed) -> Op:
        return b.leaf("arg", self._add(passed, Scalar(passed.role, self.program.index)))

    def _add(self, passed: Passed, new: Buffer | Scalar) -> Buffer | Scalar:
        made = self._made.setdefault(passed, new)
        self._passed[made] = passed
        return made

    def finish(self) -> Generated:
        """Leaves only the parameters in use, so that no array is kept for its shape alone."""
        program, place = self.program, self._source.params.index
        simplify(program)
        used = [x for x in program.buffers("load", "store", "atomic") if x.space == "global"]
        written = program.buffers("store", "atomic")
        holders = {self._likes[x]: x for x in used if x in self._likes}  # of an argument's sizes
        renamed: dict[Buffer, Buffer] = {}
        for buffer in used:
            if buffer not in self._passed:  # a copy may be less well aligned
                new = replace(buffer, alignment=min(buffer.alignment, buffer.dtype.itemsize))
                self._passed[new] = Passed(
                    "copy" if buffer in written else "contents", place(buffer)
                )
                holders[buffer] = renamed[buffer] = new

        def rule(b: Builder, op: Op) -> Op:
            if op.kind in ("extent", "stride"):
                buffer, axis = op.attr
                if buffer in holders:
                    return b.leaf(op.kind, (holders[buffer], axis))
                return self._int(b, Passed(op.kind, place(buffer), axis))  # type: ignore[arg-type]
            if op.kind == "arg" and op.attr not in self._passed:
                self._passed[op.attr] = Passed("number", place(op.attr))
            elif op.kind in ACCESSES and (buffer := buffer_of(op)) in renamed:
                op.attr = (renamed[buffer], op.attr[1]) if op.kind == "atomic" else renamed[buffer]
            elif op.kind in ACCESSES and buffer_of(op) in self._likes:
                holder = holders[self._likes[buffer_of(op)]]
                op.args = _in_own_strides(b, op.args[0], holder, buffer_of(op)), *op.args[1:]
            return op

        rewrite(program, rule)
        simplify(program)
        leaves = (x for op in program.body.walk() for x in op.args if x.block is None)
        named = [
            x.attr if x.kind == "arg" else x.attr[0]
            for x in leaves
            if x.kind in ("arg", "extent", "stride")
        ]
        arrays = (x for x in program.buffers("load", "store", "atomic") if x.space == "global")
        program.params = list(dict.fromkeys([*arrays, *named]))
        rows = self._source.short_rows.items()
        program.short_rows = {holders[x]: n for x, n in rows if holders.get(x) in program.params}
        verify(program)
        return Generated(program, tuple(self._passed[x] for x in program.params))


def _in_own_strides(b: Builder, offset: Op, like: Buffer, own: Buffer, depth: int = 12) -> Op:
    """The strides are equal, but a back end looks for an array's own."""
    if offset.kind == "stride" and offset.attr[0] is like:
        return b.leaf("stride", (own, offset.attr[1]))
    if offset.kind not in ("add", "sub", "mul") or not depth:
        return offset
    return b.apply(offset.kind, *(_in_own_strides(b, x, like, own, depth - 1) for x in offset.args))
