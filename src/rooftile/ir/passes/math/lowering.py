"""Replaces each math function that a target lacks by its formula."""

from __future__ import annotations

from collections.abc import Callable

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.math import exponential, logarithm, power, remainder, special, trigonometry
from rooftile.ir.passes.math.formula import Term
from rooftile.ir.rewriting import rewrite

FORMULAS: dict[str, Callable[..., Term]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "erfc": special.erfc,
    "lgamma": special.lgamma,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log1p": logarithm.log1p,
    "rsqrt": power.rsqrt,
    "pow": power.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "atan2": trigonometry.atan2,
    "fmod": remainder.fmod,
}
FLOORED = {"mod": remainder.mod, "floordiv": remainder.floordiv}  # these also take fmod's result


def lower_math(program: Program, *, native: frozenset[str], fma: bool) -> None:
    """Expand each math function, float `mod` and float `floordiv` whose name is not in `native`.

    `fma` says whether the target's `fma` op rounds once; if not, none is made. A function of f32
    uses only 32-bit types.
    """
    kinds = (FORMULAS.keys() | FLOORED.keys()) - native

    def wanted(op: Op) -> bool:
        return op.kind in kinds and op.dtype.is_float

    def expand(kind: str, *args: Term) -> Term:
        if kind in native:
            return args[0].apply(kind, *args[1:])
        if kind in FLOORED:
            x, y = args
            return FLOORED[kind](x, y, expand("fmod", x, y))
        return FORMULAS[kind](*args)

    def rule(b: Builder, op: Op) -> Op:
        return expand(op.kind, *[Term(b, arg, fma) for arg in op.args]).op if wanted(op) else op

    if any(map(wanted, program.body.walk())):
        rewrite(program, rule)
