"""What lies past the space's edge takes no part in a reduction. The oracle is a masked array."""

import random

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Level, Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import integers, run

M, N = 3, 11


@rt.function
def folded(v):
    return 3 - v if v > 0 else v + 1


@rt.function
def looped(t, y, count):
    for _ in range(count):
        t = t + y + 1
    return t


@rt.function
def branched(t, y, count):
    if count > 1:
        t = t * 2 - y
    return t


@rt.function
def gathered(t, count):
    total = tile.full(1, rt.f32, m=M, n=N)
    for _ in range(count):
        total += t
    return total


def columns(x):
    return np.ma.array(np.broadcast_to(np.arange(N), x.shape), mask=x.mask)


# Each step on tiles, and on masked arrays. `y` is a row, and the count `c` is at least 1.
STEPS = {
    "add": (lambda t, y, c, r: t + 1, lambda t, y, c: t + 1),
    "negate": (lambda t, y, c, r: -abs(t) - 2, lambda t, y, c: -abs(t) - 2),
    "broadcast": (lambda t, y, c, r: (y + 1) * t - 1, lambda t, y, c: (y + 1) * t - 1),
    "full": (lambda t, y, c, r: tile.full(2, rt.f32, m=M, n=N) + t, lambda t, y, c: t + 2),
    "cast": (lambda t, y, c, r: (t + 3).astype(rt.i32).astype(rt.f32), lambda t, y, c: t + 3),
    "compare": (lambda t, y, c, r: (t <= y).astype(rt.f32), lambda t, y, c: (t <= y) * 1.0),
    "where": (
        lambda t, y, c, r: rt.where(t > 0, y, t - 5),
        lambda t, y, c: np.ma.where(t > 0, y, t - 5),
    ),
    "maximum": (lambda t, y, c, r: rt.maximum(t, y + 2), lambda t, y, c: np.ma.maximum(t, y + 2)),
    "fma": (lambda t, y, c, r: rt.fma(t, 2, y + 1), lambda t, y, c: t * 2 + y + 1),
    "map": (lambda t, y, c, r: t.map(folded), lambda t, y, c: np.ma.where(t > 0, 3 - t, t + 1)),
    "turn": (lambda t, y, c, r: t.transpose("n", "m") + 1, lambda t, y, c: t + 1),
    "centre": (lambda t, y, c, r: t - t.max("n") - 1, lambda t, y, c: t - t.max(1)[:, None] - 1),
    "lift": (lambda t, y, c, r: t + t.min("m") + 1, lambda t, y, c: t + t.min(0) + 1),
    "indices": (
        lambda t, y, c, r: t + r.indices("n").astype(rt.f32),
        lambda t, y, c: t + columns(t),
    ),
    "loop": (lambda t, y, c, r: looped(t, y, c), lambda t, y, c: t + c * (y + 1)),
    "branch": (lambda t, y, c, r: branched(t, y, c), lambda t, y, c: t * 2 - y if c > 1 else t),
    "gather": (lambda t, y, c, r: gathered(t, c), lambda t, y, c: 1 + c * t),
}
CUTS = [
    np.s_[:, :],
    np.s_[:, :],
    np.s_[1:, 2:9],
    np.s_[::-1, ::-2],
    np.s_[:, 1::3],
    np.s_[::2, :0:-1],
]


def reductions(t, y):
    return [
        t.sum("n").sum("m"),
        t.sum("m").sum("n"),
        t.max("n").max("m"),
        t.min("m").min("n"),
        t[-1].sum("n"),
        (t[:, 1:] * t[:, :-1]).sum("n").sum("m"),
        (t[:, 1:] + t[:, :-1]).sum("n").sum("m"),
        tile.dot(t, y + 1, "n").sum("m"),
        tile.dot(t.transpose("n", "m"), y + 1, "n").sum("m"),
    ]


def masked_reductions(t, y):
    sums = [t[-1], t[:, 1:] * t[:, :-1], t[:, 1:] + t[:, :-1], t * (y + 1), t * (y + 1)]
    extremes = t.filled(-np.inf).max(), t.filled(np.inf).min()
    return [t.filled(0).sum()] * 2 + [*extremes] + [x.filled(0).sum() for x in sums]


