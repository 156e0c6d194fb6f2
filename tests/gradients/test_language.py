"""The derivative of each part of the language."""

import cmath
import math

import mpmath
import numpy as np
import pytest
import scipy.special

import rooftile as rt
from tests.devices import DEVICES
from tests.gradients.checking import agrees_with_differences, gradients_of

RANDOM = np.random.default_rng(0)


@rt.kernel
def mapped(f, x, out):
    i = rt.position()
    out[i] = f(x[i])


def slopes(f, x, device="sim", weights=1):
    x = np.asarray(x)
    arguments = {"f": f, "x": x, "out": np.zeros_like(x)}
    weights = {"out": np.ones_like(x) * weights}
    return gradients_of(mapped.over(len(x)), arguments, weights, ["x"], device)["x"]


# The points include those where a function's own formula takes a special path.
ANYWHERE, POSITIVE, SMALL = [-30, -2.5, -1, 0, 0.3, 1, 45], [1e-3, 1, 2.5, 10, 100], [-0.9, 0, 0.5]
REAL = {
    **dict.fromkeys("exp expm1 sin cos tan tanh atan sinh cosh asinh".split(), ANYWHERE),
    **dict.fromkeys("log log2 log10 log1p sqrt cbrt".split(), POSITIVE),
    **dict.fromkeys("asin acos atanh erf erfc".split(), SMALL),
    "acosh": [1.01, 2, 1e9],
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_math_functions_have_their_true_slopes(name, dtype, tolerance):
    x = np.array(REAL[name], dtype)
    with mpmath.workdps(80):
        exact = (lambda v: mpmath.log(v, 2)) if name == "log2" else getattr(mpmath, name)
        want = [float(mpmath.diff(exact, mpmath.mpf(float(v)))) for v in x]
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    for f in (getattr(math, name), ufunc):
        got = slopes(rt.function(lambda v, f=f: f(v)), x)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=2e-38)


@pytest.mark.parametrize(
    ("f", "x", "want"),
    [
        (rt.exp2, [0, 3], [math.log(2), 8 * math.log(2)]),
        (rt.rsqrt, [4], [-1 / 16]),
        (rt.lgamma, [-2.3, 0.01, 1, 2, 50], scipy.special.digamma([-2.3, 0.01, 1, 2, 50])),
        (lambda v: abs(v), [-2, 0, 3], [-1, 0, 1]),
        (lambda v: rt.maximum(v, 1.0), [0, 1, 2], [0, 0.5, 1]),
        (lambda v: rt.minimum(v, 1.0), [0, 1, 2], [1, 0.5, 0]),
        (lambda v: rt.copysign(v, -1.0), [-2, 3], [1, -1]),
        (lambda v: rt.fma(v, v, v), [3], [7]),
        (lambda v: v**2.5, [0, 4], [0, 20]),
        (lambda v: v ** (v * 0), [0, 2], [0, 0]),
        (lambda v: 0.0**v, [2], [0]),
        (lambda v: 7 % v, [2, -2], [-3, 4]),
        (lambda v: np.fmod(7, v), [2, -2], [-3, 3]),
        (lambda v: np.modf(v)[0], [2, -2.5], [1, 1]),
        (lambda v: np.logaddexp(v, 1.0), [1], [0.5]),
        (lambda v: np.logaddexp(v, -np.inf), [1], [1]),
        (lambda v: np.hypot(v, 1.0), [0, 1, 1e200], [0, 0.5**0.5, 1]),
        (lambda v: np.hypot(v, 2 * v), [0, 1], [0, 5**0.5]),
        (lambda v: np.linalg.norm(np.array([3 * v, 4 * v])), [0, -2], [0, -5]),
        (lambda v: np.linalg.norm(np.array([3j * v, 4 * v])), [0, 2], [0, 5]),
        (lambda v: rt.atan2(v, 1e-200), [1e-200], [5e199]),
        (lambda v: rt.floor(v) + rt.rint(v) + v // 2 + np.sign(v), [0.3, 0], [0, 0]),
        (lambda v: v * int(v), [2.5], [2]),
        (lambda v: rt.f32(v) * 2 + rt.f16(v), [0.1], [3]),
        (lambda v: rt.bitcast(rt.bitcast(v, rt.i64), rt.f64) * v, [3], [6]),
        (lambda v: cmath.rect(2, v).imag, [0], [2]),
        (lambda v: np.linalg.det(np.array([[v, 2], [2, 4]])), [1], [4]),
    ],
)
def test_slopes_at_chosen_points(f, x, want):
    np.testing.assert_allclose(slopes(f, np.array(x, float)), want, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (np.exp, np.exp),
        (np.log, lambda z: 1 / z),
        (np.sqrt, lambda z: 0.5 / np.sqrt(z)),
        (lambda z: (z + 2) / (z * 1j - 3), lambda z: (-3 - 2j) / (z * 1j - 3) ** 2),
        (lambda z: z**-3, lambda z: -3 * z**-4.0),
        (lambda z: z**z, lambda z: z**z * (np.log(z) + 1)),
    ],
)
def test_a_complex_gradient_is_that_of_its_two_parts(f, slope):
    z, weight = np.array([1, 2j, 1 + 1j, -0.3 + 0.4j, 4, 0.5 - 3j]), 0.7 - 0.2j
    got = slopes(f, z, weights=weight)
    np.testing.assert_allclose(got, weight * np.conj(slope(z)), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "f",
    [
        lambda v: rt.where(v > 0, rt.sqrt(v), 0.0),
        lambda v: rt.sqrt(v) if v > 0 else 0 * v,
        lambda v: (lambda root: root * rt.exp(0 * v) if v > 0 else 0 * v)(rt.sqrt(v)),
        lambda v: rt.maximum(rt.sqrt(abs(v)) - 1.5, 0.0),
    ],
)
def test_an_untaken_branch_gives_no_nan(f, device):
    got = slopes(rt.function(f), np.float32([-1, 0, 4]), device)
    np.testing.assert_allclose(got, [0, 0, 0.25], rtol=1e-6)


