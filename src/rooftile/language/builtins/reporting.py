"""`print` and `assert` in a kernel."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from typing import Any

from rooftile.errors import CompileError, KernelAssertionError
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.nodes import Op
from rooftile.ir.types import bool_
from rooftile.language.core.trace import active
from rooftile.language.core.values import FIELD_MARK, op_of
from rooftile.language.flow.control import choose

Part = str | tuple[Op, str]


_FIELD = re.compile(f"{FIELD_MARK}(\\d+)<run-time [^>]*>{FIELD_MARK}")


def _parts(text: str) -> list[Part]:
    formatted = active().formatted
    parts: list[Part] = []
    for position, piece in enumerate(_FIELD.split(text)):
        if position % 2 == 0 or int(piece) >= len(formatted):
            parts += piece.splitlines(keepends=True)
            continue
        value, spec = formatted[int(piece)]
        format(value.dtype.dtype.type(0).item(), spec)  # a bad format fails now, not at run time
        if value.shape:
            spaced = [part for item in value for part in (" ", (op_of(item), spec))]
            parts += ["[", *spaced[1:], "]"]
        else:
            parts.append((op_of(value), spec))
    return parts


def _messages(parts: list[Part]) -> Iterator[list[Part]]:
    """Runs of parts that each fit one message, cut at a line's end where one is near."""
    start = line = 0
    fields: list[int] = []
    for at, part in enumerate(parts):
        if isinstance(part, str):
            line = at + 1 if part.endswith("\n") else line
            continue
        if len(fields) == MAX_FIELDS:
            end = line if line > fields[0] else at
            yield parts[start:end]
            start, fields = end, [field for field in fields if field >= end]
        fields.append(at)
    yield parts[start:]


def print_(*items: Any, flush: bool = False, **options: Any) -> None:
    if "file" in options:
        raise CompileError("a kernel prints to sys.stdout only. Redirect that around the launch")
    print(*items, file=(text := io.StringIO()), **options)
    for message in _messages(_parts(text.getvalue())):
        active().report("print", [], message)


def assert_(condition: Any, message: Callable[[], Any]) -> None:
    trace = active()
    if condition is False and not trace.under_runtime_flow:
        raise CompileError(f"assertion failed at compile time: {message()}")

    def fail() -> None:
        parts = _parts(f"assertion failed: {message()}")
        if sum(not isinstance(part, str) for part in parts) > MAX_FIELDS:
            raise CompileError(
                f"an `assert` can show {MAX_FIELDS} run-time numbers. Show the rest with `print`"
            )
        trace.report("check", [trace.builder.const(False, bool_)], parts, KernelAssertionError)

    choose(condition, lambda: None, fail)
