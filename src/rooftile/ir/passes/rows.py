"""Has a unit that adds a row to a row, as in `sums[k, d] += x[i, d]`, take several `d` at a time.

With units on the lanes, such a loop is a gather and a scatter for each `d`. With vectors along `d`
it is a load and an add. Its atomics stay scalar, side by side, for the back end to join.
"""

from __future__ import annotations

from rooftile.ir.analyses.atomics import Postponement
from rooftile.ir.analyses.frequencies import frequencies
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Label, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone, rebuild
from rooftile.ir.types import bool_

_MAX_OPS = 100
# The program then runs one unit at a time, which costs its other ops this many cycles more each,
_SCALAR_OP = 0.3
_SCATTERED_ACCESS = 2.0  # and saves these for each element of a row that it loads or updates

Slopes = dict[Op, int | None]  # of the values that change in a loop: by how much, if that is known


def update_whole_rows(original: Program, vector_bytes: int) -> Program:
    """The program with such loops widened, if that pays for running units one at a time."""
    loops = (op.blocks[0].ops for op in original.body.walk() if op.kind == "for")
    hopeful = original.over_rank and original.updates_apart and not original.plane_dim_asked
    if not (hopeful and any(op.kind == "atomic" for body in loops for op in body)):
        return original
    simplify(program := clone(original))
    analysis, rows, gain = Postponement(program), {}, 0.0
    for op, frequency in frequencies(program.body):
        if op.kind == "for" and (slopes := _slopes(analysis, op, vector_bytes)):
            rows[op] = slopes
        owner = next(iter(analysis.enclosing(op)), None)
        if owner is None or owner not in rows:
            gain -= frequency.guess * _SCALAR_OP
        elif op.kind in ("load", "atomic") and op.args[0] in rows[owner]:
            gain += frequency.guess * _SCATTERED_ACCESS
    if gain <= 0:
        return original
    for loop, slopes in rows.items():
        _widen(program, loop, slopes, _width(loop, vector_bytes))
    return program


def _width(loop: Op, vector_bytes: int) -> int:
    sizes = (op.dtype.itemsize for op in loop.blocks[0].ops if op.kind == "atomic")
    return vector_bytes // max((4, *sizes))


def _slopes(analysis: Postponement, loop: Op, vector_bytes: int) -> Slopes | None:
    """None unless the loop only computes what it adds to consecutive elements."""
    body, (start, stop, step) = loop.blocks[0].ops, (arg.constant for arg in loop.args)
    if step != 1 or len(body) > _MAX_OPS or loop.dtype is not analysis.program.index:
        return None
    if None not in (start, stop) and stop - start < _width(loop, vector_bytes):
        return None
    slopes: Slopes = {loop: 1}
    for op in body:
        given = [slopes.get(arg, 0) for arg in op.args]
        if op.type.width or op.blocks or op.kind == "lookup":
            return None
        if op.kind == "atomic":
            if op.attr[0].space != "global" or not analysis.private_update(op.attr[0]):
                return None
            if given[0] != 1 or op.attr[0].step != op.dtype.itemsize:
                return None
        elif op.kind == "load":
            if len(op.args) > 2 or given[0] not in (0, op.attr.dtype.itemsize == op.attr.step):
                return None
        elif op.kind not in ("check", "get") and OPS[op.kind].effect is not Effect.PURE:
            return None
        if (op.kind, given) in (("add", [1, 0]), ("add", [0, 1]), ("sub", [1, 0])):
            slopes[op] = 1
        elif any(slope != 0 for slope in given):
            slopes[op] = None
    return slopes if any(op.kind == "atomic" for op in body) else None


def _widen(program: Program, loop: Op, slopes: Slopes, width: int) -> None:
    """Put a wide loop first. The old one then does what is left, and any pass that must fail."""
    block, b, wide = loop.block, Builder(program), Label()
    assert block
    place = block.ops.index(loop)
    block.ops, rest = block.ops[:place], block.ops[place:]
    (start, stop, step), reached = loop.args, Slot(loop.type)
    values: dict[Op, Op] = {}  # a value of slope 1 is held as its first element

    def vector(op: Op) -> Op:
        value = values.get(op, op)
        if value.type.width:
            return value
        value = b.splat(value, width)
        ramp = [b.const(place, op.dtype) for place in range(width)] if op in slopes else []
        return b.apply("add", value, b.pack(ramp)) if ramp else value

    def holds(condition: Op) -> Op:
        if condition.kind == "in_range" and [slopes.get(x, 0) for x in condition.args] == [1, 0]:
            first, extent = (values.get(arg, arg) for arg in condition.args)
            last = b.apply("add", first, b.const(width - 1, first.dtype))
            return b.apply("and", *(b.apply("in_range", end, extent) for end in (first, last)))
        return b.pure("reduce", bool_.scalar, vector(condition), attr="and")

    with b.inside(block):
        b.set(reached, start)
        lowest = b.index(loop.dtype.bounds[0] + width)  # so that the subtraction cannot wrap
        end = b.select(b.apply("lt", stop, lowest), start, b.apply("sub", stop, b.index(width - 1)))
        scope = b.control("scope", attr=wide)
        with b.inside(scope.blocks[0]):
            values[loop] = counter = b.control("for", start, end, b.index(width))
            with b.inside(counter.blocks[0]):
                for op in (op for op in loop.blocks[0].ops if op.kind != "atomic"):
                    if op.kind == "check" and op.args[0] in slopes:
                        with b.inside(b.control("if", holds(op.args[0])).blocks[1]):
                            b.effect("break", attr=wide)
                        continue
                    if op.kind == "check" or slopes.get(op, 0) is not None:
                        args = (values.get(arg, arg) for arg in op.args)
                        args = (b.extract(x, 0) if x.type.width else x for x in args)
                        twin = Op(op.kind, op.type, tuple(args), op.attr, site=op.site)
                    elif op.kind == "load":
                        values[op] = b.load(op.attr, values[op.args[0]], width, site=op.site)
                        continue
                    else:
                        type = op.type._replace(width=width)
                        twin = Op(op.kind, type, tuple(map(vector, op.args)), op.attr)
                    pure = OPS[op.kind].effect is Effect.PURE
                    values[op] = rebuild(b, twin) if pure else b.append(twin)
                for op in (op for op in loop.blocks[0].ops if op.kind == "atomic"):
                    for place in range(width):
                        offset = b.apply("add", values[op.args[0]], b.index(place))
                        operand = b.extract(vector(op.args[1]), place)
                        b.effect(
                            "atomic", offset, operand, type=op.type, attr=op.attr, site=op.site
                        )
                b.set(reached, b.apply("add", counter, b.index(width)))
        loop.args = b.get(reached), stop, step
    block.ops += rest
