"""Under `over`, updates of an element count every unit's part."""

import itertools
import operator

import numpy as np
import pytest

import rooftile as rt

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 5, 300, np.int32)


@rt.kernel
def scatter(update, labels, values, total, bins):
    i = rt.position()
    total[0] = update(total[0], values[i])
    bins[labels[i]] = update(bins[labels[i]], values[i])


@pytest.mark.parametrize(
    ("update", "dtype", "given"),
    [
        ("iadd", "i4", "i4"),
        ("isub", "f4", "f4"),
        ("imul", "u4", "u4"),
        ("imul", "f4", "f4"),
        ("iand", "u1", "u1"),
        ("ior", "?", "?"),
        ("ixor", "i2", "i4"),
        ("iadd", "i8", "i4"),
        ("iadd", "f8", "f4"),
        ("iadd", "f4", "f8"),
        ("iadd", "f2", "f2"),
        ("iadd", "i4", "f4"),
    ],
)
def test_every_units_part_counts(on, update, dtype, given):
    on.needs(np.dtype(dtype), np.dtype(given))
    if "f" in given:  # exact in any order
        values = np.tile([2, 0.5, -1] if update == "imul" else [1, 2, 3], 100).astype(given)
    else:
        values = RANDOM.integers(0, 128, 300) | (update == "imul") | 0x41 * (update == "iand")
        values = (values > 125 if given == "?" else values).astype(given)
    start = {"imul": 1, "iand": 255}.get(update, 0)
    total, bins = np.full(1, start, dtype), np.full(5, start, dtype)
    expected = np.full(6, start, dtype)
    with np.errstate(all="ignore"):
        for label, value in zip(LABELS, values, strict=True):
            for at in (5, label):
                expected[at] = np.array(getattr(operator, update)(expected[at], value)).astype(
                    dtype
                )
    on.run(scatter.over(300), getattr(operator, update), LABELS, values, total, bins)
    assert [*bins, *total] == [*expected]


def test_updates_of_rows_neighbours_and_an_array_with_no_axes(on):
    @rt.kernel
    def spread(x, rows, near, total):
        i, j = rt.position()
        rows[i] += x[i, j]
        near[i, j] += x[i, j]
        near[i, j + 1] -= 2 * x[i, j]
        if x[i, j] > 4:
            total += x[i, j]

    x = RANDOM.integers(0, 9, (7, 70), np.int32)
    rows, near, total = np.zeros(7, np.int32), np.zeros((7, 71), np.int32), np.zeros((), np.int32)
    on.run(spread.over(x.shape), x, rows, near, total)
    assert (rows == x.sum(1)).all() and total == x[x > 4].sum()
    assert (near == np.pad(x, [(0, 0), (0, 1)]) - 2 * np.pad(x, [(0, 0), (1, 0)])).all()


def test_an_update_that_is_spelled_out_counts_where_only_the_data_shares_it(on):
    @rt.kernel
    def gather(labels, x, counts, peaks):
        label, value = labels[rt.position()], x[rt.position()]
        counts[label] = counts[label] + 1
        peaks[label] = max(peaks[label], value)

    x = RANDOM.standard_normal(300, np.float32)
    x[::7] = np.nan
    counts, peaks = np.zeros(5, np.int32), np.full(5, -9, np.float32)
    on.run(gather.over(300), LABELS, x, counts, peaks)
    assert (counts == np.bincount(LABELS)).all()
    assert [*peaks] == [np.nanmax(x[LABELS == label]) for label in range(5)]


@rt.function
def spelled_out(x, i, out):
    out[0] = out[0] + x[i]


@rt.function
def keeps_the_best(x, i, out):
    if x[i] > out[0]:
        out[0] = x[i]


@rt.function
def divides(x, i, out):
    out[0] //= x[i]


@rt.function
def hands_out_places(x, i, out):
    if x[i] > 0:
        out[1 + out[0]] = x[i]
        out[0] += 1


@rt.kernel
def calls(function, x, out):
    function(x, rt.position(), out)


