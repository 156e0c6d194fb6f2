"""A formula is arithmetic on single elements, as a value. Calling one in a kernel traces it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import rooftile as rt
from rooftile.ops._arguments import DType


@rt.function
def _required(value: Any, condition: Any) -> Any:
    assert condition, "an index is out of range, or an int is divided by zero"
    return value


@rt.function
def _remainder(a: Any, b: Any) -> Any:
    return a.dtype(math.fmod(a, b))


# The operands of each have one type, but for a condition.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul truediv floordiv mod pow neg abs and_ or_ xor invert "
        "lt le gt ge eq ne".split()
    },
    **{
        name: getattr(rt, name)
        for name in "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan atan2 tanh erf erfc "
        "floor ceil trunc rint minimum maximum where isnan isinf copysign fma".split()
    },
    "fmod": _remainder,
    "require": _required,
}


class Operation(NamedTuple):
    name: str
    dtype: DType
    operands: tuple[int, ...]  # earlier operations
    detail: int | str | None  # which input it reads, or a constant. A float's is its exact text


@dataclass(frozen=True)
class ElementFormula:
    """Gives the result of its last operation."""

    operations: tuple[Operation, ...]

    @property
    def checks(self) -> bool:
        return any(each.name in ("gather", "require") for each in self.operations)

    def __call__(self, *inputs: Any) -> Any:
        """An input is an element, or the tensor that a gather indexes."""
        found: list[Any] = []
        for name, dtype, operands, detail in self.operations:
            given = [found[at] for at in operands]
            if name == "constant":
                result = float.fromhex(detail) if isinstance(detail, str) else detail
            elif name in ("input", "gather"):
                assert isinstance(detail, int)
                result = inputs[detail][tuple(given)] if given else inputs[detail]
            else:
                result = given[0] if name == "cast" else _OPERATIONS[name](*given)
            found.append(dtype(result))
        return found[-1]
