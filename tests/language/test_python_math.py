"""The functions of `math` that are made of others, beside CPython's, over the whole range."""

import math

import numpy as np
import pytest

import rooftile as rt

ULPS = 8  # as docs/language.md states
SPECIAL = [0.0, 1.0, 0.5, 1e8, 1 + 2**-20, 1 - 2**-20, math.inf, math.nan]
CALLS = {
    "log10": lambda x: math.log10(x),
    "log to a base": lambda x: math.log(x, 3),
    "asin": lambda x: math.asin(x),
    "acos": lambda x: math.acos(x),
    "atan": lambda x: math.atan(x),
    "sinh": lambda x: math.sinh(x),
    "cosh": lambda x: math.cosh(x),
    "asinh": lambda x: math.asinh(x),
    "acosh": lambda x: math.acosh(x),
    "atanh": lambda x: math.atanh(x),
    "cbrt": lambda x: math.cbrt(x),
    "hypot": lambda x: math.hypot(x, 3, x / 2),
    "dist": lambda x: math.dist((x, 1), (0, 5)),
    "fraction": lambda x: math.modf(x)[0],
    "whole": lambda x: math.modf(x)[1],
    "isclose": lambda x: math.isclose(x, 1, rel_tol=1e-3) + 2 * math.isclose(x, math.inf),
    "is near 0": lambda x: math.isclose(x, 0, abs_tol=0.25),
}


@rt.kernel
def applies(function, x, out):
    i = rt.position()
    out[i] = function(x[i])


def on_the_cpu(function, x):
    applies.over(len(x))(rt.function(function), x, out := np.zeros_like(x))
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CALLS)
def test_a_function_is_accurate_and_gives_ieee_values_where_python_raises(name, dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    wide = np.exp2(random.uniform(limits.minexp, limits.maxexp - 2, 500))
    sizes = np.concatenate([wide, random.uniform(0, 1, 300), random.uniform(1, 50, 300), SPECIAL])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    for argument, got in zip(x.tolist(), on_the_cpu(CALLS[name], x), strict=True):
        try:
            with np.errstate(over="ignore"):
                expected = dtype(CALLS[name](argument))
        except (ValueError, OverflowError):
            assert not np.isfinite(got), argument
            continue
        if np.isfinite(expected) and expected:
            assert abs(got - expected) <= ULPS * np.spacing(abs(expected)), argument
        else:
            assert repr(got) == repr(expected), argument


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 11), (np.float64, 23)])
def test_log10_and_cbrt_are_exact_at_exact_powers(dtype, count):
    powers = np.array([10**k for k in range(count)], dtype)
    assert on_the_cpu(CALLS["log10"], powers).tolist() == list(range(count))
    roots = np.arange(-200, 200, dtype=dtype)
    assert on_the_cpu(CALLS["cbrt"], roots**3).tolist() == roots.tolist()
