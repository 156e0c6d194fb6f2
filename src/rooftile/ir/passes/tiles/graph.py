"""How a program's tiles depend on one another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.ops import OPS
from rooftile.ir.tiles import is_tile

_ELEMENTWISE = ("select", "cast", "bitcast", "lookup")
_FREE_OPS = 12  # a tile that so few ops make from numbers is made anew wherever it is needed
_CHEAP = {"splat": 0, "tile_broadcast": 0, "tile_slice": 0, "bitcast": 0, "get": 0, "set": 0}
_COSTLY = {"div": 4, "sqrt": 4, "lookup": 8, "floordiv": 16, "mod": 16, "tile_apply": 16}
_COSTLY |= dict.fromkeys("exp exp2 expm1 rsqrt log log2 log1p erf erfc lgamma".split(), 16)
_COSTLY |= dict.fromkeys("sin cos tan tanh atan2 pow fmod".split(), 24)


def is_elementwise(op: Op) -> bool:
    return bool(OPS[op.kind].kinds) or op.kind in _ELEMENTWISE


def weight(op: Op) -> int:
    """About how many instructions it takes for one vector."""
    return _CHEAP.get(op.kind, _COSTLY.get(op.kind, 1))


def is_tile_op(op: Op) -> bool:
    return is_tile(op) or op.kind.startswith("tile_") or (op.kind == "set" and is_tile(op.args[0]))


def tile_operands(op: Op) -> list[Op]:
    return [arg for arg in op.args if is_tile(arg)]


def _is_reduced(condition: Op) -> bool:
    while condition.kind == "plane_shuffle":
        condition = condition.args[0]
    return condition.kind == "tile_result"


class DisjointSets:
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def __getitem__(self, member: Hashable) -> Hashable:
        root = member
        while (parent := self._parents.get(root)) is not None:
            root = parent
        while member is not root:
            self._parents[member], member = root, self._parents[member]
        return root

    def join(self, a: Hashable, b: Hashable) -> None:
        if (a := self[a]) is not (b := self[b]):
            self._parents[a] = b


class Graph:
    """`families` joins the tiles that must be held alike: those that element-wise ops and slots
    tie together. `components` joins all that any op ties. Neither goes through a `free` tile."""

    def __init__(self, program: Program) -> None:
        self.ops: list[Op] = []  # those that take or give a tile, in order
        self.position: dict[Op, int] = {}
        self.end: dict[Op, int] = {}  # of a control op: the position of the last op inside
        self.loops: dict[Op, tuple[Op, ...]] = {}  # around each of `ops`, outermost first
        self.users: dict[Op, list[Op]] = {}
        self.free: dict[Op, int] = {}  # each with the weight of all that makes it
        self.seldom: set[Op] = set()  # under an `if` on whether any element is so: kept short
        self.families, self.components = DisjointSets(), DisjointSets()
        self._visit(program.body, ())

    def _visit(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            self.position[op] = len(self.position)
            if is_tile_op(op):
                self.loops[op] = loops
                self._add(op)
            if op.kind == "if" and _is_reduced(op.args[0]):
                self.seldom.update(op.blocks[0].walk())
            for inner in op.blocks:
                self._visit(inner, (*loops, op) if op.kind in ("for", "loop") else loops)
                self.end[op] = len(self.position) - 1

    def _add(self, op: Op) -> None:
        self.ops.append(op)
        self.users[op] = []
        operands = list(op.args) if op.kind == "tile_result" else tile_operands(op)
        for arg in dict.fromkeys(operands):
            self.users[arg].append(op)
        held = [arg for arg in operands if arg not in self.free]
        makes = op.kind in ("splat", "tile_iota", "tile_broadcast", "tile_slice")
        if not held and (makes or is_elementwise(op)):
            total = weight(op) + sum(self.free[arg] for arg in operands)
            if makes or total <= _FREE_OPS:
                self.free[op] = total
                return
        alike = is_elementwise(op) or op.kind in _ALIKE
        for other in [*held, *([op.attr] if op.kind in ("get", "set") else [])]:
            self.components.join(other, op)
            if alike:
                self.families.join(other, op)

    def consumers(self, op: Op) -> Iterator[Op]:
        """Its users, with those of a broadcast in the broadcast's place."""
        for user in self.users[op]:
            yield from self.users[user] if user.kind == "tile_broadcast" else (user,)

    def last_use(self, op: Op) -> int:
        """A use in a loop that the op is not in lasts until that loop ends."""
        depth, last = len(self.loops[op]), self.position[op]
        for user in self.consumers(op):
            inner = self.loops[user][depth : depth + 1]
            last = max(last, self.end[inner[0]] if inner else self.position[user])
        return last


_ALIKE = ("get", "set", "tile_apply", "tile_reduce", "tile_scan", "tile_store")