def test_a_gradient_of_zero_stays_zero_through_an_infinite_slope():
    assert slopes(rt.sqrt, [0.0, 0.0], weights=[0, 1]).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda v: (v > 1) * rt.sqrt(v), 0),
        (lambda v: rt.exp(-(rt.sqrt(v * v) ** 2)), 0),
        (lambda v: 1 / (1 + rt.exp(-v)), -1000),
        (lambda v: rt.exp(-v * (v + np.inf)), 1),
    ],
)
def test_so_does_one_that_became_zero_on_the_way(f, x):
    assert slopes(f, [float(x)]) == 0


@rt.struct
class Body:
    place: rt.Tensor
    mass: rt.Tensor

    def pull(self, i, j):
        way = self.place[j, :3] - self.place[i, :3]
        return self.mass[j] * way / (way @ way + 0.1) ** 1.5


@rt.kernel
def attract(place, mass, out):
    i, bodies, total = rt.position(), Body(place, mass), np.zeros(3)
    for j in range(len(mass)):
        if j != i:
            total += bodies.pull(i, j)
    turn = np.outer(total, place[i, :3]) + 3 * np.eye(3)
    out[i] = np.linalg.solve(turn, np.cross(total, place[i, :3])) * np.linalg.inv(turn)[0]


@rt.kernel
def on_vectors(x, out):
    first = 4 * rt.position()
    inside = first + rt.vector(range(4)) < len(x)
    v = x.load(first, 4, mask=inside, fill=1.0)
    out.store(first, np.sinh(v) * v.prod() + v.max() + v[::-1], mask=inside)


@rt.kernel
def chosen_view(x, out):
    i = rt.position()
    row = x[i] if x[i, 0] > 0 else x[0]
    out[i] = row[1] * row[2] + (row[0], 2 * row[1], 1.0)[i % 3]


@rt.kernel
def in_place(place, velocity):
    i = rt.position()
    velocity[i, :2] += 0.1 * np.sin(place[i, :2])
    place[i, :2] += 0.1 * velocity[i, :2] ** 2


