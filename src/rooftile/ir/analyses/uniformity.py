"""Which units agree: on a value, on a slot, and on whether they run an op at all.

A value's level speaks of the units that compute it together. So a counter can be per cube in a
branch that only some units take; `control` says who takes it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce

from rooftile.ir.nodes import Block, Label, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect


class Agreement(IntEnum):
    CUBE = 0  # the same for all units of a cube
    PLANE = 1  # the same for all units of a plane
    VARYING = 2


@dataclass(frozen=True)
class Uniformity:
    values: dict[Op, Agreement] = field(default_factory=dict)  # every op, and every leaf in use
    slots: dict[Slot, Agreement] = field(default_factory=dict)
    blocks: dict[Block, Agreement] = field(default_factory=dict)  # who enters the block together
    control: dict[Op, Agreement] = field(default_factory=dict)  # who runs an impure op together
    # For a `break`: who takes it together, of the units still in its scope.
    # For a `set`: who runs it together, of the units that may go on to read the slot.
    partial: dict[Op, Agreement] = field(default_factory=dict)


def analyze(program: Program, over_lanes: int = 0, along: int | None = None) -> Uniformity:
    """Classify a program.

    Under `over`, every position varies, unless the back end passes `over_lanes` to say that a
    plane is that many neighbours along the last axis. With `along`, only the units of one line
    along that axis are compared.
    """
    analysis = _Analysis(program, over_lanes, along)
    while analysis.unsettled:
        analysis.unsettled = False
        analysis.visit(program.body, Agreement.CUBE)
    return analysis.result


def divergent_barriers(program: Program) -> list[Op]:
    """The barriers that are not provably reached by all units of their cube, or plane, together."""
    needed = {"sync_cube": Agreement.CUBE, "sync_plane": Agreement.PLANE}
    barriers = [op for op in program.body.walk() if op.kind in needed]
    control = analyze(program).control if barriers else {}
    return [op for op in barriers if control[op] > needed[op.kind]]


def is_unit_pos(op: Op, plane_dim: int) -> bool:
    """Whether `op` is `plane * plane_dim + lane`."""
    if op.kind != "add" or op.args[0].kind != "mul" or op.args[1].kind != "lane":
        return False
    plane, factor = op.args[0].args
    return plane.kind == "plane" and bool(factor.constant == plane_dim)


def splits_at_planes(op: Op, plane_dim: int) -> bool:
    """Whether a binary op takes `unit_pos` and a constant that is a whole number of planes."""
    bound = op.args[1].constant
    whole = bound is not None and bound > 0 and bound % plane_dim == 0
    return whole and is_unit_pos(op.args[0], plane_dim)


class _Tree:
    """How a program's blocks nest."""

    def __init__(self, program: Program) -> None:
        self.root = program.body
        self.depth = {program.body: 0}
        self.parent: dict[Block, Block] = {}
        self.repeated: set[Block] = set()
        self.accesses: dict[Slot, list[tuple[Op, Block]]] = {}
        self._visit(program.body)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in ("get", "set"):
                self.accesses.setdefault(op.attr, []).append((op, block))
            for inner in op.blocks:
                self.depth[inner], self.parent[inner] = self.depth[block] + 1, block
                if op.kind in ("for", "loop"):
                    self.repeated.add(inner)
                self._visit(inner)

    def common(self, a: Block, b: Block) -> Block:
        while a is not b:
            a, b = (self.parent[a], b) if self.depth[a] > self.depth[b] else (a, self.parent[b])
        return a

    def horizons(self) -> dict[Op, int]:
        """For each `set`, the depth of a block outside which no unit reads what it wrote."""
        result = {}
        for accesses in self.accesses.values():
            home = reduce(self.common, (block for _, block in accesses))
            first, first_block = accesses[0]
            if first.kind != "set" or first_block is not home:
                home = self.root  # a value may survive from an earlier pass through `home`
            readers = [block for op, block in accesses if op.kind == "get"] or [home]
            reach = block = reduce(self.common, readers)
            while block is not home:
                if block in self.repeated:
                    reach = block
                block = self.parent[block]
            for op, block in accesses:
                if op.kind == "set":
                    result[op] = self.depth[self.common(block, reach)]
        return result


