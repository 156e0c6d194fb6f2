"""What the emitters of C++ and WGSL share: both print nested blocks of C-like statements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rooftile.ir.nodes import Slot
from rooftile.ir.types import UNSIGNED, DType

# The ops that both languages write between their operands, as C does.
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "div_trunc": "/", "rem_trunc": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl_raw": "<<", "shr_raw": ">>"},
    **COMPARISONS,
}


class FunctionText:
    """The body of one function while it is written. Its names are made up, never the user's."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.slots: dict[Slot, str] = {}  # those in use, which the function must declare
        self._depth = 1
        self._counts: Counter[str] = Counter()

    def line(self, text: str, before: int | None = None) -> None:
        """Adds a statement at the end, or before an earlier line of the same block."""
        if text:
            place = len(self.lines) if before is None else before
            self.lines.insert(place, "  " * self._depth + text)

    @contextmanager
    def braces(self, heading: str = "") -> Iterator[None]:
        self.line(f"{heading} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def fresh(self, prefix: str = "v") -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    def slot(self, slot: Slot) -> str:
        return self.slots.setdefault(slot, f"slot{len(self.slots)}")


def bits_of(value: float, dtype: DType) -> int:
    """For the constants that a language has no literal for."""
    with np.errstate(all="ignore"):
        return int(np.array(value, dtype.dtype).view(UNSIGNED[dtype.bits].dtype))
