"""Element-wise ops, casts and fills. As in eager torch, each op rounds to its result's type."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

import rooftile as rt
from rooftile.ops._arguments import DType, computed_in, find_dtype
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need
from rooftile.torch.compiler.sizes import Extent, is_fixed
from rooftile.torch.compiler.terms import ElementTerm, Number, apply, requiring, where

Operand: TypeAlias = "Lazy | Number | Extent"


def _tensor(b: Lowerer, x: Operand, dtype: DType) -> Lazy:
    return x if isinstance(x, Lazy) else b.full((), x, dtype)


def _computed(
    b: Lowerer,
    function: Callable[..., ElementTerm],
    *operands: Operand,
    common: DType | None = None,
) -> Lazy:
    """The operands are brought to one type, by default the result's."""
    dtype = b.result.dtype
    common = common or dtype

    def element(*terms: ElementTerm) -> ElementTerm:
        return function(*[term.to(common).widened() for term in terms]).to(dtype)

    return b.map(element, *[_tensor(b, x, common) for x in operands])


def _fixed(*numbers: Any) -> None:
    need(all(isinstance(x, Number) for x in numbers), "a coefficient varies from call to call")


def _floats(function: Callable[..., ElementTerm]) -> Callable[..., Lazy]:
    """The rule of a function of one tensor and some constants."""

    def rule(b: Lowerer, x: Lazy, *constants: Number) -> Lazy:
        _fixed(*constants)
        need(b.result.dtype.is_float, "it is lowered only for floats")
        return _computed(b, lambda v: function(v, *constants), x)

    return rule


def _direct(function: Callable[..., ElementTerm]) -> Callable[..., Lazy]:
    return lambda b, *operands: _computed(b, function, *operands)


exp, log1p, tanh = (partial(apply, name) for name in ("exp", "log1p", "tanh"))


def greater(a: ElementTerm, b: ElementTerm | Number) -> ElementTerm:
    return a | b if a.dtype is rt.bool_ else apply("maximum", a, b)


def lesser(a: ElementTerm, b: ElementTerm | Number) -> ElementTerm:
    return a & b if a.dtype is rt.bool_ else apply("minimum", a, b)


def _softplus(v: ElementTerm, beta: Number = 1, threshold: Number = 20) -> ElementTerm:
    return where(v * beta > threshold, v, log1p(exp(v * beta)) / beta)


def _elu(
    v: ElementTerm, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1
) -> ElementTerm:
    return where(v > 0, v * scale, apply("expm1", v * input_scale) * (alpha * scale))


_OF_FLOATS: dict[str, Callable[..., ElementTerm]] = {
    **{
        name: partial(apply, name)
        for name in "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh erf erfc".split()
    },
    "log10": lambda v: apply("log", v) * (1 / math.log(10)),
    "reciprocal": lambda v: 1 / v,
    "sigmoid": lambda v: 1 / (1 + exp(-v)),
    "silu": lambda v: v / (1 + exp(-v)),
    "mish": lambda v: v * tanh(log1p(exp(v))),
    "softplus": _softplus,
    "elu": _elu,
    "leaky_relu": lambda v, slope=0.01: where(v > 0, v, v * slope),
    "hardsigmoid": lambda v: lesser(greater(v + 3, 0), 6) / 6,
    "hardswish": lambda v: v * lesser(greater(v + 3, 0), 6) / 6,
    "hardtanh": lambda v, least=-1, most=1: lesser(greater(v, least), most),
}
for _name, _function in _OF_FLOATS.items():
    lowers(_name)(_floats(_function))


def _rounded(name: str, v: ElementTerm) -> ElementTerm:
    return apply(name, v) if v.dtype.is_float else v


def _of_numbers(name: str, *operands: ElementTerm) -> ElementTerm:
    need(operands[0].dtype is not rt.bool_, "it is not lowered for bools")
    return apply(name, *operands)


def _of_bits(name: str, *operands: ElementTerm) -> ElementTerm:
    need(not operands[0].dtype.is_float, "floats have no bits to combine")
    return apply(name, *operands)