def padded(x, shape):
    whole = np.ma.masked_all(shape)
    whole[tuple(map(slice, x.shape))] = x
    return whole


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_reduce_only_what_is_inside(seed):
    draw, device = random.Random(seed), "cpu" if seed % 6 == 0 else "sim"
    steps, cut = [STEPS[name] for name in draw.choices(list(STEPS), k=4)], draw.choice(CUTS)

    def kernel(p, x: rt.Tensor, y: rt.Tensor, count, out: rt.Tensor):
        for leaf in p:
            t, row = tile.view(x, "m", "n").at(leaf).load(), tile.view(y, "n").at(leaf).load()
            for step, _ in steps:
                t = step(t, row, count, leaf).transpose("m", "n")
            for i, result in enumerate(reductions(t[cut], row[cut[1]])):
                out[i] = result

    compiled = rt.kernel(plane_dim=1 if device == "cpu" else 8)(kernel)
    levels = Levels.leaf(m=M, n=N).units(m=1)
    for m, n in [(M, N - 1), *((draw.randint(1, M - 1), draw.randint(1, N - 1)) for _ in range(3))]:
        x, y, count = integers(m, n, seed=seed), integers(n, seed=m), draw.randint(1, 3)
        out = np.zeros(9, "f4")
        with rt.settings(device=device):
            compiled[Partitioning(Space(m=m, n=n), levels).all_dynamic()](x, y, count, out)
        t, row = padded(x, (M, N)), padded(y, (N,))
        for _, step in steps:
            t = step(t, row, count)
        assert out.tolist() == masked_reductions(t[cut], row[cut[1]])


def on_a_row(compute, x, width=8, device="sim"):
    """`compute(leaf, view)` of a row that one unit holds."""

    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for leaf in p:
            out[0] = compute(leaf, tile.view(x, "n"))

    p = Partitioning(Space(n=len(x)), Levels.leaf(n=width).units(n=1))
    return run(kernel, p, x, np.zeros(1, "f4"), device=device)[0]


ROW = np.float32([-3, -1, -4, -1, -5])


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda leaf, x: (x.at(leaf).load(fill=2) + 1).sum("n"), -9 + 3 * 3),
        (lambda leaf, x: x.at(leaf).load(fill=0).max("n"), 0),
        (lambda leaf, x: x.at(leaf).load().astype(rt.i8).max("n"), -1),
        (lambda leaf, x: (-x.at(leaf).load()).astype(rt.u8).min("n"), 1),
        (lambda leaf, x: (x.at(leaf).load() < 0).min("n"), True),
        (lambda leaf, x: (x.at(leaf).load() >= 0).max("n"), False),
        (lambda leaf, x: tile.dot(4 / (t := x.at(leaf).load()), t, "n"), 20),
        (lambda leaf, x: leaf.indices("n").max("n"), 4),
        (lambda leaf, x: ((t := x.at(leaf).load() + 1)[:4] + t[4:]).sum("n"), -9),
        (lambda leaf, x: ((t := x.at(leaf).load() + 1)[::2] + t[1::2]).sum("n"), -9),
    ],
)
def test_a_fill_takes_part_and_nothing_else_past_the_edge_does(compute, expected):
    assert on_a_row(compute, ROW) == expected


def subtract(total, x):
    total -= x + 1
    return total


def multiply(total, x):
    total *= x - 1
    return total


LONG = -1 - abs(integers(19))
WALKS = {
    "sum": (0, lambda total, x: total + (x + 1), "sum", (LONG + 1).sum()),
    "decay": (0, lambda total, x: x * x + total * 1, "sum", (LONG * LONG).sum()),
    "fma": (0, lambda total, x: rt.fma(x + 1, x - 1, total), "sum", (LONG * LONG - 1).sum()),
    "-=": (0, subtract, "sum", -(LONG + 1).sum()),
    "*=": (1, multiply, "sum", sum((LONG[i::8] - 1).prod() for i in range(8))),
    "sum from 2": (2, lambda total, x: total + x, "sum", 16 + LONG.sum()),
    "fma from 2": (2, lambda total, x: rt.fma(x, x, total), "sum", 16 + LONG @ LONG),
    "*= from 2": (2, multiply, "sum", 2 * sum((LONG[i::8] - 1).prod() for i in range(8))),
    "maximum from 1": (1, rt.maximum, "sum", 8),
    "maximum": (-np.inf, rt.maximum, "max", LONG.max()),
    "where": (-np.inf, lambda best, x: rt.where(x > best, x, best), "max", LONG.max()),
}


def walked(start, update, how, backward=False, device="sim", fill=None):
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for unit in p:
            total = tile.full(start, rt.f32, n=8)
            for step in unit:
                total = update(total, tile.view(x, "n").at(step).load(fill))
            out[0] = getattr(total, how)("n")

    levels = Levels.leaf(n=8).walk_every("n")
    p = Partitioning(
        Space(m=1, n=len(LONG)), (levels.reversed() if backward else levels).units(m=1)
    )
    return run(kernel, p.dynamic("n"), LONG, np.zeros(1, "f4"), device=device)[0]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", WALKS)
