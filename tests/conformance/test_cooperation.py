"""Positions, shared and local memory, barriers, plane operations and atomics."""

import math

import numpy as np
import pytest

import rooftile as rt


@rt.function
def silu(v):
    return v / (1 + rt.exp(-v))


@rt.kernel
def swiglu(gate: rt.Tensor, up: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[row, col] = silu(gate[row, col]) * up[row, col]


@rt.kernel
def row_sums(x: rt.Tensor, out: rt.Tensor):
    partial = rt.shared(rt.cube_dim(), x.dtype)
    row, unit = rt.cube_pos(), rt.unit_pos()
    total = 0.0
    for col in range(unit, x.shape[1], rt.cube_dim()):
        total += x[row, col]
    partial[unit] = total
    for step in rt.unroll(range(1, rt.cube_dim().bit_length())):
        rt.sync_cube()
        half = rt.cube_dim() >> step
        if unit < half:
            partial[unit] += partial[unit + half]
    if unit == 0:
        out[row] = partial[0]


def test_the_element_wise_example(on):
    gate, up = np.random.default_rng(0).normal(size=(2, 5, 37)).astype(np.float32)
    got = on.result(swiglu.over(gate.shape), gate, up, shape=gate.shape, dtype=np.float32)
    np.testing.assert_allclose(got, gate / (1 + np.exp(-gate)) * up, rtol=2e-6)


def test_the_reduction_example(on):
    x = np.random.default_rng(0).integers(-9, 9, (3, 333)).astype(np.float32)
    got = on.result(row_sums[len(x), 128], x, shape=3, dtype=np.float32)
    np.testing.assert_array_equal(got, x.sum(1))


def test_over_visits_each_position_once(on):
    @rt.kernel
    def marks(out):
        rt.atomic_add(out, rt.position(), 1 + sum(rt.position()))

    for shape in [(), (7,), (3, 1, 11), (2, 3, 2, 5)]:
        got = on.result(marks.over(shape), shape=shape)
        np.testing.assert_array_equal(got, 1 + np.indices(shape).sum(0))


@pytest.mark.parametrize("dims", [(5, 3, 2), (32, 2, 2), (4, 16, 1)], ids=str)
def test_positions_count_axis_0_fastest(on, dims):
    @rt.kernel
    def places(out):
        mine = out[rt.cube_pos(), rt.unit_pos()]
        for axis in rt.unroll(range(3)):
            mine[axis], mine[3 + axis] = rt.cube_pos(axis), rt.unit_pos(axis)
            mine[6 + axis] = rt.cube_count(axis) * 100 + rt.cube_dim(axis)
        mine[9] = rt.cube_count() * 1000 + rt.cube_dim()
        mine[10], mine[11] = rt.plane_pos(), rt.lane()

    count, units = (3, 2, 2), math.prod(dims)
    sizes = [c * 100 + d for c, d in zip(count, dims, strict=True)]
    expected = [
        [
            [*cube[::-1], *unit[::-1], *sizes, 12000 + units, *divmod(i, on.properties.plane_dim)]
            for i, unit in enumerate(np.ndindex(dims[::-1]))
        ]
        for cube in np.ndindex(count[::-1])
    ]
    assert on.result(places[count, dims], shape=(12, units, 12)).tolist() == expected


def test_barriers_order_shared_memory_in_run_time_loops(on):
    @rt.kernel
    def rotates(turns, out):
        ring, unit = rt.shared((2, rt.cube_dim()), rt.i32), rt.unit_pos()
        mine = rt.i32(unit)
        for turn in range(turns + rt.cube_pos()):
            ring[turn % 2, unit] = mine
            rt.sync_cube()
            mine = ring[turn % 2, (unit + 1) % rt.cube_dim()]
        left = 2
        while left > 0:
            rt.sync_cube()
            ring[0, unit] = mine
            rt.sync_cube()
            mine = ring[0, (unit + 10) % rt.cube_dim()]
            left -= 1
        out[rt.cube_pos(), unit] = mine

    expected = (np.arange(70) + np.arange(3)[:, None] + 24) % 70
    np.testing.assert_array_equal(on.result(rotates[3, 70], 4, shape=(3, 70)), expected)


def test_a_tiled_transpose_has_ragged_edges(on):
    @rt.kernel
    def transpose(x, out):
        tile = rt.shared((8, 9), x.dtype)
        i, j, top, left = rt.unit_pos(1), rt.unit_pos(0), rt.cube_pos(1) * 8, rt.cube_pos(0) * 8
        if top + i < x.shape[0] and left + j < x.shape[1]:
            tile[i, j] = x[top + i, left + j]
        rt.sync_cube()
        if left + i < x.shape[1] and top + j < x.shape[0]:
            out[left + i, top + j] = tile[j, i]

    x = np.arange(13 * 21, dtype=np.int32).reshape(13, 21)
    np.testing.assert_array_equal(on.result(transpose[(3, 2), (8, 8)], x, shape=(21, 13)), x.T)


def test_local_memory_belongs_to_one_unit(on):
    @rt.kernel
    def counts(x, out):
        i, seen = rt.position(), rt.local(4, rt.i32)
        seen[:] = 0
        for j in range(x.shape[1]):
            seen[x[i, j]] += 1
        for k in range(4):
            out[i, k] = seen[k]

    x = np.random.default_rng(0).integers(0, 4, (37, 9), np.int32)
    expected = [np.bincount(row, minlength=4) for row in x]
    np.testing.assert_array_equal(on.result(counts.over(37), x, shape=(37, 4)), expected)


@pytest.mark.parametrize("allocate", [rt.shared, rt.local])
def test_shared_and_local_memory_are_checked_and_limited(on, allocate):
    @rt.kernel
    def pokes(size: rt.Const, at):
        scratch = allocate(size, rt.i32)
        scratch[at[0]] = 1
        at[0] = scratch[at[0]]

    with pytest.raises(IndexError, match=r"index 4 .* of scratch, with shape \(4,\)"):
        on.run(pokes[1, 1], 4, np.int32([4]))
    with pytest.raises(rt.CompileError, match="bytes of"):
        on.run(pokes[1, 1], 2**32, np.int32([0]))


def test_a_cube_past_the_devices_limit_is_refused(on):
    with pytest.raises(rt.LaunchError, match="cube dim"):
        on.run(row_sums[1, on.properties.max_units * 2], np.float32([[1]]), np.float32([0]))


def test_units_cannot_cooperate_under_over(on):
    @rt.kernel
    def calls(function, x):
        function()

    for function in (rt.sync_cube, rt.lane, lambda: rt.shared(1, rt.f32), lambda: rt.plane_sum(1)):
        with pytest.raises(rt.CompileError, match="independent"):
            on.run(calls.over(1), function, np.int32([0]))


@pytest.mark.parametrize("dtype", [rt.i32, rt.u32, rt.f32, rt.f16, rt.i64, rt.f64], ids=str)
def test_plane_operations(on, dtype):
    on.needs(dtype)
    width = on.properties.plane_dim
    lanes = np.arange(width)
    x = np.random.default_rng(0).integers(0, 9, (2, width))
    few = np.where(lanes < 3, x, 1)
    cases = {
        rt.plane_sum: x.sum(1, keepdims=True),
        rt.plane_min: x.min(1, keepdims=True),
        rt.plane_max: x.max(1, keepdims=True),
        lambda v: rt.plane_prod(rt.where(rt.lane() < 3, v, 1)): few.prod(1, keepdims=True),
        lambda v: rt.plane_all(v < 9) + 2 * rt.i32(rt.plane_all(rt.lane() > 0)): 1,
        lambda v: rt.plane_any(v > 8) + 2 * rt.i32(rt.plane_any(rt.lane() == 0)): 2,
        rt.plane_inclusive_sum: x.cumsum(1),
        rt.plane_exclusive_sum: x.cumsum(1) - x,
        lambda v: rt.plane_broadcast(v, 2): x[:, 2:3],
        lambda v: rt.plane_shuffle(v, (rt.lane() * 3 + 1) % width): x[:, (lanes * 3 + 1) % width],
        lambda v: rt.plane_shuffle_xor(v, 3): x[:, lanes ^ 3],
        lambda v: rt.plane_shuffle_up(v, 2): x[:, np.where(lanes < 2, lanes, lanes - 2)],
        lambda v: rt.plane_shuffle_down(v, 1): x[:, np.minimum(lanes + 1, width - 1)],
    }

    @rt.kernel
    def cooperates(functions, x, out):
        for k, function in enumerate(functions):
            out[k, rt.plane_pos(), rt.lane()] = function(x[rt.plane_pos(), rt.lane()])

    shape = (len(cases), 2, width)
    got = on.result(cooperates[1, 2 * width], tuple(cases), x.astype(dtype), shape=shape)
    np.testing.assert_array_equal(got, [np.broadcast_to(e, x.shape) for e in cases.values()])


def test_plane_operations_see_only_the_units_that_reach_them(on):
    @rt.kernel
    def odd_ones(out):
        unit = rt.unit_pos()
        if unit % 2:
            out[unit] = rt.plane_sum(rt.i32(unit))

    width = on.properties.plane_dim
    got = on.result(odd_ones[1, width + 2], shape=width + 2)
    assert got.tolist() == [0, (width // 2) ** 2] * (width // 2) + [0, width + 1]


def test_a_ballot_has_one_bit_for_each_lane(on):
    @rt.kernel
    def votes(out):
        ballot = rt.plane_ballot(rt.lane() % 3 == 0)
        for bit in range(rt.plane_dim()):
            out[rt.lane(), bit] = ballot >> bit & 1

    on.needs(rt.u64)
    width = on.properties.plane_dim
    got = on.result(votes[1, width], shape=(width, width))
    assert got.tolist() == [[bit % 3 == 0 for bit in range(width)]] * width


def test_sync_plane_orders_a_planes_memory_at_every_plane_dim(on):
    def mirrors(out):
        board, unit = rt.shared(rt.cube_dim(), rt.i32), rt.unit_pos()
        board[unit] = unit
        rt.sync_plane()
        out[unit] = board[unit ^ (rt.plane_dim() - 1)]

    for width in on.properties.plane_dims:
        got = on.result(rt.kernel(plane_dim=width)(mirrors)[1, 2 * width], shape=2 * width)
        np.testing.assert_array_equal(got, np.arange(2 * width) ^ (width - 1))
    with pytest.raises(rt.LaunchError, match="planes of"):
        on.result(rt.kernel(plane_dim=3)(mirrors)[1, 6], shape=6)


@pytest.mark.parametrize("dtype", [rt.i32, rt.u32, rt.i64, rt.u8, rt.f32, rt.f64, rt.f16], ids=str)
def test_atomics_apply_every_update_and_give_the_old_value(on, dtype):
    on.needs(dtype)
    bitwise = (rt.atomic_and, rt.atomic_or, rt.atomic_xor) if dtype.dtype.kind != "f" else ()

    @rt.kernel
    def updates(x, cells, olds):
        i = rt.position()
        olds[0, i] = rt.atomic_add(cells, 0, 1)
        olds[1, i] = rt.atomic_exchange(cells, 1, i + 1)
        olds[2, i] = rt.atomic_cas(cells, 2, 0, i + 1)
        for k, update in enumerate((rt.atomic_min, rt.atomic_max, *bitwise)):
            update(cells, 3 + k, x[i])

    n = 100
    x = np.random.default_rng(0).integers(3, 60, n) | 2
    cells = np.array([0, 0, 0, 99, 0, 127, 0, 0], dtype)
    olds = on.result(updates.over(n), x.astype(dtype), cells, shape=(3, n))
    assert sorted([*olds[0], cells[0]]) == sorted([*olds[1], cells[1]]) == list(range(n + 1))
    assert olds[2].tolist() == [0 if i + 1 == cells[2] else cells[2] for i in range(n)]
    folds = [np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    used = 2 + len(bitwise)
    assert cells[3 : 3 + used].tolist() == [fold.reduce(x) for fold in folds[:used]]


def test_float_atomics_order_negative_numbers(on):
    @rt.kernel
    def extremes(x, cells):
        i = rt.position()
        rt.atomic_max(cells, (0, i), x[i])
        rt.atomic_min(cells, (1, i), x[i])

    on.run(extremes.over(3), np.float32([-0.0, -1, -7]), cells := np.full((2, 3), -5, np.float32))
    assert cells.tolist() == [[0, -1, -5], [-5, -5, -7]]


def test_a_histogram_in_shared_memory(on):
    @rt.kernel
    def histogram(x, out):
        bins, unit = rt.shared(16, rt.i32), rt.unit_pos()
        if unit < 16:
            bins[unit] = 0
        rt.sync_cube()
        for i in range(rt.cube_pos() * 64 + unit, len(x), rt.cube_count() * 64):
            rt.atomic_add(bins, x[i], 1)
        rt.sync_cube()
        if unit < 16:
            rt.atomic_add(out, unit, bins[unit])

    x = np.random.default_rng(0).integers(0, 16, 3000, np.int32)
    np.testing.assert_array_equal(on.result(histogram[5, 64], x, shape=16), np.bincount(x))


def test_more_cubes_than_one_axis_of_a_small_gpu_holds_each_run_once(on):
    @rt.kernel
    def counts(out):
        rt.atomic_add(out, rt.cube_pos(), 1)

    units = 1 if on.device.simulated else 256
    assert (on.result(counts[65536, units], shape=65536) == units).all()
