"""A tile that a walk carries goes on from its start, and is refused where it has lost elements."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.tile.cases import run

X = np.float32(np.random.default_rng(0).integers(2, 5, (2, 11)))
STEPS = [X[:, 8:], X[:, 4:8], X[:, :4]]  # as a reversed walk takes them


def start(value):
    return tile.full(value, rt.f32, m=2, n=4)


def after_a_reversed_walk(walk, device="sim"):
    """`walk(region, view, one)` gives a tile. `one` is known only at run time."""

    def kernel(p, x, one, out):
        for unit in p:
            result = walk(unit, tile.view(x, "m", "n"), one)
            for first in unit.until(n=4):
                tile.view(out, "m", "n").at(first).store(result)

    levels = Levels.leaf(m=2, n=4).walk_every("n").reversed().units(b=1)
    p = Partitioning(Space(b=1, m=2, n=11), levels).dynamic("n")
    return run(kernel, p, X, np.int32([1]), 0 * X, device=device)[:, :4].tolist()


def by_numpy(first, update):
    """A step leaves the columns that it lacks as they are."""
    h = np.full((2, 4), float(first))
    for x in STEPS:
        h[:, : x.shape[1]] = update(h[:, : x.shape[1]], x)
    return h.tolist()


RECURRENCES = {
    "slice": (lambda h, x: h[:, :] * x + x,) * 2,
    "flip": (lambda h, x: h[::-1] * x + x,) * 2,
    "flip after": (lambda h, x: (h * x + x)[::-1],) * 2,
    "row": (lambda h, x: h[0] * x + x,) * 2,
    "sum": (lambda h, x: h.sum("m") * x, lambda h, x: h.sum(0) * x),
    "max": (lambda h, x: h.max("m") * x, lambda h, x: h.max(0) * x),
    "cumsum": (lambda h, x: h.cumsum("m") * x + x, lambda h, x: h.cumsum(0) * x + x),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_has_its_start_whatever_reads_it_first(name):
    ours, numpys = RECURRENCES[name]

    @rt.function
    def walk(region, x, one):
        h = start(3)
        for step in region:
            h = ours(h, x.at(step).load())
        return h

    assert after_a_reversed_walk(walk, "cpu" if name == "sum" else "sim") == by_numpy(3, numpys)


@rt.function
def from_an_earlier_loop(region, x, one):
    h = start(5)
    for _ in range(one[0]):
        h = h + 2
    for step in region:
        h = h * x.at(step).load()
    return h


@rt.function
def from_a_branch_of_the_first_step(region, x, one):
    h = start(3)
    for step in region:
        if one[0]:
            if step.origin("n") == 8:
                h = start(7)
            h = h * x.at(step).load()
    return h


@rt.function
def through_a_walk_in_a_branch(region, x, one):
    h = start(3)
    if one[0]:
        h = start(7)
        for step in region.since(n=8):
            h = h * x.at(step).load()
    for step in region.until(n=8):
        h = h * x.at(step).load()
    return h


@rt.function
def beside_a_factor_that_a_branch_chose(region, x, one):
    h = start(7)
    for step in region:
        factor = start(1) if one[0] else h
        h = h * factor * x.at(step).load()
    return h


@rt.function
def in_a_list(region, x, one):
    state = [0, (start(7),)]
    for step in region:
        state = [state[0] + 1, (state[1][0] * x.at(step).load(),)]
    return state[1][0]


@pytest.mark.parametrize(
    "walk",
    [
        from_an_earlier_loop,
        from_a_branch_of_the_first_step,
        through_a_walk_in_a_branch,
        beside_a_factor_that_a_branch_chose,
        in_a_list,
    ],
)
def test_the_start_is_what_the_variable_last_held(walk):
    assert after_a_reversed_walk(walk) == by_numpy(7, np.multiply)


@rt.function
def left_in_mid_pass(region, x, one):
    h = start(3)
    for step in region:
        h = h * x.at(step).load()
        if one[0]:
            break
    for step in region.until(n=8):
        h += x.at(step).load()
    return h


@rt.function
def with_moving_padding(region, x, one):
    h = start(3)
    for step in region:
        h = h[:, ::-1] + x.at(step).load()
    return h


@pytest.mark.parametrize("walk", [left_in_mid_pass, with_moving_padding])
def test_a_start_that_cannot_be_followed_is_refused(walk):
    with pytest.raises(rt.KernelError, match="has lost elements"):
        after_a_reversed_walk(walk)


def with_products(use, fill=None, checked=True, device="sim"):
    """`use(products, out, first step)`, where the last step has cut off the fourth column."""

    @rt.kernel(plane_dim=4, checked=checked)
    def kernel(p, x, out):
        for cube in p:
            h = start(1)
            for step in cube:
                h = h * tile.view(x, "m", "n").at(step).load(fill)
            for first in cube.until(n=4):
                use(h, out, first)

    levels, out = Levels.leaf(m=2, n=4).walk_every("n").cubes("m"), np.zeros((2, 99), "f4")
    with rt.settings(device=device):
        kernel[Partitioning(Space(m=2, n=11), levels)](X, out)
    return out


def under_a_mask(columns):
    def use(h, out, first):
        tile.view(out, "m", "n").at(first).store(h, mask=first.indices("n") < columns)

    return use


def into_an_accumulator(h, out, first):
    acc = tile.accumulator(tile.view(out, "m", "n").at(first), rt.f32)
    acc.store(h)
    tile.view(out, "m", "n").at(first).store(acc)


@rt.function
def one_element(h, out, first):
    last = h[0, 3]
    if rt.unit_pos() == 0:
        out[0, 0] = last


USES = {
    "store": lambda h, out, first: tile.view(out, "m", "n").at(first).store(h),
    "masked store": under_a_mask(4),
    "mask": lambda h, out, first: tile.view(out, "m", "n").at(first).store(1, mask=h > 0),
    "indices": lambda h, out, first: (
        tile.view(out, "m", h.astype(rt.i32)).at(first).store(1, combine="add")
    ),
    "element": one_element,
}


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("name", USES)
def test_no_use_of_lost_elements_passes(name, checked):
    with pytest.raises(rt.KernelError, match="has lost elements"):
        with_products(USES[name], checked=checked)
    assert with_products(USES[name], fill=1, checked=checked).any()


def test_an_accumulator_takes_no_lost_elements():
    @rt.kernel(plane_dim=1)
    def kernel(p, x, out):
        for unit in p:
            h = start(1)
            for step in unit:
                h = h * tile.view(x, "m", "n").at(step).load()
            for first in unit.until(n=4):
                into_an_accumulator(h, out, first)

    levels = Levels.leaf(m=2, n=4).walk_every("n").units(b=1)
    with pytest.raises(rt.KernelError, match="has lost elements"):
        kernel[Partitioning(Space(b=1, m=2, n=11), levels)](X, 0 * X)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_mask_may_leave_the_lost_elements_out(device):
    out = with_products(under_a_mask(3), device=device)
    assert out[:, :4].tolist() == [[*row, 0] for row in X[:, :3] * X[:, 4:7] * X[:, 8:]]
    with pytest.raises(rt.KernelError, match="has lost elements"):
        with_products(under_a_mask(4), device=device)