def test_a_walks_sums_keep_what_a_short_step_lacks(name, backward):
    *how, expected = WALKS[name]
    assert walked(*how, backward) == expected


@rt.function
def sometimes(total, x, n):
    if n != 8:
        total = total * 2 + x
    return total - 1 + x


@rt.function
def twice(total, x, n):
    for _ in range(2):
        total += x
    return total * 2


@rt.function
def with_a_part(total, x, n):
    part = tile.full(1, rt.f32, n=8)
    for _ in range(2):
        part += x
    return total + part


@rt.function
def halvings(v):
    count = 0
    while abs(v) > 1:
        v, count = v / 2, count + 1
    return rt.f32(count)


def both_ways(update):
    """For an update that NumPy's masked arrays can make too, given what stands for padding."""
    return lambda total, x, n: update(total, x), lambda total, x, n: update(total, x.filled(0))


# Each update on tiles and on masked arrays, for the step that starts at `n`.
FROM_A_START = {
    "faded": both_ways(lambda total, x: total * 2 + x),
    "faded after": both_ways(lambda total, x: (total + x) * 2 - 1),
    "squared": both_ways(lambda total, x: x + total * total % 7),
    "growth": both_ways(lambda total, x: total + total * x),
    "fma": (lambda t, x, n: rt.fma(t, 2, x), lambda t, x, n: t * 2 + x.filled(0)),
    "where": (
        lambda t, x, n: rt.where(x + 7 > t, x + 7, t),
        lambda t, x, n: np.maximum(t, (x + 7).filled(-np.inf)),
    ),
    "where, turned": (
        lambda t, x, n: rt.where(t - 1 > x + 5, t - 1, x + 5),
        lambda t, x, n: np.maximum(t - 1, (x + 5).filled(-np.inf)),
    ),
    "a whole term": (
        lambda t, x, n: t + (tile.full(5, rt.f32, n=8) + x),
        lambda t, x, n: t + (x + 5).filled(0),
    ),
    "branch": (sometimes, lambda t, x, n: (t * 2 + x.filled(0) if n != 8 else t) - 1 + x.filled(0)),
    "inner loop": (twice, lambda t, x, n: (t + 2 * x.filled(0)) * 2),
    "inner start": (with_a_part, lambda t, x, n: t + (1 + 2 * x).filled(0)),
    "map": (
        lambda t, x, n: (t * 9).map(halvings) + x,
        lambda t, x, n: np.ceil(np.log2(np.maximum(abs(t * 9), 1))) + x.filled(0),
    ),
}


def gathered_from(start, update, x, backward, device="sim"):
    """The tile that a walk over `x` leaves, its sum, and what it was before each step."""

    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for unit in p:
            total = tile.full(start, rt.f32, n=8)
            for step in unit:
                tile.view(out[9:], "n").at(step).store(total)
                total = update(total, tile.view(x, "n").at(step).load(), step.origin("n"))
            out[8] = total.sum("n")
            for i in rt.unroll(range(8)):
                out[i] = total[i]

    levels = Levels.leaf(n=8).walk_every("n")
    p = Partitioning(Space(m=1, n=len(x)), (levels.reversed() if backward else levels).units(m=1))
    out = run(kernel, p.dynamic("n"), x, np.zeros(9 + len(x), "f4"), device=device).tolist()
    return out[:8][: len(x)], out[8], out[9:]


def gathered_by_numpy(start, update, x, backward):
    total, before = np.full(8, float(start)), np.zeros(len(x))
    for n in range(0, len(x), 8)[:: -1 if backward else 1]:
        before[n : n + 8] = total[: len(x) - n]
        total = update(total, padded(x[n : n + 8], (8,)), n)
    return total[: len(x)].tolist(), total[: len(x)].sum(), before.tolist()


@pytest.mark.parametrize("name", FROM_A_START)
def test_what_a_later_step_reaches_goes_on_from_the_start(name):
    ours, numpys = FROM_A_START[name]
    device = "cpu" if name in ("faded", "where") else "sim"
    for x, backward in [(LONG, True), (LONG, False), (LONG[:3], True)]:
        got = gathered_from(3, ours, x, backward, device)
        assert got == gathered_by_numpy(3, numpys, x, backward)


@pytest.mark.parametrize(
    "update",
    [
        lambda total, x: total * x + (x + 1),
        lambda total, x: abs(total - 5) * x,
        lambda total, x: rt.fma(total, x, x),
    ],
)
def test_a_recurrence_starts_at_the_first_step_that_has_its_element(update):
    def numpys(total, x, n):
        return np.where(x.mask, total, update(total, x.filled(0)))

    got = gathered_from(3, lambda total, x, n: update(total, x), LONG, backward=True)
    assert got == gathered_by_numpy(3, numpys, LONG, backward=True)


