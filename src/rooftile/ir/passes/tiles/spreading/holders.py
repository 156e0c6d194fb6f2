"""Decides who shares each set of connected tiles: some planes, one plane, or nobody."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rooftile.ir.analyses.uniformity import Agreement, analyze
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.teams import planes_of, team_of
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import Team
from rooftile.ir.types import bool_


@dataclass(frozen=True, eq=False)
class Holders:
    """The units that a component's tiles are spread over: all those of `team.planes` planes."""

    team: Team
    barrier: str  # the kind of op that they wait for one another with
    ops: list[Op]


def control_levels(program: Program) -> dict[Op, Agreement]:
    """Who runs each op together, even a pure one."""
    found, levels = analyze(program).control, {}

    def visit(block: Block) -> None:
        level = Agreement.VARYING
        for op in reversed(block.ops):
            level = levels[op] = found.get(op, level)
            for inner in op.blocks:
                visit(inner)

    visit(program.body)
    return levels


def barrier_for(planes: int, control: Agreement, target: TileTarget) -> str | None:
    """That so many planes can meet at, under this control."""
    by_plane = planes == 1 and target.plane_ops and control <= Agreement.PLANE
    if control is Agreement.CUBE and not (by_plane and target.matrix_instructions):
        return "sync_cube"
    return "sync_plane" if by_plane else None


def _values_in_groups(program: Program, planes: int) -> dict[Op, Agreement]:
    """With `Agreement.CUBE` for what is the same in each run of so many planes."""
    numbers = {
        op: op.args
        for op in program.body.walk()
        if op.kind == "floordiv" and op.args[0].kind == "plane" and op.args[1].constant == planes
    }
    for op in numbers:
        op.args = op.args[1], op.args[1]
    values = analyze(program).values
    for op, args in numbers.items():
        op.args = args
    return values


@contextmanager
def main_planes_apart(program: Program) -> Iterator[set[Op]]:
    """Meanwhile, the main planes of `by_role` count as a whole cube. Gives the ops of their branch.

    That starts with a `sync_planes`, which each `sync_cube` in it becomes afterwards.
    """
    branches = [
        (op, op.args, block, inner.attr)
        for op in program.body.walk()
        if op.kind == "if"
        for block in op.blocks
        for inner in block.ops
        if inner.kind == "sync_planes"
    ]
    theirs = {op for _, _, block, _ in branches for op in block.walk()}
    for op, *_ in branches:
        op.args = (Op("const", bool_.scalar, attr=True),)
    yield theirs
    for op, condition, block, planes in branches:
        op.args = condition
        for barrier in (inner for inner in block.walk() if inner.kind == "sync_cube"):
            barrier.kind, barrier.attr = "sync_planes", planes


def choose_holders(
    program: Program,
    graph: Graph,
    control: dict[Op, Agreement],
    target: TileTarget,
    apart: set[Op],
) -> list[Holders]:
    """Tiles that none of these holds are copied in every unit that reaches them.

    Fillers never reach the ops of `apart`.
    """
    components: dict[Hashable, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op not in graph.free:
            components[graph.components[op]].append(op)
    values, chosen = {program.planes: analyze(program).values}, []
    for ops in components.values():
        if (team := _narrowest_team(ops, program)) is None:
            continue
        # An element is read back from shared memory, which any unit can do by itself.
        ops_in_step = [op for op in ops if op.kind != "tile_piece"]
        together = max(control[op] for op in ops_in_step)
        alone = Team(1, True, team.working, unit_cuts=team.unit_cuts)
        all_main = team.planes == len(team.working) and apart.issuperset(ops)
        can_meet = all_main or len(team.working) >= program.planes
        for option in dict.fromkeys([team if can_meet else alone, alone]):
            planes = option.planes
            if planes not in values:
                in_runs = team.working.start % planes == 0
                values[planes] = _values_in_groups(program, planes if in_runs else program.planes)
            needed = Agreement.CUBE if planes > 1 else Agreement.PLANE
            agreed = all(values[planes][op] <= needed for op in ops_in_step)
            barrier = barrier_for(planes, together, target)
            if agreed and barrier and planes * program.plane_dim > 1:
                chosen.append(Holders(option, barrier, ops))
                break
    return chosen


def _narrowest_team(ops: list[Op], program: Program) -> Team | None:
    teams = []
    for op in ops:
        team = team_of(op)
        if op.kind == "tile_pack" or (op.kind in ("tile_load", "tile_store") and team is None):
            return None
        if team is not None:
            teams.append(replace(team, planes=planes_of(team, program)))
    if not teams or not all(team.whole_planes for team in teams):
        return None
    return min(teams, key=lambda team: team.planes)
