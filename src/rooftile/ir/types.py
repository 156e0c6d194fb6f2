"""Element types, and the scalar and vector types of IR values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np


class DType:
    """An element type. Calling one casts, in a kernel and on the host alike."""

    __slots__ = (
        *("bits", "bounds", "dtype", "itemsize", "kind", "name", "part", "scalar"),
        *("is_complex", "is_float", "is_int", "is_narrow_float"),
    )

    cast: ClassVar[Callable[[Any, DType], Any]]  # set by the language, which knows traced values

    def __init__(self, name: str, kind: str, numpy_type: Any, part: DType | None = None) -> None:
        self.name = name
        self.kind = kind  # NumPy's letter: "b", "i", "u", "f" or "c"
        self.part: DType = part or self  # the type of `.real` and `.imag`
        self.dtype: np.dtype[Any] = np.dtype(numpy_type)  # under this name NumPy accepts a DType
        self.itemsize: int = self.dtype.itemsize
        self.bits: int = 8 * self.itemsize
        self.scalar = Type(self)
        self.is_float, self.is_int, self.is_complex = kind == "f", kind in "iu", kind == "c"
        # Whether the IR only stores and casts this type, and computes in f32.
        self.is_narrow_float = kind == "f" and self.bits < 32
        # The least and the greatest value of an int or bool type.
        least = -(1 << (self.bits - 1)) if kind == "i" else 0
        self.bounds: tuple[int, int] = least, 1 if kind == "b" else least + (1 << self.bits) - 1

    def holds(self, value: int) -> bool:
        return self.bounds[0] <= value <= self.bounds[1]

    def __call__(self, value: Any) -> Any:
        return DType.cast(value, self)

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, DType) and find_dtype(other) is self)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


class Type(NamedTuple):
    """A scalar (`width` 0), or a vector of `width` elements that one unit holds."""

    dtype: DType
    width: int = 0

    def of(self, dtype: DType) -> Type:
        """The same shape with other elements."""
        return Type(dtype, self.width) if self.width else dtype.scalar

    def __repr__(self) -> str:
        return f"{self.dtype.name}x{self.width}" if self.width else self.dtype.name


bool_ = DType("bool", "b", np.bool_)
i8 = DType("i8", "i", np.int8)
i16 = DType("i16", "i", np.int16)
i32 = DType("i32", "i", np.int32)
i64 = DType("i64", "i", np.int64)
u8 = DType("u8", "u", np.uint8)
u16 = DType("u16", "u", np.uint16)
u32 = DType("u32", "u", np.uint32)
u64 = DType("u64", "u", np.uint64)
f8e4m3 = DType("f8e4m3", "f", ml_dtypes.float8_e4m3fn)
f8e5m2 = DType("f8e5m2", "f", ml_dtypes.float8_e5m2)
f16 = DType("f16", "f", np.float16)
bf16 = DType("bf16", "f", ml_dtypes.bfloat16)
f32 = DType("f32", "f", np.float32)
f64 = DType("f64", "f", np.float64)
# The IR has no complex type: the language computes on the two parts.
complex64 = DType("complex64", "c", np.complex64, f32)
complex128 = DType("complex128", "c", np.complex128, f64)

DTYPES = (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f8e4m3, f8e5m2, f16, bf16, f32, f64)
ARRAY_DTYPES = (*DTYPES, complex64, complex128)
SIGNED = {t.bits: t for t in (i8, i16, i32, i64)}
UNSIGNED = {t.bits: t for t in (u8, u16, u32, u64)}

_PYTHON_NUMBERS = (bool, int, float, complex)
_BY_NAME = {name: t for t in ARRAY_DTYPES for name in (t.name, t.dtype.name)}
_BY_NUMPY = {t.dtype: t for t in ARRAY_DTYPES}


def find_dtype(given: Any) -> DType | None:
    """The DType for one of ours, NumPy's or torch's, or for its name. None if there is none."""
    if isinstance(given, DType):
        return given
    if isinstance(given, np.dtype):
        return _BY_NUMPY.get(given)
    if isinstance(given, str):
        return _BY_NAME.get(given)
    if isinstance(given, type) and (issubclass(given, np.number) or given in _PYTHON_NUMBERS):
        return _BY_NUMPY.get(np.dtype(given))
    if isinstance(given, type):
        return _BY_NAME.get(given.__name__)  # np.bool_, and the types of ml_dtypes
    if type(given).__module__ == "torch":
        return _BY_NAME.get(str(given).removeprefix("torch."))
    return None
