"""A program as text. The text holds all that decides the generated code, so it keys the cache."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from typing import Any

from rooftile.ir.nodes import (
    VOID,
    Block,
    Buffer,
    FinishedProgram,
    Label,
    Op,
    Outline,
    Program,
    Scalar,
    Slot,
)

_PREFIXES = {Op: "%", Buffer: "@", Scalar: "$", Slot: "slot", Label: "label"}


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.counts: Counter[type] = Counter()
        self.declarations: list[str] = []
        self.lines: list[str] = []

    def name(self, thing: Any) -> str:
        if (name := self.names.get(thing)) is None:
            name = self.names[thing] = f"{_PREFIXES[type(thing)]}{self.counts[type(thing)]}"
            self.counts[type(thing)] += 1
            if isinstance(thing, Buffer | Scalar | Slot):
                self.declarations.append(f"  {name}: {_declaration(thing)}")
        return name

    def attr(self, attr: Any) -> str:
        if isinstance(attr, tuple):
            return " ".join(map(self.attr, attr))
        return self.name(attr) if type(attr) in _PREFIXES else str(attr)

    def operand(self, op: Op) -> str:
        if op.kind == "const":
            negative_nan = op.attr != op.attr and math.copysign(1, op.attr) < 0
            return f"{'-' * negative_nan}{op.attr!r}:{op.type}"
        if op.block is None:
            return op.kind if op.attr is None else f"{op.kind}[{self.attr(op.attr)}]"
        return self.name(op)

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            result = "" if op.type is VOID else f"{self.name(op)}: {op.type} = "
            attr = "" if op.attr is None else f"[{self.attr(op.attr)}]"
            operands = ", ".join(map(self.operand, op.args))
            self.lines.append(f"{indent}{result}{op.kind}{attr} {operands}".rstrip())
            for position, inner in enumerate(op.blocks):
                if position and inner.ops:
                    self.lines.append(f"{indent}else")
                self.block(inner, indent + "  ")


def _declaration(thing: Buffer | Scalar | Slot) -> str:
    if isinstance(thing, Slot):
        return str(thing.type)
    if isinstance(thing, Scalar):
        return thing.dtype.name
    axes = ["unit" if unit else "any" for unit in thing.unit_strides] or map(str, thing.shape)
    return f"{thing.space} {thing.dtype}[{', '.join(axes)}] aligned {thing.alignment}"


def to_text(program: Program) -> str:
    printer = _Printer()
    params = ", ".join(map(printer.name, program.params))
    printer.block(program.body, "  ")
    geometry = f"over {program.over_rank}" if program.over_rank else f"cube_dim {program.cube_dim}"
    geometry += f" by {program.short_axis}" * bool(program.short_axis)
    geometry += "".join(f" {printer.name(x)} by {n}" for x, n in program.short_rows.items())
    heading = (
        f"kernel {program.name!r}({params}) {geometry} plane_dim {program.plane_dim}"
        f"{' asked' * program.plane_dim_asked} index {program.index}"
        f"{' fast_math' * program.fast_math}{' updates_apart' * program.updates_apart}"
    )
    return "\n".join([heading, *printer.declarations, *printer.lines, ""])


def fingerprint(program: Program) -> str:
    if isinstance(program, FinishedProgram):
        return program.outline.fingerprint
    return hashlib.sha256(to_text(program).encode()).hexdigest()


def finished(program: Program) -> FinishedProgram:
    """The same program, which must not change from now on."""
    outline = Outline(fingerprint(program), program.accesses(), program.census())
    return FinishedProgram(program.settings(), outline, lambda: program.body)
