"""Tiles at a cube's region: what ragged work needs, and the cases where sharing one is delicate."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import integers

ROWS = Levels.leaf(m=2, n=20).planes(n=2).cubes("m")
P = Partitioning(Space(m=5, n=37), ROWS)

on_devices = pytest.mark.parametrize("device", DEVICES)


def run(function, p, *arguments, device="sim"):
    """Launch on copies of the arrays, and give them all back."""
    arrays = [i for i, x in enumerate(arguments) if isinstance(x, np.ndarray)]
    given = [*arguments]
    for i in arrays:
        given[i] = rt.asarray(given[i].copy(), device=device)
    rt.kernel(function)[p](*given)
    return [given[i].numpy() for i in arrays]


@on_devices
def test_argmax_gives_the_first_extreme_or_the_first_nan(device):
    def kernel(p, x, most, least):
        for cube in p:
            rows = tile.view(x, "m", "n").at(cube).load()
            tile.view(most, "m").at(cube).store(rows.argmax("n"))
            tile.view(least, "m").at(cube).store(rows.argmin("n"))

    x, places = integers(5, 37) - 20, np.zeros(5, "i4")
    x[1, [30, 7]], x[2] = np.nan, -np.inf
    _, most, least = run(kernel, P, x, places, places, device=device)
    assert most.tolist() == x.argmax(1).tolist() and least.tolist() == x.argmin(1).tolist()


@on_devices
def test_several_tiles_reduce_together_by_a_function(device):
    def merge(a, b):
        (count, mean), (more, its_mean) = a, b
        return count + more, (count * mean + more * its_mean) / (count + more)

    def kernel(p, x, out):
        for cube in p:
            rows = tile.view(x, "m", "n").at(cube).load()
            _, mean = tile.reduce(merge, (rows * 0 + 1, rows), "n")
            tile.view(out, "m").at(cube).store(mean)

    x, out = run(kernel, P, integers(5, 37), np.zeros(5, "f4"), device=device)
    np.testing.assert_allclose(out, x.mean(1), atol=1e-5)


@on_devices
def test_a_mask_keeps_a_load_and_a_store_from_their_elements(device):
    def kernel(p, x, ids, out):
        for cube in p:
            wanted = tile.view(ids, "m").at(cube).load()
            rows = tile.view(x, wanted, "n").at(cube).load(-1, mask=wanted < len(x))
            tile.view(out, "m", "n").at(cube).store(rows, mask=cube.indices("n") % 3 != 0)

    ids = np.array([2, 10**9, 0, 3, 2], "i4")
    x, _, out = run(kernel, P, integers(3, 37), ids, np.full((5, 37), 99, "f4"), device=device)
    expected = np.where(ids[:, None] < 3, x[ids % 3], -1)
    expected[:, ::3] = 99
    np.testing.assert_array_equal(out, expected)


@on_devices
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_the_tensor_is_an_error(device, index):
    def kernel(p, x, ids):
        for cube in p:
            tile.view(x, tile.view(ids, "m").at(cube).load(), "n").at(cube).store(1, combine="add")

    with pytest.raises(IndexError, match=str(index)):
        run(kernel, P, integers(3, 37), np.array([0, 1, 2, index, 0], "i4"), device=device)


@on_devices
def test_a_walk_has_run_time_bounds(device):
    def kernel(p, x, bounds, out):
        for cube in p:
            m, total = cube.origin("m"), tile.full(0, rt.f32, m=1)
            for step in cube.since(n=bounds[m, 0]).until(n=bounds[m, 1]):
                total += rt.exp2(tile.view(x, "m", "n").at(step).load()).sum("n")
            tile.view(out, "m").at(cube).store(total)

    p = Partitioning(Space(m=6, n=37), Levels.leaf(n=8).walk_every("n").cubes("m"))
    bounds = np.array([[0, 37], [3, 20], [-5, 99], [9, 9], [30, 2], [40, 50]], "i4")
    x, _, out = run(kernel, p, integers(6, 37), bounds, np.ones(6, "f4"), device=device)
    expected = [np.exp2(row[max(a, 0) : b]).sum() for row, (a, b) in zip(x, bounds, strict=True)]
    np.testing.assert_allclose(out, expected, rtol=1e-6)


@on_devices
def test_a_tile_that_differs_by_unit_is_copied_in_each(device):
    def kernel(p, x, out):
        for cube in p:
            view, unit = tile.view(x, "m", "n").at(cube), rt.unit_pos()
            view.store(view.load() + rt.f32(unit > 0))  # the first unit's is the one stored
            total = (view.load() * rt.f32(unit)).sum("n").sum("m", partial=True)
            if unit % 2:
                total = view.load().max("n").max("m", partial=True)
            if unit < 4:
                out[cube.origin("m") // 2, unit] = total

    x = integers(5, 37)
    after, out = run(kernel, P, x, np.zeros((3, 4), "f4"), device=device)
    blocks = [x[i : i + 2] for i in (0, 2, 4)]
    assert out.tolist() == [[0, b.max(), 2 * b.sum(), b.max()] for b in blocks]
    np.testing.assert_array_equal(after, x)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_tile_is_loaded_whole_before_it_is_stored_over_itself(device):
    def kernel(p, x):
        for cube in p:
            tile.view(x, "n", "m").at(cube).store(tile.view(x, "m", "n").at(cube).load())
            tile.view(x[:, ::-1], "m", "n").at(cube).store(tile.view(x, "m", "n").at(cube).load())

    x = integers(40, 40)
    p = Partitioning(Space(m=40, n=40), Levels.leaf(m=20, n=40).planes(m=2).cubes("m", "n"))
    np.testing.assert_array_equal(run(kernel, p, x, device=device)[0], x.T[:, ::-1])


@rt.function
def without_the_greatest(rows, cube, count):
    for _ in range(count):  # `where` gives its axes in another order than `rows` came in
        rows = rt.where(cube.indices("n") == rows.argmax("n"), -99, rows)
    return rows


@on_devices
def test_a_loop_may_change_the_order_of_a_tiles_axes(device):
    def kernel(p, x, count):
        for cube in p:
            view = tile.view(x, "m", "n").at(cube)
            view.store(without_the_greatest(view.load(), cube, count))

    x = integers(5, 37)
    [out] = run(kernel, P, x, 3, device=device)
    np.put_along_axis(x, np.argsort(-x, kind="stable")[:, :3], -99, axis=1)
    np.testing.assert_array_equal(out, x)


def test_a_tile_whose_order_depends_on_the_path_cannot_be_indexed():
    def kernel(p, x, count):
        for cube in p:
            rows = without_the_greatest(tile.view(x, "m", "n").at(cube).load(), cube, count)
            x[0, 0] = (rows + 1)[0, 1]

    with pytest.raises(rt.CompileError, match="different orders"):
        run(kernel, P, integers(5, 37), 3)


@on_devices
def test_indices_are_python_ints_that_must_fit_what_they_meet(device):
    def kernel(p, x, step):
        for cube in p:
            view = tile.view(x, "m", "n").at(cube)
            view.store(view.load() + cube.indices("m") * step + cube.indices("n") % 4)

    x = np.ones((5, 37), "i4")
    [out] = run(kernel, P, x, 7, device=device)
    np.testing.assert_array_equal(out, x + np.arange(5)[:, None] * 7 + np.arange(37) % 4)
    if rt.i64 in rt.device(device).properties.dtypes:
        with pytest.raises(OverflowError, match="does not fit the i32"):
            run(kernel, P, x, 2**30, device=device)


@on_devices
@pytest.mark.parametrize("shift", [-70, -1, 0, 40, 2**31 - 20])
def test_a_mask_of_places_is_skipped_only_where_it_hides_nothing(device, shift):
    def kernel(p, x, shift):
        for cube in p:
            i, j = (cube.indices(axis).astype(rt.i32) for axis in "mn")
            seen = (j <= i + rt.i32(shift)) & ~(j < i - 50)
            view = tile.view(x, "m", "n").at(cube)
            view.store(rt.where(seen, view.load(), -99))

    p = Partitioning(Space(m=100, n=96), Levels.leaf(m=32, n=32).cubes("m", "n"))
    x, (i, j) = integers(100, 96), np.indices((100, 96), "i4")
    expected = np.where((j <= i + np.int32(shift)) & (j >= i - 50), x, -99)
    np.testing.assert_array_equal(run(kernel, p, x, shift, device=device)[0], expected)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_product_of_any_strides_keeps_infinities_to_their_rows(device):
    def kernel(p, a, b, out):
        lhs, rhs = tile.view(a[::-1], "m", "k"), tile.view(b[:, ::2], "k", "n")
        for cube in p:
            total = tile.full(0, rt.f32, **cube.shape("m", "n"))
            for step in cube:
                total += tile.dot(lhs.at(step).load(), rhs.at(step).load(), "k")
            tile.view(out, "m", "n").at(cube).store(total)

    levels = Levels.leaf(m=32, n=32, k=16).walk_every("k").reversed("k").cubes("m", "n")
    a, b, p = integers(50, 37), integers(37, 90), Partitioning(Space(m=50, n=45, k=37), levels)
    a[3, 36], b[2, 88] = np.inf, np.nan
    out = run(kernel, p, a, b, integers(50, 45), device=device)[-1]
    np.testing.assert_array_equal(out, np.einsum("mk,kn->mn", a[::-1], b[:, ::2]))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_carried_tile_gathers_the_steps_of_two_ragged_axes(device):
    def kernel(p, x, out, start, stop):
        for cube in p:
            total = tile.full(0, rt.f32, m=32, n=32)
            for step in cube.since(m=start).until(m=stop, n=stop):
                total += tile.view(x, "m", "n").at(step).load() + 1
            tile.view(out, "b").at(cube).store(total.sum("m").sum("n"))

    levels = Levels.leaf(m=32, n=32).walk_every("m", "n").reversed("m").cubes("b")
    p = Partitioning(Space(b=1, m=100, n=90), levels)
    x, out = run(kernel, p, integers(100, 90), integers(1), 7, 75, device=device)
    assert out[0] == (x[7:75, :75] + 1).sum()


@on_devices
def test_a_large_tile_fades_from_its_start_through_a_walk_that_is_reversed_twice(device):
    def kernel(p, x, out):
        for cube in p:
            total, best = tile.full(3, rt.f32, m=16, n=64), tile.full(7, rt.f32, m=16, n=64)
            for step in cube:
                own = tile.view(x, "m", "n").at(step).load()
                total, best = total * 2 + own, rt.where(own > best, own, best)
            tile.view(out, "b").at(cube).store((total + best).sum("m").sum("n"))

    levels = Levels.leaf(m=16, n=32).planes(n=2).walk_every("m", "n").reversed().cubes("b")
    x, whole = integers(21, 70), np.zeros((32, 128))
    whole[:21, :70] = x
    steps = [whole[m : m + 16, n : n + 64] for m in (16, 0) for n in (64, 0)]
    total = 3 * 16 + sum(step * 2 ** (3 - i) for i, step in enumerate(steps))
    out = run(kernel, Partitioning(Space(b=1, m=21, n=70), levels), x, integers(1), device=device)
    assert out[-1][0] == (total + np.maximum(np.max(steps, 0), 7)).sum()


@on_devices
@pytest.mark.parametrize("levels", [Levels.leaf(m=2, n=8), Levels.leaf(m=2, n=4).planes(n=2)])
def test_stores_of_views_and_numbers_take_effect_in_order(device, levels):
    def kernel(p, x, between, out):
        for cube in p:
            tile.view(between, "m", "n").at(cube).store(tile.view(x, "m", "n"))
            tile.view(out, "m", "n").at(cube).store(tile.view(between[:, ::-1], "m", "n"))
            tile.view(between, "m", "n").at(cube).store(5)

    x, p = integers(5, 8), Partitioning(Space(m=5, n=8), levels.cubes("m"))
    _, between, out = run(kernel, p, x, 0 * x, 0 * x, device=device)
    assert (out == x[:, ::-1]).all() and (between == 5).all()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_planes_stores_are_in_order_under_a_branch_that_others_skip(device):
    def kernel(p, x, between, out):
        for cube in p:
            for plane in cube:
                if plane.origin("m") % 2 == 0:
                    tile.view(between, "m", "n").at(plane).store(tile.view(x, "m", "n"))
                    tile.view(out, "m", "n").at(plane).store(tile.view(between[:, ::-1], "m", "n"))

    x, levels = integers(7, 40), Levels.leaf(m=1, n=40).planes(m=3).cubes("m")
    *_, out = run(kernel, Partitioning(Space(m=7, n=40), levels), x, 0 * x, 0 * x, device=device)
    assert (out[::2] == x[::2, ::-1]).all() and not out[1::2].any()


@rt.function
def under_a_branch(turn, row):
    if row % 2 == 0:
        turn()


@rt.function
def in_a_loop(turn, row):
    for _ in range(row % 3, 0, -1):
        turn()


@rt.function
def until_a_break(turn, row):
    count = 0
    while True:
        count += 1
        if count == 2:
            continue
        if count > row:
            return
        turn()


# Each with how many turns a row gets.
PARTINGS = {
    "branch": (under_a_branch, lambda row: row % 2 == 0),
    "loop": (in_a_loop, lambda row: row % 3),
    "exits": (until_a_break, lambda row: row - (row > 1)),
}


@rt.function
def by_views(target, source):
    target.store(source)


@rt.function
def by_tiles(target, source):
    target.store(source.load())


@rt.function
def by_an_accumulator(target, source):
    acc = tile.accumulator(source, rt.f32)
    acc.store(source)
    target.store(acc)


@pytest.mark.parametrize(
    ("device", "parting", "first", "second"),
    [
        *((device, "branch", by_views, by_views) for device in DEVICES),
        *((device, "exits", by_views, by_tiles) for device in DEVICES),
        ("cpu", "loop", by_views, by_views),
        ("sim", "loop", by_tiles, by_tiles),
        ("sim", "branch", by_tiles, by_views),
        ("sim", "loop", by_an_accumulator, by_views),
    ],
)
def test_a_groups_stores_are_in_order_where_other_groups_do_not_come(
    device, parting, first, second
):
    part, turns = PARTINGS[parting]

    def kernel(p, between, x):
        for cube in p:
            for group in cube:

                def turn(group=group):
                    first(tile.view(between, "m", "n").at(group), tile.view(x, "m", "n").at(group))
                    turned = tile.view(between[:, ::-1], "m", "n").at(group)
                    second(tile.view(x, "m", "n").at(group), turned)

                part(turn, group.origin("m"))

    x, levels = integers(5, 64), Levels.leaf(m=1, n=64).plane_groups(2, m=3).cubes("m")
    out = run(kernel, Partitioning(Space(m=5, n=64), levels), 0 * x, x.copy(), device=device)[-1]
    assert out.tolist() == [row[:: (-1) ** turns(m)] for m, row in enumerate(x.tolist())]


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_arguments_that_cannot_be_ordered_may_not_share_memory(device):
    @rt.kernel(plane_dim=8)
    def kernel(p, x, written, read, out, flag):
        for cube in p:
            for group in cube:
                if group.origin("m") == 0:
                    tile.view(written, "m", "n").at(group).store(tile.view(x, "m", "n"))
                    tile.view(out, "m", "n").at(group).store(tile.view(read[:, ::-1], "m", "n"))
                    rt.atomic_exchange(flag, 0, 1)
                else:
                    while rt.atomic_add(flag, 0, 0) == 0:
                        pass

    levels = Levels.leaf(m=1, n=64).plane_groups(2, m=2).cubes("m")
    launch, x = kernel[Partitioning(Space(m=2, n=64), levels)], integers(2, 64)
    written, read, out = 0 * x, x + 1, 0 * x
    with rt.settings(device=device):
        for _ in range(3):  # so that the call is replayed
            launch(x, written, read, out, np.ones(1, "i4"))
        assert [*written[0], *out[0]] == [*x[0], *read[0, ::-1]]
        with pytest.raises(rt.LaunchError, match=r"(?s)written and read share.*read\[:, ::-1\]"):
            launch(x, written, written[:], out, np.ones(1, "i4"))


def test_stores_that_cannot_be_ordered_are_refused():
    def kernel(p, x, between, flag):
        for cube in p:
            for group in cube:
                if group.origin("m") == 0:
                    tile.view(between, "m", "n").at(group).store(tile.view(x, "m", "n"))
                    tile.view(x, "m", "n").at(group).store(tile.view(between[:, ::-1], "m", "n"))
                    rt.atomic_exchange(flag, 0, 1)
                else:
                    while rt.atomic_add(flag, 0, 0) == 0:
                        pass

    x, levels = integers(2, 64), Levels.leaf(m=1, n=64).plane_groups(2, m=2).cubes("m")
    with pytest.raises(rt.CompileError, match=r"(?s)Move it after the branch.*between\[:, ::-1\]"):
        run(kernel, Partitioning(Space(m=2, n=64), levels), x, x, np.zeros(1, "i4"))


@rt.kernel
def normalised(p, x, out):
    for cube in p:
        row = rt.exp(tile.view(x, "n").at(cube).load())
        tile.view(out, "n").at(cube).store(row / row.sum("n"))


def in_one_tile(size, count=100):
    return normalised[Partitioning(Space(n=count), Levels.leaf(n=size).cubes("n"))]


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda:sm_80"])
def test_a_tile_that_does_not_fit_names_its_size_and_the_limit(target):
    x = np.zeros(100, "f4")
    with pytest.raises(rt.CompileError, match=r"a tile of .*does not fit.* has [\d,]+") as caught:
        in_one_tile(2**28).compile(x, x, target=target)
    assert isinstance(caught.value, rt.InvalidConfig) and "268435456" in str(caught.value)


def test_the_code_of_a_large_tile_does_not_grow_with_it():
    x = np.zeros(100, "f4")
    sizes = 40_960, 409_600  # shorter sums need one level of blocks less
    small, large = (in_one_tile(n, n).compile(x, x, target="cpu").source for n in sizes)
    assert large.count("\n") <= small.count("\n") * 1.1
