"""NumPy's and SciPy's twins of the functions of `math`, on numbers and on rows."""

import numpy as np
import pytest
from scipy import special

import rooftile as rt

OF_ONE = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh floor ceil trunc rint fabs isnan isinf isfinite radians degrees sign signbit"""
OF_TWO = "atan2 hypot copysign fmod pow float_power fmin fmax logaddexp heaviside"
UFUNCS = [getattr(np, name) for name in f"{OF_ONE} {OF_TWO}".split()]
UFUNCS += [special.erf, special.erfc, special.gammaln]
SIZES = [0, 1e-20, 0.3, 0.5, 1, 2.5, 7.25, 1e20, np.inf, np.nan]


@rt.kernel
def applies(ufunc, dtype, x, y, out):
    i = rt.position()
    number = ufunc(*(x[i, 0], y[i, 0])[: ufunc.nin])
    row = ufunc(*(x[i, 1:2], y[i, 1:2])[: ufunc.nin])
    assert number.dtype == row.dtype == dtype
    out[i, 0], out[i, 1:2] = number, row


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_it_has_numpys_type_and_values(ufunc, dtype):
    numbers = np.array([sign * size for size in SIZES for sign in (1, -1)], dtype)
    x, y = (np.stack([grid.ravel()] * 2, axis=1) for grid in np.meshgrid(numbers, numbers))
    with np.errstate(all="ignore"):
        want = ufunc(*(x, y)[: ufunc.nin])
    out = rt.zeros(want.shape, want.dtype, "sim")
    applies.over(len(x))(ufunc, want.dtype, rt.asarray(x, "sim"), rt.asarray(y, "sim"), out)
    limits = np.finfo(dtype)
    # Near the zeros of lgamma, docs/math.md gives the error of a result of 16.
    near_zeros = (ufunc is special.gammaln) & (x > -32) & (x < -0.5)
    least = np.where(near_zeros, 4.5 * np.spacing(dtype(16)), limits.tiny)
    assert np.isclose(out.numpy(), want, rtol=8 * limits.eps, atol=least, equal_nan=True).all()
