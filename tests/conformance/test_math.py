"""Each math function is wired to the right code. tests/ir/test_math.py has the exact bounds."""

import math

import numpy as np
import pytest

import rooftile as rt

ULPS = 8  # above every bound of the CPU's and CUDA's


@rt.kernel
def table(functions, x, y, out):
    i = rt.position()
    for k, function in enumerate(functions):
        out[k, i] = function(x[i], y[i])


def unary(function):
    return lambda x, _: function(x)


def tabulate(on, functions, x, y, dtype=None):
    shape = len(functions), len(x)
    return on.result(
        table.over(len(x)), tuple(functions), x, y, shape=shape, dtype=dtype or x.dtype
    )


SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh erf erfc"
ORACLES = {
    **{unary(getattr(rt, name)): unary(getattr(math, name)) for name in SAME_NAME.split()},
    unary(rt.rsqrt): lambda x, y: x**-0.5,
    rt.atan2: math.atan2,
    lambda x, y: x**y: math.pow,
    lambda x, y: x / y: lambda x, y: x / y,
    lambda x, y: x % y: lambda x, y: x % y,
    lambda x, y: rt.fma(x, x, abs(y)): lambda x, y: x * x + abs(y),
}


@pytest.mark.parametrize("dtype", [rt.f16, rt.bf16, rt.f32, rt.f64], ids=str)
def test_math_functions_are_accurate(on, dtype):
    on.needs(dtype)
    random = np.random.default_rng(0)
    x, y = (random.uniform(*span, 67).astype(dtype) for span in ((0.01, 6), (-2, 2)))
    pairs = list(zip(x.astype(float), y.astype(float), strict=True))
    step = {rt.f16: 2**-10, rt.bf16: 2**-7, rt.f32: ULPS * 2**-23, rt.f64: ULPS * 2**-52}[dtype]
    for k, (got, oracle) in enumerate(
        zip(tabulate(on, ORACLES, x, y), ORACLES.values(), strict=True)
    ):
        expected = [oracle(*pair) for pair in pairs]
        gap = 2**-25 * (dtype is rt.f16)  # half of that between its subnormals, which erfc reaches
        np.testing.assert_allclose(got.astype(float), expected, step, gap, err_msg=f"row {k}")


@rt.function
def pythons(x, y):
    trigonometry = math.sin(x), math.atan(y), math.asin(x / 7), math.acos(y / 3), math.cosh(y)
    others = math.log10(x), math.log(x, 3), math.hypot(x, y), math.sinh(y), math.pow(x, y)
    whole = math.floor(y), math.ceil(y), math.trunc(float(y)), round(y), int(y), bool(int(y))
    return *trigonometry, *others, *whole, min(x, y), max(x, y, 1), abs(y), float(y) ** 2


def test_pythons_own_functions_work(on):
    @rt.kernel
    def calls(x, y, out):
        i = rt.position()
        for k, value in enumerate(pythons(x[i], y[i])):
            out[i, k] = value

    x, y = np.float32([0.25, 2, 5, 1.5]), np.float32([-1.5, 0.5, 2.5, -0.25])
    expected = np.array([pythons(*pair) for pair in zip(x, y, strict=True)])
    got = on.result(calls.over(4), x, y, shape=expected.shape, dtype=np.float32)
    np.testing.assert_allclose(got, expected, rtol=ULPS * 2**-23)


def test_rounding_and_choosing_are_exact(on):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 2.7, -2.7, 3e9, math.inf, -math.inf, math.nan])
    y = np.roll(x, 1)
    names = ["floor", "ceil", "trunc", "rint", "isnan", "isinf"]
    cases = {unary(getattr(rt, name)): getattr(np, name)(x) for name in names}
    cases |= {getattr(rt, n): getattr(np, n)(x, y) for n in ("minimum", "maximum", "copysign")}
    cases[lambda a, b: rt.where(a < b, a, 1)] = np.where(x < y, x, 1)
    np.testing.assert_array_equal(tabulate(on, cases, x, y), list(cases.values()))


@pytest.mark.parametrize("dtype", [rt.i8, rt.u16, rt.i32, rt.u32, rt.i64, rt.u64], ids=str)
def test_bit_functions_are_exact(on, dtype):
    on.needs(dtype)
    info = np.iinfo(dtype)
    x, y = np.random.default_rng(1).integers(info.min, info.max, (2, 19), dtype.dtype)
    x[:3], y[y == 0] = (0, 1, info.max), 1
    cases = {
        unary(rt.popcount): lambda a, b: (a % 2**info.bits).bit_count(),
        unary(rt.clz): lambda a, b: info.bits - (a % 2**info.bits).bit_length(),
        rt.mul_hi: lambda a, b: a * b >> info.bits,
        rt.cdiv: lambda a, b: -(-a // b),
    }
    expected = [list(map(oracle, x.tolist(), y.tolist())) for oracle in cases.values()]
    assert tabulate(on, cases, x, y).tolist() == expected


@rt.function
def gelu(v):
    return 0.5 * v * (1 + rt.tanh(0.7978845608 * (v + 0.044715 * v**3)))


def test_large_arguments_saturate(on):
    x = np.float32([100, 30, -30, -math.inf])
    got = tabulate(on, [unary(f) for f in (rt.tanh, gelu, rt.exp)], x, x)
    assert [got[0, 0], got[1, 1], got[1, 2], got[2, 3]] == [1, 30, 0, 0]


def test_fast_math_stays_close(on):
    @rt.kernel(fast_math=True)
    def fast(x, out):
        i = rt.position()
        out[i] = rt.exp(x[i]) / (1 + rt.log(x[i] + 1)) + rt.sin(x[i])

    x = np.linspace(0, 3, 40, dtype=np.float32)
    got = on.result(fast.over(40), x, shape=40, dtype=np.float32)
    np.testing.assert_allclose(got, np.exp(x) / (1 + np.log(x + 1)) + np.sin(x), rtol=1e-3)
