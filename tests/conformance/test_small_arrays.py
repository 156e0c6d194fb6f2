"""Small arrays mean what they mean in NumPy: values, types, shapes, views and changes in place."""

import copy
import dataclasses

import numpy as np
import pytest

import rooftile as rt
from tests.conformance.like_numpy import assert_like_numpy, inputs, simulated

f32 = np.float32
EXACT, ROUNDED, WIDE = [], [], []  # WIDE: those in which NumPy picks a 64-bit type


def case(kind):
    return lambda function: kind.append(function) or function


def cases(kind):
    return pytest.mark.parametrize("function", kind, ids=lambda function: function.__name__)


@case(EXACT)
def arithmetic_broadcasts(a, b, k):
    v, w = a[0, :3], b[:3, 1]
    return v + w, 2 - v, v * b[0, 0], -v, abs(w), v**2, a[:2, :3] * w, v[:, None] - w[:2], v < w


@case(EXACT)
def arrays_are_made_of_numbers_rows_and_constants(a, b, k):
    x, y, z = a[1, :3]
    made = np.array([[x, y], [z, x]]), np.array([a[0, :2], b[0, 2:4]]), f32([x, 1, k])
    filled = np.full(2, x), np.zeros_like(a[0, :2]), np.array((k, k)), np.ones(2, f32) * y
    return made, filled, np.array([x, 0.5], dtype=f32), np.eye(2, dtype=f32) + a[:2, :2]


@case(EXACT)
def slices_have_numpys_elements(a, b, k):
    v = a[0] * 1
    of_rows = a[1, 1:3], a[-1, -3:], a[2, 2::-1], a[::2, ::-3], a[0, k : k + 2], a.T[1][1:]
    return of_rows, v[::-1], v[1:][-2:], v[[2, 0]], v[None, :2], (a * 1)[1:3, ..., 0], v[-1]


@case(EXACT)
def a_row_is_read_when_it_is_used(a, b, k):
    row, before = a[0, :3], a[0, :3].copy()
    first = row + 1
    a[0, 1] = 7
    for _ in range(k):
        a[0, :3] = row + row
    return first, before, row * 1


@case(EXACT)
def stores_read_all_before_they_write(a, b, k):
    a[0, 1:4] = a[0, :3]
    a[1, :3] += a[1, 1:4]
    a[2, :4] = a[2, ::-1]
    b[:2, :2] = b[:2, :2].T
    b[2, :2], b[3, :2] = b[3, :2], b[2, :2]
    b[2:4, 2:4] = (1, a[0, 0])
    return ()


@case(EXACT)
def updates_reach_memory(a, b, k):
    row = a[0, :3]
    row += b[0, :3]
    row *= 2
    a[k, 1:3] -= 1
    a[1:3, :2][k % 2] *= b[1, :2]
    np.multiply(b[0, :2], 3, out=b[1, :2])
    np.add(row, 1, out=row)
    b[3, :4].reshape(2, 2)[:, 0] += 1
    b[:2, :2].T[0] = 5
    return row


@case(EXACT)
def names_share_an_array(a, b, k):
    v = a[0, :3] * 1
    w, kept, tail, shallow = v, v.copy(), v[1:], copy.copy(v)
    if k:
        w += 1
    for j in range(k):
        tail[j] *= 2
    v[0] = b[0, 0]
    return v, w, kept, tail, shallow, np.asarray(v) is v


@case(EXACT)
def views_of_a_matrix_share_it(a, b, k):
    m = a[:3, :3] * 1
    flipped, row, diagonal = m.T, m[k], np.diag(m)
    flipped[0, 1] = 9
    row += b[0, :3]
    m[:, k] *= 2
    m[2 - k][k] = -1
    m[[0, 2], 1] += 3
    np.flip(m[0])[0] = 4
    m[m < -1] = 0
    return m, flipped, row, diagonal, m[k, 2 - k]


@rt.function
def doubled_in_place(v, times):
    for _ in range(times):
        v *= 2


