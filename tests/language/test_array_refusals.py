"""What a small array cannot do as NumPy would is an error that says what to write."""

import numpy as np
import pytest

import rooftile as rt

UP = np.float32([0, 1, 0])
REFUSED = []


def refused(text):
    return lambda function: REFUSED.append((function, text)) or function


@refused("Part them with .copy")
def an_alias_that_a_branch_chose_is_changed(x, k):
    v = w = x[0, :3] * 1
    if k:
        w = w + 1
    v += 1
    x[0, :3] = w


@refused("cannot change an array from outside")
def a_captured_array_is_updated(x, k):
    v = UP
    v += 1


@refused("cannot change an array from outside")
def a_captured_array_is_written(x, k):
    UP[k] = 2


@refused("take a row with constant bounds")
def a_row_has_no_bounds(x, k):
    x[0, 0] = np.linalg.norm(x[1])


@refused("1 to 16 elements")
def an_array_is_too_large(x, k):
    x[0, 0] = (x[:5, :4] * 2).sum()


@refused("cannot be broadcast")
def shapes_differ(x, k):
    x[0, :3] = x[1, :3] + x[2, :2]


@refused("cannot be stored in place in an array of i32")
def floats_are_added_to_ints(x, k):
    v = np.zeros(3, np.int32)
    v += x[0, :3]


@refused("unless they are given a dtype")
def a_loop_changes_the_type(x, k):
    v = x[0, :3]
    for _ in range(k):
        v = v + np.ones(3)
    x[0, :3] = v


@refused("Loop over them")
def a_tensor_is_written_through_indices(x, k):
    x[np.array([k, 1]), :3] += 1


@refused("no single truth")
def an_array_is_a_condition(x, k):
    if x[0, :3] > 0:
        x[0, 0] = 1


@refused("Take .real or abs")
def a_complex_number_is_stored_as_a_real_one(x, k):
    x[0, 0] = 1j * k


@rt.kernel
def call(function, x, k):
    function(x, k)


@pytest.mark.parametrize(("function", "text"), REFUSED, ids=[f.__name__ for f, _ in REFUSED])
def test_it_is_refused(function, text):
    with pytest.raises(rt.CompileError, match=text):
        call.over(1)(rt.function(function), rt.zeros((5, 4), rt.f32, "sim"), 1)
    assert UP.tolist() == [0, 1, 0]
