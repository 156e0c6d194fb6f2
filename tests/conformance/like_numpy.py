"""Runs a function of small arrays in a kernel and in CPython, and compares all that it leaves."""

import numpy as np
import pytest

import rooftile as rt

UNITS, ROOM = 11, 160
KINDS = "biufc"
# Arrays and complex numbers are scalars before any back end sees them, so one runs most cases.
simulated = pytest.mark.parametrize("on", ["sim"], indirect=True)


@rt.function
def numbers_in(result):
    """Each array's or number's type and shape, then the parts of its elements."""
    if isinstance(result, tuple | list):
        return [x for part in result for x in numbers_in(part)]
    items = np.array([result])[0] if np.ndim(result) == 0 else np.array(result)
    shape, is_python = np.shape(items), not isinstance(result, np.generic | np.ndarray)
    heading = KINDS.index(items.dtype.kind), items.dtype.itemsize, is_python, *shape
    flat = items.flatten() if shape else [items]
    imaginary = [x.imag for x in flat] if items.dtype.kind == "c" else []
    return [*heading, *(x.real for x in flat), *imaginary]


@rt.function
def results(case, i, x, y, k):
    return [1, *numbers_in(case(x[i, :4, :4], y[i, :4, :4], k[i]))]


@rt.kernel
def each_unit(case, x, y, k, out):
    i = rt.position()
    numbers = results(case, i, x, y, k)
    held = rt.local(len(numbers), out.dtype)  # so that one bounds check serves all
    for j, number in enumerate(numbers):
        held[j] = number
    for j in range(len(numbers)):
        out[i, j] = held[j]


def inputs(dtype, seed=0):
    """Two 4×4 matrices with room around them, and an int from 0 to 2, for each unit."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    x = rng.normal(size=(2, UNITS, 5, 6, 2)) @ [1, 1j] * (1 if dtype.kind in "fc" else 5)
    x = (x if dtype.kind == "c" else x.real).astype(dtype)
    return x[0], x[1], rng.integers(0, 3, UNITS, np.int32)


def assert_like_numpy(on, case, given, tolerance=0):
    """`case(a, b, k)` takes views of two matrices and an int, and may change the views."""
    case, wide = rt.function(case), np.float64 if on.wide else np.float32
    ours, theirs = ([x.copy() for x in given] for _ in range(2))
    with np.errstate(all="ignore"):
        want = np.array([results(case, i, *theirs) for i in range(len(given[0]))], wide)
    got = on.result(each_unit.over(len(want)), case, *ours, shape=(len(want), ROOM), dtype=wide)
    assert not got[:, want.shape[1] :].any()
    pairs = [(got[:, : want.shape[1]], want), *zip(ours, theirs, strict=True)]
    for mine, expected in pairs:
        np.testing.assert_allclose(mine, expected, rtol=tolerance, atol=tolerance)
