import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

from rooftile import InvalidConfig, LaunchError
from rooftile.tile import Levels, Partitioning, Scope, Space

LEAF = Levels.leaf(m=4, k=2)


def matmul(space=None, leaf=None):
    levels = Levels.leaf(**(leaf or {"m": 64, "n": 64, "k": 64})).planes(m=2, n=2)
    levels = levels.walk_every("k").filled_by(1).cubes("m", "n")
    return Partitioning(space or Space(m=256, n=256, k=512), levels)


def test_the_queries_answer_for_a_matmul():
    p = matmul()
    assert [level.scope for level in p.levels] == [Scope.CUBE, None, Scope.PLANE]
    assert p.leaf() == p.box_of(Scope.PLANE) == Space(m=64, n=64, k=64)
    assert p.box_of(Scope.CUBE) == Space(m=128, n=128, k=512)
    assert (p.cube_count(), p.cube_dim(32)) == ((2, 2, 1), (32, 5, 1))
    assert (p.fillers(), p.planes_per_cube(), p.units(), p.unit_cube()) == (1, 5, 1, None)
    assert p.walks() == (p.levels[1],) and p.level_distributed(Scope.UNIT) is None
    assert p.overhanging() == ()
    ragged = matmul(Space(m=200, n=256, k=96), {"m": 64, "n": 48, "k": 32})
    assert ragged.overhanging() == ("m", "n")


@pytest.mark.parametrize(
    ("levels", "count", "dim"),
    [
        (LEAF.walk_every("k").cubes("m").across(k=3).batches("b"), (3, 3, 5), (32, 1, 1)),
        (LEAF.walk_every("k").cubes("m", "b").shared_by(132), (132, 1, 1), (32, 1, 1)),
        (LEAF.plane_groups(4, m=2).cubes("k", "m"), (10, 2, 1), (32, 8, 1)),
        (LEAF.launch_planes("m", "b", planes=4), (4, 1, 1), (32, 4, 1)),
        (LEAF.launch_units("m", "k", plane_dim=8, planes=2), (2, 1, 1), (8, 2, 1)),
    ],
)
def test_the_launch_geometry_follows_from_the_levels(levels, count, dim):
    p = Partitioning(Space(b=5, m=10, k=20), levels)
    assert (p.cube_count(), p.cube_dim(32)) == (count, dim)
    assert 0 in Partitioning(Space(b=5, m=0, k=20), levels).cube_count()
    assert eval(repr(levels)) == levels


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: LEAF.planes(m=2).planes(k=2), "two levels over one scope"),
        (lambda: LEAF.planes(m=2).filled_by(0), "on a walk"),
        (lambda: LEAF.launch_planes("m", planes=2).walk(k=2), "outermost"),
        (lambda: LEAF.cubes("k").launch_planes("m", planes=2), "no cube level"),
        (lambda: LEAF.walk(k=2).filled_by(1).launch_planes("m", planes=2), "no fillers"),
        (lambda: LEAF.planes(k=2).launch_units("m", plane_dim=8, planes=2), "no plane"),
        (lambda: LEAF.planes(k=2).plane_groups(4, m=2), "beside"),
        (lambda: LEAF.walk_every("k").planes(k=2), "closed"),
        (lambda: LEAF.walk(k=2).across(k=2), "on cubes"),
        (lambda: LEAF.cubes("m").across(k=2).shared_by(2), "choose one"),
        (lambda: LEAF.cubes("m").interleaved("m"), "runs"),
        (lambda: LEAF.cubes("m").reversed("q"), "unknown axis 'q'"),
        (lambda: LEAF.cubes("m", "m"), "twice"),
        (lambda: LEAF.cubes("a", "b", "c", "d"), "three"),
        (lambda: LEAF.walk(k=0), "at least 1"),
        (lambda: Levels.leaf(m=1.5), "must be an int"),
        (lambda: Space(m=-1), "at least 0"),
        (lambda: Partitioning(Space(m=4), LEAF), "unknown axis 'k'"),
        (lambda: Partitioning(Space(m=4, k=2), LEAF.units(m=64)).cube_dim(32), "64 units"),
        (lambda: matmul().box_of(Scope.UNIT), "no level"),
        (lambda: matmul().dynamic("k").overhangs("k"), "dynamic"),
        (lambda: matmul(Space(m=10**6, n=10**6, k=1)).picture("m", "n"), "4096"),
    ],
)
def test_a_refusal_names_its_cause(build, cause):
    with pytest.raises(InvalidConfig, match=cause):
        build()


def test_levels_that_leave_part_of_the_space_are_refused_at_launch():
    with pytest.raises(LaunchError, match="cover 2 of the 3 elements along 'k'"):
        Partitioning(Space(m=8, k=3), LEAF.cubes("m"))._launch()


def test_dynamic_sizes_share_a_kernel_if_they_overhang_on_the_same_axes():
    launches = [matmul(Space(m=m, n=128, k=64)).dynamic("m")._launch() for m in (1, 200, 256)]
    signatures, passed = zip(*launches, strict=True)
    assert signatures[0] == signatures[1] != signatures[2]
    assert passed == ((1,), (200,), (256,))


def test_values_compare_and_pickle_without_their_cached_hashes():
    p = matmul(Space(m=np.int64(256), n=256, k=512))
    for value in (p, p.all_dynamic(), p._launch()[0]):
        before, pickled = hash(value), pickle.dumps(value)
        assert b"_hash" not in pickled
        assert pickle.loads(pickled) == value and hash(pickle.loads(pickled)) == before
    assert p == matmul() != p.all_dynamic()
    assert Space(m=1, n=2) != Space(n=2, m=1)
    assert LEAF.walk(k=2).filled_by(0) == LEAF.walk(k=2)


def test_a_table_has_a_row_per_level():
    rows = [line.split() for line in str(matmul().table()).splitlines()]
    assert rows[3] == ["walk_every('k').filled_by(1)", "128", "128", "64"]


def test_a_picture_names_each_tiles_owner_and_axis_names_stay_text():
    p = Partitioning(Space(**{"<b>": 3, "n": 1}), Levels.leaf().planes(**{"<b>": 2}).cubes("<b>"))
    svg = ElementTree.fromstring(p.picture("<b>", "n")._repr_svg_())
    assert ["".join(cell.itertext()) for cell in svg.findall("{*}g")] == ["c0p0", "c0p1", "c1p0"]
    assert "<b>" not in p.table()._repr_html_()


def test_the_count_of_launch_units_belongs_to_unit_cube():
    p = Partitioning(Space(m=100), Levels.leaf(m=1).launch_units("m", plane_dim=32, planes=4))
    assert (p.units(), p.unit_cube(), p.cube_dim(8)) == (1, (32, 4), (32, 4, 1))
