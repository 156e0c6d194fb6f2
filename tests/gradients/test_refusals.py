"""What has no gradient is an error that names its line, and nothing is written."""

from types import SimpleNamespace

import numpy as np
import pytest

import rooftile as rt
from tests.devices import DEVICES
from tests.gradients.checking import gradients_of


def refusal(launcher, error, device="sim", ids=(3, 1, 0, 1)):
    x = np.float32([1, 2, 3, 4, 5])
    arguments = {"x": x, "ids": np.int32(ids), "out": x * 0}
    with pytest.raises(error) as caught:
        gradients_of(launcher, arguments, {"out": x}, ["x", "out"], device)
        rt.synchronize()
    return str(caught.value)


@rt.kernel
def shifted(x, ids, out):
    i = rt.position()
    out[i] = out[i + 1] + x[i]


@rt.kernel
def last_wins(x, ids, out):
    out[0] = x[rt.position()]


@rt.kernel
def exchanged(x, ids, out):
    rt.atomic_exchange(out, ids[rt.position()], x[0])


@rt.kernel
def greatest(x, ids, out):
    rt.atomic_max(out, 0, x[rt.position()])


@rt.kernel
def queued(x, ids, out):
    out[rt.atomic_add(ids, 2, 1)] = x[rt.position()]


@rt.kernel
def running(x, ids, out):
    out[rt.position()] = rt.atomic_add(x, 0, 1.0)


@rt.kernel
def halved_by_bits(x, ids, out):
    i = rt.position()
    out[i] = rt.bitcast(rt.bitcast(x[i], rt.i32) - (1 << 23), rt.f32)


@rt.function
def square_at(x, i):
    return x[i] ** 2


square_at.gradient(lambda x, i, gradient: (None, None))


@rt.function
def dotted(v, w):
    return (v * w).sum()


dotted.gradient(lambda v, w, gradient: (gradient * w, gradient * w))


@rt.kernel
def unbounded(x, ids, out):
    out[rt.position()] = dotted(x[3:], x[3:5])


@rt.function
def scaled(v, factor):
    return v * factor()


scaled.gradient(lambda v, factor, gradient: (gradient * factor(), None))


@rt.kernel
def captured(x, ids, out):
    v = x[rt.position()]
    out[rt.position()] = scaled(v, lambda: v)


@rt.kernel
def hidden(x, ids, out):
    out[rt.position()] = square_at(x, rt.position())


@rt.function
def twice(v, out):
    return 2 * v


@twice.gradient
def _(v, out, gradient):
    out[4] = gradient
    return gradient, None


@rt.kernel
def noted(x, ids, out):
    out[rt.position()] = twice(x[rt.position()], out)


@pytest.mark.parametrize(
    ("kernel", "cause", "line"),
    [
        (shifted, "another reads or writes", "out[i] = out[i + 1] + x[i]"),
        (last_wins, "another reads or writes", "out[0] = x[rt.position()]"),
        (exchanged, "atomic exchange", "rt.atomic_exchange("),
        (greatest, "atomic max", "rt.atomic_max("),
        (queued, "what this atomic gives", "rt.atomic_add(ids"),
        (running, "what this atomic gives", "rt.atomic_add(x"),
        (halved_by_bits, "bits", "rt.bitcast(rt.bitcast("),
        (hidden, "only its arguments", "square_at(x, rt.position())"),
        (unbounded, "must be None", "dotted(x[3:], x[3:5])"),
        (captured, "only its arguments", "scaled(v, lambda: v)"),
        (noted, "writes an array", "out[4] = gradient"),
    ],
)
def test_what_is_plain_from_the_kernel_is_a_compile_error(kernel, cause, line):
    message = refusal(kernel.over(4), rt.CompileError)
    assert cause in message
    assert line in message


def test_a_kernel_in_cubes():
    @rt.kernel
    def copy(x, ids, out):
        out[rt.unit_pos()] = x[rt.unit_pos()]

    assert "launched in cubes" in refusal(copy[1, 4], rt.CompileError)


@rt.kernel
def scattered(x, ids, out):
    i = rt.position()
    out[ids[i]] = x[i]


@rt.kernel
def read_while_added(x, ids, out):
    i = rt.position()
    out[ids[i]] += x[i] * out[ids[0] - 2]


@rt.kernel
def guarded_shift(x, ids, out):
    i = rt.position()
    if ids[i] == 1:
        out[i] = out[ids[i]] * x[i]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", [scattered, read_while_added, guarded_shift])
def test_a_race_that_only_the_data_shows_is_found_by_running(kernel, device):
    message = refusal(kernel.over(4), rt.KernelError, device)
    assert "no gradient: one unit writes an element of out" in message
    assert "out[ids[" in message


def test_a_scatter_with_no_repeats_has_a_gradient():
    x = np.float32([1, 2, 3, 4])
    arguments = {"x": x, "ids": np.int32([3, 1, 0]), "out": x * 0}
    got = gradients_of(scattered.over(3), arguments, {"out": x}, ["x", "out"])
    assert got["x"].tolist() == [4, 2, 1, 0]
    assert got["out"].tolist() == [0, 0, 3, 0]


def test_a_bad_index_is_found_before_the_search_for_races():
    assert "index 9 is out of range" in refusal(scattered.over(4), IndexError, "cpu", (0, 9, 1, 2))


@pytest.mark.parametrize(
    ("gradient", "problem"),
    [
        (lambda v, w, gradient: gradient, "must return a tuple"),
        (lambda v, w, gradient: (np.array([gradient] * 2), None), "has shape (2,), not ()"),
    ],
)
def test_a_gradient_of_the_wrong_form(gradient, problem):
    @rt.function
    def product(v, w):
        return v * w

    @rt.kernel
    def squares(x, ids, out):
        out[rt.position()] = product(x[0], x[1])

    product.gradient(gradient)
    assert problem in refusal(squares.over(4), rt.CompileError)
    with pytest.raises(rt.CompileError, match="must take its 2 arguments, and then"):
        product.gradient(lambda v, w: None)


@rt.function
def changed_later(f, x):
    v = x[:2].copy()
    same = f(v)
    v *= 2
    return same[0]


@pytest.mark.parametrize(
    ("f", "use", "problem"),
    [
        (lambda v: v, lambda f, x: f(x[:2])[0], "cannot return a view"),
        (lambda v: v if v[0] > 0 else -v, lambda f, x: f(x[:2])[0], "cannot return a view"),
        (lambda v: v > 0, lambda f, x: f(x[0]) + x[0], "returns no float"),
        (lambda v: SimpleNamespace(v=v), lambda f, x: f(x[0]).v, "return a SimpleNamespace"),
        (lambda v: v, changed_later, "changed in place"),
    ],
)
def test_a_result_that_a_gradient_would_not_cover(f, use, problem):
    f = rt.function(f)
    f.gradient(lambda v, gradient: None)

    @rt.kernel
    def apply(x, ids, out):
        out[rt.position()] = use(f, x)

    assert problem in refusal(apply.over(4), rt.CompileError)
