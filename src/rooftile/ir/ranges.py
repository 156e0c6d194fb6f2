"""Integer ranges."""

from __future__ import annotations

from rooftile.ir.nodes import Op, Program


class Ranges:
    def __init__(self, program: Program) -> None:
        self.program = program

    def of(self, op: Op) -> tuple[int, int]:
        return op.dtype.bounds if op.constant is None else (op.constant, op.constant)