def test_a_start_outlasts_a_walk_of_one_short_step():
    @rt.function
    def compute(leaf, x):
        total = tile.full(2, rt.f32, n=4)
        for step in leaf.until(n=1).over(Level.every(n=4)):
            total += x.at(step).load()
        for step in leaf.since(n=1).over(Level.every(n=4)):
            total += x.at(step).load()
        return total.sum("n")

    assert on_a_row(compute, ROW) == 2 * 4 + ROW.sum()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_loaded_start_is_kept_through_two_reversed_walks(device):
    def kernel(p, x, start, out):
        for cube in p:
            total = tile.view(start, tile.full(0, rt.i32, m=4, n=8)).at(cube).load(0)
            for columns in cube:
                for step in columns:
                    total += tile.view(x, "m", "n").at(step).load() + 1
            tile.view(out, "b").at(cube).store(total.sum("n").sum("m"))

    levels = Levels.leaf(m=4, n=8).walk_every("m").reversed().walk_every("n").reversed()
    p, x = Partitioning(Space(b=1, m=7, n=19), levels.cubes("b")), integers(7, 19)
    out = run(kernel, p, x, np.float32([3]), np.zeros(1, "f4"), device=device)
    assert out[0] == 3 * 32 + (x + 1).sum()


@pytest.mark.parametrize("device", DEVICES)
def test_each_device_leaves_the_padding_out(device):
    *how, expected = WALKS["where"]
    assert walked(*how, device=device) == expected


def test_sums_that_a_short_step_would_cut_off_are_refused_and_the_remedy_works():
    with pytest.raises(rt.KernelError, match=r"has lost elements.*fill="):
        walked(0, lambda total, x: total - x, "sum")
    assert walked(0, lambda total, x: total - x, "sum", fill=0) == -LONG.sum()


def test_a_store_of_what_a_short_step_has_cut_off_is_refused_and_the_remedy_works():
    def products(fill):
        def kernel(p, x: rt.Tensor, running: rt.Tensor, out: rt.Tensor):
            for unit in p:
                total = tile.full(1, rt.f32, n=8)
                for step in unit:
                    total = total * tile.view(x, "n").at(step).load(fill)
                    tile.view(running, "n").at(step).store(total)
                for first in unit.until(n=8):
                    tile.view(out, "n").at(first).store(total)

        p = Partitioning(Space(m=1, n=len(LONG)), Levels.leaf(n=8).walk_every("n").units(m=1))
        return run(kernel, p, LONG, 0 * LONG, 0 * LONG)[:8].tolist()

    with pytest.raises(rt.KernelError, match=r"(?s)has lost elements.*fill=.*at\(first\)"):
        products(None)
    assert products(1) == [LONG[i::8].prod() for i in range(8)]


@rt.function
def products_with_the_first_step(leaf, x):
    first, total = tile.full(0, rt.f32, n=4), rt.f32(0)
    for step in leaf.over(Level.every(n=4)):
        own = x.at(step).load() + 1
        if step.origin("n") == 0:
            first = own
        total += (own * first).sum("n")
    return total


def test_a_product_of_two_steps_is_only_where_both_are():
    assert on_a_row(products_with_the_first_step, ROW) == (ROW + 1) @ (ROW[[0, 1, 2, 3, 0]] + 1)


def test_an_accumulators_tile_leaves_its_padding_out():
    def compute(leaf, x):
        acc = tile.accumulator(x.at(leaf), rt.f32)
        acc.store(x)
        return (acc.load() + 1).sum("n")

    assert on_a_row(compute, ROW) == (ROW + 1).sum()


@rt.function
def collatz_steps(v):
    steps = 0 // int(v)  # raises for 0, for which the loop would never end
    while v != 1:
        v = 3 * v + 1 if v % 2 else v // 2
        steps += 1
    return rt.i32(steps)


@pytest.mark.parametrize("width", [16, 17])
@pytest.mark.parametrize("device", DEVICES)
def test_a_mapped_function_neither_raises_nor_loops_on_padding(device, width):
    @rt.kernel
    def count(p: Partitioning, x: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for unit in cube:
                steps = tile.view(x, "m", "n").at(unit).load().map(collatz_steps)
                tile.view(out, "m").at(unit).store(steps.sum("n"))

    x = rt.asarray(np.int32([[1, 2, 3], [6, 7, 27], [4, 4, 4]]), device=device)
    out = rt.zeros(3, rt.i32, device=device)
    count[Partitioning(Space(m=3, n=3), Levels.leaf(m=2, n=width).units(m=2).cubes("m"))](x, out)
    assert out.numpy().tolist() == [0 + 1 + 7, 8 + 16 + 111, 6]
