"""Control flow and compile-time code. The oracle is the same function, run by CPython."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest

import rooftile as rt


def ints(*values):
    return np.array(values, np.int32)


@rt.kernel
def each(function, a: rt.Tensor, b: rt.Tensor, out: rt.Tensor):
    i = rt.position()
    for j, value in enumerate(function(a[i], b[i])):
        out[i, j] = value


@rt.function
def branches(a, b):
    if a < 0:
        sign = -1
    elif a == 0:
        sign = 0
    elif a < b < 5:
        sign = 2
    else:
        sign = 1
    low, high = (a, b) if a < b else (b, a)
    return sign, low, high, a or b, a and b, not a, a in (1, 3, b), 0 <= a <= b != 4


@rt.function
def exits(a, b):
    total = 0
    for i in range(a):
        if i == b:
            continue
        for j in range(b):
            if i * j > 12:
                return total, i, j
            if j > i:
                break
            total += j + 1
        else:
            total += 100
    return -total, -1, -1


@rt.function
def collatz(a, b):
    n, steps = abs(a) * 3 + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps == b * 2:
            break
    else:
        steps += 1000
    while True:
        b += 3
        if b > a:
            return n, steps, b


@rt.function
def evens(n):
    for i in range(n):
        if i % 2 == 0:
            yield i


@rt.function
def generators(a, b):
    total = count = 0
    for value in evens(a):
        if value == b:
            break
        total += value
        count += 1
    return total, count


@rt.function
def compile_time_code(a, b):
    table = {name: a * k for k, name in enumerate("xyz")}
    parts = [table[name] + b for name in table if name != "y"]
    for k in rt.unroll(range(4)):
        if k > a:
            break
        parts = [part + k for part in parts]

    def scaled(v):
        return v * b if v > 0 else -v

    picked = (5, 6, b)[abs(a) % 3]
    return *map(scaled, parts), sum(parts), min(parts), any(p > 4 for p in parts), picked


@rt.function
def ranges(a, b):
    down = up = back = 0
    for i in range(a, b, -2):
        down = down * 2 + i
    for i in range(a, b + 3, abs(b) + 1):
        up = up * 2 + i
    for i in reversed(range(a, b, 3)):
        back = back * 2 + i
    return down, up, back


@pytest.mark.parametrize(
    "function", [branches, exits, collatz, generators, compile_time_code, ranges]
)
def test_a_function_means_what_it_means_in_cpython(on, function):
    a, b = ints(*itertools.product(range(-2, 9), range(-1, 6))).T.copy()
    expected = np.array([function(*pair) for pair in zip(a, b, strict=True)], np.int32)
    got = on.result(each.over(len(a)), function, a, b, shape=expected.shape)
    np.testing.assert_array_equal(got, expected)


def test_swaps_and_the_loop_variable_are_carried(on):
    @rt.kernel
    def carried(counts, out):
        i = rt.position()
        a, b = 0, 1
        k = -1
        for k in range(counts[i]):  # noqa: B007
            a, b = b, a + b
        out[i, 0], out[i, 1], out[i, 2] = a, b, k

    got = on.result(carried.over(3), ints(10, 0, 5), shape=(3, 3))
    assert got.tolist() == [[55, 89, 9], [0, 1, -1], [5, 8, 4]]


def test_a_name_set_in_one_branch_cannot_be_read_after_it(on):
    @rt.kernel
    def partly(x):
        if x[0] > 0:
            found = 1
        x[0] = found

    with pytest.raises(rt.CompileError, match=r"(?s)`found`.*Give it a value.*x\[0\] = found"):
        on.run(partly.over(1), ints(1))


def test_a_run_time_range_steps_down_and_refuses_a_step_of_zero(on):
    @rt.kernel
    def summed(bounds, out):
        for i in range(bounds[0], bounds[1], bounds[2]):
            out[()] += i

    assert on.result(summed.over(1), ints(10, 0, -3)) == 22
    with pytest.raises(rt.KernelError, match="step"):
        on.result(summed.over(1), ints(0, 10, 0))


@rt.function
def bump(counts, which):
    return rt.atomic_add(counts, which, 1)


def test_side_effects_happen_as_often_as_in_python(on):
    @rt.kernel
    def bumps(x, counts):
        total = 0
        for _ in range(3):
            total += bump(counts, 0)
        x[bump(counts, 1)] += 1
        x[2] = total

    x = ints(0, 0, 0)
    assert on.result(bumps.over(1), x, shape=2).tolist() == [3, 1]
    assert x.tolist() == [1, 0, 3]


def test_and_and_or_short_circuit(on):
    @rt.kernel
    def lazily(x, counts):
        i = rt.position()
        i < 5 and bump(counts, 0)
        i < 5 or bump(counts, 1)
        if i < len(x) and x[i] > 0:
            bump(counts, 2)

    assert on.result(lazily.over(64), ints(1, -1, 1), shape=3).tolist() == [5, 59, 2]


def test_changing_a_python_object_in_a_run_time_loop_is_refused(on):
    class Counter:
        count = 0

    @rt.kernel
    def appends(x):
        seen = []
        for i in range(len(x)):
            seen.append(i)

    @rt.kernel
    def counts(x):
        counter = Counter()
        for _ in range(len(x)):
            counter.count += 1

    for kernel, line in ((appends, r"seen\.append"), (counts, r"counter\.count \+= 1")):
        with pytest.raises(rt.CompileError, match=f"(?s)run-time control flow.*{line}"):
            on.run(kernel.over(1), ints(1, 2))


def test_names_that_other_languages_reserve_are_only_names(on):
    @rt.kernel
    def main(filter, shared, double, α):
        loop = -math.inf
        for _ in range(len(filter)):
            half = filter[_] * α
            loop = max(loop, half)
        double[()] = loop + shared

    out = np.zeros((), np.float32)
    on.run(main.over(1), np.float32([-8, -3, -5]), 1, out, 0.5)
    assert out == -0.5


@rt.struct
class Line:
    values: rt.Tensor
    slope: float
    repeats: rt.Const[int] = 1

    def at(self, i):
        result = self.values[i]
        for _ in rt.unroll(range(self.repeats)):
            result *= self.slope
        return result


@rt.struct
class Best:
    value: float
    place: int

    def offer(self, value, place):
        return Best(value, place) if value > self.value else self


def test_structs_are_arguments_and_carried_variables(on):
    @rt.kernel
    def argmax(line, out):
        best = Best(-math.inf, -1)
        for i in range(len(line.values)):
            best = best.offer(line.at(i), i)
        out[0], out[1] = best.value, best.place

    values = on.put([1, -4, 3, 2], np.float32)
    assert on.result(argmax.over(1), Line(values, -2.0), shape=2).tolist() == [8, 1]
    assert on.result(argmax.over(1), Line(values, -2.0, 2), shape=2).tolist() == [12, 2]


def test_compile_time_arguments_select_code(on):
    @dataclass(frozen=True)
    class Scale:
        by: int

    @rt.kernel
    def configured(how, scale, bias, n: rt.Const, dtype, out):
        value = dtype(2.75) * scale.by + len([0] * n)
        if bias is not None:
            value += bias[0]
        out[()] = -value if how == "negate" else value

    launcher = configured.over(1)
    assert on.result(launcher, "keep", Scale(4), None, 1, rt.f32) == 12
    assert on.result(launcher, "negate", Scale(4), ints(5), 2, rt.i32) == -15


def test_print_shows_run_time_values(on, capfd):
    @rt.kernel
    def speaks(x):
        i = rt.position()
        if i == 1:
            print("unit", i, f"has {x[i]:.2f} 100%d {{}}", x[i] > 0, (i, -i))

    on.run(speaks.over(3), np.float32([0, 2.5, 0]))
    assert capfd.readouterr().out == "unit 1 has 2.50 100%d {} True (1, -1)\n"


def test_a_failed_assert_names_its_line_and_leaves_the_device_usable(on):
    @rt.kernel
    def positive(x):
        i = rt.position()
        assert x[i] > 0, f"element {i} is {x[i]}"
        x[i] = 7

    x = ints(1, -3, 1)
    with pytest.raises(rt.KernelError, match=r"(?s)element 1 is -3.*assert x\[i\] > 0") as caught:
        on.run(positive.over(3), x)
    assert isinstance(caught.value, AssertionError)
    assert x[1] == -3
    on.run(positive.over(3), x := ints(1, 1, 1))
    assert x.tolist() == [7, 7, 7]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_branch_keeps_what_it_read_before_it_wrote(on, dtype):
    @rt.kernel
    def take(x, taken):
        i, old = rt.position(), x.dtype(-1)
        if i % 4 != 1:
            old = x[i]
            x[i] = 0
        taken[i] = old

    x, taken = on.put(range(70), dtype), on.zeros(70, dtype)
    take.over(70)(x, taken)
    assert taken.numpy().tolist() == [i if i % 4 != 1 else -1 for i in range(70)]


def test_a_short_loop_keeps_its_nested_continue(on):
    @rt.kernel
    def count(x, counts):
        i = rt.position()
        for k in range(3):
            if x[i] > 4:
                if x[i + k] % 3 == 0:
                    continue
            counts[k] += 1

    counts = on.zeros(3, rt.i32)
    count.over(70)(on.put(range(72), np.int32), counts)
    want = [sum(i <= 4 or (i + k) % 3 != 0 for i in range(70)) for k in range(3)]
    assert counts.numpy().tolist() == want