@pytest.mark.parametrize("function", [spelled_out, keeps_the_best, divides, hands_out_places])
def test_any_other_read_and_write_of_a_shared_element_is_a_fault(on, function):
    x, expected = np.arange(1, 65, dtype=np.int32), np.zeros(70, np.int32)
    function(x, 0, expected)
    assert (on.result(calls.over(1), function, x, shape=70) == expected).all()
    with pytest.raises(rt.KernelError, match=r"other units read that element|race"):
        on.result(calls.over(64), function, x, shape=70)


@pytest.mark.parametrize(
    ("place", "most"),
    [
        (lambda i: i // 2, 1),
        (lambda i: 1 + (i >> 3), 1),
        (lambda i: 2 * (i % 5), 5),
        (lambda i: i & 11, 4),
    ],
)
def test_an_index_that_repeats_is_a_fault_once_it_does(on, place, most):
    @rt.kernel
    def rewrite(out):
        k = place(rt.position())
        out[k] = out[k] * 2 + 1

    assert on.result(rewrite.over(most), shape=20).sum() == most
    with pytest.raises(rt.KernelError, match=r"other units read that element|race"):
        on.result(rewrite.over(most + 1), shape=20)


@rt.function
def halves(labels, i, out):
    out[i // 2] = out[i // 2] * 2 + 1


@rt.function
def scales(labels, i, out):
    out[labels[i]] /= 2


@rt.function
def keeps_the_last(labels, i, out):
    if 300 - i > out[labels[i]]:
        out[labels[i]] = 300 - i


@rt.function
def adds_vectors(labels, i, out):
    out.store(0, out.load(0, 4) + 1)


@pytest.mark.parametrize("function", [halves, scales, keeps_the_last, adds_vectors])
def test_the_cpu_notices_an_update_that_it_would_lose(function):
    on_lanes = rt.kernel(plane_dim=4)(calls.__wrapped__)  # one unit at a time would lose none
    with pytest.raises(rt.KernelError, match="other units read that element"):
        on_lanes.over(300)(function, np.sort(LABELS), np.ones(300, np.float32))


def test_what_only_the_data_keeps_apart_is_no_fault(on):
    marks = on.name == "cpu"  # a race, though a harmless one

    @rt.kernel
    def rewrite(order, labels, x, rows, seen):
        i, j = rt.position()
        rows[order[i], j] = rows[order[i], j] * 3 + j
        if j == 0:
            a, b = order[i], order[i] + 300 * (i % 2)  # the same element, for every other unit
            x[a], x[b] = x[a] + x[b], x[a] - x[b]
            if marks and not seen[labels[i]]:
                seen[labels[i]] = 1

    order, x = RANDOM.permutation(300).astype(np.int32), RANDOM.integers(0, 99, 600, np.int32)
    rows, seen, expected = np.ones((300, 21), np.int32), np.zeros(5, np.int32), x.copy()
    for i, a in enumerate(order):
        b = a + 300 * (i % 2)
        expected[a], expected[b] = expected[a] + expected[b], expected[a] - expected[b]
    on.run(rewrite.over(rows.shape), order, LABELS, x, rows, seen)
    assert (rows == 3 + np.arange(21)).all() and (x == expected).all()
    assert seen.all() == marks


def test_one_unit_may_rewrite_an_element_that_only_it_reads(on):
    @rt.kernel
    def one_of_them(x, out):
        if x[rt.position()] == 7:
            out[0] = out[0] * 2 + 1
            out[0] = out[0] // 3 + out[0]

    on.run(one_of_them.over(64), np.arange(64, dtype=np.int32), out := np.int32([10]))
    assert out[0] == 28


def test_two_views_of_one_array_share_its_elements():
    @rt.kernel
    def flow(left, right, flux):
        i = rt.position()
        left[i] -= flux[i]
        right[i] += flux[i]

    flux, level = RANDOM.integers(0, 9, 99_999), np.zeros(100_000, np.int64)
    flow.over(len(flux))(level[:-1], level[1:], flux)
    assert (level == -np.diff(flux, prepend=0, append=0)).all()
    assert "atomic" not in flow.over(9).compile(level[:9], level[9:], flux).ir


def test_a_unit_reads_back_what_its_own_update_left(on):
    @rt.kernel
    def hand_out(labels, counts, total, order, ranks):
        i = rt.position()
        total[0] += 1
        counts[labels[i]] -= 1
        order[total[0] - 1] = i
        if i % 2:
            total[1] += 3
        counts[labels[i]] += 3
        ranks[total[0] - 1] = total[0]

    counts, total, order, ranks = (np.zeros(n, np.int32) for n in (5, 2, 300, 300))
    on.run(hand_out.over(300), LABELS, counts, total, order, ranks)
    assert sorted(order) == [*range(300)] and [*ranks] == [*range(1, 301)]
    assert [*total] == [300, 450] and (counts == 2 * np.bincount(LABELS)).all()


def test_it_may_spell_the_element_another_way(on):
    @rt.kernel
    def hand_out(counts, order):
        counts[1:][0] += 1
        order[counts[1] - 1] = rt.position()

    assert sorted(on.result(hand_out.over(300), np.zeros(2, np.int32), shape=300)) == [*range(300)]


def test_a_write_between_an_update_and_a_read_is_seen():
    @rt.kernel
    def overwrite(order, x, same, other, out):
        i = rt.position()
        x[order[i]] += 1
        if i % 3 == 0:
            x[same[i]] = 50
        elif i % 3 == 1:
            other[order[i]] = 70
        out[i] = x[order[i]]

    order, x, out = RANDOM.permutation(300), np.zeros(300, np.int32), np.zeros(300, np.int32)
    overwrite.over(300)(order, x, order, x[:], out)
    assert [*out] == [50, 70, 1] * 100


def test_an_update_through_two_arguments_that_are_one_array(on):
    @rt.kernel
    def count(labels, new, old):
        i = rt.position()
        new[labels[i], 1] = old[labels[i], 1] + 1

    @rt.kernel
    def total(new, old):
        new[-1] = old[-1] + rt.position()

    labels, bins = rt.asarray(LABELS, on.name), rt.zeros((5, 2), rt.i32, on.name)
    count.over(300)(labels, bins, bins[:])
    assert (bins.numpy()[:, 1] == np.bincount(LABELS)).all()
    total.over(1)(bins[0], bins[1])
    assert bins[0, 1] == bins[1, 1]
    with pytest.raises(rt.KernelError, match=r"other units read that element|race"):
        total.over(300)(bins[0], bins[0])
        rt.synchronize()


def test_misaligned_elements_are_updated_too():
    records = np.zeros(5, [("flag", "u1"), ("count", "i4")])
    scatter.over(300)(operator.iadd, LABELS, LABELS, np.zeros(1, np.int32), records["count"])
    assert (records["count"] == np.bincount(LABELS, LABELS)).all()


@rt.kernel
def counts(places, out, a: int, b: int):
    for place in places(*rt.position(), a, b):
        out[place] += 1


def grid_stride(i, j, a, b):
    for k in range(4 * i + j, 40, a):
        yield k, 0


def chunk(i, j, a, b):
    for k in range(i * a, min((i + 1) * a, 40)):
        yield k, j


OWN = [
    (lambda i, j, a, b: [(i, j), (i, j + 4)], 0, 0),
    (lambda i, j, a, b: [(j, 2 * i), (j, 2 * i + 1)], 0, 0),
    (lambda i, j, a, b: [(i * a + j, b)], 4, 1),
    (lambda i, j, a, b: [divmod(4 * i + j, a)], 5, 0),
    (lambda i, j, a, b: [((i + b) % a, j)], 3, 2),
    (lambda i, j, a, b: [(i, 2 * j + (i + a) % 2)], 1, 0),
    (lambda i, j, a, b: [(a - i, rt.i32(j))], 2, 0),
    (grid_stride, 12, 0),
    (chunk, 7, 0),
]


@pytest.mark.parametrize(("places", "a", "b"), OWN)
def test_an_element_that_is_the_units_own_needs_no_atomic(places, a, b):
    out = np.zeros((40, 40), np.int32)
    assert "atomic" not in counts.over((3, 4)).compile(rt.function(places), out, a, b).ir


@pytest.mark.parametrize("places", [places for places, _, _ in OWN[2:]])
def test_the_check_at_launch_never_takes_a_shared_element_for_an_own_one(places):
    """The simulator would find the race."""
    for shape, a, b in itertools.product([(1, 1), (3, 1), (3, 4), (2, 5)], [2, 3, 4, 12], [0, 2]):
        expected, out = np.zeros((40, 40), np.int32), rt.zeros((40, 40), rt.i32, "sim")
        for unit in np.ndindex(shape):
            for place in places(*unit, a, b):
                expected[place] += 1
        counts.over(shape)(rt.function(places), out, a, b)
        assert (out.numpy() == expected).all()


@rt.kernel
def counts_affine(out, factors: rt.Const):
    i, j = rt.position()
    for a, b, c, count, start, modulus in factors:
        for k in range(count):
            out[(a * i + b * j + c * k + start) % modulus] += 1


@pytest.mark.parametrize("seed", range(4))
def test_random_affine_updates_all_count(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        a, b, c = random.choice([0, 1, 1, 2, 3, 4, 6, 12, -1, -4], 3).tolist()
        modulus = int(random.choice([7, 12, 200]))
        factors = [(a, b, c, int(random.integers(1, 4)), 60, modulus)]
        factors += [(a, b, c, 1, int(random.integers(50, 70)), modulus)] * int(random.integers(2))
        shape = tuple(random.integers(1, 5, 2).tolist())
        expected, out = np.zeros(200, np.int32), rt.zeros(200, rt.i32, "sim")
        for (i, j), (a, b, c, count, start, modulus) in itertools.product(
            np.ndindex(shape), factors
        ):
            np.add.at(expected, (a * i + b * j + c * np.arange(count) + start) % modulus, 1)
        counts_affine.over(shape)(out, factors)
        assert (out.numpy() == expected).all(), (factors, shape)


@pytest.mark.parametrize("shape", [(1, 1), (3, 85), (37, 129)])
def test_totals_take_the_parts_of_units_that_loop_or_leave_early(on, shape):
    @rt.kernel
    def survey(x, where, sums, extremes, flags):
        row, col = rt.position()
        v = x[row, col]
        rt.atomic_min(extremes, 0, v)
        rt.atomic_max(extremes, 1, v)
        if v < -50:
            return
        for _ in range(col % 3):
            sums[where[0]] += v
        flags[0] |= rt.i32(1) << col % 20
        if v > 1000:  # which no unit does
            flags[99] |= 1

    x = RANDOM.integers(-99, 100, shape).astype(np.float32)
    sums, extremes, flags = np.float32([-0.0, 7]), np.float32([200, -200]), np.int32([0])
    on.run(survey.over(shape), x, np.int32([1]), sums, extremes, flags)
    columns = np.indices(shape)[1][x >= -50]
    assert sums.tobytes() == np.float32([-0.0, 7 + x[x >= -50] @ (columns % 3)]).tobytes()
    assert [*extremes, *flags] == [x.min(), x.max(), np.bitwise_or.reduce(1 << columns % 20)]


def test_a_total_out_of_range_is_a_fault_and_touches_nothing(on):
    @rt.kernel
    def add(total):
        if rt.position() % 7 == 3:
            total[2] += 1

    whole = on.zeros(4)
    with pytest.raises(IndexError, match="index 2"):
        add.over(1000)(whole[:2])
        on.device.synchronize()
    assert not whole.numpy().any()


@pytest.mark.parametrize("which", [0, 3])
def test_a_total_may_have_a_loaded_index(on, which):
    @rt.kernel
    def add(labels, which, totals):
        if (i := rt.position()) % 7:
            totals[::-1][which[0]] += labels[i]

    want = np.zeros(4, "i4")
    want[::-1][which] = LABELS.sum() - LABELS[::7].sum()
    got = on.result(add.over(300), LABELS, np.int32([which]), shape=4, dtype="i4")
    assert got.tolist() == want.tolist()
