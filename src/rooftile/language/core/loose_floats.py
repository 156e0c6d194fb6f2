"""The Python floats that `math` makes of f32s. They have an f64's range and an f32's precision.

Such a float remembers the formula that gave it, with the arithmetic that followed. Where it meets
an f32 again, the formula is computed in f32. Bounds on each step show where an overflow or
underflow could matter. Only those steps are tested, and a unit that fails a test redoes it in f64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.types import DType, f32, f64
from rooftile.language.core.trace import active
from rooftile.language.core.values import Beyond, Value, bits_of, convert, known

_GREATEST, _LEAST_NORMAL, _LEAST = float(np.finfo("f").max), 2.0**-126, 2.0**-149
_FAR = 2.0**1000  # stands for any greater bound, since inf would make NaNs of the others
_MAX_STEPS = 32
# Adding a greater constant would cost more digits than the function itself has lost.
_MAX_ADDEND = 16


class _Span(NamedTuple):
    """Bounds on a step's finite values. `least` is the least magnitude of one that is not zero."""

    low: float
    high: float
    least: float

    @property
    def most(self) -> float:
        return max(-self.low, self.high)

    @property
    def nearest(self) -> float:
        """How near to zero it can be."""
        return max(self.low, -self.high, 0)


def _span(values: Sequence[float], least: float) -> _Span:
    low, high = max(min(values), -_FAR), min(max(values), _FAR)
    return _Span(low, high, max(least, low, -high, 1 / _FAR))


def _exponential(name: str, x: _Span) -> _Span:
    values = [float(getattr(math, name)(min(max(bound, -690), 690))) for bound in x[:2]]
    return _span(values, x.least / 2 if name == "expm1" else 0)


def _span_of(name: str, x: _Span, y: _Span) -> _Span:
    match name:
        case "add":
            return _span([x.low + y.low, x.high + y.high], max(x.least, y.least) * 2.0**-26)
        case "sub":
            return _span_of("add", x, _span_of("neg", y, y))
        case "neg":
            return _span([-x.low, -x.high], x.least)
        case "abs" | "fabs":
            return _span([x.nearest, x.most], x.least)
        case "copysign":
            return _span([-x.most, x.most], x.least)
        case "mul":
            return _span([a * b for a in x[:2] for b in y[:2]], x.least * y.least)
        case "truediv":
            ends = [1 / y.low, 1 / y.high] if y.nearest else [-1 / y.least, 1 / y.least]
            return _span_of("mul", x, _span(ends, 1 / max(y.most, y.least)))
        case "exp" | "exp2" | "expm1":
            return _exponential(name, x)
        case "sqrt":
            return _span([math.sqrt(max(bound, 0)) for bound in x[:2]], math.sqrt(x.least))
        case "log" | "log2" | "log10" | "cos" | "acos":
            most = {"cos": 1, "acos": math.pi}.get(name, 1075)
            return _span([-most, most], 2.0**-40)
        case "sin" | "tanh" | "erf" | "atan" | "asin" | "log1p" | "tan":
            most = {"atan": 2, "asin": 2, "log1p": 745, "tan": 2.0**40}.get(name, 1)
            return _span([-most, most], min(x.least / 2, 2.0**-40))
        case "erfc":
            return _span([0, 2], 0)
        case "lgamma":
            return _span([-_FAR, _FAR], 2.0**-60)
        case "atan2":
            return _span([-math.pi, math.pi], 0)
    return _span([-_FAR, _FAR], 0)


# The steps that can give a result under the least normal f32 from operands that are exact.
_UNDERFLOWING = ("mul", "truediv", "exp", "exp2", "pow", "atan2", "erfc", "radians", "wide")
FUNCTIONS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "pow", "fabs", "copysign"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "tanh", "erf", "radians", "degrees"}
    | {"erfc", "lgamma"}
)


@dataclass(frozen=True, eq=False)
class Formula(Beyond):
    """A step. It is a `function` of earlier ones, or else a `number`: "narrow" or "wide"."""

    name: str
    span: _Span
    number: Any = None
    function: Callable[..., Any] | None = None
    operands: tuple[Formula, ...] = ()
    size: int = 1

    def convert(self, x: Value, dtype: DType) -> Op:
        b = active().builder
        op = bits_of(x)
        return b.cast(_evaluate(self, f32) if dtype.is_float and dtype.bits <= 32 else op, dtype)

    cast = convert

    def computed(self, dtype: DType, values: dict[Formula, Any]) -> Any:
        if self not in values:
            if self.function:
                value = self.function(*(step.computed(dtype, values) for step in self.operands))
            else:
                value = Value(convert(self.number, dtype))
            values[self] = value
        return values[self]


