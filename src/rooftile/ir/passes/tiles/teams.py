"""The units that hold a region together, and dropping those that a CPU gains nothing from."""

from __future__ import annotations

from rooftile.ir.analyses.uniformity import is_unit_pos
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.tiles import Team

_COUNTED = ("atomic", "print", "sync_plane", "plane_reduce", "plane_scan", "plane_ballot")


def team_of(op: Op) -> Team | None:
    team: Team | None = None
    if op.kind in ("tile_load", "tile_store", "tile_apply"):
        team = op.attr.team
    return team


def planes_of(team: Team, program: Program) -> int:
    return min(team.planes, program.planes)


def teams_in(program: Program) -> bool:
    """Whether several units hold some tile."""
    return any(
        planes_of(team, program) > 1 or (team.whole_planes and program.plane_dim > 1)
        for team in filter(None, map(team_of, program.body.walk()))
    )


def drop_idle_units(program: Program) -> None:
    """Where a core runs units in turn, and nothing tells them apart, the first can do it all."""
    if _tells_apart(program, ("lane",)):
        return
    planes = program.planes if _tells_apart(program, ("lane", "plane")) else 1
    program.cube_dim, program.plane_dim = (1, planes, 1), 1


def _tells_apart(program: Program, leaves: tuple[str, ...]) -> bool:
    """Whether units that differ only in these do anything that the first of them does not."""
    varying: set[Op] = set()

    def picks_the_first(op: Op) -> bool:
        if op.kind != "if" or op.blocks[1].ops or op.args[0].kind != "eq":
            return False
        who, number = sorted(op.args[0].args, key=lambda arg: arg.kind == "const")
        first = is_unit_pos(who, program.plane_dim) or (who.kind == "lane" and leaves == ("lane",))
        first = first or (who.kind == "lane" and program.planes == 1)
        inner = {inner.kind for inner in op.blocks[0].walk()}
        return first and number.constant == 0 and not inner & {"break", *_COUNTED[2:]}

    def visit(block: Block) -> bool:
        for op in block.ops:
            varies = any(arg in varying or arg.kind in leaves for arg in op.args)
            if OPS[op.kind].effect is Effect.PURE:
                varying.update([op] * varies)
            elif not picks_the_first(op):
                counted = op.kind in _COUNTED or op.kind == "plane_shuffle"
                counted = counted or (op.kind == "tile_apply" and op.attr.body.has_effects)
                if varies or counted or any(map(visit, op.blocks)):
                    return True
        return False

    return visit(program.body)