def _sign(v: ElementTerm) -> ElementTerm:
    return v if v.dtype is rt.bool_ else (v > 0).to(v.dtype) - (v < 0).to(v.dtype)


def _divisor(v: ElementTerm) -> ElementTerm:
    need(v.dtype is not rt.bool_, "it is not lowered for bools")
    return (
        v if v.dtype.is_float or (v.name == "constant" and v.number) else requiring(v.differs(0), v)
    )


def _rounds_apart(a: ElementTerm, b: ElementTerm) -> ElementTerm:
    """Whether rounding the quotient of two ints down, and towards zero, differ."""
    return apply("mod", a, b).differs(0) & ((a < 0) ^ (b < 0))


def _fmod(a: ElementTerm, b: ElementTerm) -> ElementTerm:
    if a.dtype.is_float:
        return apply("fmod", a, b)
    return apply("mod", a, _divisor(b)) - where(_rounds_apart(a, b), b, 0)


def _remainder(a: ElementTerm, b: ElementTerm) -> ElementTerm:
    """A zero has the sign of `a`, where NumPy's has that of `b`."""
    found = apply("mod", a, _divisor(b))
    return where(found.equals(0), apply("copysign", found, a), found) if a.dtype.is_float else found


_DIRECT: dict[str, Callable[..., ElementTerm]] = {
    "neg": partial(_of_numbers, "neg"),
    "abs": partial(_of_numbers, "abs"),
    "relu": lambda v: _of_numbers("maximum", v, 0),  # type: ignore[arg-type]
    "sign sgn": _sign,
    "floor": partial(_rounded, "floor"),
    "ceil": partial(_rounded, "ceil"),
    "trunc": partial(_rounded, "trunc"),
    "round": partial(_rounded, "rint"),
    "maximum max.other": greater,
    "minimum min.other": lesser,
    "atan2": partial(apply, "atan2"),
    "remainder.Tensor remainder.Scalar": _remainder,
    "fmod.Tensor fmod.Scalar": _fmod,
    "bitwise_and.Tensor bitwise_and.Scalar": partial(_of_bits, "and_"),
    "bitwise_or.Tensor bitwise_or.Scalar": partial(_of_bits, "or_"),
    "bitwise_xor.Tensor bitwise_xor.Scalar": partial(_of_bits, "xor"),
    "bitwise_not": partial(_of_bits, "invert"),
}
for _name, _function in _DIRECT.items():
    lowers(_name)(_direct(_function))


@lowers("gelu")
def _gelu(b: Lowerer, x: Lazy, *, approximate: str = "none") -> Lazy:
    need(x.dtype.is_float and approximate in ("none", "tanh"), "torch refuses these arguments")
    slope = -2 * math.sqrt(2 / math.pi)

    def element(v: ElementTerm) -> ElementTerm:
        if approximate == "tanh":  # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u))
            return v / (1 + exp(v * apply("fma", v * v, slope * 0.044715, slope)))
        return v * 0.5 * (1 + apply("erf", v * math.sqrt(0.5)))

    return _computed(b, element, x)


@lowers("add.Tensor add.Scalar")
def _add(b: Lowerer, x: Operand, y: Operand, alpha: Number = 1, *, sign: int = 1) -> Lazy:
    _fixed(alpha)
    need(b.result.dtype.is_float or not isinstance(alpha, float), "torch refuses this alpha")
    if b.result.dtype is rt.bool_:
        need(alpha == 1 and sign == 1, "it is not lowered for bools")
        return _computed(b, greater, x, y)
    if alpha == 1:
        return _computed(b, partial(apply, "add" if sign == 1 else "sub"), x, y)
    need(not b.result.dtype.is_narrow_float, "torch's rounding of alpha depends on the processor")
    if b.result.dtype.is_float:
        return _computed(b, lambda u, v: apply("fma", v, sign * alpha, u), x, y)
    return _computed(b, lambda u, v: u + v * (sign * alpha), x, y)


