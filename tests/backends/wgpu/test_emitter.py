"""Checks, barriers and floats, where a driver is most apt to change a kernel's meaning."""

import itertools
import re

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.wgpu.nesting import MAX_NESTING
from rooftile.backends.wgpu.shader import SMALL_INT
from tests.backends.wgpu.variants import add, bare


def test_a_fault_waits_for_the_next_read_and_writes_nothing():
    whole = rt.zeros(8, rt.i32)
    add.over(5)(whole[:4], 1)
    with pytest.raises(IndexError, match=r"(?s)4.*\(4,\).*x\[rt.position\(\)\] \+= amount"):
        whole.numpy()
    assert whole.numpy().tolist() == [1] * 4 + [0] * 4


def test_a_unit_that_faults_leaves_its_endless_loop():
    @rt.kernel
    def search(x, out):
        i = 0
        while x[i] != 1:
            i += 1
        out[0] = i

    out = rt.zeros(1, rt.i32)
    search.over(1)(rt.zeros(4, rt.i32), out)
    with pytest.raises(IndexError):
        rt.synchronize()
    assert int(out[0]) == 0


def test_a_cube_stops_at_the_barrier_after_a_fault_and_the_others_go_on():
    @rt.kernel
    def rounds(where, out, count):
        board, unit, cube = rt.shared(32, rt.i32), rt.unit_pos(), rt.cube_pos()
        for turn in range(count):
            board[where[cube, turn, unit]] = turn + 1
            rt.sync_cube()
            out[cube, unit] = board[31 - unit]
            rt.sync_cube()

    where, out = np.tile(np.arange(32, dtype=np.int32), (2, 5, 1)), rt.zeros((2, 32), rt.i32)
    where[0, 2, 17] = 32
    rounds[2, 32](rt.asarray(where), out, 5)
    with pytest.raises(IndexError, match="32"):
        rt.synchronize()
    assert out.numpy().tolist() == [[2] * 32, [5] * 32]


def test_what_an_earlier_kernel_left_in_shared_memory_stops_no_cube():
    @rt.kernel(checked=False)
    def litter(x):
        board = rt.shared(256, rt.i32)
        board[rt.unit_pos()] = x[0]
        rt.sync_cube()
        x[1] = board[x[0]]

    @rt.kernel
    def arrive(out):
        for _ in range(2):
            rt.sync_cube()
        out[rt.cube_pos()] = 1

    for left in (1, 2):
        x, out = rt.asarray(np.int32([left, 0])), rt.zeros(64, rt.i32)
        litter[64, 256](x)
        arrive[64, 16](out)
        assert out.numpy().all()


def test_a_kernel_goes_on_after_more_checks_and_barriers_than_a_driver_can_nest():
    @rt.kernel
    def hops(x, out):
        at = rt.unit_pos()
        for step in rt.unroll(range(84)):
            at = int(x[at])
            if step % 21 == 0:
                rt.sync_cube()
        out[rt.unit_pos()] = at

    out = rt.zeros(5, rt.i32)
    hops[1, 5](rt.asarray(np.int32([1, 2, 3, 4, 0])), out)
    assert out.numpy().tolist() == [4, 0, 1, 2, 3]


@rt.kernel
def exits(x: rt.Tensor, out: rt.Tensor, count: rt.Const):
    i = rt.position()
    wanted = x[i]
    for j in rt.unroll(range(count)):
        if wanted == j:
            break
        out[i] = j + 1
    assert out[i] == wanted


def test_the_deepest_nesting_is_right_and_any_deeper_is_refused():
    count = MAX_NESTING - 1  # the launch's own guard is a level
    x, out = rt.asarray(np.arange(count + 1, dtype=np.int32)), rt.zeros(count + 1, rt.i32)
    exits.over(len(x))(x, out, count)
    assert out.numpy().tolist() == list(range(count + 1))
    with pytest.raises(rt.CompileError, match=f"{MAX_NESTING + 1} levels deep.*run-time loop"):
        exits.over(len(x))(x, out, count + 1)


def test_a_barrier_orders_global_memory_only_between_accesses_to_it():
    @rt.kernel
    def rotate(x, out, count):
        board, unit = rt.shared(64, rt.i32), rt.unit_pos()
        board[unit] = x[unit]
        rt.sync_cube()
        out[unit] = board[63 - unit]
        for _ in range(count):
            rt.sync_cube()
            following = out[(unit + 1) % 64]
            rt.sync_cube()
            out[unit] = following

    args = rt.asarray(np.arange(64, dtype=np.int32)), rt.zeros(64, rt.i32), 3
    source = rotate[1, 64].compile(*args).source
    before_each = re.split("workgroupBarrier|workgroupUniformLoad", source)[:-1]
    assert ["storageBarrier" in text for text in before_each[-3:]] == [False, True, True]
    rotate[1, 64](*args)
    assert np.array_equal(args[1].numpy(), np.roll(np.arange(64)[::-1], -3))


