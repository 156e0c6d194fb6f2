"""Ints and floats whose arithmetic a launch list repeats.

None of them is an `int` or a `float`, which C code could read unseen. Each way out to a plain
number pins the value, so that the list serves no other.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rooftile.ir.types import DType, f32, f64, find_dtype, i64
from rooftile.runtime.symbolic.worksheet import (
    FLOAT,
    GREATEST,
    INT,
    LEAST,
    Step,
    Symbol,
    Worksheet,
)

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
_EXACT = 1 << 53  # a float holds every int up to here


def bits_of(number: float) -> int:
    bits: int = _WORD.unpack(_DOUBLE.pack(number))[0]
    return bits


def signed(number: int) -> int:
    """Its low 64 bits, as a word holds them."""
    return (number - LEAST) % (1 << 64) + LEAST


def value_of(x: Any) -> Any:
    """This call's value, with no guard."""
    return x.value if isinstance(x, Symbol) else x


def pinned(x: Any) -> Any:
    return x.pin() if isinstance(x, Symbol) else x


def whole(x: Any) -> Any:
    """As `operator.index`, but a Size stays one."""
    if type(x) is TypedNumber and type(x.number) is Size:
        return x.number
    return x if type(x) is Size else operator.index(x)


def _part(function: Callable[..., Any], kind: type, part: Callable[[Any], Any], *given: Any) -> Any:
    """A part of the result, as a word can hold it. A replay misses if the type is another."""
    return part(result) if type(result := function(*given)) is kind else None


