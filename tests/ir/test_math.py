"""The math functions on the CPU, against wider arithmetic and the bounds in docs/math.md."""

import itertools
import math
import re
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Program
from rooftile.ir.ops import OPS
from rooftile.ir.passes.math.lowering import FLOORED, FORMULAS, lower_math
from rooftile.ir.types import f32, f64, find_dtype, i32
from rooftile.ir.verifier import verify
from rooftile.runtime.registry import device

MANUAL = (Path(__file__).parents[2] / "docs" / "math.md").read_text(encoding="utf-8")
BOUNDS = {
    name: {f32: float(single), f64: float(double)}
    for name, single, double in re.findall(r"\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", MANUAL)
}
EXACT = ["fmod", "mod", "floordiv"]
COUNT = 20_000
LGAMMA_ZEROS = 32

each_float = pytest.mark.parametrize("dtype", [f32, f64], ids=str)
each_fma = pytest.mark.parametrize("fma", [True, False], ids=["fma", "no_fma"])


@pytest.fixture(autouse=True)
def _quiet_float_faults():
    with np.errstate(all="ignore"):
        yield


def elementwise(formula, inputs, output, width=0, fast_math=False):
    """A program in which each unit applies `formula(builder, *values)` to its own elements."""
    buffers = [
        Buffer("x", "global", dtype, unit_strides=(True,), alignment=dtype.itemsize)
        for dtype in (*inputs, output)
    ]
    program = Program("elementwise", buffers, over_rank=1, fast_math=fast_math)
    b = Builder(program)
    offset = b.apply("mul", b.leaf("position", 0), b.index(width or 1))
    b.store(buffers[-1], offset, formula(b, *[b.load(x, offset, width) for x in buffers[:-1]]))
    return program


