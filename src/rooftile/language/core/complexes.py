"""Run-time complex numbers. The IR has no such type, so each is a pair of floats."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, complex64, complex128, f32
from rooftile.language.core.trace import active, apparent_class
from rooftile.language.core.values import Paired, Value, convert, kind_of, loaded, to_op


class ComplexValue(Paired):
    """Its parts are of one float type, or both weak. `complex_math.py` has its arithmetic."""

    __slots__ = ("imag", "in_place", "real")
    __class__ = apparent_class
    __hash__ = None  # type: ignore[assignment]
    shape, ndim = (), 0

    def __init__(self, real: Any, imag: Any) -> None:
        self.real: Any = _at_run_time(real)
        self.imag: Any = _at_run_time(imag)
        self.in_place = False  # whether `+=` or `-=` gave it

    @property
    def dtype(self) -> DType:
        return complex_of(self.real.dtype)

    @property
    def weak(self) -> bool:
        return bool(self.real.weak)

    def astype(self, dtype: Any) -> Any:
        return Value.astype(self, dtype)  # type: ignore[arg-type]

    def __complex__(self) -> NoReturn:
        active().refuse(
            "this complex number is only known at run time, but plain Python needs it now. "
            "Decorate the function with @rt.function"
        )

    __bool__ = __float__ = __index__ = __complex__

    def __format__(self, spec: str) -> str:
        if spec and not spec.startswith("."):
            raise CompileError("a complex number's format has only a precision, as in {z:.3f}")
        text = f"{self.real:{spec}}{self.imag:+{spec}}j"
        return text if spec else f"({text})"

    def __repr__(self) -> str:
        return format(self)


def _at_run_time(part: Any) -> Value:
    return part if isinstance(part, Value) else Value(to_op(part), kind_of(part).weak)


def complex_of(part: DType) -> DType:
    return complex64 if part.bits <= f32.bits else complex128


def is_complex(x: Any) -> bool:
    return issubclass(type(x), (ComplexValue, complex, np.complexfloating))


def parts_of(x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of any number."""
    return (x.real, x.imag) if is_complex(x := loaded(x)) else (x, 0.0)


def to_complex(x: Any, part: DType, weak: bool = False) -> ComplexValue:
    return ComplexValue(*(Value(convert(p, part), weak) for p in parts_of(x)))
