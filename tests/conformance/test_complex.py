"""Complex arrays and numbers mean what they mean in NumPy and CPython."""

import cmath
import itertools

import numpy as np
import pytest

import rooftile as rt
from tests.conformance.like_numpy import assert_like_numpy, inputs, simulated

CASES, WIDE = [], []
each_type = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def case(kind):
    return lambda function: kind.append(function) or function


@case(CASES)
def arithmetic(a, b, k):
    z, w, x = a[0, 0], b[0, 0], b[1, 1].real
    mixed = z + 1, 2.5 - z, z * x, x / z, 1j * x, x + 2j, z / 2, z == w, z != 0, z * z == z**2
    return z + w, z - w, z * w, z / w, -z, +z, z**3, z**-2, z**0, z**w, 2**z, z**0.5, mixed


@case(CASES)
def parts_and_functions(a, b, k):
    z, x = a[0, 0], a[0, 1].imag
    parts = z.real, z.imag, z.conjugate(), np.conj(z), np.real(z), np.imag(z), x.real, x.imag
    functions = abs(z), np.abs(z), np.exp(z), np.exp(1j * x), np.sqrt(z), np.log(z), np.angle(z)
    return parts, functions, np.complex64(x), z.astype(np.complex64), np.isnan(z), bool(z)


@case(CASES)
def loops_and_branches_carry_them(a, b, k):
    z, total, c = 0j, 0, a[0, 0] / 2
    for j in range(k + 1):
        z = z * z + c
        total += b[j, 0]
        if abs(z) > 1:
            break
    return z + c, total + c, a[1, 1] if k else -c, (c, z + c, b[0, 0])[k]


@case(CASES)
def stores_and_updates(a, b, k):
    a[0, 0], a[0, 1], a[0, 2] = b[0, 0], 2, b[0, 1].real
    a[1, k] += b[1, 1]
    a[1, 3] *= 1j
    a[2, :3] -= b[2, :3]
    a[3] = 1 - 2j
    b.real[0, k] = 4
    b[1, :2].imag[:] = b[2, :2].real
    return a.imag[2, :2]


@case(CASES)
def small_arrays_of_them(a, b, k):
    v, m = a[0, :2], b[:2, :2] + 3 * np.eye(2, dtype=np.float32)
    total = np.zeros(2, np.complex64)
    for j in range(k):
        total += a[j, :2]
        v = m @ v
    total.imag[0] = 1
    algebra = np.vdot(v, v), np.linalg.norm(v), np.linalg.det(m), np.linalg.inv(m), m.conj().T
    return v, total, abs(v), np.exp(a[1, :2]), np.array([v[0], v[1].real]), a.sum(), algebra


@case(WIDE)
def pythons_own(a, b, k):
    z, x = complex(a[0, 0]), float(b[0, 0].real)
    made = complex(x, k), complex(x), x + 1j, int(k) * 2j, z / complex(b[1, 1]), z * a[1, 1]
    of_cmath = cmath.exp(z), cmath.sqrt(x), cmath.log(z), cmath.polar(z), cmath.rect(x, 2)
    return made, of_cmath, abs(z), z.real, np.exp(z), a[0, 0] * k, 1j * k, z * np.float64(x)


@simulated
@each_type
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_is_numpys_but_for_rounding(on, function, dtype):
    assert_like_numpy(on, function, inputs(dtype), 100 * np.finfo(dtype).eps)


def phasor(a, b, k):
    z = a[0, 0]
    for j in range(k):
        z = z * b[j, 0] / a[1, 1].conjugate()
    a[2, k] += np.exp(z / abs(z))
    return z


@each_type
def test_every_device_has_them(on, dtype):
    on.needs(np.finfo(dtype).dtype)
    assert_like_numpy(on, phasor, inputs(dtype), 100 * np.finfo(dtype).eps)


