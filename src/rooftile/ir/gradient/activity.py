"""Which values carry a gradient, and whether all of them can."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NoReturn

from rooftile.errors import CompileError
from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.gradient.source import Node, SourceProgram, node_of, reached
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Buffer, Op, Scalar, Slot


def refuse(source: SourceProgram, problem: str, site: Site | None) -> NoReturn:
    raise CompileError(f"kernel {source.program.name} has no gradient: {problem}\n{site or ''}")


class Activity:
    """`starts` are the loads and numbers whose gradients are wanted.

    A store clears its element's gradient in the arrays that are `cleared`, and in local ones.
    """

    def __init__(
        self, source: SourceProgram, starts: Iterable[Node], cleared: Collection[Buffer]
    ) -> None:
        self.source = source
        self.varied = reached(starts, source.users.__getitem__)
        self.outputs = [x for x in source.written if x in self.varied or x in cleared]
        ends: list[Node] = [x for x in self.outputs if x in self.varied]
        self.active = reached(ends, lambda x: filter(self.varied.__contains__, source.inputs[x]))
        local = (x for x in self.active if isinstance(x, Buffer) and x.space == "local")
        self.local_arrays = sorted(local, key=lambda x: source.nesting.order[source.writes[x][0]])
        again = (x for x in self.outputs if x in source.rewritten)
        self.cleared = {*cleared, *again, *self.local_arrays}
        self.ops: set[Op] = set()  # those that have something to do in reverse
        for op in source.nesting.ops:
            if op not in source.in_hand and self._takes_part(op):
                self.ops.update((op, *source.nesting.around(op)))
                self.ops.update([source.by_hand[op]] if op.kind == "result" else [])

    def __contains__(self, value: Op) -> bool:
        return node_of(value) in self.active

    def _takes_part(self, op: Op) -> bool:
        if op.kind == "set":
            return op.attr in self.active
        if op.kind not in ("store", "atomic"):
            return op in self.active
        adds = buffer_of(op) in self.active and op.args[-1] in self
        return adds or (op.kind == "store" and op.attr in self.cleared)

    def require_derivatives(self) -> None:
        source = self.source
        for buffer in (*self.outputs, *self.local_arrays):
            for op in source.writes[buffer]:
                if op.kind == "atomic" and op.attr[1] != "add":
                    problem = f"it changes {buffer.name} by an atomic {op.attr[1]}"
                    refuse(source, f"{problem}. Only sums of units' parts have one", op.site)
        for op in source.nesting.ops:
            if op.kind == "atomic" and op in self.active:
                refuse_atomic(source, op)
            elif op.kind == "result":
                self._require_only_arguments(op)
            elif op.kind == "by_hand" and op in self.ops:
                self._require_no_effects(op)
        self._require_no_bits()

    def _require_only_arguments(self, result: Op) -> None:
        source = self.source
        if result not in self._useful:
            return
        by_hand = source.by_hand.get(result)
        given = set(map(node_of, source.arguments(by_hand) if by_hand else ()))
        terms = reached([node_of(result.args[0])], lambda x: () if x in given else source.inputs[x])
        for node in (terms & self.varied) - given:
            if isinstance(node, Scalar) or (isinstance(node, Op) and node.kind == "load"):
                if isinstance(node, Scalar) or node.attr.space == "global":
                    name = node.name if isinstance(node, Scalar) else node.attr.name
                    problem = (
                        f"a function with a gradient of its own reads {name}, and that gradient "
                        "can cover only its arguments. Pass it the numbers, or a small array such "
                        "as x[i, :3].copy()"
                    )
                    refuse(source, problem, result.site)

    @cached_property
    def _useful(self) -> set[Node]:
        """All that the written arrays depend on."""
        return reached(list[Node](self.source.written), self.source.inputs.__getitem__)

    def _require_no_effects(self, by_hand: Op) -> None:
        source, own = self.source, set(by_hand.blocks[0].walk())
        for op in own:
            others: list[Op] = source.sets[op.attr] if op.kind == "set" else []
            if op.kind in ACCESSES and (op.kind != "load" or op.attr in source.reread):
                buffer = buffer_of(op)
                others = source.writes[buffer] if buffer.space == "local" else [by_hand]
            if not own.issuperset(others):
                problem = "a function's own gradient writes an array, or reads one that changes"
                refuse(source, problem, op.site or by_hand.site)

    def _require_no_bits(self) -> None:
        """A float that went through ints would lose its gradient on the way."""
        source = self.source

        def int_inputs(node: Node) -> Iterable[Node]:
            if isinstance(node, Slot):
                return (op.args[0] for op in source.sets[node])
            if isinstance(node, Buffer):
                return (op.args[-1] for op in source.writes[node])
            if not isinstance(node, Op) or node.kind in ("get", "load"):
                return [node.attr] if isinstance(node, Op) else ()
            return (x for x in node.args if x.dtype.is_int or node.kind in ("bitcast", "from_bits"))

        for op in source.nesting.ops:
            if op.kind != "from_bits" or op in self.varied or op not in self._useful:
                continue
            origins = reached(list[Node](op.args), int_inputs)
            if any(isinstance(x, Op) and node_of(x) in self.varied for x in origins):
                problem = (
                    "this float is made from the bits of one that needs a gradient. Do that in an "
                    "@rt.function, and give it a derivative with @function.gradient"
                )
                refuse(source, problem, op.attr)


def refuse_atomic(source: SourceProgram, atomic: Op) -> NoReturn:
    problem = (
        "it depends on what this atomic gives, which is a matter of the units' order. Do that in "
        "an earlier kernel, and store the result"
    )
    refuse(source, problem, atomic.site)
