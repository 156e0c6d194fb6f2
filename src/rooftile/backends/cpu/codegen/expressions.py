"""Pure ops across a plane's lanes. A value stays scalar for as long as its lanes form a line."""

from __future__ import annotations

from rooftile.backends.cpu.codegen import division, guesses
from rooftile.backends.cpu.codegen.facts import Irregular
from rooftile.backends.cpu.codegen.plane import Condition, Guess, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Code, Reg
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType

_MAX_DEFERRED = 16  # ops that a Condition may repeat at each use


def pure(plane: Plane, op: Op) -> Value:
    arithmetic, stride = plane.frame.arithmetic, plane.facts.strides[op]
    if stride is not Irregular.VARYING:
        base = arithmetic.pure(op, *map(plane.first, op.args))
        return Linear(base, stride if isinstance(stride, int) else _dynamic_stride(plane, op))
    args = [plane[arg] for arg in op.args]
    if op.kind in ("eq", "ne", "lt", "le", "in_range"):
        return compare(plane, op.kind, op.args[0].dtype, *args)
    if op.kind in ("and", "or", "not") and op.dtype.kind == "b":
        return _logic(plane, op, [as_condition(plane, arg) for arg in args])
    if op in plane.facts.indices and op.dtype.is_int:
        return guesses.guess(plane, op, args, lambda: _each_lane(plane, op, args))
    return _each_lane(plane, op, args)


def _each_lane(plane: Plane, op: Op, args: list[Value]) -> Reg:
    code, first = plane.code, args[0]
    if op.kind == "select" and isinstance(first, Linear) and first.stride == 0:
        return code.select(first.base, *map(plane.vector, args[1:]))
    vectors = [plane.vector(arg) for arg in args]
    if op.kind == "select" and op.dtype.kind == "b":
        yes, no = map(plane.to_mask, vectors[1:])
        return plane.to_bools(code.select(vectors[0], yes, no))
    if op.kind not in ("div_trunc", "rem_trunc"):
        return plane.frame.arithmetic.pure(op, *vectors)
    x, y = vectors
    if isinstance(args[1], Linear) and args[1].stride == 0:
        y = args[1].base
    elif active := plane.active():
        y = code.select(active, y, y.like(1))
    return division.divide(plane.frame.arithmetic, op.kind, op.dtype.kind == "i", x, y)


def _dynamic_stride(plane: Plane, op: Op) -> Reg:
    """A linear op does to strides what it does to values, with any factor left as it is."""
    operands = []
    for arg in op.args:
        value = plane[arg]
        assert isinstance(value, Linear)
        base, stride = value
        if stride == 0 and op.kind in ("mul", "shl_raw"):
            stride = base
        operands.append(stride if isinstance(stride, Reg) else base.like(stride))
    return plane.frame.arithmetic.pure(op, *operands)


def compare(plane: Plane, kind: str, dtype: DType, a: Value, b: Value) -> Value:
    """Where a line of lanes meets a uniform value, its two ends mostly decide for all."""
    code, apply = plane.code, plane.frame.arithmetic.apply

    def compute() -> Reg:
        return apply(kind, dtype, plane.vector(a), plane.vector(b))

    line_a, line_b = guesses.line_of(a), guesses.line_of(b)
    if not (line_a and line_b and dtype.is_int):
        return compute()
    if tests := [side.holds for side in (a, b) if isinstance(side, Guess)]:
        holds, cost = guesses.all_of(code, tests), sum(getattr(x, "cost", 1) for x in (a, b))
        if line_a.stride == line_b.stride == 0:
            agreed: Value = Linear(apply(kind, dtype, line_a.base, line_b.base))
        else:
            agreed = compare(plane, kind, dtype, line_a, line_b)
        every, none, *_ = as_condition(plane, agreed)
        return Condition(_both(code, every, holds), _both(code, none, holds), compute, cost)
    a, b = line_a, line_b
    line, fixed = (a, b) if b.stride == 0 else (b, a)
    if fixed.stride != 0 or isinstance(line.stride, Reg):
        return compute()
    span = line.stride * (plane.lanes - 1)
    if abs(span) >= 1 << (dtype.bits - 2) or (kind == "in_range" and line is b):
        return compute()
    low, high = (line.base, code.binary("add", line.base, span))[:: 1 if span > 0 else -1]
    if kind in ("eq", "ne"):
        apart = code.compare("ugt", code.binary("sub", fixed.base, low), abs(span))
        return Condition(None, apart, compute) if kind == "eq" else Condition(apart, None, compute)
    at_low, at_high = (
        apply(kind, dtype, *((end, fixed.base) if line is a else (fixed.base, end)))
        for end in (low, high)
    )
    if kind == "in_range":  # two ends that are not negative, so close, have no wrap between them
        return Condition(code.binary("and", at_low, at_high), None, compute)
    unwrapped = apply("le", dtype, low, high)
    hardest, easiest = (at_high, at_low) if line is a else (at_low, at_high)
    every = code.binary("and", unwrapped, hardest)
    return Condition(every, code.binary("and", unwrapped, code.invert(easiest)), compute)


def as_condition(plane: Plane, value: Value) -> Condition:
    if isinstance(value, Condition):
        return value
    if isinstance(value, Reg):
        return Condition(None, None, lambda: value, 0)
    assert isinstance(value, Linear)
    code, agreed = plane.code, value.base

    def compute() -> Reg:
        one = code.convert("sext", agreed, plane.mask_element)
        return plane.to_bools(code.splat(one, plane.lanes))

    return Condition(agreed, code.invert(agreed), compute)


def _logic(plane: Plane, op: Op, args: list[Condition]) -> Value:
    code = plane.code

    def compute() -> Reg:
        masks = (plane.to_mask(arg.compute()) for arg in args)
        return plane.to_bools(plane.frame.arithmetic.pure(op, *masks))

    if op.kind == "not":
        every, none = args[0].none, args[0].every
    elif op.kind == "and":
        every = _both(code, args[0].every, args[1].every)
        none = _either(code, args[0].none, args[1].none)
    else:
        every = _either(code, args[0].every, args[1].every)
        none = _both(code, args[0].none, args[1].none)
    cost = 1 + sum(arg.cost for arg in args)
    return (
        Condition(every, none, compute, cost)
        if (every or none) and cost <= _MAX_DEFERRED
        else compute()
    )


def _both(code: Code, a: Reg | None, b: Reg | None) -> Reg | None:
    return code.binary("and", a, b) if a and b else None


def _either(code: Code, a: Reg | None, b: Reg | None) -> Reg | None:
    return code.binary("or", a, b) if a and b else a or b
