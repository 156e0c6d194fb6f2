"""Spells out the tests for overflow that the ranges could not settle, as cheaply as they allow."""

from __future__ import annotations

from functools import reduce

from rooftile.ir.analyses.intervals import INTERVALS
from rooftile.ir.analyses.spans import Spans, within
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.ops import FITS
from rooftile.ir.rewriting import rewrite

# Index arithmetic mostly cannot overflow while the launch's sizes and arguments stay under one of
# these. That is tested once, outside all loops, and the exact test then never runs.
_USUAL_LIMITS = (1 << 31, 1 << 20, 1 << 15)


def lower_overflow_tests(program: Program) -> None:
    tests = [op for op in program.body.walk() if op.kind in FITS]
    if not tests:
        return
    usual = {op: _usual_case(program, op) for op in tests}

    def rule(b: Builder, op: Op) -> Op | None:
        if op.kind != "check" or op.args[0].kind not in FITS:
            return op
        test = op.args[0]
        quick = _all_small(b, *case) if (case := usual[test]) else _small_factors(b, test)
        if quick is None:
            return op
        with b.inside(b.control("if", b.apply("not", quick), attr="rare").blocks[0]):
            b.effect("check", _apart(b, test), *op.args[1:], attr=op.attr)
        return None

    rewrite(program, rule)
    rewrite(program, lambda b, op: _exact(b, op) if op.kind in FITS else op)


def _apart(b: Builder, test: Op) -> Op:
    """The test for a rare path. A sum that it shared with another would move to the usual one."""
    if test.kind != "add_fits":
        return b.append(Op(test.kind, test.type, test.args))
    (x, y), zero = test.args, b.const(0, test.args[0].type)
    least, greatest = (b.const(bound, x.type) for bound in x.dtype.bounds)
    low = b.apply("sub", least, b.apply("min", x, zero))
    high = b.apply("sub", greatest, b.apply("max", x, zero))
    return b.apply("and", b.apply("le", low, y), b.apply("le", y, high))


def _usual_case(program: Program, test: Op) -> tuple[list[Op], int] | None:
    """Some leaves, and a limit on them under which the test passes."""
    for most in _USUAL_LIMITS:
        spans = Spans(program, most)
        result = INTERVALS[FITS[test.kind]](*map(spans.of, test.args))
        if result and within(result, test.args[0].dtype.bounds):
            return list(spans.assumed), most
    return None


def _all_small(b: Builder, leaves: list[Op], most: int) -> Op:
    sizes = (b.leaf("grid", x.attr) if x.kind in ("position", "cube") else x for x in leaves)
    tests = (_between(b, x, -most * (x.dtype.kind == "i"), most) for x in sizes)
    return reduce(lambda x, y: b.apply("and", x, y), tests, b.apply("eq", b.index(0), b.index(0)))


def _between(b: Builder, x: Op, low: int, high: int) -> Op:
    low, high = max(low, x.dtype.bounds[0]), min(high, x.dtype.bounds[1])
    above, below = b.apply("le", b.const(low, x.type), x), b.apply("le", x, b.const(high, x.type))
    return b.apply("and", above, below)


def _small_factors(b: Builder, test: Op) -> Op | None:
    """No SIMD unit has the high half of a 64-bit product, so that is left for the rare case."""
    if test.kind != "mul_fits" or any(arg.constant is not None for arg in test.args):
        return None
    half = 1 << test.args[0].dtype.bits // 2 - 1
    x, y = (b.apply("add", arg, b.const(half, arg.type)) for arg in test.args)
    return b.apply("in_range", b.apply("or", x, y), b.const(2 * half, x.type))


def _exact(b: Builder, test: Op) -> Op:
    kind, (x, y) = FITS[test.kind], test.args
    if kind in ("add", "mul") and x.constant is not None:
        x, y = y, x
    (least, greatest), zero, known = x.dtype.bounds, b.const(0, x.type), y.constant
    result = b.apply(kind, x, y)
    if kind == "shl":  # a count past the width leaves 0, which only 0 comes back from
        return b.apply("eq", b.apply("shr", result, y), x)
    if kind == "mul" and known is not None:
        ends = (least, greatest) if known > 0 else (greatest, least)
        return _between(b, x, -(-ends[0] // (known or -1)), ends[1] // (known or -1))
    if kind == "mul":
        sign = b.apply("shr", result, b.const(x.dtype.bits - 1, x.type))
        return b.apply("eq", b.apply("mul_hi", x, y), sign)
    if known is not None:
        change = known if kind == "add" else -known
        limit = b.const(greatest - change if change > 0 else least - change, x.type)
        return b.apply("le", x, limit) if change > 0 else b.apply("le", limit, x)
    other = b.apply("xor", y, result if kind == "add" else x)
    return b.apply("le", zero, b.apply("and", b.apply("xor", x, result), other))
