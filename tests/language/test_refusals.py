"""What cannot keep its meaning is a CompileError, with the line marked `here` and a remedy."""

import contextlib
import inspect
import itertools
import math
import random
import sys
import time
from fractions import Fraction

import numpy as np
import pytest

import rooftile as rt
from tests.language.running import imported, refusal

CASES = []
MUTATION = "changed under run-time control flow"
total = 0
table = np.arange(30)


def refused(text):
    return lambda function: CASES.append(pytest.param(function, text, id=function.__name__))


def push(items):
    items.append(1)


@refused(MUTATION)
def a_helper_changes_a_list(a, b):
    items = []
    if a:
        push(items)  # here


@refused(MUTATION)
def a_closure_changes_a_variable(a, b):
    count = 0

    def bump():
        nonlocal count
        count += 1

    for _ in range(a):
        bump()  # here


@refused(MUTATION)
def an_iterator_advances(a, b):
    numbers = itertools.count()
    while a > next(numbers):  # here
        pass


@refused(MUTATION)
def a_short_circuit_changes_a_list(a, b):
    items = []
    a > 0 and items.append(1)  # here


@refused(MUTATION)
def a_list_changes_after_a_break(a, b):
    items = []
    for k in (1, 2):
        if a == k:
            break
        items.append(k)  # here


@refused(MUTATION)
def a_list_changes_after_it_may_have_been_returned(a, b):
    items = [0]
    if a:
        return items
    items[0] = 1
    return items  # here


@refused(MUTATION)
def a_slot_changes(a, b):
    class Box:
        __slots__ = ("__count",)

        def set(self, count):
            self.__count = count

    box = Box()
    if a:
        box.set(1)  # here


@refused("Build a new list")
def a_chosen_list_changes(a, b):
    first = [1]
    chosen = first if a else [2]
    chosen[0] = 5  # here
    return first


@refused("outside the kernel")
def a_global_is_assigned(a, b):
    global total
    if a:
        total = 1  # here


def with_a_counter():
    count = 0

    @refused("outside the kernel")
    def a_hosts_variable_is_assigned(a, b):
        nonlocal count
        for _ in range(a):
            count += 1  # here


with_a_counter()


@refused("Loop over indices")
def an_iterator_is_used_after_a_break(a, b):
    items = iter((1, 2, 3))
    for _, k in enumerate(items):
        if k == a:
            break
    return (sum(items),)  # here


@refused("directly by a `for`")
def a_run_time_generator_is_listed(a, b):
    def count():
        yield from range(a)  # here

    return list(count())


@refused("run-time bounds")
def a_comprehension_has_run_time_bounds(a, b):
    return [k for k in range(a)]  # here  # noqa: C416


@refused("Compare the bounds")
def a_range_is_tested(a, b):
    return (1 if range(a) else 0,)  # here


@refused("@rt.function")
def a_plain_function_branches(a, b):
    return sorted([a, b])  # here


@refused("Test the condition")
def an_exception_is_swallowed(a, b):
    with contextlib.suppress(KeyError):  # here
        if a:
            raise KeyError


@refused("compile-time code")
def run_time_work_is_tried(a, b):
    try:  # here
        return (a // b,)
    except ZeroDivisionError:
        return (0,)


@refused("use `assert`")
def an_exception_is_raised_on_one_path(a, b):
    if a > 100:
        raise ValueError("too large")  # here


@refused("Use `if`")
def a_run_time_value_is_matched(a, b):
    match a > b:  # here
        case True:
            return (1,)


@refused("Use ==")
def numbers_are_compared_by_identity(a, b):
    return (a is b,)  # here


@refused("a number is needed")
def a_fraction_is_compared(a, b):
    return (a / 2 == Fraction(1, 2),)  # here


@refused("Use the number")
def a_value_is_compared_as_text(a, b):
    return (str(a) == "1",)  # here


@refused("rt.Const")
def a_value_is_a_key(a, b):
    return ({1: 2}[a],)  # here


@refused("pass the result")
def a_random_number_is_drawn(a, b):
    return (random.random(),)  # here


@refused("pass the result")
def numpy_draws_a_random_number(a, b):
    return (np.random.rand(),)  # here


@refused("pass the result")
def the_clock_is_read(a, b):
    return (time.time(),)  # here


@refused("Name the variables")
def a_global_is_read_by_its_name(a, b):
    return (globals()["total"],)  # here


@refused("Pass it as an argument")
def an_array_is_captured(a, b):
    return (table[a],)  # here


@refused("use it inside each branch")
def a_string_depends_on_a_branch(a, b):
    mode = "up"
    if a:
        mode = "down"
    return (len(mode),)  # here


@refused("storage type")
def a_storage_type_is_added(a, b):
    return (rt.f8e4m3(a) + 1,)  # here


@refused("use a loop")
def recursion_never_ends(a, b):
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)  # here

    return (factorial(a),)


