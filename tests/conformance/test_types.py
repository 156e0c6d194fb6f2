"""Types, casts, promotion and the operators. The oracle is NumPy."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt

INTS = [rt.i8, rt.i16, rt.i32, rt.i64, rt.u8, rt.u16, rt.u32, rt.u64]
FLOATS = [rt.f16, rt.bf16, rt.f32, rt.f64]
DTYPES = [rt.bool_, *INTS, *FLOATS, rt.f8e4m3, rt.f8e5m2]
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def samples(dtype):
    """19 values, so that a vector's body and its tail both run."""
    if dtype is rt.bool_:
        return np.arange(19) % 3 == 0
    if dtype in INTS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, high, high - 1, low + 1, 0, 1, -1, 2, -2, 3, 4, -4, 7, 9, -9, 31, 64, 100, 5]
        return np.array([v if v >= low else v + high + 1 for v in values], dtype)
    values = [0, -0.0, 1, -1, 0.5, -2.75, 3.5, 7, -9, 100, 300, -200, 7e4, 3e9, -3e9, 1e20]
    with np.errstate(all="ignore"):
        return np.array([*values, math.inf, -math.inf, math.nan], np.float32).astype(dtype)


def assert_same(got, expected, what=""):
    assert got.dtype == expected.dtype, what
    if got.dtype.kind not in "biu":
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected, str(what))


def cast(x, dtype):
    """NumPy's cast, but that floats saturate to ints and NaN gives 0."""
    if x.dtype.kind not in "biu" and dtype in INTS:
        info = np.iinfo(dtype)
        clamped = [min(max(v, info.min), info.max) for v in x.astype(np.float64).tolist()]
        return np.array([0 if math.isnan(v) else int(v) for v in clamped], dtype)
    with np.errstate(all="ignore"):
        return (x.astype(np.float32) if x.dtype.kind not in "biu" and x.itemsize < 4 else x).astype(
            dtype
        )


@rt.kernel
def apply(functions, x, y, outs):
    i = rt.position()
    for function, out in zip(functions, outs, strict=True):
        result = function(x[i], y[i])
        assert result.dtype == out.dtype, f"{function} gives {result.dtype}, not {out.dtype}"
        out[i] = result


def check(on, x, y, cases):
    """`cases` maps a function of two elements to the array that it must give."""
    cases = {f: expected for f, expected in cases.items() if on.has(expected.dtype)}
    for start in range(0, len(cases), 6):  # a GPU binds only a few arrays at once
        functions = tuple(cases)[start : start + 6]
        outs = tuple(on.zeros(len(x), cases[f].dtype) for f in functions)
        apply.over(len(x))(functions, on.put(x), on.put(y), outs)
        for function, out in zip(functions, outs, strict=True):
            assert_same(out.numpy(), cases[function], (function, x.dtype, y.dtype))


def check_like_numpy(on, x, y, functions):
    with np.errstate(all="ignore"):
        check(on, x, y, {function: function(x, y) for function in functions})


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_type_casts_to_every_other_or_is_refused(on, source):
    @rt.kernel
    def uses(out):
        out[()] = source(out[()])

    if not on.has(source):
        with pytest.raises(rt.CompileError, match=source.name):
            on.result(uses.over(1))
        return
    x = samples(source)
    check(on, x, x, {(lambda v, _, to=to: to(v)): cast(x, to) for to in DTYPES})


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_int_operators_wrap_as_numpys_do(on, dtype):
    on.needs(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype)))
    names = "add sub mul floordiv mod and_ or_ xor lshift rshift lt le".split()
    others = [lambda a, b: -a, lambda a, b: ~a, lambda a, b: abs(a), lambda a, b: a**3]
    others += [lambda a, b: a ** (b & 7), lambda a, b: (a << 4) >> 4]
    check_like_numpy(on, x, y, [*(getattr(operator, name) for name in names), *others])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operators_give_ieee_values(on, dtype):
    on.needs(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype)))
    exact = [operator.add, operator.sub, operator.mul, np.minimum, np.maximum, np.copysign]
    check_like_numpy(on, x, y, [*exact, *COMPARISONS])


@settings(max_examples=12)
@given(data=st.data())
def test_mixed_types_promote_as_in_numpy(on, data):
    usable = [t for t in (rt.bool_, *INTS, rt.f16, rt.f32, rt.f64) if on.has(t)]
    a, b = data.draw(st.lists(st.sampled_from(usable), min_size=2, max_size=2, unique=True))
    if on.has(np.promote_types(a.dtype, b.dtype)):
        x, y = samples(a), np.roll(samples(b), data.draw(st.integers(0, 18)))
        weak = [lambda v, w: v + 3, lambda v, w: w * 0.5] if rt.bool_ not in (a, b) else []
        check_like_numpy(on, x, y, [operator.add, operator.mul, operator.lt, operator.eq, *weak])


def test_bf16_promotes_as_f16_does(on):
    on.needs(rt.bf16, rt.f16, rt.i8)
    x = np.array([1.5, -2], rt.bf16)
    check(on, x, np.float16([2, 3]), {operator.mul: np.float32([3, -6])})
    check(on, x, np.int8([2, 3]), {operator.mul: np.array([3, -6], rt.bf16)})


