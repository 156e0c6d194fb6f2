"""Python that is hard to trace gives what CPython gives."""

import functools
import math
import operator
from collections import namedtuple

import numpy as np
import pytest

import rooftile as rt
from tests.language.running import assert_like_cpython, imported

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def a_constant_range_leaves_its_counter(a, b):
    for k in range(5):  # noqa: B007
        pass
    for j in range(4):
        if j == a:
            break
    return k, j


@case
def a_nonlocal_is_merged_at_an_early_return(a, b):
    count = 0

    def update():
        nonlocal count
        if a > b:
            count = 1
            return
        count += 2

    update()
    update()
    return (count,)


@rt.function
def until(done, n):
    for i in range(n):
        if done():
            return
        yield i


@case
def a_generator_sees_its_consumers_variables(a, b):
    total = 0
    for i in until(lambda: total > b, a):  # noqa: B023
        total += i + 1
    return (total,)


@case
def a_generator_changes_its_consumers_variables(a, b):
    total = 1

    def doubling():
        nonlocal total
        for k in (1, 2, 3):
            total *= 2
            yield k

    for k in doubling():
        total += k * a
    return (total,)


@case
def a_lazy_iterator_sees_a_merged_variable(a, b):
    total = 0
    for v in (total + k for k in range(4)):
        if v == a:
            total += 7
            continue
        total += v
    return (total,)


@case
def a_certain_break_follows_a_run_time_one(a, b):
    total = 0
    for k in (k for k in range(5)):
        total += 10
        if k == a:
            break
        if k == 2:
            break
        total += 1
    return (total,)


@rt.function
def triangle(n):
    for i in range(n):
        yield from ((i, j) for j in (0, 1))
        yield from pairs_below(i)


@rt.function
def pairs_below(i):
    j = 0
    while j < i:
        yield i, j
        j += 1


@case
def generators_nest_and_are_left_early(a, b):
    total = 0
    for i, j in triangle(a):
        if j == b:
            continue
        if i * j == 6:
            return -total, i
        for k in until(lambda: False, j):
            total += k + i
    else:
        total += 1000
    return total, 0


@case
def tuples_compare_element_by_element(a, b):
    orders = (a, b) < (2, 1), (a, b) >= (b, a), (a,) < (a, b), [a, (b, 1)] <= [1, (2, a)]
    equalities = (a, b) == (1, 2), (a, b) != (b, a), (a, b) == [a, b], (a, b) in [(0, 1), (3, 3)]
    return *orders, *equalities, *min((a, 0), (b, 1)), *max([(a, b), (2, 2)])


@case
def a_python_bool_is_true_or_false(a, b):
    flag = a > b
    return flag is True, flag is not False, flag is None, a is True


@case
def membership_in_ranges_and_long_tables(a, b):
    narrow = rt.i8(a * 25)
    return a in range(b, 9, 2), narrow in range(-100, 200, 3), a in tuple(range(-900, 900, 3))


@case
def any_and_all_stop_early_however_long(a, b):
    return any(a == k for k in range(3, 400)), all(a != k for k in (b, 2)), all([a, b]), any(())


@case
def loop_else_belongs_to_the_loop_around_it(a, b):
    total = 0
    for i in range(a):
        for j in (0, 1):
            if i + j == b:
                break
        else:
            total += 1
            continue
        total += 100
    return (total,)


@case
def walrus_del_and_unpacking(a, b):
    total = 0
    while (a := a - 1) > 0:
        first, *rest = a, b, total
        total = first + sum(rest)
        del first
    return total, a


Point = namedtuple("Point", "x y")


@case
def named_tuples_lists_and_inner_classes(a, b):
    class Walker:
        def __init__(self, step):
            self.__step = step

        def move(self, p):
            return Point(p.y, p.x + self.__step) if p.x < 3 else p

    p, history, walker = Point(0, 1), [0, 0], Walker(b)
    for _ in range(a):
        p = walker.move(p)
        history = [history[1], p.x]
    return *p, *history


@case
def compile_time_objects_may_change_where_they_were_made(a, b):
    total = 0
    for i in range(a):
        terms = {}
        for k in (1, 2):
            terms[k] = i * k
        if i > b:
            parts = [1]
            parts.append(i)
            total += sum(parts)
        total += sum(terms.values())
    return (total,)


@case
def types_are_those_of_python_and_numpy(a, b):
    typed = np.float32(a)
    return isinstance(a, int), isinstance(a / 2, float), isinstance(typed, float), type(a) is int


@case
def cdiv_rounds_up_by_any_divisor(a, b):
    return rt.cdiv(a, 2.5), rt.cdiv(a, 3), rt.cdiv(a, -2), math.ceil(a / 2.5)


@case
def numpy_types_and_methods_answer_as_on_the_host(a, b):
    typed, big = np.float32(a), (a << 40) - b
    kinds = type(typed) is np.float32, np.isscalar(a), isinstance(range(a), range)
    return *kinds, typed.item() * 0.1, big.bit_length(), big.bit_count(), np.int8(a).bit_count()


@case
def math_makes_python_floats_of_typed_ints(a, b):
    pixel, sample = np.uint8(a + 200), np.uint16(b + 60_001)
    return math.sqrt(pixel), math.pow(pixel, 2), math.fabs(sample), math.exp(pixel) < math.inf


@case
def min_and_max_do_not_wrap_an_int_to_a_narrow_type(a, b):
    return max(np.uint8(3), a * 100), min(np.uint8(3), b), min(a * -100, np.int8(b), 5)


@case
def a_table_of_tuples_takes_a_run_time_index(a, b):
    row, (column, weight) = [(0, (1, 0.5)), (-1, (0, 2)), (b, (a, 1))][a % 3]
    return row, column, weight, (4, 7)[a > b], a in {1: 2}.keys(), a in {1: 2}.values()


@case
def builtins_may_be_passed_to_map_and_reduce(a, b):
    return *map(int, (a / 2, b / 2)), functools.reduce(max, (a, b)), operator.is_(a > b, True)


@pytest.mark.parametrize(
    "expression",
    [
        "".join(f"{k * k} if a * b == {k} else " for k in range(300)) + "-0.5",
        "".join(f"a if {k == 40} else b if b == {k} else " for k in range(50)) + "1 // 0",
        " or ".join(f"(a + b == {2 * k}) * {k}" for k in range(300)),
        " and ".join(f"a * b - {3 * k}" for k in range(300)),
        "1 if " + " or ".join(["a < 0", "a > 2", *["(0, 1, 0)[a]"] * 20]) + " else 2",
    ],
    ids=["choices", "a certain choice", "or", "and", "short circuit"],
)
def test_a_long_chain_of_choices_means_the_same(expression, tmp_path):
    module = imported(tmp_path / "chain.py", f"def chain(a, b):\n    return ({expression},)\n")
    assert_like_cpython(module.chain)


@pytest.mark.parametrize("function", CASES)
def test_it_means_what_it_means_in_cpython(function):
    assert_like_cpython(function)


def test_shapes_compare_and_print(capsys):
    @rt.kernel
    def checks(x, y):
        n = len(x)
        print(f"{n=}", x.shape, f"{[x[0]]!r}", sep=None)
        assert x.shape == y.shape, f"{x.shape} is not {y.shape}"

    x = rt.zeros(2, rt.i32, "sim")
    checks.over(1)(x, x)
    assert capsys.readouterr().out == "n=2 (2,) [0]\n"
    with pytest.raises(rt.KernelError, match=r"\(2,\) is not \(1,\)"):
        checks.over(1)(x, x[1:])