@lowers("sub.Tensor sub.Scalar")
def _sub(b: Lowerer, x: Operand, y: Operand, alpha: Number = 1) -> Lazy:
    is_bool = (isinstance(v, bool) or getattr(v, "dtype", None) is rt.bool_ for v in (x, y))
    need(not any(is_bool), "torch refuses to subtract bools")
    return _add(b, x, y, alpha, sign=-1)


@lowers("rsub.Tensor rsub.Scalar")
def _rsub(b: Lowerer, x: Operand, y: Operand, alpha: Number = 1) -> Lazy:
    return _sub(b, y, x, alpha)


def _scaled(b: Lowerer, name: str, x: Operand, y: Operand) -> Lazy:
    """A single factor or divisor is not rounded to a narrow type first."""
    dtype = b.result.dtype
    if dtype.is_narrow_float and not (isinstance(y, Lazy) and any(n != 1 for n in y.shape)):
        operands = _tensor(b, x, dtype), _tensor(b, y, rt.f32)
        return b.map(
            lambda u, v: apply(name, u.to(dtype).widened(), v.to(rt.f32)).to(dtype), *operands
        )
    return _computed(b, partial(apply, "and_" if dtype is rt.bool_ else name), x, y)


@lowers("mul.Tensor mul.Scalar")
def _mul(b: Lowerer, x: Operand, y: Operand) -> Lazy:
    return _scaled(b, "mul", x, y)


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def _div(b: Lowerer, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is None:
        return _scaled(b, "truediv", x, y)
    need(not b.result.dtype.is_narrow_float, "torch's rounding of the quotient varies")
    need(rounding_mode in ("floor", "trunc"), "torch refuses this rounding mode")

    def element(u: ElementTerm, v: ElementTerm) -> ElementTerm:
        if rounding_mode == "trunc" and u.dtype.is_float:
            return apply("trunc", u / v)
        down = apply("floordiv", u, _divisor(v))
        return down if rounding_mode == "floor" else down + _rounds_apart(u, v).to(u.dtype)

    return _computed(b, element, x, y)


lowers("floor_divide floor_divide.Scalar")(partial(_div, rounding_mode="floor"))

_POWERS: dict[float, Callable[[ElementTerm], ElementTerm]] = {
    0.5: partial(apply, "sqrt"),
    -0.5: partial(apply, "rsqrt"),
    -1: lambda v: 1 / v,
    -2: lambda v: 1 / (v * v),
}


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(b: Lowerer, x: Operand, y: Operand) -> Lazy:
    dtype = b.result.dtype
    if isinstance(y, Number) and y in (1, 2, 3) and dtype is not rt.bool_:
        return _computed(b, lambda v: reduce(ElementTerm.__mul__, [v] * int(y)), x)
    need(dtype.is_float, "only small constant powers of ints are lowered")
    if isinstance(y, Number) and y in _POWERS:
        need(dtype is not rt.f16, "torch has its own special cases for f16")
        return _computed(b, _POWERS[y], x)
    return _computed(b, partial(apply, "pow"), x, y)


def _clamp(b: Lowerer, x: Lazy, least: Operand | None = None, most: Operand | None = None) -> Lazy:
    given = [(f, bound) for f, bound in ((greater, least), (lesser, most)) if bound is not None]
    need(given and b.result.dtype is not rt.bool_, "torch refuses these arguments")
    need(all(bound == bound for _, bound in given), "a bound is NaN")

    def element(v: ElementTerm, *bounds: ElementTerm) -> ElementTerm:
        for (function, _), bound in zip(given, bounds, strict=True):
            v = function(v, bound)
        return v

    return _computed(b, element, x, *[bound for _, bound in given])


lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor")(_clamp)
lowers("clamp_max clamp_max.Tensor")(lambda b, x, most: _clamp(b, x, None, most))


def _add_product(name: str, b: Lowerer, *operands: Lazy, value: Number = 1) -> Lazy:
    _fixed(value)
    need(b.result.dtype.is_float, "it is lowered only for floats")
    return _computed(b, lambda x, y, z: x + apply(name, y * value, z), *operands)


lowers("addcmul")(partial(_add_product, "mul"))
lowers("addcdiv")(partial(_add_product, "truediv"))


def _compare(name: str, b: Lowerer, x: Operand, y: Operand) -> Lazy:
    traced = [a.meta["val"] if isinstance(a, torch.fx.Node) else a for a in b.node.args]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    common = find_dtype(elementwise_dtypes(*traced, type_promotion_kind=kind)[1])
    return _computed(b, partial(apply, name), x, y, common=rt.u8 if common is rt.bool_ else common)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    lowers(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _name))


