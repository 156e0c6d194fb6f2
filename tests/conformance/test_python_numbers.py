"""Python's own ints and floats in a kernel, beside CPython running the same function."""

import math

import numpy as np
import pytest

import rooftile as rt

M64 = 2**64 - 1


@rt.kernel
def each(function, x, n, out):
    i = rt.position()
    out[i] = function(x[i], i, n)


def in_cpython(function, x, n, dtype):
    out = np.zeros(len(x), dtype)
    with np.errstate(all="ignore"):
        for i, item in enumerate(x):
            out[i] = function(item, i, n)
    return out


def in_kernel(on, function, x, n, dtype):
    on.needs(rt.i64, rt.f64, x.dtype, np.dtype(dtype))
    return on.result(each.over(len(x)), rt.function(function), x, n, shape=len(x), dtype=dtype)


def rolling_hash(v, i, n):
    total = n
    for k in range(20):
        total = total * 31 + int(v) + k
        total ^= i << 40
    return total % 2**32


@rt.function
def long_hash(v, total):
    for _ in range(20):
        total = total * 31 + int(v)
    return total


def splitmix(v, i, n):
    z = (n + i * 0x9E3779B97F4A7C15) & M64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & M64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) % 1000 + (z > 2**63)


def last_label(v, i, n):
    label = i * n
    for _ in range(v % 3):
        label = np.int32(v)
    return label * 2**20 - 1


def returns_either(v, i, n):
    if v > 9:
        return v
    return i + n


