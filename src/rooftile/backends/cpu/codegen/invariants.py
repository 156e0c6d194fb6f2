"""Moves what a loop does not change out in front of it, in a function's text.

The short list of LLVM passes that scheduled code gets has none that does this.
"""

from __future__ import annotations

import re

_NAME = re.compile(r"%v\d+")
_TARGET = re.compile(r"label %(\w+)")
# What can neither trap nor touch memory, so that it may run where it would not have.
_MOVABLE = re.compile(
    r"(?:add|sub|mul|shl|[la]shr|and|or|xor|[if]cmp|select|getelementptr|[sz]ext|trunc|bitcast"
    r"|shufflevector|(?:insert|extract)element|f(?:add|sub|mul|div|neg|pext|ptrunc)|[su]itofp) "
    r"|call [^@]*@llvm\.(?:[su]m(?:in|ax)|f?abs|fma|sqrt|arithmetic\.fence)\."
    r"|[su](?:div|rem) i\d+ %\w+, [1-9]\d*$"
)


def hoisted(lines: list[str]) -> list[str]:
    ends = _loop_ends(lines)
    result: list[str | list[str]] = []
    # For each open loop, outermost first: its last line, and what stands in front of it.
    loops: list[tuple[int, list[str]]] = []
    depths: dict[str, int] = {}  # how many of the open loops are around each value
    for at, line in enumerate(lines):
        if at in ends:
            loops.append((ends[at], []))
            result.append(loops[-1][1])
        depth = len(loops)
        if line[0] == "%":
            name, _, instruction = line.partition(" = ")
            if depth and _MOVABLE.match(instruction):
                depth = max([0, *(depths.get(x, 0) for x in _NAME.findall(instruction))])
            depths[name] = depth = min(depth, len(loops))
        (result if depth == len(loops) else loops[depth][1]).append(line)
        while loops and loops[-1][0] <= at:
            loops.pop()
    return [line for part in result for line in ([part] if isinstance(part, str) else part)]


def _loop_ends(lines: list[str]) -> dict[int, int]:
    """For the jump into each loop, the last jump back to its head."""
    heads: dict[str, int] = {}
    ends: dict[int, int] = {}
    for at, line in enumerate(lines):
        if line[-1] == ":":
            heads[line[:-1]] = at
        elif line.startswith("br "):
            for target in _TARGET.findall(line):
                if target in heads and lines[heads[target] - 1] == f"br label %{target}":
                    ends[heads[target] - 1] = at
    return ends
