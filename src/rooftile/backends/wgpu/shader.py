"""A kernel as WGSL, with what a launch must know to run it. This is what the store keeps."""

from __future__ import annotations

import json
from typing import NamedTuple

from rooftile.ir.nodes import Program

OVER_UNITS = 256  # per cube, under `over`. Every adapter has room for that many
SMALL_INT = 2**29  # the usual code assumes that no int argument is further from 0


def array_positions(program: Program) -> list[int]:
    """Those of the array arguments whose elements the program touches."""
    touched = program.buffers("load", "store", "atomic")
    return [i for i, param in enumerate(program.params) if param in touched]


class Variant(NamedTuple):
    """What the code depends on, beyond the program."""

    # For each array argument in use: its position, and that of the first one in the same memory.
    homes: tuple[tuple[int, int], ...]
    large: bool  # whether the grid takes more than one dispatch, or an int is past SMALL_INT

    @staticmethod
    def usual(program: Program) -> Variant:
        return Variant(tuple((i, i) for i in array_positions(program)), False)


class Argument(NamedTuple):
    """A member of the shader's uniform block."""

    # Of an argument: "value", "start", "extent" or "stride". Of the launch: "over" (an extent),
    # "cubes" (a count), "origin" (this dispatch's first cube), "launch" (its number) or "zero".
    what: str
    position: int
    axis: int
    type: str  # in WGSL


class Shader(NamedTuple):
    """Binding 0 is the uniform block. Then come the arrays, and any tables and report."""

    source: str
    arguments: list[Argument]
    arrays: list[tuple[int, bool]]  # an argument's position, and whether its memory is written
    tables: list[int]  # their words, end to end
    reports: bool

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @staticmethod
    def from_bytes(stored: bytes) -> Shader:
        source, arguments, arrays, tables, reports = json.loads(stored)
        return Shader(source, [Argument(*item) for item in arguments], arrays, tables, reports)
