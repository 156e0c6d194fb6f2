"""The tile language: how a problem is cut into tiles, and how kernels work on them."""

from rooftile.tile.accumulating import accumulator
from rooftile.tile.accumulators import Accumulator
from rooftile.tile.level import Level, Scope
from rooftile.tile.levels import Levels
from rooftile.tile.partitioning import Partitioning
from rooftile.tile.regions import Region
from rooftile.tile.roles import CubeResource, LoadSpecialization, PlaneRoles, Role
from rooftile.tile.space import Space
from rooftile.tile.stages import Reader
from rooftile.tile.staging import staged
from rooftile.tile.tiles import Tile, dot, full
from rooftile.tile.views import View, view

__all__ = [
    "Accumulator",
    "CubeResource",
    "Level",
    "Levels",
    "LoadSpecialization",
    "Partitioning",
    "PlaneRoles",
    "Reader",
    "Region",
    "Role",
    "Scope",
    "Space",
    "Tile",
    "View",
    "accumulator",
    "dot",
    "full",
    "staged",
    "view",
]