def launch(program, arrays, width=0, on="cpu"):
    verify(program)
    count = len(arrays[0])
    units = -(-count // (width or 1))
    padded = [np.resize(array, units * (width or 1)) for array in arrays]
    out = np.empty(len(padded[0]), program.params[-1].dtype)
    device(on)._load(program)((units,), *padded, out)
    return out[:count]


def calling(name, dtype, **options):
    inputs = [dtype] * OPS[name].arity
    return elementwise(lambda b, *args: b.apply(name, *args), inputs, dtype, **options)


def compute(name, *arrays, fma=True, width=0, fast_math=False):
    program = calling(name, find_dtype(arrays[0].dtype), width=width, fast_math=fast_math)
    lower_math(program, native=frozenset(), fma=fma)
    return launch(program, arrays, width)


def lgamma_by_mpmath(x):
    if math.isinf(x) or (x <= 0 and x == round(x)):
        return math.inf
    return x if math.isnan(x) else mpmath.re(mpmath.loggamma(x))


BY_MPMATH = {
    "erf": lambda x: mpmath.erf(np.clip(x, -10, 10).item()),
    "erfc": lambda x: x if math.isnan(x) else 0 if x > 30 else mpmath.erfc(max(x, -30)),
    "lgamma": lgamma_by_mpmath,
}


def exact(name, *arrays):
    """The function in a wider type. For the remainders, NumPy's result is the definition."""
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant <= np.finfo(arrays[0].dtype).nmant:
        pytest.skip("this platform's long double is no wider than a double")
    if name in EXACT:
        return OPS[name].evaluate(*arrays).astype(wide)
    if name in BY_MPMATH and wide is np.longdouble:
        with mpmath.workdps(25):
            values = np.array([wide(str(BY_MPMATH[name](x))) for x in arrays[0].tolist()])
        return np.copysign(values, arrays[0]) if name == "erf" else values
    return OPS[name].evaluate(*[array.astype(wide) for array in arrays])


def ulps(got, want):
    """Each error. A zero, an infinity or a NaN is either right or infinitely wrong."""
    info, rounded = np.finfo(got.dtype), want.astype(got.dtype)
    exponent = np.maximum(np.frexp(want)[1] - 1, info.minexp) - info.nmant
    error = abs(got - want) / np.ldexp(np.ones_like(want), exponent)
    error = np.where(np.isfinite(rounded) & (want != 0), error, np.where(got == rounded, 0, np.inf))
    error = np.where((np.signbit(got) == np.signbit(want)) & ~np.isnan(got), error, np.inf)
    return np.where(np.isnan(want), np.where(np.isnan(got), 0, np.inf), error)


def assert_within(bound, got, want, arrays):
    errors = ulps(got, want)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{[a[worst] for a in arrays]}: {got[worst]}, not {want[worst]}"


def specials(dtype):
    info = np.finfo(dtype.dtype)
    edges = [info.smallest_subnormal, info.tiny, info.max, 1 + info.eps, 1 - info.epsneg]
    values = np.array([0, 0.5, 1, 2, 2.5, 3, 100, 2 / info.eps - 1, np.inf, np.nan, *edges], dtype)
    return np.concatenate([values, -values])


def spread(dtype, rng, count):
    """Random bits, so every exponent; then denormals; then values of everyday size."""
    info = np.finfo(dtype.dtype)
    bits = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    denormals = info.tiny * 2 ** rng.uniform(-info.nmant, 1, count // 10)
    scales = (0.3, 3, info.maxexp / 2)
    parts = [bits, denormals, *[rng.normal(0, scale, count) for scale in scales]]
    return np.concatenate(parts, dtype=dtype.dtype)


def hard_points(dtype):
    """The neighbours of where a formula changes its case, or its result is near 0 or overflow."""
    info = np.finfo(dtype.dtype)
    steps = np.arange(info.minexp - info.nmant - 2, info.maxexp + 2, 0.5)
    turns = np.concatenate([np.arange(1, 700), np.geomspace(700, 2**41, 700).round()]) * np.pi / 2
    nearest_to_a_turn = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    points = np.concatenate([steps, steps * np.log(2), 2**steps, turns, nearest_to_a_turn])
    points = points.astype(dtype)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


@cache
def cases(name, dtype):
    """Arguments, and the exact results."""
    rng, info = np.random.default_rng(0), np.finfo(dtype.dtype)
    if name in BY_MPMATH and dtype is f64:  # mpmath is slow
        parts = [[specials(dtype)], [spread(dtype, rng, 600)], [rng.uniform(0, 28, 600)]]
    elif OPS[name].arity == 1:
        parts = [[specials(dtype)], [spread(dtype, rng, COUNT)], [hard_points(dtype)]]
    else:
        parts = [list(zip(*itertools.product(specials(dtype), repeat=2), strict=True))]
        parts.append([spread(dtype, rng, COUNT), spread(dtype, rng, COUNT)])
        x = 2 ** (rng.uniform(-1, 1, COUNT) ** 3)
        whole = np.rint(2 ** rng.uniform(0, info.nmant + 2, COUNT))
        if name == "pow":  # results near the ends of the range magnify the logarithm's error
            parts.append([x, rng.uniform(-1.2, 1.1, COUNT) * info.maxexp / np.log2(x)])
            parts.append([-x, whole])
        else:  # quotients next to an integer
            parts.append([x.astype(dtype) * whole, x])
    arrays = [np.concatenate(column, dtype=dtype.dtype) for column in zip(*parts, strict=True)]
    if name == "lgamma":  # whose zeros between these have a test of their own
        arrays = [arrays[0][~((arrays[0] > -LGAMMA_ZEROS) & (arrays[0] < -0.5))]]
    return arrays, exact(name, *arrays)


def test_the_manual_bounds_every_function():
    assert {*BOUNDS, *EXACT} == {*FORMULAS, *FLOORED}


@each_fma
@each_float
@pytest.mark.parametrize("name", BOUNDS)
def test_a_function_keeps_its_bound_over_the_whole_range(name, dtype, fma):
    arrays, want = cases(name, dtype)
    assert_within(BOUNDS[name][dtype], compute(name, *arrays, fma=fma), want, arrays)


@each_fma
@each_float
def test_lgamma_is_close_among_its_negative_zeros(dtype, fma):
    rng, eps = np.random.default_rng(0), np.finfo(dtype.dtype).eps
    near_poles = -rng.integers(1, LGAMMA_ZEROS, 500) + rng.normal(size=500) * eps ** rng.random(500)
    x = np.concatenate([-rng.uniform(0.5, LGAMMA_ZEROS, 1000), near_poles]).astype(dtype)
    x = x[x != np.rint(x)]
    want = exact("lgamma", x)
    ulp = np.spacing(np.maximum(abs(want), 16).astype(dtype))
    assert (abs(compute("lgamma", x, fma=fma) - want) <= BOUNDS["lgamma"][dtype] * ulp).all()


@each_fma
@each_float
@pytest.mark.parametrize("name", EXACT)
def test_remainders_and_floored_quotients_are_numpys(name, dtype, fma):
    arrays, want = cases(name, dtype)
    assert_within(0, compute(name, *arrays, fma=fma), want, arrays)


@each_float
@pytest.mark.parametrize("name", [*BOUNDS, *EXACT])
def test_the_bounds_hold_where_nothing_is_fused(name, dtype):
    arrays, want = cases(name, dtype)
    arrays, want = [array[::61] for array in arrays], want[::61]
    program = calling(name, dtype)
    lower_math(program, native=frozenset(), fma=False)
    bound = 0 if name in EXACT else BOUNDS[name][dtype]
    assert_within(bound, launch(program, arrays, on="sim"), want, arrays)


@pytest.mark.parametrize("name", ["log", "sin", "fmod"])
def test_a_slow_path_leaves_the_other_elements_of_a_vector_alone(name):
    arrays, want = cases(name, f32)
    bound = 0 if name in EXACT else BOUNDS[name][f32]
    assert_within(bound, compute(name, *arrays, width=4), want, arrays)


@pytest.mark.parametrize("exponent", [1, 2, 3, -1, 0.5, -0.5, 1.5, -1.5])
def test_a_simple_constant_exponent_is_cheap_and_as_accurate(exponent):
    program = elementwise(lambda b, x: b.apply("pow", x, b.const(exponent, f32)), [f32], f32)
    lower_math(program, native=frozenset(), fma=True)
    assert len(list(program.body.walk())) < 10
    (x,), _ = cases("log", f32)
    want = exact("pow", x, np.full_like(x, exponent))
    assert_within(BOUNDS["pow"][f32], launch(program, [x]), want, [x])


@each_fma
@each_float
def test_landmarks_are_exact(dtype, fma):
    info = np.finfo(dtype.dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, n).astype(dtype)
    assert (compute("exp2", n.astype(dtype), fma=fma) == powers).all()
    assert (compute("log2", powers, fma=fma) == n).all()
    assert compute("exp", np.array([0, -np.inf], dtype), fma=fma).tolist() == [1, 0]
    assert compute("cos", np.zeros(1, dtype), fma=fma) == 1
    assert compute("pow", np.array([-2], dtype), np.array([3], dtype), fma=fma) == -8
    for name in ("tanh", "erf"):
        assert compute(name, np.array([100, -100], dtype), fma=fma).tolist() == [1, -1]
        assert compute(name, np.linspace(2, 30, COUNT, dtype=dtype.dtype), fma=fma).max() == 1


@pytest.mark.parametrize("name", ["exp", "log", "pow", "sin", "erf", "tanh"])
def test_fast_math_is_close_on_ordinary_values(name):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.1, 10, COUNT).astype(f32) for _ in range(OPS[name].arity)]
    got = compute(name, *arrays, fast_math=True)
    np.testing.assert_allclose(got, exact(name, *arrays), rtol=1e-5, atol=1e-6)


