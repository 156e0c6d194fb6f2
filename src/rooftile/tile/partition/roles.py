"""Plane roles: which of a cube's planes compute, and which only load."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from rooftile.errors import InvalidConfig
from rooftile.tile.partition.boxes import Bool, Int
from rooftile.tile.partition.space import whole_number


class Role(enum.Enum):
    """Main planes compute, and may load. Load-only planes never compute."""

    MAIN = "main"
    LOAD_ONLY = "load-only"


@dataclass(frozen=True)
class PlaneRoles:
    """How many planes have each role, and whether the loaders have the last ids or the first."""

    main: int
    load_only: int
    loaders_first: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "main", whole_number("main", self.main))
        object.__setattr__(self, "load_only", whole_number("load_only", self.load_only, 0))

    @property
    def total(self) -> int:
        return self.main + self.load_only

    def is_loader(self, plane: Int) -> Bool:
        """Whether this plane is load-only, on the host or in a kernel."""
        if not self.load_only:
            return False
        return plane < self.load_only if self.loaders_first else plane >= self.main

    def index_in_role(self, plane: Int) -> Int:
        """This plane's index among those of its role, on the host or in a kernel."""
        if not self.load_only:
            return plane
        first = self.load_only if self.loaders_first else self.main
        # The quotient is 1 from the second role's first plane on, and 0 before it.
        return plane - first * ((plane + (self.total - first)) // self.total)


@dataclass(frozen=True)
class LoadSpecialization:
    """The role that loads each operand of a matmul."""

    lhs: Role = Role.MAIN
    rhs: Role = Role.MAIN

    def __post_init__(self) -> None:
        _require_role("lhs", self.lhs)
        _require_role("rhs", self.rhs)

    @property
    def is_specialized(self) -> bool:
        """Whether some operand is loaded by load-only planes."""
        return Role.LOAD_ONLY in (self.lhs, self.rhs)

    def sides(self, role: Role) -> frozenset[str]:
        """The operands, of "lhs" and "rhs", that this role loads."""
        _require_role("role", role)
        return frozenset(side for side in ("lhs", "rhs") if getattr(self, side) is role)

    def loading_planes(self, operand: str, roles: PlaneRoles) -> int:
        """How many planes load this operand."""
        if operand not in ("lhs", "rhs"):
            raise InvalidConfig(f"the operand must be 'lhs' or 'rhs', not {operand!r}")
        return roles.main if operand in self.sides(Role.MAIN) else roles.load_only

    def plane_roles(self, main: int, lhs_tasks: int, rhs_tasks: int) -> PlaneRoles:
        """The roles for `main` planes, given the most planes that each reader can keep busy.

        The loaders divide their tasks evenly, and are as near to `main` in number as that allows.
        """
        main = whole_number("main", main)
        if not self.is_specialized:
            return PlaneRoles(main, 0)
        given = {"lhs": lhs_tasks, "rhs": rhs_tasks}
        loaded = sorted(self.sides(Role.LOAD_ONLY))
        tasks = math.gcd(*(whole_number(f"{side}_tasks", given[side]) for side in loaded))
        # 1 always divides, and nothing from 2 * main up is nearer.
        divisors = (n for n in range(1, min(tasks, 2 * main) + 1) if tasks % n == 0)
        return PlaneRoles(main, min(divisors, key=lambda n: (abs(n - main), -n)))


@dataclass(frozen=True)
class CubeResource:
    """What a component needs of a cube: units, planes, or planes with roles."""

    _need: int | PlaneRoles

    @staticmethod
    def units(count: int) -> CubeResource:
        return CubeResource(whole_number("units", count))

    @staticmethod
    def planes(count: int) -> CubeResource:
        return CubeResource(PlaneRoles(whole_number("planes", count), 0))

    @staticmethod
    def specialized(roles: PlaneRoles) -> CubeResource:
        if not isinstance(roles, PlaneRoles):
            raise InvalidConfig(f"specialized() takes PlaneRoles, not {roles!r}")
        return CubeResource(roles)

    def roles(self, plane_dim: int) -> PlaneRoles:
        """All main, unless specialised."""
        plane_dim = whole_number("plane_dim", plane_dim)
        if isinstance(self._need, PlaneRoles):
            return self._need
        if self._need % plane_dim:
            raise InvalidConfig(
                f"{self._need} units aren't a whole number of planes of {plane_dim}: "
                f"ask for a multiple of {plane_dim}"
            )
        return PlaneRoles(self._need // plane_dim, 0)

    def num_planes(self, plane_dim: int) -> int:
        return self.roles(plane_dim).total

    def cube_dim(self, plane_dim: int) -> tuple[int, int, int]:
        return plane_dim, self.num_planes(plane_dim), 1


def _require_role(what: str, role: object) -> None:
    if not isinstance(role, Role):
        raise InvalidConfig(f"{what} must be Role.MAIN or Role.LOAD_ONLY, not {role!r}")