@pytest.mark.parametrize(
    ("launcher", "shapes", "written"),
    [
        (attract.over(5), {"place": (5, 3), "mass": 5, "out": (5, 3)}, ["out"]),
        (on_vectors.over(3), {"x": 10, "out": 10}, ["out"]),
        (chosen_view.over(9), {"x": (9, 3), "out": 9}, ["out"]),
        (in_place.over(9), {"place": (9, 2), "velocity": (9, 2)}, ["place", "velocity"]),
    ],
)
def test_structs_small_arrays_vectors_and_views(launcher, shapes, written):
    arguments = {name: RANDOM.normal(size=shape) for name, shape in shapes.items()}
    agrees_with_differences(launcher, arguments, written, "sim")


@pytest.mark.parametrize("device", DEVICES)
def test_the_gradients_of_a_narrow_float_are_summed_in_f32(device):
    @rt.kernel
    def spread(x, out):
        out[rt.position()] = x[0] * 3

    arguments = {"x": np.ones(1, rt.bf16), "out": np.zeros(4096, np.float32)}
    weights = {"out": np.ones(4096, np.float32)}
    assert gradients_of(spread.over(4096), arguments, weights, ["x"], device)["x"] == 3 * 4096


@rt.function
def norm(v):
    return rt.sqrt(v @ v)


@norm.gradient
def norm_gradient(v, gradient):
    length = norm(v)
    return gradient * v / length if length > 0 else 0 * v


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_may_have_its_own_gradient(device):
    @rt.kernel
    def lengths(x, out):
        i, total = rt.position(), 0.0
        for k in range(i + 1):
            total += norm(x[k, :2]) + norm(2 * x[k, :2])
        out[i] = total

    arguments = {"x": np.float32([[0, 0], [3, 4]]), "out": np.zeros(2, np.float32)}
    got = gradients_of(lengths.over(2), arguments, {"out": np.float32([1, 5])}, ["x"], device)
    np.testing.assert_allclose(got["x"], [[0, 0], [9, 12]], rtol=1e-6)


def test_a_gradient_takes_and_gives_the_shapes_of_arguments_and_results():
    @rt.function
    def rounded(pair, times, z, *, scale=1.0):
        return rt.rint(pair[0]) * times, (z * scale, rt.rint(pair[1]))

    @rounded.gradient
    def _(pair, times, z, gradient, *, scale=1.0):
        first, (turned, second) = gradient
        return (min(first * times, 5.0), second), None, 1j * turned, None

    def f(v):
        first, (z, second) = rounded((v, math.exp(v)), 7, complex(v, 2 * v), scale=v)
        return first + 10 * second + 100 * z.real

    assert slopes(f, [0.0]).tolist() == [5 + 10 + 200]


def test_a_gradient_covers_a_python_float_that_the_function_narrows_again():
    product = rt.function(lambda v, w: v * w)
    product.gradient(lambda v, w, gradient: (5 * gradient, 7 * gradient))
    assert slopes(lambda v: product(float(v), v + 1), np.float32([1])) == 12


def test_a_gradient_covers_dicts_constants_and_ints():
    @rt.function
    def parts(given):
        return {"sum": given["a"] + given["b"], "fixed": 0.5, "row": np.ones(2), "count": 3}

    @parts.gradient
    def _(given, gradient):
        total = gradient["fixed"] + gradient["row"].sum() + gradient["count"]
        return {"b": total, "a": 7 * gradient["sum"]}

    def f(v):
        made = parts({"a": v, "b": 10 * v})
        return made["sum"] + 2 * made["fixed"] + 4 * made["row"][1] + made["count"]

    assert slopes(f, [1.0]) == 7 + 10 * (2 + 4)


def test_a_gradient_that_is_given_or_changed_later_is_used():
    @rt.function
    def double(v):
        return 2 * v

    factor = [3]
    assert slopes(double, [1.0]) == 2
    double.gradient(lambda v, gradient: factor[0] * gradient)
    assert slopes(double, [1.0]) == 3
    factor[0] = 4
    assert slopes(double, [1.0]) == 4
    assert double(1.5) == 3