def plain_helper(v):
    total = np.zeros(2, f32)
    total += np.array([v[0], v[1]])
    total[1] = v[2]
    return total


@case(EXACT)
def helpers_change_their_callers_array(a, b, k):
    v = a[0, :3] + 0
    doubled_in_place(v, k)
    doubled_in_place(b[0, :2], k)
    return v, plain_helper(v)


@case(EXACT)
def constants_can_change_at_run_time(a, b, k):
    total, marks, scaled = np.zeros(3, f32), f32([1, 2, 3]), np.ones(2, f32) / 2
    alias = total[:2]
    for j in range(k):
        before = total[0]
        total += a[j, :3] + before
        marks[j] = 0
    if k == 1:
        scaled *= 3
    return total, alias, marks, scaled


@case(EXACT)
def constants_take_run_time_indices(a, b, k):
    table = np.arange(40, dtype=f32).reshape(20, 2)
    rows = (a[0, :2], b[0, :2] * 2, np.ones(2, f32))
    return f32([3, 5, 8])[k], np.eye(3, dtype=f32)[k], table[k + 7], table[k, -1], rows[k]


GRAVITY = f32([0, -9.8, 1])


@case(EXACT)
def a_small_array_may_be_captured(a, b, k):
    v, own = GRAVITY, GRAVITY.copy()
    for j in range(k):
        v = v + a[j, :3]
        own += v
    return v, own, GRAVITY[k], [b[0, :3] * c for c in (GRAVITY, np.ones(3, f32))]


@case(EXACT)
def a_keyword_and_an_ellipsis_give_views(a, b, k):
    alias = np.asarray(a=(z := np.zeros(3, f32)))
    alias += a[0, :3]
    v = a[1, :3] * 1
    no_axes = v[..., 0]
    v += 1
    no_axes *= 2
    return z, v, no_axes + 0


@case(EXACT)
def rows_take_arrays_of_indices(a, b, k):
    v, corners = a[0, :3], np.array([k, 3, k], np.int32)
    picked = v[[-1, 0]], a[corners, :3], a[:2, [k, 1]], a[[[0], [1]], [k, 3]], b[0, corners]
    v[v > 0] = b[0, 0]
    return picked, tuple(reversed(v)), np.maximum([v[0], v[1]], 0)


@case(EXACT)
def loops_carry_arrays(a, b, k):
    p, v, m = a[0, :3], np.zeros(3, f32), np.eye(2, dtype=f32)
    for j in range(k):
        p, v = p + v, p
        m = m.T + b[:2, :2]
        while p[0] > 0.5:
            p = p - 1
        if j == 1:
            break
    return p, v, m


@case(EXACT)
def buffers_swap_in_a_loop(a, b, k):
    old, new = a[0, :3] * 1, a[1, :3] * 1
    for _ in range(k + 1):
        new[:] = old[::-1] + 1
        old, new = new, old
    return old, new


@case(EXACT)
def a_chosen_row_stays_a_view(a, b, k):
    v = a[0, :3]
    if k == 1:
        v = -v
    either = a[1, :3] if k else b[1, :3]
    a[0, 0], b[1, 1] = 5, 6
    seen = v + either
    v *= 2
    either[1:] = 0
    a[2, :3] = v
    return seen, v, either


@case(EXACT)
def a_carried_row_sees_stores(a, b, k):
    p = a[0, :2]
    for j in range(k + 1):
        a[0, 0] += 1
        b[j, :2] = p
        if j == 1:
            p = p * 2
    return p


@rt.function
def clamped(v):
    if v[0] < 0:
        return v
    return np.minimum(v, 0.5)


@rt.struct
class Ray:
    start: object
    step: object


@case(EXACT)
def returns_and_structs_carry_arrays(a, b, k):
    ray = Ray(a[0, :3], b[0, :3] * 1)
    for _ in range(k):
        ray = dataclasses.replace(ray, start=clamped(ray.start + ray.step))
    return ray.start, min(a[1, :2], b[1, :2], key=lambda v: v[0])