def computed(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)`, for a pure function that a replay calls again."""
    try:
        result = function(*map(value_of, numbers))
    except Exception:  # the caller may catch it, and then depends on these very numbers
        return function(*map(pinned, numbers))
    sheet = next((x.sheet for x in numbers if isinstance(x, Symbol)), None)
    if sheet is None:
        return result

    def asked(function: Callable[..., Any], value: float) -> Any:
        is_float = type(value) is float
        word = sheet.word(
            bits_of(value) if is_float else int(value), varies=type(value) is not bool
        )
        sheet.ask(function, numbers, word, is_float)
        return Real(sheet, word, value) if is_float else Size(sheet, word)

    def part(get: Callable[[Any], Any]) -> Any:
        return asked(partial(_part, function, type(result), get), get(result))

    kind = result.dtype.kind if isinstance(result, np.generic) and find_dtype(result.dtype) else ""
    if type(result) is float or (type(result) is int and LEAST <= result <= GREATEST):
        return asked(function, result)
    if type(result) is bool or kind == "b":
        part(bool)
        return result
    if type(result) is complex or kind == "c":
        real, imag = part(lambda z: float(z.real)), part(lambda z: float(z.imag))
        return ComplexNumber(sheet, real, imag, result)
    if kind == "f" or (kind in ("i", "u") and result <= GREATEST):
        return TypedNumber(part(float if kind == "f" else int), result)
    return function(*map(pinned, numbers))


def _computed_if_numbers(function: Callable[..., Any], *operands: Any) -> Any:
    """Other operands, such as arrays or lists, get pinned values."""
    sheets = {x.sheet for x in operands if isinstance(x, Symbol)}
    numbers = all(isinstance(value_of(x), int | float | complex | np.number) for x in operands)
    if numbers and len(sheets) == 1:
        return computed(function, *operands)
    return function(*map(pinned, operands))


def _computing(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _computed_if_numbers(function, *(operands[::-1] if reflected else operands))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(pinned, operands))


_BINARY = {
    name: getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
} | {"divmod": divmod}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_UNARY = {name: getattr(operator, name) for name in ("neg", "pos", "abs", "invert")}
# Python insists on a plain result from these.
_ESCAPES: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (
        *(bool, int, float, complex, hash, repr, str, format, round),
        *(operator.index, math.floor, math.ceil, math.trunc),
    )
}


class SymbolicNumber(Symbol):
    """Arithmetic for which a subclass has no native step is done by Python in each replay."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pin(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return _computed_if_numbers(ufunc, *inputs)
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pinned, (self.pin(),)


for _name, _function in _ESCAPES.items():
    setattr(SymbolicNumber, f"__{_name}__", _pinning(_function))
for _name, _function in (_BINARY | _COMPARISONS | _UNARY).items():
    setattr(SymbolicNumber, f"__{_name}__", _computing(_function))
for _name, _function in _BINARY.items():
    setattr(SymbolicNumber, f"__r{_name}__", _computing(_function, reflected=True))


class Size(SymbolicNumber):
    """An int: `scale` times a word, plus `shift`. Comparing it with a constant bounds that word."""

    __slots__ = ("scale", "shift", "word")
    __hash__ = SymbolicNumber.__hash__

    def __init__(self, sheet: Worksheet, word: int, scale: int = 1, shift: int = 0) -> None:
        self.sheet, self.word, self.scale, self.shift = sheet, word, scale, shift
        self.value = scale * sheet.words[word] + shift

    def pin(self) -> int:
        sheet, word = self.sheet, self.word
        sheet.least[word] = sheet.greatest[word] = sheet.words[word]
        return int(self.value)

    def _at_most(self, limit: int, sign: int = 1) -> None:
        """Require that `sign * self <= limit`, as it is in this call."""
        sheet, word, scale = self.sheet, self.word, sign * self.scale
        room = limit - sign * self.shift
        if scale > 0:
            sheet.greatest[word] = min(sheet.greatest[word], room // scale)
        else:
            sheet.least[word] = max(sheet.least[word], -(room // -scale))

    def _is_below(self, limit: int) -> bool:
        if self.value < limit:
            self._at_most(limit - 1)
            return True
        self._at_most(-limit, -1)
        return False

    def _with(self, scale: int, shift: int) -> Any:
        sheet, word = self.sheet, self.word
        if scale and sheet.least[word] < sheet.greatest[word]:
            return Size(sheet, word, scale, shift)
        return scale * sheet.words[word] + shift

    def in_word(self) -> int:
        """A word that holds its low 64 bits."""
        sheet, word, shift = self.sheet, self.word, signed(self.shift)
        product = self.scale * sheet.words[word]
        fits = max(abs(self.scale), abs(product), abs(product + shift)) <= GREATEST
        if not fits or sheet.least[word] == sheet.greatest[word]:
            return word if self.scale == 1 and not shift else sheet.word_with(signed(self.pin()))
        if self.scale != 1:
            word = sheet.compute(Step.MULTIPLY, word, sheet.word_with(self.scale), product)
        if shift:
            word = sheet.compute(Step.ADD, word, sheet.word_with(shift), product + shift)
        return word

    def _is_small(self) -> bool:
        """Whether `in_word` holds all of it."""
        return LEAST <= self.shift <= GREATEST and LEAST <= self.value <= GREATEST

    def _as_argument(self) -> int:
        return 4 * self.in_word() + INT if self._is_small() else self.sheet.argument(self.pin())

    def _peer(self, other: Any) -> Any:
        """`other` as a plain int, or as a Size of the same list that still varies. Or None."""
        if type(other) is Size:
            return other._with(other.scale, other.shift) if other.sheet is self.sheet else None
        return int(other) if type(other) in (int, bool) else None

    def _step(self, step: Step, other: Any, function: Callable[[int, int], int]) -> Any:
        """For an `other` from `_peer`."""
        sheet, value = self.sheet, function(self.value, value_of(other))
        is_int = type(other) is int
        other_fits = LEAST <= other <= GREATEST if is_int else other._is_small()
        if not (other_fits and self._is_small() and LEAST <= value <= GREATEST):
            return function(self.pin(), pinned(other))
        right = sheet.word_with(other) if is_int else other.in_word()
        return Size(sheet, sheet.compute(step, self.in_word(), right, value))

    def _mixed(self, name: str, other: Any) -> Any:
        """With an operand that is no int."""
        if type(other) is float or type(other) is Real:
            return getattr(real(self), name)(other)
        if isinstance(other, TypedNumber):
            return NotImplemented
        return getattr(SymbolicNumber, name)(self, other)

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            return self._with(self.scale, self.shift + other)
        if (peer := self._peer(other)) is None:
            return self._mixed("__add__", other)
        if type(peer) is int:
            return self + peer
        if peer.word == self.word:
            return self._with(self.scale + peer.scale, self.shift + peer.shift)
        if type(own := self._with(self.scale, self.shift)) is int:
            return peer + own
        first, second = (self, peer) if self.word < peer.word else (peer, self)
        common = math.gcd(first.scale, second.scale) * (1 if first.scale > 0 else -1)
        left, right = (x._with(x.scale // common, 0) for x in (first, second))
        return left._step(Step.ADD, right, operator.add) * common + (self.shift + peer.shift)

    def __radd__(self, other: Any) -> Any:
        return self + other if type(other) is int else self._mixed("__radd__", other)

    def __neg__(self) -> Any:
        return self._with(-self.scale, -self.shift)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Any:
        return -self if self._is_below(0) else self

    def __sub__(self, other: Any) -> Any:
        peer = self._peer(other)
        return self._mixed("__sub__", other) if peer is None else self + -peer

    def __rsub__(self, other: Any) -> Any:
        return -self + other if type(other) is int else self._mixed("__rsub__", other)

    def __mul__(self, other: Any) -> Any:
        if (peer := self._peer(other)) is None:
            return self._mixed("__mul__", other)
        if type(peer) is int:
            return self._with(self.scale * peer, self.shift * peer)
        if type(own := self._with(self.scale, self.shift)) is int:
            return peer * own
        factor, parts = 1, []
        for x in (self, peer) if self.word < peer.word else (peer, self):
            factor *= (common := math.gcd(x.scale, x.shift))
            parts.append(x._with(x.scale // common, x.shift // common))
        return parts[0]._step(Step.MULTIPLY, parts[1], operator.mul) * factor

    def __rmul__(self, other: Any) -> Any:
        return self * other if type(other) is int else self._mixed("__rmul__", other)

    def _divided(self, step: Step, other: Any) -> Any:
        divides = step is Step.DIVIDE
        function = operator.floordiv if divides else operator.mod
        if (peer := self._peer(other)) is None or not peer > 0:
            return _computed_if_numbers(function, self, other)
        if type(peer) is not int:
            return self._step(step, peer, function)
        whole_part, rest = divmod(self.shift, peer)
        if self.scale % peer == 0:
            return self._with(self.scale // peer, whole_part) if divides else rest
        if type(reduced := self._with(self.scale, rest)) is int:
            return function(self.value, peer)
        return reduced._step(step, peer, function) + whole_part * divides

    def __floordiv__(self, other: Any) -> Any:
        return self._divided(Step.DIVIDE, other)

    def __mod__(self, other: Any) -> Any:
        return self._divided(Step.MODULO, other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def _as_size(self, number: int) -> Size:
        return Size(self.sheet, self.sheet.word_with(0), 1, number)

    def _dividing(self, step: Step, other: Any) -> Any:
        function = operator.floordiv if step is Step.DIVIDE else operator.mod
        if type(other) is not int or not self > 0:
            return _computed_if_numbers(function, other, self)
        return self._as_size(other)._step(step, self, function)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._dividing(Step.DIVIDE, other)

    def __rmod__(self, other: Any) -> Any:
        return self._dividing(Step.MODULO, other)

    def __truediv__(self, other: Any) -> Any:
        if type(other) in (int, Size) and max(abs(self.value), abs(value_of(other))) > _EXACT:
            return self.pin() / pinned(other)
        if type(other) in (int, Size):
            _ = -_EXACT <= self <= _EXACT, -_EXACT <= other <= _EXACT  # or it would round twice
            return real(self) / other
        return self._mixed("__truediv__", other)

    def __rtruediv__(self, other: Any) -> Any:
        if type(other) is int and not (abs(other) <= _EXACT and -_EXACT <= self <= _EXACT):
            return other / self.pin()
        return other / real(self) if type(other) is int else self._mixed("__rtruediv__", other)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if modulus is None and type(other) is int and 0 <= other <= 4:
            return math.prod([self] * other)
        return _computed_if_numbers(pow, self, other, *([] if modulus is None else [modulus]))

    def __lshift__(self, other: Any) -> Any:
        bits = pinned(other)
        return self * (1 << bits) if type(bits) is int else self.pin() << bits

    def __rshift__(self, other: Any) -> Any:
        bits = pinned(other)
        return self // (1 << bits) if type(bits) is int else self.pin() >> bits

    def __and__(self, other: Any) -> Any:
        mask = pinned(other)
        is_low_bits = type(mask) is int and mask >= 0 and not mask & (mask + 1)
        return self % (mask + 1) if is_low_bits else self.pin() & mask

    def __lt__(self, other: Any) -> Any:
        if type(other) is int:
            return self._is_below(other)
        return self._compared("lt", other)

    def __le__(self, other: Any) -> Any:
        return self._is_below(other + 1) if type(other) is int else self._compared("le", other)

    def __gt__(self, other: Any) -> Any:
        return not self._is_below(other + 1) if type(other) is int else self._compared("gt", other)

    def __ge__(self, other: Any) -> Any:
        return not self._is_below(other) if type(other) is int else self._compared("ge", other)

    def __eq__(self, other: Any) -> Any:
        if type(other) is int:
            return not self._is_below(other) and self._is_below(other + 1)
        return self._compared("eq", other)

    def __ne__(self, other: Any) -> Any:
        return not self == other if type(other) is int else self._compared("ne", other)

    def _compared(self, name: str, other: Any) -> Any:
        compare = _COMPARISONS[name]
        if (peer := self._peer(other)) is not None:
            return compare(self - peer, 0)
        if type(other) in (float, Real) and -_EXACT <= self <= _EXACT:
            return compare(real(self), other)
        if other is None or type(other) is str:
            return compare(self.value, other)
        return _computed_if_numbers(compare, self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def bit_length(self) -> int:
        size, bits = abs(self), int(self.value).bit_length()
        _ = (1 << bits) >> 1 <= size < 1 << bits
        return bits


def word_of(sheet: Worksheet, number: Any) -> int:
    """The word that holds an int or a Size."""
    return number.in_word() if type(number) is Size else sheet.word_with(number)


def maximum(a: Any, b: Any) -> Any:
    """Of two ints, with no guard on which it is."""
    a, b = (a, b) if type(a) is Size else (b, a)
    return a._step(Step.MAXIMUM, a._peer(b), max) if type(a) is Size else max(a, b)


def real(x: Any) -> Any:
    """As `float`, but a number that varies still does."""
    if type(x) is TypedNumber:
        x = x.number
    if type(x) is Size and x._is_small():
        word, value = x.in_word(), float(x.value)
        return Real(x.sheet, x.sheet.compute(Step.TO_FLOAT, word, word, bits_of(value)), value)
    return x if type(x) is Real else float(x)


def _arithmetic(step: Step, name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function, otherwise = _BINARY[name], getattr(SymbolicNumber, f"__{'r' * reflected}{name}__")

    def method(self: Real, other: Any) -> Any:
        if type(other) is TypedNumber:
            return NotImplemented
        if not self._takes(other):
            return otherwise(self, other)
        left, right = (real(other), self) if reflected else (self, real(other))
        if step is Step.FLOAT_DIVIDE and right == 0:
            raise ZeroDivisionError("float division by zero")
        value = function(value_of(left), value_of(right))
        return Real(self.sheet, self._step(step, left, right, bits_of(value)), value)

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: Real, other: Any) -> Any:
        if other is None or type(other) is str:
            return _COMPARISONS[name](self.value, other)
        if not self._takes(other) or (type(other) in (int, Size) and abs(other) > _EXACT):
            return _computed_if_numbers(_COMPARISONS[name], self, other)
        left, right = (real(other), self) if name in ("gt", "ge") else (self, real(other))
        if name not in ("eq", "ne") and self._holds(Step.FLOAT_LESS, left, right):
            return True
        if name in ("lt", "gt"):
            return False
        return self._holds(Step.FLOAT_EQUAL, left, right) != (name == "ne")

    return method


class Real(SymbolicNumber):
    """A Python float, whose bits a word holds."""

    __slots__ = ("word",)
    __hash__ = SymbolicNumber.__hash__

    def __init__(self, sheet: Worksheet, word: int, value: float) -> None:
        self.sheet, self.word, self.value = sheet, word, value

    def pin(self) -> float:
        sheet, word = self.sheet, self.word
        sheet.least[word] = sheet.greatest[word] = sheet.words[word]
        return float(self.value)

    def _as_argument(self) -> int:
        return 4 * self.word + FLOAT

    def _takes(self, other: Any) -> bool:
        kind = type(other)
        return kind in (int, float, bool) or (kind in (Size, Real) and other.sheet is self.sheet)

    def _step(self, step: Step, left: Any, right: Any, result: int) -> int:
        sheet = self.sheet
        a, b = (x.word if type(x) is Real else sheet.word_with(bits_of(x)) for x in (left, right))
        return sheet.compute(step, a, b, result)

    def _holds(self, step: Step, left: Any, right: Any) -> bool:
        compare = operator.lt if step is Step.FLOAT_LESS else operator.eq
        holds = compare(value_of(left), value_of(right))
        return bool(Size(self.sheet, self._step(step, left, right, int(holds))).pin())

    def rounded(self) -> Real:
        """To the nearest f32."""
        value = float(_single(self.value))
        return Real(self.sheet, self._step(Step.ROUND_TO_F32, self, self, bits_of(value)), value)

    def as_f32_word(self) -> int:
        return self._step(Step.BITS_OF_F32, self, self, int(_single(self.value).view(np.uint32)))

    __add__ = _arithmetic(Step.FLOAT_ADD, "add")
    __radd__ = _arithmetic(Step.FLOAT_ADD, "add", reflected=True)
    __sub__ = _arithmetic(Step.FLOAT_SUBTRACT, "sub")
    __rsub__ = _arithmetic(Step.FLOAT_SUBTRACT, "sub", reflected=True)
    __mul__ = _arithmetic(Step.FLOAT_MULTIPLY, "mul")
    __rmul__ = _arithmetic(Step.FLOAT_MULTIPLY, "mul", reflected=True)
    __truediv__ = _arithmetic(Step.FLOAT_DIVIDE, "truediv")
    __rtruediv__ = _arithmetic(Step.FLOAT_DIVIDE, "truediv", reflected=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, _COMPARISONS)

    def __neg__(self) -> Any:
        return self * -1.0 if self == self else -self.pin()

    def __abs__(self) -> Any:
        return -self if self < 0 else self if self > 0 else abs(self.pin())

    def __bool__(self) -> bool:
        return bool(self != 0)


def _single(value: float) -> np.float32:
    with np.errstate(all="ignore"):
        return np.float32(value)


def _typed_arithmetic(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function, otherwise = _BINARY[name], getattr(SymbolicNumber, f"__{'r' * reflected}{name}__")

    def method(self: TypedNumber, other: Any) -> Any:
        kind, dtype, now = type(self.value), self.dtype, value_of(other)
        alike = type(now) in (kind, int) or (type(now) is float and dtype != i64)
        if dtype not in (i64, f32, f64) or not alike or (dtype == i64 and name == "truediv"):
            return otherwise(self, other)
        operands = [self.number, _untyped(typed(other, find_dtype(dtype)))]
        left, right = operands[::-1] if reflected else operands
        if name == "truediv" and right == 0:
            return otherwise(self, other)
        result = function(left, right)
        if dtype == i64 and not LEAST <= result <= GREATEST:
            return otherwise(self, other)
        return typed(result, find_dtype(dtype))

    return method


def _untyped(x: Any) -> Any:
    return x.number if type(x) is TypedNumber else x.item()


class TypedNumber(SymbolicNumber):
    """One of NumPy's numbers. `number` is the same as an int or a float."""

    __slots__ = ("number",)

    def __init__(self, number: Size | Real, value: np.generic) -> None:
        self.sheet, self.number, self.value = number.sheet, number, value

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def pin(self) -> Any:
        self.number.pin()
        return self.value

    def __bool__(self) -> bool:
        return bool(self.number)

    def _as_argument(self) -> int:
        return self.sheet.argument(self.sheet.call(type(self.value), self.number))

    __add__, __sub__, __mul__, __truediv__ = map(
        _typed_arithmetic, ("add", "sub", "mul", "truediv")
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _typed_arithmetic(name, reflected=True) for name in ("add", "sub", "mul", "truediv")
    )


class ComplexNumber(SymbolicNumber):
    __slots__ = ("imag", "real")

    def __init__(self, sheet: Worksheet, real: Any, imag: Any, value: Any) -> None:
        self.sheet, self.real, self.imag, self.value = sheet, real, imag, value

    def pin(self) -> Any:
        _ = pinned(self.real), pinned(self.imag)
        return self.value

    def _as_argument(self) -> int:
        number = self.sheet.call(complex, self.real, self.imag)
        return self.sheet.argument(self.sheet.call(type(self.value), number))


def typed(x: Any, dtype: Any) -> Any:
    """`dtype(x)`, which varies if `x` does. `dtype` is a DType."""
    number = x.number if type(x) is TypedNumber else x
    if type(number) is Size and dtype.is_int and dtype.holds(number):
        return TypedNumber(number, dtype(x.value))
    if type(number) is Size and dtype.is_float and -_EXACT <= number <= _EXACT:
        number = real(number)
    if type(number) is not Real or not dtype.is_float:
        return dtype(pinned(x))
    if dtype is f32:
        number = number.rounded()
    elif dtype is not f64:
        number = computed(_Rounding(dtype), number)
    return TypedNumber(number, dtype(x.value))


class _Rounding:
    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __call__(self, number: float) -> float:
        return float(self._dtype(number))
