"""What the native code's text adds to LLVM IR: named fields, nesting, and structured control flow.

- `%job->stop` is the address of the field `stop` of the record at `%job`. A pointer's name says
  what kind of record it points to.
- `%words[%at]` is the address of the 8-byte word that lies `%at` words on from `%words`.
- `(add i64 %at, 1)`, an instruction in parentheses, stands for its result.
- `if CONDITION {` and `unless CONDITION {` take an i1, or an instruction that gives one.
- `loop {` repeats until a `break` or a `ret`. `for %at from A to B {` counts up to B, less one.
- An indented `}` closes each of them.
- A line that ends with `\\` goes on in the next.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from rooftile.backends.cpu.native.layouts import RECORDS

Records = Mapping[str, Mapping[str, int]]  # the byte offset of each field

_CONTINUATION = re.compile(r" \\\n +")
_FIELD = re.compile(r"%(\w+)->(\w+)")
_INSTRUCTIONS = (
    "load|call|select|icmp|fcmp|extractvalue|add|sub|mul|and|or|xor|shl|lshr|fadd|fsub|fmul|fdiv|"
    "zext|trunc|inttoptr|bitcast|ptrtoint|sitofp|fpext"
)
# The innermost of either kind. The parentheses of a call's arguments have no space before them.
_NESTED = re.compile(
    r"(?P<base>%[\w.]+)\[(?P<index>[-%\w.]+)\]|"
    rf"(?<!\w)\((?P<inner>(?:{_INSTRUCTIONS}) "
    r"(?:[^()\[]|(?<=[\w])\([^()\[]*\))*)\)"
)
_OPENING = re.compile(r"\s+(if|unless|loop|for) ?(.*) \{")
_RANGE = re.compile(r"(\S+) from (\S+) to (\S+)")


def expand(text: str, records: Records = RECORDS) -> str:
    joined = _CONTINUATION.sub(" ", text)
    lines = (line.partition(";")[0].rstrip() for line in joined.splitlines())
    return "\n".join(_expand_blocks(_expand_nested(_expand_fields(lines, records))))


def _expand_fields(lines: Iterable[str], records: Records) -> Iterator[str]:
    for number, line in enumerate(lines):
        parts = _FIELD.split(line)  # text, and then a record, a field and text for each use
        for at in range(1, len(parts), 3):
            record, field = parts[at : at + 2]
            address, offset = f"%{record}.{field}.{number}.{at}", records[record][field]
            yield f"  {address} = getelementptr i8, ptr %{record}, i64 {offset}"
            parts[at : at + 2] = address, ""
        yield "".join(parts)


def _expand_nested(lines: Iterable[str]) -> Iterator[str]:
    count = 0
    for line in lines:
        while ("(" in line or "[" in line) and (found := _NESTED.search(line)):
            address = f"getelementptr i64, ptr {found['base']}, i64 {found['index']}"
            yield f"  %inner.{(count := count + 1)} = {found['inner'] or address}"
            line = f"{line[: found.start()]}%inner.{count}{line[found.end() :]}"
        yield line


def _expand_blocks(lines: Iterable[str]) -> Iterator[str]:
    opened: list[str] = []
    for number, line in enumerate(lines):
        if opening := _OPENING.fullmatch(line):
            keyword, condition = opening.groups()
            opened.append(name := f"{keyword}.{number}")
            if keyword == "loop":
                yield f"br label %{name}"
            elif counting := _RANGE.fullmatch(condition):
                yield from _counted(name, *counting.groups())
            else:
                if not condition.startswith("%"):
                    yield f"%{name}.test = {condition}"
                    condition = f"%{name}.test"
                yes, no = (name, f"{name}.end") if keyword == "if" else (f"{name}.end", name)
                yield f"br i1 {condition}, label %{yes}, label %{no}"
            yield f"{name}:"
        elif line.endswith(" break"):
            loops = [name for name in opened if name.startswith(("loop", "for"))]
            yield f"br label %{loops[-1]}.end"
        elif line.endswith(" }"):
            name = opened.pop()
            ending = {"loop": "", "for": ".next"}.get(name.partition(".")[0], ".end")
            yield f"br label %{name}{ending}"
            yield f"{name}.end:"
        else:
            yield line


def _counted(name: str, counter: str, first: str, end: str) -> Iterator[str]:
    yield f"br label %{name}.start"
    yield f"{name}.start: br label %{name}.test"
    yield f"{name}.next: %{name}.more = add i64 {counter}, 1"
    yield f"br label %{name}.test"
    yield f"{name}.test: {counter} = phi i64 [{first}, %{name}.start], [%{name}.more, %{name}.next]"
    yield f"%{name}.within = icmp slt i64 {counter}, {end}"
    yield f"br i1 %{name}.within, label %{name}, label %{name}.end"