@simulated
@pytest.mark.parametrize("function", WIDE, ids=lambda function: function.__name__)
def test_python_numbers_are_64_bit(on, function):
    assert_like_numpy(on, function, inputs(np.complex64), 1e-6)


@rt.kernel
def tabulate(function, z, w, out):
    i = rt.position()
    out[i] = function(z[i], w[i])


@simulated
@each_type
@pytest.mark.parametrize(
    "name", ["absolute", "exp", "sqrt", "log", "divide", "isnan", "isinf", "isfinite"]
)
def test_extremes_and_special_values_are_numpys(on, name, dtype):
    info, ufunc = np.finfo(dtype), getattr(np, name)
    sizes = [0, info.tiny * 8, 1e-5, 1, 1.5, np.log(info.max) + 0.3, info.max / 4, np.inf, np.nan]
    parts = itertools.product([sign * size for size in sizes for sign in (1, -1)], repeat=2)
    z = np.array([complex(*pair) for pair in parts], dtype)
    w = np.random.default_rng(0).permutation(z)
    function = ufunc if ufunc.nin == 2 else lambda z, _: ufunc(z)
    got = on.result(tabulate.over(len(z)), function, z, w, shape=len(z), dtype=dtype)
    with np.errstate(all="ignore"):
        want = function(z, w).astype(dtype)
        size = np.nan_to_num(np.maximum(abs(want.real), abs(want.imag)), posinf=0)
        for mine, theirs in ((got.real, want.real), (got.imag, want.imag)):
            close = abs(mine - theirs) <= 8 * info.eps * size + info.tiny
            close |= (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
            close |= np.isclose(mine, theirs, rtol=8 * info.eps, atol=0)
            assert close.all(), (z[~close], w[~close], got[~close], want[~close])


@rt.kernel
def scale(z, by, typed: np.complex64, out):
    row, column = rt.position()
    out[row, column] = z[row, column] * by + typed


@each_type
@pytest.mark.parametrize("by", [2j, np.complex64(1 - 1j)])
def test_arguments_may_be_strided_views_and_numbers(on, dtype, by):
    on.needs(np.finfo(dtype).dtype)
    z = (np.arange(24) * (1 + 2j)).astype(dtype).reshape(4, 6)
    out = on.zeros((3, 8), dtype)
    scale.over((3, 4))(on.put(z).T[::-2], by, 1, out[:, ::2])
    np.testing.assert_array_equal(out.numpy()[:, ::2], z.T[::-2] * by + 1)
    assert not out.numpy()[:, 1::2].any()


def test_units_may_share_a_sum(on):
    @rt.kernel
    def scatter(z, bins, sums):
        i = rt.position()
        sums[bins[i]] += z[i]
        sums[3] -= z[i]

    z, bins = (np.arange(300) * (1 - 2j)).astype(np.complex64), np.arange(300, dtype=np.int32) % 3
    got = on.result(scatter.over(300), z, bins, shape=4, dtype=np.complex64)
    assert got.tolist() == [*(z[bins == k].sum() for k in range(3)), -z.sum()]


def test_shared_and_local_arrays_hold_them(on):
    @rt.kernel
    def reverse(z, out):
        unit, tile, own = rt.unit_pos(), rt.shared(32, np.complex64), rt.local(2, z.dtype)
        own[:] = z[unit]
        tile[unit] = own[1]
        rt.sync_cube()
        out[unit] = tile[31 - unit]

    z = (np.arange(32) * (1 + 3j)).astype(np.complex64)
    assert (on.result(reverse[1, 32], z, shape=32, dtype=z.dtype) == z[::-1]).all()


def test_a_unit_may_rewrite_its_own_element(on):
    @rt.kernel
    def square(z):
        z[rt.position()] *= z[rt.position()]

    z = (np.arange(12).reshape(3, 4) * (1 + 3j)).astype(np.complex64)
    on.run(square.over(z.shape), got := z.copy())
    assert (got == z * z).all()
