"""What `.compile(...)` gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rooftile.ir.nodes import Program
from rooftile.ir.printer import to_text
from rooftile.language.launch.sharing import Sharing
from rooftile.runtime.device import Target


@dataclass(frozen=True)
class Compiled:
    """A kernel's code for one target."""

    name: str
    ir: str = field(repr=False)
    source: str = field(repr=False)
    assembly: str = field(repr=False)
    report: str = field(repr=False)  # what became of each line, and what would make it faster


def compiled_for(
    target: Target, traced: Program, grid: tuple[int, ...], values: Sequence[Any]
) -> Compiled:
    from rooftile.ir.report.text import report

    program = Sharing(traced).variant(grid, list(values)).program()
    listing = target.listing(program)
    page = report(traced, program, listing.outcome)
    return Compiled(program.name, to_text(program), listing.source, listing.assembly, page)