@case(EXACT)
def functions_rearrange(a, b, k):
    v, m = a[0, :3], b[:2, :2]
    joined = np.concatenate([v, m[0]]), np.stack([v, v], axis=1), np.append(v, a[1, 1])
    shaped = a[0].reshape(2, 2), (m * 1).T.ravel(), m.flatten(), np.transpose(m), np.roll(v, 1)
    repeated = np.tile(v, 2), np.repeat(v, 2), np.squeeze(v[None]), np.expand_dims(v, 0)
    return joined, shaped, repeated, np.diag(v[:2]), np.triu(m), m.trace()


@case(EXACT)
def functions_choose(a, b, k):
    v, w = a[0, :3], b[0, :3]
    chosen = np.where(v > w, v, 0), np.clip(v, -0.5, w), v.clip(0), rt.maximum(v, w), np.sign(v)
    tests = (v > 0).any(), np.all(v > -1), np.isclose(v, w, atol=1), np.array_equal(v, w)
    return chosen, tests, v.min(), a.max(axis=0), np.round(v), np.floor(v).astype(np.int32)


@case(EXACT)
def sums_are_in_numpys_order(a, b, k):
    m = a * b
    return m.sum(), m.sum(axis=1), np.sum(m[:2], 0, keepdims=True), m[0].prod(), sum(m[1])


@case(ROUNDED)
def products(a, b, k):
    v, w, m = a[0, :3], b[0, :3], a[:3, :3]
    of_vectors = v @ w, np.dot(v, w), v.dot(w), np.cross(v, w), np.outer(v[:2], w), np.vdot(v, w)
    return of_vectors, m @ v, v @ m, m[:2] @ b[:3, :2], np.dot(m, w), f32([1, 2, 3]).dot(v)


@case(ROUNDED)
def norms(a, b, k):
    norm, v = np.linalg.norm, a[0, :3]
    kinds = norm(v), norm(v, 1), norm(v, np.inf), norm(a), norm(a, axis=1), norm((v[0], v[1]))
    means = a.mean(), np.mean(a, axis=0)
    return kinds, v / norm(v), means, np.cumsum(v), a.cumsum(0)[1], a.var(), np.std(a, axis=0)


@case(ROUNDED)
def determinants_and_inverses(a, b, k):
    m = a + 4 * np.eye(4, dtype=f32)
    m[0] @= np.eye(4, dtype=f32)
    small = [np.linalg.inv(m[:n, :n]) for n in (1, 2, 3)]
    determinants = [np.linalg.det(m[:n, :n]) for n in (1, 2, 3, 4)]
    return small, np.linalg.inv(m), determinants, np.linalg.solve(m[:3, :3], b[0, :3])


@case(ROUNDED)
def math_works_on_each_element(a, b, k):
    v, w = a[0, :3], b[0, :3]
    return np.exp(v), rt.sin(v), np.hypot(v, w), abs(v) ** 0.5, np.modf(v), divmod(v, 0.3), 1 / w


@case(WIDE)
def python_numbers_are_64_bit_in_an_array(a, b, k):
    v = a[0, :3]
    total = np.zeros(3)
    for j in range(k):
        total = total + a[j, :3]
    made = np.array([v[0], 0.5]), np.array([int(k), 2]), v * (1, 2, 3), np.array([k, k]) / 2
    return made, total, v.argmax(), np.argmin(a, axis=0), (v > 0).sum(), np.dot(2.0, v), v.tolist()


@case(WIDE)
def bools_and_choices_have_numpys_types(a, b, k):
    up = a[0, :3] > 0
    of_bools = up**2, np.square(up), np.conj(up), np.round(up), np.count_nonzero(up), up + up
    return of_bools, np.where(k > 0, 1.0, 2) * a[0, 0], np.where(up, 1, 2)


@case(WIDE)
def a_change_that_is_undone_was_still_seen(a, b, k):
    m = np.eye(3)
    row = m[k]
    m[0, 0] = 5
    seen = row * 1
    m[0, 0] = 1
    return seen


