"""The tile language: how a problem is cut into tiles, and which planes do what."""

from rooftile.tile.level import Level, Scope
from rooftile.tile.levels import Levels
from rooftile.tile.partitioning import Partitioning
from rooftile.tile.roles import CubeResource, LoadSpecialization, PlaneRoles, Role
from rooftile.tile.space import Space

__all__ = [
    "CubeResource",
    "Level",
    "Levels",
    "LoadSpecialization",
    "Partitioning",
    "PlaneRoles",
    "Role",
    "Scope",
    "Space",
]