def _step(x: Any) -> Formula:
    if isinstance(x, Value) and isinstance(x.beyond, Formula):
        if x.beyond.size < _MAX_STEPS:
            return x.beyond
        x = Value(bits_of(x), True)  # or else each later step would compute all of this again
    if (constant := known(x)) is not None and abs(constant) < _FAR:
        return Formula("wide", _span([float(constant)], 0 if constant else 1), x)
    if isinstance(x, Value) and not x.weak and x.dtype.is_float and x.dtype.bits <= 32:
        return Formula("narrow", _span([-_GREATEST, _GREATEST], _LEAST), x)
    return Formula("wide", _span([-_FAR, _FAR], 0), x)


def _formula(name: str, function: Callable[..., Any], numbers: Sequence[Any]) -> Formula:
    steps = tuple(map(_step, numbers))
    span = _span_of(name, steps[0].span, steps[-1].span)
    return Formula(name, span, None, function, steps, 1 + sum(step.size for step in steps))


def is_loose(x: Any) -> bool:
    return isinstance(x, Value) and isinstance(x.beyond, Formula)


def call(name: str, function: Callable[..., Any], numbers: Sequence[Any]) -> Value:
    """One of FUNCTIONS, of f32s or of loose floats. `function` computes it in any one type."""
    formula = _formula(name, function, numbers)
    return Value(_evaluate(formula, f64), True, formula)


def extended(name: str, result: Any, *numbers: Any) -> Any:
    """The result of an operator, which is loose if an operand is and f32's precision will do."""
    if not (any(map(is_loose, numbers)) and result.weak and result.dtype is f64):
        return result
    others = [known(x) for x in numbers if not is_loose(x)]
    function: Callable[..., Any] | None = None
    if name in ("mul", "truediv", "neg", "abs"):
        function = getattr(operator, name)
    elif name in ("add", "sub") and all(c is not None and abs(c) <= _MAX_ADDEND for c in others):
        function = getattr(operator, name)
    elif name == "pow" and (exponent := known(numbers[1])) is not None:
        function, numbers = lambda base: base**exponent, numbers[:1]
    if function is None or result.shape:
        return result
    return Value(result.op, True, _formula(name, function, numbers))


def _doubts(
    step: Formula, values: dict[Formula, Any], huge_is_inf: bool, tiny_is_zero: bool
) -> list[Any]:
    """The tests that find a harmful overflow or underflow. The flags say which are harmless."""
    doubts, size = [], abs(values[step])
    if step.span.most > _GREATEST and not huge_is_inf:
        doubts.append(size == math.inf)
    if step.span.least < _LEAST_NORMAL and step.name in _UNDERFLOWING and not tiny_is_zero:
        tiny = size < _LEAST_NORMAL
        doubts.append(tiny & (step.number != 0) if step.name == "wide" else tiny)
    for place, operand in enumerate(step.operands):
        other, huge, tiny = step.operands[place - 1].span, False, False
        if step.name in ("add", "sub"):
            huge = huge_is_inf and other.most < 2.0**100
            tiny = tiny_is_zero or other.nearest > 2.0**-100
        elif step.name in ("neg", "abs", "fabs"):
            huge, tiny = huge_is_inf, tiny_is_zero
        elif step.name == "mul":
            huge, tiny = huge_is_inf and other.nearest >= 1, tiny_is_zero and other.most <= 4
        elif step.name == "truediv" and place:
            huge = tiny_is_zero and other.most <= 4
        elif step.name == "truediv":
            tiny = tiny_is_zero and other.nearest >= 1 / 4
        elif step.name in ("exp", "exp2", "cos", "erfc"):
            tiny = True
        elif step.name in ("log1p", "expm1", "sin", "tanh", "erf", "atan"):
            huge, tiny = step.name in ("tanh", "erf", "atan"), tiny_is_zero
        doubts += _doubts(operand, values, huge, tiny)
    return doubts


def _evaluate(formula: Formula, dtype: DType) -> Op:
    b = active().builder
    values: dict[Formula, Any] = {}
    quick = b.cast(formula.computed(f32, values).op, dtype)
    doubts = _doubts(formula, values, dtype is f32, dtype is f32)
    if not doubts or (doubt := reduce(operator.or_, doubts).op).constant is False:
        return quick
    result = Slot(dtype.scalar)
    b.set(result, quick)
    with b.inside(b.control("if", doubt, attr="rare").blocks[0]):
        b.set(result, b.cast(formula.computed(f64, {}).op, dtype))
    return b.get(result)