def _logical(name: str, b: Lowerer, *operands: Lazy) -> Lazy:
    return _computed(b, partial(apply, name), *operands, common=rt.bool_)


for _name, _operation in {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}.items():
    lowers(f"logical_{_name}")(partial(_logical, _operation))


def _is_special(name: str, b: Lowerer, x: Lazy) -> Lazy:
    if not x.dtype.is_float:
        return b.full(x.shape, False, rt.bool_)
    return _computed(b, partial(apply, name), x, common=x.dtype)


lowers("isnan")(partial(_is_special, "isnan"))
lowers("isinf")(partial(_is_special, "isinf"))


@lowers("where.self")
def select(b: Lowerer, condition: Lazy, x: Operand, y: Operand) -> Lazy:
    need(condition.dtype is rt.bool_, "its condition is not of bools")
    dtype = b.result.dtype
    operands = condition, _tensor(b, x, dtype), _tensor(b, y, dtype)
    return b.map(lambda c, u, v: where(c, u.to(dtype), v.to(dtype)), *operands)


@lowers("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(b: Lowerer, x: Lazy, mask: Lazy, value: Operand) -> Lazy:
    need(not isinstance(value, Lazy) or value.dtype is x.dtype, "torch checks that its value fits")
    return select(b, mask, value, x)


def _triangle(keeps: str, b: Lowerer, x: Lazy, diagonal: Extent = 0) -> Lazy:
    above = b.count(x.shape[-2:], (-1, 1), -diagonal)
    return select(b, b.map(lambda v: apply(keeps, v, 0), above), x, 0)


lowers("tril")(partial(_triangle, "le"))
lowers("triu")(partial(_triangle, "ge"))


# Copies and fills. The result's form says all that their options do.


@lowers("clone _to_copy lift_fresh_copy prims.convert_element_type")
def _convert(b: Lowerer, x: Lazy, *_: Any, **__: Any) -> Lazy:
    return b.cast(x, b.result.dtype)


@lowers("copy")
def _copy(b: Lowerer, _: Lazy, source: Lazy, non_blocking: bool = False) -> Lazy:
    need(source.ndim <= len(b.result.shape), "its source has more axes than its target")
    return b.expand(b.cast(source, b.result.dtype), b.result.shape)


@lowers("fill.Tensor")
def _fill(b: Lowerer, x: Lazy, value: Lazy) -> Lazy:
    need(value.dtype is x.dtype, "torch checks that its value fits")
    return b.expand(value, b.result.shape)


def _filled(b: Lowerer, number: Number | Extent) -> Lazy:
    return b.full(b.result.shape, number, b.result.dtype)


lowers("zeros zeros_like new_zeros zero")(lambda b, *_, **__: _filled(b, 0))
lowers("ones ones_like new_ones")(lambda b, *_, **__: _filled(b, 1))
lowers("full full_like new_full scalar_tensor fill.Scalar")(lambda b, *a, **_: _filled(b, a[-1]))


@lowers("arange arange.start arange.start_step")
def _arange(b: Lowerer, *bounds: Number | Extent, **_: Any) -> Lazy:
    shape, dtype = b.result.shape, b.result.dtype
    bounds = tuple(int(x) if isinstance(x, bool) else x for x in bounds)
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    need(computed_in(dtype) is dtype, "torch's rounding of narrow steps depends on the processor")
    if not any(isinstance(x, float) for x in bounds):
        return b.cast(b.count(shape, (step,), start), dtype)
    need(dtype.is_float and is_fixed(x for x in bounds if not isinstance(x, float)), "mixed bounds")
    return b.map(lambda i: (i.to(rt.f64) * step + start).to(dtype), b.positions(shape, 0))
