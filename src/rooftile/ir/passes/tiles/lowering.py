"""The passes that lower tiles, in order."""

from __future__ import annotations

from collections.abc import Sequence

from rooftile.ir.nodes import Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.tiles.checks import lower_checks
from rooftile.ir.passes.tiles.contractions import reduce_thin_products, widen_products
from rooftile.ir.passes.tiles.graph import is_tile_op
from rooftile.ir.passes.tiles.looping import lower_to_vectors
from rooftile.ir.passes.tiles.looping.demand import hoist_limits
from rooftile.ir.passes.tiles.steady import settle_carried_numbers
from rooftile.ir.passes.tiles.teams import drop_idle_units, teams_in
from rooftile.ir.passes.tiles.unmasking import drop_unread_masks
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import DealtStore


def lower_tiles(program: Program, target: TileTarget, stores: Sequence[DealtStore]) -> None:
    simplify(program)
    if len(stores) > 1 and any(store.copies for store in stores):
        from rooftile.ir.passes.tiles.spreading import ordering

        ordering.order_dealt_stores(program, stores, target)
    if not any(map(is_tile_op, program.body.walk())):
        return
    if settle_carried_numbers(program) | hoist_limits(program):
        simplify(program)
    drop_unread_masks(program)
    lower_checks(program, target)
    reduce_thin_products(program)
    wholes = {}
    if target.serial and teams_in(program):
        drop_idle_units(program)
    if teams_in(program):
        from rooftile.ir.passes.tiles.spreading import spread  # a first call is timed

        wholes = spread(program, target, stores)
        remove_dead_code(program)
    widen_products(program)
    lower_to_vectors(program, target, wholes)
    remove_dead_code(program)
