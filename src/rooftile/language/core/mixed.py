"""Numbers that are a Python number on some run-time paths, and of a NumPy type on the others.

Such a number counts as of that type, and its op holds it converted. Beside that it keeps which of
the two it is and the Python number itself, so that the conversion loses nothing. Where neither
matters, as in a sum that starts at 0.0, they are dead code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.ir.builder import cast_number
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, bool_
from rooftile.language.core.fitting import require_fit
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    Beyond,
    Value,
    bits_of,
    cast_op,
    convert,
    fits,
    kind_of,
    known,
)

MAX_CONSTANTS = 4
Constants = tuple[int | float, ...]


@dataclass(frozen=True, eq=False)
class Mixed(Beyond):
    is_python: Op
    python: Value | Constants  # the Python number, or the constants that it may be

    def python_number(self, x: Value) -> Any:
        if isinstance(self.python, Value):
            return self.python
        first, *others = self.python
        if not others:
            return first
        b, dtype = active().builder, kind_of(sum(self.python)).dtype
        op = b.const(first, dtype)
        for other in others:
            held: Any = Value(bits_of(x))
            chosen = convert(held == other, bool_)
            op = b.select(chosen, b.const(other, dtype), op)
        return Value(op, True)

    def is_exact(self, dtype: DType) -> bool:
        """Whether the Python number is sure to be one that the type holds."""
        if isinstance(self.python, Value):
            return False
        return all(cast_number(c, dtype).item() == c or c != c for c in self.python)

    def use(self, x: Value) -> None:
        self.convert(x, x.dtype)

    def shown(self, x: Value) -> Value:
        wide = active().weak_int
        whole = x.dtype.is_int and wide.holds(x.dtype.bounds[1])
        return Value(self.cast(x, wide)) if whole else x

    def convert(self, x: Value, dtype: DType) -> Op:
        if dtype.is_int and isinstance(self.python, Value) and self.python.dtype.is_int:
            require_fit(convert(self.python, self.python.dtype), dtype, only=self.is_python)
        return self.cast(x, dtype)

    def cast(self, x: Value, dtype: DType) -> Op:
        b = active().builder
        typed = b.cast(bits_of(x), dtype)
        if dtype is x.dtype or self.is_exact(x.dtype):
            return typed
        return b.select(self.is_python, cast_op(self.python_number(x), dtype), typed)


def mixed_of(x: Any) -> Mixed | None:
    return x.beyond if isinstance(x, Value) and isinstance(x.beyond, Mixed) else None


def unrounded(x: Value) -> Value:
    """A float, in a type that holds it on every path."""
    mixed = mixed_of(x)
    return Value(convert(x, active().weak_float)) if mixed and not mixed.is_exact(x.dtype) else x


def may_be_python(x: Any) -> bool:
    kind = kind_of(x)
    return (kind.weak and not kind.width) or mixed_of(x) is not None


def python_number(x: Any) -> Any:
    """What `x`, which may be a Python number, is where it is one."""
    mixed = mixed_of(x)
    return mixed.python_number(x) if mixed else x


def constants_of(x: Any) -> Constants | None:
    """What `x` may be where it is a Python number, if each of those is known now."""
    if mixed := mixed_of(x):
        return None if isinstance(mixed.python, Value) else mixed.python
    constant = known(x)
    wrapped = isinstance(x, Value) and not fits(constant, x.dtype)
    return None if constant is None or wrapped else (constant,)


def gathered(constants: Sequence[int | float], dtype: DType) -> Constants | None:
    """The constants once each, if they are few and a value of the type tells which one it is."""
    distinct = tuple({repr(c): c for c in constants}.values())
    converted = {float(cast_number(c, dtype)) for c in distinct}
    alone = len(distinct) == 1
    apart = len(converted) == len(distinct) <= MAX_CONSTANTS and not any(map(math.isnan, converted))
    return distinct if (alone or apart) and all(fits(c, dtype) for c in distinct) else None


def flag_of(x: Any) -> Op:
    """Whether `x` is a Python number."""
    mixed = mixed_of(x)
    return mixed.is_python if mixed else convert(may_be_python(x), bool_)
