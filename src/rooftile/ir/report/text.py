"""A kernel's report as a page of text."""

from __future__ import annotations

import linecache
import os
import textwrap
from collections import defaultdict

from rooftile.ir.messages import Site
from rooftile.ir.nodes import Program
from rooftile.ir.report.findings import accesses_and_checks, wide_floats
from rooftile.ir.report.outcome import CodeOutcome, on_a_gpu

_WIDTH = 100
_LIBRARY = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def report(traced: Program, program: Program, outcome: CodeOutcome | None) -> str:
    """`program` is what the target was given: `traced`, with its shared updates made atomic."""
    outcome = outcome or on_a_gpu(program)
    lines: defaultdict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for site, text, advice in (*accesses_and_checks(program, outcome), *wide_floats(traced)):
        if site.frames:
            remarks = lines[_own_line(site)]
            remarks[text] = remarks.get(text) or advice
    side_by_side = f"{outcome.lanes} units run side by side"
    page = [f"{program.name}: {side_by_side if outcome.lanes > 1 else 'units run one at a time'}"]
    advised: list[str] = []
    shown = None
    files = list(dict.fromkeys(file for file, _ in lines))
    for file, line in sorted(lines, key=lambda place: (files.index(place[0]), place[1])):
        if file != shown:
            page += ["", shown := file]
        page.append(f"{line:5}  {linecache.getline(file, line).strip()}")
        for text, advice in lines[file, line].items():
            if advice and advice not in advised:
                advised.append(advice)
            page.append(f"{'':9}{text}{f'  [{advised.index(advice) + 1}]' if advice else ''}")
    if advised:
        page += ["", "What would help"]
    for number, advice in enumerate(advised, 1):
        page += textwrap.wrap(
            advice, _WIDTH, initial_indent=f"  [{number}] ", subsequent_indent=" " * 6
        )
    return "\n".join([*page, ""])


def _own_line(site: Site) -> tuple[str, int]:
    """The innermost line that is the user's, or that of a library kernel itself."""
    return next((x for x in site.lines[::-1] if not x[0].startswith(_LIBRARY)), site.lines[0])