def test_int_arguments_count_in_32_bits_until_one_is_large(gpu):
    @rt.kernel
    def span(out, first, last):
        for i in range(first, last + 1):
            out[0] += i

    if rt.i64 not in gpu.properties.dtypes:
        pytest.skip("this adapter has no 64-bit ints")
    assert "1li)" not in span.over(1).compile(rt.zeros(1, rt.i64), 0, 1).source
    for first in (5, SMALL_INT - 2, SMALL_INT - 1, -SMALL_INT, -SMALL_INT - 1, 2**32 + 5, -(2**40)):
        span.over(1)(out := rt.zeros(1, rt.i64), first, first + 2)
        assert int(out[0]) == 3 * first + 3


# What shader compilers like to rewrite, in ways that change NaNs, infinities, zeros or roundings.
FORMS = [
    lambda a, b, c: a if a < b else b,
    lambda a, b, c: b if a >= b else a,
    lambda a, b, c: not a < b,
    lambda a, b, c: (a >= b) & (a >= c),
    lambda a, b, c: (a < b) | (a >= b),
    lambda a, b, c: (a < b) | (a > b),
    lambda a, b, c: a <= a,
    lambda a, b, c: -a if a < 0 else a,
    lambda a, b, c: a * 0,
    lambda a, b, c: a + b - b,
    lambda a, b, c: a + b == a,
    lambda a, b, c: a + b != b,
    lambda a, b, c: a + b >= a + c,
    lambda a, b, c: a == -a,
    lambda a, b, c: -abs(a) >= b,
    lambda a, b, c: -(a - b),
    lambda a, b, c: c + a if a < b else c,
    lambda a, b, c: a + c * (b - a),
    lambda a, b, c: a * (1 - c) + b * c,
    lambda a, b, c: a / b,
    lambda a, b, c: (a + b) - (a + b),
    lambda a, b, c: (a + b) / (a + b),
    lambda a, b, c: a * b - a * b,
]


def test_float_arithmetic_is_not_rewritten():
    forms = tuple(map(rt.function, FORMS))

    @rt.kernel(checked=False)
    def evaluate(x, out):
        i = rt.position()
        for j in rt.unroll(range(len(forms))):
            out[j, i] = forms[j](x[j, i, 0], x[j, i, 1], x[j, i, 2])

    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2**25]
    x = np.float32(list(itertools.product(values, repeat=3)))
    out = rt.zeros((len(FORMS), len(x)))
    evaluate.over(len(x))(rt.asarray(np.stack([x] * len(FORMS))), out)
    with np.errstate(all="ignore"):
        want = np.float32([[form(*row) for row in x] for form in FORMS])
    got = out.numpy()
    wrong = (got.view(np.uint32) != want.view(np.uint32)) & ~(np.isnan(got) & np.isnan(want))
    assert not wrong.any(), [(j, x[i], got[j, i]) for j, i in np.argwhere(wrong)[:9]]


def test_two_loads_of_one_element_do_not_cancel():
    @rt.kernel
    def cancel(x, out):
        i = rt.position()
        out[i, 0], out[i, 1], out[i, 2] = x[i] - x[i], x[i] + -x[i], x[i] / x[i]
        out[i, 3] = x[i] * 2 - x[i] * 2

    out = rt.zeros((2, 4))
    cancel.over(2)(rt.asarray(np.float32([np.inf, np.nan])), out)
    assert np.isnan(out.numpy()).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_and_remainders_are_exact_at_every_magnitude(gpu, dtype):
    @rt.kernel
    def rounded(x, out):
        i = rt.position()
        v = x[i]
        for k, value in enumerate((rt.trunc(v), rt.floor(v), rt.ceil(v), rt.rint(v), v % 7)):
            out[k, i] = value

    if not any(ours == dtype for ours in gpu.properties.dtypes):
        pytest.skip("this adapter has no f64")
    sizes = np.random.default_rng(0).uniform(1, 2, 280) * 2.0 ** (np.arange(280) // 4 - 4)
    sizes = np.array([*sizes, 0, 0.5, 1.5, 2.5, np.nextafter(dtype(0.5), dtype(0))], dtype)
    x = np.concatenate([sizes, -sizes])
    rounded.over(len(x))(rt.asarray(x), out := rt.zeros((5, len(x)), dtype))
    want = np.array([np.trunc(x), np.floor(x), np.ceil(x), np.rint(x), x % 7])
    assert out.numpy().tobytes() == want.tobytes()


def test_a_device_with_no_optional_feature_computes_in_32_bits():
    @rt.kernel
    def halves(x, n):
        i = rt.position()
        x[i] = rt.exp(x[i]) * (i / n)

    x = rt.zeros(4, rt.f32, bare())
    halves.over(4)(x, 2)
    assert x.numpy().tolist() == [0, 0.5, 1, 1.5]
    with pytest.raises(rt.LaunchError, match="no 64-bit ints"):
        halves.over(4)(x, 2**31)


def test_ops_need_no_optional_feature():
    a = np.arange(35, dtype=np.float32).reshape(5, 7)
    x = rt.asarray(a, bare())
    with rt.settings(tune_effort="off"):
        assert np.array_equal(ops.sum(x, axis=1).numpy(), a.sum(1))
        assert np.array_equal(ops.matmul(x, x.T).numpy(), a @ a.T)