class _Analysis:
    def __init__(self, program: Program, over_lanes: int, along: int | None) -> None:
        self.program = program
        self.result = Uniformity()
        self.unsettled = True
        self.horizons = _Tree(program).horizons()
        self.over_lanes = over_lanes
        self.along = along
        # A plane of one unit cannot disagree with itself, nor can a cube of one plane.
        one_plane = program.planes == 1 and not program.over_rank
        one_lane = (over_lanes if program.over_rank else program.plane_dim) == 1
        self.per_plane = Agreement.CUBE if one_plane else Agreement.PLANE
        self.per_unit = self.per_plane if one_lane else Agreement.VARYING
        # For each open block, outermost first: how units have parted that meet again at its end.
        self.parted: list[Agreement] = []
        self.scopes: dict[Label, int] = {}
        self.carried: dict[Op, list[Agreement]] = {}  # `parted` at the end of a loop's body
        self.read: set[Slot] = set()

    def visit(self, block: Block, parting: Agreement) -> None:
        self.parted.append(parting)
        self.result.blocks[block] = max(self.parted)
        values = self.result.values
        for op in block.ops:
            level = Agreement.CUBE
            for arg in op.args:
                if arg not in values:
                    values[arg] = self.leaf(arg)
                level = max(level, values[arg])
            if OPS[op.kind].effect is not Effect.PURE:
                self.result.control[op] = max(self.parted)
                level = self.impure(op, level)
            elif op.kind in ("floordiv", "lt") and splits_at_planes(op, self.program.plane_dim):
                level = self.per_plane
            values[op] = level
        self.parted.pop()

    def leaf(self, op: Op) -> Agreement:
        if op.kind == "position" and self.along in (None, op.attr):
            shared = self.over_lanes and op.attr < self.program.over_rank - 1
            return self.per_plane if shared else self.per_unit
        return {"lane": self.per_unit, "plane": self.per_plane}.get(op.kind, Agreement.CUBE)

    def within(self, depth: int) -> Agreement:
        """How the units that are still in the open block at `depth` have parted."""
        return max(self.parted[depth + 1 :], default=Agreement.CUBE)

    def impure(self, op: Op, operands: Agreement) -> Agreement:
        result = self.result
        match op.kind:
            case "get":
                self.read.add(op.attr)
                return result.slots.setdefault(op.attr, Agreement.CUBE)
            case "set":
                result.partial[op] = self.within(self.horizons[op])
                level = max(operands, result.partial[op])
                if level > result.slots.setdefault(op.attr, Agreement.CUBE):
                    result.slots[op.attr] = level
                    self.unsettled |= op.attr in self.read
            case "load":
                return self.per_unit if op.attr.space == "local" else operands
            case "atomic" | "plane_scan" | "load_matrices" | "mma":
                return self.per_unit
            case "plane_reduce" | "plane_ballot":
                return self.per_plane
            case "plane_shuffle":
                return min(
                    result.values[op.args[0]], max(result.values[op.args[1]], self.per_plane)
                )
            case "break":
                depth = self.scopes[op.attr]
                result.partial[op] = self.within(depth)
                self.parted[depth] = max(self.parted[depth], result.partial[op])
            case "scope":
                self.scopes[op.attr] = len(self.parted)
                self.visit(op.blocks[0], Agreement.CUBE)
            case "if":
                before = self.parted.copy()
                self.visit(op.blocks[0], operands)
                after_then, self.parted = self.parted, before
                self.visit(op.blocks[1], operands)
                self.parted = list(map(max, self.parted, after_then))
            case "for" | "loop":
                return self.loop(op, operands)
        return operands

    def loop(self, op: Op, bounds: Agreement) -> Agreement:
        values = self.result.values
        counter = values[op] = max((values[arg] for arg in op.args[::2]), default=Agreement.CUBE)
        # A unit that breaks late in the body is missing from the start of the next pass.
        self.parted = list(map(max, self.parted, self.carried.get(op, self.parted)))
        before = self.parted.copy()
        self.visit(op.blocks[0], bounds)
        self.carried[op] = self.parted.copy()
        self.unsettled |= self.parted != before
        return counter
