"""Casts of the narrow floats on the CPU, against NumPy and ml_dtypes."""

import numpy as np
import pytest

from rooftile.ir.passes.narrow_floats import lower_narrow_casts
from rooftile.ir.types import bf16, bool_, f8e4m3, f8e5m2, f16, f32, f64, find_dtype, i32
from tests.ir.test_math import elementwise, launch

each_narrow = pytest.mark.parametrize("narrow", [f16, bf16, f8e4m3, f8e5m2], ids=str)
each_target = pytest.mark.parametrize("native", [(), (f16,)], ids=["bare", "native_f16"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN


def cast(values, to, native=(), width=0):
    program = elementwise(lambda b, x: b.cast(x, to), [find_dtype(values.dtype)], to, width)
    lower_narrow_casts(program, native=frozenset(native))
    for op in program.body.walk():
        if op.kind == "cast" and (op.dtype.is_narrow_float or op.args[0].dtype.is_narrow_float):
            assert {op.dtype, op.args[0].dtype} in [{f32, dtype} for dtype in native]
    return launch(program, [values], width)


def every_value(narrow):
    return np.arange(1 << narrow.bits).astype(f"u{narrow.itemsize}").view(narrow.dtype)


def around_every_rounding_boundary(narrow, wide):
    values = every_value(narrow).astype(f64)
    ladder = np.unique(abs(values[np.isfinite(values)]))
    ladder = np.append(ladder, 2 * ladder[-1] - ladder[-2])  # the first value that overflows
    points = np.concatenate([ladder, (ladder[1:] + ladder[:-1]) / 2, [np.inf]]).astype(wide)
    random = np.frombuffer(np.random.default_rng(0).bytes(1 << 18), wide)
    least_nan = (np.array([np.inf], wide).view(f"u{wide.itemsize}") + 1).view(wide.dtype)
    near = [np.nextafter(points, np.inf), np.nextafter(points, 0)]
    points = np.concatenate([points, *near, random, least_nan])
    return np.concatenate([points, -points])


def assert_same(got, want):
    got, want = got.astype(f64), want.astype(f64)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@each_target
@each_narrow
def test_every_value_widens_exactly(narrow, native):
    values = every_value(narrow)
    assert_same(cast(values, f32, native), values.astype(f32))


@each_narrow
def test_an_f32_rounds_to_nearest_even(narrow):
    values = around_every_rounding_boundary(narrow, f32)
    assert_same(cast(values, narrow), values.astype(narrow))


@each_target
def test_an_f64_rounds_once_to_f16(native):
    values = around_every_rounding_boundary(f16, f64)
    assert_same(cast(values, f16, native), values.astype(f16))


@pytest.mark.parametrize("narrow", [bf16, f8e4m3, f8e5m2], ids=str)
def test_an_f64_reaches_the_other_types_by_way_of_f32(narrow):
    values = around_every_rounding_boundary(narrow, f64)
    assert_same(cast(values, narrow), values.astype(f32).astype(narrow))


def test_vectors_cast_between_narrow_floats_ints_and_bools():
    values, whole = every_value(f16), np.arange(-70_000, 70_000, dtype=np.int32)
    wide = values.astype(f64)
    assert_same(cast(values, f8e4m3, width=4), values.astype(f32).astype(f8e4m3))
    assert_same(cast(whole, bf16, width=4), whole.astype(f32).astype(bf16))
    assert_same(cast(values, i32, width=4), np.nan_to_num(wide).clip(*i32.bounds).astype(i32))
    assert_same(cast(values, bool_, width=4), wide != 0)
