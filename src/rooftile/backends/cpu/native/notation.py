"""What the native code's text adds to LLVM IR: named fields, and structured control flow.

- `%job->stop` is the address of the field `stop` of the record at `%job`. A pointer's name says
  what kind of record it points to.
- `if CONDITION {` and `unless CONDITION {` take an i1, or an instruction that gives one.
- `loop {` repeats until a `break` or a `ret`.
- An indented `}` closes each of them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from rooftile.backends.cpu.native.layouts import RECORDS

_FIELD = re.compile(r"%(\w+)->(\w+)")
_OPENING = re.compile(r"\s+(if|unless|loop) ?(.*) \{")


def expand(text: str) -> str:
    lines = (line.partition(";")[0].rstrip() for line in text.splitlines())
    return "\n".join(_expand_blocks(_expand_fields(lines)))


def _expand_fields(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        parts = _FIELD.split(line)  # text, and then a record, a field and text for each use
        for at in range(1, len(parts), 3):
            record, field = parts[at : at + 2]
            address, offset = f"%{record}.{field}.{number}", RECORDS[record][field]
            yield f"  {address} = getelementptr i8, ptr %{record}, i64 {offset}"
            parts[at : at + 2] = address, ""
        yield "".join(parts)


def _expand_blocks(lines: Iterable[str]) -> Iterator[str]:
    opened: list[str] = []
    for number, line in enumerate(lines):
        if opening := _OPENING.fullmatch(line):
            keyword, condition = opening.groups()
            opened.append(name := f"{keyword}.{number}")
            if keyword == "loop":
                yield f"br label %{name}"
            else:
                if not condition.startswith("%"):
                    yield f"%{name}.test = {condition}"
                    condition = f"%{name}.test"
                yes, no = (name, f"{name}.end") if keyword == "if" else (f"{name}.end", name)
                yield f"br i1 {condition}, label %{yes}, label %{no}"
            yield f"{name}:"
        elif line.endswith(" break"):
            yield f"br label %{[name for name in opened if name.startswith('loop')][-1]}.end"
        elif line.endswith(" }"):
            name = opened.pop()
            yield f"br label %{name}" if name.startswith("loop") else f"br label %{name}.end"
            yield f"{name}.end:"
        else:
            yield line