def test_division_floors_for_literals_arguments_and_elements(on):
    @rt.kernel
    def divides(a, b, x, f, out):
        literals = ((-9, 4), (9, -4), (-9, -4))
        for k, (p, q) in enumerate(literals):
            out[0, k, 0], out[0, k, 1] = p // q, p % q
            out[1, k, 0], out[1, k, 1] = a[k] // b[k], a[k] % b[k]
            out[2, k, 0], out[2, k, 1] = divmod(x[k, 0], x[k, 1])
        f[0], f[1], f[2] = f[0] % 2, -5.5 % 2, f[2] // 2

    f, x = np.float32([-5.5, 0, -5.5]), np.int32([[-9, 4], [9, -4], [-9, -4]])
    got = on.result(divides.over(1), (-9, 9, -9), (4, -4, -4), x, f, shape=(3, 3, 2))
    assert got.tolist() == [[[-3, 3], [-3, -3], [2, -1]]] * 3
    assert f.tolist() == [0.5, 0.5, -3]


def test_shifts_past_the_width_and_large_literals(on):
    x, y = np.full(19, -8, np.int32), np.full(19, 32, np.int32)
    shifts = {
        lambda v, n: v >> 1: -4,
        lambda v, n: (v + 9) << n: 0,
        lambda v, n: (v + 9) << 32: 0,
        lambda v, n: v >> 40: -1,
        lambda v, n: v >> (n + 8): -1,
    }
    check(on, x, y, {f: np.full(19, value, np.int32) for f, value in shifts.items()})
    x, y = np.full(19, 0x80000000, np.uint32), np.full(19, 4294967295, np.uint32)
    unsigned = {lambda v, w: v >> 4: 134217728, lambda v, w: w * 2654435761: 1640531535}
    check(on, x, y, {f: np.full(19, value, np.uint32) for f, value in unsigned.items()})


def test_narrow_ints_wrap_at_every_step(on):
    on.needs(rt.u8, rt.i8)
    cases = {lambda u, i: (u << 4) >> 4: np.uint8([7]), lambda u, i: (i << 4) >> 4: np.int8([-4])}
    check(on, np.uint8([167]), np.int8([12]), cases)


def test_a_literal_that_does_not_fit_is_refused(on):
    @rt.kernel
    def stores(out):
        out[()] = 2**40

    with pytest.raises(rt.CompileError, match="does not fit i32"):
        on.result(stores.over(1))


@pytest.mark.parametrize("dtype", [rt.f32, rt.f64], ids=str)
def test_a_python_float_keeps_the_type_that_it_meets_and_all_its_bits(on, dtype):
    @rt.kernel
    def tenths(x, argument):
        local = 0.1
        assert (x[0] * argument).dtype == dtype
        x[0], x[1], x[2] = x[0] * 0.1, x[1] * local, x[2] * argument

    on.needs(dtype)
    on.run(tenths.over(1), x := np.ones(3, dtype), 0.1)
    assert_same(x, np.full(3, 0.1, dtype))


def test_a_variable_has_one_type_where_paths_merge(on):
    @rt.kernel
    def clash(x, n):
        value = x[0] if n[0] > 0 else n[0]
        x[0] = value

    @rt.kernel
    def narrow_sum(x):
        total = 0.0
        for i in range(len(x)):
            total += x[i]
        x[0] = total

    with pytest.raises(rt.CompileError, match="f32 on one run-time path and i32 on another"):
        on.run(clash.over(1), np.float32([1]), np.int32([1]))
    on.run(narrow_sum.over(1), x := np.float32([2**24, 1, 1]))
    assert x[0] == 2**24  # the weak start became f32
    on.needs(rt.f16)
    with pytest.raises(rt.CompileError, match=r"rt\.f32\(0\)"):
        on.run(narrow_sum.over(1), np.float16([1]))


def test_faults_in_arithmetic_give_values(on):
    @rt.kernel
    def faults(n, f):
        n[0], n[1] = 7 // n[0], 7 % n[1]
        f[0], f[1], f[2], f[3] = 1.0 / f[0], math.sqrt(f[1]), 1.0 / 0, math.sqrt(-1)

    on.run(faults.over(1), n := np.int32([0, 0]), f := np.float32([0, -1, 0, 0]))
    assert n.tolist() == [0, 0]
    assert_same(f, np.float32([math.inf, math.nan, math.inf, math.nan]))


def test_a_negative_run_time_int_exponent_is_a_fault(on):
    @rt.kernel
    def raises(n):
        n[0] = 2 ** n[0]

    with pytest.raises(rt.KernelError, match="negative power -1"):
        on.run(raises.over(1), np.int32([-1]))


def test_bitcast_keeps_the_bits(on):
    x, y = samples(rt.f32)[:-1], samples(rt.u32)[:-1]
    cases = {
        lambda f, u: rt.bitcast(f, rt.u32): x.view(np.uint32),
        lambda f, u: rt.bitcast(u, np.int32): y.view(np.int32),
        lambda f, u: rt.bitcast(rt.bitcast(f, rt.i32) ^ -(2**31), rt.f32): -x,
    }
    check(on, x, y, cases)


def test_weak_ints_are_64_bit_unless_narrowing_is_allowed_and_safe(on):
    def scales(n, out):
        out[rt.position()] = (rt.position() + n) * 4 >> 8

    for kernel in (rt.kernel(scales), rt.kernel(narrow_weak=True)(scales)):
        assert on.result(kernel.over(2), 255, shape=2).tolist() == [3, 4]
        if on.wide:
            assert on.result(kernel.over(2), 2**32, shape=2).tolist() == [2**26] * 2
        else:
            with pytest.raises(rt.LaunchError, match="64-bit"):
                on.result(kernel.over(2), 2**32, shape=2)
