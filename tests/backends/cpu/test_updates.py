"""Totals, private copies and counters on the CPU's threads."""

import math
import threading

import numpy as np
import pytest

import rooftile as rt
from tests.differential import updates

RANDOM = np.random.default_rng(0)


def add_up(x, keys, total, bins):
    i = rt.position()
    total[0] += x[i]
    bins[keys[i]] += x[i]


@rt.kernel
def summed(x, total):
    total[0] += x[rt.position()]


def test_float_sums_have_the_same_bits_on_any_threads():
    x = (RANDOM.standard_normal(300_001) * 10.0 ** RANDOM.integers(-4, 5, 300_001)).astype("f4")
    keys, kernel = RANDOM.integers(0, 100, len(x), np.int32), rt.kernel(add_up)

    def bits(kernel):
        kernel.over(len(x))(x, keys, total := np.ones(1, "f4"), bins := np.ones(100, "f4"))
        return total.tobytes() + bins.tobytes()

    found = set()
    for threads in (1, 2, 3, 8) * 3:
        with rt.settings(threads=threads):
            found.add(bits(kernel))
    with updates.dealt(threads=7):  # which takes the tasks in a random order
        found.add(bits(rt.kernel(add_up)))
    assert len(found) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_total_rounds_about_once(dtype):
    for x in (np.full(3_000_000, 0.1, dtype), RANDOM.random(1_000_003, dtype)):
        summed.over(len(x))(x, total := np.zeros(1, dtype))
        assert abs(float(total[0]) / math.fsum(x.tolist()) - 1) <= 2 * np.finfo(dtype).eps


def test_a_total_takes_each_element_once_at_any_length():
    x = RANDOM.integers(0, 1 << 40, 300_000)
    for n in (*range(1, 200, 7), 4095, 4096, 4111, 4112, 8200, 262_143, 266_305, len(x)):
        summed.over(n)(x, total := np.zeros(1, np.int64))
        assert total[0] == x[:n].sum()


@pytest.mark.parametrize("special", [[np.inf], [np.inf, -np.inf], [np.nan], []])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_total_keeps_infinities_nans_and_the_sign_of_zero(dtype, special):
    x = np.full(20_000, -0.0, dtype)
    x[7 : 7 + 9000 * len(special) : 9000] = special
    summed.over(len(x))(x, total := np.array([-0.0], dtype))
    assert str(total[0]) == str(sum(special, -0.0))


def test_a_total_of_short_ints_passes_32_bits_in_each_lane():
    @rt.kernel
    def repeat(x, times, total):
        v = x[rt.position()]
        for _ in range(times):
            total[0] += v

    repeat.over(64)(np.full(64, 65535, np.uint16), 100_000, total := np.zeros(1, np.int64))
    assert total[0] == 64 * 65535 * 100_000


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "u4", "i8"])
def test_a_histogram_takes_keys_of_any_int_type(dtype):
    @rt.kernel
    def count(keys, bins):
        bins[keys[rt.position()]] += 1

    keys = RANDOM.integers(0, min(np.iinfo(dtype).max + 1, 40_000), 20_003).astype(dtype)
    count.over(len(keys))(keys, bins := np.zeros(40_000, np.int32))
    np.testing.assert_array_equal(bins, np.bincount(keys, minlength=len(bins)))


