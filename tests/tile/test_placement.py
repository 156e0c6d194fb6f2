import itertools
import operator
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from rooftile import InvalidConfig
from rooftile.tile import Level, Levels, Partitioning, Scope, Space
from rooftile.tile.partition.boxes import Instance, as_interior, is_interior, root_box
from rooftile.tile.partition.placement import most_sharers, place, place_walk, split_axes

AXES = ("m", "n", "k")
PLANE_DIM = 4


class Traced:
    """Stands in for a kernel's int: it has arithmetic, but can't be branched on or indexed with."""

    divisions = 0

    def __init__(self, value):
        self.value = value

    def __bool__(self):
        raise AssertionError("branched on a traced value")

    @staticmethod
    def minimum(a, b):
        return Traced(min(plain(a), plain(b)))

    @staticmethod
    def maximum(a, b):
        return Traced(max(plain(a), plain(b)))


def plain(value):
    return value.value if isinstance(value, Traced) else value


def _traced_operator(name, swapped):
    def apply(a, b):
        Traced.divisions += name in ("floordiv", "mod")
        a, b = (b, a) if swapped else (a, b)
        return Traced(getattr(operator, f"__{name}__")(plain(a), plain(b)))

    return apply


for _name in ["add", "sub", "mul", "floordiv", "mod", "and", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Traced, f"__{_name}__", _traced_operator(_name, False))
    setattr(Traced, f"__r{_name}__", _traced_operator(_name, True))


def counters_of(placement):
    return itertools.product(*(range(*map(plain, loop)) for loop in placement.loops))


def leaves(p, cube=(0, 0, 0), plane=0, lane=0, traced=False):
    """The leaf boxes of one instance, in order."""
    wrap = Traced if traced else int
    signature, extents = p._launch()
    plane_dim = p.cube_dim(PLANE_DIM)[0]
    instance = Instance(tuple(map(wrap, cube)), wrap(plane), wrap(lane), plane_dim, Traced)

    def descend(index, box):
        if index == len(p.levels):
            yield box
            return
        placement = place(signature, index, box, instance)
        if plain(placement.active):
            for counters in counters_of(placement):
                tile = placement.tile(*map(wrap, counters))
                for axis, span in tile.items():
                    assert plain(span.origin) == plain(box[axis].origin) + plain(span.offset)
                yield from descend(index + 1, tile)

    return descend(0, root_box(signature, [wrap(extent) for extent in extents]))


def origins(p, *axes, **instance):
    found = [tuple(box[axis].origin for axis in axes) for box in leaves(p, **instance)]
    return found if len(axes) > 1 else [origin for (origin,) in found]


def cubes_of(p):
    return itertools.product(*map(range, p.cube_count()))


def visits(p, traced):
    """How often each element is touched, masking only where a box says that it is ragged."""
    counts = np.zeros(tuple(p.space.values()), int)
    group = p.level_distributed(Scope.PLANE_GROUP)
    planes = range(0, p.planes_per_cube() - p.fillers(), group.group_size if group else 1)
    lanes = range(p.cube_dim(PLANE_DIM)[0] if p.level_distributed(Scope.UNIT) else 1)
    for cube, plane, lane in itertools.product(cubes_of(p), planes, lanes):
        for box in leaves(p, cube, plane, lane, traced):
            index = []
            for axis, span in box.items():
                assert span.size == p.leaf()[axis]
                assert not span.ragged or axis in p._launch()[0].overhanging
                origin = plain(span.origin)
                index.append(range(origin, plain(span.end) if span.ragged else origin + span.size))
            if all(index):
                assert min(r.start for r in index) >= 0
                np.add.at(counts, np.ix_(*index), 1)
    return counts


