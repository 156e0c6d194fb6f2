"""The tile language: how a problem is cut into tiles, and how kernels work on them."""

from rooftile.tile.accumulating import accumulator
from rooftile.tile.kernel.accumulators import Accumulator
from rooftile.tile.kernel.long_sums import carry
from rooftile.tile.kernel.regions import Region
from rooftile.tile.kernel.stages import Reader
from rooftile.tile.kernel.tiles import Tile, arange, dot, full, reduce
from rooftile.tile.kernel.views import View, view
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.levels import Levels
from rooftile.tile.partition.roles import CubeResource, LoadSpecialization, PlaneRoles, Role
from rooftile.tile.partition.space import Space
from rooftile.tile.partitioning import Partitioning
from rooftile.tile.staging import staged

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
    "arange",
    "carry",
    "dot",
    "full",
    "reduce",
    "staged",
    "view",
]