def test_fast_exp_still_saturates():
    x = np.array([-np.inf, -200, 88.7, 200], f32)
    want = [0, 0, np.exp(float(x[2])), np.inf]
    np.testing.assert_allclose(compute("exp", x, fast_math=True), want, rtol=1e-5)


@pytest.mark.parametrize("name", [*FORMULAS, *FLOORED])
def test_without_fma_f32_needs_no_fma_and_no_64_bit_type(name):
    program = calling(name, f32)
    lower_math(program, native=frozenset(), fma=False)
    for op in program.body.walk():
        assert op.kind not in ("fma", *FORMULAS, *FLOORED) and op.dtype.bits <= 32


def test_native_functions_and_int_remainders_stay():
    for name, dtype, kept in [("exp", f32, "exp"), ("mod", f32, "fmod"), ("mod", i32, "mod")]:
        program = calling(name, dtype)
        lower_math(program, native=frozenset({"exp", "fmod"}), fma=True)
        assert kept in [op.kind for op in program.body.walk()]


@pytest.mark.parametrize(("name", "most"), [("exp", 19), ("log", 20), ("tanh", 16), ("erf", 24)])
def test_the_hot_functions_stay_short(name, most):
    program = calling(name, f32)
    lower_math(program, native=frozenset(), fma=True)
    free = ("load", "store", "get", "set", "bitcast", "neg")
    assert sum(op.kind not in free for op in program.body.ops) <= most