@st.composite
def partitionings(draw):
    small = st.integers(1, 3)
    levels = Levels.leaf(**draw(st.dictionaries(st.sampled_from(AXES), small)))

    def axes():
        return draw(st.lists(st.sampled_from(AXES), min_size=1, max_size=3, unique=True))

    def counts():
        return {axis: draw(small) for axis in axes()[:2]}

    def sometimes(*calls):
        nonlocal levels
        for call in calls:
            if draw(st.booleans()):
                try:
                    levels = call()
                except InvalidConfig:
                    continue

    order = (
        lambda: levels.swizzled(draw(small)),
        lambda: levels.reversed(*axes()[:1]),
        lambda: levels.interleaved(),
    )
    inner = [
        lambda: levels.walk(**counts()).filled_by(draw(st.sampled_from([0, 0, 1]))),
        lambda: levels.walk_every(*axes()[:2]),
        lambda: levels.units(**counts()),
        lambda: levels.units_in_turns(**counts()),
        lambda: levels.planes(**counts()),
        lambda: levels.plane_groups(2, **counts()),
        lambda: levels.planes_across(**counts()),
    ]
    for call in draw(st.lists(st.sampled_from(inner), max_size=5)):
        sometimes(call, *order)
    remaining = [a for a in draw(st.permutations(AXES)) if levels._reach_of(a).span]
    chosen = remaining[: draw(st.sampled_from([3, 3, 2, 1]))]
    outer = draw(st.sampled_from(["cubes", "across", "shared", "planes", "units"]))
    try:
        if outer == "planes":
            levels = levels.launch_planes(*chosen, planes=draw(small))
        elif outer == "units":
            levels = levels.launch_units(*chosen, plane_dim=draw(small), planes=draw(small))
        else:
            levels = levels.cubes(*chosen)
            sometimes(lambda: levels.batches(*remaining[len(chosen) :]))
            if outer == "across":
                levels = levels.across(**counts())
            if outer == "shared":
                levels = levels.shared_by(draw(st.integers(1, 9)))
    except InvalidConfig:
        assume(False)
    sometimes(*order, lambda: levels.walk_every(*axes()[:1]))
    longest = {a: levels._reach_of(a).span or 10 for a in AXES}
    extents = {a: n - draw(st.integers(0, n)) for a, n in longest.items()}
    p = Partitioning(Space(**extents), levels)
    assume(p.units() <= PLANE_DIM)
    return p.dynamic(*draw(st.sets(st.sampled_from(AXES))))


@settings(max_examples=250, deadline=None, derandomize=True, suppress_health_check=HealthCheck)
@given(partitionings(), st.booleans())
def test_every_element_is_visited_exactly_once(p, traced):
    assert (visits(p, traced) == 1).all()


@pytest.mark.parametrize("inner", ["walk", "planes", "interleaved planes"])
@pytest.mark.parametrize("order", [(), ("interleaved",), ("reversed", "interleaved")])
@pytest.mark.parametrize("k", [0, 1, 12, 17])
def test_split_k_covers_an_axis_that_a_level_further_in_closes(inner, order, k):
    levels = Levels.leaf(k=2)
    levels = levels.walk_every("k").reversed() if inner == "walk" else levels.planes_across(k=2)
    levels = levels.interleaved() if inner == "interleaved planes" else levels
    levels = levels.cubes("m").across(k=3)
    for call in order:
        levels = getattr(levels, call)("k")
    p = Partitioning(Space(m=2, k=k), levels)
    assert (visits(p, False) == 1).all() and (visits(p.all_dynamic(), True) == 1).all()


