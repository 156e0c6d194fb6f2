"""Runs a function on each element of one unit's tiles."""

from __future__ import annotations

from dataclasses import replace

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.looping.elements import Elements, Visit
from rooftile.ir.passes.tiles.looping.nests import Nest
from rooftile.ir.passes.tiles.looping.storage import Place, Scratch
from rooftile.ir.tiles import Application, Body


def apply(elements: Elements, op: Op, nest: Nest, result: Scratch) -> None:
    w, how, (mask, *operands) = elements.w, op.attr, op.args
    assert isinstance(how, Application)

    def call(body: Body, place: Place, on: Op) -> None:
        visit = Visit(nest.axis)
        arguments = [elements.piece(operand, place, 0, visit) for operand in operands]
        for taken in w.branches(on):
            value = body.call(w, arguments)[0] if taken else w.const(0, op.dtype)
            result.write(w, place, nest.axis, value)

    lanes = how.vectors.results[0].type.width if how.vectors else 1
    for place, width, visit in replace(nest, lanes=lanes, limits=()).pieces():
        on = elements.piece(mask, place, width, visit)
        whole = w.const(False, on.dtype)
        if width == lanes:
            whole = (
                on.args[0] if on.kind == "splat" else w.pure("reduce", whole.type, on, attr="and")
            )
        for together in w.branches(whole):
            if together and how.vectors:
                call(how.vectors, place, w.const(True, on.dtype))
                continue
            for i in w.loop(0, width or 1, unrolled=nest.unrolled):
                at = {**place, nest.axis: w.plus(place[nest.axis], i)}
                call(how.body, at, elements.piece(mask, at, 0, Visit(nest.axis)))