def test_launches_from_several_threads_lose_no_update_of_one_array():
    @rt.kernel
    def count(keys, bins, own, total):
        i = rt.position()
        rt.atomic_add(bins, keys[i], 1)
        rt.atomic_add(own, i, 1)
        rt.atomic_add(total, 0, 1)

    keys = RANDOM.integers(0, 50, 50_000, np.int32)
    outputs = [np.zeros(n, np.int32) for n in (50, len(keys), 1)]

    def launch():
        for _ in range(40):
            count.over(len(keys))(keys, *outputs)

    threads = [threading.Thread(target=launch) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    bins, own, total = outputs
    assert bins.tolist() == (120 * np.bincount(keys)).tolist()
    assert (own == 120).all() and total[0] == 120 * len(keys)


def test_a_counter_gives_each_slot_once_and_a_full_output_is_a_fault():
    @rt.kernel
    def keep(x, count, out):
        if x[i := rt.position()] > 0.3:
            out[rt.atomic_add(count, 0, 1)] = i

    x = RANDOM.random(200_003, np.float32)
    wanted, out = np.flatnonzero(x > 0.3), np.full(len(x), -1)
    with rt.settings(threads=4):
        keep.over(len(x))(x, count := np.int32([5]), out)
        assert count[0] == 5 + len(wanted) and sorted(out[5 : count[0]]) == wanted.tolist()
        assert (out[:5] == -1).all() and (out[count[0] :] == -1).all()
        out[:] = -1
        with pytest.raises(IndexError, match=r"out\[rt.atomic_add"):
            keep.over(len(x))(x, np.int32([0]), out[:1000])
    assert (out[1000:] == -1).all()


@pytest.mark.parametrize("target", ["cpu:avx512", "cpu:neon"])
def test_each_way_compiles_for_other_processors(target):
    @rt.kernel
    def every_way(x, keys, total, columns, bins, count, out):
        row, col = rt.position()
        total[0] += (v := x[row, col])
        columns[col] += v
        if v > 0:
            bins[keys[col]] += v
            out[rt.atomic_add(count, 0, 1)] = v

    x, keys = np.ones((9, 50), np.float32), np.zeros(50, np.int32)
    floats = [np.zeros(50, np.float32) for _ in range(4)]
    launcher = every_way.over(x.shape)
    code = launcher.compile(x, keys, *floats[:3], keys.copy(), floats[3], target=target)
    assert ("vcompressps" if target == "cpu:avx512" else "ldadd") in code.assembly


@pytest.mark.parametrize("shape", [(1, 1, 17), (2, 7, 16), (3, 9, 50), (2, 67, 203), (33, 16, 3)])
def test_updates_that_ignore_an_outer_axis_take_each_position_once(shape):
    @rt.kernel
    def gather_up(x, labels, planes, highs, groups, total, seen):
        t, y, col = rt.position()
        seen[t, y, col] = t + 100 * y
        if (v := x[t, y, col]) == 0:
            return
        planes[t, col] += v * y
        rt.atomic_max(highs, col, v)
        groups[labels[col]] += v
        total[0] += v

    x, labels = RANDOM.integers(-9, 10, shape), RANDOM.integers(0, 5, shape[2])
    t, y, _ = np.indices(shape)
    found = [np.zeros(size, np.int64) for size in (shape[::2], shape[2], 5, 1, shape)]
    gather_up.over(shape)(x, labels, *found)
    sums = np.bincount(labels, x.sum((0, 1)), 5)
    wanted = (x * y).sum(1), x.max((0, 1), initial=0), sums, [x.sum()], t + 100 * y
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(IndexError, match="axis 1 of x"):
        gather_up.over(shape)(x[:, :-1], labels, *found)


def test_a_product_by_updates_has_its_sums_in_registers():
    @rt.kernel
    def product(a, b, c):
        i, k, j = rt.position()
        c[i, j] += a[i, k] * b[k, j]

    a, b = (RANDOM.integers(-9, 10, size).astype("f4") for size in ((21, 43), (43, 37)))
    product.over((21, 43, 37))(a, b, c := np.ones((21, 37), "f4"))
    np.testing.assert_array_equal(c, a @ b + 1)
    report = product.over((21, 43, 37)).compile(a, b, c).report
    assert "check" not in report.replace(__file__, "")


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_lanes_that_share_elements_by_their_positions_lose_no_update(dtype):
    @rt.kernel
    def pool(x, n, first, pairs, highs, runs, cycle, edges):
        i = rt.position() + first
        pairs[i // 2] += (v := x[i])
        rt.atomic_max(highs, i // 16, v)
        cycle[i % n] += v
        edges[min(i, 99)] += v
        if v > 2:
            runs[i // n] -= v

    x = RANDOM.integers(0, 9, 9001).astype(dtype)
    for n, first in ((1, 0), (5, 0), (16, 1), (37, 0), (100, 4)):
        found, wanted = np.zeros((2, 5, len(x)), dtype)
        pool.over(len(x) - first)(x, n, first, *found)
        i, v = np.arange(first, len(x)), x[first:]
        np.add.at(wanted[0], i // 2, v)
        np.maximum.at(wanted[1], i // 16, v)
        np.subtract.at(wanted[2], i // n, v * (v > 2))
        np.add.at(wanted[3], i % n, v)
        np.add.at(wanted[4], np.minimum(i, 99), v)
        np.testing.assert_array_equal(found, wanted)


def straight(keys, twin, passes, bins):
    key = keys[i := rt.position()]
    twin[i] = 1
    bins[key] += 1


def in_a_loop(keys, twin, passes, bins):
    for _ in range(passes):
        bins[keys[i := rt.position()]] += 1
        twin[i] = 1


@pytest.mark.parametrize("function", [straight, in_a_loop])
def test_a_key_that_changes_during_a_launch_is_used_as_it_was_checked(function, tmp_path):
    # One file at two addresses stands for another thread: the launch sees no overlap.
    keys = np.memmap(tmp_path / "keys", np.int32, "w+", shape=100)
    twin, memory = np.memmap(tmp_path / "keys", np.int32, "r+"), np.zeros(2, np.int32)
    rt.kernel(function).over(len(keys))(keys, twin, 1, memory[:1])
    assert keys.all() and memory.tolist() == [100, 0]


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_the_end_of_a_row_is_written_and_nothing_past_it(dtype):
    @rt.kernel
    def shift(x, sums):
        row, col = rt.position()
        x[row, col] += 1
        sums[col] += x[row, col]

    for length in range(16, 70):
        x, sums = RANDOM.integers(0, 9, (3, 80)).astype(dtype), np.zeros(80, dtype)
        wanted = x + (np.arange(80) < length)
        shift.over((3, length))(x, sums)
        np.testing.assert_array_equal(x, wanted)
        np.testing.assert_array_equal(sums, wanted.sum(0) * (np.arange(80) < length))
        with pytest.raises(IndexError, match=f"index {length - 1} .* of sums"):
            shift.over((3, length))(x, sums[: length - 1])
        assert sums[length - 1] == wanted[:, length - 1].sum()


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_neighbouring_units_may_update_overlapping_runs(dtype):
    @rt.kernel
    def spread(x, sums, highs):
        v = x[i := rt.position()]
        for k in (1, 0, 3, 2):
            sums[i + k] += v * (k + 1)
        rt.atomic_max(highs, i, v)
        rt.atomic_max(highs, i + 1, -v)

    for length in (5, 32, 9001):
        x = RANDOM.integers(-9, 10, length).astype(dtype)
        sums, highs = np.full((2, length + 20), -5, dtype)
        spread.over(length)(x, sums, highs)
        np.testing.assert_array_equal(sums, np.pad(np.convolve(x, [1, 2, 3, 4]), (0, 17)) - 5)
        own, before = (
            np.pad(x, (0, 20), constant_values=-5),
            np.pad(-x, (1, 19), constant_values=-5),
        )
        np.testing.assert_array_equal(highs, np.maximum(own, before).clip(-5))