@pytest.mark.parametrize("k", [0, 1, 7, 20])
@pytest.mark.parametrize("cubes", [1, 2, 5, 13, 100])
@pytest.mark.parametrize("stream", [False, True])
def test_the_cubes_that_share_a_tile_are_numbered_from_zero(k, cubes, stream):
    levels = Levels.leaf(k=2).walk_every("k").cubes("m", "n").swizzled(2)
    levels = levels.shared_by(cubes) if stream else levels.across(k=cubes)
    p = Partitioning(Space(m=3, n=2, k=k), levels)
    signature, _ = p._launch()
    root, shares = root_box(signature, ()), defaultdict(list)
    for cube in cubes_of(p):
        placement = place(signature, 0, root, Instance(cube))
        for counters in counters_of(placement):
            tile = placement.tile(*counters)
            shares[tile["m"].origin, tile["n"].origin].append(placement.sharing("k", *counters))
    assert len(shares) == 6
    for found in shares.values():
        assert found == [(index, len(found)) for index in range(len(found))]
        assert len(found) <= most_sharers(signature, root, ["k"]) <= cubes
        assert len(found) == 1 or "k" in split_axes(signature, Scope.CUBE)


def test_only_axes_with_several_workers_are_split():
    levels = Levels.leaf().units(k=4).planes(m=2, k=1).walk_every("k").cubes("m")
    signature, _ = Partitioning(Space(m=8, k=8), levels)._launch()
    assert [split_axes(signature, scope) for scope in Scope] == [("k",), ("m",), (), ("m",)]


def test_tiles_come_in_the_stated_order():
    def along_k(levels, **instance):
        return origins(Partitioning(Space(k=7), levels), "k", **instance)

    leaf = Levels.leaf()
    assert along_k(leaf.walk_every("k").reversed("k")) == [6, 5, 4, 3, 2, 1, 0]
    assert along_k(leaf.planes_across(k=2), plane=1) == [4, 5, 6]
    assert along_k(leaf.planes_across(k=2).interleaved("k"), plane=1) == [1, 3, 5]
    assert along_k(leaf.units_in_turns(k=7), lane=1) == [1, 5]
    assert along_k(leaf.cubes("k").shared_by(3), cube=(1, 0, 0)) == [3, 4]
    assert along_k(leaf.cubes("k").shared_by(3).interleaved(), cube=(1, 0, 0)) == [1, 4]
    assert along_k(Levels.leaf(k=2).walk(k=8)) == [0, 2, 4, 6]
    strips = Partitioning(Space(m=3, n=2), leaf.cubes("m", "n").shared_by(1).swizzled(2))
    assert origins(strips, "m", "n") == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]


def test_a_walk_is_as_long_in_a_plane_that_lies_outside_the_space():
    p = Partitioning(Space(m=3), Levels.leaf().walk(m=2).planes(m=4).cubes("m"))
    assert [len(list(leaves(p, plane=plane))) for plane in range(4)] == [2, 2, 2, 2]


def test_one_tile_per_instance_and_a_walk_divide_nothing():
    levels = Levels.leaf(m=2, n=2, k=2).planes(m=2).walk_every("k").cubes("m", "n").batches("b")
    p = Partitioning(Space(b=2, m=7, n=7, k=7), levels).all_dynamic()
    Traced.divisions = 0
    assert len(list(leaves(p, (1, 1, 1), 1, traced=True))) == 4
    assert Traced.divisions == 0


def test_a_free_standing_walk_masks_only_what_may_overhang():
    signature, _ = Partitioning(Space(m=13), Levels.leaf(m=8).cubes("m"))._launch()
    root = root_box(signature, ())
    whole, edge = (place(signature, 0, root, Instance((x, 0, 0))).tile() for x in range(2))

    def walk(box, size):
        placement = place_walk(Level.every(m=size), box, Instance())
        spans = [placement.tile(*counters)["m"] for counters in counters_of(placement)]
        return [(span.origin, span.end, span.ragged) for span in spans]

    assert is_interior(whole) and not is_interior(edge)
    assert walk(edge, 4) == [(8, 12, True), (12, 13, True)]
    assert walk(as_interior(whole), 4) == [(0, 4, False), (4, 8, False)]
    assert walk(as_interior(whole), 5) == [(0, 5, True), (5, 8, True)]
    with pytest.raises(InvalidConfig, match="uncovered"):
        place_walk(Levels.leaf(m=2).walk(m=2)[0], whole, Instance())