@refused("run-time loop")
def unrolling_never_ends(a, b):
    for k in itertools.count():  # here
        a = a * b + k


@pytest.mark.parametrize("passes", [30_000, 10**9])
def test_a_loop_that_must_pass_a_limit_is_refused_early(passes):
    done = []

    def long(a, b):
        for k in rt.unroll(range(passes)):
            a = (a * 0.5 + b) * 0.25 + 1.5
            done.append(k)

    assert "run-time loop" in refusal(long)
    assert len(done) < 2000


@refused("1 to 256")
def a_vector_never_ends(a, b):
    rt.vector(itertools.count())  # here


@refused("Index a tuple")
def a_refusal_is_caught(a, b):
    try:
        return ({1: 2}[a],)  # here
    except Exception:
        return (0,)


def position_or_zero(items, x):
    with contextlib.suppress(Exception):
        return items.index(x)
    return 0


@refused("@rt.function")
def a_plain_helper_catches_a_refusal(a, b):
    return (position_or_zero((1, 2, 3), a),)  # here


@refused("Keep the condition")
def a_chosen_tuple_is_compared_by_identity(a, b):
    first = a, b
    chosen = first if a > b else (b, a)
    return (chosen is first,)  # here


@refused("Keep the condition")
def a_swapped_view_is_compared_by_identity(a, b):
    both = rt.local((2, 4), rt.f32)
    front, back = first, _ = both[0], both[1]
    for _ in range(a):
        front, back = back, front
    return (front is first,)  # here


@refused("Use the number")
def digits_are_counted(a, b):
    return (str(a).count("1"),)  # here


@refused("Use the number")
def digits_are_visited(a, b):
    for _ in str(a):  # here
        b += 1


@refused("in a loop")
def a_power_has_a_modulus(a, b):
    return (pow(a, 2, 5),)  # here


@refused("These of `math` can")
def a_math_function_is_missing(a, b):
    return (math.gamma(a),)  # here


@pytest.mark.parametrize(("function", "text"), CASES)
def test_the_refusal_names_the_line_and_a_remedy(function, text):
    lines, first = inspect.getsourcelines(function)
    [line] = [first + i for i, source in enumerate(lines) if "# here" in source]
    message = refusal(function)
    assert text in message
    assert f'test_refusals.py", line {line},' in message
    assert "\0" not in message


def test_a_kernel_cannot_return_or_compare_arrays_by_identity():
    @rt.kernel
    def returns(x, y):
        return x[0]

    @rt.kernel
    def compares(x, y):
        x[0] = x is y

    x = rt.zeros(1, device="sim")
    with pytest.raises(rt.CompileError, match=r"(?s)Store it in a tensor.*return x\[0\]"):
        returns.over(1)(x, x)
    with pytest.raises(rt.CompileError, match="before the launch"):
        compares.over(1)(x, x)


def test_a_change_in_a_long_chain_of_choices_is_refused(tmp_path):
    tests = " or ".join(f"a == {k}" for k in range(20))
    for n, last in enumerate(("seen.append(1)", "(a == 50 or seen.append(1))")):
        text = f"def chain(a, b):\n    seen = []\n    {tests} or {last}\n    return (len(seen),)\n"
        assert MUTATION in refusal(imported(tmp_path / f"chain{n}.py", text).chain)


def test_an_expression_too_deep_for_python_names_only_the_users_files(tmp_path):
    terms = sys.getrecursionlimit() * 3 // 5  # Python can compile it, and a visitor cannot walk it
    text = f"def deep(a, b):\n    return ({' + '.join(['a'] * terms)},)\n"
    message = refusal(imported(tmp_path / "deep.py", text).deep)
    assert "several statements" in message
    assert "running.py" in message
    assert "ast.py" not in message