@simulated
@cases(EXACT)
def test_it_has_numpys_bits(on, function):
    assert_like_numpy(on, function, inputs(f32))


@simulated
@cases(ROUNDED)
def test_it_is_numpys_but_for_rounding(on, function):
    assert_like_numpy(on, function, inputs(f32), 2e-5)


@simulated
@cases(WIDE)
def test_it_has_numpys_wide_types(on, function):
    assert_like_numpy(on, function, inputs(f32))


def algebra(a, b, k):
    m, v = a[:3, :3] + 4 * np.eye(3, dtype=f32), b[0, :3]
    return np.linalg.inv(m) @ v, np.linalg.det(m), np.cross(v, m[k]), np.linalg.norm(v)


@cases([loops_carry_arrays, a_chosen_row_stays_a_view, algebra])
def test_every_device_has_them(on, function):
    assert_like_numpy(on, function, inputs(f32), 2e-5)


@rt.function
def added(total, k, v):
    total[k, :3] += v


@rt.function
def stored_as_a_sum(total, k, v):
    total[k, :3] = total[k, :3] + v


@rt.function
def added_to_a_whole_row(total, k, v):
    total[k] += v


@pytest.mark.parametrize("add", [added, stored_as_a_sum, added_to_a_whole_row])
def test_units_may_share_a_row_that_they_update(on, add):
    @rt.kernel
    def scatter(v, rows, total):
        i = rt.position()
        add(total, rows[i], v[i, :3])

    rng = np.random.default_rng(0)
    v, rows = rng.integers(0, 9, (300, 3)).astype(f32), rng.integers(0, 4, 300, np.int32)
    np.add.at(want := np.zeros((4, 3), f32), rows, v)
    assert (on.result(scatter.over(300), v, rows, shape=(4, 3), dtype=f32) == want).all()


def test_a_short_row_is_refused_before_anything_is_written(on):
    @rt.kernel
    def shift(x, out):
        i = rt.position()
        out[i, 0] = 1
        if i == 3:
            out[i, :3] = x[i, 1:4]

    out = np.zeros((4, 3), f32)
    with pytest.raises(rt.LaunchError, match="at least 4 elements along axis 1 of x, which has 3"):
        on.run(shift.over(4), np.ones((4, 3), f32), out)
    assert not out.any()


def test_a_singular_matrix_raises_as_in_numpy(on):
    @rt.kernel
    def invert(m):
        m[:2, :2] = np.linalg.inv(m[:2, :2])

    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        on.run(invert.over(1), f32([[1, 2], [2, 4]]))


def test_a_launch_sees_a_change_to_a_captured_array(on):
    wind = f32([1, 2])

    @rt.kernel
    def blow(out):
        out[:2] = 2 * wind

    assert on.result(blow.over(1), shape=2, dtype=f32).tolist() == [2, 4]
    wind[1] = 5
    assert on.result(blow.over(1), shape=2, dtype=f32).tolist() == [2, 10]


def test_a_plane_sums_and_shuffles_them(on):
    @rt.kernel
    def exchange(z, out):
        i = rt.unit_pos()
        out[i, :2] = rt.plane_sum(z[i, :2]) + rt.plane_shuffle_xor(z[i, :2] * 2, 1)

    z = (np.arange(8).reshape(4, 2) * (1 + 2j)).astype(np.complex64)
    got = on.result(exchange[1, 4], z, shape=z.shape, dtype=z.dtype)
    assert (got == z.sum(axis=0) + 2 * z[[1, 0, 3, 2]]).all()


@simulated
def test_print_shows_the_elements(on, capsys):
    @rt.kernel
    def show(x):
        print(x[0, :2], f"{x[:2, :2] / 2:.2f}", x[1, 1] * 1j)

    on.run(show.over(1), f32([[1, 2], [3, 4]]))
    assert capsys.readouterr().out == "[1.0 2.0] [[0.50 1.00] [1.50 2.00]] (0.0+4.0j)\n"
