"""Places in the user's source, and the texts that a running kernel can print or fail with."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from rooftile.errors import KernelError
from rooftile.ir.types import UNSIGNED, DType

MAX_FIELDS = 16


class Site(NamedTuple):
    """A call chain, outermost first: each frame's code and the offset of its instruction."""

    frames: tuple[tuple[CodeType, int], ...]

    def __str__(self) -> str:
        return "\n".join(_quote(code, *_position(code, offset)) for code, offset in self.frames)

    @property
    def lines(self) -> list[tuple[str, int]]:
        """The file and the line of each frame."""
        return [(code.co_filename, _position(code, offset)[0]) for code, offset in self.frames]

    @property
    def brief(self) -> str:
        """`file:line` of the innermost frame."""
        return "{}:{}".format(*self.lines[-1]) if self.frames else "an unknown line"


def _position(code: CodeType, offset: int) -> tuple[int, int | None, int | None]:
    line, last, start, end = next(islice(code.co_positions(), offset // 2, None))
    return line or code.co_firstlineno, start, end if last == line else None


def _quote(code: CodeType, line: int, start: int | None, end: int | None) -> str:
    heading = f'  File "{code.co_filename}", line {line}, in {code.co_name}'
    raw = linecache.getline(code.co_filename, line).rstrip().encode()  # columns count UTF-8 bytes
    if not raw:
        return heading
    indent = len(raw) - len(raw.lstrip())
    start = max(start or 0, indent)
    before = len(raw[indent:start].decode(errors="ignore"))
    marked = max(1, len(raw[start:end].decode(errors="ignore")))
    return f"{heading}\n    {raw[indent:].decode()}\n    {' ' * before}{'^' * marked}"


@dataclass(frozen=True)
class Field:
    """A run-time scalar in a message."""

    dtype: DType
    spec: str = ""


@dataclass(frozen=True)
class Message:
    """What a `check` fails with or a `print` prints.

    The text stays on the host. A device reports the message's index in the program, and one word
    for each field: the value's bits, zero-extended to 64.
    """

    parts: tuple[str | Field, ...]
    site: Site
    error: type[KernelError] = KernelError

    @property
    def fields(self) -> list[Field]:
        return [part for part in self.parts if isinstance(part, Field)]

    def decode(self, words: Sequence[int]) -> list[Any]:
        """The fields' values, from the words that a device reported. Extra words are ignored."""
        values = []
        for field, word in zip(self.fields, words, strict=False):
            bits = UNSIGNED[field.dtype.bits]
            values.append(np.array(int(word) & bits.bounds[1], bits).view(field.dtype.dtype)[()])
        return values

    def text(self, values: Sequence[Any]) -> str:
        remaining = iter(values)
        return "".join(
            part if isinstance(part, str) else _format(next(remaining), part.spec)
            for part in self.parts
        )

    def fault(self, values: Sequence[Any]) -> KernelError:
        return self.error(f"{self.text(values)}\n{self.site}")


def _format(value: Any, spec: str) -> str:
    return format(np.asarray(value).item(), spec) if spec else str(value)
