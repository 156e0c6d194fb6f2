"""Inputs for matmul tests, and their oracle."""

import ml_dtypes
import numpy as np

import rooftile as rt


def random(shape, dtype, seed=0):
    generator = np.random.default_rng(seed)
    if np.dtype(dtype) == np.int8:
        return generator.integers(-128, 128, shape).astype(dtype)
    return generator.standard_normal(shape).astype(dtype)


def assert_product(result, a, b):
    """Within the rounding of the sum, and one more for the result's own type."""
    x, y = a.astype("f8"), b.astype("f8")
    exact, size = x @ y, np.abs(x) @ np.abs(y)
    assert result.shape == exact.shape
    if result.dtype.kind == "i":
        assert (result == exact).all()
        return
    summing = np.finfo("f8" if a.dtype == "f8" else "f4").eps * (2 + np.sqrt(a.shape[-1]))
    bound = summing * size + float(ml_dtypes.finfo(result.dtype).eps) * np.abs(exact)
    assert (np.abs(result.astype("f8") - exact) <= bound).all()


def surrounded(values, device, turned=False):
    """The values on a device, in the middle of an array of NaN (or, for ints, of 99)."""
    values = values.swapaxes(-1, -2) if turned else values
    *batches, rows, columns = values.shape
    frame = np.full((*batches, rows + 2, columns + 5), 99 if values.dtype.kind == "i" else np.nan)
    frame = frame.astype(values.dtype)
    frame[..., 1:-1, 2:-3] = values
    whole = rt.asarray(frame, device=device)
    inner = whole[..., 1:-1, 2:-3]
    order = [*range(len(batches)), len(batches) + 1, len(batches)]
    return whole, inner.transpose(*order) if turned else inner
