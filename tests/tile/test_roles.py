import numpy as np
import pytest

from rooftile import InvalidConfig
from rooftile.tile import CubeResource, LoadSpecialization, PlaneRoles, Role

MAIN, LOAD = Role.MAIN, Role.LOAD_ONLY


@pytest.mark.parametrize(
    ("sides", "main", "tasks", "load_only"),
    [
        ((MAIN, MAIN), 4, (8, 8), 0),
        ((MAIN, LOAD), 4, (8, 6), 3),
        ((LOAD, MAIN), 3, (8, 6), 4),
        ((LOAD, LOAD), 8, (12, 18), 6),
        ((LOAD, LOAD), 4, (7, 9), 1),
    ],
)
def test_loaders_are_the_divisor_of_their_tasks_nearest_to_main(sides, main, tasks, load_only):
    assert LoadSpecialization(*sides).plane_roles(main, *tasks) == PlaneRoles(main, load_only)


def test_each_operand_is_loaded_by_one_role():
    loads, roles = LoadSpecialization(rhs=LOAD), PlaneRoles(4, 3)
    assert loads.is_specialized and not LoadSpecialization().is_specialized
    assert (loads.sides(MAIN), loads.sides(LOAD)) == ({"lhs"}, {"rhs"})
    assert (loads.loading_planes("lhs", roles), loads.loading_planes("rhs", roles)) == (4, 3)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("main", "loaders"), [(1, 5), (4, 1), (3, 3)])
def test_planes_are_numbered_within_their_role_without_branching(main, loaders, first):
    roles = PlaneRoles(main, loaders, first)
    mains, loading = [(False, i) for i in range(main)], [(True, i) for i in range(loaders)]
    planes = np.arange(roles.total)
    found = list(zip(roles.is_loader(planes), roles.index_in_role(planes), strict=True))
    assert found == (loading + mains if first else mains + loading)


def test_a_resource_resolves_to_whole_planes():
    assert CubeResource.units(128).cube_dim(32) == (32, 4, 1)
    assert CubeResource.planes(3).roles(8) == PlaneRoles(3, 0)
    assert CubeResource.specialized(PlaneRoles(4, 2)).num_planes(64) == 6
    with pytest.raises(InvalidConfig, match="whole number of planes"):
        CubeResource.units(48).num_planes(32)
