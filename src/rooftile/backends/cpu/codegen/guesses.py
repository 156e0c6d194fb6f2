"""Indices that are clamped, wrapped, divided or widened, and still lie on a line in most planes.

A scalar test on the line's ends says whether they do. Where it holds, an access is one load or
store, and the vector of indices is never computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from rooftile.backends.cpu.codegen.plane import Condition, Guess, Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of, sequence
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType

_MAX_DEFERRED = 24  # ops that a Guess may repeat at each use
_MAX_STRIDE = 1 << 16

_Found = tuple[Linear, list[Reg]]  # a line, and the tests under which the lanes lie on it


def guess(plane: Plane, op: Op, args: Sequence[Value], compute: Callable[[], Reg]) -> Value:
    """The value of an int op. `compute` gives all its lanes."""
    operands = args[op.kind == "select" :]
    lines = [line for arg in operands if (line := line_of(arg))]
    usable = op.dtype.bits >= 32 and op.args[-1].dtype.is_int and op.args[-1].dtype.bits >= 32
    if not usable or len(lines) < len(operands):
        return compute()
    sloped = [arg for arg, line in zip(operands, lines, strict=True) if line.stride]
    repeats = {arg.repeats if isinstance(arg, Guess) else 1 for arg in sloped} or {1}
    if len(repeats) > 1:
        return compute()
    if repeats == {1} and (period := _short_period(plane, op, lines[0])):
        found, repeats = _repeating(plane, op, lines[0], period), {period}
    else:
        found = _choice(plane, args) if op.kind == "select" else _follow(plane, op, *lines)
    if not found or not isinstance(stride := found[0].stride, int) or abs(stride) > _MAX_STRIDE:
        return compute()
    line, tests = found
    if op.kind != "select":
        tests += [arg.holds for arg in args if isinstance(arg, Guess)]
    holds = all_of(plane.code, tests)
    cost = 1 + sum(arg.cost for arg in args if isinstance(arg, Guess | Condition))
    found_guess = Guess(line, holds, compute, cost, repeats.pop() if stride else 1)
    divides = op.kind in ("div_trunc", "rem_trunc")
    return _computed_once(plane, found_guess) if divides or cost > _MAX_DEFERRED else found_guess


def _computed_once(plane: Plane, guess: Guess) -> Guess:
    """The lanes are computed here, and only if the guess is wrong."""
    code, base = plane.code, guess.line.base
    unused = Reg("undef", base.element, plane.lanes)
    kept = code.choose(guess.holds, lambda: unused, guess.compute)

    def compute() -> Reg:
        assert isinstance(guess.line.stride, int)
        steps = [lane // guess.repeats * guess.line.stride for lane in range(plane.lanes)]
        line = code.binary("add", code.splat(base, plane.lanes), sequence(steps, base.element))
        return code.select(guess.holds, line, kept)

    return guess._replace(compute=compute, cost=1)


def line_of(value: Value) -> Linear | None:
    line = value.line if isinstance(value, Guess) else value
    return line if isinstance(line, Linear) and isinstance(line.stride, int) else None


def all_of(code: Code, tests: Sequence[Reg]) -> Reg:
    return reduce(lambda a, b: code.binary("and", a, b), tests or [constant(True, "i1")])


def _follow(plane: Plane, op: Op, x: Linear, y: Linear | None = None) -> _Found | None:
    apply, dtype = plane.frame.arithmetic.apply, op.args[0].dtype
    y = y or x
    assert isinstance(x.stride, int) and isinstance(y.stride, int)
    known = op.args[-1].constant
    if max(abs(x.stride), abs(y.stride)) > _MAX_STRIDE:
        return None
    if x.stride == y.stride == 0 and op.kind not in ("div_trunc", "rem_trunc"):
        return Linear(plane.frame.arithmetic.pure(op, *(x.base, y.base)[: len(op.args)])), []
    match op.kind:
        case "add" | "sub":
            stride = x.stride + (y.stride if op.kind == "add" else -y.stride)
            return Linear(apply(op.kind, dtype, x.base, y.base), stride), []
        case "neg":
            return Linear(apply("neg", dtype, x.base), -x.stride), []
        case "mul" | "shl_raw" if known is not None:
            stride = x.stride * (known if op.kind == "mul" else 1 << known)
            return Linear(apply(op.kind, dtype, x.base, y.base), stride), []
        case "cast":
            base = plane.code.resize(x.base, element_of(op.dtype), dtype.kind == "i")
            widens = op.dtype.bits > dtype.bits
            return Linear(base, x.stride), [_ends(plane, x, dtype)[2]] if widens else []
        case "abs" if dtype.kind == "i":
            low, _, unwrapped = _ends(plane, x, dtype)
            return x, [unwrapped, plane.code.compare("sge", low, 0)]
        case "min" | "max" if not (x.stride and y.stride):
            line, limit = (x, y.base) if x.stride else (y, x.base)
            low, high, unwrapped = _ends(plane, line, dtype)
            inside = (high, limit) if op.kind == "min" else (limit, low)
            return line, [unwrapped, apply("le", dtype, *inside)]
        case "div_trunc" | "rem_trunc" | "shr_raw" | "and" if x.stride >= 0 and y.stride == 0:
            return _within_period(plane, op, x, y.base)
    return None


def _ends(plane: Plane, line: Linear, dtype: DType) -> tuple[Reg, Reg, Reg]:
    """The least lane, the greatest, and whether the type does not wrap between them."""
    assert isinstance(line.stride, int)
    span = line.stride * (plane.lanes - 1)
    low, high = (line.base, plane.code.binary("add", line.base, span))[:: 1 if span > 0 else -1]
    return low, high, plane.frame.arithmetic.apply("le", dtype, low, high)


def _within_period(plane: Plane, op: Op, x: Linear, y: Reg) -> _Found | None:
    """Lanes that lie between two multiples of a divisor share a quotient."""
    assert isinstance(x.stride, int)
    code, known, span = plane.code, op.args[1].constant, x.stride * (plane.lanes - 1)
    if op.kind in ("shr_raw", "and"):
        if known is None or known < 0:
            return None
        known = 1 << known if op.kind == "shr_raw" else known + 1
        if known.bit_count() != 1 or not op.dtype.holds(known):
            return None
        y = y.like(known)
    if known is not None and known <= span:
        return None
    divisor = code.intrinsic("umax", y, y.like(1))
    if known is None and op.kind == "rem_trunc":  # which mostly has nothing to do
        small = code.compare("ult", x.base, divisor)
        rest = code.choose(small, lambda: x.base, lambda: code.binary("urem", x.base, divisor))
    else:
        rest = code.binary("urem", x.base, divisor)
    low, _, unwrapped = _ends(plane, x, op.dtype)
    tests = [unwrapped, code.compare("ult", code.binary("add", rest, span), y)]
    if op.dtype.kind == "i":
        tests.append(code.compare("sge", code.binary("or", low, y), 0))
    if op.kind in ("rem_trunc", "and"):
        return Linear(rest, x.stride), tests
    return Linear(code.binary("udiv", x.base, divisor)), tests


def _short_period(plane: Plane, op: Op, x: Linear) -> int:
    """For `i // 2` and its like, the divisor. Or 0."""
    count = op.args[-1].constant
    short = op.kind == "shr_raw" and x.stride == 1 and count and 1 << count < 2 * plane.lanes
    return min(1 << count, plane.lanes) if short else 0


def _repeating(plane: Plane, op: Op, x: Linear, period: int) -> _Found | None:
    code = plane.code
    aligned = code.compare("eq", code.binary("and", x.base, period - 1), 0)
    base = plane.frame.arithmetic.apply(
        "shr_raw", op.dtype, x.base, x.base.like(op.args[1].constant)
    )
    return Linear(base, 1), [aligned, _ends(plane, x, op.dtype)[2]]


def _choice(plane: Plane, args: Sequence[Value]) -> _Found | None:
    """A `select` at which all lanes go one way."""
    code, condition = plane.code, args[0]
    if isinstance(condition, Linear):
        agreed: tuple[Reg | None, ...] = condition.base, code.invert(condition.base)
    elif isinstance(condition, Condition):
        agreed = condition.every, condition.none
    else:
        return None
    sides = [
        (line, code.binary("and", test, value.holds) if isinstance(value, Guess) else test)
        for test, value in zip(agreed, args[1:], strict=True)
        if test and (line := line_of(value))
    ]
    if len(sides) == 2 and sides[0][0].stride == sides[1][0].stride:
        (yes, every), (no, none) = sides
        line = Linear(code.select(every, yes.base, no.base), yes.stride)
        return line, [code.binary("or", every, none)]
    sloped = [(line, [test]) for line, test in sides if line.stride]
    return sloped[0] if sloped else None