BYTES = np.uint8([0, 7, 200, 255, 3] * 60)
RIGHT = {
    "a branch": lambda v, i, n: v if v > 9 else i + n,
    "arithmetic after a branch": lambda v, i, n: (v if v > 9 else i + n) + 100,
    "a constant branch": lambda v, i, n: (v if v > 9 else 0) - 201,
    "a constant that the byte cannot hold": lambda v, i, n: (v if v > 9 else -1000) + 100,
    "min of such a constant": lambda v, i, n: int(min(v, 1000) + 100) + max(v, 1000),
    "two branches": lambda v, i, n: (v if v > 9 else 5) * (v if v > 5 else 100),
    "a comparison after a branch": lambda v, i, n: (v or i) > 255,
    "max": lambda v, i, n: max(v, i) // 2 + 1,
    "a sentinel that the byte cannot hold": lambda v, i, n: min(v if v > 9 else 2**62, v),
    "a tuple": lambda v, i, n: (v, i + n)[i % 2],
    "a return": returns_either,
    "a loop": last_label,
    "a mask": lambda v, i, n: (i + n) * 6364136223846793005 * n & 0xFFFFFFFF,
    "a shift and a mask": lambda v, i, n: (i + n) * 6364136223846793005 >> 32 & 0xFFFF,
    "a run-time mask": lambda v, i, n: i * 0x9E3779B97F4A7C15 & (n + 23),
    "a run-time mask after a loop": lambda v, i, n: long_hash(v, n) & (1 << n // 100) - 1,
    "a negative run-time mask": lambda v, i, n: (i * n * n + 7) & -n,
    "a hash in a loop": rolling_hash,
    "unsigned 64 bits": splitmix,
    "a power": lambda v, i, n: 3 ** (i % 39) + n**5 + (i**9 & 255),
    "a large shift": lambda v, i, n: (i << 54) + (-n >> i),
    "a constant beside a float": lambda v, i, n: 2.0**53 + 2 * i < 2**53 + 5,
    "an int beside a float": lambda v, i, n: (2**53 + i > 2.0**53 + 4) + 2 * (2**60 + i == 2.0**60),
}


@pytest.mark.parametrize("name", RIGHT)
def test_an_int_has_the_value_that_it_has_in_cpython(on, name):
    expected = in_cpython(RIGHT[name], BYTES, 1000, np.int64)
    assert in_kernel(on, RIGHT[name], BYTES, 1000, np.int64).tolist() == expected.tolist()


def factorial(v, i, n):
    product = 1
    for k in range(1, i):
        product *= k
    return product % n


def counts_up(v, i, n):
    count = 2**63 - 1 - n
    for _ in range(i * 4):
        count += 1
    return count > 0


FAULTS = {
    "meeting a byte": (lambda v, i, n: i + v, OverflowError),
    "meeting a byte after a branch": (lambda v, i, n: (v if v > 9 else i) + v, OverflowError),
    "a NumPy scalar": (lambda v, i, n: np.uint8(i), OverflowError),
    "a quotient": (lambda v, i, n: n // i, ZeroDivisionError),
    "a remainder": (lambda v, i, n: i % (n - 1000), ZeroDivisionError),
    "a ratio": (lambda v, i, n: n / i, ZeroDivisionError),
    "a constant divisor": (lambda v, i, n: 1 // 0 if i == 9 else 0, ZeroDivisionError),
    "NaN": (lambda v, i, n: int(math.inf * float(v)), Exception),
    "an infinite floor": (lambda v, i, n: math.floor(np.float32(1) / v), OverflowError),
    "a stored float": (lambda v, i, n: 1e18 * i, OverflowError),
    "a negative shift": (lambda v, i, n: n >> (i - 1), Exception),
    "a product": (lambda v, i, n: (i + 2**32) * (n + 2**32) * i, OverflowError),
    "a sum": (lambda v, i, n: 2**63 - 100 + i, OverflowError),
    "a difference": (lambda v, i, n: -(2**53) * n - 2**52 * i, OverflowError),
    "a shift": (lambda v, i, n: 1 << i, OverflowError),
    "a power": (lambda v, i, n: 2**i, OverflowError),
    "a constant's product": (lambda v, i, n: (np.int64(v) if v else 2**62) * 3, OverflowError),
    "a negative mask": (lambda v, i, n: long_hash(v, n) & -n, OverflowError),
    "a negative mask of a literal": (lambda v, i, n: (2**64 + 1) * i & -n, OverflowError),
    "a factorial": (factorial, None),
    "a counter": (counts_up, None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_a_fault_where_cpython_raises_or_64_bits_are_passed(on, name):
    function, error = FAULTS[name]
    if error:
        with pytest.raises(error):
            in_cpython(function, BYTES, 1000, np.int64)
    with pytest.raises(rt.KernelError) as caught:
        in_kernel(on, function, BYTES, 1000, np.int64)
    assert isinstance(caught.value, error or OverflowError)


@pytest.mark.parametrize(("a", "b"), [(2**62, 4), (2**63 - 1, 1), (-(2**63), 1), (2**32, 2**32)])
def test_an_index_never_wraps_around_into_range(on, a, b):
    @rt.kernel
    def reads(x, a, b):
        i = rt.position()
        x[i] = x[a * b + i + 1] if i else x[a * b - 1]

    on.needs(rt.i64)
    with pytest.raises(rt.KernelError):
        on.run(reads.over(2), np.zeros(9, np.int32), a, b)


@pytest.mark.parametrize("name", ["plane_sum", "plane_prod", "plane_inclusive_sum"])
def test_python_ints_of_a_plane_do_not_wrap(on, name):
    @rt.kernel
    def combine(first, second, out):
        lane = rt.lane()
        out[lane] = getattr(rt, name)(first if lane == 0 else second)

    on.needs(rt.i64)
    if on.properties.plane_dim < 2:
        pytest.skip("a plane is one unit")
    out = on.result(combine[1, 2], 2**63 - 2, 1, shape=2, dtype=np.int64)
    assert out[1] == 2**63 - 1 - (name == "plane_prod")
    with pytest.raises(rt.KernelError, match="passes 64 bits"):
        on.result(combine[1, 2], 2**63 - 2, 2, shape=2, dtype=np.int64)


def test_a_stored_python_int_must_fit_and_a_cast_wraps_it(on):
    with pytest.raises(rt.KernelError, match="does not fit the u8"):
        in_kernel(on, lambda v, i, n: i, BYTES, 0, np.uint8)
    got = in_kernel(on, lambda v, i, n: rt.u8(i * n * n), BYTES, 2**40 + 1, np.uint8)
    assert got.tolist() == [i % 256 for i in range(300)]


def test_an_atomic_compares_its_operand_before_narrowing_it(on):
    @rt.kernel
    def extremes(x, out):
        value = x[rt.position()]
        rt.atomic_min(out, 0, value)
        rt.atomic_max(out, 1, -value + 100)
        rt.atomic_cas(out, 2, value, 9)

    @rt.kernel
    def adds(out, n):
        rt.atomic_add(out, 0, n)

    on.needs(rt.u8)
    on.run(extremes.over(3), np.int32([90, 259, 40]), out := np.uint8([255, 0, 3]))
    assert out.tolist() == [40, 60, 3]
    with pytest.raises(rt.KernelError, match="-1 does not fit"):
        on.run(extremes.over(1), np.int32([-1]), out)
    with pytest.raises(rt.KernelError, match="300 does not fit"):
        on.run(adds.over(1), out, 300)


def scaled(v, i, n):
    scale = 1.0
    if v > 1:
        scale = v
    return scale * n


def decays(v, i, n):
    level = n
    for k in range(3):
        level = level * 0.9
        if v > k:
            level += v
    return level


FLOATS = {
    "equal squares": lambda v, i, n: np.sqrt(v * v - (v + 0) * abs(v)),
    "a branch that is not taken": lambda v, i, n: v if v > 1 else n,
    "a constant": lambda v, i, n: (v if v > 1 else 0.1) * 3,
    "a constant that meets an argument": scaled,
    "a loop": decays,
    "a clamp": lambda v, i, n: min(max(v, n), 2.2) / 7,
    "a floor": lambda v, i, n: math.floor(v if v > 1 else 0.9999999999),
    "a ceiling": lambda v, i, n: math.ceil(v if v > 1 else 1 + n / 1e9),
    "a rounding": lambda v, i, n: round(v if v > 1 else 2**24 + i),
    "an int": lambda v, i, n: v if v > 1 else 2**24 + i,
}


@pytest.mark.parametrize("name", FLOATS)
def test_a_python_float_is_rounded_only_where_cpython_rounds_it(on, name):
    x = np.linspace(0, 3, 50, dtype=np.float32)
    expected = in_cpython(FLOATS[name], x, 0.1, np.float64)
    assert in_kernel(on, FLOATS[name], x, 0.1, np.float64).tolist() == expected.tolist()


def log_of_a_sum(v, i, n):
    total = 0.0
    for k in range(3):
        total += math.exp(v - k)
    return math.log(total)


RANGES = {
    "exp": lambda v, i, n: math.exp(v),
    "softplus": lambda v, i, n: math.log(1 + math.exp(v)),
    "log-sigmoid": lambda v, i, n: math.log(1 / (1 + math.exp(-v))) - 1,
    "a ratio": lambda v, i, n: math.exp(v) / (math.exp(v) + math.exp(v - 1)),
    "a scale": lambda v, i, n: n * math.exp(v),
    "a power": lambda v, i, n: math.pow(abs(v), 30) / math.pow(abs(v) + 1, 29),
    "a root": lambda v, i, n: (math.sqrt(abs(v)) ** 60) ** 0.1,
    "cosh": lambda v, i, n: math.log(math.cosh(v)),
    "a sum": log_of_a_sum,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", RANGES)
def test_math_has_a_python_floats_range(on, name, dtype):
    x = np.float32([-700, -200, -104, -95, -88, -3, 0.5, 3, 88, 89, 100, 200, 700])
    expected, got = (
        in_cpython(RANGES[name], x, 1e-30, dtype),
        in_kernel(on, RANGES[name], x, 1e-30, dtype),
    )
    np.testing.assert_allclose(
        got, expected, 1e-5, np.finfo(dtype).tiny + 1e-7 * (name == "softplus")
    )


def test_a_long_chain_of_math_grows_in_proportion():
    @rt.kernel
    def chain(x, steps: rt.Const):
        v = math.exp(x[0])
        for _ in rt.unroll(range(steps)):
            v = math.sqrt(v * v + 1)
        x[0] = v

    x = np.zeros(1, np.float32)
    short, long = (chain.over(1).compile(x, n, target="sim").ir.count("\n") for n in (20, 80))
    assert long < 5 * short
    chain.over(1)(rt.asarray(x, "sim"), 80)
    assert x[0] == pytest.approx(9, 1e-5)


def test_numpys_and_rooftiles_functions_keep_the_type(on):
    x = np.float32([0.5, 100])
    for function in (
        lambda v, i, n: np.exp(v),
        lambda v, i, n: rt.exp(v),
        lambda v, i, n: np.cosh(v),
    ):
        np.testing.assert_allclose(
            in_kernel(on, function, x, 0, np.float64), in_cpython(function, x, 0, np.float64), 1e-6
        )


def test_an_array_with_no_axes_is_loaded_where_a_number_is_needed(on):
    @rt.kernel
    def uses(alpha, count, x):
        i, total = rt.position(), alpha
        for _ in range(count):
            total = total * 2
        chosen = alpha if i == count else 0.0
        x[i] = x[count - 2] * 0 + alpha * i + total + max(alpha, 1) + math.sqrt(alpha) + chosen
        assert (5, 6, 7, 8)[count] + rt.vector(range(4))[count] == 11 and count in (3, 9)
        assert 4 in (count, alpha) and count in range(1, 9, 2) and (count, 1) < (4, 0)
        assert alpha.shape == () and alpha == 4 and int(-alpha) < np.sqrt(alpha), f"{alpha}"

    on.run(
        uses.over(1), np.array(4, np.float32), np.array(3, np.int32), x := np.ones(2, np.float32)
    )
    assert x[0] == 32 + 4 + 2


TABLES = {
    "floats": tuple(np.random.default_rng(0).random(700).tolist()),
    "ints": [n * n - 900 for n in range(700)],
    "large ints": tuple(3**n for n in range(39)),
    "bools": tuple(n % 3 == 0 for n in range(50)),
    "halves": tuple(np.arange(-20, 20, dtype=np.float16) / 3),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_long_table_is_data(on, name):
    table = TABLES[name]
    rows = tuple(zip(table, table[::-1], strict=True))

    def look_up(v, i, n):
        return table[v] if i % 2 else rows[v][n]

    x = np.arange(len(table), dtype=np.int32)[::-1].copy()
    dtype = np.asarray(table).dtype
    assert (in_kernel(on, look_up, x, 1, dtype) == in_cpython(look_up, x, 1, dtype)).all()
    assert each.over(1).compile(rt.function(look_up), x, 1, x.astype(dtype)).ir.count("\n") < 100
    with pytest.raises(IndexError):
        in_kernel(on, look_up, x + 1, 1, dtype)


def test_nested_sums_that_start_at_a_python_zero_are_not_traced_exponentially():
    """Doubling the work at each level would pass the limit of 100,000 operations."""

    @rt.function
    def nested(x, depth):
        total = 0.0
        for k in range(len(x)):
            total += nested(x, depth - 1) if depth else sum(x[k] for _ in rt.unroll(range(50)))
        return total

    @rt.kernel
    def fold(x, out):
        out[0] = nested(x, 13)

    fold.over(1)(np.ones(2, np.float32), out := np.zeros(1, np.float32))
    assert out[0] == 50 * 2**14


def test_an_int_that_is_always_zero_still_takes_part_in_float_arithmetic(on):
    @rt.kernel
    def combine(x, out):
        i = rt.position()
        for k in range(3):  # noqa: B007 - only a driver sees what it ends as
            pass
        zero = k >> (k % 7)
        out[i, 0], out[i, 1] = zero + x[i], zero * x[i]

    x = np.float32([-0.0, np.inf, -2])
    got = on.result(combine.over(3), x, shape=(3, 2), dtype=np.float32)
    assert str(got.tolist()) == "[[0.0, -0.0], [inf, nan], [-2.0, -0.0]]"
